"""A value's *form* is its structure and types without its content.

A schema packs and unpacks the values of one form. Its two functions are generated, since straight
code is several times faster than walking the form, and faster than pickle on numpy's types.
"""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

Form = Any
"""None; a scalar type; (str, room); (ndarray, dtype, shape); (dict, tuple or list, keys, forms)."""

HEADER = 8  # A record begins with its schema's id.
SCALARS: dict[type, str] = {
    bool: "?", int: "q", float: "d", np.bool_: "?",
    np.float16: "e", np.float32: "f", np.float64: "d",
    np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q",
    np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q",
}  # fmt: skip
_BUILT_IN = frozenset([bool, int, float])
_TEXT_ROOMS = (64, 256)
_MAX_DEPTH = 8
_MAX_KEYS = 256
_MAX_ITEMS = 16  # Longer lists pickle faster than they flatten.


class NoFormError(Exception):
    """The value has to be pickled."""


def form_of(value: Any, depth: int = 0) -> Form:
    kind = type(value)
    if kind in SCALARS:
        return kind
    if value is None:
        return None
    if kind is str:
        length = len(value.encode(errors="surrogatepass"))
        for room in _TEXT_ROOMS:
            if length < room:
                return str, room
    elif kind is np.ndarray:
        if value.dtype.kind in "biufc":
            return kind, value.dtype, value.shape
    elif depth < _MAX_DEPTH:
        if kind is dict and len(value) <= _MAX_KEYS and {str}.issuperset(map(type, value)):
            return kind, tuple(value), tuple([form_of(x, depth + 1) for x in value.values()])
        if kind in (tuple, list) and len(value) <= _MAX_ITEMS:
            return kind, (), tuple([form_of(x, depth + 1) for x in value])
    raise NoFormError


class Schema:
    def __init__(self, form: Form) -> None:
        self.form = form
        # A hash, so that all workers agree on it without talking.
        digest = hashlib.blake2b(repr(form).encode(), digest_size=7).digest()
        self.id = int.from_bytes(digest, "big") | 1 << 56
        self._names: dict[str, Any] = {"np": np, "Unfit": (struct.error, UnicodeError)}
        self._codes: list[str] = []
        self._checks: list[str] = []  # Statements that take the value apart.
        self._fields: list[str] = []  # Expressions for what is packed.
        self._display = self._walk(form, "v")  # An expression that puts it together again.
        self._struct = struct.Struct("=q" + "".join(self._codes))
        self.size = self._struct.size

    def packer(self, memory: memoryview, start: int, stride: int) -> Callable[[Any, int], bool]:
        """`pack(value, k)` stores record `k`, or returns False if the value has another form."""
        fields = ", ".join([str(self.id), *self._fields])
        return self._compile(
            "v, k",
            [
                "try:",
                *(f"    {check}" for check in self._checks),
                f"    pack_into(memory, {start} + k * {stride}, {fields})",
                "except Unfit:",
                "    return False",
                "return True",
            ],
            pack_into=self._struct.pack_into,
            memory=memory,
        )

    def unpacker(self) -> Callable[[Any, int], Any]:
        """`unpack(memory, offset)` gives a new value."""
        fields = "".join(f"f{i}, " for i in range(len(self._codes)))
        lines = [f"_, {fields} = unpack_from(memory, offset)", f"return {self._display}"]
        return self._compile("memory, offset", lines, unpack_from=self._struct.unpack_from)

    def column_reader(self, records: Any) -> Callable[[], list[Any]] | None:
        """For a flat dict with numpy's scalars, which an array yields far faster than their types
        make them: a function that reads all of `records`, an array with a row for each.
        """
        if type(self.form) is not tuple or self.form[0] is not dict:
            return None
        _, keys, forms = self.form
        if not all(form in SCALARS for form in forms) or _BUILT_IN.issuperset(forms):
            return None
        table = records[:, HEADER : self.size].view(np.dtype([("", form) for form in forms]))[:, 0]
        columns = [table[name] for name in table.dtype.names]
        values = [f"v{i}" for i in range(len(keys))]
        entries = ", ".join(f"{key!r}: {value}" for key, value in zip(keys, values, strict=True))
        build = self._compile(", ".join(values), [f"return {{{entries}}}"])
        pairs = zip(columns, forms, strict=True)
        getters = [x.tolist if form in _BUILT_IN else x.__iter__ for x, form in pairs]
        return lambda: list(map(build, *[get() for get in getters]))

    def _compile(self, parameters: str, lines: list[str], **names: Any) -> Callable[..., Any]:
        scope = {**self._names, **names}
        exec("\n    ".join([f"def function({parameters}):", *lines]), scope)
        function: Callable[..., Any] = scope.pop("function")
        return function

    def _walk(self, form: Form, value: str) -> str:
        if form is None:
            self._require(f"{value} is None")
            return "None"
        kind = form[0] if type(form) is tuple else form
        self._require(f"type({value}) is {self._name(kind)}")
        if kind in SCALARS:
            field = self._field(SCALARS[kind], value)
            return field if kind in _BUILT_IN else f"{self._name(kind)}({field})"
        if kind is str:
            self._require(f"len({value} := {value}.encode()) < {form[1]}")
            return f"{self._field(f'{form[1]}p', value)}.decode()"
        if kind is np.ndarray:
            dtype, shape = self._name(form[1]), form[2]
            self._require(f"{value}.dtype == {dtype} and {value}.shape == {shape}")
            field = self._field(f"{math.prod(shape) * form[1].itemsize}s", f"{value}.tobytes()")
            return f"np.ndarray({shape}, {dtype}, {field}).copy()"
        return self._walk_container(kind, form[1], form[2], value)

    def _walk_container(self, kind: type, keys: Any, forms: Any, value: str) -> str:
        parts = [f"{value}_{i}" for i in range(len(forms))]
        if kind is dict:
            self._require(f"[*{value}] == {self._name(list(keys))}")
            self._checks.append(f"[{', '.join(parts)}] = {value}.values()")
        else:
            self._require(f"len({value}) == {len(forms)}")
            self._checks.append(f"[{', '.join(parts)}] = {value}")
        items = [self._walk(form, part) for form, part in zip(forms, parts, strict=True)]
        if kind is dict:
            return "{" + ", ".join(f"{k!r}: {x}" for k, x in zip(keys, items, strict=True)) + "}"
        return ("[{}]" if kind is list else "({})").format("".join(f"{x}, " for x in items))

    def _require(self, condition: str) -> None:
        self._checks.append(f"if not ({condition}): return False")

    def _field(self, code: str, expression: str) -> str:
        self._codes.append(code)
        self._fields.append(expression)
        return f"f{len(self._codes) - 1}"

    def _name(self, constant: Any) -> str:
        name = f"c{len(self._names)}"
        self._names[name] = constant
        return name
