"""The trainer side: send, collect, deadlines, restart, launch. Faces use what is named here."""

from shmvec._engine.batch import ENDED, Batch
from shmvec._engine.columns import batch_infos, merge_infos
from shmvec._engine.engine import Engine
from shmvec._engine.user import caller
from shmvec._transport.layout import Layout
from shmvec._transport.ring import DONE, TRUNCATED
from shmvec._transport.system import usable_cores
from shmvec._worker import calls

__all__ = [
    "DONE",
    "ENDED",
    "TRUNCATED",
    "Batch",
    "Engine",
    "Layout",
    "batch_infos",
    "caller",
    "calls",
    "merge_infos",
    "usable_cores",
]
