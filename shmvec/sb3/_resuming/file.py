"""The file of `learn_or_resume`. It is a zip archive, whose checksums show any damage.

header.json    "format", "version", and the "stages" with the fields of `Stage`
<id>.pkl       a stage's changes, as `Start.save` returns them
tables/<name>  the chunks of large arrays, which stages share
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import pickle
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from shmvec._engine import lock
from shmvec._formats import migration
from shmvec._saving.tables import Chunks
from shmvec.errors import CheckpointError
from shmvec.sb3._resuming.logs import LogRecord

_FORMAT = "shmvec-training"
_VERSION = 2
_HINT = "The file was left as it is. Move it away or pass another path, to start again."
_locked: set[tuple[int, Path]] = set()  # The system's locks don't keep two threads apart.


@dataclasses.dataclass
class Stage:
    """The record of one call that has trained. Steps count from the first call with the file."""

    id: str
    total: float
    steps: int
    is_over: bool
    facts: list[dict[str, str]]
    """A model must match one of these."""
    entries: list[str]
    """The stage's files in the archive."""
    rollouts: int = 0
    fingerprint: str = ""
    """It tells whether a model that was loaded from elsewhere is at this stage's end."""
    logger: LogRecord | None = None
    shared: list[str] | None = None
    """The paths of the objects that envs in the trainer share with the script."""
    version: int = _VERSION


class TrainingFile:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._part = self.path.with_name(f"{self.path.name}.part")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs away. This also raises at once if the folder can't be written to."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        name = self.path.with_name(f"{self.path.name}.lock")
        if (os.getpid(), name) in _locked:
            raise self._in_use()
        with contextlib.ExitStack() as undo:
            _locked.add((os.getpid(), name))
            undo.callback(_locked.discard, (os.getpid(), name))
            while not self._lock(undo.enter_context(name.open("a")).fileno(), name):
                pass
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # Windows doesn't remove an open file.
                    name.unlink()

    def _lock(self, fd: int, name: Path) -> bool:
        """Return False if the job before has removed the file meanwhile."""
        try:
            lock(fd)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._in_use() from None  # Any other error means that the disk has no locks.
        return name.exists() and os.path.samestat(os.fstat(fd), name.stat())

    def _in_use(self) -> CheckpointError:
        hint = "Give each job a file of its own, or wait until the other has ended."
        return CheckpointError(f"another job is training with {self.path}. {hint}", hint=hint)

    def read_stages(self, total: float) -> list[Stage]:
        """Check the whole file, and return its stages. `total` is what the call asks for."""
        if not self.path.exists():
            return []
        with self.reading() as archive:
            if (damaged := archive.testzip()) is not None:
                raise ValueError(f"the checksum of {damaged} doesn't match")
            header = json.loads(archive.read("header.json"))
            if header["format"] != _FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] == 1:
                return [Stage(**migration.stage_of_version_1(header, total))]
            if header["version"] == _VERSION:
                return [Stage(**fields) for fields in header["stages"]]
        version = header["version"]
        raise CheckpointError(f"{self.path} has version {version!r}; upgrade shmvec to load it")

    @contextlib.contextmanager
    def reading(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, OSError, KeyError, ValueError, TypeError) as error:
            cause = f"{type(error).__name__}: {error}"
            message = f"{self.path} is damaged, or is not a file of learn_or_resume ({cause})."
            raise CheckpointError(f"{message} {_HINT}", cause=cause, hint=_HINT) from error

    @contextlib.contextmanager
    def loading(self) -> Iterator[Callable[[str], bytes]]:
        """Yield a function that reads an entry. An error says that the file doesn't fit."""
        with zipfile.ZipFile(self.path) as archive:
            try:
                yield archive.read
            except CheckpointError as error:
                raise self.foreign(str(error)) from error
            except (pickle.UnpicklingError, ImportError, AttributeError, LookupError) as error:
                raise self.foreign(f"{type(error).__name__}: {error}") from error

    def foreign(self, cause: str) -> CheckpointError:
        message = f"{self.path} is from another training: {cause}. {_HINT}"
        return CheckpointError(message, cause=cause, hint=_HINT)

    def write(self, earlier: list[Stage], stage: Stage, saved: object, chunks: Chunks) -> None:
        """Write a new file, which takes the old one's place once it is whole and on the disk."""
        content = {f"tables/{name}": chunk for name, chunk in chunks.items()}
        content[f"{stage.id}.pkl"] = pickle.dumps(saved, 4)
        stage.entries = list(content)
        stages = [dataclasses.asdict(x) for x in (*earlier, stage)]
        header = {"format": _FORMAT, "version": _VERSION, "stages": stages}
        try:
            with self._part.open("wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr("header.json", json.dumps(header, indent=1))
                    for name, data in content.items():
                        archive.writestr(name, data)
                    self._copy(
                        {x for old in earlier for x in old.entries} - content.keys(), archive
                    )
                file.flush()
                os.fsync(file.fileno())
            os.replace(self._part, self.path)
        finally:
            self._part.unlink(missing_ok=True)

    def _copy(self, names: set[str], new: zipfile.ZipFile) -> None:
        with zipfile.ZipFile(self.path) if names else contextlib.nullcontext(new) as old:
            for name in sorted(names):
                with old.open(name) as source, new.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
