"""Finding the part of a value that can't be pickled, for the error to name it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator

from shmvec.errors import SerializationError

HINT = 'Create it inside the env or its factory, leave it out, or try serializer="dill".'


def _contents(value: object) -> Iterator[tuple[str, object]]:
    """Yield what a value holds, each item with the text that names it in an error."""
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


def blame(
    dumps: Callable[[object], object], value: object, what: str, error: Exception
) -> SerializationError:
    """Return an error that names the innermost part of `value` that can't be pickled."""

    def fails(part: object) -> bool:
        try:
            dumps(part)
        except Exception:
            return True
        return False

    too_deep = isinstance(error, RecursionError) or "recursion" in str(error)
    key, seen = "", {id(value)}
    for _ in range(12):
        found = next(((n, x) for n, x in _contents(value) if id(x) not in seen and fails(x)), None)
        if found is None:
            break
        name, value = found
        key += name
        if too_deep and "variable" in name and not callable(value):
            break
        seen.add(id(value))
    cause = "it nests too deep" if too_deep else f"{type(error).__name__}: {error}"
    message = f"{what}{key} (a {type(value).__name__}) can't be serialised: {cause}. {HINT}"
    return SerializationError(message, key=key or None, cause=cause, hint=HINT)
