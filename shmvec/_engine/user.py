"""Presenting things in the user's terms: their exception types, and their line of code."""

from __future__ import annotations

import contextlib
import pickle
import sys
from typing import Any, NoReturn

from shmvec.errors import EnvError

_LIBRARIES = ("shmvec", "stable_baselines3", "gymnasium", "contextlib")


def raise_for_user(error: BaseException) -> NoReturn:
    """Raise an env's own exception as its own type, with the EnvError as its cause."""
    original = None
    if isinstance(error, EnvError) and error._pickled:
        with contextlib.suppress(Exception):
            original = pickle.loads(error._pickled)
    if not isinstance(original, Exception):
        raise error
    assert isinstance(error, EnvError)
    with contextlib.suppress(AttributeError):  # Python 3.10 has no notes.
        original.add_note(f"Raised by env {error.env_index} in {error.phase}.")  # type: ignore[attr-defined,unused-ignore]
    raise original from error.with_traceback(None)


def caller() -> tuple[str, int]:
    """The nearest line of the user's code, and its `stacklevel` for the function that asks."""
    frame: Any = sys._getframe(1)
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return f"{frame.f_code.co_filename}:{frame.f_lineno}", level
