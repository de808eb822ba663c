"""The file of `learn_or_resume`. It is a zip archive, whose checksums show any damage.

header.json   "format", "version", the "steps" so far, the "facts" that a model must match, and
              "stopped_short_of": the total that was asked for, if a callback ended training
torch.pt      networks and optimizers, from `torch.save`
state.pkl     a pickle of everything else
"""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmvec.errors import CheckpointError

_FORMAT = "shmvec-training"
_VERSION = 1
HINT = "The file was left as it is. Move it away or pass another path, to start again."


class TrainingFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._part = self.path.with_name(f"{self.path.name}.part")

    def read_header(self) -> dict[str, Any] | None:
        """Check the whole file, and return its header. Return None if there is no file."""
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:
                if (damaged := archive.testzip()) is not None:
                    raise ValueError(f"the checksum of {damaged} doesn't match")
                header: dict[str, Any] = json.loads(archive.read("header.json"))
                if header["format"] != _FORMAT:
                    raise ValueError(f"its format is {header['format']!r}")
                version = header["version"]
        except Exception as error:
            raise self.unreadable(error) from error
        if version != _VERSION:
            raise CheckpointError(f"{self.path} has version {version!r}; upgrade shmvec to load it")
        return header

    def unreadable(self, error: Exception) -> CheckpointError:
        cause = f"{type(error).__name__}: {error}"
        message = f"{self.path} is damaged, or is not a file of learn_or_resume ({cause}). {HINT}"
        return CheckpointError(message, cause=cause, hint=HINT)

    def check_writable(self) -> None:
        """Raise now what the first save would raise after minutes of training."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._part.touch()
        self._part.unlink()

    @contextlib.contextmanager
    def replacing(self, header: dict[str, Any]) -> Iterator[zipfile.ZipFile]:
        """Yield a new archive, which takes the file's place once it is whole and on the disk."""
        try:
            with self._part.open("wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    whole = {"format": _FORMAT, "version": _VERSION, **header}
                    archive.writestr("header.json", json.dumps(whole, indent=1))
                    yield archive
                file.flush()
                os.fsync(file.fileno())
            os.replace(self._part, self.path)
        finally:
            self._part.unlink(missing_ok=True)
