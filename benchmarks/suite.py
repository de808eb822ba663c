"""Run every case beside its peers. With --docs, rewrite the tables in docs/.

python -m benchmarks.suite [--docs] [--rounds N] [WORD ...]
"""

from __future__ import annotations

import functools
import importlib.util
import tempfile
from typing import Any

import gymnasium
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import shmvec
from benchmarks import envs, peers
from benchmarks.running import Case, Makers, command_line, fill_docs, rounded, run_cases
from docs.examples.key_door import KEY_DOOR, NumpyKeyDoor
from shmvec._naming import factory_for
from shmvec.bench._contenders import (
    builders,
    gymnasium_stepper,
    pool_stepper,
    sb3_stepper,
)
from shmvec.bench._method import BARE, LIMIT

CARTPOLE, CHEETAH = factory_for("CartPole-v1"), factory_for("HalfCheetah-v5")


def only(makers: Makers, *names: str) -> Makers:
    return {name: makers[name] for name in names}


def stepping(factory: Any, count: int, *extra: Makers, **options: Any) -> Makers:
    return functools.reduce(dict.__or__, extra, builders(factory, count, **options))


def rollouts(algorithm: Any, factory: Any, count: int, one_thread: bool) -> Makers:
    if one_thread:
        torch.set_num_threads(1)

    def make(kind: Any, **options: Any) -> peers.Rollouts:
        return peers.Rollouts(
            algorithm, make_vec_env(factory, count, vec_env_cls=kind, vec_env_kwargs=options)
        )

    return {
        "SubprocVecEnv": lambda: make(SubprocVecEnv, start_method="fork"),
        "DummyVecEnv": lambda: make(DummyVecEnv),
        "ShmVecEnv": lambda: make(shmvec.ShmVecEnv),
    }


def slow_resets(measure: Any) -> Makers:
    def make(algorithm: Any, kind: Any, **options: Any) -> Any:
        env = make_vec_env(envs.SlowReset, 8, vec_env_cls=kind, vec_env_kwargs=options)
        return measure(algorithm, env, steps=64)

    return {
        "PPO on SubprocVecEnv": lambda: make(PPO, SubprocVecEnv, start_method="fork"),
        "shmvec.sb3.PPO": lambda: make(shmvec.sb3.PPO, shmvec.ShmVecEnv),
        "PPO with spare_envs=1": lambda: make(PPO, shmvec.ShmVecEnv, spare_envs=1),
    }


def training(stock: Any, factory: Any, count: int, measure: Any = peers.Learning) -> Makers:
    def make(algorithm: Any, kind: Any = DummyVecEnv) -> Any:
        policy = "MlpLstmPolicy" if stock is RecurrentPPO else "MlpPolicy"
        env = make_vec_env(factory, count, vec_env_cls=kind)
        return measure(algorithm, env, policy, 5 if stock is A2C else 128)

    makers = {
        "shmvec": lambda: make(getattr(shmvec.sb3, stock.__name__), shmvec.ShmVecEnv),
        "the stock class": lambda: make(stock),
    }
    if stock is PPO and importlib.util.find_spec("sbx"):
        makers["SBX"] = lambda: make(importlib.import_module("sbx").PPO)
    return makers


def overlapping(algorithm: Any, factory: Any) -> Makers:
    is_ppo = algorithm is PPO
    settings = {"n_steps": 32} if is_ppo else {"learning_starts": 64, "buffer_size": 10_000}

    def make(chosen: Any, kind: Any, **keywords: Any) -> peers.Training:
        env = make_vec_env(factory, 8, vec_env_cls=kind, vec_env_kwargs=keywords)
        return peers.Training(chosen("MlpPolicy", env, seed=0, **settings), 2048 if is_ppo else 400)

    ours = functools.partial(shmvec.sb3.PPO, overlap=True) if is_ppo else shmvec.sb3.SAC
    return {
        "SB3's on SubprocVecEnv": lambda: make(algorithm, SubprocVecEnv, start_method="fork"),
        "no overlap": lambda: make(shmvec.sb3.PPO if is_ppo else SAC, shmvec.ShmVecEnv),
        "overlapping": lambda: make(ours, shmvec.ShmVecEnv),
    }


def whole_rollouts(factory: Any, count: int) -> Makers:
    make = functools.partial(shmvec.ShmVectorEnv, [factory] * count, autoreset_mode="SameStep")
    makers = only(builders(factory, count), "ShmVectorEnv", LIMIT)
    return makers | {"rollout()": lambda: peers.rollout_stepper(make())}


