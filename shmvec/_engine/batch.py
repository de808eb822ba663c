"""The result of a step or a reset, for a face to put into its own conventions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmvec._engine.results import Results
from shmvec._transport.layout import Array
from shmvec._transport.ring import DONE, HAS_INFO, HAS_RESET_INFO, TERMINATED, TRUNCATED, Lane

_INFO, _RESET_INFO = int(Lane.INFO), int(Lane.RESET_INFO)
_ALL_MARKS = np.arange(256)
_IS_TERMINATED, _IS_TRUNCATED, _IS_DONE = (
    _ALL_MARKS & x != 0 for x in (TERMINATED, TRUNCATED, DONE)
)


class Batch:
    """Its arrays are the caller's. Its infos must be read before these envs get another request."""

    __slots__ = ("envs", "marks", "obs", "results", "rewards")

    def __init__(
        self, results: Results, envs: Sequence[int], obs: Any, rewards: Array, marks: Array
    ) -> None:
        self.results, self.envs, self.obs, self.rewards, self.marks = (
            results,
            envs,
            obs,
            rewards,
            marks,
        )

    def terminated(self) -> Array:
        return _IS_TERMINATED.take(self.marks)

    def truncated(self) -> Array:
        return _IS_TRUNCATED.take(self.marks)

    def done(self) -> Array:
        return _IS_DONE.take(self.marks)

    def marked(self) -> list[tuple[int, int]]:
        """(row, mark) for the rows that have an info or ended an episode."""
        marks = self.marks.tobytes()
        return [(row, marks[row]) for row in self.marks.nonzero()[0].tolist()]

    def info(self, row: int, mark: int) -> Any:
        return self.results.records.read(_INFO, self.envs[row]) if mark & HAS_INFO else {}

    def reset_info(self, row: int, mark: int) -> Any:
        """Of the reset that followed within the same step."""
        return (
            self.results.records.read(_RESET_INFO, self.envs[row]) if mark & HAS_RESET_INFO else {}
        )

    def final_observation(self, row: int, mark: int) -> Any:
        return self.results.final_observation(self.envs[row], mark)
