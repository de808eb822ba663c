"""Catching, as it happens, what an env does to a process that it shares.

A survey can't tell whether code will run, and it doesn't see a name that is computed. So functions
that draw on the process's one window are replaced by traps, Python's audit hooks report changes to
the process, and libraries' objects that the envs name are compared with how they were.
"""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable

import gymnasium
import numpy as np

from shmvec._isolation import libraries
from shmvec._isolation.code import is_module
from shmvec._isolation.generators import bit_generator_id
from shmvec._isolation.registry import importing_module
from shmvec._types import Arguments, Namespace

_EVENTS = {
    "os.chdir": "changed the working folder",
    "os.putenv": "set the environment variable",
    "os.unsetenv": "removed the environment variable",
    "ctypes.dlopen": "loaded the native library",
}
_GO_BETWEENS = (__name__, "os", "ctypes", "contextlib", "collections.abc", "unittest.mock")


class Guard:
    def __init__(self, refuse: Callable[[str], None]) -> None:
        """`refuse` gets what the running env is about to do, and may raise to prevent it."""
        self._refuse = refuse
        self.allows_imports = True
        """Whether an import may set variables. All envs of a kind import the same modules."""
        self._watched: dict[int, tuple[str, object, list[object]]] = {}
        self._process = _process_state()
        self.watch("gymnasium.Env.metadata", gymnasium.Env.metadata)

        # Even `id` calls the hook, and Python calls a plain function much faster than a method.
        def hook(event: str, arguments: Arguments) -> None:
            if event in _EVENTS and _is_called_by_env():
                self._audit(event, arguments)

        sys.addaudithook(hook)

    def _audit(self, event: str, arguments: Arguments) -> None:
        first, *more = (os.fsdecode(x) if isinstance(x, bytes) else x for x in arguments)
        if event == "os.putenv":
            is_import = self.allows_imports and importing_module() is not None
            if is_import or os.environ.get(first) == more[0]:
                return
        self._refuse(f"it {_EVENTS[event]} {first}")

    def trap(self, path: str, holders: list[Namespace]) -> None:
        """Replace a library's function, there and in these namespaces, if it is loaded."""
        module, _, name = path.rpartition(".")
        while module and not is_module(sys.modules.get(module)):
            module, _, name = module.rpartition(".")
        real = vars(sys.modules[module]).get(name) if module else None
        real = getattr(real, "_shmvec_real", real)
        if not callable(real) or isinstance(real, type):
            return

        @functools.wraps(real)
        def trap(*arguments: object, **keywords: object) -> object:
            if _is_called_by_env():
                self._refuse(f"it called {path}, which {libraries.Use.DRAWS.value}")
            return real(*arguments, **keywords)

        trap._shmvec_real = real  # type: ignore[attr-defined]
        for holder in (vars(sys.modules[module]), *holders):
            holder.update({key: trap for key, x in holder.items() if x is real})

    def watch(self, name: str, value: object) -> None:
        if id(value) not in self._watched:
            self._watched[id(value)] = name, value, _contents(value)

    def changed_object(self) -> str | None:
        for name, value, before in self._watched.values():
            now = _contents(value)
            # Python and libraries add caches to objects, so only containers may not grow.
            has_grown = len(now) > len(before) and isinstance(value, _CONTAINERS)
            is_same = all(x is y or (type(x) is bytes and x == y) for x, y in zip(before, now))  # noqa: B905
            if has_grown or len(now) < len(before) or not is_same:
                return f"it changed {name}"
        return None

    def changed_process(self) -> str | None:
        now = _process_state()
        return next((f"it changed {x}" for x in now if now[x] != self._process[x]), None)


_CONTAINERS = (dict, list, set)


def _contents(value: object) -> list[object]:
    if isinstance(value, np.ndarray):
        return [value.tobytes()]
    if isinstance(value, _CONTAINERS):
        return list(value.values() if isinstance(value, dict) else value)
    return list(getattr(value, "__dict__", {}).values())


def _is_called_by_env() -> bool:
    names = (str(x.f_globals.get("__name__")) for x, _ in traceback.walk_stack(sys._getframe()))
    return libraries.is_own(next((x for x in names if x not in _GO_BETWEENS), "sys"))


def _process_state() -> dict[str, object]:
    """Return the state that a process has only once. Importing a library is no change of it."""
    pygame, pyplot, mujoco = map(sys.modules.get, ("pygame.display", "matplotlib.pyplot", "mujoco"))
    return {
        "numpy's handling of errors": np.geterr(),
        "the bit generator of np.random": bit_generator_id(),
        "pygame's display": pygame and pygame.get_surface(),
        "pyplot's figures": (pyplot and pyplot.get_fignums()) or None,
        "MuJoCo's control callback": mujoco and mujoco.get_mjcb_control(),
    }
