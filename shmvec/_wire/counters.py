"""What a block's envs are doing and have done. The block writes it, and the trainer reads it.

A step of the whole block must be cheap, so it writes only one time stamp for each env. The stamps
fill one row of a history, and the differences between them are the envs' step times. Those are
added up when the history is full, or when the trainer asks for them.

Stamps come from `perf_counter`, which all processes share and which is fine enough everywhere.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from shmvec._types import Array

HISTORY = 32
_SUMS = 6  # The number of rows of totals, which `Counters.__init__` names.
_OTHER_STEPS, _BUSY_TIME, _AUTORESET_TIME = 0, 3, 5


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
    """The call that env `k` of a block is in, and when that call began."""

    k: int
    phase: Phase
    since: float


class Counters:
    """The time stamps and totals of one block. `k` counts the block's envs from 0."""

    @staticmethod
    def size(capacity: int) -> int:
        return (1 + len(Phase) + HISTORY + _SUMS) * (capacity + 2) * 8

    def __init__(self, memory: Array, capacity: int) -> None:
        table = memory.view(np.float64).reshape(-1, capacity + 2)
        block = table[0]
        stamps = table[1:-_SUMS]
        self._sums = table[-_SUMS:, :capacity]
        self.idle_since = block[:1].data
        """When the worker last finished a job."""
        self.rounds = block[1:2].view(np.int64).data
        """How many times the whole block has been stepped at once."""
        self._stamps = stamps
        self._capacity = capacity
        self.began = [row.data for row in stamps[: len(Phase)]]
        """`began[phase][k]` is when env `k` began its latest call of that kind."""
        self._history = stamps[len(Phase) :]
        self.history = [row.data for row in self._history]
        """Row `rounds % HISTORY` holds when each env began that step, then when the last ended."""
        self.other_steps, self.episodes, self.episode_began = (
            row.view(np.int64).data for row in self._sums[:3]
        )
        """Each env's steps that `rounds` doesn't count, its number of episodes, and its number of
        steps when the current episode began.
        """
        self.busy_time, self.reset_time, self.autoreset_time = (row.data for row in self._sums[3:])
        """Each env's seconds in steps (with autoresets), in other resets, and in autoresets."""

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
        """Add a full history to the totals, before its rows are used again."""
        self._sums[_BUSY_TIME, :count] += self._in_history(HISTORY, count)

    def _in_history(self, rows: int, count: int) -> Array:
        """Return the seconds that each env has spent in the first `rows` steps of the history."""
        spans: Array = np.diff(self._history[:rows, : count + 1]).clip(0).sum(axis=0)
        return spans

    def step_times(self, count: int) -> list[float]:
        """Return the total seconds that each env has spent in steps, without its autoresets."""
        recent = self._in_history(self.rounds[0] % HISTORY, count)
        busy = self._sums[_BUSY_TIME, :count] + recent
        times: list[float] = (busy - self._sums[_AUTORESET_TIME, :count]).tolist()
        return times

    def take_over(self, old: Counters) -> None:
        """Continue from the totals of the worker that this one replaces."""
        count = self._capacity
        self._sums[:] = old._sums[:, :count]
        self._sums[_BUSY_TIME] += old._in_history(old.rounds[0] % HISTORY, count)
        self._sums[_OTHER_STEPS].view(np.int64)[:] += old.rounds[0]

    def activity(self, count: int) -> Activity | None:
        """Return the call that is running, which has the newest stamp, or None if none is."""
        stamps = self._stamps[:, :count].copy()
        row, k = divmod(int(stamps.argmax()), count)
        if stamps[row, k] <= self.idle_since[0]:
            return None
        return Activity(k, Phase(row) if row < len(Phase) else Phase.STEP, float(stamps[row, k]))
