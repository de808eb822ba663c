"""What the faces share. A face is a public vector env, which puts the engine into some library's
conventions.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import numbers
import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec import _checkpoint
from shmvec._advice.report import Report, placement, report
from shmvec._engine import ONE_OF_SEVERAL, Batch, Engine, IfPending, Process, calls
from shmvec._engine.session import Calls, Session
from shmvec._rollout import (
    EpisodeOptions,
    Episodes,
    Rollout,
    SentRollout,
    background,
    evaluate,
)
from shmvec._types import Arguments, Function, Keywords, Policy, StateDict, Stats
from shmvec.errors import ShmVecError

if TYPE_CHECKING:
    from typing_extensions import Self

Indices = int | Iterable[int] | None


Seed = int | Sequence[int | None] | None


def spread_seed(seed: Seed, count: int) -> list[int | None]:
    if seed is None:
        return [None] * count
    if isinstance(seed, int | numbers.Integral):
        return [int(seed) + i for i in range(count)]
    if len(seed) != count:
        raise ValueError(
            f"If seeds are passed as a list the length must match num_envs={count} but "
            f"got length={len(seed)}."
        )
    return [int(each) if isinstance(each, numbers.Integral) else each for each in seed]


def split_reset_mask(options: Mapping[str, object] | None, count: int) -> tuple[list[int], Any]:
    """The envs to reset, and their options. The caller's dict is left as it is."""
    if options is None or "reset_mask" not in options:
        return list(range(count)), options
    rest = dict(options)
    mask, name = rest.pop("reset_mask"), "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (count,):
        raise ValueError(f"{name} must have shape `({count},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(
            f"{name} must contain a boolean array with at least one True value, got "
            f"reset_mask={mask}"
        )
    return np.flatnonzero(mask).tolist(), rest


def as_policy(policy: Any, env: object) -> Any:
    """Turn an SB3 model into a function for this env's `evaluate`."""
    if hasattr(policy, "predict") and "stable_baselines3" in sys.modules:
        return importlib.import_module("shmvec.sb3._evaluators").evaluator_for(policy, env)
    return policy


def chosen(indices: Indices, count: int) -> Sequence[int]:
    if indices is None:
        return range(count)
    given: Any = [indices] if isinstance(indices, numbers.Integral) else indices
    envs = [operator.index(index) for index in given]
    for env in envs:
        if not -count <= env < count:
            raise IndexError(f"there is no env {env}: this vector env has {count}")
    return [env % count for env in envs]


def some(indices: Indices, count: int) -> Sequence[int] | None:
    """Return the envs of a checkpoint, or None for all."""
    if indices is not None and not (indices := chosen(indices, count)):
        raise ValueError("indices names no env")
    return indices


class Closing:
    """Makes a vector env a context manager, which those of Gymnasium and SB3 are not."""

    def __enter__(self) -> Self:
        return self

    def __del__(self) -> None:
        """The engine cleans up after itself, quietly. Gymnasium before 1.3 would call `close`."""

    def __exit__(self: Any, *_: object) -> None:
        self.close()


class Face(Closing):
    """What every vector env with an engine has beside stepping."""

    _engine: Engine
    _kind = "gymnasium"
    """Which face this is, for checkpoints and for the report's advice."""

    def apply(
        self,
        function: Function,
        *columns: Iterable[Any],
        indices: Indices = None,
        keep: bool | str = False,
        **shared: object,
    ) -> list[Any]:
        """Run `function(env, *its items)` where the envs are, in parallel, and list the results.

        Args:
            function: It gets what the factory returned, so the outermost wrapper.
            *columns: Each has one item for each chosen env.
            indices: The envs; by default all.
            keep: What any call sets in the env lasts. With this, the call itself is always made
                again on a new env, for effects outside it. It replaces the call that was last kept
                of the same function, or under the same name if this is a string.
            **shared: Keyword arguments that `function` gets in every env.
        """
        if not callable(function):
            raise TypeError(f"apply takes a function of an env, not {function!r}")
        envs = chosen(indices, self._engine.num_envs)
        lists = [_column(column, len(envs)) for column in columns]
        bound = functools.partial(function, **shared) if shared else function
        orders = [
            (env, (calls.apply, bound, *items)) for env, *items in zip(envs, *lists, strict=True)
        ]
        name = keep if isinstance(keep, str) else keep and _name_of(function)
        return self._engine.call("apply", orders, f"apply {name}" if name else None)

    def state_dict(self, indices: Indices = None, *, allow_new_episodes: bool = False) -> StateDict:
        """A picklable checkpoint of the envs, their wrappers, generators and kept calls.

        Args:
            indices: The envs to save; by default all.
            allow_new_episodes: An env that can't be saved exactly is a `CheckpointError`. With
                this, its episode is instead truncated at the first step after loading.
        """
        arguments = self._some(indices), self._kind == "pool", allow_new_episodes
        return self._engine.run("state_dict", _checkpoint.save, *arguments)[0]

    def load_state_dict(self, state: StateDict, indices: Indices = None) -> Any:
        """Go on from a `state_dict()`, in place of a `reset()`. Return all envs' observations.

        The number of workers may differ. A state that is foreign, damaged, or from other envs is a
        `CheckpointError`, and changes nothing. Like any pickle it runs code, so it must be trusted.

        Args:
            state: It has as many envs as are loaded, or one env, which is then copied into each.
            indices: The envs to load; by default all. The others go on untouched.
        """
        arguments = state, self._some(indices), self._kind == "pool"
        return self._engine.run("load_state_dict", _checkpoint.load, *arguments)

    def _some(self, indices: Indices) -> Sequence[int] | None:
        return some(indices, self._engine.num_envs)

    def stats(self) -> Stats:
        """Counters under "envs" and "workers": steps, times, restarts, memory and process ids."""
        return self._engine.stats()

    def report(self) -> Report:
        """Where the time has gone since the first reset, and the change that would help most."""
        return report(self._engine, self._kind)

    @property
    def processes(self) -> list[Process]:
        """The workers, with `pid`, `is_alive`, `exitcode`, `join`, `terminate` and `kill`."""
        return self._engine.processes

    def __repr__(self) -> str:
        try:
            return f"{type(self).__name__}({placement(self._engine)})"
        except (ShmVecError, AttributeError):  # Its constructor may have failed.
            return f"{type(self).__name__}(closed)"


