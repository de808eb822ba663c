"""Lanes that run in the trainer's own process, with no engine under them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._advice.report import Report, report_of_lanes
from shmvec._engine import (
    Layout,
    PendingErrors,
    Phase,
    Usage,
    caller,
    closed,
    each_array,
    reentered,
)
from shmvec._rollout import Lazy, Rollout, check_request, decide, keywords_of
from shmvec._types import Array, Policy, Stats
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._definition import Env
from shmvec.compiled._infos import batched_infos
from shmvec.compiled._lanes import LaneResults, Lanes
from shmvec.compiled._params import Columns
from shmvec.errors import ShmVecError

_Result = TypeVar("_Result")


class TrainerLanes:
    """Does for `Lanes` what the engine does for `WorkerLanes`: it guards and times the calls."""

    place = "this process"

    def __init__(self, env: Env, count: int, mode: AutoresetMode) -> None:
        self._lanes = Lanes(env, count, mode)
        self._count = count
        self._action_space = env.action_space
        self._turn = threading.RLock()
        self._in_call = threading.Lock()
        self._is_in_policy = False
        self._closed_at: str | None = None
        self._usage = Usage()
        self.training: dict[str, str] = {}
        self._steps = 0
        self._pending: Rollout | Exception | None = None

    def _run(self, action: Callable[..., _Result], *arguments: object) -> _Result:
        """Return `action(*arguments)`. Threads take turns, and a call within a call is refused."""
        with self._turn:
            if self._closed_at is not None:
                raise closed(self._closed_at)
            if self._in_call.locked():
                raise self._refusal()
            with self._in_call:
                return action(*arguments)

    def _refusal(self) -> Exception:
        """This thread has the turn, so the call that is under way is its own."""
        if self._pending is None:
            return reentered()
        return ShmVecError("wait for the pending rollout with rollout_wait() first")

    def _run_between_steps(self, action: Callable[..., _Result], *arguments: object) -> _Result:
        """Like `_run`, but a rollout's policy may make this call too, since no step is running."""
        with self._turn:
            return action(*arguments) if self._is_in_policy else self._run(action, *arguments)

    def check_open(self) -> None:
        if self._closed_at is not None:
            raise closed(self._closed_at)

    def reset(
        self, lanes: Array, seeds: Array, seeded: Array, options: Columns | None = None
    ) -> object:
        return self._run(self._lanes.reset, lanes, seeds, seeded, options)

    def step(self, actions: Array) -> LaneResults:
        # This is `_run`, written out for speed. The vector env has checked that it is open.
        with self._turn:
            if self._in_call.locked():
                raise self._refusal()
            with self._in_call:
                return self._timed_step(actions)

    def _timed_step(self, actions: Array) -> LaneResults:
        start = perf_counter()
        results = self._lanes.step(actions)
        self._usage.waited += perf_counter() - start
        self._usage.begin()  # The clock starts after the first step, because that one compiles.
        self._steps += 1
        return results

    def rollout(self, policy: Policy, steps: int) -> Rollout:
        return self._run(self._rollout, policy, steps)

    def rollout_async(self, policy: Policy, steps: int) -> None:
        """There is nobody to play it meanwhile, so this plays it, and keeps the outcome."""
        check_request(policy, steps, 0)

        def play() -> Rollout | Exception:
            try:
                return self._rollout(policy, steps)
            except Exception as error:
                return error

        with self._turn:
            self._pending = self._run(play)
            self._in_call.acquire()  # That refuses other calls, at no cost to a step.

    def rollout_wait(self, timeout: float | None = None) -> Rollout:
        with self._turn:
            self.check_open()
            if (outcome := self._pending) is None:
                raise PendingErrors.nothing_pending(Phase.ROLLOUT)
            self._cancel_rollout()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _cancel_rollout(self) -> None:
        self._in_call = threading.Lock()
        self._pending = None

    def _rollout(self, policy: Policy, steps: int) -> Rollout:
        lanes, count, layout = self._lanes, self._count, Layout.of(self._action_space)
        step_bytes = lanes.obs.nbytes + count * (layout.leaves[0].size * 8 + 10)
        check_request(policy, steps, 3 * step_bytes)
        checked = ActionCheck(self._action_space, count).checked
        getattr(policy, "_shmvec_begin", lambda *_: None)(0, 0)
        wanted = keywords_of(policy)
        first, decisions, results = lanes.present(lanes.obs), [], []
        for _ in range(steps):
            self.check_open()  # The policy or a signal handler may have closed the env.
            keywords = lanes.keywords(wanted) if wanted else {}
            try:
                self._is_in_policy = True
                obs = lanes.present(lanes.obs)
                decisions.append(decide(policy, obs, layout, count, **keywords))
            finally:
                self._is_in_policy = False
            results.append(self._timed_step(checked(decisions[-1].arrays[0])))
        seen, *columns = list(zip(*results, strict=True))[:4]
        obs = each_array(lambda *arrays: np.stack(arrays), first, *seen)
        rewards, terminated, truncated = map(np.stack, columns)
        actions, *extras = map(np.stack, zip(*(x.arrays for x in decisions), strict=True))
        named = dict(zip(decisions[0].names, extras, strict=True))
        rest = [result._replace(obs=None) for result in results]
        infos = Lazy(lambda t: batched_infos(rest[t]), steps)
        return Rollout(obs, actions, rewards, terminated, truncated, infos, named)

    def action_masks(self) -> Array:
        return self._run_between_steps(self._lanes.action_masks)

    def set_params(self, name: str, column: Array) -> None:
        self._run_between_steps(self._lanes.set_params, name, column)

    def get_params(self, *names: str) -> Columns:
        return self._run_between_steps(self._lanes.get_params, *names)

    def checkpoint(self) -> tuple[Array, Columns]:
        return self._run(self._lanes.checkpoint)

    def restore(self, snapshot: Array, params: Columns) -> object:
        def load() -> object:
            for name, column in params.items():
                self._lanes.set_params(name, column)
            return self._lanes.restore(snapshot)

        return self._run(load)

    @property
    def state(self) -> Array:
        return self._lanes.state

    def stats(self) -> Stats:
        return {"envs": [], "workers": []}

    def report(self) -> Report:
        return report_of_lanes(self._count, self._steps, self._usage, self.training)

    def close(self, timeout: float | None = None) -> None:
        self._closed_at = self._closed_at or caller()[0]
