"""An interrupt at a chosen bytecode of shmvec's own code."""

import contextlib
import os
import sys

import shmvec

FOLDER = os.path.dirname(shmvec.__file__)


class Interrupt(KeyboardInterrupt):
    pass


@contextlib.contextmanager
def interrupt_at(count, where=FOLDER):
    """Yields a list that isn't empty afterwards if the interrupt came. It is swallowed."""
    came, left, pid = [], count, os.getpid()

    def trace(frame, event, _):
        nonlocal left
        if not frame.f_code.co_filename.startswith(where) or frame.f_code.co_name == "__del__":
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and not came and os.getpid() == pid and (left := left - 1) < 0:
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
