"""What several faces have alike, most of it Gymnasium's conventions."""

from __future__ import annotations

import importlib
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec._control import Control
from shmvec._engine import Batch, Episodes, Frames, Rollout, calls, evaluate, rollout

if TYPE_CHECKING:
    from typing_extensions import Self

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


def split_reset_mask(options: Mapping[str, Any] | None, count: int) -> tuple[list[int], Any]:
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


def as_policy(policy: Any) -> Any:
    """An SB3 model becomes a function."""
    if hasattr(policy, "predict") and "stable_baselines3" in sys.modules:
        return importlib.import_module("shmvec.sb3._evaluators").evaluator_for(policy)
    return policy


class Closing:
    """Gymnasium's vector envs have no `with`."""

    def __enter__(self) -> Self:
        return self

    def __del__(self) -> None:
        """The engine cleans up after itself, quietly. Gymnasium before 1.3 would call `close`."""

    def __exit__(self: Any, *_: object) -> None:
        self.close()


class Attributes(Control):
    """Calls on every env, as Gymnasium's vector envs make them."""

    def _send_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in ("reset", "step", "close", "_setattr", "_check_spaces"):
            raise ValueError(
                f"Trying to call function `{name}` with `call`, use `{name}` directly instead."
            )
        order = calls.call_or_get, name, args, kwargs
        self._engine.send_call(dict.fromkeys(range(self._engine.num_envs), order))

    def _collect_call(self) -> tuple[Any, ...]:
        return tuple(self._engine.collect_call(range(self._engine.num_envs)))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env. An attribute that isn't callable is returned."""
        with self._turn():
            self._before_call("call")
            self._send_call(name, args, kwargs)
            return self._collect_call()

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of every env. As in Gymnasium, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env. A list or tuple has one value for each."""
        count = self._engine.num_envs
        values = values if isinstance(values, list | tuple) else [values] * count
        if len(values) != count:
            raise ValueError(
                "Values must be a list or tuple with length equal to the number of environments. "
                f"Got `{len(values)}` values for {count} environments."
            )
        orders = {env: (calls.set_on_owner, name, value) for env, value in enumerate(values)}
        with self._turn():
            self._before_call("set_attr")
            self._engine.send_call(orders, keep_as=name)
            self._collect_call()

    def render(self) -> tuple[Any, ...]:
        """Return what each env's `render()` gives."""
        return self.call("render")


class Rollouts(Control):
    def rollout(self, policy: Callable[[Any], Any], steps: int) -> Rollout:
        """Take `steps` steps, with each worker running `policy` on its own rows.

        `policy(obs)` returns actions, or a tuple of them and a dict of further arrays. It must be
        picklable. The result is what so many calls of `step` would give, and `step` can go on.
        """
        with self._turn():
            self._before_call("rollout")
            result, frames = rollout(self._engine, policy, steps, self._infos)
            self._after_rollout(frames)
            return result

    def _infos(self, batch: Batch) -> Any:
        raise NotImplementedError

    def _after_rollout(self, frames: Frames) -> None:
        pass


class Evaluations(Rollouts):
    def evaluate(
        self, policy: Any, seeds: Iterable[int], *, max_steps: int = 100_000, progress: bool = False
    ) -> Episodes:
        """Play one episode for each seed, of `max_steps` at most. A `reset()` must follow.

        `policy` is as for `rollout`, or an SB3 model, which acts deterministically and with the vec
        wrappers of its own env. Env `j % num_envs` plays episode `j`, so the result doesn't depend
        on the number of workers. Under SB3's `Monitor`, episodes and scores are the Monitor's.
        """
        return evaluate(self._engine, as_policy(policy), seeds, max_steps, progress=progress)
