"""Saving and restoring the Atari emulator (ALE), including its sticky action.

With sticky actions, a frame sometimes repeats the previous action. ALE's snapshot lacks that
action, and no call reads or sets it. It matters only until the first frame that isn't sticky, so
any action that gives the same frames from here on will do. `_search` plays ahead to find one.

Restoring a snapshot never brings the screen back, and in some games it doesn't fully undo playing
ahead. So the search runs in a forked process, on systems that have fork.
"""

from __future__ import annotations

import contextlib
import gc
import math
import os
import pickle
import signal
import sys
import warnings
from typing import TYPE_CHECKING

import numpy as np

from shmvec.errors import SerializationError

if TYPE_CHECKING:
    from ale_py import ALEInterface, ALEState
    from ale_py.env import AtariEnv

_NEVER = 1e-12  # The accepted chance that all the frames counted by `_frames` are sticky.
_SEARCH_SECONDS = 60
INCOMPLETE = "ALE's snapshot lacks a part of this game's state"
STALE_FRAME = "ALE's snapshot holds no screen, so render() shows another frame until the next step"


def save(env: AtariEnv, doubts: list[str]) -> tuple[ALEState, int]:
    """Return the snapshot and the sticky action, and add what may not be exact to `doubts`."""
    ale = env.ale
    if env.continuous and _frames(ale):
        raise SerializationError("ALE can't tell the strength of a sticky continuous action")
    if getattr(env, "sound_obs", False):
        raise SerializationError("ALE's snapshot lacks the state of the sound")
    snapshot = ale.cloneState(include_rng=True)
    found = _search_in_fork(ale, snapshot) if env.render_mode != "human" else None
    if found is None:
        found = _search(ale, snapshot)
        load(ale, snapshot, found[-1])
        if env.render_mode == "rgb_array":
            doubts.append(STALE_FRAME)
    if any(found[:-1]):
        raise SerializationError(INCOMPLETE)
    return snapshot, found[-1]


def settings(env: AtariEnv) -> dict[str, object]:
    """Return what the emulator took over as it loaded the game, which no snapshot holds."""
    return {
        "game": env._game,
        "repeat_action_probability": round(env.ale.getFloat("repeat_action_probability"), 6),
        "max_num_frames_per_episode": env.ale.getInt("max_num_frames_per_episode"),
    }


def load(ale: ALEInterface, snapshot: ALEState, sticky_action: int) -> None:
    """Play the sticky action until ALE has surely taken it up, and then restore the snapshot."""
    for _ in range(_frames(ale)):
        ale.act(sticky_action)
    ale.restoreState(snapshot)


def _frames(ale: ALEInterface) -> int:
    """Return how many frames almost surely include one that isn't sticky, or 0 if none is."""
    chance = ale.getFloat("repeat_action_probability")
    return math.ceil(math.log(_NEVER, chance)) if 0 < chance < 1 else 0


def _search(ale: ALEInterface, snapshot: ALEState) -> tuple[int, ...]:
    """Find the sticky action that best reproduces the emulator's next frames.

    Return how many bytes still differ in the screens, the RAM and the snapshots, and the action.
    """
    expected = _future(ale)
    results = []
    for action in ale.getLegalActionSet():
        load(ale, snapshot, action.value)
        misses = [_misses(*pair) for pair in zip(_future(ale), expected, strict=True)]
        results.append((*misses, action.value))
        if not any(misses):
            break
    return min(results)


def _future(ale: ALEInterface) -> list[list[bytes]]:
    """Play some frames with no input, and return their screens, RAM and snapshots."""
    screens, memories, snapshots = [], [], []
    for _ in range(max(_frames(ale), 8)):
        ale.act(0)
        screens.append(ale.getScreen().tobytes())
        memories.append(ale.getRAM().tobytes())
        snapshots.append(pickle.dumps(ale.cloneState()))
    return [screens, memories, snapshots]


def _misses(found: list[bytes], expected: list[bytes]) -> int:
    first, second = (np.frombuffer(b"".join(x), np.uint8) for x in (found, expected))
    return int((first != second).sum()) if len(first) == len(second) else len(second)


def _search_in_fork(ale: ALEInterface, snapshot: ALEState) -> tuple[int, ...] | None:
    """Run `_search` in a forked process. Return None if there is no fork, or if it fails."""
    if sys.platform == "win32" or not hasattr(os, "fork"):
        return None
    reading, writing = os.pipe()
    with open(reading, "rb") as answer:
        try:
            # Python warns of a fork in a process with threads, but the child uses none of them.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
            if pid == 0:
                _answer_and_exit(ale, snapshot, writing)
        except OSError:
            return None
        finally:
            os.close(writing)
        text = answer.read()
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return pickle.loads(text) if text else None


def _answer_and_exit(ale: ALEInterface, snapshot: ALEState, descriptor: int) -> None:
    try:
        gc.disable()  # A finalizer would act on the parent's files.
        if sys.platform != "win32":
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SEARCH_SECONDS)
        os.write(descriptor, pickle.dumps(_search(ale, snapshot)))
    finally:
        os._exit(0)
