"""Having TensorBoard go on in the run's own folder, from where the save was.

SB3 would number a new folder, or else take the latest one, which may be another job's.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import Logger, make_output_format


def record_of(model: Any, name: str | None) -> dict[str, Any]:
    """`name` is the `tb_log_name` of the call."""
    folder = model.logger.dir
    own = Path(folder).glob(f"events.out.tfevents.*.{os.getpid()}.*") if folder else ()
    return {
        "chosen": [str(model.tensorboard_log), name],
        "folder": folder and os.path.abspath(folder),
        "sizes": {str(file.absolute()): file.stat().st_size for file in own},
    }


def drop_later_events(record: Any) -> None:
    """A run that was killed has logged steps after its last save, which are now repeated."""
    for name, size in record["sizes"].items() if record else ():
        if os.path.exists(name) and os.path.getsize(name) > size:
            os.truncate(name, size)


@contextlib.contextmanager
def going_on(model: Any, record: Any, name: str | None, *, writes: bool) -> Iterator[None]:
    """Meanwhile, `learn` uses a logger in the recorded folder, and doesn't make its own."""
    is_same = record and record["chosen"] == [str(model.tensorboard_log), name]
    if model._custom_logger or model.tensorboard_log is None or (writes and not is_same):
        yield
        return
    folder = record and record["folder"]
    formats = ["stdout"] * (model.verbose > 0 and bool(folder)) + ["tensorboard"] * writes
    model.set_logger(logger := Logger(folder, [make_output_format(x, folder) for x in formats]))
    try:
        yield
    finally:
        model._custom_logger = model.logger is not logger
