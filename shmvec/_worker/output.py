"""Checking a block's results and storing them in the ring."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from shmvec._types import Array, DType, Info
from shmvec._wire.layout import Leaf, mismatch
from shmvec._wire.messages import Reply
from shmvec._wire.records import RecordWriter
from shmvec._wire.ring import (
    HAS_FINAL_RECORD,
    HAS_INFO,
    HAS_RESET_INFO,
    HAS_REWARD_VECTOR,
    Record,
    Ring,
)
from shmvec._wire.serial import Serializer

_Writer = Callable[[int, object], bool]
"""A function that stores row k's value, and returns whether the ring holds it with no cast."""


class Output:
    """Writes one block's results to the ring. `k` is a row's position within the block."""

    def __init__(self, ring: Ring, rows: range, serializer: Serializer, reply: Reply) -> None:
        self._block = block = slice(rows.start, rows.stop)
        self._layout = ring.spec.observation
        self._vectors = ring.reward_vectors[block]
        self.rewards: memoryview[float] = cast("memoryview[float]", ring.rewards[block].data)
        self.marks = ring.marks[block].data
        self.no_marks = bytes(len(rows))
        self.infos, self._reset_infos, self._finals, self._objects, self.extras = (
            RecordWriter(ring, kind, rows, serializer, reply.forms, reply.spills) for kind in Record
        )
        self.logged = self.infos, self._reset_infos, self._finals
        self.info_keys: tuple[str, ...] | None = None
        """Unless this is None, a step's infos are cut down to these keys. A rollout may set it."""
        self.latest_objects: list[Sequence[object]] = [()] * len(rows)
        self._slots = ring.slots
        self.writers = [self._writer(slot, final=False) for slot in ring.slots]
        self._write_final = self._writer(ring.final, final=True)
        self.rows = [self._rows(*pair) for pair in zip(ring.slots, self.writers, strict=True)]
        """`rows[slot][k][:] = obs` stores an observation."""

    def _rows(self, arrays: list[Array], write: _Writer) -> list[Any]:
        is_vector = self._layout.is_array and len(self._layout.tree.shape) == 1
        if is_vector and arrays[0].dtype.char in "bBhHiIlLqQfd?":
            # A memoryview checks dtype and length, and copies, in one cheap call.
            return [row.data for row in arrays[0][self._block]]
        if self._layout.flat_keys:
            blocks = [array[self._block] for array in arrays]
            leaves = [
                (key, block, leaf.shape, _plain_dtypes(block), _array_writer(leaf, block))
                for (key, leaf), block in zip(self._layout.tree.items(), blocks, strict=True)
            ]
            return [_DictRow(leaves, write, k) for k in range(len(self.marks))]
        return [self._checking_row(arrays, write, k) for k in range(len(self.marks))]

    def _checking_row(self, arrays: list[Array], write: _Writer, k: int) -> _Row | _ArrayRow:
        if self._layout.is_array and self._layout.tree.shape:
            return _ArrayRow(arrays[0][self._block][k], write, k)
        return _Row(write, k)

    def odd_observation(self, slot: int, k: int, value: Any) -> None:
        """Store an observation that the row's fast copy refused.

        The env will probably return more of that kind, so the row checks each value from now on.
        """
        self.rows[slot][k] = row = self._checking_row(self._slots[slot], self.writers[slot], k)
        row[:] = value

    def odd_reward(self, k: int, reward: object) -> None:
        """Store a reward that is an array. Raise unless it is one number or fits the space."""
        try:
            array = np.asarray(reward)
        except (ValueError, TypeError, RuntimeError):
            array = np.asarray(None)
        shape = self._vectors.shape[1:]
        if array.dtype.kind in "biuf" and array.size == 1:
            self.rewards[k] = float(array.item())
        elif array.dtype.kind in "biuf" and array.shape == shape:
            self.rewards[k] = 0.0
            self._vectors[k] = array
            self.marks[k] |= HAS_REWARD_VECTOR
        else:
            expected = f"shape {shape}, as in reward_space" if shape else "one number"
            raise mismatch("reward", (), expected, f"{reward!r:.60}") from None

    def kept(self, info: Info | None) -> Info | None:
        """Return the part of an info that `info_keys` asks for."""
        if self.info_keys is None or not info:
            return info
        return {key: info[key] for key in self.info_keys if key in info}

    def info(self, k: int, info: Info | None) -> None:
        if info:
            self.infos.write(k, info)
            self.marks[k] |= HAS_INFO

    def reset_info(self, k: int, info: Info | None) -> None:
        if info:
            self._reset_infos.write(k, info)
            self.marks[k] |= HAS_RESET_INFO

    def final_observation(self, k: int, value: object) -> int:
        """Store an episode's last observation without a cast. Return the mark that says where it
        is.
        """
        if self._write_final(k, value):
            return 0
        # Pickle it now. If the reset crashes, the ring holds no other copy of these leaves.
        if self._layout.has_objects:
            self._finals.write_pickled(k, value)
        else:
            self._finals.write(k, value)
        return HAS_FINAL_RECORD

    def _writer(self, arrays: list[Array], *, final: bool) -> _Writer:
        layout, targets = self._layout, iter(arrays)
        if layout.is_array:
            return _array_writer(layout.tree, arrays[0][self._block])
        leaves = [
            _array_writer(x, next(targets)[self._block]) if x.dtype else None for x in layout.leaves
        ]
        return functools.partial(self._write_nested, leaves, final)

    def _write_nested(
        self, leaves: list[_Writer | None], final: bool, k: int, value: object
    ) -> bool:
        exact, objects = True, []
        for write, part in zip(leaves, self._layout.split(value, "observation")):  # noqa: B905
            if write is None:
                objects.append(part)
            elif not write(k, part):
                exact = False
        if objects and not final:
            self._objects.write(k, objects)
            self.latest_objects[k] = objects
        return final and exact and not objects and _same_nesting(self._layout.tree, value)


