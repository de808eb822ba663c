"""On-policy algorithms that give SB3's own run, and choose the fastest way to it."""

from __future__ import annotations

import contextlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any, cast

import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from shmvec._isolation.generators import put_back
from shmvec.sb3 import _collection, _placement
from shmvec.sb3._absent import restore_size
from shmvec.sb3._acting import NumpyPolicy
from shmvec.sb3._buffers import is_plain
from shmvec.sb3._lookahead import Lookahead, LooksAhead, is_news, warn_once
from shmvec.sb3._networks import NotPlain
from shmvec.sb3._own_loop import Request
from shmvec.sb3._stock import Snapshot, is_stock_function
from shmvec.sb3._update import Update
from shmvec.sb3._wrapped import chain, note_training

if TYPE_CHECKING:  # The mixin is used only beside such a class.
    _Algorithm = OnPolicyAlgorithm
else:
    _Algorithm = object

LOG = logging.getLogger("shmvec")


class _FastPaths:
    """What has been checked against torch for a model's policy. It lasts until that changes."""

    def __init__(self) -> None:
        self._checked: tuple[NumpyPolicy, Update, Snapshot] | None = None
        self.has_lag = False
        """Whether the latest rollout was played by the policy from before the last update."""

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model has other weights, so its fast paths are checked again."""
        return type(self), ()

    def of(self, policy: ActorCriticPolicy) -> tuple[NumpyPolicy, Update]:
        """Raise `NotPlain` if the policy has no fast paths."""
        known, self._checked = self._checked, None
        if known is None or not (known[0].is_current(policy) and known[2].holds()):
            in_numpy = NumpyPolicy(policy)
            classes = map(type, [policy.action_dist, *policy.modules()])
            known = in_numpy, Update(in_numpy), Snapshot([], classes)
        self._checked = known
        return known[:2]


class WorkerRollouts(LooksAhead, _Algorithm):
    """A mixin for on-policy algorithms: `class TRPO(WorkerRollouts, sb3_contrib.TRPO)`.

    The run is that of the algorithm without the mixin, up to rounding. A default MLP policy acts in
    numpy, and does so in the workers if no callback or wrapper could tell. The updates of PPO, A2C
    and MaskablePPO are compiled. All else is left to the algorithm, and `env.report()` says why.

    Args:
        overlap: Collect the next rollout during each update, with the policy from before that
            update. This does change the run. The other arguments are the algorithm's own.
    """

    overlap = False

    def __init__(self, *arguments: Any, overlap: bool = False, **keywords: Any) -> None:
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap must be True or False, not {overlap!r}")
        self.overlap = overlap
        self._fast_paths = _FastPaths()
        super().__init__(*arguments, **keywords)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        *more: Any,
        **keywords: Any,
    ) -> bool:
        """Fill `rollout_buffer`, as `learn` asks. Return False if a callback stopped training."""
        own_loop = cast(MethodType, super().collect_rollouts)
        arguments = env, callback, rollout_buffer, n_rollout_steps
        restore_size(rollout_buffer)
        ahead = self._lookahead or Lookahead()
        self._fast_paths.has_lag = ahead.plan is not None
        if (reason := _why_unknown(own_loop, rollout_buffer)) is not None:
            self._tell("collecting", f"in lock-step and in torch, because {reason}")
            self._tell_of_overlap(reason)
            return bool(own_loop(*arguments, *more, **keywords))
        if own_loop.__func__ is not OnPolicyAlgorithm.collect_rollouts:
            keywords = {"use_masking": _uses_masking(*more, **keywords)}
        request = Request(self, own_loop.__func__, *arguments, keywords, None)
        obstacle = _placement.obstacle(request)
        self._tell_of_overlap(obstacle)
        goes_on = self._collect(request, ahead, obstacle)
        has_more = goes_on and self.num_timesteps < self._total_timesteps
        if self.overlap and obstacle is None and has_more and self._looks_ahead_on(env):
            _collection.begin(request, ahead)
        return bool(goes_on)

    def _collect(self, request: Request, ahead: Lookahead, obstacle: str | None) -> bool:
        self.policy.set_training_mode(False)
        try:
            request.in_numpy = self._fast_paths.of(self.policy)[0]
        except NotPlain as error:
            reason: str | None = f"in torch, because {error}"
        else:
            # While a rollout is under way, the envs can't be asked anything.
            reason = obstacle or (_placement.why_lock_step(request) if ahead.plan is None else None)
            reason = reason and f"in numpy, because {reason}"
        if ahead.plan is not None:
            self._tell("collecting", "in the workers, during the updates")
            return _collection.finish(request, ahead)
        if reason is None:
            self._tell("collecting", "in the workers, where the policy runs in numpy")
            return _collection.run_in_workers(request, ahead)
        self._tell("collecting", f"in lock-step and {reason}")
        return request.run_in_lock_step()

    def train(self) -> None:
        """Update the policy from the rollout buffer, as the algorithm's own `train` does."""
        train = cast(MethodType, super().train)
        with _allowing_for_lag(self) if self._fast_paths.has_lag else contextlib.nullcontext():
            self._choose_update(train)()

    def _choose_update(self, own_train: MethodType) -> Callable[[], None]:
        try:
            fast = self._fast_paths.of(self.policy)[1].prepare(self, own_train)
        except NotPlain as reason:
            self._tell("updates", f"in torch, because {reason}")
            return own_train
        self._tell("updates", "compiled with numba")
        return fast

    def _tell(self, part: str, how: str) -> None:
        note_training(self.env, part, how)
        if is_news(self, f"{part} {how}"):
            LOG.info("%s: %s", part, how)

    def _tell_of_overlap(self, obstacle: str | None) -> None:
        if obstacle is None:
            note_training(self.env, "overlap", "on" if self.overlap else "off")
            return
        note_training(self.env, "overlap", f"not possible, because {obstacle}")
        if self.overlap:
            warn_once(self, f"collecting with SB3's own loop and no overlap, because {obstacle}")

    def _end_early(self, ahead: Lookahead) -> None:
        self._last_obs = None  # The next `learn` then begins with a reset.
        chain(self.env)[0]._cancel_rollout()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fast_paths"]


