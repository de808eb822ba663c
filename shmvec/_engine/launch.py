"""Starting worker processes: from a template, or as multiprocessing does."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.reduction
import os
import pickletools
import select
import signal
import socket
import subprocess
import sys
import threading
import types
import weakref
from typing import Any

from shmvec._transport import system
from shmvec._transport.channel import EXIT_CODE, EXITED, PID, Channel
from shmvec._transport.messages import Context
from shmvec._worker.context import THREAD_VARIABLES, thread_caps
from shmvec._worker.main import run_under_multiprocessing
from shmvec._worker.template import ORDER
from shmvec.errors import EnvTimeoutError, WorkerDiedError

_SB3 = "stable_baselines3"
# Read when Python, numpy or torch loads, so a change in one of these needs a new template.
_READ_AT_LOAD = (*THREAD_VARIABLES, "LD_", "DYLD_", "PYTHON", "OPENBLAS", "OMP_", "NPY_", "SHMVEC_")
_BOOT = (
    "import os, sys; os.setpgid(0, 0); sys.path[:] = sys.argv[4:]; "
    "from shmvec._worker.template import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split())"
)


def without_mpi(environ: dict[str, str]) -> dict[str, str]:
    """A child that inherits these takes itself for an MPI rank, and hangs."""
    return {
        name: value for name, value in environ.items() if not name.startswith(("OMPI_", "PMI_"))
    }


def needs_sb3(factories: list[bytes]) -> bool:
    """Whether the factories name SB3, or a module that uses it. One shared import saves seconds."""
    if _SB3 not in sys.modules:
        return False
    if any(_SB3.encode() in factory for factory in set(factories)):
        return True
    names = {name for _, name, _ in pickletools.genops(factories[0]) if isinstance(name, str)}
    for name in (names - {"__main__"}) & sys.modules.keys():
        for value in list(getattr(sys.modules[name], "__dict__", {}).values()):
            if type(value) is types.ModuleType:
                origin = value.__name__
            elif type(value) is types.FunctionType or issubclass(type(value), type):
                origin = value.__module__
            else:
                continue
            if str(origin).startswith((_SB3, "sb3_contrib")):
                return True
    return False


class _Template:
    def __init__(self, preload: str, environ: dict[str, str], path: list[str]) -> None:
        self._line, theirs = socket.socketpair()
        self._line.settimeout(None)
        self._ready = False
        flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        arguments = [str(theirs.fileno()), str(os.getpid()), preload, *path]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**environ, **thread_caps(environ)},
            )
        self.stop = weakref.finalize(self, _stop_template, self._line, self.process, os.getpid())

    def wait_until_ready(self, timeout: float | None) -> None:
        if self._ready:
            return
        poller = select.poll()
        poller.register(self._line, select.POLLIN)
        # Loading torch is no env's fault, so a short start_timeout doesn't apply to it.
        limit = min(max(timeout or 600, 120), 86_400)
        if not poller.poll(limit * 1000):
            raise EnvTimeoutError(
                f"the template process did not start within {limit:g} s", phase="start"
            )
        if not self._line.recv(1, socket.MSG_PEEK):
            raise WorkerDiedError(
                f"the template process ended with code {self.process.wait()} as it "
                "started; see its "
                'output above. start_method="spawn" starts workers in another way.',
                phase="start",
            )
        self._ready = True

    def order(self, fork: bool, token: str, fds: list[int]) -> None:
        socket.send_fds(self._line, [ORDER.pack(fork, token.encode())], fds)


def _stop_template(line: socket.socket, process: subprocess.Popen[bytes], owner: int) -> None:
    line.close()
    if owner != os.getpid():
        process.returncode = 0  # Not this fork's child to wait for.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(3)


_templates: dict[Any, _Template] = {}
_lock = threading.Lock()


def _forget_templates() -> None:
    global _lock
    _lock = threading.Lock()
    _templates.clear()


os.register_at_fork(after_in_child=_forget_templates)


class Process:
    """A worker process, with the part of `multiprocessing.Process` that outsiders use."""

    def __init__(self, channel: Channel, template: _Template, child: Any = None) -> None:
        self._words, self._template, self._child = channel.words, template, child
        self.pid: int = channel.words[PID]
        self.orphaned = False
        self._exitcode: int | None = None
        self._lock = threading.RLock()  # Another thread may ask too, as `stats()` does.

    @property
    def exitcode(self) -> int | None:
        with self._lock:
            if self._exitcode is None:
                self._collect_if_ended()
            return self._exitcode

    def _collect_if_ended(self) -> None:
        if self._child is not None:
            if (code := self._child.exitcode) is None:
                return
            system.send_signal(-self.pid, signal.SIGKILL)
            self._words[EXITED] = 1
            self._child.close()
        elif self._words[EXITED]:
            code = self._words[EXIT_CODE]
        elif self._template.process.poll() is not None:
            self.kill()
            code, self.orphaned = -signal.SIGKILL, True
        else:
            return
        self._exitcode = int(code)
        del self._words  # A handle that the user keeps shouldn't keep the channel.
        system.remove_openmp_file(self.pid)

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        system.poll(lambda: not self.is_alive(), float("inf") if timeout is None else timeout)

    def signal(self, number: int) -> None:
        if self.is_alive():
            system.send_signal(self.pid, number)

    def terminate(self) -> None:
        self.signal(signal.SIGTERM)

    def kill(self) -> None:
        with self._lock:
            if self._exitcode is None and not self._words[EXITED]:
                system.kill_tree(self.pid)


class _Descriptor:
    """A descriptor among a multiprocessing child's arguments. `detach()` gives the child's copy."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def detach(self) -> int:
        return self._fd

    def __reduce__(self) -> Any:
        return _same, (multiprocessing.reduction.DupFd(self._fd),)