def pool() -> Makers:
    makers = only(builders(envs.Waiting, 8), "AsyncVectorEnv", "ShmVectorEnv", LIMIT)
    return makers | {"ShmEnvPool": lambda: pool_stepper(shmvec.ShmEnvPool([envs.Waiting] * 8, 2))}


def compiled(count: int) -> Makers:
    make = functools.partial(shmvec.compiled.make_vec, "CartPole-v1", count)
    return {
        "shmvec.compiled": lambda: gymnasium_stepper(make()),
        "shmvec.compiled in workers": lambda: gymnasium_stepper(make(workers="cores")),
        "Gymnasium's numpy CartPole": lambda: gymnasium_stepper(
            gymnasium.make_vec("CartPole-v1", count)
        ),
    } | peers.envpool("CartPole-v1", count)


def key_door() -> Makers:
    twins = functools.partial(gymnasium.vector.SyncVectorEnv, [NumpyKeyDoor] * 1024)
    return {
        "shmvec.compiled": lambda: gymnasium_stepper(shmvec.compiled.make_vec(KEY_DOOR, 1024)),
        "its numpy twin in SyncVectorEnv": lambda: gymnasium_stepper(twins()),
    }


def compiled_ppo(measure: Any, count: int = 1024) -> Makers:
    def lanes() -> Any:
        env = shmvec.compiled.make_vec("CartPole-v1", count, autoreset_mode="SameStep")
        return shmvec.sb3.as_vec_env(env)

    return {
        "shmvec.sb3.PPO": lambda: measure(shmvec.sb3.PPO, lanes()),
        "PPO on the same lanes": lambda: measure(PPO, lanes()),
        "PPO on DummyVecEnv": lambda: measure(PPO, make_vec_env(CARTPOLE, count)),
        "PPO on EnvPool": lambda: measure(PPO, peers.envpool_for_sb3("CartPole-v1", count)),
    }


def supervision() -> Makers:
    off = dict.fromkeys(("step_timeout", "reset_timeout", "start_timeout", "warn_after"))
    settings: dict[str, dict[str, Any]] = {
        "no timeouts": off,
        "the defaults": {},
        'on_failure="restart"': {"on_failure": "restart"},
        "failure_dir": {"failure_dir": tempfile.gettempdir()},
    }
    return {
        name: builders(CARTPOLE, 64, **options)["ShmVecEnv"] for name, options in settings.items()
    }


def cluster(factory: Any, per_env: bool = False) -> Makers:
    def make(**options: Any) -> Any:
        return sb3_stepper(shmvec.ShmVecEnv([factory] * 16, **options))

    makers: Makers = {
        "one machine": make,
        "RayNodes(2)": lambda: make(nodes=shmvec.cluster.RayNodes(2, cpus=1)),
    }
    return makers | (
        {"one Ray actor per env": lambda: peers.ActorPerEnv(factory, 16)} if per_env else {}
    )


