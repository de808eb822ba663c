"""The first and last things that a worker process does."""

from __future__ import annotations

import _thread
import _winapi
import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from shmvec._os.common import finish_threads_and_finalizers, flush_each_line
from shmvec._os.windows import api
from shmvec._os.windows.files import SharedFile, open_shared
from shmvec._os.windows.semaphores import Semaphore, Semaphores

_MAY_JOIN = 1
_NO_DIALOGS = 0x8003  # A crash must end the process, not wait for a click.
_ONLY_ONCE = 8


def job_name(token: str) -> str:
    return f"Local\\shmvec-{token}"


def signals(token: str) -> tuple[Semaphore, Semaphore]:
    """Return two semaphores that stand in for signals: one nudges, and one asks for the stacks."""
    return Semaphore(f"{token}n"), Semaphore(f"{token}l")


def run(token: str, order_path: str) -> NoReturn:
    api.set_error_mode(_NO_DIALOGS)
    try:
        api.join_job(
            api.Handle(api.open_job(_MAY_JOIN, False, job_name(token))), _winapi.GetCurrentProcess()
        )
        order = SharedFile(order_path)
        main, paths, authkey = pickle.loads(order.read(order.size, 0))
        order.close()
        files = list(map(SharedFile, paths))
    except FileNotFoundError:  # The trainer has ended, or no longer wants this worker.
        os._exit(1)
    multiprocessing.current_process().authkey = authkey
    flush_each_line()
    semaphores = Semaphores(token)
    semaphores.open(create=False)
    _listen(*signals(token))
    main(semaphores, files, ())
    finish_threads_and_finalizers()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(0)


def _listen(nudges: Semaphore, abort_requests: Semaphore) -> None:
    """Turn a post of `nudges` into SIGINT, and a post of `abort_requests` into SIGABRT.

    One of the system's own threads raises SIGABRT, on which faulthandler writes every stack. No
    Python code runs for that, so it works while an env holds the GIL.
    """

    def forward_nudges() -> None:
        while True:
            nudges.acquire()
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    _thread.start_new_thread(forward_nudges, ())
    registration = ctypes.byref(ctypes.c_void_p())
    raise_signal = ctypes.CDLL("ucrtbase")["raise"]
    api.register_wait(
        registration,
        abort_requests.handle,
        raise_signal,
        int(signal.SIGABRT),
        api.INFINITE,
        _ONLY_ONCE,
    )
    _kept.append(abort_requests)


_kept: list[Semaphore] = []


def prepare_worker(stacks: SharedFile, on_nudge: Callable[..., None]) -> int:
    """Install a worker's signal handlers, and return the descriptor that stacks are written to."""
    signal.signal(signal.SIGINT, on_nudge)
    faulthandler.enable(fd := open_shared(stacks.path, os.O_APPEND))
    return fd
