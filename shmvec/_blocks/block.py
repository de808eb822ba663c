"""The one place where envs are stepped, reset and called."""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
import functools
import math
import os
import types
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from shmvec import _os
from shmvec._blocks import calls, effects, rebuilding, resuming
from shmvec._blocks.env import Env, State
from shmvec._blocks.episodes import play_episode
from shmvec._blocks.faults import Outgrown
from shmvec._blocks.output import Output
from shmvec._blocks.playing import Roller
from shmvec._blocks.roster import Home, Roster
from shmvec._memory.actions import ActionReader
from shmvec._memory.counters import HISTORY
from shmvec._memory.messages import (
    BlockSpec,
    Call,
    Episode,
    Phase,
    Prepare,
    Repeat,
    Request,
    Reset,
    Restore,
    Save,
)
from shmvec._memory.ring import Ring

ENDLESS_STEPS = 100_000
_RESET = int(Phase.RESET)  # Looking up an enum's member costs as much as storing a reward.


class Block(Roster):
    def __init__(self, spec: BlockSpec, indices: range, home: Home) -> None:
        super().__init__(spec, indices, home)
        self._same_step = spec.same_step
        self._resets_at_once = spec.same_step
        self._steps_to_checkup: float = 1

    def attach(self, ring: Ring) -> None:
        rows = ring.spec.span(self.indices)
        self._width = ring.spec.width
        self.out = Output(ring, rows, self.serializer, self.report)
        self._actions = ActionReader(ring, rows)
        self._ring = ring
        if not hasattr(self, "_roller"):  # The same ring may come again; the policy stays.
            self._roller = Roller(self, ring, counts_memory=self._spec.max_memory is not None)

    def step_all(self, slot: int, actions: Any = None) -> None:
        """By default with the actions in the ring."""
        out, counters, envs = self.out, self.counters, self._in_order
        out.marks[:] = out.no_marks  # Before any stamp: after a crash, a stamp vouches for them.
        row = counters.rounds[0] % HISTORY
        began = counters.history[row]
        self._step(envs, self._actions.read_all() if actions is None else actions, slot, began)
        began[len(envs)] = perf_counter()
        counters.rounds[0] += 1
        if row == HISTORY - 1:
            counters.add_up_history(len(envs))
            self._count_down(HISTORY)
            self.audit(Phase.STEP)

    # What differs between envs of one row and batched ones.

    @abc.abstractmethod
    def _step(self, envs: Sequence[Env], actions: list[Any], slot: int, began: Any) -> None:
        """`actions` has one for each row of these envs. Each env's stamp goes into `began`."""

    @abc.abstractmethod
    def _store_reset(self, env: Env, result: Any, slot: int) -> None: ...

    @abc.abstractmethod
    def _store_autoreset(self, env: Env, result: Any, slot: int) -> None:
        """Beside the ending of an episode, which stays."""

    @abc.abstractmethod
    def _repeat_observation(self, env: Env, slot: int) -> None: ...

    @abc.abstractmethod
    def _store_latest(self, env: Env, slot: int) -> None: ...

    @abc.abstractmethod
    def _reset_as_step(self, env: Env, result: Any) -> Any: ...

    @abc.abstractmethod
    def _ending_as_step(self, ending: list[Any]) -> Any: ...

    @abc.abstractmethod
    def _with_failure(self, info: Any, failure: str) -> Any: ...

    @abc.abstractmethod
    def _may_never_end(self, env: Env) -> bool: ...

    # Jobs.

    def serve(self, phase: int, indices: Sequence[int] | None, request: Request, slot: int) -> None:
        if phase == Phase.START or self.report.faults:
            return
        if not self._spec.has_spares:
            self._serve(phase, indices, request, slot)
            return
        self._resets_at_once = self._same_step and phase == Phase.ROLLOUT
        self._serve(phase, indices, request, slot)
        if phase in (Phase.STEP, Phase.ROLLOUT) and self._in_order[0].state is State.RESET_DUE:
            self.report.wants_relief.add(True)

    def _serve(
        self, phase: int, indices: Sequence[int] | None, request: Request, slot: int
    ) -> None:
        orders = request.orders
        if phase == Phase.STEP and indices is None and not orders:
            self.step_all(slot)
            return
        envs = [self._envs[index] for index in (self.indices if indices is None else indices)]
        if phase == Phase.STEP:
            self._step_some(envs, orders, slot)
            return
        if request.roll is not None:
            with self._calling(self.indices.start, Phase.ROLLOUT):
                self._roller.roll(request.roll, None if indices is None else envs, slot)
            return
        for env in envs:
            if phase == Phase.EVALUATE:
                self._evaluate(env, orders[env.index])
            elif phase == Phase.CALL:
                self._obey_call(env, orders[env.index], slot)
            else:
                with self._calling(env.index, Phase.RESET):
                    self._obey_reset(env, orders.get(env.index), slot)
        self.audit(Phase(phase))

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
                self.out.marks[row] = 0
        self._step_and_count(fit, actions, slot)

    def step_again(self, envs: Sequence[Env], actions: Any, slot: int) -> None:
        """These envs, with their part of the whole block's `actions`."""
        rows = [env.k * self._width + j for env in envs for j in range(self._width)]
        for row in rows:
            self.out.marks[row] = 0
        self._step_and_count(envs, [actions[row] for row in rows], slot)

    def repeat_rebuilt(self, slot: int) -> None:
        """Put the last observations of lost envs where a policy looks."""
        for env in self._in_order:
            self.enter_scope(env.index)
            if env.build is not None:
                self._repeat_observation(env, slot)
            elif self.is_batched:  # Lanes may have been rebuilt too.
                self._store_latest(env, slot)

    def _evaluate(self, env: Env, episode: Episode) -> None:
        try:
            self.enter_scope(env.index)
            played = play_episode(self, env, episode, self._ring)
            self.report.answers[env.index] = self.serializer.dump_result(played, "the last info")
        except BaseException as error:
            self._fault(env.index, error, counted=False)

    def _step_and_count(self, envs: Sequence[Env], actions: Any, slot: int) -> None:
        counters = self.counters
        began = counters.began[Phase.STEP]
        self._step(envs, actions, slot, began)
        end = perf_counter()
        for env in reversed(envs):
            counters.other_steps[env.k] += 1
            counters.busy_time[env.k] += end - began[env.k]
            end = began[env.k]
        self._count_down(1)
        self.audit(Phase.STEP)

    def _obey_reset(self, env: Env, order: Any, slot: int) -> None:
        if order is None:
            self._repeat_observation(env, slot)
        elif isinstance(order, Reset):
            env.options = order.kept_options
            result = self.reset_env(env, dict(order.arguments.open("the reset options")))
            self._store_reset(env, result, slot)
        elif isinstance(order, Restore):
            resuming.restore(self, env, order, slot)
        elif isinstance(order, Prepare):
            env.options = order.kept_options
            seed = order.seed
            if seed is None and env.build is not None and env.build.seed is None:
                seed = rebuilding.seed_for_spare(env.own, self.home.shift)
            env.held = self._reset(env, _kept_arguments(env), seed)
            self.counters.reset_time[env.k] += perf_counter() - self.counters.began[_RESET][env.k]
            self.enter(env, State.RESET_DUE)
        else:
            self._store_autoreset(env, self._autoreset(env), slot)
            self.counters.episode_began[env.k] -= 1  # The step was another copy's.
            self.enter(env, State.PLAYING)

    def reset_env(self, env: Env, arguments: dict[str, Any]) -> Any:
        counters, k = self.counters, env.k
        result = self._reset(env, arguments)
        counters.episodes[k] += 1
        counters.episode_began[k] = counters.steps(k)
        counters.reset_time[k] += perf_counter() - counters.began[Phase.RESET][k]
        return result

    def _obey_call(self, env: Env, order: Call | Repeat | Save, slot: int) -> None:
        if isinstance(order, Call):
            self._call(env, order)
            return
        with self._calling(env.index, Phase.CALL):
            if isinstance(order, Repeat):
                self._store_latest(env, slot)
            if isinstance(order, Save) and env.k == 0:
                self._roller.note_checkpoint()
                self.enter_scope(env.index)
            saved = resuming.save(self, env) if isinstance(order, Save) else None
            self.report.answers[env.index] = self.serializer.dump_result(saved, "its state")

    def _call(self, env: Env, call: Call) -> None:
        if env.build is not None and env.build.ending is not None and not env.has_episode:
            with self._calling(env.index, Phase.RESET):  # Methods expect an env in mid-episode.
                rebuilding.begin_episode(env, self.report.notices)
        with self._calling(env.index, Phase.CALL):
            if env.recorder is not None:
                env.recorder.note_call(call)
            _keep_latest(env)
            function, *arguments = call.call.open("the call's arguments")
            if call.keep_as is not None or function is calls.apply:
                self.note_users_code()
            if call.keep_as is None:
                result = self._call_once(env, function, arguments)
            else:
                result = function(env.own, *arguments)
                env.extra = self._spec.hook.extra(env.own)
            if call.as_extra:
                self.out.extras.write(env.k, result)
                result = None
            self.report.answers[env.index] = self.serializer.dump_result(result, "the result")

    def _call_once(self, env: Env, function: Any, arguments: list[Any]) -> Any:
        """No other copy of the env gets this call, so it is reported if it changes something."""
        known = set(env.call_watch.changers)
        result = env.call_watch.call(env.own, function, arguments)
        for name in env.call_watch.changers - known:
            self.report.changes.add((env.index, name))
            if self._spec.has_spares:
                self.report.notices.update(effects.missed_by_spares(name))
        return result

    def store_extras(self) -> None:
        """An extra that can't be had is left empty, which makes the trainer ask."""
        began, extras = self.counters.began[Phase.CALL], self.out.extras
        for env in self._envs.values():
            began[env.k] = perf_counter()
            try:
                if env.extra is not None and env.build is None:
                    self.enter_scope(env.index)
                    extras.write(env.k, env.extra())
                    continue
            except Exception:
                pass
            extras.erase(env.k)

    # An env's states.

    def enter(self, env: Env, state: State) -> None:
        env.state = state
        if state is State.PLAYING:
            env.stepper = env.player
        else:
            env.stepper = types.SimpleNamespace(step=functools.partial(self._stand_in, env))

    def _stand_in(self, env: Env, _action: Any) -> Any:
        """It goes through the ordinary loop, so every autoreset mode gets restarts unchanged."""
        self.counters.other_steps[env.k] -= 1  # It is about to be counted as a step.
        if env.state is State.RESET_DUE:
            result = self._autoreset(env)
            self.enter(env, State.PLAYING)
            return self._reset_as_step(env, result)
        assert env.build is not None and env.build.ending is not None
        ending = env.build.ending.open("the last observation")
        env.build = dataclasses.replace(env.build, failure=None)  # The ending tells it.
        return self._ending_as_step(ending)

    def _autoreset(self, env: Env) -> Any:
        counters, k = self.counters, env.k
        counters.began[_RESET][k] = start = perf_counter()
        if env.resets_plainly:
            result = env.player.reset()
        elif env.held is not None:
            result, env.held = env.held, None
        else:
            result = self._reset(env, _kept_arguments(env))
        counters.episodes[k] += 1
        counters.episode_began[k] = counters.other_steps[k] + counters.rounds[0] + 1
        counters.autoreset_time[k] += perf_counter() - start
        return result

    def _reset(self, env: Env, arguments: dict[str, Any], derived: int | None = None) -> Any:
        """A `derived` seed is not the user's, so the env need not accept it."""
        build, limit = env.build, self._spec.max_memory
        if build is None:
            if limit is not None and _os.memory_of(os.getpid()) - self._roller.own_bytes > limit:
                raise Outgrown
        elif derived is None and (build.force_seed or arguments.get("seed") is None):
            derived = build.seed
        env.build = env.held = None
        env.resets_plainly = env.options is None and limit is None and not self._spec.has_spares
        reset = functools.partial(self._reset_player, env, **arguments)
        if derived is None:
            obs, info = reset()
        else:
            obs, info = rebuilding.reset_with_derived_seed(reset, derived, self.report.notices)
        if build is not None and build.failure is not None:
            info = self._with_failure(info, build.failure)
        self.enter(env, State.PLAYING)
        return obs, info

    def _reset_player(self, env: Env, /, **arguments: Any) -> Any:
        if env.scope is not None and arguments.get("seed") is not None:
            for scope in dict.fromkeys([self.policy_scope, env.scope]):
                scope.enter()  # type: ignore[union-attr]
                scope.seeding.seed(arguments["seed"])  # type: ignore[union-attr]
        return env.player.reset(**calls.reset_arguments(env.own, arguments))

    def _count_down(self, steps: int) -> None:
        """Report an episode that may never end, and look again when the next could be one."""
        self._steps_to_checkup -= steps
        if self._steps_to_checkup > 0:
            return
        envs = filter(self._may_never_end, self._envs.values())
        lengths = {env.index: self.counters.episode_length(env.k) for env in envs}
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


def _keep_latest(env: Env) -> None:
    """An env may reuse the array of its last observation in a call, as for drawing a frame."""
    if env.latest is not env.copy_of_latest:
        with contextlib.suppress(Exception):  # A tensor with a gradient, say, can't be copied.
            is_array = type(env.latest) is np.ndarray
            env.latest = env.latest.copy() if is_array else copy.deepcopy(env.latest)
        env.copy_of_latest = env.latest


def _kept_arguments(env: Env) -> dict[str, Any]:
    return {"options": env.options.open("the options")} if env.options else {}
