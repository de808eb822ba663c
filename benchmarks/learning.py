"""Trainings beside SB3's own, with what they learn and how soon. Writes their tables in docs/.

python -m benchmarks.learning [solving] [off-policy]
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import time
from typing import Any

import numpy as np
import stable_baselines3
import torch
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import shmvec.sb3
from benchmarks.running import DOCS, fill_docs

POINTS = 16
OWN, SAME, OVERLAP = "SB3's own", "shmvec's", "shmvec's, overlapping"
COLOURS = {OWN: "#777777", SAME: "#1f6fb5", OVERLAP: "#d9822b"}


@dataclasses.dataclass
class Trial:
    algorithm: str
    task: str
    envs: int
    steps: int
    settings: dict[str, Any]

    def contenders(self) -> dict[str, tuple[Any, Any]]:
        """Return each one's algorithm and vec env."""
        found = {OWN: (getattr(stable_baselines3, self.algorithm), DummyVecEnv)}
        ours = getattr(shmvec.sb3, self.algorithm)
        if self.algorithm == "PPO":
            found[SAME] = ours, shmvec.ShmVecEnv
            ours = functools.partial(ours, overlap=True)
        return {**found, OVERLAP: (ours, shmvec.ShmVecEnv)}


PPO = {"n_steps": 256, "stats_window_size": 32}
SOLVING = [
    Trial("PPO", "CartPole-v1", 8, 65_536, PPO),
    Trial("PPO", "Acrobot-v1", 8, 65_536, PPO),
]
SAC = {
    "learning_rate": 2e-3,
    "batch_size": 128,
    "gamma": 0.98,
    "tau": 0.02,
    "buffer_size": 20_000,
    "policy_kwargs": {"net_arch": [64, 64]},
    "stats_window_size": 8,
}
TD3 = {**SAC, "action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.2))}
DQN = {**SAC, "tau": 1.0, "train_freq": 1, "target_update_interval": 400}
OFF_POLICY = [
    *(Trial("SAC", x, 4, 8_192, SAC) for x in ("Pendulum-v1", "InvertedPendulum-v5")),
    *(Trial("TD3", x, 4, 8_192, TD3) for x in ("Pendulum-v1", "InvertedPendulum-v5")),
    *(Trial("DQN", x, 8, 20_480, DQN) for x in ("CartPole-v1", "Acrobot-v1")),
]


class Curve(BaseCallback):
    """Records the steps, the seconds and the mean of the latest returns, at regular steps."""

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


def learn(trial: Trial, algorithm: Any, kind: Any, seed: int) -> list[Any]:
    env: Any = make_vec_env(trial.task, trial.envs, seed=seed, vec_env_cls=kind)
    if trial.algorithm == "PPO":
        env = VecNormalize(env, gamma=trial.settings.get("gamma", 0.99))
    settings = copy.deepcopy(trial.settings)  # SB3 adds to `policy_kwargs`.
    curve = Curve(trial.steps // POINTS)
    algorithm("MlpPolicy", env, seed=seed, **settings).learn(trial.steps, curve)
    env.close()
    return curve.points


def compare(trial: Trial, seeds: int, axes: Any = None) -> str:
    """Train each contender with each seed, draw the curves on `axes`, and return a table's row."""
    contenders, cells = trial.contenders(), [f"{trial.algorithm}, {trial.task}"]
    runs = [[learn(trial, *x, seed) for x in contenders.values()] for seed in range(seeds)]
    for name, own in zip(contenders, np.swapaxes(runs, 0, 1), strict=True):
        _, seconds, returns = own.T
        if axes is not None:
            x, band = seconds.mean(1), (returns.min(1), returns.max(1))
            axes.plot(x, returns.mean(1), color=COLOURS[name], label=name)
            axes.fill_between(x, *band, color=COLOURS[name], alpha=0.15, linewidth=0)
            axes.set(xlabel="seconds", title=f"{trial.task}, {trial.steps:,} steps")
        final = returns[-1]
        spread = f"{final.min():.0f} to {final.max():.0f}"
        cells.append(f"{final.mean():.0f} ({spread}) in {seconds[-1].mean():.1f} s")
    print(row := f"| {' | '.join(cells)} |", flush=True)
    return row


def table(trial: Trial, rows: list[str]) -> str:
    names = trial.contenders()
    head = f"| Final return | {' | '.join(names)} |", "| --- |" + " ---: |" * len(names)
    return "\n".join([*head, *rows])


def main(*parts: str) -> None:
    torch.set_num_threads(1)  # Networks this small are no faster with more.
    if "solving" in parts:
        shmvec.sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=64).learn(1)  # This loads numba.
        figure = Figure((12, 3.8), layout="constrained")
        pairs = zip(SOLVING, figure.subplots(1, len(SOLVING)), strict=True)
        fill_docs("solving", table(SOLVING[0], [compare(x, 3, axes) for x, axes in pairs]))
        figure.axes[0].set_ylabel("return")
        labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(*labels, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(DOCS / "learning.png", dpi=80)
    if "off-policy" in parts:
        fill_docs("off-policy", table(OFF_POLICY[0], [compare(x, 3) for x in OFF_POLICY]))


if __name__ == "__main__":
    main(*sys.argv[1:] or ("solving", "off-policy"))
