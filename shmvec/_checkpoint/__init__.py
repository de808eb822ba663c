"""Saving all envs, and going on from there in another program."""

from shmvec._checkpoint.checkpoints import load, pack, save, unpack
from shmvec._memory.moved import StoredFileUnpickler

__all__ = ["StoredFileUnpickler", "load", "pack", "save", "unpack"]
