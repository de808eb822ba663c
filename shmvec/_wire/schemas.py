"""A schema packs and unpacks the values of one form (see forms.py).

A schema generates the source of its functions. Straight code is several times faster than walking
the form, and faster than pickle on numpy's types.

A record is the schema's id, followed by fields of a fixed size. If the form has pickled parts,
their pickle comes after the fields as the record's *tail*. The first field is then the number of
bytes that follow that field.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import DTypeLike

from shmvec._types import Array, DType, Function, Namespace
from shmvec._wire.constants import Constants, ConstantWriter, code_of
from shmvec._wire.forms import (
    ANYTHING,
    MEMBER,
    NUMBER,
    OBJECT,
    SCALARS,
    Form,
    Path,
    is_object,
)
from shmvec._wire.serial import Serializer

HEADER = 8  # A record begins with its schema's id.
SIZED_HEADER = struct.Struct("=qq")  # The id, and the number of bytes after this header.
Packer = Callable[[object, int], bool]
"""`pack(value, k)` stores record `k`, or returns False if the value has another form."""
Unpacker = Callable[[bytes | memoryview, int], object]
"""`unpack(memory, offset)` returns a new copy of the value that is stored there."""

_BUILT_IN = frozenset([bool, int, float])
_FRACTIONS = (float, np.float16, np.float32, np.float64)
_NUMBERS = (*_FRACTIONS, *(kind for kind in SCALARS if kind not in _FRACTIONS))
# The globals of the generated functions.
_NAMES = {
    "np": np,
    "Unfit": (struct.error, UnicodeError),
    "is_object": is_object,
    "load": Serializer.load,
    # A NUMBER is stored as a float, with a tag that says which type to convert it back to.
    "tags": {kind: tag for tag, kind in enumerate((*_NUMBERS, type(None)))},
    "makers": (*_NUMBERS, lambda _: None),
}


def _variable(path: Path) -> str:
    """Return the name that the generated code gives to the part at this path."""
    return "_".join(["v", *map(str, path)])


class Schema:
    """Walks a form once, and collects the source from which its functions are compiled."""

    def __init__(self, form: Form) -> None:
        self.form = form
        # The id is a hash of the form, so all workers agree on it without communicating.
        self.id = code_of(repr(form).encode())
        self._names: Namespace = dict(_NAMES)
        self._checks: list[str] = []  # Statements that take the value apart.
        self._codes: list[str] = []  # The struct code of each field.
        self._fields: list[str] = []  # The expression that is packed into each field.
        # For each field of a numpy type: its dtype, and the expression that converts the field.
        self._to_numpy: dict[int, tuple[DTypeLike, str]] = {}
        self._mutables: list[str] = []  # The variables of packed dicts, lists and arrays.
        self._pickled: list[str] = []  # The variables of the parts that are pickled.
        # This expression puts the value together again from its fields.
        self._expression = self._walk(form, ())
        self._keep_identities()
        self.has_tail = bool(self._pickled)
        self._struct = struct.Struct(("=qq" if self.has_tail else "=q") + "".join(self._codes))
        self.size = self._struct.size
        """The size of a record in bytes, not counting its tail."""

    def packer(
        self,
        memory: memoryview,
        start: int,
        stride: int,
        constants: ConstantWriter,
        dump: Callable[[object, tuple[int, ...]], bytes | None],
        store: Callable[[int, bytes], None],
    ) -> Packer:
        """Compile the function that writes record `k` at `start + k * stride` in `memory`.

        `dump` pickles parts, or returns None if they hold an object with one of the given ids.
        `store` writes a record that has a tail, since such a record may not fit its place.
        """
        fields = "".join(f"{field}, " for field in self._fields)
        if self.has_tail:
            length = f"{self.size - SIZED_HEADER.size} + len(tail)"
            last = [f"store(k, pack({self.id}, {length}, {fields}) + tail)"]
        else:
            last = [f"pack_into(memory, {start} + k * {stride}, {self.id}, {fields})"]
        body = [f"    {line}" for line in (*self._checks, *last)]
        return self._compile(
            "v, k",
            ["try:", *body, "except Unfit:", "    return False", "return True"],
            pack=self._struct.pack,
            pack_into=self._struct.pack_into,
            memory=memory,
            constants=constants,
            known_code=constants.codes.get,
            member_code=constants.member_code,
            dump=dump,
            store=store,
        )

    def unpacker(self, constants: Constants) -> Unpacker:
        """Compile the function that reads one record."""
        header = "_, length, " if self.has_tail else "_, "
        lines = [f"{header}{self._parameters} = unpack_from(memory, offset)"]
        lines += [f"f{i} = {conversion}" for i, (_, conversion) in self._to_numpy.items()]
        if self.has_tail:
            tail = f"memory[offset + {self.size} : offset + {SIZED_HEADER.size} + length]"
            lines.append(f"objects = load({tail}, 'a result')")
        lines.append(f"return {self._expression}")
        unpack_from = self._struct.unpack_from
        return self._compile("memory, offset", lines, unpack_from=unpack_from, constants=constants)

    def column_reader(
        self, records: Array, constants: Constants
    ) -> Callable[[], list[object]] | None:
        """Return a function that reads all of `records` at once, or None if that gains nothing.

        `records` is an array with one record in each row. Iterating over one of its columns yields
        numpy's scalars and small arrays far faster than calling their types does.
        """
        if self.has_tail or not self._to_numpy:
            return None
        getters: list[Callable[[], Iterable[object]]] = []
        offset = HEADER
        for i, code in enumerate(self._codes):
            if code.endswith("p"):
                return None
            dtype = np.dtype(self._to_numpy[i][0] if i in self._to_numpy else code)
            if not dtype.itemsize or (code.endswith("s") and not dtype.shape):
                return None  # A column would not yield empty or 0-d arrays.
            content = records[:, offset : offset + dtype.itemsize].view(dtype.base)
            column = content.reshape(len(records), *dtype.shape)
            offset += dtype.itemsize
            if dtype.shape:
                getters.append(functools.partial(map, np.ndarray.copy, column))
            else:
                getters.append(column.__iter__ if i in self._to_numpy else column.tolist)
        build = self._compile(self._parameters, [f"return {self._expression}"], constants=constants)
        return lambda: list(map(build, *[get() for get in getters]))

    @property
    def _parameters(self) -> str:
        return "".join(f"f{i}, " for i in range(len(self._codes)))

    def _compile(self, parameters: str, lines: list[str], **names: object) -> Function:
        scope = {**self._names, **names}
        exec("\n    ".join([f"def function({parameters}):", *lines]), scope)
        function: Function = scope.pop("function")
        return function

    def _walk(self, form: Form, path: Path) -> str:
        """Add the checks and fields of one part, and return the expression that rebuilds it."""
        value = _variable(path)
        if type(form) is not tuple:
            return self._walk_leaf(form, path)
        kind = form[0]
        self._require(f"type({value}) is {self._name(kind)}")
        if kind is str:
            self._require(f"len({value} := {value}.encode()) < {form[1]}")
            return f"{self._field(f'{form[1]}p', value)}.decode()"
        if kind is not tuple:
            self._mutables.append(value)
        if kind is np.ndarray:
            return self._walk_array(form[1], form[2], value)
        if kind is dict:
            return self._walk_dict(form[1], form[2], path)
        return self._walk_sequence(kind, form[2], path)

    def _walk_leaf(self, form: Form, path: Path) -> str:
        value = _variable(path)
        if form is None:
            self._require(f"{value} is None")
            return "None"
        if form in (OBJECT, ANYTHING):
            if form == OBJECT:
                # Without this check, a part that had no form once would be pickled for ever.
                self._require(f"is_object({value}, {path}, constants)")
            self._pickled.append(value)
            return f"objects[{len(self._pickled) - 1}]"
        if form == MEMBER:
            self._require(f"{value}_code := known_code(id({value})) or member_code({value})")
            return f"constants[{self._field('q', f'{value}_code')}]"
        if form == NUMBER:
            self._require(f"({value}_tag := tags.get(type({value}))) is not None")
            self._checks.append(f"if {value} is None: {value} = 0")
            self._require(f"{value}_tag < {len(_FRACTIONS)} or abs(int({value})) <= 2**53")
            return f"makers[{self._field('B', f'{value}_tag')}]({self._field('d', value)})"
        self._require(f"type({value}) is {self._name(form)}")
        if form in _BUILT_IN:
            return self._field(SCALARS[form], value)
        if form is np.bool_:
            conversion = f"{self._name((np.False_, np.True_))}[{{}}]"
        else:
            conversion = f"{self._name(form)}({{}})"
        return self._numpy_field(SCALARS[form], value, form, conversion)

    def _walk_array(self, dtype: DType, shape: tuple[int, ...], value: str) -> str:
        name = self._name(dtype)
        self._require(f"{value}.dtype == {name} and {value}.shape == {shape}")
        code = f"{math.prod(shape) * dtype.itemsize}s"
        conversion = f"np.ndarray({shape}, {name}, {{}}).copy()"
        return self._numpy_field(code, f"{value}.tobytes()", (dtype, shape), conversion)

    def _walk_dict(self, keys: tuple[str, ...], forms: tuple[Form, ...], path: Path) -> str:
        value = _variable(path)
        parts = [_variable((*path, i)) for i in range(len(forms))]
        self._require(f"len({value}) == {len(forms)}")
        self._checks.append(f"[{', '.join(f'{x}_key' for x in parts)}] = {value}")
        for part, key in zip(parts, map(self._name, keys), strict=True):
            # An np.str_ or a StrEnum member equals a str too, and must not come back as one.
            is_equal = f"type({part}_key) is str and {part}_key == {key}"
            self._require(f"{part}_key is {key} or {is_equal}")
        self._checks.append(f"[{', '.join(parts)}] = {value}.values()")
        pairs = zip(keys, self._walk_parts(forms, path), strict=True)
        return "{" + ", ".join(f"{key!r}: {item}" for key, item in pairs) + "}"

    def _walk_sequence(self, kind: type, forms: tuple[Form, ...], path: Path) -> str:
        value = _variable(path)
        parts = [_variable((*path, i)) for i in range(len(forms))]
        self._require(f"len({value}) == {len(forms)}")
        self._checks.append(f"[{', '.join(parts)}] = {value}")
        items = "".join(f"{x}, " for x in self._walk_parts(forms, path))
        return f"[{items}]" if kind is list else f"({items})"

    def _walk_parts(self, forms: tuple[Form, ...], path: Path) -> list[str]:
        return [self._walk(form, (*path, i)) for i, form in enumerate(forms)]

    def _keep_identities(self) -> None:
        """Make the packer refuse a value that holds one object twice, as two copies would arrive.

        For the same reason all pickled parts share one pickle, which must hold no packed part.
        """
        inner = [x for x in self._mutables if x != "v"]
        if len(inner) > 1:
            self._require(f"len({{{', '.join(f'id({x})' for x in inner)}}}) == {len(inner)}")
        if self._pickled:
            parts = "".join(f"{x}, " for x in self._pickled)
            ids = "".join(f"id({x}), " for x in self._mutables)
            self._require(f"tail := dump(({parts}), ({ids}))")

    def _require(self, condition: str) -> None:
        """Make the packer return False unless this condition holds."""
        self._checks.append(f"if not ({condition}): return False")

    def _field(self, code: str, expression: str) -> str:
        """Add a field with this struct code, and return its variable in the unpacker."""
        self._codes.append(code)
        self._fields.append(expression)
        return f"f{len(self._codes) - 1}"

    def _numpy_field(self, code: str, expression: str, dtype: DTypeLike, conversion: str) -> str:
        field = self._field(code, expression)
        self._to_numpy[len(self._codes) - 1] = dtype, conversion.format(field)
        return field

    def _name(self, constant: object) -> str:
        """Add a constant to the globals of the generated code, and return its name there."""
        name = f"c{len(self._names)}"
        self._names[name] = constant
        return name
