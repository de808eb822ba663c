"""Pickling of users' objects, with errors that name the part at fault."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from shmvec.errors import SerializationError

_HINT = 'Create it inside the env or its factory, leave it out, or try serializer="dill".'


def _main_class(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


class _Cloudpickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle would drop the file name that stacks need.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _dill_pickler() -> Any:
    class Dill(importlib.import_module("dill").Pickler):  # type: ignore[misc]
        """dill, but for classes and modules: it gives a script's subclass of `gymnasium.Env` the
        wrong bases, and overwrites a worker's modules with the trainer's.
        """

        def __init__(self, file: io.BytesIO, protocol: int) -> None:
            super().__init__(file, protocol, recurse=True)  # Take functions' globals along.

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type):
                return _Cloudpickler(io.BytesIO()).reducer_override(value)
            if inspect.ismodule(value) and sys.modules.get(value.__name__) is value:
                return importlib.import_module, (value.__name__,)
            return NotImplemented

    return Dill


@functools.cache
def _picklers(name: str) -> tuple[Any, Any]:
    base: Any = _dill_pickler() if name == "dill" else _Cloudpickler

    class ForResults(base):  # type: ignore[misc]
        """Sends the script's classes home by name. By value, they'd overwrite the originals."""

        def reducer_override(self, value: Any) -> Any:
            in_script = isinstance(value, type) and value.__module__ == "__main__"
            if in_script and "<" not in value.__qualname__:
                return _main_class, (value.__qualname__,)
            return super().reducer_override(value)

    return base, ForResults


class Serializer:
    def __init__(self, name: str) -> None:
        self._pickler, self._result_pickler = _picklers(name)

    def _dumps(self, pickler: Any, value: Any) -> bytes:
        file = io.BytesIO()
        pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue()

    def dump(self, value: Any, what: str, env: int | None = None, phase: str = "call") -> bytes:
        """Pickle in the trainer, for a worker."""
        dumps = functools.partial(self._dumps, self._pickler)
        try:
            return dumps(value)
        except Exception as error:
            where = "" if env is None else f"env {env}: "
            failure = _blame(dumps, value, where + what, error)
            failure.env_index, failure.phase = env, phase
            raise failure from error

    def dump_result(self, value: Any, what: str, whole: Any = None) -> bytes:
        """Pickle in a worker, for the trainer. `whole` is what `value` was taken from."""
        try:
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception:
            dumps = functools.partial(self._dumps, self._result_pickler)
        try:
            return dumps(value)
        except Exception as error:
            raise _blame(dumps, value if whole is None else whole, what, error) from error

    @staticmethod
    def load(data: bytes, what: str, env: int | None = None) -> Any:
        try:
            return pickle.loads(data)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            hint = "Its class must be importable on both sides, and must survive pickling."
            message = f"{what} could not be unpickled ({cause}). {hint}"
            raise SerializationError(message, env_index=env, cause=cause, hint=hint) from error


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{i}]", item) for i, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif inspect.ismethod(value):
        yield ".__self__", value.__self__
    elif inspect.isfunction(value):
        try:
            used = inspect.getclosurevars(value)
        except ValueError:  # A cell that is still empty.
            return
        parameters = inspect.signature(value).parameters.values()
        variables = {**used.globals, **used.nonlocals, **{p.name: p.default for p in parameters}}
        yield from ((f" -> variable {name!r}", item) for name, item in variables.items())
    elif not inspect.ismodule(value):
        attributes = getattr(value, "__dict__", {}).items()
        hidden = ("__dict__", "__weakref__", "_abc_impl")
        yield from ((f".{name}", item) for name, item in attributes if name not in hidden)


def _blame(
    dumps: Callable[[Any], bytes], value: Any, what: str, error: Exception
) -> SerializationError:
    """Follow the failing part down for as long as one part fails alone."""

    def fails(part: Any) -> bool:
        try:
            dumps(part)
        except Exception:
            return True
        return False

    too_deep = isinstance(error, RecursionError) or "recursion" in str(error)
    key, seen = "", {id(value)}
    for _ in range(12):
        found = next(((n, x) for n, x in _parts(value) if id(x) not in seen and fails(x)), None)
        if found is None:
            break
        key, value = key + found[0], found[1]
        if too_deep and "variable" in found[0] and not callable(value):
            break
        seen.add(id(value))
    cause = "it nests too deep" if too_deep else f"{type(error).__name__}: {error}"
    message = f"{what}{key} (a {type(value).__name__}) can't be serialised: {cause}. {_HINT}"
    return SerializationError(message, key=key or None, cause=cause, hint=_HINT)
