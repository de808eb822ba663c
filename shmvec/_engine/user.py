"""Raising errors with the user's own exception types, and warning at the user's line of code."""

from __future__ import annotations

import contextlib
import pickle
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from shmvec.errors import EnvError, ShmVecError

_LIBRARIES = ("shmvec", "stable_baselines3", "gymnasium", "contextlib")


def raise_for_user(error: ShmVecError) -> NoReturn:
    """Raise an env's own exception as its own type, with the EnvError as its cause."""
    original = vars(error).pop("_original", None)
    if original is None and isinstance(error, EnvError) and error._pickled:
        with contextlib.suppress(Exception):
            original = pickle.loads(error._pickled)
    if not isinstance(original, Exception):
        raise error
    with contextlib.suppress(AttributeError):  # Python 3.10 has no `add_note`.
        original.add_note(f"Raised by env {error.env_index} in {error.phase}.")  # type: ignore[attr-defined,unused-ignore]
    raise original from error.with_traceback(None)


class Notices:
    """Issues warnings, at most one for each topic."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._held: list[str] = []
        self._is_holding = False

    def has_given(self, topic: str) -> bool:
        return topic in self._told

    def give(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._held.append(message)
            if not self._is_holding:
                self.release()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep warnings until `release`, since the user is not in a call that could show them."""
        self._is_holding = True
        try:
            yield
        finally:
            self._is_holding = False

    def release(self) -> None:
        while self._held:
            warn(self._held.pop(0))


def warn(message: str) -> None:
    """Issue a warning that points to the nearest line of the user's code."""
    warnings.warn(message, stacklevel=caller()[1])


def caller() -> tuple[str, int]:
    """Return the nearest "file:line" of the user's code, and its `stacklevel` for our caller."""
    frame: FrameType = sys._getframe(1)
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return f"{frame.f_code.co_filename}:{frame.f_lineno}", level
