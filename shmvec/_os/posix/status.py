"""A worker's status: words at the start of its first file, for the trainer and the template."""

from __future__ import annotations

from shmvec._os.common import STATUS_BYTES
from shmvec._os.posix.files import SharedFile

PID, EXIT_CODE, PEAK_MEMORY, EXITED, PAUSE_START_NS, PAUSE_END_NS = range(6)
DISOWNED = 6
"""The trainer sets this word to have the worker killed, as it may not know the pid yet."""


def status_words(file: SharedFile) -> memoryview:
    return file.map(STATUS_BYTES).data.cast("q")
