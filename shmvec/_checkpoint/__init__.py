"""Saving envs, to go on from there in another program or in other envs."""

from shmvec._checkpoint.checkpoints import load, load_calls, save, save_calls
from shmvec._formats.checkpoint import pack, sources, unpack

__all__ = ["load", "load_calls", "pack", "save", "save_calls", "sources", "unpack"]
