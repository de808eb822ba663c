"""The keyword options that every class shares, defined and checked here alone."""

from __future__ import annotations

import dataclasses
import difflib
import importlib.util
import inspect
import math
import numbers
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from shmvec._types import Keywords
from shmvec.errors import _missing_extra

if TYPE_CHECKING:
    from shmvec.cluster import RayNodes

__all__: list[str] = []

_T = TypeVar("_T")


class _Keywords(TypedDict, total=False):
    """The options' types, for type checkers. `copy` is missing, as Gymnasium's is positional."""

    workers: int | Literal["auto", "cores", "per_env"]
    step_timeout: float | None
    reset_timeout: float | None
    start_timeout: float | None
    close_timeout: float | None
    warn_after: float | None
    on_failure: Literal["raise", "restart"]
    max_restarts: int
    max_worker_memory: int | None
    failure_dir: str | os.PathLike[str] | None
    serializer: Literal["cloudpickle", "dill"]
    nodes: RayNodes | None
    spare_envs: int
    environ: Callable[[int], Mapping[str, object]] | None
    check_finite: bool


@dataclasses.dataclass(frozen=True)
class _Options:
    """
    Keyword Args:
        workers: How many processes. "auto" (the default): one for each core for envs that can
            safely share one, and one for each other env. Or "cores", "per_env" or an int; 0 runs
            the envs in this process, for debugging.
        step_timeout: Seconds for one step or method call of one env (600), or None for no limit.
        reset_timeout: Seconds for one reset of one env, automatic or not (600), or None.
        start_timeout: Seconds for making one env (600), or None.
        close_timeout: Seconds for one env's `close()` (60), or None.
        warn_after: Seconds after which a call that is still running is logged once (30), or None.
        on_failure: "raise" (the default), or "restart": an env that raises, crashes or hangs is
            rebuilt, and its episode ends as truncated, with the cause in `info["failure"]`.
        max_restarts: How often each env may restart within an hour (10). A further failure is
            raised.
        max_worker_memory: Resident bytes past which a worker is replaced, when one of its episodes
            ends. By default there is no limit.
        failure_dir: A folder where each failure leaves a report, and a file for
            `python -m shmvec.replay`.
        serializer: "cloudpickle" (the default) or "dill", for factories, calls, and results that
            fit no buffer.
        copy: With True (the default), a returned array never changes. With False, observations
            are valid until the next step.
        nodes: A `shmvec.cluster.RayNodes`, to run the envs on a Ray cluster.
        spare_envs: Further copies of each env (0), which reset in the background, each in a
            process of its own.
        environ: A function from an env's index to environment variables of its own.
        check_finite: With True, a NaN or an infinity in an observation or a reward is a failure of
            that env, a `NonFiniteError`. It is off by default.
    """

    workers: int | str = "auto"
    step_timeout: float | None = 600
    reset_timeout: float | None = 600
    start_timeout: float | None = 600
    close_timeout: float | None = 60
    warn_after: float | None = 30
    on_failure: str = "raise"
    max_restarts: int = 10
    max_worker_memory: int | None = None
    failure_dir: str | None = None
    serializer: str = "cloudpickle"
    copy: bool = True
    nodes: RayNodes | None = None
    spare_envs: int = 0
    environ: Callable[[int], Mapping[str, object]] | None = None
    check_finite: bool = False

    @classmethod
    def parse(cls, keywords: Keywords) -> _Options:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords.keys() - names:
            guess = difflib.get_close_matches(name, names, 1)
            advice = f"Did you mean {guess[0]!r}?" if guess else f"Options: {', '.join(names)}."
            raise TypeError(f"unknown option {name!r}. {advice}")
        options = cls(**keywords)
        for name, (holds, wanted) in _RULES.items():
            if not holds(value := getattr(options, name)):
                raise ValueError(f"{name} must be {wanted}, not {value!r}")
        if options.workers == 0 and options.nodes is not None:
            raise ValueError("workers=0 runs the envs in this process, so it can't go with nodes")
        if options.workers == 0 and options.environ is not None:
            raise ValueError("workers=0 runs the envs in this process, so it can't go with environ")
        if options.check_finite and options.failure_dir is None:
            options = dataclasses.replace(options, failure_dir=tempfile.gettempdir())
        if options.spare_envs:
            if options.workers not in ("auto", "per_env"):
                raise ValueError("spare_envs gives each copy a process, so leave workers out")
            options = dataclasses.replace(options, workers="per_env")
        if options.serializer == "dill" and importlib.util.find_spec("dill") is None:
            raise _missing_extra('serializer="dill"', "dill", "dill")
        if options.failure_dir is not None:
            options = dataclasses.replace(options, failure_dir=_writable(options.failure_dir))
        return options

    @property
    def restarts(self) -> bool:
        return self.on_failure == "restart"


def _lists_options(target: _T) -> _T:
    """Append the keyword options to a docstring, for `help()`."""
    if target.__doc__:  # `python -OO` drops docstrings.
        texts = target.__doc__, _Options.__doc__ or ""
        target.__doc__ = "\n\n".join(map(inspect.cleandoc, texts))
    return target


def _is_count(value: Any, least: int = 1) -> bool:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return whole and bool(value >= least)


def _is_amount(value: object) -> bool:
    """Whether this is a positive number or None."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value is None
    return not math.isnan(value) and float(value) > 0


def _writable(folder: str) -> str:
    """Create the folder and return its absolute path. Raise now if it can't be written to."""
    folder = os.path.abspath(folder)
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"failure_dir {folder!r} can't be written to: {error.strerror}") from None
    return folder


_SECONDS = (_is_amount, "a positive number of seconds, or None")
_RULES: dict[str, tuple[Callable[[object], bool], str]] = {
    "workers": (
        lambda value: _is_count(value, 0) or value in ("auto", "cores", "per_env"),
        'an int of 0 or more, "auto", "cores" or "per_env"',
    ),
    "step_timeout": _SECONDS,
    "reset_timeout": _SECONDS,
    "start_timeout": _SECONDS,
    "close_timeout": _SECONDS,
    "warn_after": _SECONDS,
    "on_failure": (lambda value: value in ("raise", "restart"), '"raise" or "restart"'),
    "max_restarts": (lambda value: _is_count(value, 0), "an int of 0 or more"),
    "spare_envs": (lambda value: _is_count(value, 0), "an int of 0 or more"),
    "max_worker_memory": (_is_amount, "a positive number of bytes, or None"),
    "failure_dir": (lambda value: isinstance(value, str | os.PathLike | None), "a path or None"),
    "serializer": (lambda value: value in ("cloudpickle", "dill"), '"cloudpickle" or "dill"'),
    "copy": (lambda value: value in (True, False), "True or False"),
    "check_finite": (lambda value: value in (True, False), "True or False"),
    "environ": (lambda value: value is None or callable(value), "a function of an index, or None"),
    "nodes": (
        lambda value: value is None or hasattr(value, "_backend"),
        "a shmvec.cluster.RayNodes or None",
    ),
}
