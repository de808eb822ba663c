"""What a block's envs are doing and have done. The block writes it, and the trainer reads it.

A step of the whole block costs one stamp for each env and nothing more. It fills a row of a
history, whose differences are the steps' times; they are added up when it is full, or by a reader.
Stamps are from `perf_counter`, which all processes share, and which is fine enough on every system.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from shmvec._memory.layout import Array

HISTORY = 32
_SUMS = 6


class Phase(enum.IntEnum):
    """The kinds of call that an env can be in. Each has a row of time stamps."""

    STEP = 0
    RESET = 1
    CALL = 2
    START = 3
    CLOSE = 4
    ROLLOUT = 5
    """The policy of a rollout or an evaluation is running."""
    EVALUATE = 6

    @property
    def label(self) -> str:
        return self.name.lower()


class Activity(NamedTuple):
    k: int
    phase: Phase
    since: float


class Counters:
    """Envs are numbered `k` from 0."""

    @staticmethod
    def size(capacity: int) -> int:
        return (1 + len(Phase) + HISTORY + _SUMS) * (capacity + 2) * 8

    def __init__(self, memory: Array, capacity: int) -> None:
        table = memory.view(np.float64).reshape(-1, capacity + 2)
        block, stamps, self._sums = table[0], table[1:-_SUMS], table[-_SUMS:, :capacity]
        self.idle_since = block[:1].data
        self.rounds = block[1:2].view(np.int64).data
        """Steps of the whole block."""
        self._stamps = stamps
        self._capacity = capacity
        self.began = [row.data for row in stamps[: len(Phase)]]
        """By phase: when each env's latest call of that kind began."""
        self._history = stamps[len(Phase) :]
        self.history = [row.data for row in self._history]
        """For step `rounds % HISTORY`: when each env's began, and after the last, when it ended."""
        self.other_steps, self.episodes, self.episode_began = (
            row.view(np.int64).data for row in self._sums[:3]
        )
        self.busy_time, self.reset_time, self.autoreset_time = (row.data for row in self._sums[3:])
        """In steps with their autoresets, in other resets, and in autoresets."""

    def steps(self, k: int) -> int:
        return int(self.other_steps[k] + self.rounds[0])

    def episode_length(self, k: int) -> int:
        return self.steps(k) - int(self.episode_began[k])

    def last_step_began(self) -> float:
        return float(self.history[(self.rounds[0] - 1) % HISTORY][0])

    def last_step_time(self, count: int) -> float:
        stamps = self.history[(self.rounds[0] - 1) % HISTORY]
        return float(stamps[count] - stamps[0])

    def add_up_history(self, count: int) -> None:
        self._sums[3, :count] += self._in_history(HISTORY, count)

    def _in_history(self, rows: int, count: int) -> Array:
        spans: Array = np.diff(self._history[:rows, : count + 1]).clip(0).sum(axis=0)
        return spans

    def step_times(self, count: int) -> list[float]:
        recent = self._in_history(self.rounds[0] % HISTORY, count)
        times: list[float] = (self._sums[3, :count] + recent - self._sums[5, :count]).tolist()
        return times

    def take_over(self, old: Counters) -> None:
        count = self._capacity
        self._sums[:] = old._sums[:, :count]
        self._sums[3] += old._in_history(old.rounds[0] % HISTORY, count)
        self._sums[0].view(np.int64)[:] += old.rounds[0]

    def activity(self, count: int) -> Activity | None:
        """Which env is in a call, of what kind, and since when: the newest stamp tells."""
        stamps = self._stamps[:, :count].copy()
        row, k = divmod(int(stamps.argmax()), count)
        if stamps[row, k] <= self.idle_since[0]:
            return None
        return Activity(k, Phase(row) if row < len(Phase) else Phase.STEP, float(stamps[row, k]))
