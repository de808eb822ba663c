"""Step many reinforcement-learning envs in worker processes, through shared memory."""

import importlib
from typing import TYPE_CHECKING

from shmvec._advice.findings import check
from shmvec._worker.identity import env_index
from shmvec.errors import (
    CheckpointError,
    ClosedError,
    EnvError,
    EnvTimeoutError,
    NonFiniteError,
    SerializationError,
    ShmVecError,
    SpaceMismatchError,
    WorkerDiedError,
)
from shmvec.pool import ShmEnvPool
from shmvec.vector import ShmVectorEnv, make_vec

__version__ = "0.2.0"

# What needs an extra is imported on first use, and is left out of `import *`.
__all__ = [
    "CheckpointError",
    "ClosedError",
    "EnvError",
    "EnvTimeoutError",
    "NonFiniteError",
    "SerializationError",
    "ShmEnvPool",
    "ShmVecError",
    "ShmVectorEnv",
    "SpaceMismatchError",
    "WorkerDiedError",
    "check",
    "env_index",
    "make_vec",
]

if TYPE_CHECKING:
    from shmvec import cluster as cluster
    from shmvec import compiled as compiled
    from shmvec import multiagent as multiagent
    from shmvec import sb3 as sb3
    from shmvec.sb3 import ShmVecEnv as ShmVecEnv
else:

    def __getattr__(name: str) -> object:
        if name == "ShmVecEnv":
            return importlib.import_module("shmvec.sb3").ShmVecEnv
        if name in ("cluster", "compiled", "multiagent", "sb3"):
            return importlib.import_module(f"shmvec.{name}")
        raise AttributeError(f"module 'shmvec' has no attribute {name!r}")
