"""Having a resumed run's files go on from where the save was."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger, make_output_format

from shmvec._types import Arguments


class LogRecord(TypedDict):
    chosen: list[str | None]
    """The model's `tensorboard_log`, and the `tb_log_name` of the call."""
    folder: str | None
    sizes: dict[str, int]
    """The size of each file of events that this program has written."""


def record_of(model: BaseAlgorithm, name: str | None) -> LogRecord:
    """`name` is the `tb_log_name` of the call."""
    folder = model.logger.dir
    own = Path(folder).glob(f"events.out.tfevents.*.{os.getpid()}.*") if folder else ()
    return {
        "chosen": [str(model.tensorboard_log), name],
        "folder": folder and os.path.abspath(folder),
        "sizes": {str(file.absolute()): file.stat().st_size for file in own},
    }


def drop_later_events(record: LogRecord | None) -> None:
    """A run that was killed has logged steps after its last save, which are now repeated."""
    for name, size in record["sizes"].items() if record else ():
        if os.path.exists(name) and os.path.getsize(name) > size:
            os.truncate(name, size)


@contextlib.contextmanager
def going_on(
    model: BaseAlgorithm, record: LogRecord | None, name: str | None, *, writes: bool
) -> Iterator[None]:
    """Meanwhile, `learn` uses a logger in the recorded folder, and doesn't make its own.

    SB3 would number a new folder, or else take the latest one, which may be another job's.
    """
    is_same = record and record["chosen"] == [str(model.tensorboard_log), name]
    if model._custom_logger or model.tensorboard_log is None or (writes and not is_same):
        yield
        return
    folder = record and record["folder"]
    formats = ["stdout"] * (model.verbose > 0 and bool(folder)) + ["tensorboard"] * writes
    model.set_logger(
        logger := Logger(folder, [make_output_format(x, str(folder)) for x in formats])
    )
    try:
        yield
    finally:
        model._custom_logger = model.logger is not logger


_backups: dict[int, tuple[str, dict[str, str]]] = {}
"""For each thread in `undoing_writes`: a folder, and the copy there of each file that it writes."""


@contextlib.contextmanager
def undoing_writes() -> Iterator[None]:
    """Afterwards, put back the existing files that this thread has overwritten meanwhile.

    A resumed run repeats `on_training_start`, which may save an untrained model as the best one.
    """
    _watch_opening()
    copies: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as folder:
        _backups[threading.get_ident()] = folder, copies
        try:
            yield
        finally:
            del _backups[threading.get_ident()]
            for name, copy in copies.items():
                shutil.copy2(copy, name)


@functools.cache
def _watch_opening() -> None:
    sys.addaudithook(_back_up)


def _back_up(event: str, arguments: Arguments) -> None:
    if _backups and event == "open" and threading.get_ident() in _backups:
        folder, copies = _backups[threading.get_ident()]
        file, _, flags = arguments
        overwrites = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND
        if overwrites and not isinstance(file, int):
            name = os.path.abspath(os.fsdecode(file))
            if name not in copies and os.path.isfile(name) and not name.startswith(folder):
                copies[name] = shutil.copy2(name, os.path.join(folder, str(len(copies))))
