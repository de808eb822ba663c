"""Infos and the like as records in shared memory, with every type kept.

A worker announces each form once, with a reply, and from then on writes only its schema's id and
the packed content. A value that has no form, or a new one every time, is pickled into its record,
and goes with the reply if it is too large for that.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any

from shmvec._memory.forms import Form, NoFormError, Schema, form_of
from shmvec._memory.ring import Record, Ring, RingSpec
from shmvec._memory.serial import Serializer

EMPTY, PICKLED, SPILLED = range(3)  # Ids that no schema has.
_PICKLE_HEADER = struct.Struct("=qq")  # The id and the length.
_FREE_FORMS = 8  # So many get a schema at first sight. Later ones must recur.
_SIGHTINGS = 8
_MAX_FORMS = 256
_REST = 64

Spills = dict[int, bytes]
"""Pickles that fit no record, by their record's offset."""


def _unfit(_value: Any, _k: int) -> bool:
    return False


class RecordWriter:
    """A worker's side, for one kind of record. Its rows are numbered `k` from 0."""

    def __init__(
        self,
        ring: Ring,
        kind: Record,
        rows: range,
        serializer: Serializer,
        new_forms: list[Form],
        spills: Spills,
    ) -> None:
        """`new_forms` and `spills` collect what must go with the next reply."""
        self._memory = ring.records.reshape(-1).data
        self._stride = ring.spec.record_bytes
        self._start = ring.spec.record_offset(kind, rows.start)
        self._what = "info" if kind <= Record.RESET_INFO else "observation"
        self._serializer = serializer
        self._new_forms = new_forms
        self._spills = spills
        self.packers: list[Callable[[Any, int], bool]] = [_unfit] * len(rows)
        """What served each row last. Where that says False, call `write_other`."""
        self.longest = _PICKLE_HEADER.size
        """The most bytes that a record has had."""
        self._known: dict[Form, Callable[[Any, int], bool]] = {}
        self._sightings: dict[int, int] = {}
        self._misses = [0] * len(rows)

    def write(self, k: int, value: Any) -> None:
        if not self.packers[k](value, k):
            self.write_other(k, value)

    def write_other(self, k: int, value: Any) -> None:
        # A row that keeps missing is seldom tried, so it costs just its pickle.
        misses = self._misses[k] = self._misses[k] + 1
        if misses <= _SIGHTINGS or misses % _REST == 0:
            pack = self._packer_for(value)
            if pack(value, k):
                self.packers[k] = pack
                self._misses[k] = 0
                return
        data = self._serializer.dump_result(value, self._what)
        offset = self._start + k * self._stride
        begin = offset + _PICKLE_HEADER.size
        if _PICKLE_HEADER.size + len(data) <= self._stride:
            self._memory[begin : begin + len(data)] = data
            self.longest = max(self.longest, _PICKLE_HEADER.size + len(data))
            _PICKLE_HEADER.pack_into(self._memory, offset, PICKLED, len(data))
        else:
            self._spills[offset] = data
            _PICKLE_HEADER.pack_into(self._memory, offset, SPILLED, 0)

    def erase(self, k: int) -> None:
        _PICKLE_HEADER.pack_into(self._memory, self._start + k * self._stride, EMPTY, 0)

    def _packer_for(self, value: Any) -> Callable[[Any, int], bool]:
        try:
            form = form_of(value)
        except NoFormError:
            return _unfit
        if form not in self._known and self._deserves_schema(form):
            schema = Schema(form)
            if schema.size > self._stride:
                self._known[form] = _unfit
            else:
                self._new_forms.append(form)
                self.longest = max(self.longest, schema.size)
                self._known[form] = schema.packer(self._memory, self._start, self._stride)
        return self._known.get(form, _unfit)

    def _deserves_schema(self, form: Form) -> bool:
        """Making one costs as much as a hundred pickles."""
        if len(self._known) < _FREE_FORMS:
            return True
        if len(self._sightings) > _MAX_FORMS:
            self._sightings.clear()
        key = hash(form)
        seen = self._sightings[key] = self._sightings.get(key, 0) + 1
        return seen >= _SIGHTINGS * len(self.packers) and len(self._known) < _MAX_FORMS


