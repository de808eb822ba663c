"""Whether a rollout in the workers will be faster than the algorithm's own loop.

The rule reads only the settings of the run, and never a clock, so that a seeded run repeats.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from shmvec.sb3._actors import numpy_mlp
from shmvec.sb3._adapter import Adapter

# Sending the policy out and gathering the results costs as much as about five steps of SB3's loop.
MIN_STEPS = 8
# A torch policy runs twice: in the workers for actions, and in the trainer for values. That pays
# only if the network is small and each call serves many envs.
MIN_ENVS_FOR_TORCH = 128
MAX_WEIGHTS_FOR_TORCH = 50_000


def why_workers_lose(policy: Any, env: Any, steps: int) -> str | None:
    """Return None if they win. `env` is a `ShmVecEnv` or an adapter, without its wrappers."""
    if steps < MIN_STEPS:
        return f"rollouts of fewer than {MIN_STEPS} steps are faster in lock-step"
    if numpy_mlp(policy) is not None:
        return None
    if policy.device.type != "cpu":
        return f"this policy is faster on {policy.device.type} than in the workers"
    has_convolution = any(
        isinstance(x, nn.Conv1d | nn.Conv2d | nn.Conv3d) for x in policy.modules()
    )
    if has_convolution or sum(x.numel() for x in policy.parameters()) > MAX_WEIGHTS_FOR_TORCH:
        return "a CNN, or a large network that needs torch, is faster in the trainer"
    processes = getattr(env.vector_env if isinstance(env, Adapter) else env, "processes", ())
    if env.num_envs < MIN_ENVS_FOR_TORCH * max(len(processes), 1):
        return (
            "this policy needs torch, which is faster in the trainer "
            f"unless each worker has at least {MIN_ENVS_FOR_TORCH} envs"
        )
    return None
