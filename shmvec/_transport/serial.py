"""Pickling of users' objects, with errors that name the part at fault."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

from shmvec.errors import SerializationError

_HINT = 'Create it inside the env or its factory, leave it out, or try serializer="dill".'


def _main_class(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


class Serializer:
    def __init__(self, name: str) -> None:
        module = importlib.import_module(name)
        # dill takes a function's globals along only if it is told to recurse.
        self._settings = {"recurse": True} if name == "dill" else {}
        self._pickler: Any = module.Pickler

        class ResultPickler(module.Pickler):  # type: ignore[name-defined,misc]
            """Sends the script's classes home by name. By value, they'd overwrite the originals."""

            def reducer_override(self, value: Any) -> Any:
                in_script = isinstance(value, type) and value.__module__ == "__main__"
                if in_script and "<" not in value.__qualname__:
                    return _main_class, (value.__qualname__,)
                inherited = getattr(super(), "reducer_override", None)
                return inherited(value) if inherited else NotImplemented

        self._result_pickler: Any = ResultPickler

    def _dumps(self, pickler: Any, value: Any) -> bytes:
        file = io.BytesIO()
        pickler(file, pickle.HIGHEST_PROTOCOL, **self._settings).dump(value)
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
    for _ in range(4 if too_deep else 12):
        found = next(((n, x) for n, x in _parts(value) if id(x) not in seen and fails(x)), None)
        if found is None:
            break
        key, value = key + found[0], found[1]
        seen.add(id(value))
    cause = "it nests too deep" if too_deep else f"{type(error).__name__}: {error}"
    message = f"{what}{key} (a {type(value).__name__}) can't be serialised: {cause}. {_HINT}"
    return SerializationError(message, key=key or None, cause=cause, hint=_HINT)
