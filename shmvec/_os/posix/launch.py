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
from shmvec._os.common import Library, Main, Preload, poll
from shmvec._os.posix import child, offspring, signals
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
from shmvec._os.posix.template import FRESH_WORKERS, LOADED, REQUEST_BYTES, Load, WorkerRequest
from shmvec.errors import EnvTimeoutError, WorkerDiedError

# Python, numpy and torch read the variables with these prefixes as they load, so a change in one of
# them needs a new template.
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


class _TemplateHandle:
    """Starts a template process, and talks to it from the trainer.

    The process is told to end when this handle is dropped, which each of its workers prevents.
    """

    def __init__(self, modules: str, environ: dict[str, str], path: list[str]) -> None:
        # The prefixes of the environment variables that the template's libraries have read.
        self._prefixes: tuple[str, ...] = ()
        self._variables = _read_at_load(environ, ())
        self._loaded: set[str] = set()
        self._can_fork = True
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)
        self._ready = False
        arguments = [str(theirs.fileno()), str(os.getpid()), modules]
        # The template leaves the trainer's process group at once, so that Ctrl-C can't reach it.
        entry = "shmvec._os.posix.template:main"
        command = fresh.command(entry, arguments, path, first="os.setpgid(0, 0)")
        with theirs:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environ,
            )
        self.retire = weakref.finalize(self, _retire, self._socket, self.process, os.getpid())
        self.retire.atexit = False  # type: ignore[misc,unused-ignore]
        _living.add(self)

    @property
    def has_ended(self) -> bool:
        # `Popen.poll` is avoided, because an interrupt could leave its lock taken.
        return signals.has_ended(self.process.pid)

    @property
    def is_running(self) -> bool:
        return signals.is_running(self.process.pid)

    def wait_until_ready(self, timeout: float | None) -> None:
        if self._ready:
            return
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        limit = _time_to_load(timeout)
        if not poller.poll(limit * 1000):
            message = f"the template process did not start within {limit:g} s"
            raise EnvTimeoutError(message, phase="start")
        if not self._socket.recv(1, socket.MSG_PEEK):
            raise WorkerDiedError(
                f"the template process ended with code {self.process.wait()} as it started; see "
                'its output above. start_method="spawn" starts workers in another way.',
                phase="start",
            )
        self._ready = True

    def suits(self, environ: dict[str, str], unsettled: frozenset[str]) -> bool:
        """Whether the template's libraries are as a worker's own import would leave them."""
        return (
            self._can_fork
            and unsettled.isdisjoint(self._prefixes)
            and self._variables == _read_at_load(environ, self._prefixes)
            and self.is_running
        )

    def load(
        self, library: Library, environ: dict[str, str], path: list[str], timeout: float | None
    ) -> bool:
        """Have the template import a library. If that fails, it must fork no more workers."""
        if self._loaded.issuperset(library.modules):
            return True
        self._can_fork = False  # If this call is interrupted, the template stays unusable.
        answer = b""
        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.suppress(OSError):
            self.send(None, [theirs.fileno()])
            theirs.close()
            ours.settimeout(_time_to_load(timeout))
            ours.sendall(pickle.dumps(Load(library.modules, environ, _absolute(path))))
            ours.shutdown(socket.SHUT_WR)
            answer = ours.recv(1)
        if answer != LOADED:
            return False
        self._loaded.update(library.modules)
        self._prefixes = tuple({*self._prefixes, *library.reads})
        self._variables = _read_at_load(environ, self._prefixes)
        self._can_fork = True
        return True

    def send(self, request: WorkerRequest | None, fds: list[int]) -> None:
        """Send a request with descriptors. None means that a `Load` comes through the only one."""
        socket.send_fds(self._socket, [pickle.dumps(request).ljust(REQUEST_BYTES)], fds)


def _read_at_load(environ: dict[str, str], more: tuple[str, ...]) -> dict[str, str]:
    """Return the variables that libraries read on import, and those with prefixes in `more`."""
    prefixes = (*_READ_AT_LOAD, "SHMVEC_", *more)
    return {name: value for name, value in environ.items() if name.startswith(prefixes)}


def _absolute(path: list[str]) -> list[str]:
    try:
        return [os.path.abspath(entry) for entry in path]
    except FileNotFoundError:  # The current folder has been removed.
        return [entry for entry in path if os.path.isabs(entry)]


def _time_to_load(timeout: float | None) -> float:
    """Return the seconds that a template may take to load.

    A slow import of torch is no env's fault, so a short `start_timeout` doesn't apply to it.
    """
    return min(max(timeout or 600, 120), 86_400)


def _retire(connection: socket.socket, process: subprocess.Popen[bytes], owner: int) -> None:
    """Tell a template to end, by closing its socket, and wait briefly until it has ended."""
    if owner != os.getpid():
        process.returncode = 0  # This is a fork of the trainer, which can't wait for the template.
    else:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)  # Forks of this process hold the connection too.
        signals.send_signal(process.pid, signal.SIGCONT)
    connection.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(3)


def _retire_all() -> None:
    for template in list(_living):
        template.retire()


_living: weakref.WeakSet[_TemplateHandle] = weakref.WeakSet()
# At exit the oldest finalizer runs last, so open envs are closed before their templates end.
weakref.finalize(_TemplateHandle, _retire_all)
_templates: dict[str, _TemplateHandle] = {}  # The latest template of each group.
# The libraries that a template failed to load safely. Workers import these themselves.
_refused: set[str] = set()
_lock = threading.RLock()


def _forget_templates() -> None:
    global _lock
    _lock = threading.RLock()
    _templates.clear()


os.register_at_fork(after_in_child=_forget_templates)


class Launcher:
    """Holds what is needed to start the workers of one vector env, and finds them a template."""

    def __init__(
        self,
        main: Main,
        start_method: str | None,
        modules: list[str],
        preload: Preload,
        environ: dict[str, str],
        path: list[str],
        inherited: Any = None,
    ) -> None:
        """A template starts with `modules`, and adds the libraries of `preload` on request."""
        self.main = main
        self.context: Any = start_method and multiprocessing.get_context(start_method)
        self.inherited = inherited
        self._modules = "" if FRESH_WORKERS else " ".join(modules)
        self._preload = Preload() if FRESH_WORKERS else preload
        self._environ = environ
        self._path = path

    def prepare(self, timeout: float | None) -> _TemplateHandle:
        """Return a template that is ready, after starting one if necessary.

        Every start method needs a template, since only it can clean up after a trainer is killed.
        """
        with _lock:
            template = self._suitable_template(timeout)
            for library in self._preload.libraries:
                if library.name in _refused:
                    continue
                if not template.load(library, self._environ, self._path, timeout):
                    _refused.add(library.name)
                    return self.prepare(timeout)
            return template

    def _suitable_template(self, timeout: float | None) -> _TemplateHandle:
        group = self._preload.group
        template = _templates.get(group)
        if template is None or not template.suits(self._environ, self._preload.unsettled):
            template = _templates[group] = _TemplateHandle(self._modules, self._environ, self._path)
        child.tracker_descriptors()  # This starts the resource tracker while the template loads.
        template.wait_until_ready(timeout)
        return template


class Process:
    """A worker process, with the part of `multiprocessing.Process` that outsiders use.

    This object exists before the process does, so that an interrupted start can be undone.
    """

    def __init__(self, first_file: SharedFile) -> None:
        self._status = status_words(first_file)
        self._template: _TemplateHandle | None = None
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
        template.send(request, [*fds, 1, 2, *child.tracker_descriptors()])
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
