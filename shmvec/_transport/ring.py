"""The memory that the trainer and all its workers share. Every array has one row per env.

    actions, action_codes   written by the trainer, read by the row's worker
    slots                   observations: the ring. The trainer names the slot for each request
    final                   the last observation of an episode that was reset in the same step
    rewards, marks          marks say how the step ended, and which records it wrote
    records, schema_ids     infos and the like, one record per lane (see records.py)

A row belongs to its worker from request to reply, and to the trainer otherwise.
"""

from __future__ import annotations

import dataclasses
import enum
import math
import mmap
from typing import Any

import numpy as np

from shmvec._transport.layout import Array, Layout
from shmvec._transport.system import Bell

LINE = 128  # Two cache lines, since processors fetch them in pairs.
RECORD_BYTES = 4096 + 64  # Not a power of two, or all rows would compete for one cache set.
ACTION_ITEM_BYTES = 8  # Actions keep the caller's dtype, so there is room for the widest.

# Marks are plain ints because every step tests them.
TERMINATED, TRUNCATED, HAS_INFO, HAS_RESET_INFO, HAS_FINAL_RECORD, UNTOUCHED = 1, 2, 4, 8, 16, 32
DONE = TERMINATED | TRUNCATED


class Lane(enum.IntEnum):
    INFO = 0
    RESET_INFO = 1
    FINAL = 2
    """A final observation whose types aren't the space's own."""
    MASK = 3
    OBJECTS = 4
    """The observation's object leaves. They have no record, only a pickle."""


@dataclasses.dataclass(frozen=True)
class RingSpec:
    num_envs: int
    observation: Layout
    action: Layout
    slots: int

    @property
    def slot_bytes(self) -> int:
        sizes = (leaf.size * np.dtype(leaf.dtype).itemsize for leaf in self.observation.arrays)
        return sum(_aligned(self.num_envs * size) for size in sizes)

    def regions(self) -> list[tuple[tuple[int, ...], Any]]:
        """Shape and dtype of each region, in the order that `Ring` unpacks them."""
        n, lanes = self.num_envs, int(Lane.OBJECTS)
        return [
            ((Bell.SIZE,), np.uint8),
            ((self.slots + 1, self.slot_bytes), np.uint8),
            ((n,), np.float64),
            ((n,), np.uint8),
            ((lanes, n), np.int64),
            ((lanes, n, RECORD_BYTES), np.uint8),
            ((len(self.action.leaves), n), np.uint8),
            *(((n, leaf.size * ACTION_ITEM_BYTES), np.uint8) for leaf in self.action.leaves),
        ]

    @property
    def size(self) -> int:
        return sum(_aligned(math.prod(s) * np.dtype(d).itemsize) for s, d in self.regions())


class Ring:
    def __init__(self, spec: RingSpec, fd: int, *, create: bool) -> None:
        self.spec = spec
        # Never closed by hand: the mapping goes with its last view, which the user may hold.
        self.memory = mmap.mmap(fd, spec.size)
        self.bell = Bell(self.memory, create=create)
        views = _carve(np.frombuffer(self.memory, np.uint8), _places(spec.regions()))
        _, slots, self.rewards, self.marks, self.schema_ids, self.records, *actions = views
        self.action_codes, *self.actions = actions
        self._leaves = _places(
            [((spec.num_envs, *x.shape), x.dtype) for x in spec.observation.arrays]
        )
        *self.slots, self.final = (_carve(slot, self._leaves) for slot in slots)
        self._slot_bytes = spec.slot_bytes

    def fresh_views(self, slot: int) -> tuple[Array, list[Array]]:
        """New views of a slot, and the array that lives for as long as any view of them does."""
        size = self._slot_bytes
        root = np.frombuffer(self.memory, np.uint8, size, Bell.SIZE + slot * size)
        return root, _carve(root, self._leaves)


def _aligned(size: int) -> int:
    return -(-size // LINE) * LINE


def _places(regions: list[tuple[tuple[int, ...], Any]]) -> list[tuple[Any, ...]]:
    places, offset = [], 0
    for shape, dtype in regions:
        places.append((shape, np.dtype(dtype), offset))
        offset += _aligned(math.prod(shape) * np.dtype(dtype).itemsize)
    return places


def _carve(raw: Array, places: list[tuple[Any, ...]]) -> list[Array]:
    """`raw` is an array, not the mapping itself, so that the views keep the mapping open."""
    return [np.ndarray(shape, dtype, raw, offset) for shape, dtype, offset in places]
