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
from collections.abc import Callable
from typing import Any

import psutil

from shmvec._os import fresh
from shmvec._os.common import Main, poll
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
from shmvec._os.posix.files import SharedFile
from shmvec._os.posix.template import REQUEST_BYTES, WorkerRequest, serve
from shmvec.errors import EnvTimeoutError, WorkerDiedError

_IDENTITY = ("_name", "_identity", "_parent_pid", "_parent_name")
_SERVER_IS_GONE = 255  # multiprocessing reports this for any child of a fork server that has ended.
_COPY_IS_GONE = (
    "the template process has been killed, so the envs can't be rebuilt from the program as it "
    "was. Make a new vector env, which sees the program as it is now."
)


class Template:
    """The trainer's handle on a template process.

    The process is told to end when this handle is dropped, which each of its workers prevents.
    """

    def __init__(self, connection: socket.socket, pid: int, *, is_copy: bool) -> None:
        self._socket = connection
        self._socket.settimeout(None)
        self._ready = False
        self.pid = pid
        self.is_copy = is_copy
        self.retire = weakref.finalize(self, _retire, connection, pid, os.getpid())
        self.retire.atexit = False  # type: ignore[misc,unused-ignore]
        _living.add(self)

    @property
    def has_ended(self) -> bool:
        return signals.has_ended(self.pid)

    @property
    def is_running(self) -> bool:
        return signals.is_running(self.pid)

    @property
    def inherited_bytes(self) -> int:
        """The resident bytes that each fork of this process begins with."""
        memory: Any = psutil.Process(self.pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def wait_until_ready(self, timeout: float | None) -> None:
        if self._ready:
            return
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        limit = min(max(timeout or 600, 120), 86_400)  # A slow start is no env's fault.
        if not poller.poll(limit * 1000):
            message = f"the template process did not start within {limit:g} s"
            raise EnvTimeoutError(message, phase="start")
        if not self._socket.recv(1, socket.MSG_PEEK):
            raise WorkerDiedError(
                "the template process ended as it started; see its output above. "
                'start_method="spawn" starts workers in another way.',
                phase="start",
            )
        self._ready = True

    def send(self, request: WorkerRequest, fds: list[int]) -> None:
        socket.send_fds(self._socket, [pickle.dumps(request).ljust(REQUEST_BYTES)], fds)


def copy_trainer(
    inherited: object, kept: set[int] | None, prepare: Callable[[], None], timeout: float | None
) -> Template | str:
    """Fork a template from this process, or return why that may not be safe.

    Args:
        inherited: What each worker's main function gets.
        kept: The pipes and sockets that the copy keeps. With None, the user has asked for a plain
            fork, which keeps them all and is made in any case.
        prepare: It is called in the copy.
        timeout: Seconds to wait for the copy.
    """
    if kept is not None and (reason := forking.why_not_fork()):
        return reason
    trackers, trainer, threads = child.tracker_descriptors(), os.getpid(), forking.native_threads()
    ours, theirs = socket.socketpair()
    # No handler may run between the fork and the moment when each side knows what it is.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if not (pid := forking.fork(None if kept is None else {*kept, *trackers, theirs.fileno()})):
            ours.close()
            os.dup2(0, 1)  # Each worker gets the trainer's output anew. This is the null device.
            prepare()
            serve(theirs, trainer, inherited)
        copy = Template(ours, pid, is_copy=True)
    finally:
        if os.getpid() != trainer:
            os._exit(1)
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if kept is not None and (reason := forking.why_fork_was_unsafe(threads)):
        signals.send_signal(pid, signal.SIGKILL)
        return reason
    copy.wait_until_ready(timeout)
    return copy


def _start_fresh(path: list[str]) -> Template:
    ours, theirs = socket.socketpair()
    arguments = [str(theirs.fileno()), str(os.getpid())]
    # The template leaves the trainer's process group at once, so that Ctrl-C can't reach it.
    command = fresh.command(f"{serve.__module__}:main", arguments, path, first="os.setpgid(0, 0)")
    null, environ = subprocess.DEVNULL, {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    with theirs:
        process = subprocess.Popen(
            command, stdin=null, stdout=null, pass_fds=[theirs.fileno()], env=environ
        )
    process.returncode = 0  # `_retire` waits for it, and `Popen` must not.
    return Template(ours, process.pid, is_copy=False)


def _absolute(path: list[str]) -> list[str]:
    try:
        return [os.path.abspath(entry) for entry in path]
    except FileNotFoundError:  # The current folder has been removed.
        return [entry for entry in path if os.path.isabs(entry)]


def _retire(connection: socket.socket, pid: int, owner: int) -> None:
    """Tell a template to end, by closing its socket, and wait briefly until it has ended."""
    if owner != os.getpid():  # This is a fork of the trainer, which can't wait for the template.
        connection.close()
        return
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)  # Forks of this process hold the connection too.
    signals.send_signal(pid, signal.SIGCONT)
    with contextlib.suppress(ChildProcessError):
        poll(lambda: os.waitpid(pid, os.WNOHANG)[0], 3)


def _retire_all() -> None:
    for each in list(_living):
        each.retire()


_living: weakref.WeakSet[Template] = weakref.WeakSet()
# At exit the oldest finalizer runs last, so open envs are closed before their templates end.
weakref.finalize(Template, _retire_all)
_fresh: list[Template] = []  # All vector envs that have no copy of the trainer share this one.
_lock = threading.RLock()


def _forget_templates() -> None:
    global _lock
    _lock = threading.RLock()
    _fresh.clear()


os.register_at_fork(after_in_child=_forget_templates)


class Launcher:
    """Holds what is needed to start one worker."""

    def __init__(
        self,
        main: Main,
        start_method: str | None,
        copy: Template | None,
        environ: dict[str, str],
        path: list[str],
    ) -> None:
        """The worker is a fork of `copy`, or else starts afresh with `environ` and `path`."""
        self.main = main
        self.context: Any = not copy and start_method and multiprocessing.get_context(start_method)
        self.environ = environ
        self.path = _absolute(path)
        self._copy = copy

    def prepare(self, timeout: float | None) -> Template:
        """Return a template that is ready, after starting one if necessary.

        Every start method needs a template, since only it can clean up after a trainer is killed.
        """
        if self._copy is not None:
            if self._copy.has_ended:
                raise WorkerDiedError(_COPY_IS_GONE, phase="start")
            signals.send_signal(self._copy.pid, signal.SIGCONT)
            return self._copy
        with _lock:
            if not (_fresh and _fresh[0].is_running):
                _fresh[:] = [_start_fresh(self.path)]
            child.tracker_descriptors()  # This starts the resource tracker in the meantime.
            _fresh[0].wait_until_ready(timeout)
            return _fresh[0]


class Process:
    """A worker process, with the part of `multiprocessing.Process` that outsiders use.

    This object exists before the process does, so that an interrupted start can be undone.
    """

    def __init__(self, first_file: SharedFile) -> None:
        self._status = status_words(first_file)
        self._template: Template | None = None
        self._child: Any = None
        self._token = ""
        self._exitcode: int | None = None
        self._lock = threading.RLock()  # Another thread may ask too, as `stats()` does.
        self._owner = os.getpid()
        self.orphaned = False
        """Whether the worker ended because its template did."""

    def start(
        self, launcher: Launcher, token: str, files: list[SharedFile], timeout: float | None
    ) -> None:
        self._template = template = launcher.prepare(timeout)
        self._token = token
        fds = [file.fd for file in files]
        if launcher.context:
            template.send(WorkerRequest(token), fds[:1])
            self._start_by_multiprocessing(launcher, token, fds)
            return
        # This reserves multiprocessing's next name and number for the worker.
        stand_in = multiprocessing.Process()
        identity = {name: getattr(stand_in, name) for name in _IDENTITY}
        request = WorkerRequest(token, launcher.main, identity, bytes(stand_in.authkey), len(fds))
        fds += [1, 2, *child.tracker_descriptors()]
        if not template.is_copy:
            setup = SharedFile()
            setup.write(pickle.dumps((launcher.environ, launcher.path)), 0)
            fds.append(setup.fd)
        template.send(request, fds)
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
        arguments = launcher.main, token, descriptors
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
        """Return the exit code if the worker has ended, after killing what it has left running."""
        status, template = self._status, self._template
        if status[EXITED]:
            return status[EXIT_CODE]
        if template is None or not self.pid:
            return -signal.SIGKILL if status[DISOWNED] else None
        if self._owner != os.getpid():
            return None
        if self._child is not None:
            code = self._child.exitcode
            if code == _SERVER_IS_GONE and not signals.has_ended(self.pid):
                return None
            if code is None and not (self._child.pid is None and signals.has_ended(self.pid)):
                return None
            signals.send_signal(-self.pid, signal.SIGKILL)
            offspring.end(self._token)
            status[EXIT_CODE] = -signal.SIGKILL if code is None else code
            status[EXITED] = 1
            return status[EXIT_CODE]
        if template.is_running:
            return None
        if template.has_ended:
            self.kill()
            offspring.end(self._token)
            self.orphaned = True
            return -signal.SIGKILL
        # The template is stopped, so it can't tell how the worker ended.
        return -signal.SIGKILL if signals.has_ended(self.pid) else None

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
        """Signal the worker to write its stack, and to abandon its call if it is being closed.

        The signal may make a blocking call in an env's native code fail.
        """
        self.signal(signals.NUDGE)

    ask_for_stack = nudge

    def resume(self) -> None:
        self.signal(signal.SIGCONT)

    @property
    def is_stopped(self) -> bool:
        return signals.is_stopped(self.pid)

    @property
    def peak_memory(self) -> int:
        """The most bytes that the worker held. It is 0 until a worker of a template has ended."""
        return self._status[PEAK_MEMORY]

    @property
    def last_pause(self) -> tuple[float, float]:
        """When the template's last suspension began and ended. It is suspended with the job."""
        return self._status[PAUSE_START_NS] / 1e9, self._status[PAUSE_END_NS] / 1e9
