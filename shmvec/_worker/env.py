"""The state that a block keeps for each of its envs."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, Protocol

from shmvec import _os
from shmvec._isolation.scopes import Scope
from shmvec._types import Arguments, Keywords
from shmvec._wire.messages import Build
from shmvec._wire.serial import Parcel
from shmvec._worker.lasting import Lasting
from shmvec._worker.recorder import Recorder

Admit = Callable[[object, object], None]
"""It gets what a call brings, and the env. It raises if that is unsafe in a shared process."""
_WATCHED_STEPS = 100


class Stepper(Protocol):
    def step(self, action: Any, /) -> Arguments: ...


class Player(Stepper, Protocol):
    """An env, or a recorder or a check around one."""

    def reset(self, **arguments: object) -> Arguments: ...


class State(enum.Enum):
    """What the env's next step has to do."""

    PLAYING = enum.auto()
    RESET_DUE = enum.auto()
    """The episode has ended. The next step resets the env (NextStep mode), or a spare takes over.
    """
    ENDING_DUE = enum.auto()
    """The env replaces one that was lost, so its next step must end the lost env's episode."""


@dataclasses.dataclass(slots=True, eq=False)
class HostedEnv:
    """One env in a block, with its state between jobs."""

    index: int
    k: int
    """The env's position within its block. `index` is its position in the whole vector env."""
    own: Any
    """The user's env, as the factory returned it."""
    player: Player
    """The object on which to call `step` and `reset`: `own`, or a recorder or check around it."""
    build: Build | None
    """How the env was built. This becomes None at the env's first reset."""
    options: Parcel | None
    """The options that automatic resets pass to the env."""
    extra: Callable[[], object] | None
    lasting: Lasting
    state: State = State.PLAYING
    stepper: Stepper = dataclasses.field(init=False)
    """The object whose `step` the hot loop calls, so that the loop needn't test `state`.

    It is `player` while the env is playing, and otherwise a stand-in that does what is due.
    """
    resets_plainly: bool = False
    """Whether an automatic reset is simply `player.reset()`, with nothing else to do."""
    has_episode: bool = False
    latest: Any = None
    """The env's last observation."""
    copy_of_latest: object = None
    """A copy that the env can't change. If `latest` is this object, it needs no further copy."""
    held: Arguments | None = None
    """The result of the reset that a spare has made ahead of its turn."""
    recorder: Recorder | None = None
    checkpoint: Any = None
    """What one order of saving or loading leaves for the next."""
    scope: Scope | None = None
    """The env's modules and global generators. It is None with `workers=0`, which uses the user's.
    """

    def kept_arguments(self) -> Keywords:
        """Return the arguments of an automatic reset."""
        return {"options": self.options.open("the options")} if self.options else {}


class WaitWatch:
    """Wraps an env, and calls `if_it_computes` if its first steps rarely slept or blocked."""

    def __init__(self, player: Player, if_it_computes: Callable[[], None]) -> None:
        self._player = player
        self._if_it_computes = if_it_computes
        self._steps = 0
        self._waits = 0

    def reset(self, **arguments: object) -> Arguments:
        return self._player.reset(**arguments)

    def step(self, action: object) -> Arguments:
        if self._steps == _WATCHED_STEPS:
            return self._player.step(action)
        before = _os.times_slept()
        result = self._player.step(action)
        self._waits += _os.times_slept() > before
        self._steps += 1
        if self._steps == _WATCHED_STEPS and self._waits < _WATCHED_STEPS // 4:
            self._if_it_computes()
        return result