def _same(value: Any) -> Any:
    return value


class Launcher:
    def __init__(self, context: Context, start_method: str | None, with_sb3: bool) -> None:
        self._context = context
        self._method: Any = start_method and multiprocessing.get_context(start_method)
        self._preload = f"{_SB3}.common.env_util" if with_sb3 and not start_method else ""

    def prepare(self, timeout: float | None) -> None:
        """Have a template ready. Until then nothing could clean up after a killed trainer."""
        environ = self._context.environ
        key = self._preload, frozenset(x for x in environ.items() if x[0].startswith(_READ_AT_LOAD))
        with _lock:
            template = _templates.get(key)
            if template is None or template.process.poll() is not None:
                template = _templates[key] = _Template(self._preload, environ, self._context.path)
        template.wait_until_ready(timeout)
        self._template = template

    def launch(self, token: str, channel: Channel, files: list[int]) -> Process:
        template, fds = self._template, [channel.fd, *files]
        if self._method:
            template.order(False, token, [channel.fd])
            arguments = (token, *map(_Descriptor, fds))
            child = self._method.Process(
                target=run_under_multiprocessing, args=arguments, daemon=True
            )
            child.start()
            channel.words[PID] = child.pid
            return Process(channel, template, child)
        template.order(True, token, [*fds, _if_open(1, files[1]), _if_open(2, files[1])])
        try:
            system.poll(lambda: channel.words[PID] or template.process.poll() is not None, 60)
        except BaseException:
            if system.poll(lambda: channel.words[PID], 1):
                system.kill_tree(channel.words[PID])
            raise
        if channel.words[PID] <= 0:
            reason = os.strerror(-channel.words[PID]) if channel.words[PID] else "it has ended"
            raise WorkerDiedError(
                f"the template process could not fork a worker: {reason}. Use fewer workers, or "
                "raise the limits on processes and open files (ulimit -u, ulimit -n).",
                phase="start",
            )
        return Process(channel, template)


def _if_open(fd: int, otherwise: int) -> int:
    try:
        os.fstat(fd)
    except OSError:
        return otherwise
    return fd
