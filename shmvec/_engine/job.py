"""A unit of work for some envs."""

from __future__ import annotations

import dataclasses
from typing import Any

from shmvec._transport.channel import SLOT_SHIFT
from shmvec._transport.messages import Phase


@dataclasses.dataclass
class Job:
    phase: Phase
    envs: list[int] | None = None
    """None for all."""
    payload: dict[int, Any] = dataclasses.field(default_factory=dict)
    slot: int = 0
    flags: int = 0
    pooled: bool = False
    """Its envs join the queue of ready ones as they finish."""

    def __post_init__(self) -> None:
        self.word = self.phase | self.flags | self.slot << SLOT_SHIFT

    def envs_in(self, block: range) -> list[int]:
        return list(block) if self.envs is None else [env for env in self.envs if env in block]

    def resets_all_of(self, block: range) -> bool:
        return self.phase is Phase.RESET and all(env in self.payload for env in block)

    def narrowed(self, envs: list[int] | range, *, whole: bool = False) -> Job:
        """The part for `envs`. With `whole`, they are all that the receiver has."""
        payload = (
            {env: self.payload[env] for env in envs if env in self.payload} if self.payload else {}
        )
        return Job(
            self.phase, None if whole else list(envs), payload, self.slot, self.flags, self.pooled
        )

    def absorb(self, other: Job) -> bool:
        """Take on a job that is queued behind this one, if one request can serve both."""
        if self.envs is None or other.envs is None or self.word != other.word:
            return False
        self.envs += other.envs
        self.payload.update(other.payload)
        return True
