"""Building the envs of a block, and describing them to the trainer."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import os
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._foreign.gymnasium import keep_gl_contexts_apart, layers_of, rename_videos
from shmvec._isolation.packer import Placed, apart_notice
from shmvec._types import Factory
from shmvec._wire.counters import Phase
from shmvec._wire.layout import Layout
from shmvec._wire.messages import Build, Description, Hook
from shmvec._wire.ring import RingSpec, RowSpec
from shmvec._wire.serial import Parcel, Serializer
from shmvec._wire.tape import Tape
from shmvec._worker import rebuilding
from shmvec._worker.block import Block
from shmvec._worker.env import HostedEnv, State, WaitWatch
from shmvec._worker.finite import FiniteCheck
from shmvec._worker.lasting import Lasting
from shmvec._worker.recorder import Recorder
from shmvec.errors import SerializationError

# Memory growth below this many bytes may be noise, so no estimate is based on it.
_SIGNIFICANT_GROWTH = 64e6


def build(block: Block, builds: dict[int, Build], *, only_if_packable: bool) -> None:
    """Build the given envs in the block, and describe each in the block's reply.

    With `only_if_packable`, stop at an env that can't share a process, and give up the rest.
    """
    inherited = block.host.factories
    factories = {index: each.factory or inherited[index] for index, each in builds.items()}
    is_first_time = not block.envs
    if is_first_time and len(block.indices) > 1:
        block.sharing.give_each_a_scope(block.host.shift, is_counted=block.spec.is_counted)
    budget = Budget(block.spec.envs_on_machine) if is_first_time else None
    for index, each in builds.items():
        if block.reply.faults or index not in block.indices:
            if each.factory is not None:
                each.factory.discard()
            continue
        with block.calling(index, Phase.START):
            _build_one(block, index, factories[index], each, may_refuse=only_if_packable)
            if budget is not None and index in block.reply.descriptions:
                budget.count_env(block.reply.descriptions[index].rows)
    block.after_building()


def _build_one(
    block: Block, index: int, factory: Factory | Parcel, build: Build, *, may_refuse: bool
) -> None:
    spec, sharing, reply = block.spec, block.sharing, block.reply
    block.close_env(index)
    make = functools.partial(make_env, hook=spec.hook, memo=build.memo, batched=spec.batched)
    placed = sharing.build(index, factory, make, may_refuse=may_refuse)
    if placed.reason is not None:
        reply.apart[index] = placed.reason
        block.indices = kept_envs(block.indices, index)
        if placed.env is None:
            return
        build = dataclasses.replace(build, apart_because=placed.reason or None)
    env = block.envs[index] = _host(block, index, placed, build)
    spare = index + block.host.shift if block.host.shift else None
    rename_videos(env.own, spare, is_rebuilt=build.seed is not None)
    if build.kept_calls:
        rebuilding.repeat_kept_calls(env, reply.notices, sharing.admit)
        env.lasting.note_rebuild()
    description = describe(env.own, block.serializer, batched=spec.batched)
    description.memo = spec.hook.memo(env.own)
    description.has_extra = env.extra is not None
    description.has_own_generators = env.scope is not sharing.policy_scope
    reply.descriptions[index] = description


def kept_envs(envs: range, apart: int) -> range:
    """Return the envs that a worker keeps, once it has met one that can't share a process."""
    return range(envs.start, max(apart, envs.start + 1))


def _host(block: Block, index: int, placed: Placed, build: Build) -> HostedEnv:
    """Wrap a new env in the checks that the options ask for, and set what its first step does."""
    spec, own, k = block.spec, placed.env, index - block.indices.start
    lasting = Lasting(index, own, spec, block.reply)
    lasting.calls = build.kept_calls
    env = HostedEnv(index, k, own, own, build, build.kept_options, spec.hook.extra(own), lasting)
    env.scope = placed.scope
    if block.host.tape is not None:
        tape = Tape(block.host.tape, k)
        env.player = env.recorder = Recorder(own, tape, block.serializer, lambda: lasting.calls)
    if spec.check_finite:
        env.player = FiniteCheck(env.player, own.observation_space, batched=spec.batched)
    if build.apart_because is not None:
        notice = apart_notice(index, build.apart_because)
        tell = functools.partial(block.reply.notices.update, packing=notice)
        env.player = WaitWatch(env.player, tell)
    if build.ending is None:
        block.set_state(env, State.PLAYING)
    elif all(build.rows_over) and spec.autoreset is AutoresetMode.NEXT_STEP:
        block.set_state(env, State.RESET_DUE)
    else:
        block.set_state(env, State.ENDING_DUE)
    return env


