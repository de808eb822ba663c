"""Does each class of shmvec.sb3 learn as well as SB3's own? Writes the chart and table in docs/.

python -m benchmarks.learning
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import time
from typing import Any

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from matplotlib.figure import Figure
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv

import shmvec.sb3
from benchmarks.envs import MaskedCartPole
from benchmarks.running import DOCS, fill_docs

SEEDS = range(5)
POINTS = 16
OWN, NO_LAG, OVERLAP = "SB3's own", "shmvec's, without overlap", "shmvec's, overlapping"
COLOURS = {OWN: "#777777", NO_LAG: "#d9822b", OVERLAP: "#1f6fb5"}
FACTORIES = {
    "masked CartPole": MaskedCartPole,
    "InvalidActionEnv": functools.partial(InvalidActionEnvDiscrete, 20, n_invalid_actions=10),
}


@dataclasses.dataclass
class Trial:
    algorithm: str
    tasks: tuple[str, str]
    envs: int
    steps: int
    settings: dict[str, Any]

    def contenders(self) -> dict[str, tuple[Any, Any]]:
        """Return each one's algorithm and vec env."""
        library = sb3_contrib if self.algorithm == "MaskablePPO" else stable_baselines3
        found = {OWN: (getattr(library, self.algorithm), DummyVecEnv)}
        ours = getattr(shmvec.sb3, self.algorithm)
        if "n_steps" in self.settings:
            found[NO_LAG] = ours, shmvec.ShmVecEnv
            ours = functools.partial(ours, overlap=True)
        return {**found, OVERLAP: (ours, shmvec.ShmVecEnv)}


PPO = {"n_steps": 64, "batch_size": 256, "n_epochs": 8, "learning_rate": 1e-3, "gamma": 0.98}
OFF_POLICY = {
    "learning_rate": 2e-3,
    "batch_size": 128,
    "gamma": 0.98,
    "tau": 0.02,
    "buffer_size": 20_000,
    "policy_kwargs": {"net_arch": [64, 64]},
}
TD3 = {**OFF_POLICY, "action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.2))}
DQN = {**OFF_POLICY, "tau": 1.0, "train_freq": 1, "target_update_interval": 400}
TRIALS = [
    Trial("PPO", ("CartPole-v1", "InvertedPendulum-v5"), 8, 24_576, PPO),
    Trial("A2C", ("CartPole-v1", "InvertedPendulum-v5"), 8, 24_576, {"n_steps": 16}),
    Trial("MaskablePPO", ("masked CartPole", "InvalidActionEnv"), 8, 16_384, PPO),
    Trial("SAC", ("Pendulum-v1", "InvertedPendulum-v5"), 4, 8_192, OFF_POLICY),
    Trial("TD3", ("Pendulum-v1", "InvertedPendulum-v5"), 4, 8_192, TD3),
    Trial("DQN", ("CartPole-v1", "Acrobot-v1"), 8, 20_480, DQN),
]


class Curve(BaseCallback):
    """Records the steps, the seconds and the mean of the last 8 returns, at regular steps."""

    def __init__(self, every: int) -> None:
        super().__init__()
        self.every = every
        self.points: list[tuple[int, float, float]] = []

    def _on_training_start(self) -> None:
        self.start = time.perf_counter()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if self.num_timesteps % self.every == 0:
            returns = [episode["r"] for episode in self.model.ep_info_buffer] or [np.nan]
            seconds = time.perf_counter() - self.start
            self.points.append((self.num_timesteps, seconds, np.mean(returns)))


def learn(trial: Trial, task: str, algorithm: Any, kind: Any, seed: int) -> list[Any]:
    env = make_vec_env(FACTORIES.get(task, task), trial.envs, seed=seed, vec_env_cls=kind)
    settings = copy.deepcopy(trial.settings)  # SB3 adds to `policy_kwargs`.
    model = algorithm("MlpPolicy", env, stats_window_size=8, seed=seed, **settings)
    curve = Curve(trial.steps // POINTS)
    model.learn(trial.steps, curve)
    env.close()
    return curve.points


def compare(trial: Trial, task: str, pair: Any) -> str:
    """Train each contender with each seed, draw on a pair of axes, and return the table's row."""
    contenders = trial.contenders()
    runs = [[learn(trial, task, *x, seed) for x in contenders.values()] for seed in SEEDS]
    cells = dict.fromkeys(COLOURS, "")
    for name, own in zip(contenders, np.swapaxes(runs, 0, 1), strict=True):
        steps, seconds, returns = own.T
        for axes, x, label in zip(pair, (steps, seconds), ("steps", "seconds"), strict=True):
            axes.plot(x.mean(1), returns.mean(1), color=COLOURS[name], label=name)
            band = returns.min(1), returns.max(1)
            axes.fill_between(x.mean(1), *band, color=COLOURS[name], alpha=0.15, linewidth=0)
            axes.set_xlabel(label)
            axes.set_title(f"{trial.algorithm}, {task}", size=10)
        final = returns[-1]
        spread = f"{final.min():.0f} to {final.max():.0f}"
        cells[name] = f"{final.mean():.0f} ({spread}) in {seconds[-1].mean():.1f} s"
    return f"| {trial.algorithm}, {task} | {' | '.join(cells.values())} |"


def main() -> None:
    torch.set_num_threads(1)  # Networks this small are no faster with more.
    figure = Figure((13, 2.3 * len(TRIALS)), layout="constrained")
    lines = [f"| Final return | {' | '.join(COLOURS)} |", "| --- | ---: | ---: | ---: |"]
    for trial, row in zip(TRIALS, figure.subplots(len(TRIALS), 4), strict=True):
        row[0].set_ylabel("return")
        for task, pair in zip(trial.tasks, (row[:2], row[2:]), strict=True):
            lines.append(compare(trial, task, pair))
            print(lines[-1], flush=True)
    labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(*labels, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "learning.png", dpi=75)
    fill_docs("learning", "\n".join(lines))


if __name__ == "__main__":
    main()
