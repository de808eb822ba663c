"""How long the trainer has waited for its envs."""

from __future__ import annotations

from time import perf_counter


class Usage:
    __slots__ = ("began", "has_rolled", "waited")

    def __init__(self) -> None:
        self.began: float | None = None
        """At the first reset."""
        self.waited = 0.0
        self.has_rolled = False

    @property
    def seconds(self) -> float:
        return 0.0 if self.began is None else perf_counter() - self.began

    def begin(self) -> None:
        if self.began is None:
            self.waited = 0.0
            self.began = perf_counter()
