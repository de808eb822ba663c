"""The trainer's side: what is sent, what is awaited, and what a failure leads to.

Faces use what is named here.
"""

from shmvec._blocks import Batched, Rows, calls
from shmvec._blocks.playing import decide
from shmvec._engine import checkpoints
from shmvec._engine.awaiting import AwaitablePool
from shmvec._engine.batch import ENDED, WITH_INFO, WITH_NEWS, Batch
from shmvec._engine.engine import Engine
from shmvec._engine.evaluation import Episodes, check_episodes, evaluate, show_progress
from shmvec._engine.pooling import MisuseError
from shmvec._engine.rollouts import Frames, Lazy, Rollout, check_request, rollout
from shmvec._engine.user import caller
from shmvec._engine.wording import needs_reset
from shmvec._memory.layout import Layout, each_array
from shmvec._memory.messages import Hook, Phase
from shmvec._memory.ring import ABSENT, DONE, TRUNCATED
from shmvec._os import memory_of, usable_cores
from shmvec._runners.usage import Usage

__all__ = [
    "ABSENT",
    "DONE",
    "ENDED",
    "TRUNCATED",
    "WITH_INFO",
    "WITH_NEWS",
    "AwaitablePool",
    "Batch",
    "Batched",
    "Engine",
    "Episodes",
    "Frames",
    "Hook",
    "Layout",
    "Lazy",
    "MisuseError",
    "Phase",
    "Rollout",
    "Rows",
    "Usage",
    "caller",
    "calls",
    "check_episodes",
    "check_request",
    "checkpoints",
    "decide",
    "each_array",
    "evaluate",
    "memory_of",
    "needs_reset",
    "rollout",
    "show_progress",
    "usable_cores",
]
