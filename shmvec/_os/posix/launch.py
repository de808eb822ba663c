"""Starting worker processes, from a template or as multiprocessing does, and ending them."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.process
import os
import pickle
import select
import signal
import socket
import subprocess
import threading
import weakref
from typing import Any

from shmvec._os import fresh
from shmvec._os.common import Main, poll
from shmvec._os.posix import child, signals
from shmvec._os.posix.files import SharedFile
from shmvec._os.posix.status import (
    DISOWNED,
    EXIT_CODE,
    EXITED,
    PAUSE_END_NS,
    PAUSE_START_NS,
    PEAK_MEMORY,
    PID,
    status_words,
)
from shmvec._os.posix.template import FRESH_WORKERS, ORDER_BYTES, Order
from shmvec.errors import EnvTimeoutError, WorkerDiedError

# Read when Python, numpy or torch loads, so a change in one of these needs a new template.
_READ_AT_LOAD = (
    "LD_",
    "DYLD_",
    "PYTHON",
    "OPENBLAS",
    "OMP_",
    "MKL_",
    "VECLIB_",
    "NUMEXPR_",
    "NPY_",
)
_IDENTITY = ("_name", "_identity", "_parent_pid", "_parent_name")


class _Template:
    """The trainer's handle on one. It retires when the last worker and launcher of it are gone."""

    def __init__(self, preload: str, environ: dict[str, str], path: list[str]) -> None:
        self.variables = _read_at_load(environ)
        self._line, theirs = socket.socketpair()
        self._line.settimeout(None)
        self._ready = False
        arguments = [str(theirs.fileno()), str(os.getpid()), preload]
        with theirs:
            self.process = subprocess.Popen(
                fresh.command(
                    "shmvec._os.posix.template:main", arguments, path, "os.setpgid(0, 0)"
                ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environ,
            )
        self.retire = weakref.finalize(self, _retire, self._line, self.process, os.getpid())
        self.retire.atexit = False  # type: ignore[misc,unused-ignore]
        _living.add(self)

    @property
    def has_ended(self) -> bool:
        return signals.has_ended(self.process.pid)  # An interrupt could leave Popen's lock taken.

    @property
    def is_running(self) -> bool:
        return signals.is_running(self.process.pid)

    def wait_until_ready(self, timeout: float | None) -> None:
        if self._ready:
            return
        poller = select.poll()
        poller.register(self._line, select.POLLIN)
        # Loading torch is no env's fault, so a short start_timeout doesn't apply to it.
        limit = min(max(timeout or 600, 120), 86_400)
        if not poller.poll(limit * 1000):
            message = f"the template process did not start within {limit:g} s"
            raise EnvTimeoutError(message, phase="start")
        if not self._line.recv(1, socket.MSG_PEEK):
            raise WorkerDiedError(
                f"the template process ended with code {self.process.wait()} as it started; see "
                'its output above. start_method="spawn" starts workers in another way.',
                phase="start",
            )
        self._ready = True

    def send(self, order: Order, fds: list[int]) -> None:
        socket.send_fds(self._line, [pickle.dumps(order).ljust(ORDER_BYTES)], fds)


def _read_at_load(environ: dict[str, str]) -> dict[str, str]:
    return {k: value for k, value in environ.items() if k.startswith((*_READ_AT_LOAD, "SHMVEC_"))}


def _retire(line: socket.socket, process: subprocess.Popen[bytes], owner: int) -> None:
    if owner != os.getpid():
        process.returncode = 0  # Not this fork's child to wait for.
    else:
        with contextlib.suppress(OSError):
            line.shutdown(socket.SHUT_WR)  # Forks of this process hold the line too.
        signals.send_signal(process.pid, signal.SIGCONT)
    line.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(3)


def _retire_all() -> None:
    for template in list(_living):
        template.retire()


_living: weakref.WeakSet[_Template] = weakref.WeakSet()
# At exit the oldest finalizer runs last, so envs that are still open get closed before this.
weakref.finalize(_Template, _retire_all)
_templates: dict[str, _Template] = {}  # The latest for each set of modules.
_lock = threading.RLock()


def _forget_templates() -> None:
    global _lock
    _lock = threading.RLock()
    _templates.clear()


os.register_at_fork(after_in_child=_forget_templates)


class Launcher:
    def __init__(
        self,
        main: Main,
        start_method: str | None,
        preload: list[str],
        environ: dict[str, str],
        path: list[str],
        inherited: Any = None,
    ) -> None:
        """`preload` names the modules that a template imports, for its workers to share."""
        self.main = main
        self.context: Any = start_method and multiprocessing.get_context(start_method)
        self.inherited = inherited
        self._preload = "" if FRESH_WORKERS else " ".join(preload)
        self._environ = environ
        self._path = path

    def prepare(self, timeout: float | None) -> _Template:
        """One that is ready. Without it nothing could clean up after a killed trainer."""
        with _lock:
            template = _templates.get(self._preload)
            if (
                template is None
                or template.variables != _read_at_load(self._environ)
                or not template.is_running
            ):
                template = _Template(self._preload, self._environ, self._path)
                _templates[self._preload] = template
        child.tracker_descriptors()  # It starts meanwhile.
        template.wait_until_ready(timeout)
        return template


class Process:
    """A worker process, with the part of `multiprocessing.Process` that outsiders use.

    It exists before the process does, so that a start which is interrupted can be undone.
    """

    def __init__(self, first_file: SharedFile) -> None:
        self._status = status_words(first_file)
        self._template: _Template | None = None
        self._child: Any = None
        self._exitcode: int | None = None
        self._lock = threading.RLock()  # Another thread may ask too, as `stats()` does.
        self._owner = os.getpid()
        self.orphaned = False
        """It ended because its template did."""

    def start(
        self, launcher: Launcher, token: str, files: list[SharedFile], timeout: float | None
    ) -> None:
        self._template = template = launcher.prepare(timeout)
        fds = [file.fd for file in files]
        if launcher.context:
            template.send(Order(token), fds[:1])
            self._start_by_multiprocessing(launcher, token, fds)
            return
        stand_in = multiprocessing.Process()  # It takes the next name and number.
        identity = {name: getattr(stand_in, name) for name in _IDENTITY}
        order = Order(token, launcher.main, identity, bytes(stand_in.authkey), len(fds))
        template.send(order, [*fds, 1, 2, *child.tracker_descriptors()])
        if not poll(lambda: self.pid, 0.05):
            poll(lambda: self.pid or template.has_ended, min(timeout or 60, 60))
        if self.pid <= 0:
            reason = os.strerror(-self.pid) if self.pid else "it has ended, or was stopped"
            raise WorkerDiedError(
                f"the template process could not fork a worker: {reason}. Use fewer workers, or "
                "raise the limits on processes and open files (ulimit -u, ulimit -n).",
                phase="start",
            )

    def _start_by_multiprocessing(self, launcher: Launcher, token: str, fds: list[int]) -> None:
        descriptors = [child.Descriptor(fd, borrowed=True) for fd in fds]
        arguments = launcher.main, token, descriptors, launcher.inherited
        self._child = launcher.context.Process(target=child.run, args=arguments, daemon=True)
        self._child.start()
        self._status[PID] = self._child.pid
        # multiprocessing ends its children at exit, even at the exit of a fork of this process.
        multiprocessing.process._children.discard(self._child)  # type: ignore[attr-defined]

    @property
    def pid(self) -> int:
        return self._status[PID]

    @property
    def exitcode(self) -> int | None:
        with self._lock:
            if self._exitcode is None and (code := self._collect()) is not None:
                signals.remove_openmp_file(self.pid)
                self._exitcode = code
                # A handle that the user keeps shouldn't keep the worker's file or its template.
                self._status = memoryview(bytearray(self._status)).cast("q")
                self._template = self._child = None
            return self._exitcode

    def _collect(self) -> int | None:
        status, template = self._status, self._template
        if status[EXITED]:
            return status[EXIT_CODE]
        if template is None or not self.pid:
            return -signal.SIGKILL if status[DISOWNED] else None
        if self._owner != os.getpid():
            return None
        if self._child is not None:
            code = self._child.exitcode
            if code is None and not (self._child.pid is None and signals.has_ended(self.pid)):
                return None
            signals.send_signal(-self.pid, signal.SIGKILL)
            status[EXIT_CODE] = -signal.SIGKILL if code is None else code
            status[EXITED] = 1
            return status[EXIT_CODE]
        if template.is_running:
            return None
        if template.has_ended:
            self.kill()
            self.orphaned = True
            return -signal.SIGKILL
        return -signal.SIGKILL if signals.has_ended(self.pid) else None  # Nobody can say how.

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        poll(lambda: not self.is_alive(), float("inf") if timeout is None else timeout)

    def signal(self, number: int) -> None:
        if self._owner == os.getpid() and self.is_alive() and self.pid:
            signals.send_signal(self.pid, number)

    def terminate(self) -> None:
        self.signal(signal.SIGTERM)

    def kill(self) -> None:
        with self._lock:
            if self._owner == os.getpid() and self._exitcode is None and not self._status[EXITED]:
                self._status[DISOWNED] = 1
                if self.pid:
                    signals.kill_tree(self.pid)

    def nudge(self) -> None:
        """Have it write its stack, and leave its call if it is closing. Native waits may fail."""
        self.signal(signals.NUDGE)

    ask_for_stack = nudge

    def resume(self) -> None:
        self.signal(signal.SIGCONT)

    @property
    def is_stopped(self) -> bool:
        return signals.is_stopped(self.pid)

    @property
    def peak_memory(self) -> int:
        """Known once it has ended, if a template started it."""
        return self._status[PEAK_MEMORY]

    @property
    def last_pause(self) -> tuple[float, float]:
        """When its template was last suspended, as it is with the whole job."""
        return self._status[PAUSE_START_NS] / 1e9, self._status[PAUSE_END_NS] / 1e9
