"""What the trainer remembers so that it can rebuild an env and end the episode that was lost."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from time import monotonic
from typing import Any

import numpy as np

from shmvec._engine.job import Job
from shmvec._engine.results import Results
from shmvec._transport.messages import Build, Phase
from shmvec._transport.ring import DONE, HAS_INFO, TERMINATED, TRUNCATED, UNTOUCHED, Lane
from shmvec._transport.serial import Serializer
from shmvec.errors import ShmVecError

RESTART_WINDOW = 3600.0


@dataclasses.dataclass
class History:
    """One env's, across its restarts and across `close()`."""

    factory: bytes
    attributes: dict[str, bytes] = dataclasses.field(default_factory=dict)
    monitor_files: list[str] = dataclasses.field(default_factory=list)
    kept_options: bytes | None = None
    seed: int | None = None
    builds: int = 0
    restarts: int = 0
    failures: list[tuple[float, int | None]] = dataclasses.field(default_factory=list)
    """When, and after how many steps."""

    def next_build(self) -> Build:
        build = Build(
            self.factory, [*self.attributes.values()], self.monitor_files, self.kept_options
        )
        if self.builds:  # New, yet the same on every run of a seeded script.
            entropy = None if self.seed is None else [abs(self.seed), self.builds]
            build.seed = int(np.random.SeedSequence(entropy).generate_state(1)[0]) >> 1
        self.builds += 1
        return build

    def may_restart(self, error: ShmVecError, limit: int) -> bool:
        """Count a failure. Those with no step between them never expire, however far apart."""
        now, steps = monotonic(), error.steps
        kept = [
            x for x in self.failures if now - x[0] < RESTART_WINDOW or x[1] == steps is not None
        ]
        self.failures = [*kept, (now, steps)]
        if len(self.failures) <= limit:
            return True
        self.failures.clear()
        error._append(f"It had already been restarted {limit} times, which is max_restarts.")
        return False


class Recovery:
    def __init__(self, histories: list[History], serializer: Serializer, *, enabled: bool) -> None:
        self.histories, self.enabled = histories, enabled
        self._serializer = serializer
        self.undelivered: dict[int, Build] = {}
        """Builds whose ending hasn't come back yet. A second failure must not lose it."""

    def attach(self, results: Results) -> None:
        # Copies: the user may edit a lent slot, and a dying worker may leave half a row.
        self._results, ring = results, results.ring
        self._arrays = [np.zeros_like(array) for array in ring.final] if self.enabled else []
        self._marks = np.full_like(ring.marks, UNTOUCHED)
        self._objects: dict[int, bytes] = {}
        self._has_objects = ring.spec.observation.has_objects

    def note(self, job: Job, envs: range | list[int]) -> None:
        """Remember what a job that has succeeded for these envs did to them."""
        if job.phase is Phase.STEP:
            if self.enabled:
                self._keep(envs, job.slot)
            return
        given = [(env, job.payload[env]) for env in envs if env in job.payload]
        for env, order in given:
            history = self.histories[env]
            if job.phase is Phase.RESET:
                history.kept_options = order.kept_options
                history.seed = history.seed if order.seed is None else order.seed
            elif order.attribute is not None:
                history.attributes.pop(order.attribute, None)  # Repeated in the order last set.
                history.attributes[order.attribute] = order.call
        if self.enabled and job.phase is Phase.RESET:
            self._keep([env for env, _ in given], job.slot)

    def _keep(self, envs: range | list[int], slot: int) -> None:
        ring = self._results.ring
        rows = slice(envs.start, envs.stop) if type(envs) is range else envs
        for kept, array in zip(self._arrays, ring.slots[slot], strict=True):
            kept[rows] = array[rows]
        self._marks[rows] = ring.marks[rows]
        if self._has_objects:
            pickles = self._results.records.pickles
            self._objects.update((env, pickles[Lane.OBJECTS, env]) for env in envs)
        if self.undelivered:
            for env in envs:
                self.undelivered.pop(env, None)

    def rebuild(
        self, env: int, failure: str | None, *, ended: bool = False, whole: bool = True
    ) -> Build:
        """A new env for one that was lost.

        `ended`: the ring holds the episode's true end, which is delivered instead of a truncation.
        `whole`: the worker's report came too, and with it the pickled parts of that ending.
        """
        history = self.histories[env]
        history.restarts += 1
        build = history.next_build()
        build.failure = failure
        ending = self._true_ending(env, whole) if ended else None
        if ending is None and env in self.undelivered:
            before = self.undelivered[env]
            build.ending, build.episode_over = before.ending, before.episode_over
        elif self.enabled and self._marks[env] != UNTOUCHED:
            obs, reward, terminated, truncated, info = ending or (
                self._last(env),
                0.0,
                False,
                True,
                {},
            )
            info = info if failure is None else {**info, "failure": failure}
            result = obs, reward, terminated, truncated, info
            build.ending = self._serializer.dump(result, "the last observation", env)
            build.episode_over = bool(self._marks[env] & DONE)
        self.undelivered[env] = build
        return build

    def _last(self, env: int) -> Any:
        objects = (
            self._serializer.load(self._objects[env], "an observation") if self._objects else []
        )
        arrays = [array[env].copy() for array in self._arrays]
        return self._results.ring.spec.observation.merge(arrays, objects)

    def _true_ending(self, env: int, whole: bool) -> tuple[Any, ...] | None:
        results = self._results
        mark = int(results.ring.marks[env])
        if not mark & DONE:
            return None
        if not whole:
            results.records.pickles.pop((Lane.INFO, env), None)
            results.records.pickles.pop((Lane.FINAL, env), None)
        try:
            obs = results.final_observation(env, mark)
        except KeyError:  # Its form or its pickle died with the worker. The ring has it, cast.
            if self._has_objects:
                return None
            obs = results.final_observation(env, 0)
        info: Any = {}
        with contextlib.suppress(KeyError):
            info = results.records.read(Lane.INFO, env) if mark & HAS_INFO else {}
        reward = float(results.ring.rewards[env])
        return obs, reward, bool(mark & TERMINATED), bool(mark & TRUNCATED), info

    def afresh(self, envs: Iterable[int]) -> dict[int, Build]:
        """Builds for envs that owe no ending: at the start, or in a reset after a failure."""
        return {env: self.histories[env].next_build() for env in envs}
