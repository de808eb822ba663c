"""On-policy algorithms whose rollouts are collected in the workers."""

from __future__ import annotations

import logging
import sys
from typing import Any

import stable_baselines3
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from shmvec.sb3._adapter import Adapter
from shmvec.sb3._collection import Collection
from shmvec.sb3._lookahead import Lookahead, LooksAhead, is_news, warn_once
from shmvec.sb3._payoff import why_workers_lose
from shmvec.sb3._vec_env import ShmVecEnv
from shmvec.sb3._wrapped import chain

LOG = logging.getLogger("shmvec")


class WorkerRollouts(LooksAhead):
    """A mixin for on-policy algorithms: `class TRPO(WorkerRollouts, sb3_contrib.TRPO)`.

    On a `ShmVecEnv`, under `VecNormalize` and `VecMonitor` or not, workers run the policy for a
    whole rollout. Callbacks get each step afterwards. What it can't do exactly is left to SB3's own
    loop, with one warning. So is what the workers would do more slowly, with one line in the log.

    Args:
        overlap: Collect the next rollout during each update, with the policy from before that
            update. The other arguments are the algorithm's own.
    """

    overlap = False

    def __init__(self, *arguments: Any, overlap: bool = False, **keywords: Any) -> None:
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap must be True or False, not {overlap!r}")
        self.overlap = overlap
        super().__init__(*arguments, **keywords)

    def collect_rollouts(
        self: Any,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        *more: Any,
        **keywords: Any,
    ) -> bool:
        """Fill `rollout_buffer`, as `learn` asks. Return False if a callback stopped training."""
        own_loop: Any = super().collect_rollouts  # type: ignore[misc]
        is_masked = _is_maskable(own_loop) and _uses_masking(*more, **keywords)
        collection = Collection(self, env, rollout_buffer, is_masked=is_masked)
        ahead = self._lookahead or Lookahead()
        if ahead.plan is not None:
            goes_on = collection.finish(ahead, callback)
        elif _suits_the_workers(self, collection, own_loop, n_rollout_steps):
            goes_on = collection.run(ahead, n_rollout_steps, callback)
        else:
            return bool(own_loop(env, callback, rollout_buffer, n_rollout_steps, *more, **keywords))
        has_more = goes_on and self.num_timesteps < self._total_timesteps
        if has_more and self.overlap and self._looks_ahead_on(env):
            following = Collection(self, env, rollout_buffer, is_masked=is_masked)
            if following.is_exact():
                following.begin(ahead, self.n_steps)
        return bool(goes_on)

    def _end_early(self: Any, ahead: Lookahead) -> None:
        self._last_obs = None  # The next `learn` then begins with a reset.
        chain(self.env)[0]._cancel_rollout()


class PPO(WorkerRollouts, stable_baselines3.PPO):  # type: ignore[misc,unused-ignore]
    """SB3's PPO, whose rollouts on a `ShmVecEnv` are collected in the workers.

    With `overlap=True`, the next rollout is collected during each update.
    """


class A2C(WorkerRollouts, stable_baselines3.A2C):  # type: ignore[misc,unused-ignore]
    """SB3's A2C, whose rollouts on a `ShmVecEnv` are collected in the workers if `n_steps` >= 8.

    With `overlap=True`, the next rollout is collected during each update, whatever its length.
    """


def _is_maskable(own_loop: Any) -> bool:
    contrib = sys.modules.get("sb3_contrib")
    return contrib is not None and own_loop.__func__ is contrib.MaskablePPO.collect_rollouts


def _uses_masking(use_masking: bool = True) -> bool:
    return use_masking


def _suits_the_workers(model: Any, collection: Collection, own_loop: Any, steps: int) -> bool:
    """If the rollout doesn't suit them, this tells the user why, once."""
    obstacle = _obstacle(model, collection, own_loop)
    if obstacle is None and not model.overlap:
        inner = chain(collection.env)[0]
        if (reason := why_workers_lose(model.policy, inner, steps)) is not None:
            if is_news(model, reason):
                LOG.info("collecting rollouts with SB3's own loop, because %s", reason)
            return False
    if obstacle is None and not collection.is_exact():
        obstacle = "this policy gives other results in numpy than in torch"
    if obstacle is not None:
        remark = " and no overlap" if model.overlap else ""
        warn_once(model, f"collecting rollouts with SB3's own loop{remark}, because {obstacle}")
    return obstacle is None


def _obstacle(model: Any, collection: Collection, own_loop: Any) -> str | None:
    """Return why the workers can't do exactly what the algorithm's own loop does, if so."""
    inner, *wrappers = chain(collection.env)
    if isinstance(inner, Adapter):
        if not hasattr(type(inner.vector_env), "rollout"):
            return f"a {type(inner.vector_env).__name__} has no rollout()"
    elif not isinstance(inner, ShmVecEnv):
        return f"the env is a {type(inner).__name__}, not a ShmVecEnv"
    elif not inner._has_own_halves or type(inner).step is not ShmVecEnv.step:
        return f"{type(inner).__name__} has a step of its own"
    kinds = [type(wrapper) for wrapper in wrappers]
    for kind in kinds:
        if kind not in (VecNormalize, VecMonitor) or kinds.count(kind) > 1:
            return f"workers can't apply {kind.__name__}"
    buffers: tuple[type, ...] = RolloutBuffer, DictRolloutBuffer
    if _is_maskable(own_loop):
        module = sys.modules["sb3_contrib.common.maskable.buffers"]
        buffers = module.MaskableRolloutBuffer, module.MaskableDictRolloutBuffer
    elif own_loop.__func__ is not OnPolicyAlgorithm.collect_rollouts:
        return f"{type(model).__name__} inherits a collect_rollouts of its own"
    if type(collection.buffer) not in buffers:
        return f"it can't fill a {type(collection.buffer).__name__}"
    if model.use_sde:
        return "gSDE draws its noise in the trainer"
    if model.policy.squash_output:
        return "the policy squashes its actions"
    return None
