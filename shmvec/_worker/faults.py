"""Turning an env's exception into an error that can be pickled and sent to the trainer."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback

from shmvec._types import Namespace
from shmvec._wire.serial import Serializer
from shmvec.errors import (
    EnvError,
    NonFiniteError,
    PackingError,
    SerializationError,
    ShmVecError,
    SpaceMismatchError,
)

_FOLDERS = ["_checkpoint", "_engine", "_isolation", "_rollout", "_saving", "_wire", "_worker"]
OWN_FOLDERS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), name) for name in _FOLDERS
)
"""Frames in these folders are left out of the stacks that users see."""


class Abandoned(BaseException):
    """Raised into a call that holds up `close()`."""


class Outgrown(BaseException):
    """The worker is past `max_worker_memory`, and an env is between episodes."""


def portable_error(error: BaseException, serializer: Serializer) -> ShmVecError:
    """Return a picklable error with the cause and the stack. The trainer adds the env and phase."""
    if type(error) in (SpaceMismatchError, SerializationError, NonFiniteError, PackingError):
        return type(error)(str(error), **vars(error))  # type: ignore[return-value]
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(OWN_FOLDERS):
        frames = frames.tb_next
    stack = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    try:
        cause = f"{type(error).__name__}: {error}"
    except Exception:
        cause = type(error).__name__
    # SystemExit and KeyboardInterrupt are not raised again: they would end the trainer quietly.
    pickled = _pickle(error, serializer) if isinstance(error, Exception) else None
    return EnvError(cause, cause=cause, stack=stack, _pickled=pickled)


def _pickle(error: Exception, serializer: Serializer) -> bytes | None:
    """Pickle an exception, attribute by attribute if it doesn't survive an ordinary pickle."""
    with contextlib.suppress(Exception):
        copy = pickle.loads(pickle.dumps(error))
        if type(copy) is type(error) and str(copy) == str(error):
            return pickle.dumps(error)

    def or_repr(value: object) -> object:
        try:
            serializer.dump_result(value, "")
        except SerializationError:
            return repr(value)
        return value

    with contextlib.suppress(Exception):
        state = {name: or_repr(value) for name, value in vars(error).items()}
        pieces = _ExceptionState(type(error), tuple(map(or_repr, error.args)), state)
        return serializer.dump_result(pieces, "the exception")
    return None


class _ExceptionState:
    """Unpickles as the exception, without calling an `__init__` that wants other arguments."""

    def __init__(self, *pieces: object) -> None:
        self._arguments = pieces

    def __reduce__(self) -> tuple[object, ...]:
        return _assemble, self._arguments


def _assemble(kind: type[Exception], args: tuple[object, ...], state: Namespace) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
