"""`env_index()`, which tells an env or a factory its own index."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from shmvec.errors import ShmVecError

_Answer = Callable[[], int | None]
in_worker: list[_Answer] = []
"""The one function that returns the running env's index, for all of a worker's threads."""
_in_trainer: contextvars.ContextVar[_Answer] = contextvars.ContextVar("shmvec_env")


@contextlib.contextmanager
def answered_by(answer: _Answer) -> Iterator[None]:
    """Make `env_index()` call `answer` in this thread. This is how it works with `workers=0`."""
    token = _in_trainer.set(answer)
    try:
        yield
    finally:
        _in_trainer.reset(token)


def env_index() -> int:
    """Return the index of the current env. Call it from a factory or from an env's method.

    Spare `c` of env `i`, counted from 1, gets `i + c * num_envs`. If envs share a process, a thread
    that one of them has started gets the index of whichever env is running at that moment.
    """
    answer = _in_trainer.get(in_worker[0] if in_worker else None)
    if answer is None or (index := answer()) is None:
        raise ShmVecError(
            "env_index() works only in a factory or a call of an env that shmvec runs"
        )
    return index
