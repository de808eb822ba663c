"""The trainer's side: what is sent, what is awaited, and what a failure leads to.

Faces use only what is named here.
"""

from shmvec._blocks import calls
from shmvec._blocks.batched import Batched, Rows
from shmvec._engine.batch import ENDED, WITH_INFO, WITH_NEWS, Batch
from shmvec._engine.engine import Engine, IfPending, shield_workers
from shmvec._engine.pool import MisuseError, Pool
from shmvec._engine.user import caller
from shmvec._engine.wording import PendingErrors, closed, needs_reset, reentered
from shmvec._memory.counters import Phase
from shmvec._memory.layout import Layout, each_array
from shmvec._memory.ring import ABSENT, DONE, TRUNCATED
from shmvec._os import cpu_time_of, lock, memory_of, not_in_forks, usable_cores
from shmvec._protocol.messages import ONE_OF_SEVERAL, Hook
from shmvec._runners.lockstep import Usage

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
    "Rows",
    "Usage",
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
]
