"""The errors that shmvec raises."""

from __future__ import annotations

from typing import Any

import gymnasium.error


class ShmVecError(Exception):
    """Base of every shmvec error. The facts in the message are also attributes.

    An attribute that doesn't apply, or couldn't be learnt, is None.
    """

    env_index: int | None = None
    phase: str | None = None
    """One of "start", "reset", "step", "call" and "rollout", which is the policy."""
    cause: str | None = None
    hint: str | None = None
    """What to try."""
    stack: str | None = None
    """The env's traceback, or where it hung or crashed."""
    pid: int | None = None
    node: str | None = None
    episode: int | None = None
    steps: int | None = None
    """Steps that the env has taken in all."""
    replay_file: str | None = None

    def __init__(self, message: str, **facts: Any) -> None:
        super().__init__(message)
        self.__dict__.update(facts)

    def _append(self, line: str) -> None:
        self.args = (f"{self.args[0]}\n{line}",)


class EnvError(ShmVecError):
    """An env raised. This is the `__cause__` of that exception, or stands in if it can't travel."""

    _pickled: bytes | None = None
    _original: BaseException | None = None


class NonFiniteError(EnvError):
    """With `check_finite`, an observation or a reward held a NaN or an infinity."""

    key: str | None = None


class WorkerDiedError(ShmVecError):
    """A worker process ended, or a node was lost."""

    signal: str | None = None
    exit_code: int | None = None
    memory: int | None = None
    """The most bytes that the worker was seen to hold."""


class EnvTimeoutError(ShmVecError, TimeoutError):
    """One call of one env ran past its limit."""

    timeout: float | None = None


class ClosedError(ShmVecError, gymnasium.error.ClosedEnvironmentError):
    """The env was used after `close()`."""

    closed_at: str | None = None


class SerializationError(ShmVecError):
    """A factory, an argument or a result can't pass between processes."""

    key: str | None = None


class SpaceMismatchError(ShmVecError, ValueError):
    """An action, observation or reward doesn't fit, or the envs' spaces don't agree."""

    key: str | None = None
    expected: str | None = None
    found: str | None = None


class CheckpointError(ShmVecError, ValueError):
    """An env can't be saved exactly, or a state is foreign, damaged or from other envs."""


def _missing_extra(user: str, package: str, extra: str) -> ImportError:
    return ImportError(
        f"{user} needs {package}. Run `pip install {package}`, "
        f"or install shmvec with its [{extra}] extra."
    )
