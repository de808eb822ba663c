"""Reading the results of a step or a reset from the ring, for a face to convert and return."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from shmvec._types import Array, DType, EnvStep, Info
from shmvec._wire.forms import Form
from shmvec._wire.layout import mismatch
from shmvec._wire.records import RecordReader
from shmvec._wire.ring import (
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
from shmvec._wire.schemas import HEADER

InfosOf = Callable[["Batch"], Any]
"""It puts the infos of a step into a face's own form."""
_INFO, _RESET_INFO = int(Record.INFO), int(Record.RESET_INFO)
_FINAL_LOST = "The final observation was lost with the worker, so the one before it stands in."


ENDED, WITH_INFO, WITH_NEWS = selector(DONE), selector(HAS_INFO), selector(DONE | HAS_INFO)
_TERMINATED, _TRUNCATED = selector(TERMINATED), selector(TRUNCATED)


class Results:
    """Reads observations, rewards and records from the ring, in the trainer."""

    def __init__(self, ring: Ring, *, reward_vectors: bool) -> None:
        self.ring = ring
        self.records = RecordReader(ring)
        self.all_rows = range(ring.spec.rows)
        self._layout = ring.spec.observation
        self._has_objects = self._layout.has_objects
        self.is_simple = self._layout.is_array and not ring.spec.reward_shape
        """Whether the observation is one array, and the reward one number."""
        self._reward_vectors = reward_vectors

    def batch(
        self, rows: Sequence[int], arrays: list[Array], rewards: Array, marks: bytes
    ) -> Batch:
        # Each leaf that is not an array becomes a tuple with one item per row.
        objects = list(zip(*self.objects(rows), strict=True)) if self._has_objects else ()
        obs = self._layout.merge(arrays, objects)
        if self.ring.spec.reward_shape:
            vectors = self.ring.reward_vectors[list(rows)]
            rewards = self.choose_rewards(np.frombuffer(marks, np.uint8), rewards, vectors)
        return Batch(self, rows, obs, rewards, marks)

    def objects(self, rows: Sequence[int]) -> list[Any]:
        return [self.records.read(Record.OBJECTS, row) for row in rows] if self._has_objects else []

    def choose_rewards(self, marks: Array, numbers: Array, vectors: Array) -> Array:
        """Return the reward vectors or the plain numbers, whichever the envs have written.

        `reward_space` can't decide this, because a wrapper may reduce an env's vectors to numbers.
        """
        is_vector = marks & HAS_REWARD_VECTOR != 0
        if is_vector.any() and numbers.any():
            raise mismatch("reward", (), "a vector from every env or from none", "both kinds")
        if is_vector.any() or numbers.any():
            self._reward_vectors = bool(is_vector.any())
        if not self._reward_vectors:
            return numbers
        vectors[~is_vector] = 0
        return vectors

    def reward(self, row: int) -> Array | float:
        if self.ring.marks[row] & HAS_REWARD_VECTOR:
            return cast("Array | float", self.ring.reward_vectors[row].copy())
        return float(self.ring.rewards[row])

    def final_observation(self, row: int, mark: int) -> Any:
        if mark & HAS_FINAL_RECORD:
            return self.records.read(Record.FINAL, row)
        if self.is_simple:
            return self.ring.final[0][row, ...].copy()
        return self._layout.join([array[row, ...].copy() for array in self.ring.final])

    def true_ending(self, row: int, previous: object, *, replied: bool) -> EnvStep | None:
        """Return the step result that ended a row's episode, or None if the episode hasn't ended.

        If the final observation was lost with the worker's reply, `previous` is used in its place.
        """
        mark, records = int(self.ring.marks[row]), self.records
        if not mark & DONE:
            return None
        info = {}
        if mark & HAS_INFO and (replied or records.is_self_contained(Record.INFO, row)):
            # An unreadable info must not hide the failure that is being handled.
            with contextlib.suppress(Exception):
                info = records.read(Record.INFO, row)
        if replied or records.is_self_contained(Record.FINAL, row):
            obs = self.final_observation(row, mark)
        elif self._has_objects:
            obs, info = previous, {**info, "failure": _FINAL_LOST}
        else:
            # The exact value was lost, but the ring has it cast to the space's dtype.
            obs = self.final_observation(row, mark & ~HAS_FINAL_RECORD)
        return obs, self.reward(row), bool(mark & TERMINATED), bool(mark & TRUNCATED), info


class Batch:
    """The results of one step or reset, for some rows.

    The caller owns the arrays. Infos stay in the ring, so they must be read before these envs get
    another job. The argument `i` is a position within this batch. The marks are held as bytes
    because most are zero, and searching a few bytes is faster than calling numpy.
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
        """Return the positions of the rows whose marks match a selector, such as `ENDED`."""
        find = self.marks.translate(chosen).find
        found = []
        i = -1
        while (i := find(1, i + 1)) >= 0:
            found.append(i)
        return found

    def flags(self) -> tuple[Array, Array]:
        """Return the arrays `terminated` and `truncated`."""
        marks = bytearray(self.marks)
        terminated = np.frombuffer(marks.translate(_TERMINATED), bool).copy()
        return terminated, np.frombuffer(marks.translate(_TRUNCATED), bool).copy()

    def info(self, i: int) -> Info:
        return self.results.records.read(_INFO, self.rows[i]) if self.marks[i] & HAS_INFO else {}

    def all_infos(self) -> list[Info]:
        """Return all infos. The batch must cover all envs, and each row must have an info."""
        return self.results.records.read_all(_INFO)

    def reset_info(self, i: int) -> Info:
        """Return the info of the autoreset that followed within the same step."""
        has_one = self.marks[i] & HAS_RESET_INFO
        return self.results.records.read(_RESET_INFO, self.rows[i]) if has_one else {}

    def final_observation(self, i: int) -> object:
        return self.results.final_observation(self.rows[i], self.marks[i])

    @property
    def has_endings(self) -> bool:
        return 1 in self.marks.translate(ENDED)

    def final_arrays(self) -> object:
        """Return the final observations of all envs. Only the rows that ended are valid.

        The batch must cover all envs, and every leaf of the observation must be an array.
        """
        ring = self.results.ring
        return ring.spec.observation.join([array.copy() for array in ring.final])

    def info_table(self, dtype_of: Callable[[Form], DType | None]) -> Array | None:
        """Return all infos as one structured array.

        Return None unless they all have the same form, and `dtype_of` gives a dtype for that form.
        """
        records = self.results.records
        rows: slice | Sequence[int] = slice(None) if type(self.rows) is range else self.rows
        ids = records.ids[_INFO, rows].tolist()
        if ids.count(ids[0]) < len(ids) or ids[0] not in records.schemas:
            return None
        form: Form = records.schemas[ids[0]].form
        if (dtype := dtype_of(form)) is None or dtype.names is None:
            return None
        content = self.results.ring.records[_INFO, :, HEADER : HEADER + dtype.itemsize]
        table: Array = content.view(dtype)[rows, 0]
        return table
