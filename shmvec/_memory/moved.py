"""Pickles in stored files name private modules. This table says where those names have moved.

Whoever moves a module or an object that a stored file may name adds a line here.
"""

from __future__ import annotations

import io
import pickle
from typing import IO, Any

MOVED = {
    "shmvec._blocks.saving": "shmvec._saving.envs",
    "shmvec._blocks.saving.pickling": "shmvec._saving.pickling",
    "shmvec._checkpoint.saving": "shmvec._saving.envs",
    "shmvec._checkpoint.saving.contents": "shmvec._saving.contents",
    "shmvec._checkpoint.saving.views": "shmvec._saving.views",
    "shmvec._memory.messages": "shmvec._protocol.messages",
    "shmvec._worker.calls": "shmvec._blocks.calls",
    "shmvec._transport.serial": "shmvec._memory.serial",
    "shmvec.multiagent._AsOneEnv": "shmvec._version1.AgentsAsOneEnv",
    "shmvec.compiled._lanes.LanesAsOneEnv": "shmvec._version1.LanesAsOneEnv",
    "shmvec.compiled._lanes.BatchedLanes": "shmvec.compiled._batched.BatchedLanes",
}


class StoredFileUnpickler(pickle.Unpickler):
    """Loads a stored pickle, and looks for each class or function where it is now."""

    def __init__(self, data: bytes | IO[bytes]) -> None:
        super().__init__(io.BytesIO(data) if isinstance(data, bytes) else data)

    def find_class(self, module: str, name: str) -> Any:
        if moved := MOVED.get(f"{module}.{name}"):
            module, _, name = moved.rpartition(".")
        return super().find_class(MOVED.get(module, module), name)


def unpickle(data: bytes) -> Any:
    """Load an object from a stored file of any version."""
    return StoredFileUnpickler(data).load()
