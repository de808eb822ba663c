"""The replay file: a zip archive, whose checksums and index show when it is cut off or damaged.

Version 1 has these members:

    replay.json   "format", "version", and the fields of `Replay` that aren't bytes
    objects       a pickle of built-in types: (factory, attributes, registry)
    tape          the entries of tape.py

Pickled calls name the functions of `_worker/calls.py`, so those names are part of the format.
"""

from __future__ import annotations

import dataclasses
import json
import os
import pickle
import zipfile
import zlib

from shmvec.errors import ShmVecError

_FORMAT, _VERSION = "shmvec-replay", 1


@dataclasses.dataclass
class Replay:
    failure: str
    env_index: int
    phase: str
    complete: bool
    """False if the episode was longer than the tape."""
    path: list[str]
    python: str
    """Its major and minor version. Pickled functions run on no other."""
    monitor_files: list[str]
    convert: str | None
    factory: bytes
    attributes: list[bytes]
    registry: dict[str, bytes | str]
    tape: bytes

    def save(self, path: str) -> None:
        fields = dict(vars(self))
        objects = tuple(fields.pop(name) for name in ("factory", "attributes", "registry"))
        with zipfile.ZipFile(f"{path}.part", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("tape", fields.pop("tape"))
            archive.writestr("objects", pickle.dumps(objects, 4))
            header = {"format": _FORMAT, "version": _VERSION, **fields}
            archive.writestr("replay.json", json.dumps(header, indent=1))
        os.replace(f"{path}.part", path)

    @classmethod
    def load(cls, path: str) -> Replay:
        try:
            with zipfile.ZipFile(path) as archive:
                header = json.loads(archive.read("replay.json"))
                if header.pop("format") != _FORMAT:
                    raise ValueError("another format")
                if (version := header.pop("version")) != _VERSION:
                    message = f"{path} has format version {version}; upgrade shmvec to read it"
                    raise ShmVecError(message)
                factory, attributes, registry = pickle.loads(archive.read("objects"))
                tape = archive.read("tape")
            return cls(
                **header, factory=factory, attributes=attributes, registry=registry, tape=tape
            )
        except OSError as error:
            raise ShmVecError(f"can't read {path}: {error.strerror}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError):
            raise ShmVecError(
                f"{path} is cut off or damaged, or is not a shmvec replay file"
            ) from None
