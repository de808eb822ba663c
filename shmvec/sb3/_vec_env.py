"""The drop-in for `SubprocVecEnv`."""

from __future__ import annotations

import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from shmvec._engine import (
    DONE,
    ENDED,
    TRUNCATED,
    WITH_INFO,
    WITH_NEWS,
    Batch,
    Engine,
    IfPending,
    Phase,
    calls,
)
from shmvec._face import Evaluations, Indices, chosen
from shmvec._rollout import Rollout, SentRollout
from shmvec._types import Array, GymEnv, Info
from shmvec._worker.sb3 import SB3Hook
from shmvec.options import _lists_options
from shmvec.sb3._wrapped import ThroughWrappers, _Innermost

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shmvec.options import _Keywords

    # make_vec_env's annotation admits only SB3's own two classes and their subclasses.
    _Base = SubprocVecEnv
else:
    _Base = VecEnv

_Step = tuple[Any, Array, Array, list[Info]]


@_lists_options
class ShmVecEnv(Evaluations, _Innermost, _Base):  # type: ignore[override]
    """An SB3 vec env in worker processes: a drop-in for `SubprocVecEnv`.

    Args:
        env_fns: One function for each env, which makes it. They run where the envs do.
        start_method: A multiprocessing start method. With None shmvec chooses: on Linux,
            workers are forks of the trainer where that is safe.
    """

    _kind = "sb3"

    def __init__(
        self,
        env_fns: Sequence[Callable[[], GymEnv]],
        start_method: str | None = None,
        *,
        copy: bool = True,
        **options: Unpack[_Keywords],
    ) -> None:
        self._engine = engine = Engine(
            env_fns,
            {**options, "copy": copy},
            AutoresetMode.SAME_STEP,
            SB3Hook(),
            start_method=start_method,
            actions_by_env=True,
        )
        halves = type(self).step_async, type(self).step_wait
        self._has_own_halves = halves == (ShmVecEnv.step_async, ShmVecEnv.step_wait)
        self._no_marks = bytes(engine.num_envs)
        first = engine.facts[0]
        try:
            VecEnv.__init__(self, engine.num_envs, first.observation_space, first.action_space)
        except BaseException:
            engine.close()
            raise
        self.metadata = first.metadata

    def reset(self) -> Any:
        """Reset every env, with what `seed` and `set_options` gave, and return the observations.

        It also cancels a pending step, mends a failure, and reopens a closed env with a warning.
        """
        engine = self._engine
        with engine.turn:
            if self.closed:
                engine.reopen()
            given = zip(self._seeds, self._options, strict=True)
            arguments = [{"seed": seed, **({"options": x} if x else {})} for seed, x in given]
            try:
                obs = engine.reset(dict(enumerate(arguments)), self._reset_result, IfPending.CANCEL)
            except Exception:  # An interrupt leaves them for the next try.
                self._forget_seeds()
                raise
            self._forget_seeds()
            return obs

    def _forget_seeds(self) -> None:
        self._reset_seeds()
        self._reset_options()

    def _reset_result(self, batch: Batch) -> object:
        self.reset_infos = [batch.info(env) for env in batch.rows]
        return batch.obs

    def step(self, actions: Any) -> _Step:
        """Step every env, and return (obs, rewards, dones, infos).

        An env whose episode ends is reset, and its info has `"terminal_observation"`.
        """
        if self._has_own_halves:
            return self._engine.step(actions, self._step_result)
        return self._engine.both_halves(functools.partial(self.step_async, actions), self.step_wait)

    def step_async(self, actions: Any) -> None:
        """Start a `step`, whose result `step_wait` returns."""
        self._engine.step_async(actions)

    def step_wait(self) -> _Step:
        """Wait for `step_async`, and return (obs, rewards, dones, infos)."""
        return self._engine.finish(Phase.STEP, self._step_result, None)

    def _step_result(self, batch: Batch) -> _Step:
        marks = batch.marks
        dones = np.zeros(len(marks), bool)
        if marks == self._no_marks:
            return batch.obs, batch.rewards, dones, [{"TimeLimit.truncated": False} for _ in marks]
        infos, ended = _infos_and_endings(batch)
        for env in ended:
            dones[env] = True
            self.reset_infos[env] = batch.reset_info(env)
        return batch.obs, batch.rewards, dones, infos

    def _infos(self, batch: Batch) -> list[Info]:
        return _infos_and_endings(batch)[0]

    def _take_rollout(self, sent: SentRollout) -> Rollout:
        rollout, reset_infos = sent.take()
        for env, info in reset_infos().items():
            self.reset_infos[env] = info
        return rollout

    evaluate = ThroughWrappers(Evaluations.evaluate)

    def close(self, timeout: float | None = None) -> None:
        """Close the envs and end the workers. Closing again does nothing.

        Args:
            timeout: Seconds for one env's `close()`, in place of `close_timeout`.
        """
        self._engine.close(timeout)

    def get_images(self) -> Sequence[Array | None]:
        """Return each env's frame. Unless `render_mode` is "rgb_array", warn and return Nones."""
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"get_images() needs render_mode 'rgb_array', not {self.render_mode!r}",
                stacklevel=2,
            )
            return [None] * self.num_envs
        return self.env_method("render")

    def _call(self, envs: Sequence[int], *call: object, keep_as: str | None = None) -> list[Any]:
        """SB3's wrappers and callbacks may call the envs while a step is pending."""
        return self._engine.call("call", [(env, call) for env in envs], keep_as, IfPending.ALLOW)

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has this attribute, on any of its wrappers or itself."""
        return all(self._call(range(self.num_envs), calls.has, attr_name))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """Return an attribute of the envs in `indices`, or of all."""
        envs = chosen(indices, self.num_envs)
        if attr_name == "render_mode" and self.closed and _wrapper_is_being_built():
            return [self.render_mode] * len(envs)  # The reset that reopens this env is yet to come.
        return self._call(envs, calls.get, attr_name)

    def set_attr(self, attr_name: str, value: object, indices: Indices = None) -> None:
        """Set an attribute on the outermost wrapper of the envs in `indices`, or of all.

        It is set again after a restart.
        """
        envs = chosen(indices, self.num_envs)
        hidden = self._call(envs, calls.set_outermost, attr_name, value, keep_as=attr_name)
        if owner := next(filter(None, hidden), None):
            self._engine.notices.give(
                "set_attr",
                f"set_attr({attr_name!r}, ...) writes to the outermost wrapper, as in SB3, so the "
                f"{owner} under it keeps its own value. To change that one, use "
                f"apply(lambda env: env.set_wrapper_attr({attr_name!r}, value), keep=True).",
            )

    def env_method(
        self,
        method_name: str,
        *method_args: object,
        indices: Indices = None,
        **method_kwargs: object,
    ) -> list[Any]:
        """Call a method of the envs in `indices`, or of all, and list the results."""
        is_plain = indices is None and not (method_args or method_kwargs)
        if is_plain and method_name == "action_masks":
            return self._engine.action_masks()
        envs = chosen(indices, self.num_envs)
        return self._call(envs, calls.method, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """For the envs in `indices`, or all: whether each has a wrapper of this class."""
        name = wrapper_class.__module__, wrapper_class.__qualname__
        return self._call(chosen(indices, self.num_envs), calls.is_wrapped, *name)

    @property
    def waiting(self) -> bool:  # type: ignore[override]
        """Whether a `step_async` awaits its `step_wait`."""
        return self._engine.pending is not None

    @property
    def closed(self) -> bool:  # type: ignore[override]
        """Whether the env is closed."""
        return self._engine.is_closed


def _infos_and_endings(batch: Batch) -> tuple[list[Info], list[int]]:
    marks, ended = batch.marks, []
    has_all = 0 not in marks.translate(WITH_INFO)
    if has_all:
        infos = batch.all_infos()
        for info in infos:
            info["TimeLimit.truncated"] = False
    else:
        infos = [{"TimeLimit.truncated": False} for _ in marks]
    for env in batch.pick(ENDED if has_all else WITH_NEWS):
        info = infos[env] = infos[env] if has_all else batch.info(env)
        info["TimeLimit.truncated"] = marks[env] & DONE == TRUNCATED
        if marks[env] & DONE:
            info["terminal_observation"] = batch.final_observation(env)
            ended.append(env)
    return infos, ended


def _wrapper_is_being_built() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is VecEnv.__init__.__code__ for frame, _ in frames)