class _Row:
    """Lets `row[:] = value` call a writer, so that the hot loop treats all rows alike."""

    __slots__ = ("_k", "_write")

    def __init__(self, write: _Writer, k: int) -> None:
        self._write, self._k = write, k

    def __setitem__(self, _: slice, value: object) -> None:
        self._write(self._k, value)


class _ArrayRow:
    """A row that stores an array of the right shape itself, which saves a call in every step."""

    __slots__ = ("_dtypes", "_k", "_shape", "_target", "_write")

    def __init__(self, target: Array, write: _Writer, k: int) -> None:
        self._target, self._shape, self._dtypes = target, target.shape, _plain_dtypes(target)
        self._write, self._k = write, k

    def __setitem__(self, _: slice, value: object) -> None:
        if type(value) is np.ndarray and value.shape == self._shape and value.dtype in self._dtypes:
            self._target[...] = value
        else:
            self._write(self._k, value)


class _DictRow:
    """A row that stores a flat dict of arrays itself, which saves calls in every step."""

    __slots__ = ("_k", "_leaves", "_write")

    def __init__(
        self,
        leaves: list[tuple[Hashable, Array, tuple[int, ...], set[DType], _Writer]],
        write: _Writer,
        k: int,
    ) -> None:
        self._leaves, self._write, self._k = leaves, write, k

    def __setitem__(self, _: slice, value: Any) -> None:
        k, ndarray = self._k, np.ndarray
        for key, block, shape, dtypes, write_leaf in self._leaves:
            try:
                part = value[key]
            except (KeyError, IndexError, TypeError):
                self._write(k, value)  # It raises the error that names the key.
                return
            if type(part) is ndarray and part.shape == shape and part.dtype in dtypes:
                block[k] = part
            else:
                write_leaf(k, part)


def _plain_dtypes(target: Array) -> set[DType]:
    """Return the dtypes that need no check. Floats qualify, as losing precision is allowed."""
    floats = (np.float32, np.float64) if target.dtype.kind == "f" else ()
    return {target.dtype, *map(np.dtype, floats)}


def _array_writer(leaf: Leaf, target: Array) -> _Writer:
    """Return a writer that copies usual values directly, and passes others to `Leaf.fit`."""
    dtype, shape, is_float = target.dtype, leaf.shape, target.dtype.kind == "f"

    def write_array(k: int, value: object) -> bool:
        if type(value) is np.ndarray and value.shape == shape:
            exact: bool = value.dtype == dtype
            if exact or (is_float and value.dtype.kind == "f"):
                target[k] = value
                return exact
        target[k] = leaf.fit(value)
        return False

    if shape or dtype != np.int64:
        return write_array
    integers: Any = target.data

    def write_integer(k: int, value: object) -> bool:
        if (type(value) is int and -(1 << 62) < value < 1 << 62) or type(value) is np.int64:
            integers[k] = value
            return False
        return write_array(k, value)

    return write_integer


def _same_nesting(tree: Any, value: Any) -> bool:
    if type(tree) is Leaf:
        return True
    if type(tree) is not type(value) or len(tree) != len(value):
        return False
    keys = tree if type(tree) is dict else range(len(tree))
    return all(_same_nesting(tree[key], value[key]) for key in keys)