class RecordReader:
    """The trainer's side. A record can be read until its env's next step or reset."""

    def __init__(self, ring: Ring) -> None:
        self._memory = memory = ring.records.reshape(-1).data
        self._words = memory.cast("q")
        spec = ring.spec
        self._stride = spec.record_bytes
        self.ids = ring.records[:, :, :8].view("q")[:, :, 0]
        """By kind and row."""
        self.schemas: dict[int, Schema] = {}
        self._infos = ring.records[Record.INFO]
        self._column_readers: dict[tuple[int, int], Callable[[], list[Any]]] = {}
        self._spills: Spills = {}
        self._unpackers: dict[int, Callable[[Any, int], Any]] = {
            PICKLED: functools.partial(_unpickle, self._spills, spec),
            SPILLED: functools.partial(_unpickle, self._spills, spec),
        }
        self.decode = functools.partial(_decode, self._unpackers)
        """Reads copies of records, at any later time."""
        size = spec.rows * self._stride
        self._offsets = [range(kind * size, (kind + 1) * size, self._stride) for kind in Record]

    def learn(self, forms: list[Form], spills: Spills) -> None:
        for schema in map(Schema, forms):
            if schema.id not in self.schemas:
                self._unpackers[schema.id] = schema.unpacker()
                if reader := schema.column_reader(self._infos):
                    self._column_readers[Record.INFO, schema.id] = reader
                self.schemas[schema.id] = schema
        self._spills.update(spills)

    def read(self, kind: int, row: int) -> Any:
        offset = self._offsets[kind][row]
        return self._unpackers[self._words[offset >> 3]](self._memory, offset)

    def read_all(self, kind: int) -> list[Any]:
        if self._column_readers:
            ids = self.ids[kind].tolist()
            if (kind, ids[0]) in self._column_readers and ids.count(ids[0]) == len(ids):
                return self._column_readers[kind, ids[0]]()
        unpackers, words, memory = self._unpackers, self._words, self._memory
        return [unpackers[words[offset >> 3]](memory, offset) for offset in self._offsets[kind]]

    def is_self_contained(self, kind: int, row: int) -> bool:
        """Whether it can be read although its worker never replied."""
        found = self.ids[kind, row]
        return bool(found == PICKLED or found in self.schemas)

    def export(self, rows: list[int]) -> dict[int, bytes]:
        """These rows' records by offset, for `store` in another ring of the same shape."""
        records = {}
        for kind, k in zip(*self.ids[:, rows].nonzero(), strict=True):
            offset = self._offsets[kind][rows[k]]
            found, length = _PICKLE_HEADER.unpack_from(self._memory, offset)
            size = _PICKLE_HEADER.size + (length if found == PICKLED else 0)
            size = self.schemas[found].size if found in self.schemas else size
            records[offset] = self._memory[offset : offset + size].tobytes()
        return records

    def store(self, rows: list[int], records: dict[int, bytes]) -> None:
        self.ids[:, rows] = EMPTY
        for offset, data in records.items():
            self._memory[offset : offset + len(data)] = data


def _decode(unpackers: dict[int, Any], data: bytes, count: int, spills: Any) -> list[Any]:
    values, header = [], _PICKLE_HEADER.unpack_from
    for offset in range(0, len(data), len(data) // count):
        found, length = header(data, offset)
        if found > SPILLED:
            values.append(unpackers[found](data, offset))
        else:
            begin = offset + _PICKLE_HEADER.size
            pickled = data[begin : begin + length] if found == PICKLED else spills[len(values)]
            values.append(Serializer.load(pickled, "a result"))
    return values


def _unpickle(spills: Spills, spec: RingSpec, memory: memoryview, offset: int) -> Any:
    found, length = _PICKLE_HEADER.unpack_from(memory, offset)
    begin = offset + _PICKLE_HEADER.size
    data = memory[begin : begin + length] if found == PICKLED else spills[offset]
    env = offset // spec.record_bytes % spec.rows // spec.width
    return Serializer.load(data, f"env {env}: a result", env)
