"""ALE's own snapshot lacks the action that a sticky frame repeats, and no call reads or sets it."""

from __future__ import annotations

import math
import pickle
from typing import Any

from shmvec.errors import SerializationError

_NEVER = 1e-12  # The chance that every one of `_frames` is sticky.


def save(env: Any) -> tuple[Any, int]:
    """That action matters only until the first frame that isn't sticky. So any will do that gives
    the same frames from here, and the emulator is left with that one.
    """
    ale = env.ale
    if env.continuous and _frames(ale):
        raise SerializationError("ALE can't tell the strength of a sticky continuous action")
    snapshot = ale.cloneState(include_rng=True)
    expected = _future(ale)
    for action in ale.getLegalActionSet():
        load(ale, snapshot, action.value)
        if _future(ale) == expected:
            load(ale, snapshot, action.value)
            return snapshot, action.value
    ale.restoreState(snapshot)
    raise SerializationError("ALE does not repeat itself from its own snapshot")


def load(ale: Any, snapshot: Any, sticky_action: int) -> None:
    for _ in range(_frames(ale)):
        ale.act(sticky_action)
    ale.restoreState(snapshot)


def _frames(ale: Any) -> int:
    chance = ale.getFloat("repeat_action_probability")
    return math.ceil(math.log(_NEVER, chance)) if 0 < chance < 1 else 0


def _future(ale: Any) -> list[bytes]:
    states = []
    for _ in range(_frames(ale)):
        ale.act(0)
        states.append(pickle.dumps(ale.cloneState()) + ale.getScreen().tobytes())
    return states
