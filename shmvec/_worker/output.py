"""Checking a block's results and storing them in the ring."""

from __future__ import annotations

from typing import Any

import numpy as np

from shmvec._transport.layout import Array, Leaf, mismatch
from shmvec._transport.messages import Report
from shmvec._transport.records import RecordWriter
from shmvec._transport.ring import HAS_FINAL_RECORD, Lane, Ring
from shmvec._transport.serial import Serializer


class Output:
    """Envs are numbered `k` within the block."""

    def __init__(self, ring: Ring, envs: range, serializer: Serializer, report: Report) -> None:
        block = slice(envs.start, envs.stop)
        self._layout = layout = ring.spec.observation
        self._first, self._serializer, self._report = envs.start, serializer, report
        self.rewards, self.marks = ring.rewards[block].data, ring.marks[block].data
        self.slots = [[array[block] for array in slot] for slot in ring.slots]
        self._final = [array[block] for array in ring.final]
        self.record = RecordWriter(ring, serializer, report.forms, report.pickles).write
        self._dtypes = [leaf.dtype and np.dtype(leaf.dtype) for leaf in layout.leaves]
        # An observation that is an ndarray of this dtype and shape needs no further check.
        self.dtype = self.slots[0][0].dtype if layout.is_array else None
        self.shape = layout.tree.shape if layout.is_array else None
        count = len(envs) if layout.is_array else 0
        self.rows = [[slot[0][k, ...] for k in range(count)] for slot in self.slots]

    def observation(self, slot: int, k: int, value: Any) -> None:
        if objects := self._store(self.slots[slot], k, value)[1]:
            pickled = self._serializer.dump_result(objects, "observation", value)
            self._report.pickles[Lane.OBJECTS, self._first + k] = pickled

    def final_observation(self, k: int, value: Any) -> int:
        """Store it as the env gave it, uncast. Return the mark that says where it went."""
        exact = self._store(self._final, k, value)[0]
        if exact and (self.dtype is not None or _same_nesting(self._layout.tree, value)):
            return 0
        self.record(Lane.FINAL, self._first + k, value)
        return HAS_FINAL_RECORD

    def _store(self, arrays: list[Array], k: int, value: Any) -> tuple[bool, list[Any]]:
        """Return whether the arrays now hold the value exactly, and the leaves they can't hold."""
        if type(value) is np.ndarray and value.dtype is self.dtype and value.shape == self.shape:
            arrays[0][k] = value
            return True, []
        exact, objects, targets = True, [], iter(arrays)
        parts = self._layout.split(value, "observation")
        for leaf, dtype, part in zip(self._layout.leaves, self._dtypes, parts, strict=True):
            if dtype is None:
                exact = False
                objects.append(part)
            elif type(part) is np.ndarray and part.dtype == dtype and part.shape == leaf.shape:
                next(targets)[k] = part
            else:
                exact = False
                next(targets)[k] = part if _is_small_int(part, leaf) else leaf.fit(part)
        return exact, objects

    def odd_reward(self, k: int, reward: Any) -> None:
        try:
            array = np.asarray(reward)
        except (ValueError, TypeError, RuntimeError):
            array = np.asarray(None)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise mismatch("reward", (), "one number", f"{reward!r:.60}") from None
        self.rewards[k] = float(array.item())


def _is_small_int(value: Any, leaf: Leaf) -> bool:
    """What most envs give for a Discrete space. It is far cheaper to check than to `fit`."""
    if type(value) is not int and type(value) is not np.int64:
        return False
    return leaf.dtype == "<i8" and not leaf.shape and -(1 << 62) < value < 1 << 62


def _same_nesting(tree: Any, value: Any) -> bool:
    if type(tree) is Leaf:
        return True
    if type(tree) is not type(value) or len(tree) != len(value):
        return False
    keys = tree if type(tree) is dict else range(len(tree))
    return all(_same_nesting(tree[key], value[key]) for key in keys)
