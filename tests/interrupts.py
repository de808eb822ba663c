"""An interrupt at a chosen instant of shmvec's own code.

CPython runs signal handlers as a function begins, as a loop turns, and after a call that goes
through C. Each of those is an instant. The scheduler promises more, so there every bytecode is one.
"""

import contextlib
import dis
import os
import sys

import shmvec

FOLDER = os.path.dirname(shmvec.__file__)


class Interrupt(KeyboardInterrupt):
    pass


def opcode_in(frame):
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def is_an_instant(frame, event):
    if event == "opcode":
        is_loop = "BACKWARD" in opcode_in(frame) or opcode_in(frame) == "JUMP_ABSOLUTE"
        return is_loop or frame.f_code.co_filename.endswith("scheduler.py")
    if event == "return":
        return opcode_in(frame.f_back) == "CALL_FUNCTION_EX" and "RETURN" in opcode_in(frame)
    return event in ("call", "c_return")


@contextlib.contextmanager
def interrupt_at(count, where=FOLDER):
    """Yield a list that isn't empty afterwards if the interrupt came. It is swallowed."""
    came, left, pid = [], count, os.getpid()

    def is_watched(frame):
        return frame.f_code.co_filename.startswith(where) and frame.f_code.co_name != "__del__"

    def profile(frame, event, _):
        nonlocal left
        may_come = not came and os.getpid() == pid and is_watched(frame)
        if may_come and is_an_instant(frame, event) and (left := left - 1) < 0:
            came.append(f"{frame.f_code.co_filename}:{frame.f_lineno} ({event})")
            raise Interrupt

    def trace(frame, event, _):
        if os.getpid() != pid:  # A forked worker would be many times slower under these hooks.
            sys.setprofile(None)
            return sys.settrace(None)
        if event == "opcode":
            profile(frame, event, None)
        frame.f_trace_opcodes = is_watched(frame)
        return trace if frame.f_trace_opcodes else None

    before = sys.gettrace(), sys.getprofile()
    sys.settrace(trace)
    sys.setprofile(profile)
    try:
        yield came
    except Interrupt:
        pass
    finally:
        sys.setprofile(before[1])
        sys.settrace(before[0])
