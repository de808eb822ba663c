"""The Gymnasium face."""

from __future__ import annotations

import copy as copying
import dataclasses
import functools
import multiprocessing
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from shmvec._engine import Batch, Engine, PendingErrors, Phase
from shmvec._face import (
    Evaluations,
    GymnasiumFace,
    Seed,
    split_reset_mask,
    spread_seed,
)
from shmvec._foreign.gymnasium import find_spec
from shmvec._infos import batch_infos
from shmvec._types import GymEnv, Info, Keywords, ResetResult, Space, StepResult, VectorEnv
from shmvec._worker.sb3 import Monitors
from shmvec.errors import SpaceMismatchError
from shmvec.options import _lists_options, _Options
from shmvec.stored import stored

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shmvec.options import _Keywords

__all__ = ["ShmVectorEnv", "make_vec"]


class _UnequalSpacesError(SpaceMismatchError, RuntimeError):
    """Also a RuntimeError, which is what Gymnasium raises."""


@_lists_options
class ShmVectorEnv(GymnasiumFace, Evaluations, VectorEnv):
    """A Gymnasium vector env in worker processes: a drop-in for `AsyncVectorEnv`.

    Args:
        env_fns: One function for each env, which makes it. They run where the envs do.
        shared_memory: Accepted, and changes nothing: every space works.
        context: A multiprocessing start method. With None shmvec chooses: on Linux,
            workers are forks of the trainer where that is safe.
        daemon: Accepted, and changes nothing: envs may start children.
        worker: Must be None.
        observation_mode: "same", "different" for spaces whose bounds differ, or a pair of the
            batched and the single observation space.
        autoreset_mode: "NextStep", "SameStep" or "Disabled", as in Gymnasium.
        max_concurrency: The most workers that may be busy at once, or None for no limit.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], GymEnv]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space, Space] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        **options: Unpack[_Keywords],
    ) -> None:
        _check_arguments(worker, observation_mode, max_concurrency)
        self.env_fns, self.shared_memory = env_fns, shared_memory
        self.copy, self.context = copy, context
        self.daemon, self.worker, self.observation_mode = daemon, worker, observation_mode
        self.autoreset_mode, self.max_concurrency = AutoresetMode(autoreset_mode), max_concurrency
        self._same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        try:
            self._engine = Engine(
                env_fns,
                {**options, "copy": copy},
                self.autoreset_mode,
                Monitors(),
                errors=_GymnasiumErrors,
                start_method=context,
                max_concurrency=max_concurrency,
            )
        except SpaceMismatchError as error:
            raise _UnequalSpacesError(str(error), **vars(error)) from None
        try:
            self._take_spaces()
        except BaseException:
            self._engine.close()
            raise

    def _take_spaces(self) -> None:
        facts, mode = self._engine.facts, self.observation_mode
        first, self.num_envs = facts[0], len(facts)
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        for name in ("action_space", "observation_space")[: 2 if mode == "same" else 1]:
            expected = getattr(first, name)
            for env, found in enumerate(getattr(each, name) for each in facts):
                # A custom space with no __eq__ differs even from its own copy.
                if found != expected and expected == copying.deepcopy(expected):
                    advice = " If that is meant, pass observation_mode='different'." * (
                        "obs" in name
                    )
                    message = (
                        f"the {name} of env {env} is {found}, but env 0 has {expected}.{advice}"
                    )
                    raise _UnequalSpacesError(
                        message,
                        env_index=env,
                        phase="start",
                        expected=str(expected),
                        found=str(found),
                    )
        self.single_action_space = first.action_space
        self.action_space = batch_space(first.action_space, self.num_envs)
        self.single_observation_space = first.observation_space
        if isinstance(mode, tuple):
            self.observation_space, self.single_observation_space = mode
        elif mode == "same":
            self.observation_space = batch_space(first.observation_space, self.num_envs)
        else:
            self.observation_space = batch_differing_spaces([x.observation_space for x in facts])

    def reset(self, *, seed: Seed = None, options: Keywords | None = None) -> ResetResult:
        """Reset all envs, or those in `options["reset_mask"]`, and return (obs, infos).

        An int seed gives env `i` the seed `seed + i`; a list has one for each env. After a failure,
        a reset of all envs gives a working env again.
        """
        begin = functools.partial(self.reset_async, seed, options)
        return self._engine.both_halves(begin, self.reset_wait)

    def reset_async(self, seed: Seed = None, options: Keywords | None = None) -> None:
        """Start a `reset`, whose result `reset_wait` returns."""
        seeds = spread_seed(seed, self.num_envs)
        envs, options = split_reset_mask(options, self.num_envs)
        self._engine.reset_async({env: {"seed": seeds[env], "options": options} for env in envs})

    def reset_wait(self, timeout: float | None = None) -> ResetResult:
        """Wait for `reset_async`, and return (obs, infos).

        Args:
            timeout: Seconds until a `multiprocessing.TimeoutError`, after which you may wait again.
        """
        return self._engine.finish(Phase.RESET, _reset_result, timeout)

    def step(self, actions: Any) -> StepResult:
        """Step every env, and return (obs, rewards, terminated, truncated, infos)."""
        return self._engine.step(actions, self._step_result)

    def step_async(self, actions: Any) -> None:
        """Start a `step`, whose result `step_wait` returns."""
        self._engine.step_async(actions)

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Wait for `step_async`, and return (obs, rewards, terminated, truncated, infos).

        Args:
            timeout: Seconds until a `multiprocessing.TimeoutError`, after which you may wait again.
        """
        return self._engine.finish(Phase.STEP, self._step_result, timeout)

    def _step_result(self, batch: Batch) -> StepResult:
        return batch.obs, batch.rewards, *batch.flags(), self._infos(batch)

    def _infos(self, batch: Batch) -> Info:
        return batch_infos(batch, same_step=self._same_step)

    def call_async(self, name: str, *args: object, **kwargs: object) -> None:
        """Start a `call`, whose results `call_wait` returns."""
        self._engine.call_async(self._calls_of(name, args, kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Wait for `call_async`, and return each env's result.

        Args:
            timeout: Seconds until a `multiprocessing.TimeoutError`, after which you may wait again.
        """
        return tuple(self._engine.finish_call(timeout))

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's generator."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Each env's generator; a copy, if the env is in a worker."""
        return self.get_attr("np_random")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override,unused-ignore]
        """Close the envs and end the workers. `close` calls this, with its keywords.

        Args:
            timeout: Seconds for one env's `close()`, in place of `close_timeout`.
            terminate: End the workers without waiting for their envs to close.
        """
        pending = self._engine.pending
        self._engine.close(0 if terminate else timeout)
        if pending is not None:
            message = (
                f"Calling `close` while waiting for a pending call to `{pending.label}` to "
                "complete."
            )
            warnings.warn(message, stacklevel=3)


class _GymnasiumErrors(PendingErrors):
    """The errors that `AsyncVectorEnv` raises, with its words."""

    @staticmethod
    def already_pending(method: str, phase: Phase) -> Exception:
        name = phase.label
        message = f"Calling `{method}` while waiting for a pending call to `{name}` to complete."
        return AlreadyPendingCallError(message, name)

    @staticmethod
    def nothing_pending(phase: Phase) -> Exception:
        name = phase.label
        message = f"Calling `{name}_wait` without any prior call to `{name}_async`."
        return NoAsyncCallError(message, name)

    @staticmethod
    def timed_out(phase: Phase, timeout: float) -> Exception:
        message = f"The call to `{phase.label}_wait` has timed out after {timeout} second(s)."
        return multiprocessing.TimeoutError(message)


def _reset_result(batch: Batch) -> ResetResult:
    return batch.obs, batch_infos(batch, same_step=False)


def _check_arguments(worker: object, mode: object, max_concurrency: int | None) -> None:
    if worker is not None:
        raise ValueError(
            "a custom `worker` speaks AsyncVectorEnv's pipe protocol; use a wrapper instead"
        )
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, gymnasium.Space) for space in mode):
            raise TypeError(f"Expected both elements of observation_mode to be Spaces, got {mode}")
    elif mode not in ("same", "different"):
        raise ValueError(
            "Invalid `observation_mode`, expected 'same', 'different' or (batched, "
            f"single), got {mode!r}"
        )
    whole = isinstance(max_concurrency, numbers.Integral)
    if max_concurrency is not None and not (whole and max_concurrency > 0):
        raise ValueError(
            f"`max_concurrency` must be a positive integer or None, got {max_concurrency!r}"
        )


