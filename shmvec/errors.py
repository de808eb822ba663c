"""The errors that shmvec raises."""

from __future__ import annotations

import gymnasium.error


class ShmVecError(Exception):
    """Base of every shmvec error. The facts in the message are also attributes.

    An attribute that doesn't apply, or couldn't be learnt, is None.

    Attributes:
        env_index: Which env failed.
        phase: "start", "reset", "step" or "call"; or "rollout" or "evaluate" if a policy failed.
        cause: What went wrong.
        hint: What to try.
        stack: The env's traceback, or where it hung or crashed.
        pid: The worker's process id.
        node: The worker's node, on a cluster.
        episode: Which episode the env was in.
        steps: Steps that the env has taken in all.
        replay_file: With `failure_dir`, the file for `python -m shmvec.replay`.
    """

    env_index: int | None = None
    phase: str | None = None
    cause: str | None = None
    hint: str | None = None
    stack: str | None = None
    pid: int | None = None
    node: str | None = None
    episode: int | None = None
    steps: int | None = None
    replay_file: str | None = None

    def __init__(self, message: str, **facts: object) -> None:
        super().__init__(message)
        self.__dict__.update(facts)

    def _append(self, line: str) -> None:
        self.args = (f"{self.args[0]}\n{line}",)


class EnvError(ShmVecError):
    """An env raised an exception.

    The trainer raises that exception again, with this error as its `__cause__`. If the exception
    can't be passed between processes, this error is raised in its place.
    """

    _pickled: bytes | None = None
    _original: BaseException | None = None


class PackingError(ShmVecError):
    """An env that shares a process has turned out to need one of its own."""


class NonFiniteError(EnvError):
    """With `check_finite`, an observation or a reward held a NaN or an infinity.

    Attributes:
        key: Which part of the result held that value.
    """

    key: str | None = None


class WorkerDiedError(ShmVecError):
    """A worker process ended, or a node was lost.

    Attributes:
        signal: The name of the signal that ended it.
        exit_code: Its exit code.
        memory: The most bytes that the worker was seen to hold.
    """

    signal: str | None = None
    exit_code: int | None = None
    memory: int | None = None


class EnvTimeoutError(ShmVecError, TimeoutError):
    """One call of one env ran past its limit.

    Attributes:
        timeout: The limit, in seconds.
    """

    timeout: float | None = None


class ClosedError(ShmVecError, gymnasium.error.ClosedEnvironmentError):
    """The env was used after `close()`.

    Attributes:
        closed_at: Where it was closed.
    """

    closed_at: str | None = None


class SerializationError(ShmVecError):
    """A factory, an argument or a result can't pass between processes.

    Attributes:
        key: Which part of the object is at fault.
    """

    key: str | None = None


class SpaceMismatchError(ShmVecError, ValueError):
    """An action, observation or reward doesn't fit, or the envs' spaces don't agree.

    Attributes:
        key: Which part doesn't fit.
        expected: What would have fitted.
        found: What came instead.
    """

    key: str | None = None
    expected: str | None = None
    found: str | None = None


class CheckpointError(ShmVecError, ValueError):
    """An env can't be saved exactly, or a state is foreign, damaged or from other envs."""


def _missing_extra(user: str, package: str, extra: str) -> ImportError:
    """Return the error for a feature, named by `user`, whose optional package is missing."""
    return ImportError(
        f"{user} needs {package}. Run `pip install {package}`, "
        f"or install shmvec with its [{extra}] extra."
    )
