"""Deciding where the workers of a vector env come from: a copy of the trainer, or a fresh start."""

from __future__ import annotations

import concurrent.futures
import contextlib
import io
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from types import ModuleType

from shmvec._foreign.cloudpickle import give_id
from shmvec._isolation import code, libraries
from shmvec._isolation.survey import Survey, public_names
from shmvec._types import Factory

_MOST_BEYOND = 5000  # How far the search goes into the data of modules that no env names.


class Needs:
    """What the factories can reach, as far as a fork would lose or spoil it."""

    def __init__(self, factories: list[Factory]) -> None:
        self.survey = Survey().add(*factories)
        for kind in self.survey.classes:
            give_id(kind)
        # A factory may find its module in a way that no survey sees.
        data = list(_data_of(users_modules()))
        self._in_modules = Survey().add(*data, most=len(data) + _MOST_BEYOND).handles

    def why_not_copy(self) -> str | None:
        """A fork has no other threads, and all forks would talk over one module's connection."""
        own = self.survey.variables.keys() - {"__main__"}
        for thread in threading.enumerate():
            if code.module_of(vars(thread).get("_target") or type(thread)) in own:
                return f"the envs' code runs the thread {thread.name}"
        reached = {id(x) for x in self.survey.handles}
        installed = [sys.modules[x] for x in own if x in sys.modules]
        direct = [x for x in _data_of(installed) if id(x) in reached]
        for handle in (x for x in self._in_modules + direct if id(x) in reached):
            if _belongs_to_one_process(handle):
                return f"a module of the envs holds a {type(handle).__name__}"
        return None

    def descriptors(self) -> set[int]:
        """Return those that the envs may use. A copy lets go of all other pipes and sockets."""
        found = set()
        for handle in (*self.survey.handles, *self._in_modules):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It has none any more.
                found.add(handle.fileno())
        return found


def _belongs_to_one_process(handle: object) -> bool:
    if isinstance(handle, socket.socket):
        return handle.fileno() >= 0 and handle.type == socket.SOCK_STREAM
    if isinstance(handle, concurrent.futures.Executor):
        return bool(getattr(handle, "_threads", None) or getattr(handle, "_processes", None))
    if isinstance(handle, subprocess.Popen):
        return isinstance(handle.stdout, io.IOBase) and handle.returncode is None
    return False


def users_modules() -> list[ModuleType]:
    """Return the loaded modules that are neither installed nor the script."""
    modules = [(name, x) for name, x in list(sys.modules.items()) if libraries.is_users_file(x)]
    own = (x for name, x in modules if libraries.is_own(name) and not libraries.is_script(name))
    return [x for x in own if libraries.is_own(x.__name__)]


def _data_of(modules: list[ModuleType]) -> Iterator[object]:
    for module in modules:
        values = (vars(module)[name] for name in public_names(vars(module)))
        yield from (x for x in values if not callable(x) and not code.is_module(x))
