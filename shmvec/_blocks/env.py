"""One env of a block, with all that is kept for it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from shmvec import _os
from shmvec._blocks.effects import CallWatch
from shmvec._memory.serial import Parcel
from shmvec._protocol.messages import Build

_WATCHED_STEPS = 100


class State(enum.Enum):
    """What the env's next step is."""

    PLAYING = enum.auto()
    RESET_DUE = enum.auto()
    """Its episode has ended, and the mode is NextStep or a spare is to go on."""
    ENDING_DUE = enum.auto()
    """It replaces an env that was lost, and has to end that one's episode."""


@dataclasses.dataclass(slots=True, eq=False)
class HostedEnv:
    index: int
    k: int
    """Its number within the block."""
    own: Any
    """What the factory returned."""
    player: Any
    """That, or something that watches its `step` and `reset`."""
    build: Build | None
    """Until its first reset."""
    options: Parcel | None
    """For its automatic resets."""
    extra: Callable[[], Any] | None
    state: State = State.PLAYING
    stepper: Any = None
    """The player, or a stand-in for its state. The hot loop calls its `step`, and tests nothing."""
    resets_plainly: bool = False
    """An automatic reset is just the player's."""
    has_episode: bool = False
    latest: Any = None
    """Its last observation."""
    copy_of_latest: Any = None
    """`latest` is this very object once it has been copied, so that the env can't change it."""
    held: Any = None
    """As a spare, the result of the reset that it has made ahead."""
    recorder: Any = None
    call_watch: CallWatch = dataclasses.field(default_factory=CallWatch)
    scope: Any = None
    """Its modules and global generators. It is None in the trainer, where they are the user's."""

    def kept_arguments(self) -> dict[str, Any]:
        """Return the arguments of an automatic reset."""
        return {"options": self.options.open("the options")} if self.options else {}


class WaitWatch:
    """A player that says whether an env's first steps computed, rather than waited."""

    def __init__(self, player: Any, if_it_computes: Callable[[], None]) -> None:
        self._player = player
        self._if_it_computes = if_it_computes
        self._steps = 0
        self._waits = 0

    def reset(self, **arguments: Any) -> Any:
        return self._player.reset(**arguments)

    def step(self, action: Any) -> Any:
        if self._steps == _WATCHED_STEPS:
            return self._player.step(action)
        before = _os.times_slept()
        result = self._player.step(action)
        self._waits += _os.times_slept() > before
        self._steps += 1
        if self._steps == _WATCHED_STEPS and self._waits < _WATCHED_STEPS // 4:
            self._if_it_computes()
        return result
