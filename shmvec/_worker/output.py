"""Checking a block's results and storing them in the ring."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec._transport.layout import Array, Leaf, mismatch
from shmvec._transport.messages import Report
from shmvec._transport.records import RecordWriter
from shmvec._transport.ring import HAS_FINAL_RECORD, HAS_INFO, Lane, Ring
from shmvec._transport.serial import Serializer

_INFO = int(Lane.INFO)
_Writer = Callable[[int, Any], bool]
"""Stores env k's value, and says whether the ring now holds it exactly, type and all."""


class Output:
    """Envs are numbered `k` within the block."""

    def __init__(self, ring: Ring, envs: range, serializer: Serializer, report: Report) -> None:
        self._block, self._first = slice(envs.start, envs.stop), envs.start
        self._layout, self._serializer, self._report = ring.spec.observation, serializer, report
        self.rewards: Any = ring.rewards[self._block].data
        self.marks = ring.marks[self._block].data
        self.record = RecordWriter(ring, serializer, report.forms, report.pickles).write
        self.latest: list[Any] = [None] * len(envs)
        self.writers = [self._writer(slot, final=False) for slot in ring.slots]
        self._write_final = self._writer(ring.final, final=True)
        self._no_marks = bytes(len(envs))
        # `rows[slot][k][:] = obs` stores an observation. For a vector that is a memoryview, which
        # checks dtype and length and copies in one cheap call.
        is_vector = self._layout.is_array and len(self._layout.tree.shape) == 1
        self.rows: list[list[Any]] = [
            [row.data for row in arrays[0][self._block]]
            if is_vector and arrays[0].dtype.char in "bBhHiIlLqQfd?"
            else [_Row(write, k) for k in range(len(envs))]
            for arrays, write in zip(ring.slots, self.writers, strict=True)
        ]

    def odd_observation(self, slot: int, k: int, value: Any) -> None:
        """An env that returns one such observation will return more."""
        self.rows[slot][k] = row = _Row(self.writers[slot], k)
        row[:] = value

    def _writer(self, arrays: list[Array], *, final: bool) -> _Writer:
        layout, targets = self._layout, iter(arrays)
        if layout.is_array:
            return _array_writer(layout.tree, arrays[0][self._block])
        leaves = [x.dtype and _array_writer(x, next(targets)[self._block]) for x in layout.leaves]
        return functools.partial(self._write_nested, leaves, final)

    def _write_nested(self, leaves: list[Any], final: bool, k: int, value: Any) -> bool:
        exact, objects = True, []
        for write, part in zip(leaves, self._layout.split(value, "observation")):  # noqa: B905
            if write is None:
                objects.append(part)
            elif not write(k, part):
                exact = False
        if objects and not final:
            pickled = self._serializer.dump_result(objects, "observation", value)
            self._report.pickles[Lane.OBJECTS, self._first + k] = pickled
        return final and exact and not objects and _same_nesting(self._layout.tree, value)

    def clear_marks(self, ks: Sequence[int]) -> None:
        if len(ks) == len(self._no_marks):
            self.marks[:] = self._no_marks
        else:
            for k in ks:
                self.marks[k] = 0

    def info(self, k: int, info: Any) -> None:
        self.record(_INFO, self._first + k, info)
        self.marks[k] |= HAS_INFO

    def final_observation(self, k: int, value: Any) -> int:
        """Store it as the env gave it, uncast. Return the mark that says where it went."""
        if self._write_final(k, value):
            return 0
        self.record(Lane.FINAL, self._first + k, value)
        return HAS_FINAL_RECORD


class _Row:
    __slots__ = ("_k", "_write")

    def __init__(self, write: _Writer, k: int) -> None:
        self._write, self._k = write, k

    def __setitem__(self, _: slice, value: Any) -> None:
        self._write(self._k, value)


def _array_writer(leaf: Leaf, target: Array) -> _Writer:
    """What envs usually return takes the shortest way, and all else goes through `Leaf.fit`."""
    dtype, shape, is_float = target.dtype, leaf.shape, target.dtype.kind == "f"

    def write_array(k: int, value: Any) -> bool:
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

    def write_integer(k: int, value: Any) -> bool:
        if (type(value) is int and -(1 << 62) < value < 1 << 62) or type(value) is np.int64:
            integers[k] = value
            return False
        return write_array(k, value)

    return write_integer


def one_number(reward: Any) -> float:
    try:
        array = np.asarray(reward)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise mismatch("reward", (), "one number", f"{reward!r:.60}") from None
    return float(array.item())


def _same_nesting(tree: Any, value: Any) -> bool:
    if type(tree) is Leaf:
        return True
    if type(tree) is not type(value) or len(tree) != len(value):
        return False
    keys = tree if type(tree) is dict else range(len(tree))
    return all(_same_nesting(tree[key], value[key]) for key in keys)
