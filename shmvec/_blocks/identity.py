"""Which env is running."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from shmvec.errors import ShmVecError

_Answer = Callable[[], int | None]
in_worker: list[_Answer] = []
"""For every thread of the process."""
_in_trainer: contextvars.ContextVar[_Answer] = contextvars.ContextVar("shmvec_env")


@contextlib.contextmanager
def answered_by(answer: _Answer) -> Iterator[None]:
    """With `workers=0`, for this thread."""
    token = _in_trainer.set(answer)
    try:
        yield
    finally:
        _in_trainer.reset(token)


def env_index() -> int:
    """In a factory, or in a call of an env: which env this is.

    Spare `c` of env `i`, counted from 1, gets `i + c * num_envs`. Where envs share a process, a
    thread that one of them has started learns only which is running at that moment.
    """
    answer = _in_trainer.get(in_worker[0] if in_worker else None)
    if answer is None or (index := answer()) is None:
        raise ShmVecError(
            "env_index() works only in a factory or a call of an env that shmvec runs"
        )
    return index
