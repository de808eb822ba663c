"""Building what is timed: shmvec's faces and their peers, on the user's env."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import importlib.util
import multiprocessing
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import shmvec
from shmvec._types import Factory, VectorEnv
from shmvec.bench._bare import BareLoop
from shmvec.bench._limit import Limit
from shmvec.bench._method import BARE, LIMIT, Contender, Stepper, progress
from shmvec.bench._policy import Policy

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

HAS_SB3 = importlib.util.find_spec("stable_baselines3") is not None
_QUICKEST = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
_BATCHES = 64


def gymnasium_stepper(env: VectorEnv) -> Stepper:
    env.reset(seed=0)
    env.action_space.seed(0)
    return Stepper(
        env, env.step, [env.action_space.sample() for _ in range(_BATCHES)], env.num_envs
    )


def sb3_stepper(env: VecEnv) -> Stepper:
    env.seed(0)
    env.reset()
    env.action_space.seed(0)
    lists = [[env.action_space.sample() for _ in range(env.num_envs)] for _ in range(_BATCHES)]
    actions = lists if env.action_space.shape is None else [np.stack(x) for x in lists]
    return Stepper(env, env.step, actions, env.num_envs)


def pool_stepper(pool: shmvec.ShmEnvPool) -> Stepper:
    space = gymnasium.vector.utils.batch_space(pool.single_action_space, pool.batch_size)
    pool.async_reset(seed=0)

    def step(actions: Any) -> object:
        result = pool.recv()
        pool.send(actions, result[4]["env_id"])
        return result

    return Stepper(pool, step, [space.sample() for _ in range(_BATCHES)], pool.batch_size)


def _bare_stepper(factory: Factory, count: int, *, spin: bool) -> Stepper:
    loop = BareLoop(factory, count, spin=spin)
    space = gymnasium.vector.utils.batch_space(loop.action_space, count)
    return Stepper(loop, loop.step, [space.sample() for _ in range(_BATCHES)], count)


def under_policy(make: Factory) -> Callable[[], Contender]:
    return lambda: dataclasses.replace(make(), policy=Policy())


def builders(
    factory: Factory, count: int, *, policy: bool = False, **options: Any
) -> dict[str, Callable[[], Contender]]:
    """Return a function that builds each contender, by the contender's name.

    The other libraries use fork, which starts them fastest and doesn't slow their steps. `Limit`
    can't run a policy, so it is left out if `policy` is true.
    """
    fns = [factory] * count

    def async_env() -> VectorEnv:
        try:
            return AsyncVectorEnv(fns, context=_QUICKEST)
        except (TypeError, ValueError):  # A space that its shared memory can't hold.
            return AsyncVectorEnv(fns, context=_QUICKEST, shared_memory=False)

    found: dict[str, Callable[[], Contender]] = {
        "AsyncVectorEnv": lambda: gymnasium_stepper(async_env())
    }
    if HAS_SB3:
        from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

        found["SubprocVecEnv"] = lambda: sb3_stepper(SubprocVecEnv(fns, _QUICKEST))
        found["DummyVecEnv"] = lambda: sb3_stepper(DummyVecEnv(fns))
        found["ShmVecEnv"] = lambda: sb3_stepper(shmvec.ShmVecEnv(fns, **options))
    found["SyncVectorEnv"] = lambda: gymnasium_stepper(SyncVectorEnv(fns))
    found["ShmVectorEnv"] = lambda: gymnasium_stepper(shmvec.ShmVectorEnv(fns, **options))
    found[BARE] = lambda: _bare_stepper(factory, count, spin=not policy)
    if policy:
        return {name: under_policy(make) for name, make in found.items()}
    found[LIMIT] = lambda: Limit(factory, count)
    return found


@contextlib.contextmanager
def built(makers: dict[str, Callable[[], Contender]]) -> Iterator[dict[str, Contender]]:
    """Build the contenders, and close them afterwards.

    If another library can't run this env, print the reason and leave that library out.
    """
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, make in makers.items():
            progress(f"starting {name}")
            try:
                contenders[name] = make()
            except Exception as error:
                if name.lower().startswith("shm") or name == LIMIT:
                    raise
                progress("")
                print(f"{name} can't run this env: {error!r:.200}")
            else:
                stack.callback(_close, contenders[name])
        yield contenders


def _close(contender: Contender) -> None:
    with contextlib.suppress(EOFError, OSError):  # A Ctrl-C also ends the peers' workers.
        contender.close()
