"""The trainer's side: what is sent, what is awaited, and what a failure leads to.

Faces use what is named here.
"""

from shmvec._blocks import Batched, Rows, calls
from shmvec._blocks.playing import decide
from shmvec._engine import checkpoints
from shmvec._engine.awaiting import AwaitablePool
from shmvec._engine.batch import ENDED, WITH_INFO, WITH_NEWS, Batch
from shmvec._engine.engine import Engine
from shmvec._engine.evaluation import Episodes, evaluate
from shmvec._engine.pooling import MisuseError
from shmvec._engine.rollouts import Frames, Lazy, Rollout, check_request, rollout
from shmvec._engine.user import caller
from shmvec._memory.layout import Layout
from shmvec._memory.messages import Hook, Phase
from shmvec._memory.ring import ABSENT, DONE, TRUNCATED
from shmvec._os import usable_cores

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
    "caller",
    "calls",
    "check_request",
    "checkpoints",
    "decide",
    "evaluate",
    "rollout",
    "usable_cores",
]
