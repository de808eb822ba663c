"""How time and memory grow with ten times the envs, and the trainer's cost with more workers.

python -m benchmarks.scaling [TABLE ...]
"""

from __future__ import annotations

import asyncio
import functools
import statistics
import sys
import time
import tracemalloc
from typing import Any

import psutil

import shmvec
from benchmarks import envs, peers
from benchmarks.running import fill_docs
from benchmarks.suite import CARTPOLE, CHEETAH
from docs.examples.coroutines import play_all
from shmvec._naming import factory_for
from shmvec.bench._contenders import built, sb3_stepper
from shmvec.bench._method import race


def stepper(factory: Any, count: int, workers: Any = "cores") -> Any:
    return sb3_stepper(shmvec.ShmVecEnv([factory] * count, workers=workers))


def megabytes(env: Any) -> float:
    return sum(psutil.Process(x.pid).memory_full_info().pss for x in env.processes) / 1e6


def growth() -> str:
    lines = ["| Work | Time per step grows | Workers' memory (PSS) |", "| --- | ---: | ---: |"]
    for name, factory, count in (
        ("CartPoles", CARTPOLE, 64),
        ("HalfCheetahs", CHEETAH, 16),
        ("Pongs", factory_for("ALE/Pong-v5"), 8),
        ("images", envs.Image, 16),
    ):
        with built(
            {f"Shm{n}": functools.partial(stepper, factory, n) for n in (count, 10 * count)}
        ) as both:
            slowdown = 10 * race(both, 15, 0.15).ratio(*both)
            small, large = (megabytes(x.env) for x in both.values())
        lines.append(
            f"| {count} to {10 * count} {name} | {slowdown:.0f} times | {small:.0f} to "
            f"{large:.0f} MB |"
        )
    return "\n".join(lines)


def rollout_growth() -> str:
    def cost(count: int, steps: int) -> tuple[float, float]:
        with shmvec.ShmVectorEnv([CARTPOLE] * count, autoreset_mode="SameStep") as env:
            each = peers.rollout_stepper(env, steps)
            seconds = statistics.median(count * steps / each.rate(0.3) for _ in range(5))
            tracemalloc.start()
            each.rate(0)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return seconds, peak

    lines = ["| Rollout | Time grows | The trainer's memory grows |", "| --- | ---: | ---: |"]
    seconds, peak = cost(64, 128)
    for name, size in (("128 to 1,280 steps", (64, 1280)), ("64 to 640 CartPoles", (640, 128))):
        more_seconds, more = cost(*size)
        lines.append(f"| {name} | {more_seconds / seconds:.0f} times | {more / peak:.0f} times |")
    return "\n".join(lines)


def coroutines(count: int = 256, seconds: float = 8) -> str:
    """Time envs driven by coroutines, beside the rate that the envs' waits alone would allow."""
    steps = 0

    async def agent(step: Any, obs: str) -> None:
        nonlocal steps
        while True:
            obs = await step(obs)
            steps += 1

    async def measure(pool: Any) -> float:
        playing = asyncio.create_task(play_all(pool, agent))
        await asyncio.sleep(2)
        before, start = steps, time.perf_counter()
        await asyncio.sleep(seconds)
        playing.cancel()
        return (steps - before) / (time.perf_counter() - start)

    with shmvec.ShmEnvPool([envs.Dialogue] * count) as pool:
        rate = asyncio.run(measure(pool))
    share = rate / (count / envs.Dialogue.MEAN_WAIT)
    head = "| Work | Steps/s | Of the limit |\n| --- | ---: | ---: |"
    return f"{head}\n| {count} text envs, a coroutine each | {round(rate, -2):,.0f} | {share:.2f} |"


def trainer_cost() -> str:
    """Measure the trainer's cost per step. Steps have a pause between them, to exclude spinning."""
    sizes = (4, 8, 16, 32, 64)
    costs: dict[int, list[float]] = {size: [] for size in sizes}
    with built(
        {f"Shm{n}": functools.partial(stepper, CARTPOLE, n, "per_env") for n in sizes}
    ) as steppers:
        for _ in range(9):
            for size, each in zip(sizes, steppers.values(), strict=True):
                spent = 0.0
                for action in each.actions:
                    time.sleep(0.0005)
                    start = time.thread_time()
                    each.step(action)
                    spent += time.thread_time() - start
                costs[size].append(spent / len(each.actions) / size * 1e6)
    cells = " | ".join(f"{statistics.median(x):.0f}" for x in costs.values())
    head = f"| Workers | {' | '.join(map(str, sizes))} |\n| --- |{' ---: |' * len(sizes)}"
    return f"{head}\n| The trainer's CPU time per worker and step, µs | {cells} |"


if __name__ == "__main__":
    tables = {"growth": growth, "rollout growth": rollout_growth, "trainer cost": trainer_cost}
    for name, measure in {**tables, "asyncio": coroutines}.items():
        if name in (sys.argv[1:] or [name]):
            print(table := measure())
            fill_docs(name, table)
