"""Infos as fixed records in shared memory, with every type kept.

A value's *form* is its structure and types without its numbers. A worker announces each form once,
and from then on writes only the form's id and the packed numbers. An id is a hash of the form, so
all workers agree on it without talking. Leaves that aren't numeric are pickled beside the record.
"""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec._transport.layout import Array
from shmvec._transport.ring import RECORD_BYTES, Lane, Ring
from shmvec._transport.serial import Serializer

Form = Any
"""A scalar type; `object`; (ndarray, dtype, shape); or (dict, tuple or list, keys, forms)."""

SCALARS: dict[type, str] = {
    bool: "?", int: "q", float: "d", np.bool_: "?",
    np.float16: "e", np.float32: "f", np.float64: "d",
    np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q",
    np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q",
}  # fmt: skip
_MAX_FORMS = 512  # An env that never repeats a form gains nothing from announcing them.
_MAX_DEPTH = 8
_MAX_ITEMS = 16  # Longer lists pickle faster than they flatten.


def _flatten(value: Any, numbers: list[Any], objects: list[Any], depth: int = 0) -> Form:
    kind = type(value)
    if kind in SCALARS:
        numbers.append(value)
        return kind
    if kind is np.ndarray:
        if value.dtype.kind in "biufc" and value.nbytes <= RECORD_BYTES:
            numbers.append(value.tobytes())
            return kind, value.dtype, value.shape
    elif depth < _MAX_DEPTH and (
        kind is dict or (kind in (tuple, list) and len(value) <= _MAX_ITEMS)
    ):
        keys, items = (tuple(value), value.values()) if kind is dict else ((), value)
        if _STR.issuperset(map(type, keys)):
            forms = tuple(map(type, items))
            if _SCALAR_TYPES.issuperset(forms):
                numbers += items
                return kind, keys, forms
            return kind, keys, tuple([_flatten(x, numbers, objects, depth + 1) for x in items])
    objects.append(value)
    return object


_STR, _SCALAR_TYPES = frozenset([str]), frozenset(SCALARS)


class Schema:
    """How to pack and unpack the values of one form."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.id = int.from_bytes(
            hashlib.blake2b(repr(form).encode(), digest_size=7).digest(), "big"
        )
        self.objects = 0
        self.is_flat = type(form) is tuple and form[0] is dict and _SCALAR_TYPES.issuperset(form[2])
        self._codes: list[str] = []
        self._names: dict[str, Any] = {"frombuffer": np.frombuffer}
        source = self._source(form)
        self.struct = struct.Struct("=" + "".join(self._codes))
        # Generated for speed: one dict display is several times faster than walking the form.
        self.build: Callable[[Any, Any], Any] = eval(f"lambda n, o: {source}", self._names)

    def _source(self, form: Form) -> str:
        if form is object:
            self.objects += 1
            return f"o[{self.objects - 1}]"
        number, name = f"n[{len(self._codes)}]", f"t{len(self._codes)}"
        if not isinstance(form, tuple):
            self._codes.append(SCALARS[form])
            self._names[name] = form
            return number if form in (bool, int, float) else f"{name}({number})"
        if form[0] is np.ndarray:
            _, self._names[name], shape = form
            self._codes.append(f"{math.prod(shape) * form[1].itemsize}s")
            return f"frombuffer({number}, {name}).reshape({shape}).copy()"
        kind, keys, forms = form
        items = [self._source(sub) for sub in forms]
        if kind is dict:
            return "{" + ", ".join(f"{k!r}: {x}" for k, x in zip(keys, items, strict=True)) + "}"
        return ("[{}]" if kind is list else "({})").format("".join(f"{x}, " for x in items))


class RecordWriter:
    """A worker's side. `forms` and `pickles` collect what must go with the next reply."""

    def __init__(
        self,
        ring: Ring,
        serializer: Serializer,
        forms: list[Form],
        pickles: dict[tuple[int, int], bytes],
    ) -> None:
        self._ids, self._records = ring.schema_ids.reshape(-1).data, ring.records.reshape(-1).data
        self._count, self._serializer = ring.spec.num_envs, serializer
        self._forms, self._pickles = forms, pickles
        self._schemas: dict[Form, Schema] = {}
        self._flat: dict[Any, Schema] = {}  # By a key that is quicker to make than the form.

    def write(self, lane: int, env: int, value: Any) -> None:
        key: Any = None
        items: Any
        if type(value) is dict:
            items = value.values()
            key = (*value, *map(type, items))
        elif type(value) is np.ndarray and value.nbytes <= RECORD_BYTES:
            key, items = (value.dtype, value.shape), (value.tobytes(),)
        index = lane * self._count + env
        if schema := self._flat.get(key):
            try:
                schema.struct.pack_into(self._records, index * RECORD_BYTES, *items)
            except struct.error:
                pass
            else:
                self._ids[index] = schema.id
                return
        numbers: list[Any] = []
        objects: list[Any] = []
        form = _flatten(value, numbers, objects)
        schema = self._schemas.get(form) or self._announce(form)
        if (
            key is not None
            and schema.form is not object
            and (schema.is_flat or form[0] is np.ndarray)
        ):
            self._flat[key] = schema
        try:
            schema.struct.pack_into(self._records, index * RECORD_BYTES, *numbers)
        except struct.error:  # An int beyond 64 bits, or a form that got no schema of its own.
            schema = self._announce(object)
        if schema.objects:
            objects = [value] if schema.form is object else objects
            what = _LANE_NAMES[lane]
            self._pickles[lane, env] = self._serializer.dump_result(objects, what, value)
        self._ids[index] = schema.id

    def _announce(self, form: Form) -> Schema:
        if len(self._schemas) >= _MAX_FORMS:
            form = object
        if form not in self._schemas:
            schema = Schema(form)
            fits = schema.struct.size <= RECORD_BYTES
            self._schemas[form] = schema if fits else self._announce(object)
            if fits:
                self._forms.append(form)
        return self._schemas[form]


