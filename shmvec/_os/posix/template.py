"""The template process, which forks workers and reports how they ended.

It is either a copy of the trainer, whose forks are the workers, or a fresh interpreter, whose forks
start a fresh interpreter each. The template outlives the trainer just long enough to kill the
workers, including those that multiprocessing started. It runs none of the user's code and has one
thread, so it is safe to fork and can't get stuck.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
from typing import Any, NoReturn

from shmvec._os import fresh
from shmvec._os.common import Main, flush_each_line, poll
from shmvec._os.posix import child, forking, offspring, signals
from shmvec._os.posix.child import (
    DISOWNED,
    EXIT_CODE,
    EXITED,
    PAUSE_END_NS,
    PAUSE_START_NS,
    PEAK_MEMORY,
    PID,
    status_words,
)
from shmvec._os.posix.files import SharedFile, move_high
from shmvec._os.posix.libc import PORTABLE, libc
from shmvec._os.posix.semaphores import Semaphores
from shmvec._types import Keywords

REQUEST_BYTES = 1024
_TICK_MS = 250
_PAUSE_NS = 750_000_000  # A tick this late means that this process was suspended.
_PEAK_MEMORY_UNIT = 1 if sys.platform == "darwin" else 1024
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


@dataclasses.dataclass
class WorkerRequest:
    """Asks the template to fork a worker, or to watch one.

    Descriptors come with the request: the worker's files, stdout, stderr and the resource tracker.
    For a fresh worker there is one more, a file with its environment variables and `sys.path`.
    """

    token: str
    main: Main | None = None
    """The worker's main function, or None if multiprocessing starts the worker."""
    identity: Keywords = dataclasses.field(default_factory=dict)
    """The attributes that the worker would have as a `multiprocessing.Process` of the trainer."""
    authkey: bytes = b""
    files: int = 0
    """How many of the descriptors are the worker's files."""


