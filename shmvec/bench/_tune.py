"""`--tune`, which finds the settings that suit an env on this machine."""

from __future__ import annotations

import functools
from typing import Any

import shmvec
from shmvec._os import usable_cores
from shmvec._types import Factory
from shmvec.bench._contenders import (
    HAS_SB3,
    builders,
    built,
    pool_stepper,
    under_policy,
)
from shmvec.bench._method import LIMIT, Contender, Rounds, progress, race

_WORTH_IT = 1.1  # A smaller gain doesn't pay for processes, or for rewriting a loop for the pool.


def tune(
    factory: Factory, count: int, rounds: int, seconds: float, *, policy: bool
) -> tuple[Rounds, str, list[str]]:
    """Return the timings, the name of the best lock-step setting, and the advice."""
    face, serial = ("ShmVecEnv", "DummyVecEnv") if HAS_SB3 else ("ShmVectorEnv", "SyncVectorEnv")
    cores = usable_cores()
    packed = sorted({n for n in (1, cores // 2, cores, 2 * cores, 4 * cores) if 0 < n < count})
    progress("checking the env")
    findings = shmvec.check(factory)
    safe = findings.packs
    verdict = str(findings) + "\nPacked settings were left out." * (not safe)
    choices: list[int | str] = [*(packed if safe else []), "per_env"]
    settings = {f"{face}(env_fns, workers={workers!r})": workers for workers in choices}
    makers = {
        call: builders(factory, count, policy=policy, workers=x)[face]
        for call, x in settings.items()
    }
    for workers in dict.fromkeys([cores if safe and cores < count else "per_env", "per_env"]):
        for size in sorted({count // 4, count // 2} - {0}):
            make = functools.partial(_pool, factory, count, size, workers)
            makers[f"ShmEnvPool(env_fns, batch_size={size}, workers={workers!r})"] = (
                under_policy(make) if policy else make
            )
    makers[serial] = builders(factory, count, policy=policy)[serial]
    makers[LIMIT] = builders(factory, count)[LIMIT]
    with built(makers) as contenders:
        timings = race(contenders, rounds, seconds)
    best = max(settings, key=timings.rate)
    advice = [verdict, _report(makers[best], rounds * seconds)]
    if safe and serial in timings.rates and timings.ratio(best, serial) < _WORTH_IT:
        advice.append(
            f"{serial} is the better choice for speed: this env is too cheap to gain from "
            "processes."
        )
        advice.append(f"For timeouts and restarts all the same, use:\n    {best}")
    else:
        advice.append(f"Use:\n    {best}")
    pool = max((name for name in timings.rates if "Pool" in name), key=timings.rate, default=None)
    if pool and (gain := timings.ratio(pool, best)) > _WORTH_IT:
        advice.append(
            f"If your loop can take partial batches, this is {gain:.1f}x as fast:\n    {pool}"
        )
    return timings, best, advice


def _pool(factory: Factory, count: int, size: int, workers: Any) -> Contender:
    return pool_stepper(shmvec.ShmEnvPool([factory] * count, size, workers=workers))


def _report(make: Factory, seconds: float) -> str:
    progress("seeing where the time goes")
    with built({"Shm": make}) as contenders:
        stepper: Any = contenders["Shm"]
        stepper.rate(seconds)
        progress("")
        return str(stepper.env.report())
