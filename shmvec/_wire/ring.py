"""The memory that the trainer and all its workers share.

    actions, action_codes   written by the trainer, read by the row's worker
    slots                   observations. The trainer names the slot that each request writes to
    final                   the last observation of an episode that was reset in the same step
    rewards, marks          marks say how the step ended, and what else it wrote
    records                 infos and the like, one record of each kind (see records.py)

Every array has a row for each env, or `width` rows for a batched one. A row has one writer at a
time: it belongs to its worker from request to reply, and to the trainer otherwise. The scheduler
keeps at most one job open for an env, and gives a worker's rows to another only once it has ended.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from shmvec._os import Bell, SharedFile
from shmvec._types import Array, DType
from shmvec._wire.layout import Layout

LINE = 128  # Arrays are aligned to two cache lines, since processors fetch them in pairs.
RECORD_BYTES = 4096 + 64  # With a power of two, all rows would compete for one cache set.
_PAGE, _MOST_PAGES, _RECORDS_BYTES = 4096, 16, 8 << 20
ACTION_ITEM_BYTES = 8  # Actions keep the caller's dtype, so there is room for the widest.

# These are the bits of a row's mark. They are plain ints, not an enum, as every step tests them.
TERMINATED = 1
TRUNCATED = 2
HAS_INFO = 4
HAS_RESET_INFO = 8
HAS_FINAL_RECORD = 16
HAS_REWARD_VECTOR = 32
UNTOUCHED = 64  # A reset left this env out.
ABSENT = 128  # The row's next action is ignored, as for an agent that has left the episode.
DONE = TERMINATED | TRUNCATED
Region = tuple[tuple[int, ...], DTypeLike | None]
"""The shape and the dtype of an array."""
Place = tuple[tuple[int, ...], DType, int]
"""The same, with the array's offset."""


class Record(enum.IntEnum):
    """The kinds of record. Each row has a place for one of each."""

    INFO = 0
    RESET_INFO = 1
    FINAL = 2
    """A final observation whose types aren't the space's own."""
    OBJECTS = 3
    """The leaves of the observation that aren't arrays."""
    EXTRA = 4
    """What the hook of a face, such as SB3's, adds to a step's result."""


LOGGED_RECORDS = {
    Record.INFO: HAS_INFO,
    Record.RESET_INFO: HAS_RESET_INFO,
    Record.FINAL: HAS_FINAL_RECORD,
}
"""The kinds of record that a step may leave out, each with the bit that says it was written."""


def roomy_record_bytes(rows: int) -> int:
    """Return a record's size, which is larger for few rows. A larger value takes a slower way."""
    pages = _RECORDS_BYTES // (len(Record) * rows * _PAGE)
    return RECORD_BYTES + _PAGE * (min(max(pages, 1), _MOST_PAGES) - 1)


def selector(bits: int) -> bytes:
    """Return a table for `marks.translate` that gives 1 if a mark has any of the bits, else 0."""
    return bytes(mark & bits != 0 for mark in range(256))


@dataclasses.dataclass(frozen=True)
class RowSpec:
    """The shapes of what one env reads and writes. They are the same for all envs of a ring."""

    observation: Layout
    action: Layout
    width: int = 1
    reward_shape: tuple[int, ...] = ()
    record_bytes: int = RECORD_BYTES


@dataclasses.dataclass(frozen=True, kw_only=True)
class RingSpec(RowSpec):
    """All that a process needs to know to find the arrays in a ring's memory."""

    num_envs: int
    slots: int = 1

    @property
    def rows(self) -> int:
        return self.num_envs * self.width

    def span(self, envs: range) -> range:
        """Return the rows of these envs."""
        return range(envs.start * self.width, envs.stop * self.width)

    def record_offset(self, kind: Record, row: int) -> int:
        return (kind * self.rows + row) * self.record_bytes

    def rows_of(self, envs: Iterable[int]) -> list[int]:
        if self.width == 1:
            return list(envs)
        return [row for env in envs for row in self.span(range(env, env + 1))]

    @property
    def slot_bytes(self) -> int:
        sizes = (leaf.size * np.dtype(leaf.dtype).itemsize for leaf in self.observation.arrays)
        return sum(aligned(self.rows * size) for size in sizes)

    def regions(self) -> list[Region]:
        """Return the shape and dtype of each region, in the order in which `Ring` unpacks them."""
        rows = self.rows
        return [
            ((Bell.SIZE,), np.uint8),
            ((self.slots + 1, self.slot_bytes), np.uint8),
            ((rows,), np.float64),
            ((rows, *self.reward_shape), np.float64),
            ((rows,), np.uint8),
            ((len(Record), rows, self.record_bytes), np.uint8),
            ((len(self.action.leaves), rows), np.uint8),
            *(((rows, leaf.size * ACTION_ITEM_BYTES), np.uint8) for leaf in self.action.leaves),
        ]

    @property
    def size(self) -> int:
        return sum(aligned(math.prod(s) * np.dtype(d).itemsize) for s, d in self.regions())


class Ring:
    """One process's views of the shared arrays."""

    def __init__(self, spec: RingSpec, file: SharedFile, *, create: bool) -> None:
        if create:
            file.reserve(spec.size)
        self.spec = spec
        self.memory = file.map(spec.size)
        bell, slots, *rest = carve(self.memory, places(spec.regions()))
        self.bell = Bell(bell, create=create)
        self.rewards, self.reward_vectors, self.marks, self.records, *actions = rest
        self.action_codes, *self.actions = actions
        self._leaves = places([((spec.rows, *x.shape), x.dtype) for x in spec.observation.arrays])
        *self.slots, self.final = (carve(slot, self._leaves) for slot in slots)
        self.slot_memory = slots

    def fresh_views(self, slot: int) -> tuple[Array, list[Array]]:
        """Return a new base array for a slot, and new views of the slot's leaves.

        The base lives as long as any view of those leaves, so it shows whether the user still has
        one.
        """
        root = np.frombuffer(self.slot_memory[slot].data, np.uint8)
        return root, carve(root, self._leaves)


def aligned(size: int) -> int:
    return -(-size // LINE) * LINE


def places(regions: Sequence[Region]) -> list[Place]:
    """Lay the regions out one after another, and return the shape, dtype and offset of each."""
    found, offset = [], 0
    for shape, dtype in regions:
        found.append((shape, np.dtype(dtype), offset))
        offset += aligned(math.prod(shape) * np.dtype(dtype).itemsize)
    return found


def carve(raw: Array, places: list[Place]) -> list[Array]:
    """Return a view of `raw` for each of these places."""
    return [np.ndarray(shape, dtype, raw, offset) for shape, dtype, offset in places]
