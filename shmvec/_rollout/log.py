"""The steps that one block plays in a rollout, logged in a file that outlives the worker's crash.

    words     steps finished, steps decided on, bytes in the log, bytes in the header
    header    a pickle of the columns' shapes and dtypes, and of the names of the policy's extras
    columns   each has an item for each step: results first, then the policy's decision
    log       a pickle for each step that wrote records or ended an episode

The words are written last, so whatever they count is whole.
"""

from __future__ import annotations

import dataclasses
import io
import math
import pickle
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmvec._os import SharedFile
from shmvec._types import Array, DType
from shmvec._wire.forms import Form
from shmvec._wire.layout import mismatch
from shmvec._wire.ring import Place, Region, aligned, carve, places

_FINISHED, _DECIDED, _LOG_BYTES, _HEADER_BYTES = range(4)
_WORDS = 32
_FIRST_LOG_BYTES = 1 << 18
_KEPT_BYTES = 4 << 20  # A file up to this size keeps its pages, which saves page faults.


class PolicyOutput(NamedTuple):
    """What the policy has returned for one step of one block."""

    arrays: list[Array]
    """The leaves of the actions, then the extras."""
    names: tuple[str, ...]
    """The names of the extras."""

    def check_like(self, first: PolicyOutput) -> None:
        """The steps of a rollout go into the same arrays, so they must be alike."""
        if self.names != first.names:
            raise mismatch("the policy's extras", (), str(first.names), str(self.names))
        for array, model in zip(self.arrays, first.arrays):  # noqa: B905
            if array.dtype != model.dtype or array.shape != model.shape:
                expected = f"{model.dtype} of shape {model.shape} as in its first step"
                raise mismatch("the policy's result", (), expected, f"{array.dtype} {array.shape}")


class StepRecords(NamedTuple):
    """A step's infos and final observations. Its marks say which rows have each of them."""

    step: int
    records: list[bytes]
    finals: list[bytes]
    spills: dict[int, bytes]
    forms: list[Form]
    objects: bytes | None


def _layout(regions: Sequence[Region], header_bytes: int) -> tuple[list[Place], int]:
    """Return where in the file each column is, and where the log begins."""
    start = aligned(_WORDS + header_bytes)
    size = sum(aligned(math.prod(shape) * np.dtype(dtype).itemsize) for shape, dtype in regions)
    return [(shape, dtype, start + at) for shape, dtype, at in places(regions)], start + size


class LogWriter:
    def __init__(
        self, file: SharedFile, steps: int, results: list[Array], first: PolicyOutput
    ) -> None:
        """`results` are the block's rows of the ring. Each step overwrites them."""
        regions = [((steps, *x.shape), x.dtype) for x in (*results, *first.arrays)]
        header = pickle.dumps((regions, len(results), first.names))
        where, self._log_start = _layout(regions, len(header))
        self._step_bytes = sum(x.nbytes for x in (*results, *first.arrays))
        self._file = file
        memory = self._map(_FIRST_LOG_BYTES)
        file.write(header, _WORDS)
        columns = carve(memory, where)
        self._first = first
        self._results = list(zip(columns, results))  # noqa: B905
        self._decisions = columns[len(results) :]
        self._words = memory[:_WORDS].data.cast("q")
        self._words[_HEADER_BYTES] = len(header)

    @property
    def written_bytes(self) -> int:
        """The log's size, which the system counts as memory of the worker."""
        return int(self._words[_DECIDED] * self._step_bytes + self._words[_LOG_BYTES])

    def _map(self, log_bytes: int) -> Array:
        self._file.reserve(self._log_start + log_bytes)
        memory = self._file.map(self._log_start + log_bytes)
        self._log = memory[self._log_start :].data
        return memory

    def decide(self, step: int, decision: PolicyOutput) -> None:
        decision.check_like(self._first)
        for column, array in zip(self._decisions, decision.arrays):  # noqa: B905
            column[step] = array
        self._words[_DECIDED] = step + 1

    def finish(self, step: int, entry: StepRecords | None) -> None:
        for column, array in self._results:
            column[step] = array
        if entry is not None:
            data = pickle.dumps(tuple(entry))
            start = self._words[_LOG_BYTES]
            end = start + len(data)
            if end > len(self._log):
                self._map(2 * end)
            self._log[start:end] = data
            self._words[_LOG_BYTES] = end
        self._words[_FINISHED] = step + 1


def _read_column(
    file: SharedFile, steps: int, shape: tuple[int, ...], dtype: DType, offset: int
) -> Array:
    """Only the steps that were written are read, or each failure would cost a whole rollout."""
    shape = steps, *shape[1:]
    return np.ndarray(shape, dtype, file.read(math.prod(shape) * dtype.itemsize, offset))


@dataclasses.dataclass
class RolloutLog:
    """A copy of the steps that were finished."""

    steps: int
    results: list[Array]
    decisions: PolicyOutput
    """These have one step more if the policy had chosen its actions, and an env then failed."""
    log: bytes

    @classmethod
    def read(cls, file: SharedFile) -> RolloutLog | None:
        words = memoryview(file.read(_WORDS, 0).ljust(_WORDS, b"\0")).cast("q")
        if not words[_DECIDED]:
            return None
        regions, count, names = pickle.loads(file.read(words[_HEADER_BYTES], _WORDS))
        where, log_start = _layout(regions, words[_HEADER_BYTES])
        results = [_read_column(file, words[_FINISHED], *place) for place in where[:count]]
        decided = [_read_column(file, words[_DECIDED], *place) for place in where[count:]]
        log = file.read(words[_LOG_BYTES], log_start)
        return cls(words[_FINISHED], results, PolicyOutput(decided, names), log)

    @staticmethod
    def clear(file: SharedFile) -> None:
        file.write(bytes(_WORDS), 0)
        if file.size > _KEPT_BYTES:
            file.shrink(_WORDS)

    @property
    def pending(self) -> PolicyOutput | None:
        arrays, names = self.decisions
        return (
            PolicyOutput([x[-1].copy() for x in arrays], names)
            if len(arrays[0]) > self.steps
            else None
        )

    def last_objects(self) -> bytes | None:
        """Return the pickle of the last step's observation leaves that are no arrays, if any."""
        if self.has_objects:
            return self.entries()[self.steps - 1].objects
        return None

    @property
    def has_objects(self) -> bool:
        """Whether observations have leaves that aren't arrays. If so, every step has an entry."""
        return bool(self.log) and StepRecords(*pickle.loads(self.log)).objects is not None

    def entries(self) -> dict[int, StepRecords]:
        file, entries = io.BytesIO(self.log), {}
        while file.tell() < len(self.log):
            entry = StepRecords(*pickle.load(file))
            entries[entry.step] = entry
        return entries
