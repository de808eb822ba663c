"""The asynchronous face: EnvPool's `send` and `recv`, for any Python env."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec import _tianshou
from shmvec._engine import Batch, Engine, MisuseError, Pool
from shmvec._face import GymnasiumFace, Indices, Seed, chosen, split_reset_mask, spread_seed
from shmvec._infos import batch_infos
from shmvec._types import GymEnv, Space, StateDict, StepResult
from shmvec._worker.sb3 import Monitors
from shmvec.options import _lists_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shmvec.options import _Keywords

__all__ = ["ShmEnvPool"]


@_lists_options
class ShmEnvPool(GymnasiumFace):
    """Steps envs at their own pace, and returns the first `batch_size` that are ready.

    An env is *in flight* from `async_reset` or `send` until `recv` returns it. A pool whose batch
    is all its envs returns all that are in flight, in the order sent. As in EnvPool,
    `observation_space` and `action_space` are those of one env.

    Args:
        env_fns: One function for each env, which makes it. They run where the envs do.
        batch_size: How many envs `recv` returns; by default all.
        autoreset_mode: "NextStep", "SameStep" or "Disabled", as in Gymnasium.
        start_method: A multiprocessing start method. With None shmvec chooses: on Linux,
            workers are forks of the trainer where that is safe.
    """

    is_async = False
    """As in EnvPool: whether a batch is smaller than the pool, so `step` may return other envs."""
    _kind = "pool"

    def __init__(
        self,
        env_fns: Sequence[Callable[[], GymEnv]],
        batch_size: int | None = None,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        start_method: str | None = None,
        copy: bool = True,
        **options: Unpack[_Keywords],
    ) -> None:
        mode = AutoresetMode(autoreset_mode)
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._engine = Engine(
            env_fns, {**options, "copy": copy}, mode, Monitors(), start_method=start_method
        )
        self.num_envs, first = self._engine.num_envs, self._engine.facts[0]
        self.batch_size = self.num_envs if batch_size is None else batch_size
        if not (
            isinstance(self.batch_size, numbers.Integral) and 1 <= self.batch_size <= self.num_envs
        ):
            self._engine.close()
            raise ValueError(
                f"batch_size must be an int from 1 to {self.num_envs}, not {batch_size!r}"
            )
        self.is_async = bool(self.batch_size < self.num_envs)
        # As in EnvPool, `observation_space` and `action_space` are those of one env.
        self.observation_space: Space = first.observation_space
        self.action_space: Space = first.action_space
        self.single_observation_space: Space = first.observation_space
        self.single_action_space: Space = first.action_space
        self.metadata = {**first.metadata, "autoreset_mode": mode}
        self.render_mode = first.render_mode
        self._pool: Pool = Pool(self._engine, int(self.batch_size))
        self._for_tianshou: _tianshou.TianshouResults = _tianshou.TianshouResults(
            first.observation_space, same_step=self._same_step
        )

    def async_reset(
        self,
        seed: Seed = None,
        options: Mapping[str, object] | Sequence[Mapping[str, object] | None] | None = None,
        *,
        env_id: Iterable[int] | None = None,
        keep_options: bool = False,
    ) -> None:
        """Start resetting all envs, which drops what is in flight, or the idle ones in `env_id`.

        An int seed gives env `i` the seed `seed + i`. A list of seeds or of options has one item
        for each env that is reset. With `keep_options`, automatic resets get the same options.
        `options["reset_mask"]` is another way to give `env_id`.
        """
        envs = list(range(self.num_envs)) if env_id is None else self._listed(env_id)
        if isinstance(options, Mapping) and "reset_mask" in options:
            if env_id is not None:
                raise MisuseError('pass either env_id or options["reset_mask"], not both')
            envs, options = split_reset_mask(options, self.num_envs)
            if isinstance(seed, Sequence | np.ndarray) and len(seed) == self.num_envs:
                seed = [seed[env] for env in envs]
        if isinstance(seed, numbers.Integral):
            seed = [int(seed) + env for env in envs]
        each = [options] * len(envs) if options is None or isinstance(options, Mapping) else options
        if len(each) != len(envs):
            raise ValueError(f"expected options for {len(envs)} envs, found {len(each)}")
        given = zip(spread_seed(seed, len(envs)), each, strict=True)
        arguments = [{"seed": own, "options": option} for own, option in given]
        is_whole = env_id is None and len(envs) == self.num_envs
        self._pool.send_reset(envs, arguments, keep_options, is_whole)

    def send(self, actions: Any, env_id: Iterable[int] | None = None) -> None:
        """Start a step in these envs, or in all. `actions` has one row for each."""
        envs = list(range(self.num_envs)) if env_id is None else self._listed(env_id)
        self._pool.send_step(envs, actions)

    def recv(self, timeout: float | None = None, min_size: int | None = None) -> StepResult:
        """Return (obs, rewards, terminated, truncated, info) of the envs that have waited longest.

        `info["env_id"]` says which they are. A `TimeoutError` from `timeout` loses nothing. With
        `min_size`, it returns as soon as so many are ready, and up to `batch_size`.
        """
        return self._pool.receive(self._least(min_size), self._result, timeout)

    async def recv_async(self, min_size: int | None = None) -> StepResult:
        """Like `recv`, but it never blocks the event loop, and cancelling it loses nothing."""
        return await self._pool.receive_async(self._least(min_size), self._result)

    def _least(self, min_size: int | None) -> int | None:
        if min_size is None:
            return None
        if not (isinstance(min_size, numbers.Integral) and 1 <= int(min_size) <= self.batch_size):
            raise MisuseError(f"min_size must be from 1 to {self.batch_size}, not {min_size!r}")
        return int(min_size)

    def load_state_dict(self, state: StateDict, indices: Indices = None) -> Any:
        """Go on from a `state_dict()`, and return every env's latest observation.

        What was in flight in a whole checkpoint comes with the next `recv`. Envs that are chosen by
        `indices` must not be in flight. A state that doesn't fit is a `CheckpointError`, and
        changes nothing.
        """
        obs = super().load_state_dict(state, indices)
        self._pool.note_loaded(chosen(indices, self.num_envs))
        return obs

    def __len__(self) -> int:
        return self.num_envs

    def _result(self, batch: Batch) -> StepResult:
        info = batch_infos(batch, same_step=self._same_step)
        info["env_id"] = np.array(batch.rows, np.int32)
        return batch.obs, batch.rewards, *batch.flags(), info

    def reset(self, seed: Seed = None, options: Any = None, **keywords: Any) -> Any:
        """Call `async_reset` with these arguments, then `recv`, and return (obs, info)."""
        convert = self._result
        if _tianshou.is_the_caller():
            convert = self._for_tianshou.convert
            is_plain = seed is None and options is None and keywords.keys() == {"env_id"}
            if is_plain and (starts := self._for_tianshou.take_starts(keywords["env_id"])):
                return starts
        send = functools.partial(self.async_reset, seed, options, **keywords)
        obs, *_, info = self._pool.receive(None, convert, after=send)
        return obs, info

    def step(self, actions: Any, env_id: Iterable[int] | None = None) -> StepResult:
        """Call `send`, then `recv`, whose batch may be of other envs than those sent."""
        send = functools.partial(self.send, actions, env_id)
        convert = self._for_tianshou.convert if _tianshou.is_the_caller() else self._result
        return self._pool.receive(None, convert, after=send)

    def close(self, timeout: float | None = None) -> None:
        """Close the envs and end the workers. Closing again does nothing.

        Args:
            timeout: Seconds for one env's `close()`, in place of `close_timeout`.
        """
        self._engine.close(timeout)
        self._pool.close()

    @property
    def closed(self) -> bool:
        """Whether the pool has been closed."""
        return self._engine.is_closed

    def _listed(self, env_id: Iterable[int]) -> list[int]:
        ids = np.asarray(env_id if hasattr(env_id, "__len__") else list(env_id))
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise MisuseError(f"env_id must be a list of ints, not {env_id!r}")
        envs: list[int] = ids.tolist()
        if envs and (min(envs) < 0 or max(envs) >= self.num_envs):
            unknown = min(envs) if min(envs) < 0 else max(envs)
            raise MisuseError(f"there is no env {unknown}: this pool has {self.num_envs}")
        return envs
