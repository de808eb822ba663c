"""An interrupt at a chosen bytecode of shmvec's own code."""

import contextlib
import linecache
import os
import sys

import shmvec

FOLDER = os.path.dirname(shmvec.__file__)


class Interrupt(KeyboardInterrupt):
    pass


def enters_or_leaves_a_with(frame):
    """Python handles no signal between a lock and its block, where no code could release it."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    return line.lstrip().startswith("with ")


@contextlib.contextmanager
def interrupt_at(count, where=FOLDER):
    """Yields a list that isn't empty afterwards if the interrupt came. It is swallowed."""
    came, left, pid = [], count, os.getpid()

    def trace(frame, event, _):
        nonlocal left
        if not frame.f_code.co_filename.startswith(where) or frame.f_code.co_name == "__del__":
            return None
        frame.f_trace_opcodes = True
        is_due = event == "opcode" and not came and os.getpid() == pid and (left := left - 1) < 0
        if is_due and not enters_or_leaves_a_with(frame):
            came.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise Interrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield came
    except Interrupt:
        pass
    finally:
        sys.settrace(before)