class PPO(WorkerRollouts, stable_baselines3.PPO):  # type: ignore[misc,unused-ignore]
    """SB3's PPO, with the same run up to rounding, and several times as fast with MLP policies.

    With `overlap=True`, the next rollout is collected during each update.
    """


class A2C(WorkerRollouts, stable_baselines3.A2C):  # type: ignore[misc,unused-ignore]
    """SB3's A2C, with the same run up to rounding, and faster with MLP policies.

    With `overlap=True`, the next rollout is collected during each update.
    """


def _why_unknown(own_loop: MethodType, buffer: RolloutBuffer) -> str | None:
    """Return None if the loop and the buffer are SB3's or MaskablePPO's."""
    contrib = sys.modules.get("sb3_contrib")
    known = OnPolicyAlgorithm.collect_rollouts, contrib and contrib.MaskablePPO.collect_rollouts
    if not (inspect.ismethod(own_loop) and own_loop.__func__ in known):
        return "the algorithm has a collect_rollouts of its own"
    if not is_stock_function(own_loop):
        return "SB3's collect_rollouts has been patched"
    return None if is_plain(buffer) else f"the buffer is not SB3's own {type(buffer).__name__}"


def _uses_masking(use_masking: bool = True) -> bool:
    return use_masking


@contextlib.contextmanager
def _allowing_for_lag(model: Any) -> Iterator[None]:
    """Keep `target_kl` from ending an update of PPO before its first gradient step.

    PPO measures the divergence from the policy that played. With overlap, the previous update has
    already added to that. So the limit is raised by what the first batch shows beforehand.
    """
    target = getattr(model, "target_kl", None)
    if target is None or not hasattr(model, "clip_range"):
        yield
        return
    with put_back():
        batch = next(model.rollout_buffer.get(model.batch_size))
    is_discrete = isinstance(model.action_space, spaces.Discrete)
    actions = batch.actions.long().flatten() if is_discrete else batch.actions
    masks = {"action_masks": batch.action_masks} if hasattr(batch, "action_masks") else {}
    with torch.no_grad():
        log_probs = model.policy.evaluate_actions(batch.observations, actions, **masks)[1]
    log_ratio = log_probs - batch.old_log_prob
    model.target_kl = target + float((log_ratio.exp() - 1 - log_ratio).mean()) / 1.5
    try:
        yield
    finally:
        model.target_kl = target