class GymnasiumFace(Face):
    """Adds the calls on every env that Gymnasium's vector envs have."""

    def _calls_of(self, name: str, args: Arguments, kwargs: Keywords) -> Calls:
        if name in ("reset", "step", "close", "_setattr", "_check_spaces"):
            raise ValueError(
                f"Trying to call function `{name}` with `call`, use `{name}` directly instead."
            )
        call = calls.call_or_get, name, args, kwargs
        return [(env, call) for env in range(self._engine.num_envs)]

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of every env. An attribute that isn't callable is returned."""
        return tuple(self._engine.call("call", self._calls_of(name, args, kwargs)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of every env. As in Gymnasium, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of every env. A list or tuple has one value for each."""
        count = self._engine.num_envs
        values = values if isinstance(values, list | tuple) else [values] * count
        if len(values) != count:
            raise ValueError(
                "Values must be a list or tuple with length equal to the number of environments. "
                f"Got `{len(values)}` values for {count} environments."
            )
        setters = [(env, (calls.set_on_owner, name, value)) for env, value in enumerate(values)]
        self._engine.call("set_attr", setters, keep_as=name)

    def render(self) -> tuple[Any, ...]:
        """Return what each env's `render()` gives."""
        return self.call("render")


class Rollouts(Face):
    """Adds `rollout`, for the faces that step in lock-step."""

    def rollout(self, policy: Policy, steps: int) -> Rollout:
        """Take `steps` steps with `policy`, in the workers if a copy of it can stand in for it.

        `policy(obs)` returns actions, or a tuple of them and a dict of further arrays. If it has a
        parameter `starts`, that gets a flag for each row that begins an episode; one named `masks`
        gets the envs' `action_masks()`. The result is what so many calls of `step` would give, and
        `step` can go on. A policy that may change itself runs in this process.
        """

        def action(session: Session) -> Rollout:
            return self._take_rollout(SentRollout(session, policy, steps, self._infos))

        return self._engine.run("rollout", action)

    def rollout_async(self, policy: Policy, steps: int) -> None:
        """Start a `rollout` with the policy as it is now, and return at once.

        Timeouts and restarts go on working. Until `rollout_wait` has returned the result, all calls
        but `close`, `stats` and `report` are refused. If the policy runs in this process, the
        rollout is played before this returns.
        """
        background.begin(self._engine, policy, steps, self._infos)

    def rollout_wait(self, timeout: float | None = None) -> Rollout:
        """Wait for `rollout_async`, and return its result or raise its error.

        Args:
            timeout: Seconds until a `TimeoutError`. The rollout goes on, and you may wait again.
        """
        return background.finish(self._engine, timeout, self._take_rollout)

    def _cancel_rollout(self) -> None:
        background.cancel(self._engine)

    def _take_rollout(self, sent: SentRollout) -> Rollout:
        return sent.take().rollout

    def _infos(self, batch: Batch) -> object:
        raise NotImplementedError


class Evaluations(Rollouts):
    """Adds `evaluate`, for the faces whose envs have one row each."""

    def evaluate(
        self,
        policy: Any,
        seeds: Iterable[int],
        options: EpisodeOptions = None,
        *,
        max_steps: int = 100_000,
        progress: bool = False,
    ) -> Episodes:
        """Play one episode for each seed, of `max_steps` at most. A `reset()` must follow.

        `policy` is as for `rollout`, or an SB3 model, which acts deterministically and with the vec
        wrappers of its own env. Env `j % num_envs` plays episode `j`, so the result doesn't depend
        on the number of workers. Under SB3's `Monitor`, episodes and scores are the Monitor's.

        `options` go to each episode's `reset`: one dict for all, or a list with one for each seed.
        """
        arguments = as_policy(policy, self), seeds, options, max_steps, progress
        return self._engine.run("evaluate", evaluate, *arguments, if_pending=IfPending.CANCEL)


def _column(column: Any, count: int) -> list[object]:
    if isinstance(column, str | bytes | dict) or not isinstance(column, Iterable):
        raise TypeError(
            f"apply takes a list with an item for each env, not {column!r:.60}. To give all envs "
            "one value, pass it by keyword."
        )
    if isinstance(column, itertools.repeat):
        column = itertools.islice(column, count)
    if len(items := list(column)) != count:
        raise ValueError(f"apply needs an item for each of {count} envs, and has {len(items)}")
    return items


def _name_of(function: Function) -> str:
    """Return the name under which a call of this function is kept."""
    inner = function.func if isinstance(function, functools.partial) else function
    if not hasattr(inner, "__qualname__"):
        raise TypeError(f'{function!r:.60} has no name to be kept under: pass keep="a name"')
    name = f"{getattr(inner, '__module__', '')}.{inner.__qualname__}"
    if inner.__name__ == "<lambda>":
        code = inner.__code__
        name = f"{name}:{code.co_firstlineno}:{code.co_names}:{code.co_consts}"
    has_values = any(getattr(inner, x, None) for x in ("__closure__", "__defaults__", "__self__"))
    return name + ONE_OF_SEVERAL * (has_values or inner is not function)
