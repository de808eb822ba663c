"""Getting a Python stack out of a worker that is slow, hung or dead."""

from __future__ import annotations

import re
import time
import traceback
from collections.abc import Callable

from shmvec import _os
from shmvec._worker.faults import OWN_FOLDERS

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_FATAL_ERROR = re.compile("Fatal Python error")
# Windows also dumps a stack for an exception that native code goes on to handle.
_CRASH = re.compile("Fatal Python error|Windows fatal exception")
_LONGEST = 1 << 20
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def _text(file: _os.SharedFile) -> str:
    tail = file.read(_LONGEST, max(file.size - _LONGEST, 0))
    dump = tail.decode(errors="replace").replace("\r", "")
    # faulthandler escapes the characters that aren't ASCII.
    return _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), dump)


def live_stack(file: _os.SharedFile, ask: Callable[[], None]) -> str | None:
    """Return a running worker's stack. `ask` must make the worker dump it to `file`."""
    file.empty()
    ask()
    text = ""
    if _os.poll(lambda: _text(file), 0.5):
        # The dump arrives in pieces, so wait until it stops growing.
        while text != (text := _text(file)):
            time.sleep(0.01)
    main_first = reversed(text.split("\n\n"))
    return next(filter(None, map(_format, main_first)), None)


def crash_stack(file: _os.SharedFile, exit_code: int) -> str | None:
    """Return the stack that faulthandler wrote as the worker crashed, if there is one."""
    heading = _CRASH if _os.killer_of(exit_code) else _FATAL_ERROR
    _, *crashes = heading.split(_text(file))
    threads = crashes[-1].split("\n\n") if crashes else []
    crashed = [x for x in threads if x.startswith(("Current thread", "Stack"))]
    main = [x for x in reversed(threads) if any(folder in x for folder in OWN_FOLDERS)]
    return next(filter(None, map(_format, crashed + main)), None)


def _format(dump: str) -> str | None:
    """Format one thread of faulthandler's dump as a normal traceback, without shmvec's frames."""
    frames: list[traceback.FrameSummary] = []
    for file, line, name in _FRAME.findall(dump):
        if not file.startswith(OWN_FOLDERS) or not frames:
            frames.insert(0, traceback.FrameSummary(file, int(line), name))
        else:
            break
    return "".join(traceback.format_list(frames)).rstrip() or None
