"""The asynchronous face: EnvPool's `send` and `recv`, for any Python env."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._conventions import Attributes, Closing, Seed, spread_seed
from shmvec._engine import Engine, batch_infos
from shmvec.errors import ShmVecError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shmvec.options import _Keywords

__all__ = ["ShmEnvPool"]

_Result = tuple[Any, Any, Any, Any, dict[str, Any]]


class _MisuseError(ShmVecError, ValueError):
    """A call that could only hang or corrupt."""


class ShmEnvPool(Attributes, Closing):
    """Steps envs at their own pace, and returns the first `batch_size` that are ready.

    An env is *in flight* from `async_reset` or `send` until `recv` returns it. The keyword options
    are described in docs/options.md.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        batch_size: int | None = None,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        start_method: str | None = None,
        copy: bool = True,
        **options: Unpack[_Keywords],
    ) -> None:
        mode = AutoresetMode(autoreset_mode)
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._engine = Engine(env_fns, {**options, "copy": copy}, mode, start_method=start_method)
        self.num_envs, first = self._engine.num_envs, self._engine.facts[0]
        self.batch_size = self.num_envs if batch_size is None else batch_size
        if not (
            isinstance(self.batch_size, numbers.Integral) and 1 <= self.batch_size <= self.num_envs
        ):
            self._engine.close()
            raise ValueError(
                f"batch_size must be an int from 1 to {self.num_envs}, not {batch_size!r}"
            )
        # As in EnvPool, `observation_space` and `action_space` are those of one env.
        self.observation_space: gymnasium.Space[Any] = first.observation_space
        self.action_space: gymnasium.Space[Any] = first.action_space
        self.single_observation_space: gymnasium.Space[Any] = first.observation_space
        self.single_action_space: gymnasium.Space[Any] = first.action_space
        self.metadata = {**first.metadata, "autoreset_mode": mode}
        self.render_mode = first.render_mode
        self._in_flight: set[int] = set()
        self._never_reset: set[int] = set(range(self.num_envs))

    def async_reset(
        self,
        seed: Seed = None,
        options: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        *,
        env_id: Iterable[int] | None = None,
        keep_options: bool = False,
    ) -> None:
        """Start resetting all envs, which drops what is in flight, or the idle ones in `env_id`.

        An int seed gives env `i` the seed `seed + i`. A list of seeds or of options has one item
        for each env that is reset. With `keep_options`, automatic resets get the same options.
        """
        envs = list(range(self.num_envs)) if env_id is None else self._idle_envs(env_id)
        if isinstance(seed, numbers.Integral):
            seed = [int(seed) + env for env in envs]
        each = [options] * len(envs) if options is None or isinstance(options, Mapping) else options
        if len(each) != len(envs):
            raise ValueError(f"expected options for {len(envs)} envs, found {len(each)}")
        given = zip(envs, spread_seed(seed, len(envs)), each, strict=True)
        arguments = {env: {"seed": own, "options": option} for env, own, option in given}
        self._engine.send_reset_to(arguments, keep_options=keep_options)
        self._in_flight.update(envs)
        self._never_reset.difference_update(envs)

    def send(self, actions: Any, env_id: Iterable[int] | None = None) -> None:
        """Start a step in these envs, or in all. `actions` has one row for each."""
        envs = self._idle_envs(range(self.num_envs) if env_id is None else env_id)
        if not self._never_reset.isdisjoint(envs):
            raise _MisuseError("call async_reset() and recv() before send()")
        self._engine.send_step_to(envs, actions)
        self._in_flight.update(envs)

    def recv(self, timeout: float | None = None) -> _Result:
        """Return (obs, rewards, terminated, truncated, info) of the envs that have waited longest.

        `info["env_id"]` says which they are. A `TimeoutError` from `timeout` loses nothing.
        """
        self._engine.check_usable()
        if len(self._in_flight) < self.batch_size:
            raise _MisuseError(
                f"recv() needs {self.batch_size} envs in flight and has {len(self._in_flight)}, "
                "so it would wait for ever. Call send() or async_reset() first."
            )
        batch = self._engine.collect_ready(self.batch_size, timeout)
        if batch is None and timeout is None:
            raise _MisuseError(
                "an interrupt made the pool lose track of an env; call async_reset()"
            )
        if batch is None:
            raise TimeoutError(f"fewer than {self.batch_size} envs were ready after {timeout} s")
        self._in_flight.difference_update(batch.envs)
        info = batch_infos(batch, same_step=self._same_step)
        info["env_id"] = np.array(batch.envs, np.int32)
        return batch.obs, batch.rewards, *batch.flags(), info

    def reset(
        self, seed: Seed = None, options: Any = None, **keywords: Any
    ) -> tuple[Any, dict[str, Any]]:
        """`async_reset`, then `recv`."""
        self.async_reset(seed, options, **keywords)
        obs, *_, info = self.recv()
        return obs, info

    def step(self, actions: Any, env_id: Iterable[int] | None = None) -> _Result:
        """`send`, then `recv`."""
        self.send(actions, env_id)
        return self.recv()

    def close(self) -> None:
        self._engine.close()

    @property
    def closed(self) -> bool:
        return self._engine.closed_at is not None

    def _idle_envs(self, env_id: Iterable[int]) -> list[int]:
        self._engine.check_usable()
        ids = np.asarray(env_id if hasattr(env_id, "__len__") else list(env_id))
        if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
            raise _MisuseError(f"env_id must be a list of one or more ints, not {env_id!r}")
        envs: list[int] = ids.tolist()
        if min(envs) < 0 or max(envs) >= self.num_envs:
            unknown = min(envs) if min(envs) < 0 else max(envs)
            raise _MisuseError(f"there is no env {unknown}: this pool has {self.num_envs}")
        if len(set(envs)) < len(envs) or not self._in_flight.isdisjoint(envs):
            env = next(env for env in envs if env in self._in_flight or envs.count(env) > 1)
            raise _MisuseError(
                f"env {env} was sent to twice: wait until recv() returns it", env_index=env
            )
        return envs
