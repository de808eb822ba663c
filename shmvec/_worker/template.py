"""The template process. It forks workers, reports how they ended, and outlives the trainer just
long enough to kill them.

It never runs a user's code and has one thread, so it is safe to fork and can't get stuck. Its
watch also covers workers that multiprocessing started.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import select
import signal
import socket
import struct
import sys
import time
import traceback
from typing import NoReturn

from shmvec._transport import channel as words
from shmvec._transport import system
from shmvec._transport.channel import Channel, semaphore_names
from shmvec._worker import main as worker

ORDER = struct.Struct("=?10s")
"""Whether to fork or only to watch, and the semaphores' token. The descriptors come with it."""

_TICK_MS = 250
_PAUSE_NS = 750_000_000  # A tick this late means that the whole job was suspended.


class _Template:
    def __init__(self, line: socket.socket, trainer: int) -> None:
        self._line, self._trainer = line, trainer
        self._channels: dict[str, Channel] = {}
        self._forked: dict[int, Channel] = {}
        self._woken, self._waker = socket.socketpair()

    def serve(self) -> None:
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        poller = select.poll()  # The line's descriptor may be too high for select().
        for end in (self._line, self._woken):
            poller.register(end, select.POLLIN)
        self._line.send(b"!")
        # A fork of the trainer may hold the line open, so its closing isn't the only sign.
        while os.getppid() == self._trainer:
            before = time.monotonic_ns()
            readable = dict(poller.poll(_TICK_MS))
            if (now := time.monotonic_ns()) - before > _PAUSE_NS:
                self._note_pause(before, now)
            if self._woken.fileno() in readable:
                self._woken.recv(4096)
            self._reap()
            if self._line.fileno() in readable and not self._take_order():
                return

    def _note_pause(self, start: int, end: int) -> None:
        for channel in self._channels.values():
            channel.words[words.PAUSE_START_NS], channel.words[words.PAUSE_END_NS] = start, end

    def _take_order(self) -> bool:
        order, fds, _, _ = socket.recv_fds(self._line, ORDER.size, 8)
        if not order:
            return False
        fork, token = ORDER.unpack(order)
        channel = self._channels[token.decode()] = Channel(fds[0])
        if fork:
            try:
                if not (pid := os.fork()):
                    self._become_worker(token.decode(), fds)
                self._forked[pid] = channel
            except OSError as error:
                pid, channel.words[words.EXITED] = -(error.errno or 1), 1
            channel.words[words.PID] = pid
        for fd in fds:
            os.close(fd)
        return True

    def _become_worker(self, token: str, fds: list[int]) -> NoReturn:
        code = 1
        try:
            system.die_with_parent()
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            for end in (self._line, self._woken, self._waker):
                end.close()
            self._channels.clear()
            self._forked.clear()
            *files, stdout, stderr = fds
            for fd, standard in ((stdout, 1), (stderr, 2)):
                os.dup2(fd, standard)
                os.close(fd)
            if isinstance(sys.stdout, io.TextIOWrapper):  # A crash must not lose envs' output.
                sys.stdout.reconfigure(line_buffering=True)
            worker.run(token, *files)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                system.remove_openmp_file(pid)
                if channel := self._forked.pop(pid, None):
                    system.send_signal(-pid, signal.SIGKILL)
                    channel.words[words.EXIT_CODE] = os.waitstatus_to_exitcode(status)
                    channel.words[words.PEAK_MEMORY] = usage.ru_maxrss * system.PEAK_MEMORY_UNIT
                    channel.words[words.EXITED] = 1
                if not self._forked:  # What is left was adopted from workers that crashed.
                    system.kill_children()
        self._channels = {t: c for t, c in self._channels.items() if not c.words[words.EXITED]}

    def clean_up(self) -> None:
        for token, channel in self._channels.items():
            if channel.words[words.PID] and not channel.words[words.EXITED]:
                system.kill_tree(channel.words[words.PID])
                system.remove_openmp_file(channel.words[words.PID])
            for name in semaphore_names(token):
                system.unlink_semaphore(name)
        system.kill_children()
        system.poll(self._all_reaped, 1)
        system.remove_openmp_file(os.getpid())

    def _all_reaped(self) -> bool:
        self._reap()
        return not self._forked and not system.children_of(os.getpid())


def main(line: int, trainer: int, preload: list[str]) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    system.adopt_orphans()
    for module in ("numpy.random", *preload):
        with contextlib.suppress(Exception):  # A worker that needs it will report why.
            importlib.import_module(module)
    gc.freeze()  # A collection in a worker would otherwise copy every page that it visits.
    template = _Template(socket.socket(fileno=line), trainer)
    try:
        with contextlib.suppress(ConnectionError, SystemExit):
            template.serve()
    finally:
        template.clean_up()
    os._exit(0)
