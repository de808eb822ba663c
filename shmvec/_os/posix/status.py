"""What the trainer and the template tell each other of a worker, at the start of its first file."""

from __future__ import annotations

from shmvec._os.common import STATUS_BYTES
from shmvec._os.posix.files import SharedFile

PID, EXIT_CODE, PEAK_MEMORY, EXITED, PAUSE_START_NS, PAUSE_END_NS = range(6)
DISOWNED = 6
"""The trainer wants the worker dead, and may not know its pid yet."""


def status_words(file: SharedFile) -> memoryview:
    return file.map(STATUS_BYTES).data.cast("q")
