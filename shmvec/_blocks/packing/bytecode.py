"""What a function's code names. Bytecode is read, since a notebook's source may be gone."""

from __future__ import annotations

import builtins
import dataclasses
import dis
import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_STORE = ("STORE_ATTR", "DELETE_ATTR")
_NOISE = ("EXTENDED_ARG", "PUSH_NULL", "NOP", "NOT_TAKEN")
MISSING = object()


class Root(enum.Enum):
    GLOBAL = enum.auto()
    CELL = enum.auto()
    """A variable of an enclosing function."""
    LOCAL = enum.auto()
    RESULT = enum.auto()
    """Of a call."""
    IMPORT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Use:
    """A name, and the attributes that are taken from it in a row."""

    root: Root
    name: str
    attributes: tuple[str, ...] = ()
    stores: str | None = None
    """The attribute that is then assigned; "" if the name itself is."""
    key: Any = None
    """A constant that follows, as in `table["key"]`."""
    stores_item: bool = False
    """An item of it may then be assigned."""


@functools.lru_cache(maxsize=4096)
def uses(code: types.CodeType) -> tuple[Use, ...]:
    return tuple(_uses(code, frozenset(code.co_freevars)))


def _uses(code: types.CodeType, cells: frozenset[str]) -> Iterator[Use]:
    steps = [x for x in dis.get_instructions(code) if x.opname not in _NOISE]
    for i, step in enumerate(steps):
        operation, argument = step.opname, step.argval
        if isinstance(argument, types.CodeType):
            yield from _uses(argument, cells.intersection(argument.co_freevars))
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            yield Use(Root.GLOBAL, argument, stores="")
        elif operation in ("STORE_DEREF", "DELETE_DEREF") and argument in cells:
            yield Use(Root.CELL, argument, stores="")
        elif operation == "IMPORT_NAME":
            for name in steps[i - 1].argval or ("",):
                yield Use(Root.IMPORT, argument, (name,) if name else ())
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield _follow(Root.GLOBAL, argument, steps, i + 1)
        elif operation == "LOAD_DEREF" and argument in cells:
            yield _follow(Root.CELL, argument, steps, i + 1)
        elif operation == "LOAD_DEREF" or "LOAD_FAST" in operation:
            name = argument[-1] if isinstance(argument, tuple) else argument
            yield _follow(Root.LOCAL, name, steps, i + 1)
        elif operation.startswith("CALL"):
            yield _follow(Root.RESULT, "", steps, i + 1)
        elif operation.startswith("BINARY_"):  # An item of something.
            yield _follow(Root.LOCAL, "", steps, i + 1)


def _follow(root: Root, name: str, steps: list[dis.Instruction], i: int) -> Use:
    attributes = []
    while steps[i].opname in _ATTRIBUTE:
        attributes.append(steps[i].argval)
        i += 1
    step, stores = steps[i], None
    if step.opname in _STORE:
        stores = step.argval
    elif step.opname in ("COPY", "DUP_TOP") and steps[i + 1].opname == "LOAD_ATTR":  # `x.a += 1`
        stores = steps[i + 1].argval
    key = step.argval if step.opname == "LOAD_CONST" else None
    index = ("LOAD_", "BUILD_SLICE", "BUILD_TUPLE")
    after_index = next(x.opname for x in steps[i:] if not x.opname.startswith(index))
    stores_item = after_index in ("STORE_SUBSCR", "STORE_SLICE", "COPY", "DUP_TOP_TWO")
    key = key if isinstance(key, str) else None
    return Use(root, name, tuple(attributes), stores, key, stores_item)


def resolve(function: types.FunctionType, use: Use) -> tuple[Any, str, tuple[str, ...]]:
    """The object that a global or cell leads to through modules and classes, the dotted name of
    that way, and the attributes that are left.
    """
    if use.root is Root.CELL:
        value = cell_value(cell_of(function, use.name))
    else:
        value = function.__globals__.get(use.name, getattr(builtins, use.name, MISSING))
    name, rest = use.name, use.attributes
    while rest and isinstance(value, types.ModuleType | type) and hasattr(value, rest[0]):
        name = f"{value.__name__ if isinstance(value, types.ModuleType) else name}.{rest[0]}"
        value, rest = getattr(value, rest[0]), rest[1:]
    return value, name, rest


def cell_of(function: types.FunctionType, name: str) -> types.CellType:
    assert function.__closure__ is not None
    return function.__closure__[function.__code__.co_freevars.index(name)]


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def defaults_of(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
