"""Files that a run writes from their start. A new run has emptied them, and gets them back."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import IO, Any

from shmvec.stored import stored

Log = tuple[bytes, int, int]
"""A file's content, the position of its writer, and when it was last changed."""


def is_log(value: object) -> bool:
    """Other programs may write to a file that is opened to append, unless it is a Monitor's."""
    if type(value) not in (io.TextIOWrapper, io.BufferedWriter, io.FileIO):
        return False
    name, mode = getattr(value, "name", None), getattr(value, "mode", "r")
    is_file = isinstance(name, str | os.PathLike) and os.path.isfile(name)
    return is_file and (mode[0] in "wx" or (mode[0] == "a" and str(name).endswith("monitor.csv")))


def read(file: IO[Any]) -> Log:
    if not file.closed:
        file.flush()
    content = Path(file.name).read_bytes()
    position = len(content) if file.closed else os.lseek(file.fileno(), 0, os.SEEK_CUR)
    return content, position, os.stat(file.name).st_mtime_ns


@stored
def write(file: IO[Any], log: Log) -> None:
    """Several envs may do this at once with one file, so it is never emptied on the way."""
    content, position, changed_at = log
    if not file.closed:
        file.flush()
    with open(file.name, "r+b") as same:
        same.write(content)
        same.truncate()
    os.utime(file.name, ns=(changed_at, changed_at))
    if not file.closed:
        file.seek(position)


def reduce(file: IO[Any]) -> object:
    """Pickle a file that was opened during the run as a call that opens it again."""
    details = (file.mode, file.encoding) if isinstance(file, io.TextIOWrapper) else (file.mode,)
    return reopen, (file.name, *details), read(file), None, None, write


@stored
def reopen(name: str, mode: str, encoding: str | None = None) -> IO[Any]:
    def without_emptying(path: str, flags: int) -> int:
        return os.open(path, flags & ~(os.O_TRUNC | os.O_EXCL), 0o666)

    return open(name, mode, encoding=encoding, opener=without_emptying)
