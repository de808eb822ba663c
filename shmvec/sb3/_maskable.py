"""MaskablePPO. It has a module of its own, because sb3-contrib is optional."""

from shmvec.sb3._on_policy import WorkerRollouts

try:
    import sb3_contrib
except ModuleNotFoundError as error:
    message = "shmvec.sb3.MaskablePPO needs sb3-contrib: pip install sb3-contrib"
    raise ModuleNotFoundError(message, name="sb3_contrib") from error


class MaskablePPO(WorkerRollouts, sb3_contrib.MaskablePPO):  # type: ignore[misc,unused-ignore]
    """sb3-contrib's MaskablePPO, whose rollouts on a `ShmVecEnv` are collected in the workers.

    With `overlap=True`, the next rollout is collected during each update.
    """