def cases() -> list[Case]:
    def cartpoles(count: int) -> Makers:
        return stepping(
            CARTPOLE, count, peers.pufferlib(CARTPOLE, count), peers.envpool("CartPole-v1", count)
        )

    pong, shm = factory_for("ALE/Pong-v5"), "ShmVecEnv"
    puffer_images = peers.pufferlib(envs.Image, 16, keep=True)
    return [
        Case("stepping", "8 CartPoles", shm, lambda: cartpoles(8)),
        Case(
            "stepping",
            "8 CartPoles, a process each",
            shm,
            lambda: stepping(CARTPOLE, 8, workers="per_env"),
        ),
        Case("stepping", "64 CartPoles", shm, lambda: cartpoles(64)),
        Case(
            "stepping",
            "16 HalfCheetahs",
            shm,
            lambda: stepping(CHEETAH, 16, peers.envpool("HalfCheetah-v5", 16)),
        ),
        Case("stepping", "8 Pongs", shm, lambda: stepping(pong, 8, peers.pufferlib(pong, 8))),
        Case(
            "stepping",
            "8 Pongs, preprocessed",
            shm,
            lambda: stepping(
                functools.partial(envs.atari, "ALE/Pong-v5"),
                8,
                peers.ale("ALE/Pong-v5", 8),
                peers.envpool("Pong-v5", 8),
            ),
        ),
        Case("stepping", "32 of a user's own envs", shm, lambda: stepping(envs.Springs, 32)),
        Case(
            "stepping",
            "16 images of 196 kB",
            shm,
            lambda: stepping(envs.Image, 16, puffer_images),
        ),
        *(
            Case(
                "rollouts",
                f"{algorithm.__name__}, {count} {name}" + ", one torch thread" * one_thread,
                shm,
                functools.partial(rollouts, algorithm, factory, count, one_thread),
            )
            for algorithm, factory, count, name, one_thread in (
                (PPO, envs.Springs, 8, "of a user's own envs", False),
                (PPO, envs.Springs, 32, "of a user's own envs", False),
                (PPO, CARTPOLE, 8, "CartPoles", False),
                (PPO, CARTPOLE, 64, "CartPoles", False),
                (PPO, CHEETAH, 16, "HalfCheetahs", False),
                (PPO, CHEETAH, 16, "HalfCheetahs", True),
                (MaskablePPO, envs.MaskedCartPole, 64, "CartPoles", False),
            )
        ),
        *(
            Case("training", title, "shmvec", functools.partial(training, *arguments))
            for title, *arguments in (
                ("PPO, 16 CartPoles", PPO, CARTPOLE, 16),
                ("PPO, 16 HalfCheetahs", PPO, CHEETAH, 16),
                ("PPO, 16 HalfCheetahs, the update alone", PPO, CHEETAH, 16, peers.Updates),
                ("A2C, 16 CartPoles", A2C, CARTPOLE, 16),
                ("MaskablePPO, 16 CartPoles", MaskablePPO, envs.MaskedCartPole, 16),
                ("RecurrentPPO, 4 CartPoles", RecurrentPPO, CARTPOLE, 4),
                ("RecurrentPPO, 4 Pendulums", RecurrentPPO, factory_for("Pendulum-v1"), 4),
            )
        ),
        *(
            Case(
                "spares",
                f"8 envs with slow resets, {part}",
                "PPO with spare_envs=1",
                functools.partial(slow_resets, measure),
                0.6,
            )
            for part, measure in (
                ("collecting", peers.Rollouts),
                ("all of learn()", peers.Learning),
            )
        ),
        *(
            Case(
                "overlap",
                f"{algorithm.__name__}, 8 {name}",
                "overlapping",
                functools.partial(overlapping, algorithm, factory),
            )
            for algorithm, factory, name in (
                (PPO, envs.Remote, "envs that wait 5 ms"),
                (SAC, envs.Remote, "envs that wait 5 ms"),
                (PPO, factory_for("Ant-v5"), "Ants"),
            )
        ),
        Case("whole", "64 CartPoles", "rollout()", lambda: whole_rollouts(CARTPOLE, 64)),
        Case("whole", "16 HalfCheetahs", "rollout()", lambda: whole_rollouts(CHEETAH, 16)),
        Case("pool", "8 uneven waiting envs, batches of 2", "ShmEnvPool", pool, 0.6),
        Case("compiled", "64 compiled CartPoles", "shmvec.compiled", lambda: compiled(64)),
        Case("compiled", "4096 compiled CartPoles", "shmvec.compiled", lambda: compiled(4096)),
        Case("compiled", "1024 key-and-door rooms", "shmvec.compiled", key_door),
        Case(
            "lanes",
            "1024 CartPoles, collecting",
            "shmvec.sb3.PPO",
            lambda: compiled_ppo(peers.Rollouts),
        ),
        Case("supervision", "64 CartPoles, supervised", "no timeouts", supervision, 0.03, 12),
        Case(
            "cluster",
            "16 CartPoles on a cluster",
            "RayNodes(2)",
            lambda: cluster(CARTPOLE, per_env=True),
            0.3,
        ),
        Case(
            "cluster",
            "16 envs that wait 20 ms, on a cluster",
            "RayNodes(2)",
            lambda: cluster(functools.partial(envs.Waiting, 0.02)),
            0.3,
        ),
    ]


def markdown(runs: list[dict[str, Any]]) -> str:
    subject = runs[0]["subject"]
    others = sorted(
        {name for run in runs for name in run["results"]} - {subject},
        key=lambda x: (x not in (LIMIT, BARE), x),
    )
    lines = [f"| Work | {subject}, steps/s | {' | '.join(f'vs {x}' for x in others)} |"]
    lines.append("| --- |" + " ---: |" * (len(others) + 1))
    for run in runs:
        results = run["results"]
        cells = [rounded(results[x]["speedup"]) if x in results else "" for x in others]
        lines.append(
            f"| {run['title']} | {rounded(results[subject]['steps_per_second'])} | "
            f"{' | '.join(cells)} |"
        )
    return "\n".join(lines)


def main() -> None:
    arguments = command_line(__doc__, rounds=11).parse_args()
    runs = run_cases("benchmarks.suite", cases(), arguments)
    if arguments.docs:
        for table in {each["table"] for each in runs}:
            fill_docs(table, markdown([each for each in runs if each["table"] == table]))


if __name__ == "__main__":
    main()
