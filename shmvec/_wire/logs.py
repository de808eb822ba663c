"""Forwarding envs' log records and warnings to the trainer's handlers and filters."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable

from shmvec._types import Namespace
from shmvec._wire.jobs import Failure
from shmvec._wire.journal import Journal
from shmvec._wire.messages import Reply

_PLAIN = (str, int, float, bool, type(None))


@dataclasses.dataclass
class Logged:
    """A log record from a worker, reduced to plain values so that it always unpickles."""

    fields: Namespace

    def deliver(self) -> None:
        record = logging.makeLogRecord(self.fields)
        logger = logging.getLogger(None if record.name == "root" else record.name)
        if not logger.isEnabledFor(record.levelno) or not logger.filter(record):
            return
        # A named logger's own handlers may write a file that a program reads, so only the root's
        # get the env's index in the text.
        is_handled = False
        while logger is not logging.root:
            for handler in logger.handlers:
                is_handled = True
                if record.levelno >= handler.level:
                    handler.handle(record)
            if not logger.propagate:
                return
            logger = logger.parent or logging.root
        if record.name != "shmvec":
            text = _with_env(record.msg, self.fields.get("env_index"))
            record = logging.makeLogRecord(self.fields | {"msg": text})
        if logger.handlers or not is_handled:
            logger.callHandlers(record)


@dataclasses.dataclass
class Warned:
    """A warning from a worker, which the trainer issues again under its own filters."""

    text: str
    lineage: list[tuple[str, str]]
    """The module and name of the warning's category, followed by those of its base classes."""
    file: str
    line: int
    module: str

    def deliver(self) -> None:
        # Use the nearest category that is already loaded. Importing the exact one is needless,
        # because no filter can name a class that isn't loaded.
        found = (getattr(sys.modules.get(module), name, None) for module, name in self.lineage)
        category = next((x for x in found if isinstance(x, type)), UserWarning)
        warning: Warning = category.__new__(category)  # type: ignore[call-overload]
        warning.args = (self.text,)
        warnings.warn_explicit(warning, category, self.file, self.line, self.module)


LogEntry = Logged | Warned | Failure
"""The cause of such a `Failure` is SLOW."""


def own_warning(text: str) -> Logged:
    """Return a log record for a warning that comes from shmvec itself."""
    return Logged(
        {"name": "shmvec", "levelno": logging.WARNING, "levelname": "WARNING", "msg": text}
    )


def log_levels() -> dict[str, int]:
    return {logger.name: logger.level for logger in _loggers() if logger.level}


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(x for x in named if isinstance(x, logging.Logger))]


class Forwarder(logging.Handler):
    """A worker's log handler, which writes records and warnings to the journal for the trainer.

    It flags new entries in the reply, so a step that logs nothing costs nothing extra.
    """

    def __init__(
        self, journal: Journal, reply: Reply, running_env: Callable[[], int | None]
    ) -> None:
        super().__init__()
        self._journal = journal
        self._reply = reply
        self._running_env = running_env
        self._pid = os.getpid()

    def install(self, levels: dict[str, int]) -> None:
        # A forked worker inherits the trainer's handlers, which would write everything twice.
        for logger in _loggers():
            logger.handlers.clear()
            logger.filters.clear()
            logger.propagate = True
        logging.root.setLevel(logging.NOTSET)
        for name, level in levels.items():
            logging.getLogger(None if name == "root" else name).setLevel(level)
        logging.root.addHandler(self)
        logging.basicConfig = functools.partial(self._basic_config, logging.basicConfig)
        # A warning that is an error has to be raised in the env. Any other is sent once, and the
        # trainer's filters decide what to do with it.
        filters = [("error" if x[0] == "error" else "default", *x[1:]) for x in warnings.filters]
        warnings.resetwarnings()
        warnings.filters.extend([*filters, ("default", None, Warning, None, 0)])  # type: ignore[attr-defined]
        warnings.showwarning = self._show_warning  # type: ignore[assignment]
        if "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = _skip_breakpoint

    def _basic_config(self, configure: Callable[..., None], **settings: object) -> None:
        """Replace `logging.basicConfig`, which does nothing if the root logger has a handler.

        An env that passes a file, stream, handlers or level wants them used, so stop forwarding.
        """
        if settings.keys() & {"filename", "stream", "handlers", "level"}:
            logging.root.removeHandler(self)
        configure(**settings)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {k: x if type(x) in _PLAIN else repr(x) for k, x in vars(record).items()}
            env, text = self._running_env(), record.getMessage()
            fields.update(args=None, exc_info=None, env_index=env)
            fields["msg"] = text
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            self._send(Logged(fields), _with_env(text, env))
        except Exception:
            self.handleError(record)

    def _show_warning(
        self, message: object, category: type[Warning], file: str, line: int, *_: object
    ) -> None:
        frames = (x for x, _ in traceback.walk_stack(sys._getframe()))
        names = (str(x.f_globals.get("__name__")) for x in frames if x.f_code.co_filename == file)
        lineage = [(base.__module__, base.__qualname__) for base in category.__mro__]
        text = _with_env(str(message), self._running_env())
        self._send(
            Warned(
                text,
                lineage,
                file,
                line,
                next(names, file.removesuffix(".py")).replace("__mp_", "__"),
            ),
            text,
        )

    def _send(self, entry: LogEntry, text: str) -> None:
        assert self.lock is not None
        with self.lock:
            if os.getpid() == self._pid and self._journal.append(entry):
                self._reply.has_log_entries.add(True)
                return
        # The journal is full, or this process is a fork that an env has made.
        with contextlib.suppress(Exception):
            print(text, file=sys.stderr)


def _with_env(text: str, env: int | None) -> str:
    return text if env is None else f"{text} (env {env})"


def _skip_breakpoint(*_: object, **__: object) -> None:
    message = "breakpoint() was skipped, as a worker has no terminal. Pass workers=0 to debug envs"
    warnings.warn(message, stacklevel=2)
