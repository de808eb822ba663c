"""Time shmvec on an env, beside the other vector envs and the machine's limit."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import shmvec
from shmvec import _os
from shmvec._naming import add_env_arguments, factory_for
from shmvec._types import Factory
from shmvec.bench import _output, _startup
from shmvec.bench._contenders import HAS_SB3, builders, built
from shmvec.bench._method import progress, race
from shmvec.bench._policy import HAS_TORCH
from shmvec.bench._tune import tune
from shmvec.errors import _missing_extra


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")


def _positive(kind: type) -> Callable[[str], Any]:
    def parse(text: str) -> object:
        try:
            if 0 < kind(text) < math.inf:
                return kind(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected a positive {kind.__name__}, found {text!r}")

    return parse


def _workers(text: str) -> int | str:
    if text in ("auto", "cores", "per_env"):
        return text
    return 0 if text == "0" else _positive(int)(text)


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"can't write a file at {text!r}")
    return path


def _parser() -> _Parser:
    parser = _Parser(prog="python -m shmvec.bench", description=__doc__)
    add = parser.add_argument
    add_env_arguments(parser, default="CartPole-v1")
    add(
        "--num-envs",
        type=_positive(int),
        metavar="N",
        help="default: 64 CartPoles, or 8 of a named env",
    )
    add("--policy", action="store_true", help="run a small torch network between steps")
    add("--workers", type=_workers, default="auto", help="an int, auto, cores or per_env")
    add("--rounds", type=_positive(int), default=11, help="how often each contender is timed")
    add(
        "--slice",
        type=_positive(float),
        default=0.15,
        metavar="SECONDS",
        help="for how long each time",
    )
    add("--tune", action="store_true", help="try settings, and say which to use")
    add("--startup", action="store_true", help="also measure start-up, memory and idle CPU")
    add("--json", type=_new_file, metavar="FILE", help="write the results")
    add(
        "--plot",
        type=_new_file,
        nargs="?",
        const=Path("bench.png"),
        metavar="FILE",
        help="draw them",
    )
    return parser


def _check(parser: _Parser, arguments: argparse.Namespace) -> Factory:
    """Return the env's factory. Exit now for any problem that would show only after the timing."""
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error(str(_missing_extra("--plot", "matplotlib", "plot")))
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot takes a file that ends in .png, .svg or .pdf")
    if arguments.policy and not HAS_TORCH:
        parser.error(str(_missing_extra("--policy", "torch", "sb3")))
    if arguments.startup and not HAS_SB3:
        parser.error(str(_missing_extra("--startup", "stable-baselines3", "sb3")))
    if arguments.startup and _os.PORTABLE:
        parser.error("--startup reads /proc, so it needs Linux")
    try:
        factory = factory_for(arguments.env, **arguments.env_kwargs)
        with shmvec.ShmVectorEnv([factory]) as env:
            env.reset()
            env.step(env.action_space.sample())
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        parser.error(f"can't run {arguments.env!r}: {type(error).__name__}: {first_line}")
    return factory


def _main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    factory = _check(parser, arguments)
    count = arguments.num_envs or (64 if arguments.env == "CartPole-v1" else 8)
    policy = arguments.policy or (arguments.tune and HAS_TORCH)
    if arguments.tune:
        timings, subject, notes = tune(
            factory, count, arguments.rounds, arguments.slice, policy=policy
        )
    else:
        subject, notes = "ShmVecEnv" if HAS_SB3 else "ShmVectorEnv", []
        with built(
            builders(factory, count, policy=policy, workers=arguments.workers)
        ) as contenders:
            workers = len(contenders[subject].env.stats()["workers"])  # type: ignore[attr-defined]
            timings = race(contenders, arguments.rounds, arguments.slice)
        if workers > _os.usable_cores() and arguments.workers == "auto":
            notes = [
                "Each env got its own process. --tune checks whether packing them is "
                "safe and faster."
            ]
    title = f"{count} x {arguments.env}" + (" under a policy" if policy else "")
    print(f"{title} on {_os.usable_cores()} cores, median of {arguments.rounds} rounds\n")
    print(timings.table(subject), *notes, sep="\n\n", flush=True)
    extra = {}
    if arguments.startup:
        extra["startup"] = _startup.measure(arguments.env, arguments.env_kwargs)
        print(f"\n{_startup.table(extra['startup'])}")
    runs = [
        _output.describe(
            title, subject, timings, env=arguments.env, num_envs=count, policy=policy, notes=notes
        )
    ]
    if arguments.json:
        _output.write_json(arguments.json, runs, **extra)
    if arguments.plot:
        _output.plot(arguments.plot, runs)
        print(f"\nThe chart is in {arguments.plot}")


if __name__ == "__main__":
    try:
        _main()
    except KeyboardInterrupt:
        progress("")
        sys.exit(130)
