"""Getting a Python stack out of a worker that is hung or dead."""

from __future__ import annotations

import os
import re
import time
import traceback

from shmvec._engine.worker import Worker
from shmvec._transport import system
from shmvec._worker.faults import WORKER_FOLDER

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def _log(worker: Worker) -> str:
    return os.pread(worker.log_fd, 1 << 20, 0).decode(errors="replace")


def live_stack(worker: Worker, also_send: int | None = None) -> str | None:
    if not worker.channel.activity():  # Between calls, or too young to have its handler.
        return None
    os.ftruncate(worker.log_fd, 0)
    os.lseek(worker.log_fd, 0, os.SEEK_SET)  # The worker shares this position.
    worker.process.signal(system.NUDGE)
    if also_send is not None:
        worker.process.signal(also_send)
    text = ""
    if system.poll(lambda: _log(worker), 0.5):
        while text != (text := _log(worker)):  # It is written a few bytes at a time.
            time.sleep(0.01)
    return _format(text)


def crash_stack(worker: Worker) -> str | None:
    dump = _log(worker).partition("Fatal Python error")[2]
    threads = dump.split("\n\n")
    ours = [x for x in threads if x.startswith(("Current thread", "Stack"))]
    main = [x for x in threads if WORKER_FOLDER in x]
    return next(filter(None, map(_format, ours + main)), None)


def _format(dump: str) -> str | None:
    """faulthandler's frames, without shmvec's own, in the usual order and with their source."""
    frames: list[traceback.FrameSummary] = []
    for file, line, name in _FRAME.findall(dump):
        if not file.startswith(WORKER_FOLDER) or not frames:
            frames.insert(0, traceback.FrameSummary(file, int(line), name))
        else:
            break
    return "".join(traceback.format_list(frames)).rstrip() or None
