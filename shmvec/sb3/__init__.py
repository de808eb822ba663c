"""The Stable-Baselines3 face."""

import importlib.util
from typing import TYPE_CHECKING

from shmvec.errors import _missing_extra

try:
    import stable_baselines3 as _  # noqa: F401
except ModuleNotFoundError as error:
    raise _missing_extra("ShmVecEnv", "stable-baselines3", "sb3") from error

from shmvec.sb3._adapter import as_vec_env
from shmvec.sb3._off_policy import DQN, SAC, TD3
from shmvec.sb3._on_policy import A2C, PPO, WorkerRollouts
from shmvec.sb3._resuming import learn_or_resume
from shmvec.sb3._stats import StatsCallback
from shmvec.sb3._vec_env import ShmVecEnv

__all__ = [
    "A2C",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "ShmVecEnv",
    "StatsCallback",
    "WorkerRollouts",
    "as_vec_env",
    "learn_or_resume",
]
if importlib.util.find_spec("sb3_contrib") is not None:
    __all__ += ["MaskablePPO", "RecurrentPPO"]

if TYPE_CHECKING:
    from shmvec.sb3._contrib import MaskablePPO as MaskablePPO
    from shmvec.sb3._contrib import RecurrentPPO as RecurrentPPO
else:

    def __getattr__(name: str) -> object:
        if name in ("MaskablePPO", "RecurrentPPO"):
            return getattr(importlib.import_module("shmvec.sb3._contrib"), name)
        raise AttributeError(f"module 'shmvec.sb3' has no attribute {name!r}")
