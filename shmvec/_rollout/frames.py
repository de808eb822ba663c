"""Putting the logs of the workers together, and reading single steps from them."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Any

import numpy as np

from shmvec._engine.batch import ENDED, Batch
from shmvec._rollout.log import RolloutLog, StepRecords
from shmvec._types import Array, Info
from shmvec._wire.layout import mismatch
from shmvec._wire.records import RecordReader
from shmvec._wire.ring import (
    HAS_INFO,
    HAS_RESET_INFO,
    LOGGED_RECORDS,
    TERMINATED,
    TRUNCATED,
    Record,
    RingSpec,
    selector,
)
from shmvec._wire.serial import Serializer

_HAS_RECORD = {kind: selector(mark) for kind, mark in LOGGED_RECORDS.items()}
_POSITIONS = {kind: position for position, kind in enumerate(LOGGED_RECORDS)}


class Frames:
    """The steps of a rollout. It doesn't refer to the ring, so it can be read at any later time."""

    def __init__(
        self,
        spec: RingSpec,
        records: RecordReader,
        steps: int,
        first: list[Array],
        logs: dict[tuple[range, int], RolloutLog],
    ) -> None:
        self._spec = spec
        self._decode = records.decode
        self._entries: dict[int, list[tuple[range, StepRecords]]] = collections.defaultdict(list)
        self.obs = [np.empty((steps + 1, *array.shape), array.dtype) for array in first]
        for obs, array in zip(self.obs, first, strict=True):
            obs[0] = array
        model = next(iter(logs.values()))
        self.names = model.decisions.names
        self.marks, self.rewards, self.reward_vectors, *self.decisions = (
            np.empty((steps, spec.rows, *x.shape[2:]), x.dtype)
            for x in (*model.results[:3], *model.decisions.arrays)
        )
        while logs:
            (block, start), log = logs.popitem()
            self._add(spec.span(block), start, log, records)

    def _add(self, rows: range, start: int, log: RolloutLog, records: RecordReader) -> None:
        kinds = [(x.dtype, x.shape[2:]) for x in log.decisions.arrays]
        if (log.decisions.names, kinds) != (
            self.names,
            [(x.dtype, x.shape[2:]) for x in self.decisions],
        ):
            raise mismatch(
                "the policy's result", (), "the same dtypes and extras in every worker", str(kinds)
            )
        columns = self.marks, self.rewards, self.reward_vectors, *(obs[1:] for obs in self.obs)
        pairs = zip((*columns, *self.decisions), (*log.results, *log.decisions.arrays), strict=True)
        for column, part in pairs:
            column[start : start + log.steps, rows.start : rows.stop] = part[: log.steps]
        for step, entry in log.entries().items():
            if step < log.steps:
                self._entries[start + step].append((rows, entry))
            if entry.forms:
                records.learn(entry.forms, {})

    def objects(self, first: list[object]) -> list[Any]:
        """Return the observation leaves that aren't arrays, each indexed by step and row."""
        if not first:
            return []
        steps = [first]
        for step in range(len(self.marks)):
            entries = sorted(self._entries[step], key=lambda pair: pair[0].start)
            pickles = filter(None, (entry.objects for _, entry in entries))
            steps.append([x for data in pickles for x in Serializer.load(data, "obs")])
        return list(zip(*(zip(*rows, strict=True) for rows in steps), strict=True))

    def last_reset_infos(self) -> dict[int, Info]:
        """Return the info of each row's latest reset within a step, if it had one."""
        ended = self.marks & (TERMINATED | TRUNCATED) != 0
        last_steps = len(ended) - 1 - ended[::-1].argmax(axis=0)
        records = functools.cache(functools.partial(self.records, kind=Record.RESET_INFO))
        rows = ended.any(axis=0).nonzero()[0].tolist()
        return {row: records(int(last_steps[row])).get(row, {}) for row in rows}

    def batch(self, step: int) -> Batch:
        return _Frame(self, step)

    def records(self, step: int, kind: Record) -> dict[int, Any]:
        found: dict[int, object] = {}
        for rows, entry in self._entries.get(step, ()):
            if data := entry.records[_POSITIONS[kind]]:
                chosen = self._rows_marked(step, rows, _HAS_RECORD[kind])
                spills = entry.spills and [
                    entry.spills.get(self._spec.record_offset(kind, row)) for row in chosen
                ]
                found.update(zip(chosen, self._decode(data, len(chosen), spills), strict=True))
        return found

    def finals(self, step: int) -> dict[int, object]:
        layout, found = self._spec.observation, {}
        for rows, entry in self._entries.get(step, ()):
            if entry.finals and not layout.has_objects:
                ended = self._rows_marked(step, rows, ENDED)
                pairs = zip(entry.finals, self.obs, strict=True)
                arrays = [
                    np.ndarray((len(ended), *x.shape[2:]), x.dtype, data) for data, x in pairs
                ]
                for i, row in enumerate(ended):
                    leaves = [array[i, ...].copy() for array in arrays]
                    found[row] = leaves[0] if layout.is_array else layout.join(leaves)
        return found | self.records(step, Record.FINAL)

    def _rows_marked(self, step: int, rows: range, chosen: bytes) -> list[int]:
        marks = self.marks[step].tobytes()[rows.start : rows.stop]
        return list(itertools.compress(rows, marks.translate(chosen)))


class _Frame(Batch):
    """One step of a rollout, for a face's conventions of infos. It has no arrays."""

    def __init__(self, frames: Frames, step: int) -> None:
        self.marks = frames.marks[step].tobytes()
        self.rows = range(len(self.marks))
        self._infos = frames.records(step, Record.INFO)
        if self.has_endings:
            self._reset_infos = frames.records(step, Record.RESET_INFO)
            self._finals = frames.finals(step)

    def info(self, i: int) -> Info:
        return self._infos[i] if self.marks[i] & HAS_INFO else {}

    def all_infos(self) -> list[Info]:
        return list(map(self._infos.__getitem__, self.rows))

    def reset_info(self, i: int) -> Info:
        return self._reset_infos[i] if self.marks[i] & HAS_RESET_INFO else {}

    def final_observation(self, i: int) -> object:
        return self._finals[i]

    def info_table(self, dtype_of: object) -> None:
        return None
