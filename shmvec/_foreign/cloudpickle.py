"""All that shmvec uses of cloudpickle's private names.

cloudpickle sends a class of the script by value, with a random id. It keeps tables of those ids, so
that a class which arrives again is the same class.
"""

from __future__ import annotations

import contextlib
import importlib
import types
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import cloudpickle.cloudpickle

Table = MutableMapping[str, type]
VARIABLES = vars(cloudpickle.cloudpickle)
TABLE = "_DYNAMIC_CLASS_TRACKER_BY_ID"
"""The name of the table of classes by their ids. Each scope of a worker puts its own there."""
IDS: MutableMapping[type, str] = VARIABLES["_DYNAMIC_CLASS_TRACKER_BY_CLASS"]

# A pickle calls these functions of cloudpickle's to rebuild a class or a function.
MAKE_CLASS = "_make_skeleton_class", "_make_skeleton_enum"
FILL_CLASS = "_class_setstate"
MAKE_FUNCTION = "_make_function"
FILL_FUNCTION = "_function_setstate"


def by_id() -> Table:
    table: Table = VARIABLES[TABLE]
    return table


@contextlib.contextmanager
def new_classes() -> Iterator[None]:
    """Give whatever is unpickled in this block its own copy of the script's classes."""
    known = VARIABLES[TABLE]
    VARIABLES[TABLE] = weakref.WeakValueDictionary()
    try:
        yield
    finally:
        VARIABLES[TABLE] = known


def give_id(kind: type) -> None:
    """Give a class its id now, so that a fork recognises the class if it is later sent by value."""
    VARIABLES["_get_or_create_tracker_id"](kind)


def settle_annotations(function: types.FunctionType) -> None:
    """cloudpickle evaluates annotations. Those that only a type checker knows become text."""
    try:
        _ = function.__annotations__
    except NameError:
        library = importlib.import_module("annotationlib")
        function.__annotations__ = library.get_annotations(function, format=library.Format.STRING)


def keep_qualified_name(value: object, reduced: Any) -> object:
    """Add `__qualname__` to what cloudpickle has reduced a class to, as it would leave that out.

    A nested or local class would then be taken for a top-level one on its way back to the trainer.
    """
    if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
        attributes, _slots = reduced[2]
        attributes["__qualname__"] = value.__qualname__
    return reduced