@_lists_options
def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: str | None = None,
    vector_kwargs: Keywords | None = None,
    wrappers: Sequence[Callable[[GymEnv], GymEnv]] | None = None,
    **kwargs: object,
) -> ShmVectorEnv:
    """Make a `ShmVectorEnv`, like `gymnasium.make_vec(..., vectorization_mode="async")`.

    Args:
        id: A Gymnasium id, such as "CartPole-v1" or "module:Env-v0", or an `EnvSpec`.
        num_envs: How many envs.
        vectorization_mode: None or "async".
        vector_kwargs: Arguments for `ShmVectorEnv`.
        wrappers: Applied to each env, the first innermost.
        **kwargs: shmvec's keyword options, `autoreset_mode` and `start_method`. All others go to
            the env.
    """
    if getattr(vectorization_mode, "value", vectorization_mode) not in (None, "async"):
        raise ValueError(
            f"shmvec always runs envs in workers; use gymnasium.make_vec for {vectorization_mode!r}"
        )
    if not isinstance(id, (str, EnvSpec)):
        raise TypeError(
            f"make_vec takes an id or an EnvSpec, not {id!r}. "
            "For a class or a factory, use ShmVectorEnv([factory] * num_envs)."
        )
    spec = copying.deepcopy(id if isinstance(id, EnvSpec) else find_spec(id))
    # The spec of a vector env carries the arguments that made it.
    spec.kwargs.pop("vectorization_mode", None)
    num_envs = spec.kwargs.pop("num_envs", num_envs)
    wrappers = spec.kwargs.pop("wrappers", wrappers) or ()
    arguments = dict(spec.kwargs.pop("vector_kwargs", vector_kwargs) or {})
    if not isinstance(num_envs, numbers.Integral) or num_envs < 1:
        raise ValueError(f"num_envs must be a positive int, not {num_envs!r}")
    ours = {field.name for field in dataclasses.fields(_Options)} | {"autoreset_mode"}
    # Gymnasium would refuse shmvec's options among a spec's keywords, so they lie beside those.
    direct = {
        **vars(spec).pop("shmvec_options", {}),
        **{x: kwargs.pop(x) for x in ours & kwargs.keys()},
    }
    if kwargs.get("start_method", ...) in (None, *multiprocessing.get_all_start_methods()):
        arguments["context"] = kwargs.pop("start_method")
    if "autoreset_mode" in direct:
        arguments["autoreset_mode"] = direct.pop("autoreset_mode")
    kwargs, spec.kwargs = {**spec.kwargs, **kwargs}, {}
    factory = functools.partial(_make, copying.deepcopy(spec), kwargs, wrappers)
    env = ShmVectorEnv([factory] * num_envs, **{**arguments, **direct})
    made_with = {"num_envs": num_envs, "vector_kwargs": arguments, "wrappers": wrappers}
    spec.kwargs.update(
        kwargs, vectorization_mode="async", **{k: v for k, v in made_with.items() if v}
    )
    vars(spec)["shmvec_options"] = direct
    env.spec = spec
    return env


@stored
def _make(
    spec: EnvSpec, kwargs: Keywords, wrappers: Sequence[Callable[[GymEnv], GymEnv]]
) -> GymEnv:
    return functools.reduce(lambda env, wrap: wrap(env), wrappers, gymnasium.make(spec, **kwargs))
