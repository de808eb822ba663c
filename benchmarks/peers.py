"""The contenders that only this suite has: EnvPool, PufferLib, SB3's rollouts, and Ray actors."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
import signal
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from shmvec._os import usable_cores
from shmvec.bench._contenders import gymnasium_stepper
from shmvec.bench._method import Stepper


def _samples(space: Any, count: int) -> list[np.ndarray]:
    return [np.stack([space.sample() for _ in range(count)]) for _ in range(64)]


def envpool(env_id: str, count: int) -> dict[str, Callable[[], Any]]:
    """Return builders for EnvPool in lock-step: one with one thread, one with a thread per core."""

    def make(threads: int) -> Stepper:
        import envpool

        env = envpool.make_gymnasium(env_id, num_envs=count, num_threads=threads)
        env.reset()
        return Stepper(env, env.step, _samples(env.action_space, count), count)

    settings = {1, usable_cores()} if importlib.util.find_spec("envpool") else ()
    return {f"EnvPool #{threads}": functools.partial(make, threads) for threads in settings}


def envpool_for_sb3(env_id: str, count: int) -> Any:
    """Return EnvPool as an SB3 VecEnv. It has no Monitor and no infos, which favours EnvPool."""
    import envpool

    pool = envpool.make_gymnasium(env_id, num_envs=count, num_threads=usable_cores())

    class Pooled(VecEnv):
        close = set_attr = env_method = env_is_wrapped = lambda *_, **__: None

        def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
            return [None] * count

        def reset(self) -> Any:
            return pool.reset()[0]

        def step_async(self, actions: Any) -> None:
            pool.send(actions)

        def step_wait(self) -> Any:
            obs, rewards, terminated, truncated, _ = pool.recv()
            return obs, rewards, terminated | truncated, [{} for _ in obs]

    actions = pool.action_space
    if isinstance(actions, spaces.Box):
        actions = spaces.Box(*np.float32([actions.low, actions.high]))
    return Pooled(count, pool.observation_space, actions)


def ale(env_id: str, count: int) -> dict[str, Callable[[], Any]]:
    """ALE's own vector env, which does the usual preprocessing in C++."""

    def make() -> Stepper:
        env = gymnasium.make_vec(f"ale_py:{env_id}", count, num_threads=usable_cores())
        return gymnasium_stepper(env)

    return {"ALE's vector env": make}


class _Puffer:
    """Times PufferLib. Its workers spin while idle, so they are stopped while others are timed."""

    def __init__(self, factory: Any, count: int, workers: int, batch: int, keep: bool) -> None:
        import pufferlib.emulation
        import pufferlib.vector

        self.env = env = pufferlib.vector.make(
            lambda: pufferlib.emulation.GymnasiumPufferEnv(env=factory()),
            backend=pufferlib.vector.Multiprocessing,
            num_envs=count,
            num_workers=workers,
            batch_size=batch,
        )
        env.async_reset(0)

        def step(actions: np.ndarray) -> Any:
            obs = env.recv()[0]
            kept = obs.copy() if keep else obs
            env.send(actions)
            return kept

        self._stepper = Stepper(env, step, _samples(env.single_action_space, batch), batch)
        self.rate(0.01)

    def _signal(self, number: int) -> None:
        for process in self.env.processes:
            os.kill(process.pid, number)

    def rate(self, seconds: float) -> float:
        self._signal(signal.SIGCONT)
        try:
            return self._stepper.rate(seconds)
        finally:
            self._signal(signal.SIGSTOP)

    def close(self) -> None:
        self._signal(signal.SIGKILL)


def pufferlib(factory: Any, count: int, keep: bool = False) -> dict[str, Callable[[], Any]]:
    """Return builders for PufferLib: with one worker, and with two and half-size batches.

    With `keep`, the results are copied out of its buffers.
    """
    settings = ((1, count), (2, count // 2)) if importlib.util.find_spec("pufferlib") else ()
    return {
        f"PufferLib #{x[0]}": functools.partial(_Puffer, factory, count, *x, keep) for x in settings
    }


class Rollouts:
    """An on-policy algorithm collecting experience."""

    steps = 32

    def __init__(
        self, algorithm: Any, env: Any, policy: str = "MlpPolicy", steps: int | None = None
    ) -> None:
        self.model = algorithm(policy, env, n_steps=steps or self.steps, batch_size=256, seed=0)
        self.callback = self.model._setup_learn(10**9)[1]

    def rate(self, seconds: float) -> float:
        model, start = self.model, time.perf_counter()
        before = model.num_timesteps
        while (elapsed := time.perf_counter() - start) < seconds:
            self.advance()
        return (model.num_timesteps - before) / elapsed

    def advance(self) -> None:
        model = self.model
        model.collect_rollouts(model.env, self.callback, model.rollout_buffer, model.n_steps)

    def close(self) -> None:
        self.model.env.close()


class Learning(Rollouts):
    """All of `learn()`, with the algorithm's default settings but for the length of a rollout.

    That length doesn't change the number of gradient steps for each sample.
    """

    def __init__(
        self, algorithm: Any, env: Any, policy: str = "MlpPolicy", steps: int = 128
    ) -> None:
        self.model = algorithm(policy, env, n_steps=steps, seed=0).learn(1)

    def advance(self) -> None:
        self.model.learn(1, reset_num_timesteps=False)


class Updates(Learning):
    """The gradient steps alone, again and again on one rollout."""

    def advance(self) -> None:
        self.model.train()
        self.model.num_timesteps += self.model.n_steps * self.model.n_envs


class Training:
    """Whole calls of `learn`, each long enough for collecting and updating to overlap."""

    def __init__(self, model: Any, steps: int) -> None:
        self.model = model.learn(256)
        self.steps = steps

    def rate(self, seconds: float) -> float:
        """Train for the given steps, however long that takes."""
        before, start = self.model.num_timesteps, time.perf_counter()
        self.model.learn(self.steps, reset_num_timesteps=False)
        return (self.model.num_timesteps - before) / (time.perf_counter() - start)

    def close(self) -> None:
        self.model.env.close()


@dataclasses.dataclass
class Recital:
    """A policy that costs nothing, as it picks a prepared batch of actions. It has no state."""

    batches: list[Any]

    def __call__(self, obs: Any) -> Any:
        return self.batches[hash(obs.item(0)) % len(self.batches)][: len(obs)]


def rollout_stepper(env: Any, steps: int = 64) -> Stepper:
    env.reset(seed=0)
    policy = Recital(list(_samples(env.single_action_space, env.num_envs)))
    return Stepper(env, lambda x: env.rollout(x, steps), [policy], steps * env.num_envs)


@dataclasses.dataclass
class _OneEnv:
    factory: Any

    def __post_init__(self) -> None:
        self.env = self.factory()
        self.env.reset()

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return (
            self.env.reset()[0] if terminated or truncated else obs,
            reward,
            terminated,
            truncated,
            info,
        )


class ActorPerEnv:
    def __init__(self, factory: Any, count: int) -> None:
        import ray

        self.actors = [ray.remote(num_cpus=0)(_OneEnv).remote(factory) for _ in range(count)]

        def step(actions: list[int]) -> Any:
            pairs = zip(self.actors, actions, strict=True)
            return np.stack([x[0] for x in ray.get([actor.step.remote(a) for actor, a in pairs])])

        actions = [batch.tolist() for batch in _samples(factory().action_space, count)]
        self.rate = Stepper(self, step, actions, count).rate
        self.rate(0.01)

    def close(self) -> None:
        self.actors.clear()