def make_env(factory: Factory, hook: Hook, memo: list[str] | None, *, batched: bool) -> Any:
    env = hook.make(factory, memo)
    if not batched and not isinstance(env, gymnasium.Env):
        raise ValueError(f"the factory returned a {type(env).__name__}, not a gymnasium.Env")
    _refuse_coroutines(getattr(env, "parallel_env", env))
    keep_gl_contexts_apart()
    return env


def _refuse_coroutines(env: object) -> None:
    """Raise TypeError if `reset` or `step` would return a coroutine.

    Only the outermost of the user's layers is checked, because it may await the layers inside it.
    Gymnasium's and SB3's wrappers are skipped, because they would just pass a coroutine on.
    """
    libraries = ("gymnasium.", "stable_baselines3.")
    layer = next((x for x in layers_of(env) if not type(x).__module__.startswith(libraries)), None)
    for name in ("reset", "step"):
        if inspect.iscoroutinefunction(getattr(layer, name, None)):
            raise TypeError(
                f"{type(layer).__name__}.{name} is `async def`, which workers don't await. Write a "
                f"plain {name}() that calls asyncio.run(). The trainer can still await results, "
                "with ShmEnvPool.recv_async()."
            )


def describe(env: Any, serializer: Serializer, *, batched: bool) -> Description:
    def can_be_pickled(value: object) -> bool:
        try:
            return bool(serializer.dump_result(value, "metadata"))
        except SerializationError:
            return False

    metadata = {key: value for key, value in env.metadata.items() if can_be_pickled(value)}
    details = (env.observation_space, env.action_space, metadata, env.render_mode)
    rows = functools.partial(RowSpec, Layout.of(env.observation_space), Layout.of(env.action_space))
    shape, likely = _reward_vectors(env)
    return Description(
        rows=rows(env.width, record_bytes=env.record_bytes) if batched else rows(1, shape),
        details=serializer.dump_result(details, "(observation_space, action_space)"),
        has_reward_vectors=likely,
    )


def _reward_vectors(env: object) -> tuple[tuple[int, ...], bool]:
    """Return the shape of the env's `reward_space`, and whether rewards likely keep that shape.

    A wrapper may reduce a reward vector to one number.
    """
    likely = True
    for layer in layers_of(env):
        shape = getattr(getattr(layer, "reward_space", None), "shape", None)
        if isinstance(shape, tuple) and math.prod(shape) > 1:
            return tuple(map(int, shape)), likely
        from_gymnasium = type(layer).__module__.startswith("gymnasium.")
        likely &= from_gymnasium and not isinstance(layer, gymnasium.RewardWrapper)
    return (), False


class Budget:
    """Raises MemoryError as soon as the first few envs show that all of them won't fit."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._built = 0

    def count_env(self, rows: RowSpec) -> None:
        self._built += 1
        if self._built & (self._built - 1):  # Measure only after 1, 2, 4, 8, ... envs.
            return
        memory = _os.memory_of(os.getpid())
        if self._built == 1:
            self._start, self._room = memory, _os.available_memory()
        needed = RingSpec(**vars(rows), num_envs=self._total).size
        if (growth := memory - self._start) > _SIGNIFICANT_GROWTH:
            needed += growth // (self._built - 1) * self._total
        check_fit(self._total, needed, self._room)


def check_fit(num_envs: int, needed: int, room: int) -> None:
    if needed > room:
        raise MemoryError(
            f"{num_envs:,} envs and their buffers need {needed:,} bytes, and {room:,} are "
            "available. Use fewer envs or smaller observations."
        )
