"""How speed is measured.

A machine's speed drifts, so all contenders are built first and then timed in turn, in short slices.
A ratio is the median of the ratios within each round.
"""

from __future__ import annotations

import dataclasses
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

LIMIT, BARE = "limit", "bare loop"


class Contender(Protocol):
    def rate(self, seconds: float) -> float:
        """Run for about that long, and return env steps per second."""

    def close(self) -> None: ...


@dataclasses.dataclass
class Stepper:
    """Times any object whose `step` takes a batch of actions and advances `steps_per_call` envs."""

    env: Any
    step: Callable[[Any], Any]
    actions: Sequence[object]
    steps_per_call: int
    policy: Callable[[Any], None] | None = None
    """A function that is called with each step's observations."""

    def rate(self, seconds: float) -> float:
        step, clock, start = self.step, time.perf_counter, time.perf_counter()
        for calls, action in enumerate(itertools.cycle(self.actions), 1):
            kept = step(action)  # Hold each result until the next one arrives, as a trainer does.
            if self.policy is not None:
                self.policy(kept[0])
            if (elapsed := clock() - start) >= seconds:
                return calls * self.steps_per_call / elapsed
        raise ValueError("no actions")

    def close(self) -> None:
        self.env.close()


@dataclasses.dataclass
class Rounds:
    """Each contender's steps per second, in every round."""

    rates: dict[str, list[float]]

    def rate(self, name: str) -> float:
        return statistics.median(self.rates[name])

    def ratio(self, name: str, to: str) -> float:
        return statistics.median(
            a / b for a, b in zip(self.rates[name], self.rates[to], strict=True)
        )

    def table(self, subject: str) -> str:
        width = max(map(len, self.rates))
        share = LIMIT in self.rates
        lines = [f"{'':{width}}  {'steps/s':>12}  {'of the limit' * share}  {subject} is"]
        for name in sorted(self.rates, key=self.rate, reverse=True):
            of_limit = f"{self.ratio(name, LIMIT):12.2f}" if share else ""
            times = "" if name in (subject, LIMIT) else f"{self.ratio(subject, name):.2f}x as fast"
            lines.append(f"{name:{width}}  {self.rate(name):12,.0f}  {of_limit}  {times}".rstrip())
        return "\n".join(lines)


def race(contenders: dict[str, Contender], rounds: int, seconds: float) -> Rounds:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for done in range(rounds):
        progress(f"round {done + 1} of {rounds}")
        first = done % len(names)
        for name in names[first:] + names[:first]:
            # This untimed run warms the caches, and lets the previous contender's workers fall
            # asleep.
            contenders[name].rate(seconds / 5)
            rates[name].append(contenders[name].rate(seconds))
    progress("")
    return Rounds(rates)


def progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)
