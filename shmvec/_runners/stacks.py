"""Getting a Python stack out of a worker that is slow, hung or dead."""

from __future__ import annotations

import re
import time
import traceback
from collections.abc import Callable

from shmvec import _os
from shmvec._blocks.faults import OWN_FOLDERS

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_FATAL_ERROR = re.compile("Fatal Python error")
_CRASH = re.compile("Fatal Python error|Windows fatal exception")  # Handled ones are listed too.
_LONGEST = 1 << 20
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def _text(file: _os.SharedFile) -> str:
    tail = file.read(_LONGEST, max(file.size - _LONGEST, 0))
    dump = tail.decode(errors="replace").replace("\r", "")
    return _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), dump)  # faulthandler's escapes.


def live_stack(file: _os.SharedFile, ask: Callable[[], None]) -> str | None:
    file.empty()
    ask()
    text = ""
    if _os.poll(lambda: _text(file), 0.5):
        while text != (text := _text(file)):  # It is written a few bytes at a time.
            time.sleep(0.01)
    main_first = reversed(text.split("\n\n"))
    return next(filter(None, map(_format, main_first)), None)


def crash_stack(file: _os.SharedFile, exit_code: int) -> str | None:
    heading = _CRASH if _os.killer_of(exit_code) else _FATAL_ERROR
    _, *crashes = heading.split(_text(file))
    threads = crashes[-1].split("\n\n") if crashes else []
    crashed = [x for x in threads if x.startswith(("Current thread", "Stack"))]
    main = [x for x in reversed(threads) if any(folder in x for folder in OWN_FOLDERS)]
    return next(filter(None, map(_format, crashed + main)), None)


def _format(dump: str) -> str | None:
    """faulthandler's frames, without shmvec's own, in the usual order and with their source."""
    frames: list[traceback.FrameSummary] = []
    for file, line, name in _FRAME.findall(dump):
        if not file.startswith(OWN_FOLDERS) or not frames:
            frames.insert(0, traceback.FrameSummary(file, int(line), name))
        else:
            break
    return "".join(traceback.format_list(frames)).rstrip() or None
