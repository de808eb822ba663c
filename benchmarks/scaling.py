"""How time and memory grow with ten times the envs, and the trainer's cost with more workers.

python -m benchmarks.scaling
"""

from __future__ import annotations

import functools
import statistics
import time
from typing import Any

import psutil

import shmvec
from benchmarks import envs
from benchmarks.suite import CARTPOLE, CHEETAH, fill_docs
from shmvec.bench._contenders import built, factory_for, sb3_stepper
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
            f"| {count} to {10 * count} {name} | {slowdown:.1f} times | {small:.0f} to "
            f"{large:.0f} MB |"
        )
    return "\n".join(lines)


def trainer_cost() -> str:
    """With a pause between steps, as a policy makes, so that spinning isn't counted as cost."""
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
    cells = " | ".join(f"{statistics.median(x):.1f}" for x in costs.values())
    head = f"| Workers | {' | '.join(map(str, sizes))} |\n| --- |{' ---: |' * len(sizes)}"
    return f"{head}\n| The trainer's CPU time per worker and step, µs | {cells} |"


if __name__ == "__main__":
    for name, table in (("growth", growth()), ("trainer cost", trainer_cost())):
        print(table)
        fill_docs(name, table)
