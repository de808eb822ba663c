"""The result of a step or a reset, for a face to put into its own conventions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmvec._engine.results import Results
from shmvec._transport.layout import Array
from shmvec._transport.ring import DONE, HAS_INFO, HAS_RESET_INFO, TERMINATED, TRUNCATED, Lane

_INFO, _RESET_INFO = int(Lane.INFO), int(Lane.RESET_INFO)


def _selector(bits: int) -> bytes:
    return bytes(mark & bits != 0 for mark in range(256))


ANY, ENDED, WITH_INFO = _selector(255), _selector(DONE), _selector(HAS_INFO)


class Batch:
    """Its arrays are the caller's. Its infos must be read before these envs get another request.

    Marks are bytes, and searched as bytes, because most are zero and numpy is slow on so little.
    """

    __slots__ = ("envs", "marks", "obs", "results", "rewards")

    def __init__(
        self, results: Results, envs: Sequence[int], obs: Any, rewards: Array, marks: bytes
    ) -> None:
        self.results, self.envs, self.marks = results, envs, marks
        self.obs, self.rewards = obs, rewards

    def rows(self, selector: bytes = ANY) -> list[int]:
        """The rows whose marks the selector picks."""
        find, rows, row = self.marks.translate(selector).find, [], -1
        while (row := find(1, row + 1)) >= 0:
            rows.append(row)
        return rows

    def flags(self) -> tuple[Array, Array]:
        """Terminated and truncated."""
        marks = self.marks
        terminated, truncated = np.zeros(len(marks), bool), np.zeros(len(marks), bool)
        for row in self.rows(ENDED):
            terminated[row], truncated[row] = marks[row] & TERMINATED, marks[row] & TRUNCATED
        return terminated, truncated

    def info(self, row: int) -> Any:
        has_one = self.marks[row] & HAS_INFO
        return self.results.records.read(_INFO, self.envs[row]) if has_one else {}

    def all_infos(self) -> list[Any] | None:
        """The infos of a lock-step batch, if every env has one and there is a quick way to them."""
        return (
            None if 0 in self.marks.translate(WITH_INFO) else self.results.records.read_all(_INFO)
        )

    def reset_info(self, row: int) -> Any:
        """Of the reset that followed within the same step."""
        has_one = self.marks[row] & HAS_RESET_INFO
        return self.results.records.read(_RESET_INFO, self.envs[row]) if has_one else {}

    def final_observation(self, row: int) -> Any:
        return self.results.final_observation(self.envs[row], self.marks[row])
