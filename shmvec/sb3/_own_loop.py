"""Running SB3's own `collect_rollouts`, with stand-ins for the parts that can be done faster.

The loop is the real one, so wrappers, callbacks and the buffer are used when and as SB3 uses them.
Only the loop sees the stand-ins. Callbacks get the real objects.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from shmvec._types import Array, Keywords, Namespace
from shmvec.sb3._absent import Acting, Presence, drop_absent_rows
from shmvec.sb3._acting import NumpyPolicy
from shmvec.sb3._networks import blas
from shmvec.sb3._stand_in import StandIn
from shmvec.sb3._wrapped import chain


class QuickPolicy:
    """The model's policy, which is computed in numpy for as long as that is known to be right."""

    def __init__(self, model: OnPolicyAlgorithm, in_numpy: NumpyPolicy | None) -> None:
        self._model = model
        self._in_numpy = in_numpy

    def __getattr__(self, name: str) -> object:
        return getattr(self._model.policy, name)

    def __call__(self, obs: object, **masks: Array) -> object:
        policy, quick = self._model.policy, self._in_numpy
        return (quick.act if quick and quick.is_current(policy) else policy)(obs, **masks)

    def predict_values(self, obs: Any) -> object:
        policy, quick = self._model.policy, self._in_numpy
        return (quick if quick and quick.is_current(policy) else policy).predict_values(obs)


@dataclasses.dataclass
class Request:
    """One call of `collect_rollouts`, on a model whose loop is SB3's or MaskablePPO's."""

    model: OnPolicyAlgorithm
    loop: Callable[..., bool]
    """The function, not bound to the model."""
    env: VecEnv
    callback: BaseCallback
    buffer: RolloutBuffer
    steps: int
    keywords: Keywords
    in_numpy: NumpyPolicy | None

    @property
    def is_masked(self) -> bool:
        return bool(self.keywords.get("use_masking"))

    @property
    def inner(self) -> Any:
        return chain(self.env)[0]

    def run_in_lock_step(self) -> bool:
        """Return False if a callback has stopped the training, as the loop does."""
        if self.in_numpy is None:
            return self.run(QuickPolicy(self.model, None), self.env, self.inner)
        with blas().limit(limits=1):
            return self.run(QuickPolicy(self.model, self.in_numpy), self.env, self.inner)

    def run(self, policy: QuickPolicy, env: Any, source: Acting) -> bool:
        """Run the loop with these for the policy and the env. `source` is as for `Presence`."""
        if not getattr(self.inner, "has_agents", False):
            return self._run(policy, env)
        presence = Presence(self.env, env.step, source)
        with self.inner.skipping_absent_rows():
            goes_on = self._run(policy, StandIn(env, step=presence.step))
        if goes_on:
            drop_absent_rows(self.buffer, presence.acted, getattr(self.model, "batch_size", None))
        return goes_on

    def _run(self, policy: QuickPolicy, env: VecEnv | StandIn) -> bool:
        real = {"self": self.model, "env": self.env, "callback": self.callback}

        def update_locals(variables: Namespace) -> None:
            self.callback.update_locals({**variables, **real})

        model = StandIn(self.model, policy=policy)
        callback = StandIn(self.callback, update_locals=update_locals)
        return self.loop(model, env, callback, self.buffer, self.steps, **self.keywords)
