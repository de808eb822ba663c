"""What the envs of an engine have cost so far, from the counters that workers always keep."""

from __future__ import annotations

import operator
from typing import NamedTuple

from shmvec._engine import Engine, busy_time_of

_CHEAP_STEP = 30e-6  # Below this, a step costs less than SB3's work for it in the trainer.
_WAITING_STEP = 500e-6  # CPU time is counted too coarsely to judge a shorter step.
_SLOW_RESET = 5e-3  # From this time on, spare envs can pay off.


class Costs(NamedTuple):
    """The sums over all envs. Times are in seconds."""

    steps: int
    resets: int
    step_time: float
    reset_time: float
    busy_time: float
    """The time that the workers have spent on a core, or waiting for one."""

    @classmethod
    def of(cls, engine: Engine) -> Costs:
        envs = engine.stats()["envs"]
        keys = "steps", "episodes", "step_time", "reset_time"
        busy_time = sum(busy_time_of(process.pid) for process in engine.processes)
        return cls._make([*(sum(env[key] for env in envs) for key in keys), busy_time])

    def since(self, earlier: Costs) -> Costs:
        return Costs._make(map(operator.sub, self, earlier))

    @property
    def step(self) -> float:
        return self.step_time / max(self.steps, 1)

    @property
    def reset(self) -> float:
        return self.reset_time / max(self.resets, 1)

    @property
    def reset_share(self) -> float:
        return self.reset_time / ((self.step_time + self.reset_time) or 1)

    @property
    def is_cheap(self) -> bool:
        return self.step < _CHEAP_STEP

    @property
    def has_slow_resets(self) -> bool:
        return self.reset > _SLOW_RESET and self.reset > 20 * self.step

    @property
    def waits(self) -> bool:
        """Whether the envs spend most of their time asleep, as for a server's answer."""
        return self.step > _WAITING_STEP and self.busy_time < (self.step_time + self.reset_time) / 3
