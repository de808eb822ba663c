"""What the trainer remembers of each env, so that it can build it again and end a lost episode."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmvec._engine.batch import Results
from shmvec._memory.messages import Build, Call, Description, Phase, Restore, derived_seed
from shmvec._memory.ring import DONE, UNTOUCHED, Record
from shmvec._memory.serial import Parcel, Serializer
from shmvec._memory.track import Track
from shmvec._runners.base import Job


class Entry(NamedTuple):
    """One env's, across its restarts and across `close()`."""

    factory: Parcel
    kept_calls: tuple[Call, ...] = ()
    memo: Any = None
    kept_options: Parcel | None = None
    seed: int | None = None
    builds: int = 0
    restarts: int = 0
    failures: tuple[tuple[float, int | None], ...] = ()
    """When, and after how many steps."""
    was_reset: bool = False
    unkept_calls: tuple[str, ...] = ()
    """The names of calls that have changed the env, and that a new env won't get."""

    def next_build(self) -> tuple[Entry, Build]:
        seed = derived_seed(self.seed, self.builds) if self.builds else None
        build = Build(self.factory, self.kept_calls, self.memo, self.kept_options, seed)
        build = dataclasses.replace(build, lost_calls=self.unkept_calls)
        return self._replace(builds=self.builds + 1), build

    def keeping(self, call: Call) -> Entry:
        """The call replaces an earlier one of its name. If that one came before the first reset,
        the reset may depend on it, so this one will come before the reset too.
        """
        others = [x for x in self.kept_calls if x.keep_as != call.keep_as]
        earlier = [x.after_reset for x in self.kept_calls if x.keep_as == call.keep_as]
        call = dataclasses.replace(call, after_reset=self.was_reset and all(earlier))
        return self._replace(kept_calls=(*others, call))


class Ledger:
    """Noting the same thing twice changes nothing."""

    def __init__(self, factories: list[Parcel], *, keeps_rows: bool) -> None:
        self.entries = {env: Entry(factory) for env, factory in enumerate(factories)}
        self.keeps_rows = keeps_rows
        self.owed: dict[int, Build] = {}
        """Builds whose ending hasn't come back yet. A second failure must not lose it."""
        self._results: Results | None = None

    def attach(self, results: Results | None) -> None:
        self.owed = {}
        self._results = results
        if results is not None:
            # Copies: the user may edit a lent slot, and a dying worker may leave half a row.
            ring = results.ring
            self._arrays = [np.zeros_like(array) for array in ring.final if self.keeps_rows]
            self._marks = np.full_like(ring.marks, UNTOUCHED)
            self._objects: dict[int, Any] = {}

    def note_built(self, descriptions: dict[int, Description]) -> None:
        for env, description in descriptions.items():
            self.entries[env] = self.entries[env]._replace(memo=description.memo)

    def note_changes(self, changes: Iterable[tuple[int, str]]) -> None:
        for env, name in changes:
            entry = self.entries[env]
            if name not in entry.unkept_calls:
                self.entries[env] = entry._replace(unkept_calls=(*entry.unkept_calls, name))

    def note_done(self, job: Job, envs: Sequence[int]) -> None:
        """The job has succeeded for these envs."""
        if job.phase in (Phase.ROLLOUT, Phase.EVALUATE):
            return
        if job.phase is Phase.STEP:
            if self.keeps_rows:
                self.keep_rows(envs, job.slot)
            return
        ordered = [env for env in envs if env in job.orders]
        for env in ordered:
            entry, order = self.entries[env], job.orders[env]
            if isinstance(order, Restore):
                names = "kept_calls", "kept_options", "seed", "builds"
                entry = entry._replace(was_reset=True, **{x: getattr(order, x) for x in names})
                kept = (dataclasses.replace(x, after_reset=True) for x in entry.kept_calls)
                self.entries[env] = entry._replace(kept_calls=tuple(kept))
            elif job.phase is Phase.RESET:
                seed = entry.seed if order.seed is None else order.seed
                self.entries[env] = entry._replace(
                    kept_options=order.kept_options, seed=seed, was_reset=True
                )
            elif order.keep_as is not None:
                self.entries[env] = entry.keeping(order)
        if self.keeps_rows and job.phase is Phase.RESET:
            self.keep_rows(ordered, job.slot)

    def keep_rows(self, envs: Sequence[int], slot: int) -> None:
        assert self._results is not None
        ring = self._results.ring
        rows = ring.spec.span(envs) if isinstance(envs, range) else ring.spec.rows_of(envs)
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        for kept, array in zip(self._arrays, ring.slots[slot], strict=True):
            kept[index] = array[index]
        self._marks[index] = ring.marks[index]
        if ring.spec.observation.has_objects:
            read = self._results.records.read
            self._objects.update({row: read(Record.OBJECTS, row) for row in rows})
        if self.owed:
            for env in envs:
                self.owed.pop(env, None)

    def keep_last_step(self, envs: range, track: Track) -> None:
        """Of a rollout. After a failure the ring may hold half of a later one."""
        if not self.keeps_rows or self._results is None:
            return
        spec = self._results.ring.spec
        rows = spec.span(envs)
        marks, _, _, *arrays = (column[-1] for column in track.results)
        for kept, array in zip((self._marks, *self._arrays), (marks, *arrays), strict=True):
            kept[rows.start : rows.stop] = array
        if spec.observation.has_objects:
            objects = Serializer.load(track.entries()[track.steps - 1].objects, "an observation")
            self._objects.update(zip(rows, objects, strict=True))
        for env in envs:
            self.owed.pop(env, None)

    def truncation(self, env: int) -> tuple[list[Any], list[bool]] | None:
        """Step results that cut the env's episode off at its last good rows, and whether each
        had ended there anyway. None if it has had no episode.
        """
        if self._results is None or not self.keeps_rows:
            return None
        spec = self._results.ring.spec
        rows = spec.rows_of([env])
        if self._marks[rows[0]] & UNTOUCHED:
            return None
        ending: list[Any] = [(self._observation(row), 0.0, False, True, {}) for row in rows]
        return ending, (self._marks[rows] & DONE != 0).tolist()

    def _observation(self, row: int) -> Any:
        assert self._results is not None
        arrays = [array[row].copy() for array in self._arrays]
        return self._results.ring.spec.observation.merge(arrays, self._objects.get(row, []))

    def true_ending(self, env: int, *, replied: bool) -> list[Any] | None:
        """The step results with which the env's episode had just ended, if it had."""
        assert self._results is not None
        rows = self._results.ring.spec.rows_of([env])
        if not (self._results.ring.marks[rows] & DONE).all():
            return None
        if (truncation := self.truncation(env)) is None:
            return None
        ending = [
            self._results.true_ending(row, previous, replied=replied)
            for row, (previous, *_) in zip(rows, truncation[0], strict=True)
        ]
        return ending if all(ending) else None
