"""The report's figures in SB3's logger."""

from __future__ import annotations

import math
from time import perf_counter

from stable_baselines3.common.callbacks import BaseCallback

_INTERVAL = 1.0  # Off-policy algorithms end a rollout at every step.


class StatsCallback(BaseCallback):
    """Records the figures of `env.report()` under `shmvec/`, and so in TensorBoard."""

    _recorded_at = -math.inf

    def _on_training_start(self) -> None:
        if not hasattr(self.training_env, "report"):
            name = type(self.training_env.unwrapped).__name__
            raise TypeError(f"StatsCallback needs one of shmvec's envs, not a {name}")

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if perf_counter() > self._recorded_at + _INTERVAL:
            self._recorded_at = perf_counter()
            report = self.training_env.report()  # type: ignore[attr-defined]
            self._figures = {
                "steps_per_second": report.steps_per_second,
                "memory_mb": report.memory / 1e6,
                "restarts": report.restarts,
                **{f"share_{name}": share for name, share in report.shares.items()},
            }
        for name, value in self._figures.items():
            self.logger.record(f"shmvec/{name}", value)
