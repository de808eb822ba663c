"""Running a function in a worker as soon as a module has been imported, whoever imports it."""

from __future__ import annotations

import importlib.abc
import sys
from collections.abc import Callable, Container, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(names: Container[str], then: Callable[[ModuleType], None]) -> None:
    """Call `then(module)` after each later import of one of these modules."""
    sys.meta_path.insert(0, _Finder(names, then))


class _Finder:
    """An import hook that gives the chosen modules a `_Loader`."""

    def __init__(self, names: Container[str], then: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._then = then

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names:
            return None
        # A finder before this one may be the caller, so only the later ones are asked.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is not None and spec.loader and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._then)  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps a module's loader, and puts the real one back before the module's code can see it."""

    def __init__(self, loader: importlib.abc.Loader, then: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._then = then

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