class _Template:
    def __init__(self, connection: socket.socket, trainer: int, inherited: object) -> None:
        self._inherited = inherited
        self._socket = connection
        self._trainer = trainer
        self._watched: dict[str, memoryview] = {}  # Each worker's status words, by token.
        # The status words of the workers that this process has forked, by pid.
        self._forked: dict[int, memoryview] = {}
        self._woken, self._waker = socket.socketpair()
        # This pipe closes when the template ends. Workers use it as their parent's sentinel.
        self._sentinel, self._life = os.pipe()

    def serve(self) -> None:
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, signals.ignore)
        poller = select.poll()  # The connection's descriptor may be too high for select().
        for end in (self._socket, self._woken):
            poller.register(end, select.POLLIN)
        self._socket.send(b"!")
        # A fork of the trainer may keep the socket open after the trainer has ended, so the
        # parent's pid is checked too.
        while os.getppid() == self._trainer:
            before = time.monotonic_ns()
            readable = dict(poller.poll(_TICK_MS))
            if (now := time.monotonic_ns()) - before > _PAUSE_NS:
                self._record_pause(before, now)
            if self._woken.fileno() in readable:
                self._woken.recv(4096)
            self._reap()
            if self._socket.fileno() in readable and not self._take_request():
                return

    def _record_pause(self, start: int, end: int) -> None:
        for status in self._watched.values():
            status[PAUSE_START_NS] = start
            status[PAUSE_END_NS] = end

    def _take_request(self) -> bool:
        """Carry out one request. Return False if the trainer has closed the socket."""
        data, fds, _, _ = socket.recv_fds(self._socket, REQUEST_BYTES, 16, socket.MSG_WAITALL)
        if not data:
            return False
        request: WorkerRequest = pickle.loads(data)
        files = [SharedFile(fd) for fd in fds]
        status = self._watched[request.token] = status_words(files[0])
        if request.main is not None:
            try:
                pid = os.fork()
            except OSError as error:
                status[PID] = -(error.errno or 1)
                status[EXITED] = 1
                return True
            if not pid:
                self._become_worker(request, fds)
            self._forked[pid] = status
            status[PID] = pid
        return True

    def _become_worker(self, request: WorkerRequest, fds: list[int]) -> NoReturn:
        try:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for end in (self._socket, self._woken, self._waker):
                end.close()
            os.close(self._life)
            self._watched.clear()
            self._forked.clear()
            for standard in (1, 2):
                os.dup2(fd := fds.pop(request.files), standard)
                os.close(fd)
            if self._inherited is None:
                _execute(request, SharedFile(fds.pop()), [*fds, self._sentinel])
            forking.take_own_positions(but=fds)
            _work(request, [*fds, self._sentinel], self._inherited)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        """Publish how workers have ended, kill disowned ones, and forget those that are gone."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, code, usage = ended
                signals.remove_openmp_file(pid)
                if status := self._forked.pop(pid, None):
                    signals.send_signal(-pid, signal.SIGKILL)
                    self._end_offspring(status)
                    status[EXIT_CODE] = os.waitstatus_to_exitcode(code)
                    status[PEAK_MEMORY] = usage.ru_maxrss * _PEAK_MEMORY_UNIT
                    status[EXITED] = 1
                if not self._forked:
                    # Any child that is left was adopted from a worker that crashed.
                    signals.end_children()
        for pid, status in self._forked.items():
            if status[DISOWNED]:
                signals.kill_tree(pid)
        for token, status in list(self._watched.items()):
            if status[EXITED] or (status[DISOWNED] and not status[PID]):
                del self._watched[token]
                Semaphores(token).unlink()

    def _end_offspring(self, status: memoryview) -> None:
        """Kill the processes that a dead worker has left, before the trainer can start a new one.

        The template has adopted those processes, but also the daemons of living workers, so it
        kills only the ones that have the dead worker's mark.
        """
        if set(signals.children_of(os.getpid())) - self._forked.keys():
            for token, watched in self._watched.items():
                if watched is status:
                    offspring.end(token)

    def clean_up(self) -> None:
        """Kill all workers and their children, and remove the names of their semaphores."""
        for token, status in self._watched.items():
            if status[PID] and not status[EXITED]:
                signals.kill_tree(status[PID])
                offspring.end(token)
                signals.remove_openmp_file(status[PID])
            Semaphores(token).unlink()
        signals.end_children()
        poll(self._all_reaped, 1)
        signals.remove_openmp_file(os.getpid())

    def _all_reaped(self) -> bool:
        self._reap()
        return not self._forked and not signals.children_of(os.getpid())


def _execute(request: WorkerRequest, setup: SharedFile, fds: list[int]) -> NoReturn:
    """Replace this fork with a new interpreter, which continues in `after_execution`."""
    os.setpgid(0, 0)
    # The request goes through a pipe, as it holds the authkey and a command line is public.
    reader, writer = os.pipe()
    os.write(writer, pickle.dumps((request, fds)))
    for fd in (reader, *fds):
        os.set_inheritable(fd, True)
    environ, path = pickle.loads(setup.read(setup.size, 0))
    setup.close()
    os.execve(
        sys.executable, fresh.command(f"{__name__}:after_execution", [str(reader)], path), environ
    )


def after_execution(reader: str) -> NoReturn:
    with open(int(reader), "rb") as file:
        request, fds = pickle.load(file)
    _work(request, fds)


def _work(request: WorkerRequest, fds: list[int], inherited: object = None) -> NoReturn:
    """Run the worker as a `multiprocessing.Process`, so that envs see what they would in one."""
    files, (*trackers, sentinel) = fds[: request.files], fds[request.files :]
    flush_each_line()
    for tracker in trackers:
        child.use_tracker(tracker)
    descriptors = [child.Descriptor(fd, borrowed=False) for fd in files]
    process: Any = multiprocessing.Process(
        target=child.run, args=(request.main, request.token, descriptors, inherited)
    )
    vars(process).update(request.identity)
    process.authkey = request.authkey
    os._exit(process._bootstrap(move_high(sentinel)))


def _prctl(option: int, value: int) -> None:
    if not PORTABLE:
        libc.prctl(option, ctypes.c_ulong(value))


def main(connection: str, trainer: str) -> NoReturn:
    """Run a template that is a fresh interpreter."""
    serve(socket.socket(fileno=int(connection)), int(trainer), None)


def serve(connection: socket.socket, trainer: int, inherited: object) -> NoReturn:
    """In a copy of the trainer, `inherited` is what each worker's main function gets."""
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        for number in (signal.SIGINT, *signals.WARNINGS):
            # The template ignores these signals, and ends only when the trainer does.
            signal.signal(number, signals.ignore)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        template = _Template(connection, trainer, inherited)
        try:
            with contextlib.suppress(ConnectionError):
                template.serve()
        finally:
            template.clean_up()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
