"""A value's *form* is its structure and types without its content. A form is one of these:

    None, or a type in SCALARS
    (str, room)                 likewise for bytes and np.str_; the text has under `room` bytes
    (ndarray, dtype, shape)
    (dict, keys, forms)         with text keys; likewise for OrderedDict
    (list, (), forms)           likewise for tuple
    (PAIRS, dict, forms)        with other keys; the forms are of keys and values in turn
    (NAMEDTUPLE, (), forms)
    (RUN, list, scalar type)    any number of scalars of one type; likewise for tuple and ndarray
    (ALIAS, path)               the same object as an earlier part of the value
    MEMBER                      a member of any Enum
    NUMBER                      None, or any scalar that a float holds exactly
    OBJECT                      a value that has none of these forms; it is pickled
    ANYTHING                    any value; it is pickled too

No form holds a class of the user's, so every process can unpickle every form.
"""

from __future__ import annotations

import enum
import itertools
from collections import OrderedDict
from typing import Any

import numpy as np

from shmvec._wire.constants import ConstantWriter

Form = Any
Path = tuple[int, ...]
"""The position of a part within each container around it."""

PAIRS, NAMEDTUPLE, RUN, ALIAS = "pairs", "namedtuple", "run", "alias"
MEMBER, NUMBER, OBJECT, ANYTHING = "member", "number", "object", "anything"
SCALARS: dict[Any, str] = {
    bool: "?", int: "q", float: "d", np.bool_: "?",
    np.float16: "e", np.float32: "f", np.float64: "d",
    np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q",
    np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q",
}  # fmt: skip
TEXTS = (str, np.str_, bytes)
DICTS = (dict, OrderedDict)
_CONTAINERS = (*DICTS, list, tuple, PAIRS, NAMEDTUPLE)
_MAY_HAVE_FORM = (*SCALARS, *TEXTS, dict, list, tuple, np.ndarray, enum.Enum, type(None))
_TEXT_ROOMS = (64, 256)
_MAX_DEPTH = 8
_MAX_KEYS = 256
_MAX_ITEMS = 16  # A longer list is a run, or is pickled.
_MAX_ARRAY_BYTES = 4096
_MAX_PARTS = 2048


class NoFormError(Exception):
    """The value has to be pickled as a whole."""


def form_of(value: Any, constants: ConstantWriter) -> Form:
    """Return the form of a value, or raise `NoFormError`."""
    return _FormFinder(constants).form(value, ())


def is_object(value: Any, path: Path, constants: ConstantWriter) -> bool:
    """Whether the form of this part is OBJECT."""
    if not isinstance(value, _MAY_HAVE_FORM):
        return True
    try:
        return bool(_FormFinder(constants).form(value, path) == OBJECT)
    except NoFormError:
        return False


def has_pickled_part(value: Any, constants: ConstantWriter) -> bool:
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
    """Walks through one value. It remembers the mutable parts that it meets, to find aliases."""

    def __init__(self, constants: ConstantWriter) -> None:
        self._constants = constants
        self._paths: dict[int, Path] = {}
        self._parts = 0

    def form(self, value: Any, path: Path) -> Form:
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise NoFormError
        kind = type(value)
        if value is None:
            return None
        if kind in SCALARS:
            return OBJECT if kind is int and not _fit_64_bits(value, value) else kind
        if kind in TEXTS:
            return _text_form(value)
        if (earlier := self._paths.get(id(value))) is not None:
            if path[: len(earlier)] == earlier:  # The value contains itself.
                raise NoFormError
            return ALIAS, earlier
        if kind in (*DICTS, list, np.ndarray):
            self._paths[id(value)] = path
        form = self._compound_form(value, path) if len(path) < _MAX_DEPTH else OBJECT
        if form == OBJECT:  # Pickle itself notices an object that it meets twice.
            self._paths.pop(id(value), None)
        return form

    def _compound_form(self, value: Any, path: Path) -> Form:
        kind = type(value)
        if kind is np.ndarray:
            fits = value.dtype.kind in "biufc" and value.nbytes <= _MAX_ARRAY_BYTES
            return (kind, value.dtype, value.shape) if fits else OBJECT
        if kind in DICTS and len(value) <= _MAX_KEYS and not getattr(value, "__dict__", None):
            if {str}.issuperset(map(type, value)):
                return kind, tuple(value), self._forms(value.values(), path)
            return PAIRS, kind, self._forms(itertools.chain(*value.items()), path)
        if kind in (tuple, list):
            if len(value) <= _MAX_ITEMS:
                return kind, (), self._forms(value, path)
            item, *others = set(map(type, value))
            if others or item not in SCALARS:
                return OBJECT
            too_large = item is int and not _fit_64_bits(min(value), max(value))
            return OBJECT if too_large else (RUN, kind, item)
        if self._constants.class_code(kind):
            return NAMEDTUPLE, (), self._forms(value, path)
        return MEMBER if self._constants.member_code(value) else OBJECT

    def _forms(self, parts: Any, path: Path) -> tuple[Form, ...]:
        return tuple([self.form(part, (*path, i)) for i, part in enumerate(parts)])


def _fit_64_bits(least: int, most: int) -> bool:
    return least >= -(1 << 63) and most < 1 << 63


def _text_form(text: Any) -> Form:
    try:
        length = len(text if type(text) is bytes else text.encode())
    except UnicodeError:
        return OBJECT
    return next(((type(text), room) for room in _TEXT_ROOMS if length < room), OBJECT)


def outline(form: Form) -> Any:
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
    if a[0] is b[0] and a[0] in TEXTS:
        return a[0], max(a[1], b[1])
    (kind, items), (other_kind, other_items) = _as_run(a), _as_run(b)
    items |= other_items
    if kind is other_kind and len(items) == 1 and items <= SCALARS.keys():
        return RUN, kind, items.pop()
    return ANYTHING


def _as_run(form: Form) -> tuple[Any, set[Form]]:
    """Return the type of a sequence and the forms of its items. Other forms have the type None."""
    if form[0] == RUN:
        return form[1], {form[2]}
    if form[0] in (list, tuple):
        return form[0], set(form[2])
    if form[0] is np.ndarray and len(form[2]) == 1 and form[1].isnative:
        return np.ndarray, {form[1].type}
    return None, {ANYTHING}
