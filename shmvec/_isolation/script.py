"""Functions of the script that arrive by value, and the script's globals in the env that gets them.

cloudpickle would give each such function globals of its own. Here it gets the env's, so that it
sees what the env has stored there. A variable takes the trainer's value only if the trainer has
changed it.
"""

from __future__ import annotations

import pickle
import types
import zlib
from types import CodeType, FunctionType, ModuleType
from typing import Any

from shmvec._isolation import code, libraries
from shmvec._types import Function, Namespace


class Script:
    def __init__(self, module: ModuleType, known: dict[str, int | None]) -> None:
        """`known` has the `digest` of each variable, as the trainer had it last."""
        self.module = module
        self.known = known

    def make_function(
        self, make: Function, body: CodeType, names: Namespace, *rest: object
    ) -> object:
        is_scripts = libraries.is_script(names.get("__name__", ""))
        return make(body, vars(self.module) if is_scripts else names, *rest)

    def fill_function(
        self, fill: Function, function: FunctionType, state: tuple[Namespace, Namespace]
    ) -> object:
        if function.__globals__ is vars(self.module):
            variables = state[1]["__globals__"]
            for name, value in list(variables.items()):
                latest = digest(value)
                is_unchanged = latest is not None and latest == self.known.get(name)
                if is_unchanged and hasattr(self.module, name):
                    del variables[name]
                self.known[name] = latest
        return fill(function, state)


def digest(value: object) -> int | None:
    """Return a checksum that equal values have in any process, or None if there is no pickle."""
    # Back references depend on what Python happens to intern, so only a circle gets them.
    for has_no_memo in (True, False):
        pickler = _Digester(checksum := _Checksum(), 5)
        pickler.fast = has_no_memo
        try:
            pickler.dump(value)
        except Exception:
            continue
        return checksum.value
    return None


class _Checksum:
    value = 0

    def write(self, data: bytes) -> None:
        self.value = zlib.crc32(pickle.PickleBuffer(data).raw(), self.value)


class _Digester(pickle.Pickler):
    """Pickles a class as its name, and a function as its code with what it has captured."""

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, type | types.ModuleType):
            return value.__name__
        if kind is types.FunctionType and libraries.is_own(code.module_of(value)):
            return repr(value.__code__.co_name), _outline(value.__code__), _Captured(value)
        if kind is types.FunctionType:
            return value.__qualname__
        if kind in (set, frozenset) and all(type(x) is str for x in value):
            return sorted(value)
        if hasattr(kind, "__get__") and hasattr(value, "__wrapped__"):
            return (value.__wrapped__,)
        return None


class _Captured:
    def __init__(self, function: types.FunctionType) -> None:
        self._function = function

    def __reduce__(self) -> tuple[object, ...]:
        function = self._function
        return list, (function.__defaults__, function.__kwdefaults__, code.cells_of(function))


def _outline(body: types.CodeType) -> list[object]:
    constants = [_outline(x) if type(x) is types.CodeType else x for x in body.co_consts]
    return [body.co_code, body.co_names, constants]
