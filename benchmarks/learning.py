"""Does shmvec.sb3.PPO learn as well as SB3's own? Five seeds each, and the chart in docs/.

python -m benchmarks.learning
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import stable_baselines3
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import shmvec.sb3
from benchmarks.running import DOCS, fill_docs

SEEDS = range(5)
STEPS = 61_440
TASKS = {"CartPole-v1": False, "InvertedPendulum-v5": True}
"""Whether each has VecNormalize."""
CONTENDERS = {
    "SB3's PPO on DummyVecEnv": (stable_baselines3.PPO, DummyVecEnv, "#777777"),
    "shmvec.sb3.PPO": (shmvec.sb3.PPO, shmvec.ShmVecEnv, "#1f6fb5"),
}


class Curve(BaseCallback):
    """Records the steps, the seconds and the mean of the last 20 returns, after each rollout."""

    def _on_training_start(self) -> None:
        self.start, self.points = time.perf_counter(), []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        returns = [episode["r"] for episode in self.model.ep_info_buffer]
        self.points.append((self.num_timesteps, time.perf_counter() - self.start, np.mean(returns)))


def learn(task: str, algorithm: Any, kind: Any, seed: int) -> list[Any]:
    env = make_vec_env(task, 8, seed=seed, vec_env_cls=kind)
    env = VecNormalize(env) if TASKS[task] else env
    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 5, "learning_rate": 1e-3}
    model = algorithm("MlpPolicy", env, stats_window_size=20, seed=seed, **settings)
    model.learn(STEPS, curve := Curve())
    env.close()
    return curve.points


def main() -> None:
    figure = Figure((10, 6), layout="constrained")
    lines = ["| Task | Algorithm | Final return, by seed | Seconds |", "| --- | --- | --- | ---: |"]
    for task, pair in zip(TASKS, figure.subplots(2, 2, sharey="row"), strict=True):
        runs = [[learn(task, *x[:2], seed) for x in CONTENDERS.values()] for seed in SEEDS]
        for name, own in zip(CONTENDERS, np.swapaxes(runs, 0, 1), strict=True):
            steps, seconds, returns = own.T
            colour = CONTENDERS[name][2]
            for axes, x, label in zip(pair, (steps, seconds), ("steps", "seconds"), strict=True):
                axes.plot(x.mean(1), returns.mean(1), color=colour, label=name)
                axes.fill_between(
                    x.mean(1), returns.min(1), returns.max(1), color=colour, alpha=0.2
                )
                axes.set(xlabel=label, ylabel="return", title=task)
            finals = ", ".join(f"{x:.0f}" for x in returns[-1])
            lines.append(f"| {task} | {name} | {finals} | {seconds[-1].mean():.0f} |")
    figure.axes[0].legend()
    figure.savefig(DOCS / "learning.png", dpi=80)
    print(table := "\n".join(lines))
    fill_docs("learning", table)


if __name__ == "__main__":
    main()
