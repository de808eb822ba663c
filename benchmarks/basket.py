"""Time all of PPO's learn() on real third-party envs, with default options, beside SB3's vec envs.

python -m benchmarks.basket [--docs] [--rounds N] [--seconds S] [WORD ...]

`make bench-basket` installs the envs and runs this with --docs, which rewrites the table in
docs/performance.md and the README's chart.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import statistics
import warnings
from pathlib import Path
from typing import Any

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

import shmvec
from benchmarks import own_envs, peers
from benchmarks.running import DOCS, Case, Makers, command_line, fill_docs, rounded, run_cases
from shmvec.bench._method import Rounds

PEERS = "DummyVecEnv", "SubprocVecEnv"
OURS = ENV_ALONE, CLASS_ALONE, BOTH = "ShmVecEnv alone", "shmvec.sb3.PPO alone", "Both"


@dataclasses.dataclass
class Task:
    name: str
    env: Any
    """A factory, or the id of an Atari game, which gets SB3's preprocessing and a CNN."""
    count: int
    steps: int
    """The length of a rollout. Slow envs get short ones, so that a slice of time stays short."""


def registered(env_id: str, **keywords: Any) -> Any:
    return functools.partial(gymnasium.make, env_id, **keywords)


def door_key() -> gymnasium.Env:
    from minigrid.wrappers import ImgObsWrapper

    env = ImgObsWrapper(gymnasium.make("MiniGrid-DoorKey-8x8-v0"))
    return gymnasium.wrappers.FlattenObservation(env)


TASKS = [
    Task("Junction, a user's own", own_envs.Junction, 32, 32),
    Task("Battery, a user's own", own_envs.Battery, 16, 32),
    Task("AnyTrading", registered("gym_anytrading:stocks-v0"), 32, 32),
    Task("FlappyBird", registered("flappy_bird_gymnasium:FlappyBird-v0", use_lidar=False), 32, 32),
    Task("MiniGrid", door_key, 16, 32),
    Task("LunarLander", registered("LunarLander-v3"), 16, 32),
    Task("PushT", registered("gym_pusht:gym_pusht/PushT-v0"), 16, 32),
    Task("PointMaze", registered("gymnasium_robotics:PointMaze_UMaze-v3"), 16, 32),
    Task("Ant", registered("Ant-v5"), 8, 64),
    Task("PandaReach", registered("panda_gym:PandaReach-v3"), 8, 32),
    Task("Highway", registered("highway_env:highway-fast-v0"), 4, 16),
    Task("Pong, with a CNN", "ale_py:PongNoFrameskip-v4", 8, 8),
]


def contenders(task: Task) -> Makers:
    def make(algorithm: Any, kind: Any, **keywords: Any) -> peers.Learning:
        settings = {"seed": 0, "vec_env_cls": kind, "vec_env_kwargs": keywords}
        if isinstance(task.env, str):
            env = VecFrameStack(make_atari_env(task.env, task.count, **settings), 4)
            return peers.Learning(algorithm, env, "CnnPolicy", task.steps)
        env = make_vec_env(task.env, task.count, **settings)
        is_dict = isinstance(env.observation_space, gymnasium.spaces.Dict)
        policy = "MultiInputPolicy" if is_dict else "MlpPolicy"
        return peers.Learning(algorithm, env, policy, task.steps)

    # SubprocVecEnv comes first, so that it forks a program that has no threads or envs yet.
    return {
        "SubprocVecEnv": lambda: make(PPO, SubprocVecEnv, start_method="fork"),
        "DummyVecEnv": lambda: make(PPO, DummyVecEnv),
        ENV_ALONE: lambda: make(PPO, shmvec.ShmVecEnv),
        CLASS_ALONE: lambda: make(shmvec.sb3.PPO, DummyVecEnv),
        BOTH: lambda: make(shmvec.sb3.PPO, shmvec.ShmVecEnv),
    }


@dataclasses.dataclass
class Row:
    title: str
    peer: str
    """The faster of SB3's two vec envs on this env."""
    peer_speed: float
    ratios: dict[str, float]
    """The speed of each of shmvec's contenders over the peer's."""

    @classmethod
    def of(cls, run: dict[str, Any]) -> Row:
        timings = Rounds({name: result["rounds"] for name, result in run["results"].items()})
        peer = max((name for name in PEERS if name in timings.rates), key=timings.rate)
        ratios = {name: timings.ratio(name, peer) for name in OURS}
        return cls(run["title"], peer, timings.rate(peer), ratios)


def markdown(rows: list[Row]) -> str:
    lines = [
        f"| Envs | The better peer | Its steps/s | {' | '.join(OURS)} |",
        "| --- | --- | ---: | ---: | ---: | ---: |",
    ]
    for row in rows:
        figures = " | ".join(map(rounded, (row.peer_speed, *row.ratios.values())))
        lines.append(f"| {row.title} | {row.peer} | {figures} |")
    columns = zip(*(row.ratios.values() for row in rows), strict=True)
    means = " | ".join(rounded(statistics.geometric_mean(column)) for column in columns)
    return "\n".join([*lines, f"| Geometric mean | | | {means} |"])


def plot(path: Path, rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 1.3 + 0.45 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    series = [
        (ENV_ALONE, "SB3's PPO on ShmVecEnv", "#8fbbe0", -0.2),
        (BOTH, "shmvec.sb3.PPO on ShmVecEnv", "#1f6fb5", 0.2),
    ]
    for name, label, colour, offset in series:
        ratios = [row.ratios[name] for row in rows]
        places = [place + offset for place in range(len(rows))]
        bars = axes.barh(places, ratios, 0.38, color=colour, label=label)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.bar_label(bars, list(map(rounded, ratios)), padding=3, size=9, bbox=backing)
    axes.axvline(1, color="#333333", linewidth=1)
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.set_xlabel("Speed of learn(), over SB3 on the better of DummyVecEnv and SubprocVecEnv")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = command_line(__doc__, rounds=3)
    parser.add_argument("--seconds", type=float, default=0.15, help="the length of a slice")
    arguments = parser.parse_args()
    if arguments.docs and arguments.words:
        parser.error("--docs rewrites the whole table, so it needs every env")
    # Some of these envs would open a window or a sound device, and most warn of something.
    os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", MPLBACKEND="Agg")
    warnings.simplefilter("ignore")
    cases = [
        Case(
            "basket",
            f"{task.count} \N{MULTIPLICATION SIGN} {task.name}",
            BOTH,
            functools.partial(contenders, task),
            arguments.seconds,
        )
        for task in TASKS
    ]
    rows = [Row.of(each) for each in run_cases("benchmarks.basket", cases, arguments)]
    print(f"\n{markdown(rows)}")
    if arguments.docs:
        fill_docs("basket", markdown(rows))
        plot(DOCS / "speed.png", rows)


if __name__ == "__main__":
    main()
