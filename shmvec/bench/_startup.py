"""Measuring `make_vec_env`'s start-up time, memory and idle CPU, in a new program per class."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

import shmvec
from shmvec._naming import factory_for
from shmvec._types import Keywords
from shmvec.bench._method import progress

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

_ENVS = 8
_IDLE_SECONDS = 2.0


def measure(env: str, keywords: Keywords) -> dict[str, dict[str, float]]:
    figures = {}
    for name in ("SubprocVecEnv", "ShmVecEnv"):
        progress(f"start-up of {name}")
        code = (
            f"import {__name__} as startup; startup._measure_here({name!r}, {env!r}, {keywords!r})"
        )
        output = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, check=True
        ).stdout
        figures[name] = json.loads(output.splitlines()[-1])
    progress("")
    return figures


def table(figures: dict[str, dict[str, float]]) -> str:
    theirs, ours = figures["SubprocVecEnv"], figures["ShmVecEnv"]
    lines = [f"{f'make_vec_env, {_ENVS} envs, a process each':40}SubprocVecEnv  ShmVecEnv    ratio"]
    for key, label in (
        ("first_start_s", "to the first reset, s"),
        ("next_start_s", "the next one in that program, s"),
        ("pss_mb", "memory of the child processes (PSS), MB"),
        ("idle_cpu_percent", "their CPU while idle, % of a core"),
    ):
        ratio = "" if key == "idle_cpu_percent" else f"{theirs[key] / ours[key]:8.1f}x"
        lines.append(f"{label:40}{theirs[key]:13.2f}{ours[key]:11.2f}{ratio}")
    return "\n".join(lines)


def _measure_here(name: str, env_name: str, keywords: Keywords) -> None:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    kind, options = (
        (SubprocVecEnv, {})
        if name == "SubprocVecEnv"
        else (shmvec.ShmVecEnv, {"workers": "per_env"})
    )

    def start() -> tuple[VecEnv, float]:
        began = time.perf_counter()
        env = make_vec_env(
            factory_for(env_name, **keywords), _ENVS, vec_env_cls=kind, vec_env_kwargs=options
        )
        env.reset()
        return env, time.perf_counter() - began

    env, first = start()
    family = psutil.Process().children(recursive=True)
    pss = sum(process.memory_full_info().pss for process in family) / 2**20

    def cpu_seconds() -> float:
        texts = (Path(f"/proc/{x.pid}/schedstat").read_text() for x in family)  # In nanoseconds.
        return sum(int(text.split()[0]) for text in texts) / 1e9

    time.sleep(0.1)
    before = cpu_seconds()
    time.sleep(_IDLE_SECONDS)
    idle = (cpu_seconds() - before) / _IDLE_SECONDS * 100
    env.close()
    env, second = start()
    env.close()
    print(
        json.dumps(
            {
                "first_start_s": first,
                "next_start_s": second,
                "pss_mb": pss,
                "idle_cpu_percent": idle,
            }
        )
    )
