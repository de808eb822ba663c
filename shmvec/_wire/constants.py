"""Constants are the members of Enums. Records refer to each one by a code.

A worker pickles each constant once, and sends the pickle with a reply. The code is the pickle's
hash, so all workers agree on it, and so do envs that each have their own copy of the class. Only
the trainer loads the pickle, so the result belongs to the trainer's own class.
"""

from __future__ import annotations

import enum
import hashlib

from shmvec._wire.serial import Serializer
from shmvec.errors import SerializationError

_MAX_PICKLES = 4096
_MAX_OBJECTS_PER_ROW = 1024


def code_of(data: bytes) -> int:
    """Return a hash that fits 8 bytes and is never small, as small ids have fixed meanings."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "big") | 1 << 56


class ConstantWriter:
    """Gives constants their codes in a worker. Code 0 means that a value must be pickled."""

    def __init__(self, serializer: Serializer, announcements: list[object], rows: int) -> None:
        self.codes: dict[int, int] = {}
        """The code of each constant, keyed by the constant's `id`."""
        # Keeping a constant alive stops another object from getting its `id`.
        self._kept: list[object] = []
        self._max_kept = _MAX_OBJECTS_PER_ROW * rows
        self._announced: set[int] = set()
        self._announcements = announcements
        self._serializer = serializer

    def member_code(self, constant: object) -> int:
        if not issubclass(type(constant), enum.Enum):
            return 0
        if id(constant) in self.codes:
            return self.codes[id(constant)]
        # The limits stop an env that makes a new class in every step from filling the memory.
        if len(self._kept) >= self._max_kept or len(self._announced) >= _MAX_PICKLES:
            return 0
        try:
            data = self._serializer.dump_result(constant, "a constant")
        except SerializationError:
            return 0
        code = code_of(data)
        if code not in self._announced:
            self._announced.add(code)
            self._announcements.append(data)
        self._kept.append(constant)
        self.codes[id(constant)] = code
        return code


class UnannouncedError(LookupError):
    """A worker wrote a constant's code, and died before it could announce the constant."""


class Constants(dict[int, object]):
    """The trainer's constants, keyed by code. Each is unpickled when it is first needed."""

    def __init__(self) -> None:
        self._pickles: dict[int, bytes] = {}

    def learn(self, data: bytes) -> None:
        self._pickles[code_of(data)] = data

    def __missing__(self, code: int) -> object:
        if code not in self._pickles:
            raise UnannouncedError(code)
        self[code] = Serializer.load(self._pickles[code], "a result")
        return self[code]
