"""Starting worker processes, and ending them.

Each worker joins a job object that only the trainer holds. So it and its children end when the
trainer does, and a worker that finds the job gone ends itself.
"""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import dataclasses
import multiprocessing
import pickle
import subprocess
import sys

from shmvec._os import fresh
from shmvec._os.common import Main, poll
from shmvec._os.windows import api, child
from shmvec._os.windows.files import SharedFile

_KILLED = 1


def copy_trainer(*_: object) -> str:
    return "Windows has no fork"


inherited_files = list


@dataclasses.dataclass
class Launcher:
    """Holds what is needed to start workers. Windows ignores `start_method`."""

    main: Main
    start_method: str | None
    copy: None
    environ: dict[str, str]
    path: list[str]

    def prepare(self, timeout: float | None) -> None:
        pass


class Process:
    """A worker process, with the part of `multiprocessing.Process` that outsiders use."""

    orphaned = is_stopped = False
    peak_memory = 0
    last_pause = 0.0, 0.0

    def __init__(self, first_file: SharedFile) -> None:
        self._job: api.Handle | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._is_disowned = False

    def start(
        self, launcher: Launcher, token: str, files: list[SharedFile], timeout: float | None
    ) -> None:
        self._nudges, self._abort_requests = child.signals(token)
        self._job = api.Handle(api.create_job(None, child.job_name(token)))
        limits = api.JobLimits(flags=api.JobLimits.KILL_ON_CLOSE)
        api.set_job(self._job, limits.KIND, ctypes.byref(limits), ctypes.sizeof(limits))
        command = fresh.command(f"{child.__name__}:run", [token], launcher.path)
        environ = dict(launcher.environ)
        if sys.prefix != sys.base_prefix and not fresh.IS_FROZEN:
            # A virtual environment's python.exe only starts the real one, with another pid.
            environ["__PYVENV_LAUNCHER__"] = command[0]
            command[0] = sys._base_executable  # type: ignore[attr-defined]
        authkey = bytes(multiprocessing.current_process().authkey)
        self._order = SharedFile()
        self._order.write(pickle.dumps((launcher.main, [file.path for file in files], authkey)), 0)
        self._child = subprocess.Popen(
            [*command, self._order.path],
            stdin=subprocess.DEVNULL,
            stdout=None if sys.__stdout__ else subprocess.DEVNULL,  # pythonw has neither.
            stderr=None if sys.__stderr__ else subprocess.DEVNULL,
            env=environ,
            # The worker gets no Ctrl-C in a process group of its own.
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )

    @property
    def pid(self) -> int:
        return self._child.pid if self._child else 0

    @property
    def exitcode(self) -> int | None:
        if self._child is None:
            return _KILLED if self._is_disowned else None
        if (code := self._child.poll()) is not None:
            self._job = None  # Closing the job ends the envs' child processes.
            self._order.close()
        return code

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        poll(lambda: not self.is_alive(), float("inf") if timeout is None else timeout)

    def kill(self) -> None:
        self._is_disowned = True
        job, self._job = self._job, None
        if job is not None:
            api.end_job(job, _KILLED)
        if self._child is not None:
            # `Popen.kill` would mistake a process that is still ending for one that has ended.
            with contextlib.suppress(OSError):
                _winapi.TerminateProcess(self._child._handle, _KILLED)  # type: ignore[attr-defined]

    terminate = kill

    def nudge(self) -> None:
        """Make the worker abandon its call, if it is being closed."""
        self._nudges.post()

    def ask_for_stack(self) -> None:
        """Make the worker write its stacks. The worker aborts as it does so."""
        self._abort_requests.post()

    def resume(self) -> None:
        pass
