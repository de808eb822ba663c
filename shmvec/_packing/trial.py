"""Trial imports and trial pickles, which show whether an env's code can be copied."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import logging
import mmap
import pickle
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np

from shmvec._memory.serial import Parcel, Sealed, is_handle, keep_qualified_name
from shmvec._packing import libraries
from shmvec._packing.changes import Fingerprint, first_difference
from shmvec._packing.generators import GLOBAL_GENERATORS
from shmvec._packing.reach import Reach, is_own, library_attribute, read_code
from shmvec._packing.scopes import Scopes

LARGEST_COPY = 8 << 20
"""The most bytes that are copied for an env. Forks share larger data at no cost in memory."""
_PICKLING = frozenset(map(id, (pickle.dump, pickle.dumps, pickle.load, pickle.loads)))


class CopyError(Exception):
    """An env can't be given its own copy of its code. The message says why."""


def import_again(scopes: Scopes, names: Iterable[str], examine: Callable[[Any], Any]) -> Any:
    """Import these modules in a scope that is thrown away, and return `examine(its modules)`.

    If a library still refers to that copy afterwards, it would mix up the copies of different envs.
    """
    previous = scopes.current
    handlers = _count_log_handlers()
    trial = scopes.enter_new()
    try:
        for name in names:
            try:
                importlib.import_module(name)
            except BaseException as error:
                raise CopyError(f"{name} can't be imported twice ({error!r:.200})") from None
        scopes.claim_imports()
        result = examine(trial.modules)
        scopes.claim_imports()
        remains = _weak_references(trial.modules)
    finally:
        previous.enter()
    del trial
    if _count_log_handlers() > handlers:
        raise CopyError("each import of its modules adds a log handler")
    _clear_caches_of_typing()
    gc.collect()
    for name, reference in remains:
        if reference() is not None:
            raise CopyError(f"importing {name} leaves its code in a library that envs share")
    return result


def _count_log_handlers() -> int:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return sum(not isinstance(handler, logging.NullHandler) for handler in handlers)


class _Marker:
    """An object to put in a module's globals. It lives as long as any function of that module."""


def _weak_references(modules: dict[str, Any]) -> list[tuple[str, weakref.ref[Any]]]:
    """Return weak references that stay alive while any class or function of these modules does."""
    references = []
    for name, module in modules.items():
        if isinstance(module, types.ModuleType) and module.__name__ == name:
            vars(module)["__shmvec_marker__"] = _Marker()
            values = (x for x in vars(module).values() if type(x) is _Marker or _defines(name, x))
            references += [(name, weakref.ref(value)) for value in values]
    return references


def _defines(module: str, value: Any) -> bool:
    return issubclass(type(value), type) and value.__module__ == module


def _clear_caches_of_typing() -> None:
    """Clear typing's caches. They are harmless, but keep the classes in annotations alive."""
    for clear in getattr(typing, "_cleanups", ()):
        clear()
    for module in (typing, sys.modules.get("typing_extensions")):
        getattr(module, "clear_overloads", bool)()


def check_patches(modules: dict[str, Any]) -> None:
    """Raise `CopyError` if the code of one of these modules patches a library on import.

    `import_again` would miss a module that applies its patch only if no earlier import has done so.
    """
    for name, module in modules.items():
        get_code = getattr(getattr(module, "__loader__", None), "get_code", None)
        if libraries.package_of(name) in libraries.TRUSTED or not get_code or not module.__spec__:
            continue
        if (code := get_code(module.__spec__.name)) is None:
            continue
        top, variables = read_code(code, nested=False), vars(module)
        called = (variables.get(x) for x in top.names if "patch" in x.lower())
        inner = (read_code(x.__code__) for x in called if isinstance(x, types.FunctionType))
        for path in (path for each in (top, *inner) for path in each.stores):
            if target := library_attribute(path, variables):
                value = vars(target[0]).get(target[1])
                if is_own(value) or isinstance(value, list | dict | set):
                    raise CopyError(f"importing {name} patches {'.'.join(path)}")


def follow_late_imports(reach: Reach) -> None:
    """Import what the env's functions would import, and search that too. Call it in a trial."""
    tried: set[str] = set()
    while names := sorted(reach.unloaded - tried):
        tried.update(names)
        for name in names:
            with contextlib.suppress(Exception):  # The env would meet the same error.
                reach.follow_import(name)


def check_like_a_new_import(scopes: Scopes, names: list[str]) -> Fingerprint:
    """Raise `CopyError` unless these modules equal a new import, and return their fingerprint.

    The script has imported them, and may have configured them since.
    """
    own = Fingerprint({name: sys.modules[name] for name in names})
    if own.size > LARGEST_COPY:
        raise CopyError(f"{names[0]} holds much data, which separate processes can share")
    new = import_again(scopes, names, lambda x: Fingerprint({k: x[k] for k in names}).checksums)
    if name := first_difference(own.checksums, new):
        raise CopyError(f"{name} has been set, or differs from one import to the next")
    return own


def copy_of_inherited(factory: Any, in_modules: dict[int, Any]) -> Parcel:
    """Pickle a factory that a fork has inherited, if a copy is as good as the original."""
    file = _LimitedFile()
    try:
        _ExactPickler(file, in_modules).dump(factory)
    except Exception as error:
        raise CopyError(f"its factory can't be copied ({error})") from None
    return Sealed(file.getvalue())


class _LimitedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > LARGEST_COPY:
            raise pickle.PicklingError("it holds much data, which separate processes can share")
        return super().write(data)


class _ExactPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that refuses anything whose copy would behave differently from the original."""

    def __init__(self, file: io.BytesIO, in_modules: dict[int, Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._in_modules = in_modules

    def persistent_id(self, value: Any) -> None:
        is_mutable = isinstance(value, list | dict | set | np.ndarray) or (
            is_own(value) and not callable(value) and not hasattr(type(value), "__members__")
        )
        if is_mutable and id(value) in self._in_modules:
            raise pickle.PicklingError(f"it shares a {type(value).__name__} with a module")
        if is_handle(value) or isinstance(value, io.IOBase | mmap.mmap | np.memmap):
            raise pickle.PicklingError(f"it holds a {type(value).__name__}")
        if isinstance(value, np.ndarray) and value.base is not None:
            raise pickle.PicklingError("it holds a view of other memory")
        if isinstance(value, types.CodeType) and {"globals", "eval", "exec"} & set(value.co_names):
            raise pickle.PicklingError(f"{value.co_name}() looks names up in the script")
        if isinstance(value, types.FunctionType) and libraries.is_script(str(value.__module__)):
            named = map(value.__globals__.get, read_code(value.__code__).names)
            if _PICKLING.intersection(map(id, named)):
                raise pickle.PicklingError(f"{value.__name__}() may pickle the script's classes")
        if isinstance(value, types.ModuleType) and value.__name__ in ("__main__", "pickle"):
            raise pickle.PicklingError("it may look names up in the script")

    def reducer_override(self, value: Any) -> Any:
        for position, generator in enumerate(GLOBAL_GENERATORS):
            if value is generator:
                return _global_generator, (position,)
        return keep_qualified_name(value, super().reducer_override(value))


def _global_generator(position: int) -> Any:
    return GLOBAL_GENERATORS[position]
