"""A value's *form* is its structure and types without its content. A form is one of these:

    None, or a type in SCALARS
    (str, room)                 the text has under `room` bytes
    (ndarray, dtype, shape)
    (dict, keys, forms)         with text keys
    (list, (), forms)           likewise for tuple
    MEMBER                      a member of any Enum
    NUMBER                      None, or any scalar that a float holds exactly
    OBJECT                      a value that has none of these forms; it is pickled
    ANYTHING                    any value; it is pickled too

No form holds a class of the user's, so every process can unpickle every form.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from shmvec._wire.constants import ConstantWriter

Form = Any
Path = tuple[int, ...]
"""The position of a part within each container around it."""

MEMBER, NUMBER, OBJECT, ANYTHING = "member", "number", "object", "anything"
SCALARS: dict[Any, str] = {
    bool: "?", int: "q", float: "d", np.bool_: "?",
    np.float16: "e", np.float32: "f", np.float64: "d",
    np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q",
    np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q",
}  # fmt: skip
_CONTAINERS = (dict, list, tuple)
_MAY_HAVE_FORM = (*SCALARS, *_CONTAINERS, str, np.ndarray, enum.Enum, type(None))
_TEXT_ROOMS = (64, 256)
_MAX_DEPTH = 8
_MAX_KEYS = 256
_MAX_ITEMS = 16  # A longer list is pickled.
_MAX_ARRAY_BYTES = 4096
_MAX_PARTS = 2048


class NoFormError(Exception):
    """The value has to be pickled as a whole."""


def form_of(value: object, constants: ConstantWriter) -> Form:
    """Return the form of a value, or raise `NoFormError`."""
    return _FormFinder(constants).form(value, ())


def is_object(value: object, path: Path, constants: ConstantWriter) -> bool:
    """Whether the form of this part is OBJECT."""
    if not isinstance(value, _MAY_HAVE_FORM):
        return True
    try:
        return bool(_FormFinder(constants).form(value, path) == OBJECT)
    except NoFormError:
        return False


def has_pickled_part(value: object, constants: ConstantWriter) -> bool:
    """Return whether the value, or anything inside it, has to be pickled."""

    def holds_object(form: Form) -> bool:
        if type(form) is tuple and form[0] in _CONTAINERS:
            return any(map(holds_object, form[2]))
        return bool(form == OBJECT)

    try:
        return holds_object(form_of(value, constants))
    except NoFormError:
        return True


class _FormFinder:
    """Walks through one value. It remembers the mutable parts that it has met."""

    def __init__(self, constants: ConstantWriter) -> None:
        self._constants = constants
        self._mutables: set[int] = set()
        self._parts = 0

    def form(self, value: object, path: Path) -> Form:
        self._parts += 1
        # Only a pickle of the whole value keeps a part that it holds twice as one object.
        if self._parts > _MAX_PARTS or id(value) in self._mutables:
            raise NoFormError
        if value is None:
            return None
        if type(value) is int and not -(1 << 63) <= value < 1 << 63:
            return OBJECT
        if type(value) in SCALARS:
            return type(value)
        if type(value) is str:
            return _text_form(value)
        if type(value) in (dict, list, np.ndarray):
            self._mutables.add(id(value))
        form = self._compound_form(value, path) if len(path) < _MAX_DEPTH else OBJECT
        if form == OBJECT:  # Pickle itself notices an object that it meets twice.
            self._mutables.discard(id(value))
        return form

    def _compound_form(self, value: object, path: Path) -> Form:
        if type(value) is np.ndarray:
            fits = value.dtype.kind in "biufc" and value.nbytes <= _MAX_ARRAY_BYTES
            return (np.ndarray, value.dtype, value.shape) if fits else OBJECT
        if type(value) is dict and len(value) <= _MAX_KEYS and {str}.issuperset(map(type, value)):
            return dict, tuple(value), self._forms(value.values(), path)
        if (type(value) is tuple or type(value) is list) and len(value) <= _MAX_ITEMS:
            return type(value), (), self._forms(value, path)
        return MEMBER if self._constants.member_code(value) else OBJECT

    def _forms(self, parts: Iterable[object], path: Path) -> tuple[Form, ...]:
        return tuple([self.form(part, (*path, i)) for i, part in enumerate(parts)])


def _text_form(text: str) -> Form:
    try:
        length = len(text.encode())
    except UnicodeError:
        return OBJECT
    return next(((str, room) for room in _TEXT_ROOMS if length < room), OBJECT)


def outline(form: Form) -> Hashable:
    """Return the kind, keys and length of a form's outermost container, or None if it has none.

    `widen` keeps that container only if both forms have the same outline.
    """
    if type(form) is tuple and form[0] in _CONTAINERS:
        return form[0], form[1], len(form[2])
    return None


def widen(a: Form, b: Form) -> Form:
    """Return a form that fits the values of both. Only the parts that differ become slower."""
    if a == b:
        return a
    if all(x is None or x == NUMBER or x in SCALARS for x in (a, b)):
        return NUMBER
    if type(a) is not tuple or type(b) is not tuple:
        return ANYTHING
    if outline(a) is not None and outline(a) == outline(b):
        return a[0], a[1], tuple(map(widen, a[2], b[2]))
    if a[0] is b[0] is str:
        return str, max(a[1], b[1])
    return ANYTHING
