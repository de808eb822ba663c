"""The replay file: a zip archive, whose checksums and index show when it is cut off or damaged.

replay.json   "format", "version", and the fields of `Replay` that aren't bytes
objects       a pickle of built-in types: (factory, kept calls, registry, hook)
tape          the entries of tape.py
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import zipfile
from typing import IO

from shmvec._formats import migration
from shmvec._wire.serial import unpickle_each
from shmvec.errors import ShmVecError

_FORMAT, _VERSION = "shmvec-replay", 2
_OBJECTS = ("factory", "kept_calls", "registry", "hook")


@dataclasses.dataclass
class Replay:
    """The contents of a replay file: how to build an env, and the episode in which it failed."""

    failure: str
    env_index: int
    phase: str
    complete: bool
    """False if the episode was longer than the tape."""
    path: list[str]
    """The folders to import the env's modules from."""
    python: str
    """The major and minor version of Python. Pickled functions run on no other version."""
    memo: list[str] | None
    """What the hook has remembered about the env. SB3's remembers the Monitor's files."""
    batched: bool
    factory: bytes
    kept_calls: list[bytes]
    """The pickled calls to make on the env before the tape is played."""
    registry: dict[str, bytes | str]
    hook: bytes | None
    """The pickled hook of the face. It is None in version 1, which always used SB3's hook."""
    tape: bytes

    def save(self, path: str) -> None:
        fields = dict(vars(self))
        objects = tuple(fields.pop(name) for name in _OBJECTS)
        part = f"{path}.part"
        try:
            with zipfile.ZipFile(part, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr("tape", fields.pop("tape"))
                archive.writestr("objects", pickle.dumps(objects, 4))
                header = {"format": _FORMAT, "version": _VERSION, **fields}
                archive.writestr("replay.json", json.dumps(header, indent=1))
            os.replace(part, path)
        finally:
            with contextlib.suppress(OSError):
                os.remove(part)

    @classmethod
    def load(cls, path: str) -> Replay:
        try:
            with open(path, "rb") as file:
                try:
                    return cls._read(file, path)
                except ShmVecError:
                    raise
                except Exception:  # zipfile raises a different exception for each kind of damage.
                    message = f"{path} is cut off or damaged, or is not a shmvec replay file"
                    raise ShmVecError(message) from None
        except OSError as error:
            raise ShmVecError(f"can't read {path}: {error.strerror}") from None

    @classmethod
    def _read(cls, file: IO[bytes], path: str) -> Replay:
        with zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read("replay.json"))
            if header.pop("format") != _FORMAT:
                raise ValueError("another format")
            version = header.pop("version")
            if version not in (1, _VERSION):
                raise ShmVecError(f"{path} has format version {version}; upgrade shmvec to read it")
            objects = pickle.loads(archive.read("objects"))
            tape = archive.read("tape")
        objects = migration.upgrade_replay(header, objects, version)
        replay = cls(**header, **dict(zip(_OBJECTS, objects, strict=True)), tape=tape)
        replay._check()
        return replay

    def _check(self) -> None:
        kinds = {
            "failure": str,
            "path": list,
            "factory": bytes,
            "kept_calls": list,
            "registry": dict,
        }
        if not all(isinstance(getattr(self, name), kind) for name, kind in kinds.items()):
            raise TypeError("a field has the wrong type")
        entries = unpickle_each(self.tape)
        if not all(isinstance(entry, tuple) and len(entry) > 1 for entry in entries):
            raise TypeError("the tape holds something else")
