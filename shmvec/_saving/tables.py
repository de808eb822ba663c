"""Large arrays. They are stored in chunks beside a pickle, and each chunk is named by its hash.

So saving copies no array, equal arrays are stored once, and loading can fill an array in place.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable

import numpy as np

from shmvec._types import Array, DType

CHUNK_BYTES = 1 << 20
Chunks = dict[str, bytes | memoryview]
"""The bytes of each chunk, or a view of them, by its name."""
ReadChunk = Callable[[str], bytes | memoryview]
Table = tuple[tuple[int, ...], DType, bool, tuple[str, ...]]
"""An array's shape, its dtype, whether it is in Fortran's order, and the names of its chunks."""


def is_large(array: Array) -> bool:
    return bool(array.nbytes >= CHUNK_BYTES and array.flags.forc and not array.dtype.hasobject)


def _pieces(array: Array) -> list[memoryview]:
    memory = array.ravel("A").view(np.uint8).data
    return [memory[start : start + CHUNK_BYTES] for start in range(0, len(memory), CHUNK_BYTES)]


def name_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def table_of(array: Array, chunks: Chunks) -> Table:
    """Describe a large array, and add views of its memory to `chunks`."""
    pieces = _pieces(array)
    names = tuple(map(name_of, pieces))
    chunks.update(zip(names, pieces, strict=True))
    return array.shape, array.dtype, bool(np.isfortran(array)), names


@dataclasses.dataclass
class Lent:
    """Stands in a pickle for the content of an array that is to be filled in place."""

    array: Array


@dataclasses.dataclass
class Stored:
    """What a `Lent` array is loaded as. Its chunks are read only when they are needed."""

    table: Table
    read: ReadChunk

    def fill(self, array: Array) -> None:
        if not is_large(array) or np.isfortran(array) != self.table[2]:
            array[...] = self.array()
            return
        for piece, name in zip(_pieces(array), self.table[3], strict=True):
            piece[:] = self.read(name)

    def array(self) -> Array:
        shape, dtype, is_fortran, _ = self.table
        array = np.empty(shape, dtype, "F" if is_fortran else "C")
        self.fill(array)
        return array

    def equals(self, array: Array) -> bool:
        return is_large(array) and table_of(array, {}) == self.table

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table[0]


def content_of(array: Array) -> Array | Lent:
    return Lent(array) if is_large(array) else array.copy()


def fill(array: Array, content: Array | Stored) -> None:
    """Write a loaded content into the array. It may be for the first rows only."""
    if content.shape != array.shape:
        array = array[: content.shape[0]]
    if isinstance(content, Stored):
        content.fill(array)
    else:
        array[...] = content
