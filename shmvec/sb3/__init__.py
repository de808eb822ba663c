"""The Stable-Baselines3 face."""

from shmvec.errors import _missing_extra

try:
    import stable_baselines3 as _  # noqa: F401
except ModuleNotFoundError as error:
    raise _missing_extra("ShmVecEnv", "stable-baselines3", "sb3") from error

from shmvec.sb3._adapter import as_vec_env
from shmvec.sb3._collection import A2C, PPO, WorkerRollouts
from shmvec.sb3._stats import StatsCallback
from shmvec.sb3._vec_env import ShmVecEnv

__all__ = ["A2C", "PPO", "ShmVecEnv", "StatsCallback", "WorkerRollouts", "as_vec_env"]
