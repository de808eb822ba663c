"""Saving all envs, and going on from there in another program."""

from shmvec._checkpoint.checkpoints import load, pack, save, unpack

__all__ = ["load", "pack", "save", "unpack"]
