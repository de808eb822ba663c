"""Passes infos and similar values from a worker to the trainer, with every type kept.

Each value is stored as a *record*, in a fixed place in shared memory. The first time that a worker
meets a form (see forms.py), it announces the form in its reply. From then on it writes only the id
of that form's schema (see schemas.py) and the packed content. A value that has no form, or a new
form every time, is pickled into its record. A record that is too large for its place *spills*: it
is sent with the reply instead.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

from shmvec._wire.constants import Constants, ConstantWriter, UnannouncedError
from shmvec._wire.forms import ANYTHING, OBJECT, Form, NoFormError, form_of, outline, widen
from shmvec._wire.ring import Record, Ring
from shmvec._wire.schemas import SIZED_HEADER, Packer, Schema, Unpacker
from shmvec._wire.serial import Serializer
from shmvec.errors import SerializationError

EMPTY, PICKLED, SPILLED = range(3)  # These record ids belong to no schema.
_FREE_FORMS = 8  # This many forms get a schema at first sight. Later forms must recur first.
# A later form gets a schema once it has been seen this many times for each row.
_SIGHTINGS = 8
_MAX_FORMS = 256
_RETRY_EVERY = 64  # A row whose values fit no schema is examined once in this many writes.
_VARIANTS = 4  # This many forms of one outline get a schema each. Later ones share a wider one.
_RECENT = 6  # This many recent packers are tried before a value's form is worked out.

Spills = dict[int, bytes]
"""The records that are too large for their place, keyed by the offset of that place."""


def _unfit(_value: object, _k: int) -> bool:
    """A packer that refuses every value."""
    return False


class RecordWriter:
    """Writes one kind of record in a worker. `k` counts the worker's rows from 0."""

    def __init__(
        self,
        ring: Ring,
        kind: Record,
        rows: range,
        serializer: Serializer,
        new_forms: list[Form],
        spills: Spills,
    ) -> None:
        """The writer adds to `new_forms` and `spills` what must be sent with the next reply.

        `new_forms` also receives the pickles of new constants, as bytes.
        """
        self._memory = ring.records.reshape(-1).data
        self._stride = ring.spec.record_bytes
        self._start = ring.spec.record_offset(kind, rows.start)
        self._what = "info" if kind <= Record.RESET_INFO else "observation"
        self._serializer = serializer
        self._new_forms = new_forms
        self._spills = spills
        self.packers: list[Packer] = [_unfit] * len(rows)
        """The packer that each row used last. If it returns False, call `write_other`."""
        self.longest = SIZED_HEADER.size
        """The size in bytes of the longest record that this writer has stored in its place."""
        self._constants = ConstantWriter(serializer, new_forms, len(rows))
        self._known: dict[Form, Packer] = {}
        self._recent: collections.deque[Packer] = collections.deque(maxlen=_RECENT)
        # The number of schemas that each outline has.
        self._variants: collections.Counter[Hashable] = collections.Counter()
        # For each outline, a form that covers every form seen with that outline.
        self._widest: dict[Hashable, Form] = {}
        self._sightings: dict[int, int] = {}
        self._misses = [0] * len(rows)

    def write(self, k: int, value: object) -> None:
        if not self.packers[k](value, k):
            self.write_other(k, value)

    def write_other(self, k: int, value: object) -> None:
        """Write a value that the row's latest packer has refused, with another packer or pickle."""
        tried = self.packers[k]
        for pack in self._recent:
            if pack is not tried and pack(value, k):
                self.packers[k] = pack
                self._misses[k] = 0
                return
        # Working out a form is slow. So it is seldom done for a row whose values keep fitting no
        # schema, and such a row costs little more than its pickle.
        misses = self._misses[k] + 1
        self._misses[k] = misses
        if misses <= _SIGHTINGS or misses % _RETRY_EVERY == 0:
            pack = self._packer_for(value)
            if pack(value, k):
                self.packers[k] = pack
                self._misses[k] = 0
                self._recent.appendleft(pack)
                return
        self.write_pickled(k, value)

    def write_pickled(self, k: int, value: object) -> None:
        """Write a value as a pickle, which can be read even if the worker never replies."""
        data = self._serializer.dump_result(value, self._what)
        self._store(k, SIZED_HEADER.pack(PICKLED, len(data)) + data)

    def erase(self, k: int) -> None:
        SIZED_HEADER.pack_into(self._memory, self._start + k * self._stride, EMPTY, 0)

    def _store(self, k: int, record: bytes) -> None:
        offset = self._start + k * self._stride
        size = len(record)
        if size <= self._stride:
            self._memory[offset : offset + size] = record
            self.longest = max(self.longest, size)
        else:
            self._spills[offset] = record
            SIZED_HEADER.pack_into(self._memory, offset, SPILLED, 0)

    def _dump_parts(self, parts: object, packed_ids: tuple[int, ...]) -> bytes | None:
        """Pickle the parts of a value that its schema can't pack.

        Return None if they refer to a part that is packed. Only a pickle of the whole value can
        keep such a reference.
        """
        met: set[int] = set()
        try:
            data = self._serializer.dump_result(parts, self._what, met)
        except SerializationError:
            return None  # Pickling the whole fails too, with an error that names the key.
        return data if met.isdisjoint(packed_ids) else None

    def _packer_for(self, value: object) -> Packer:
        """Return the packer for this value's form, after making it if the form deserves one."""
        try:
            form = form_of(value, self._constants)
        except NoFormError:
            return _unfit
        if form not in self._known and (key := outline(form)) in self._widest:
            self._widest[key] = widen(self._widest[key], form)
            if self._variants[key] >= _VARIANTS:
                form = self._widest[key]
        if form not in self._known and self._deserves_schema(form):
            self._known[form] = self._new_packer(form)
            if (key := outline(form)) is not None:
                self._variants[key] += 1
                self._widest.setdefault(key, form)
        return self._known.get(form, _unfit)

    def _new_packer(self, form: Form) -> Packer:
        schema = Schema(form)
        if form in (OBJECT, ANYTHING) or schema.size > self._stride:
            return _unfit
        self._new_forms.append(form)
        self.longest = max(self.longest, schema.size)
        place = self._memory, self._start, self._stride
        return schema.packer(*place, self._constants, self._dump_parts, self._store)

    def _deserves_schema(self, form: Form) -> bool:
        """Whether the form is common enough for a schema, which costs a hundred pickles to make."""
        if len(self._known) < _FREE_FORMS:
            return True
        if len(self._sightings) > _MAX_FORMS:
            self._sightings.clear()
        key = hash(form)
        seen = self._sightings.get(key, 0) + 1
        self._sightings[key] = seen
        return seen >= _SIGHTINGS * len(self.packers) and len(self._known) < _MAX_FORMS


