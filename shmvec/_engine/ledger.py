"""What the trainer remembers of each env, so that it can build it again and end a lost episode."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shmvec._engine.batch import Results
from shmvec._types import Array, EnvStep
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Job, Outcome
from shmvec._wire.messages import Build, Description, History, Reply, keeping
from shmvec._wire.ring import DONE, UNTOUCHED, Record
from shmvec._wire.serial import Parcel, Serializer


class Ledger:
    """Holds each env's history and, if envs can be restarted, a copy of its last good rows.

    After Ctrl-C the scheduler may pass in the same outcome twice, so recording it must be
    repeatable.
    """

    def __init__(self, count: int, *, keeps_rows: bool) -> None:
        self.histories = {env: History(Parcel(None)) for env in range(count)}
        self.descriptions: dict[int, Description] = {}
        self.apart: dict[int, str] = {}
        """The envs that were found unable to share a process, each with its reason."""
        self.keeps_rows = keeps_rows
        self.owed: dict[int, Build] = {}
        """The builds whose new env has yet to deliver the end of the old env's episode.

        If the new env fails too, the next build takes that ending over.
        """
        self._results: Results | None = None

    def take_factories(self, factories: list[Parcel]) -> None:
        for env, factory in enumerate(factories):
            self.histories[env] = self.histories[env]._replace(factory=factory)

    def attach(self, results: Results | None) -> None:
        self.owed = {}
        self._results = results
        if results is not None:
            # The ledger keeps copies, because the user may edit a lent slot, and a dying worker may
            # leave a row half written.
            ring = results.ring
            self._arrays = [np.zeros_like(array) for array in ring.final if self.keeps_rows]
            self._marks = np.full_like(ring.marks, UNTOUCHED)
            self._objects: dict[int, list[object]] = {}

    def note_outcome(self, job: Job, block: range, done: Sequence[int], outcome: Outcome) -> None:
        """Record a job's outcome. `done` lists the envs for which the job succeeded."""
        order = job.order
        if outcome.reply is not None:
            self._record_reply(outcome.reply)
        named = [env for env in done if env in order.by_env] if order.by_env else ()
        for env in named:
            self.histories[env] = order.remember(env, self.histories[env])
        for env, call in outcome.reply.kept if outcome.reply else ():
            history = self.histories[env]
            self.histories[env] = history._replace(kept_calls=keeping(history.kept_calls, call))
        if not self.keeps_rows:
            return
        if (rows := order.last_rows(outcome)) is not None and not job.is_cancelled:
            self._keep_copies(block, *rows)
        elif order.phase in (Phase.STEP, Phase.RESET):
            self.keep_rows(done if order.phase is Phase.STEP else named, order.slot)

    def _record_reply(self, reply: Reply) -> None:
        if (reply.forms or reply.spills) and self._results is not None:
            self._results.records.learn(reply.forms, reply.spills)
        self.descriptions.update(reply.descriptions)
        self.apart.update(reply.apart)
        for env, description in reply.descriptions.items():
            self.histories[env] = self.histories[env]._replace(memo=description.memo)

    def note_restart(self, histories: dict[int, History], retry: Job | None) -> None:
        self.histories.update(histories)
        if retry is not None:
            self.owed.update({env: build for env, build in retry.builds.items() if build.ending})

    def first_builds(self) -> dict[int, Build]:
        """Return how to build every env, for the workers that are about to start."""
        self.apart = {}
        builds = {}
        for env, history in self.histories.items():
            self.histories[env], builds[env] = history.next_build()
        return builds

    def keep_rows(self, envs: Sequence[int], slot: int) -> None:
        """Copy these envs' rows from the ring, as their last good rows."""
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

    def _keep_copies(self, envs: range, arrays: list[Array], objects: bytes | None) -> None:
        """Keep last rows that came in a job's output, instead of in the ring.

        `arrays` has the marks and the observations' arrays. `objects` has the other leaves,
        pickled.
        """
        assert self._results is not None
        rows = self._results.ring.spec.span(envs)
        for kept, array in zip((self._marks, *self._arrays), arrays, strict=True):
            kept[rows.start : rows.stop] = array
        if objects is not None:
            self._objects.update(zip(rows, Serializer.load(objects, "an observation"), strict=True))
        for env in envs:
            self.owed.pop(env, None)

    def truncation(self, env: int) -> tuple[list[EnvStep], list[bool]] | None:
        """Return step results that truncate the env's episode at its last good rows.

        Also return, for each row, whether its episode had already ended there. Return None if the
        env has had no episode.
        """
        if self._results is None or not self.keeps_rows:
            return None
        spec = self._results.ring.spec
        rows = spec.rows_of([env])
        if self._marks[rows[0]] & UNTOUCHED:
            return None
        ending: list[EnvStep] = [(self._observation(row), 0.0, False, True, {}) for row in rows]
        return ending, (self._marks[rows] & DONE != 0).tolist()

    def _observation(self, row: int) -> object:
        assert self._results is not None
        arrays = [array[row].copy() for array in self._arrays]
        return self._results.ring.spec.observation.merge(arrays, self._objects.get(row, []))

    def true_ending(self, env: int, *, replied: bool) -> list[EnvStep] | None:
        """Return the step results that ended the env's episode just before the failure, if any."""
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
        return list(filter(None, ending)) if all(ending) else None