_LANE_NAMES: dict[int, str] = {
    Lane.INFO: "info",
    Lane.RESET_INFO: "info",
    Lane.FINAL: "observation",
    Lane.MASK: "action_masks()",
}


class RecordReader:
    """The trainer's side. A record can be read until its env's next request."""

    def __init__(self, ring: Ring, serializer: Serializer) -> None:
        self._ids, self._records = ring.schema_ids.reshape(-1).data, ring.records.reshape(-1).data
        self._count, self._serializer = ring.spec.num_envs, serializer
        self.schemas: dict[int, Schema] = {}
        self.pickles: dict[tuple[int, int], bytes] = {}
        self._table = ring.records
        self._readers: dict[tuple[int, int], Callable[[], list[Any] | None]] = {}

    def learn(self, forms: list[Form], pickles: dict[tuple[int, int], bytes]) -> None:
        for schema in map(Schema, forms):
            self.schemas.setdefault(schema.id, schema)
        self.pickles.update(pickles)

    def read(self, lane: int, env: int) -> Any:
        index = lane * self._count + env
        schema = self.schemas[self._ids[index]]
        numbers = schema.struct.unpack_from(self._records, index * RECORD_BYTES)
        return schema.build(numbers, schema.objects and self.objects(lane, env))

    def read_all(self, lane: int) -> list[Any] | None:
        """Every env's record, a column at a time, if all have one form and that is a simple one."""
        ids = self._ids[lane * self._count : (lane + 1) * self._count].tolist()
        if not ids[0] or ids.count(ids[0]) < len(ids):
            return None
        if (lane, ids[0]) not in self._readers:
            self._readers[lane, ids[0]] = _column_reader(self.schemas[ids[0]], self._table[lane])
        return self._readers[lane, ids[0]]()

    def objects(self, lane: int, env: int) -> Any:
        return self._serializer.load(self.pickles[lane, env], f"env {env}: a result", env)


def _column_reader(schema: Schema, records: Array) -> Callable[[], list[Any] | None]:
    form, rows = schema.form, records[:, : schema.struct.size]
    if schema.is_flat and form[1]:
        table = rows.view(np.dtype([("", kind) for kind in form[2]]))[:, 0]
        columns = [table[name] for name in table.dtype.names or ()]
        getters = [
            x.tolist if kind in (bool, int, float) else x.__iter__
            for x, kind in zip(columns, form[2], strict=True)
        ]
        names = [f"v{i}" for i in range(len(columns))]
        entries = ", ".join(f"{key!r}: {name}" for key, name in zip(form[1], names, strict=True))
        build = eval(f"lambda {', '.join(names)}: {{{entries}}}")
        return lambda: list(map(build, *[get() for get in getters]))
    if type(form) is tuple and form[0] is np.ndarray and form[2] and all(form[2]):
        arrays = rows.view(form[1]).reshape(len(rows), *form[2])
        return lambda: list(arrays.copy())
    return lambda: None
