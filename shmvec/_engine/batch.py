"""The result of a step or a reset, for a face to put into its own conventions."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmvec._memory.forms import Form
from shmvec._memory.layout import Array, mismatch
from shmvec._memory.records import RecordReader
from shmvec._memory.ring import (
    DONE,
    HAS_FINAL_RECORD,
    HAS_INFO,
    HAS_RESET_INFO,
    HAS_REWARD_VECTOR,
    TERMINATED,
    TRUNCATED,
    Record,
    Ring,
    selector,
)
from shmvec._memory.schemas import HEADER

_INFO, _RESET_INFO = int(Record.INFO), int(Record.RESET_INFO)
_FINAL_LOST = "The final observation was lost with the worker, so the one before it stands in."


ENDED, WITH_INFO, WITH_NEWS = selector(DONE), selector(HAS_INFO), selector(DONE | HAS_INFO)
_TERMINATED, _TRUNCATED = selector(TERMINATED), selector(TRUNCATED)


class Results:
    """The trainer's view of the ring."""

    def __init__(self, ring: Ring, *, reward_vectors: bool) -> None:
        self.ring = ring
        self.records = RecordReader(ring)
        self.all_rows = range(ring.spec.rows)
        self._layout = ring.spec.observation
        self._has_objects = self._layout.has_objects
        self.is_simple = self._layout.is_array and not ring.spec.reward_shape
        """The observation is one array, and the reward one number."""
        self._reward_vectors = reward_vectors

    def batch(
        self, rows: Sequence[int], arrays: list[Array], rewards: Array, marks: bytes
    ) -> Batch:
        # Each leaf that is no array becomes a tuple with an item for each row.
        objects = list(zip(*self.objects(rows), strict=True)) if self._has_objects else ()
        obs = self._layout.merge(arrays, objects)
        if self.ring.spec.reward_shape:
            vectors = self.ring.reward_vectors[list(rows)]
            rewards = self.choose_rewards(np.frombuffer(marks, np.uint8), rewards, vectors)
        return Batch(self, rows, obs, rewards, marks)

    def objects(self, rows: Sequence[int]) -> list[Any]:
        return [self.records.read(Record.OBJECTS, row) for row in rows] if self._has_objects else []

    def choose_rewards(self, marks: Array, numbers: Array, vectors: Array) -> Array:
        """A wrapper may make numbers of an env's vectors, so what the envs return decides."""
        is_vector = marks & HAS_REWARD_VECTOR != 0
        if is_vector.any() and numbers.any():
            raise mismatch("reward", (), "a vector from every env or from none", "both kinds")
        if is_vector.any() or numbers.any():
            self._reward_vectors = bool(is_vector.any())
        if not self._reward_vectors:
            return numbers
        vectors[~is_vector] = 0
        return vectors

    def reward(self, row: int) -> Any:
        if self.ring.marks[row] & HAS_REWARD_VECTOR:
            return self.ring.reward_vectors[row].copy()
        return float(self.ring.rewards[row])

    def final_observation(self, row: int, mark: int) -> Any:
        if mark & HAS_FINAL_RECORD:
            return self.records.read(Record.FINAL, row)
        if self.is_simple:
            return self.ring.final[0][row, ...].copy()
        return self._layout.join([array[row, ...].copy() for array in self.ring.final])

    def true_ending(self, row: int, previous: Any, *, replied: bool) -> tuple[Any, ...] | None:
        """The step result that ended a row's episode, if the ring holds one.

        The `previous` observation stands in for a final one that was to come with the lost reply.
        """
        mark, records = int(self.ring.marks[row]), self.records
        if not mark & DONE:
            return None
        info = {}
        if mark & HAS_INFO and (replied or records.is_self_contained(Record.INFO, row)):
            with contextlib.suppress(Exception):  # Which would have been an error of its own.
                info = records.read(Record.INFO, row)
        if replied or records.is_self_contained(Record.FINAL, row):
            obs = self.final_observation(row, mark)
        elif self._has_objects:
            obs, info = previous, {**info, "failure": _FINAL_LOST}
        else:
            obs = self.final_observation(row, mark & ~HAS_FINAL_RECORD)  # The ring has it, cast.
        return obs, self.reward(row), bool(mark & TERMINATED), bool(mark & TRUNCATED), info


class Batch:
    """Its arrays are the caller's. Its infos must be read before these envs get another job.

    `i` counts its own rows. Marks are bytes, and searched as bytes, because most are zero and numpy
    is slow on so little.
    """

    __slots__ = ("marks", "obs", "results", "rewards", "rows")

    def __init__(
        self, results: Results, rows: Sequence[int], obs: Any, rewards: Array, marks: bytes
    ) -> None:
        self.results = results
        self.rows = rows
        self.obs = obs
        self.rewards = rewards
        self.marks = marks

    def pick(self, chosen: bytes = WITH_NEWS) -> list[int]:
        find, found, i = self.marks.translate(chosen).find, [], -1
        while (i := find(1, i + 1)) >= 0:
            found.append(i)
        return found

    def flags(self) -> tuple[Array, Array]:
        """Terminated and truncated."""
        marks = bytearray(self.marks)
        terminated = np.frombuffer(marks.translate(_TERMINATED), bool).copy()
        return terminated, np.frombuffer(marks.translate(_TRUNCATED), bool).copy()

    def info(self, i: int) -> Any:
        return self.results.records.read(_INFO, self.rows[i]) if self.marks[i] & HAS_INFO else {}

    def all_infos(self) -> list[Any]:
        """Of a lock-step batch in which every row has one."""
        return self.results.records.read_all(_INFO)

    def reset_info(self, i: int) -> Any:
        """Of the reset that followed within the same step."""
        has_one = self.marks[i] & HAS_RESET_INFO
        return self.results.records.read(_RESET_INFO, self.rows[i]) if has_one else {}

    def final_observation(self, i: int) -> Any:
        return self.results.final_observation(self.rows[i], self.marks[i])

    @property
    def has_endings(self) -> bool:
        return 1 in self.marks.translate(ENDED)

    def final_arrays(self) -> Any:
        """Of a lock-step batch whose observation is all arrays. Only rows that ended are valid."""
        ring = self.results.ring
        return ring.spec.observation.join([array.copy() for array in ring.final])

    def info_table(self, dtype_of: Any) -> Array | None:
        """All infos as one structured array, if they have one form and `dtype_of` gives a type."""
        records = self.results.records
        rows: Any = slice(None) if type(self.rows) is range else self.rows
        ids = records.ids[_INFO, rows].tolist()
        if ids.count(ids[0]) < len(ids) or ids[0] not in records.schemas:
            return None
        form: Form = records.schemas[ids[0]].form
        if (dtype := dtype_of(form)) is None or dtype.names is None:
            return None
        content = self.results.ring.records[_INFO, :, HEADER : HEADER + dtype.itemsize]
        table: Array = content.view(dtype)[rows, 0]
        return table