class RecordReader:
    """Reads records in the trainer. A record is valid until its env's next step or reset."""

    def __init__(self, ring: Ring) -> None:
        self._memory = ring.records.reshape(-1).data
        self._words = self._memory.cast("q")  # `_words[offset >> 3]` is the id of a record.
        spec = ring.spec
        self._stride = spec.record_bytes
        self.ids = ring.records[:, :, :8].view("q")[:, :, 0]
        """The id at the start of each record, indexed by kind and row."""
        self.schemas: dict[int, Schema] = {}
        self._infos = ring.records[Record.INFO]
        self._column_readers: dict[tuple[int, int], Callable[[], list[object]]] = {}
        self._spills: Spills = {}
        self.constants = Constants()
        self._unpackers: dict[int, Unpacker] = {PICKLED: _unpickle}
        self._unpackers[SPILLED] = functools.partial(_unpack_spill, self._unpackers, self._spills)
        self._width = spec.width
        self.decode = functools.partial(_decode, self._unpackers)
        """Reads the copies of records that a rollout has logged, at any later time."""
        size = spec.rows * self._stride
        self._offsets = [range(kind * size, (kind + 1) * size, self._stride) for kind in Record]

    def learn(self, forms: list[Form], spills: Spills) -> None:
        """Take in the forms, constants and spilled records that have come with a reply."""
        for form in forms:
            if type(form) is bytes:
                self.constants.learn(form)
            elif (schema := Schema(form)).id not in self.schemas:
                self._unpackers[schema.id] = schema.unpacker(self.constants)
                if reader := schema.column_reader(self._infos, self.constants):
                    self._column_readers[Record.INFO, schema.id] = reader
                self.schemas[schema.id] = schema
        self._spills.update(spills)

    def read(self, kind: int, row: int) -> Any:
        offset = self._offsets[kind][row]
        try:
            return self._unpackers[self._words[offset >> 3]](self._memory, offset)
        except SerializationError as error:
            error.env_index = row // self._width
            error.args = (f"env {error.env_index}: {error.args[0]}", *error.args[1:])
            raise

    def read_all(self, kind: int) -> list[Any]:
        """Return the value of every row. Rows that all have one schema are read by columns."""
        try:
            if self._column_readers:
                ids = self.ids[kind].tolist()
                if (kind, ids[0]) in self._column_readers and ids.count(ids[0]) == len(ids):
                    return self._column_readers[kind, ids[0]]()
            # This repeats `read` without its call, as it runs for every env in every step.
            unpackers, words, memory = self._unpackers, self._words, self._memory
            return [unpackers[words[offset >> 3]](memory, offset) for offset in self._offsets[kind]]
        except SerializationError:  # Reading row by row raises it again, with the env's number.
            return [self.read(kind, row) for row in range(len(self._infos))]

    def is_self_contained(self, kind: int, row: int) -> bool:
        """Whether this record can be read although its worker died before it replied."""
        record_id = self.ids[kind, row]
        if record_id not in self.schemas:
            return bool(record_id == PICKLED)
        try:
            self.read(kind, row)
        except (UnannouncedError, SerializationError):
            return False
        return True

    def export(self, rows: list[int]) -> dict[int, bytes]:
        """Return these rows' records, keyed by offset, for `store` in a ring of the same shape."""
        records = {}
        for kind, k in zip(*self.ids[:, rows].nonzero(), strict=True):
            offset = self._offsets[kind][rows[k]]
            record_id, length = SIZED_HEADER.unpack_from(self._memory, offset)
            schema = self.schemas.get(record_id)
            if record_id == PICKLED or (schema and schema.has_tail):
                size = SIZED_HEADER.size + length
            else:
                size = schema.size if schema else SIZED_HEADER.size
            records[offset] = self._memory[offset : offset + size].tobytes()
        return records

    def store(self, rows: list[int], records: dict[int, bytes]) -> None:
        """Replace these rows' records with those that `export` has returned for another ring."""
        self.ids[:, rows] = EMPTY
        for offset, data in records.items():
            self._memory[offset : offset + len(data)] = data


def _decode(
    unpackers: dict[int, Unpacker], data: bytes, count: int, spills: object
) -> list[object]:
    """Return the values of `count` records that lie in `data` at equal distances.

    Here `spills` is keyed by a record's position among them.
    """
    values: list[object] = []
    header = SIZED_HEADER.unpack_from
    for offset in range(0, len(data), len(data) // count):
        record_id = header(data, offset)[0]
        if record_id == SPILLED:
            values.append(_unpack_spill(unpackers, spills, None, len(values)))
        else:
            values.append(unpackers[record_id](data, offset))
    return values


def _unpack_spill(unpackers: dict[int, Unpacker], spills: Any, _memory: object, key: int) -> object:
    record = memoryview(spills[key])
    return unpackers[SIZED_HEADER.unpack_from(record)[0]](record, 0)


def _unpickle(memory: bytes | memoryview, offset: int) -> object:
    begin = offset + SIZED_HEADER.size
    length = SIZED_HEADER.unpack_from(memory, offset)[1]
    return Serializer.load(memory[begin : begin + length], "a result")
