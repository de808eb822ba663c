"""The one place where envs are stepped, reset and called."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from time import monotonic
from typing import Any

from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._blocks.env import Env, State
from shmvec._blocks.faults import Outgrown
from shmvec._blocks.output import Output
from shmvec._blocks.roster import Home, Roster
from shmvec._memory.actions import ActionReader
from shmvec._memory.counters import HISTORY
from shmvec._memory.messages import BlockSpec, Call, Phase, Reset
from shmvec._memory.ring import Ring

ENDLESS_STEPS = 100_000
_RESET = int(Phase.RESET)  # Looking up an enum's member costs as much as storing a reward.


class Block(Roster):
    def __init__(self, spec: BlockSpec, indices: range, home: Home) -> None:
        super().__init__(spec, indices, home)
        self._same_step = spec.autoreset is AutoresetMode.SAME_STEP
        self._steps_to_checkup: float = 1

    def attach(self, ring: Ring) -> None:
        rows = ring.spec.span(self.indices)
        self._width = ring.spec.width
        self._out = Output(ring, rows, self._serializer, self.report)
        self._actions = ActionReader(ring, rows)

    def step_all(self, slot: int) -> None:
        out, counters, envs = self._out, self._counters, self._in_order
        out.marks[:] = out.no_marks  # Before any stamp: after a crash, a stamp vouches for them.
        row = counters.rounds[0] % HISTORY
        began = counters.history[row]
        self._step(envs, self._actions.read_all(), slot, began)
        began[len(envs)] = monotonic()
        counters.rounds[0] += 1
        if row == HISTORY - 1:
            counters.add_up_history(len(envs))
            self._count_down(HISTORY)

    # What differs between envs of one row and batched ones.

    @abc.abstractmethod
    def _step(self, envs: Sequence[Env], actions: list[Any], slot: int, began: Any) -> None:
        """`actions` has one for each row of these envs. Each env's stamp goes into `began`."""

    @abc.abstractmethod
    def _store_reset(self, env: Env, result: Any, slot: int) -> None: ...

    @abc.abstractmethod
    def _repeat_observation(self, env: Env, slot: int) -> None: ...

    @abc.abstractmethod
    def _reset_as_step(self, env: Env, result: Any) -> Any: ...

    @abc.abstractmethod
    def _ending_as_step(self, ending: list[Any]) -> Any: ...

    @abc.abstractmethod
    def _with_failure(self, info: Any, failure: str) -> Any: ...

    @abc.abstractmethod
    def _may_never_end(self, env: Env) -> bool: ...

    # Jobs.

    def serve(
        self, phase: int, indices: Sequence[int] | None, orders: dict[int, Any], slot: int
    ) -> None:
        if phase == Phase.START or self.report.faults:
            return
        if phase == Phase.STEP and indices is None and not orders:
            self.step_all(slot)
            return
        envs = [self._envs[index] for index in (self.indices if indices is None else indices)]
        if phase == Phase.STEP:
            self._step_some(envs, orders, slot)
            return
        for env in envs:
            if phase == Phase.CALL:
                self._call(env, orders[env.index])
            else:
                self._reset_or_repeat(env, orders.get(env.index), slot)

    def _step_some(self, envs: list[Env], orders: dict[int, Any], slot: int) -> None:
        fit, actions = [], []
        for env in envs:
            rows = range(env.k * self._width, (env.k + 1) * self._width)
            try:
                pickled = orders[env.index].open("the action") if orders else [[]] * len(rows)
            except Exception as error:
                self._fault(env.index, error, Phase.STEP)
                continue
            fit.append(env)
            for row, leaves in zip(rows, pickled, strict=True):
                actions.append(self._actions.read(row, list(leaves)))
                self._out.marks[row] = 0
        self._step_and_count(fit, actions, slot)

    def _step_and_count(self, envs: Sequence[Env], actions: Any, slot: int) -> None:
        counters = self._counters
        began = counters.began[Phase.STEP]
        self._step(envs, actions, slot, began)
        end = monotonic()
        for env in reversed(envs):
            counters.other_steps[env.k] += 1
            counters.busy_time[env.k] += end - began[env.k]
            end = began[env.k]
        self._count_down(1)

    def _reset_or_repeat(self, env: Env, reset: Reset | None, slot: int) -> None:
        with self._calling(env.index, Phase.RESET):
            if reset is None:
                self._repeat_observation(env, slot)
                return
            env.options = reset.kept_options
            result = self._reset(env, dict(reset.arguments.open("the reset options")))
            counters, k = self._counters, env.k
            counters.episodes[k] += 1
            counters.episode_began[k] = counters.steps(k)
            counters.reset_time[k] += monotonic() - counters.began[Phase.RESET][k]
            self._store_reset(env, result, slot)

    def _call(self, env: Env, call: Call) -> None:
        if env.build is not None and env.build.ending is not None and not env.has_episode:
            env.has_episode = True
            with self._calling(env.index, Phase.RESET):  # Methods expect an env in mid-episode.
                env.own.reset(seed=env.build.seed)
        with self._calling(env.index, Phase.CALL):
            if env.recorder is not None:
                env.recorder.note_call(call)
            function, *arguments = call.call.open("the call's arguments")
            result = function(env.own, *arguments)
            if call.keep_as is not None:  # What was seen of the env may no longer hold.
                self.starts_nothing = False
                env.extra = self._spec.hook.extra(env.own)
            self.report.answers[env.index] = self._serializer.dump_result(result, "the result")

    def store_extras(self) -> None:
        """An extra that can't be had is left empty, which makes the trainer ask."""
        began, extras = self._counters.began[Phase.CALL], self._out.extras
        for env in self._envs.values():
            began[env.k] = monotonic()
            try:
                if env.extra is not None and env.build is None:
                    extras.write(env.k, env.extra())
                    continue
            except Exception:
                pass
            extras.erase(env.k)

    # An env's states.

    def _enter(self, env: Env, state: State) -> None:
        env.state = state
        if state is State.PLAYING:
            env.step = env.player.step
        else:
            env.step = functools.partial(self._stand_in, env)

    def _stand_in(self, env: Env, _action: Any) -> Any:
        """It goes through the ordinary loop, so every autoreset mode gets restarts unchanged."""
        self._counters.other_steps[env.k] -= 1  # It is about to be counted as a step.
        if env.state is State.RESET_DUE:
            result = self._autoreset(env)
            self._enter(env, State.PLAYING)
            return self._reset_as_step(env, result)
        assert env.build is not None and env.build.ending is not None
        ending = env.build.ending.open("the last observation")
        env.build = dataclasses.replace(env.build, failure=None)  # The ending tells it.
        return self._ending_as_step(ending)

    def _autoreset(self, env: Env) -> Any:
        counters, k = self._counters, env.k
        counters.began[_RESET][k] = start = monotonic()
        if env.resets_plainly:
            result = env.player.reset()
        else:
            kept = env.options
            result = self._reset(env, {"options": kept.open("the options")} if kept else {})
        counters.episodes[k] += 1
        counters.episode_began[k] = counters.other_steps[k] + counters.rounds[0] + 1
        counters.autoreset_time[k] += monotonic() - start
        return result

    def _reset(self, env: Env, arguments: dict[str, Any]) -> Any:
        build, limit = env.build, self._spec.max_memory
        if build is None:
            if limit is not None and _os.memory_of(os.getpid()) > limit:
                raise Outgrown
        elif build.seed is not None and (build.force_seed or arguments.get("seed") is None):
            arguments["seed"] = build.seed
        env.build = None
        env.resets_plainly = env.options is None and limit is None
        if self._home.generators is not None:
            self._home.generators.seed(arguments.get("seed"))
        obs, info = env.player.reset(**arguments)
        if build is not None and build.failure is not None:
            info = self._with_failure(info, build.failure)
        self._enter(env, State.PLAYING)
        return obs, info

    def _count_down(self, steps: int) -> None:
        """Report an episode that may never end, and look again when the next could be one."""
        self._steps_to_checkup -= steps
        if self._steps_to_checkup > 0:
            return
        envs = filter(self._may_never_end, self._envs.values())
        lengths = {env.index: self._counters.episode_length(env.k) for env in envs}
        longest = max(lengths, key=lengths.__getitem__, default=None)
        self._steps_to_checkup = math.inf
        if longest is not None and lengths[longest] < ENDLESS_STEPS:
            self._steps_to_checkup = ENDLESS_STEPS - lengths[longest]
        elif longest is not None:
            self.report.notices["endless"] = (
                f"env {longest} has no time limit and has run {ENDLESS_STEPS:,} steps in one "
                "episode. An evaluation that waits for its end may never finish; wrap it in "
                "gymnasium.wrappers.TimeLimit."
            )
