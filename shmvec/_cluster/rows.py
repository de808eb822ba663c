"""Copying rows between two rings of the same shape, on different machines."""

from __future__ import annotations

import dataclasses

from shmvec._types import Array
from shmvec._wire.records import RecordReader
from shmvec._wire.ring import DONE, Ring


def export_actions(ring: Ring, rows: list[int]) -> list[Array]:
    return [array[rows] for array in (ring.action_codes.T, *ring.actions)]


def import_actions(ring: Ring, rows: list[int], actions: list[Array]) -> None:
    for array, own in zip((ring.action_codes.T, *ring.actions), actions, strict=True):
        array[rows] = own


def _every_step(ring: Ring, slot: int) -> list[Array]:
    """Return the arrays that every step writes to."""
    return [ring.marks, ring.rewards, ring.reward_vectors, *ring.slots[slot]]


@dataclasses.dataclass
class RowCopy:
    """The results in some rows of a node's ring, on their way to the trainer's ring.

    Records stay as bytes, because the node may lack the classes that their pickles name.
    """

    rows: list[int]
    arrays: list[Array]
    ended: list[int]
    finals: list[Array]
    records: dict[int, bytes]

    @classmethod
    def export(cls, ring: Ring, records: RecordReader, rows: list[int]) -> RowCopy:
        arrays = [array[rows] for array in _every_step(ring, 0)]
        ended = [row for row, mark in zip(rows, arrays[0].tolist(), strict=True) if mark & DONE]
        finals = [array[ended] for array in ring.final]
        return cls(rows, arrays, ended, finals, records.export(rows))

    def store(self, ring: Ring, records: RecordReader, slot: int) -> None:
        for array, own in zip(_every_step(ring, slot), self.arrays, strict=True):
            array[self.rows] = own
        for array, own in zip(ring.final, self.finals, strict=True):
            array[self.ended] = own
        records.store(self.rows, self.records)
