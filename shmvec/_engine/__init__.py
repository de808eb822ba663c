"""The trainer's side: what is sent, what is awaited, and what a failure leads to.

Faces use only what is named here.
"""

from shmvec._engine.batch import ENDED, WITH_INFO, WITH_NEWS, Batch
from shmvec._engine.engine import Engine, IfPending, shield_workers
from shmvec._engine.pool import MisuseError, Pool
from shmvec._engine.runners.lockstep import Usage
from shmvec._engine.user import caller, warn
from shmvec._engine.wording import PendingErrors, closed, needs_reset, reentered
from shmvec._os import (
    Process,
    busy_time_of,
    cpu_time_of,
    lock,
    memory_of,
    not_in_forks,
    usable_cores,
)
from shmvec._wire.counters import Phase
from shmvec._wire.layout import Layout, each_array
from shmvec._wire.messages import ONE_OF_SEVERAL, Hook
from shmvec._wire.ring import ABSENT, DONE, TRUNCATED
from shmvec._worker import calls
from shmvec._worker.batched import Batched, Rows

__all__ = [
    "ABSENT",
    "DONE",
    "ENDED",
    "ONE_OF_SEVERAL",
    "TRUNCATED",
    "WITH_INFO",
    "WITH_NEWS",
    "Batch",
    "Batched",
    "Engine",
    "Hook",
    "IfPending",
    "Layout",
    "MisuseError",
    "PendingErrors",
    "Phase",
    "Pool",
    "Process",
    "Rows",
    "Usage",
    "busy_time_of",
    "caller",
    "calls",
    "closed",
    "cpu_time_of",
    "each_array",
    "lock",
    "memory_of",
    "needs_reset",
    "not_in_forks",
    "reentered",
    "shield_workers",
    "usable_cores",
    "warn",
]
