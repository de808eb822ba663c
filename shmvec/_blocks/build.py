"""Running a factory, and describing the env that it made."""

from __future__ import annotations

import functools
import inspect
import math
import os
from typing import Any

import gymnasium

from shmvec import _os
from shmvec._blocks import opengl
from shmvec._blocks.calls import layers
from shmvec._memory.layout import Layout
from shmvec._memory.messages import Description, Hook
from shmvec._memory.ring import RingSpec, RowSpec
from shmvec._memory.serial import Serializer
from shmvec.errors import SerializationError

_TELLING_GROWTH = 64e6  # Less may be noise.


def make_env(factory: Any, hook: Hook, memo: Any, *, batched: bool) -> Any:
    env = hook.make(factory, memo)
    if not batched and not isinstance(env, gymnasium.Env):
        raise ValueError(f"the factory returned a {type(env).__name__}, not a gymnasium.Env")
    _refuse_coroutines(getattr(env, "parallel_env", env))
    opengl.keep_contexts_apart()
    return env


def _refuse_coroutines(env: Any) -> None:
    """The libraries' wrappers pass a coroutine on, whereas one of the user's may await it."""
    libraries = ("gymnasium.", "stable_baselines3.")
    layer = next((x for x in layers(env) if not type(x).__module__.startswith(libraries)), None)
    for name in ("reset", "step"):
        if inspect.iscoroutinefunction(getattr(layer, name, None)):
            raise TypeError(
                f"{type(layer).__name__}.{name} is `async def`, which workers don't await. Write a "
                f"plain {name}() that calls asyncio.run(). The trainer can still await results, "
                "with ShmEnvPool.recv_async()."
            )


def describe(env: Any, serializer: Serializer, *, batched: bool) -> Description:
    def travels(value: Any) -> bool:
        try:
            return bool(serializer.dump_result(value, "metadata"))
        except SerializationError:
            return False

    metadata = {key: value for key, value in env.metadata.items() if travels(value)}
    details = (env.observation_space, env.action_space, metadata, env.render_mode)
    rows = functools.partial(RowSpec, Layout.of(env.observation_space), Layout.of(env.action_space))
    shape, likely = _reward_vectors(env)
    return Description(
        rows=rows(env.width, record_bytes=env.record_bytes) if batched else rows(1, shape),
        details=serializer.dump_result(details, "(observation_space, action_space)"),
        has_reward_vectors=likely,
    )


def _reward_vectors(env: Any) -> tuple[tuple[int, ...], bool]:
    """The shape of a `reward_space`, and whether no wrapper is likely to make one number of it."""
    likely = True
    for layer in layers(env):
        shape = getattr(getattr(layer, "reward_space", None), "shape", None)
        if isinstance(shape, tuple) and math.prod(shape) > 1:
            return tuple(map(int, shape)), likely
        from_gymnasium = type(layer).__module__.startswith("gymnasium.")
        likely &= from_gymnasium and not isinstance(layer, gymnasium.RewardWrapper)
    return (), False


class Budget:
    """Refuses a count of envs that can't fit in memory, as soon as the first few show it."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._built = 0

    def note(self, rows: RowSpec) -> None:
        self._built += 1
        if self._built & (self._built - 1):  # It looks at powers of two.
            return
        memory = _os.memory_of(os.getpid())
        if self._built == 1:
            self._start, self._room = memory, _os.available_memory()
        needed = RingSpec(**vars(rows), num_envs=self._total).size
        if (growth := memory - self._start) > _TELLING_GROWTH:
            needed += growth // (self._built - 1) * self._total
        check_fit(self._total, needed, self._room)


def check_fit(num_envs: int, needed: int, room: int) -> None:
    if needed > room:
        raise MemoryError(
            f"{num_envs:,} envs and their buffers need {needed:,} bytes, and {room:,} are "
            "available. Use fewer envs or smaller observations."
        )
