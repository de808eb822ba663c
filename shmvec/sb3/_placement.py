"""Whether the policy can go to the workers for a rollout."""

from __future__ import annotations

from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from shmvec.sb3._adapter import Adapter
from shmvec.sb3._own_loop import Request
from shmvec.sb3._stock import has_own_method, is_stock, is_stock_function
from shmvec.sb3._vec_env import ShmVecEnv
from shmvec.sb3._watch import has_callback
from shmvec.sb3._wrapped import chain, engine_of

# Sending the policy out and gathering the results costs as much as so many steps in lock-step.
MIN_STEPS = 16
_ENV_METHODS = "step", "step_async", "step_wait", "env_method", "rollout"


def obstacle(request: Request) -> str | None:
    """Return why the workers can't play this rollout at all, not even with `overlap=True`."""
    inner, *wrappers = chain(request.env)
    if not isinstance(inner, Adapter | ShmVecEnv):
        return f"the env is a {type(inner).__name__}, not a ShmVecEnv"
    if isinstance(inner, Adapter) and not hasattr(type(inner.vector_env), "rollout"):
        return f"a {type(inner.vector_env).__name__} has no rollout()"
    base = Adapter if isinstance(inner, Adapter) else ShmVecEnv
    is_overridden = any(getattr(type(inner), x) is not getattr(base, x) for x in _ENV_METHODS)
    if is_overridden or has_own_method(inner):
        return f"{type(inner).__name__} has a step or another method of its own"
    kinds = [type(wrapper) for wrapper in wrappers]
    for wrapper, kind in zip(wrappers, kinds, strict=True):
        if kind not in (VecNormalize, VecMonitor) or kinds.count(kind) > 1 or not is_stock(wrapper):
            return f"workers can't apply {kind.__name__}"
    if request.model.use_sde:
        return "gSDE draws its noise in the trainer"
    if request.model.policy.squash_output:
        return "the policy squashes its actions"
    return None


def reads_infos(request: Request) -> bool:
    """Whether any code but SB3's gets to see each step."""
    return has_callback(request.callback) or not is_stock_function(
        request.model._update_info_buffer
    )


def why_lock_step(request: Request) -> str | None:
    """Return None if the workers are faster, and nothing could tell that they have played.

    The request must have no `obstacle`.
    """
    if reads_infos(request):
        return "a callback or a subclass sees each step"
    for wrapper in chain(request.env):
        if type(wrapper) is VecNormalize and wrapper.training and wrapper.norm_obs:
            return "VecNormalize's statistics change at each step"
    if (engine := engine_of(request.inner)) is not None:
        if engine.options.workers == 0:
            return "the envs share the trainer's process"
        if engine.options.spare_envs:
            return "spare envs take over only in lock-step"
    if request.steps < MIN_STEPS:
        return f"rollouts of fewer than {MIN_STEPS} steps are faster that way"
    if request.is_masked and not request.env.has_attr("action_masks"):
        return "the envs have no masks"  # MaskablePPO's loop has its own error for that.
    return None
