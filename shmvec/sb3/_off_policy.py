"""Off-policy algorithms whose envs take their next step during the gradient steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import stable_baselines3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from shmvec._types import Arguments, Array, Function
from shmvec.sb3._lookahead import Lookahead, LooksAhead, warn_once
from shmvec.sb3._stand_in import StandIn
from shmvec.sb3._vec_env import ShmVecEnv
from shmvec.sb3._watch import has_callback, watching
from shmvec.sb3._wrapped import chain, note_training

if TYPE_CHECKING:  # The mixin is used only beside such a class.
    _Algorithm = OffPolicyAlgorithm
else:
    _Algorithm = object

_LATE_CALLBACK = (
    "a callback used the training env in on_rollout_start, but the envs have already taken the "
    "rollout's first step. It reads the state after that step, and what it changes takes effect "
    "only from there. Use the env in on_step or on_rollout_end, or train with SB3's own class."
)


class _StepsAhead(LooksAhead, _Algorithm):
    """SB3's own loop runs, but each rollout's first step begins before the previous update."""

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, *arguments: object, **keywords: object
    ) -> RolloutReturn:
        """Collect as SB3 does, and then begin the next step if an update follows."""
        own_loop: Function = super().collect_rollouts
        ahead = self._lookahead or Lookahead()
        with contextlib.ExitStack() as watch:
            stepped: object = env
            if ahead.plan is not None:
                if (
                    not ahead.is_sent
                ):  # The step was held back for a save, and is sent before any callback runs.
                    env.step_async(ahead.plan[0])
                    ahead.is_sent = True
                stepped = _first_step_begun(env, ahead, watch)
                watch.enter_context(_choosing(self, ahead.plan))
                if has_callback(callback):
                    inner = chain(env)[0]
                    watch.enter_context(watching(inner, lambda _: warn_once(self, _LATE_CALLBACK)))
            result: RolloutReturn = own_loop(stepped, callback, *arguments, **keywords)
        has_more = result.continue_training and self.num_timesteps < self._total_timesteps
        will_update = self.num_timesteps > self.learning_starts and self.gradient_steps != 0
        if has_more and will_update and self._looks_ahead_on(env):
            self._begin_step(env, ahead)
        return result

    def _begin_step(self, env: VecEnv, ahead: Lookahead) -> None:
        if (obstacle := _obstacle(env)) is not None:
            note_training(env, "collecting", f"between the updates, because {obstacle}")
            warn_once(self, f"the envs wait during gradient steps, as in SB3, because {obstacle}")
            return
        note_training(env, "collecting", "one step during each update")
        ahead.plan = self._sample_action(self.learning_starts, self.action_noise, env.num_envs)
        if not ahead.must_hold():
            env.step_async(ahead.plan[0])
            ahead.is_sent = True

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_sample_action"]

    def _end_early(self, ahead: Lookahead) -> None:
        """Store the step that was begun, so that the buffer has no gap if training goes on."""
        assert self.env is not None and self.replay_buffer is not None
        if chain(self.env)[0].waiting:
            result: Arguments = self.env.step_wait()
            obs, rewards, dones, infos = result
            self.num_timesteps += self.env.num_envs
            self._update_info_buffer(infos, dones)
            self._store_transition(self.replay_buffer, ahead.plan[1], obs, rewards, dones, infos)


@contextlib.contextmanager
def _choosing(model: OffPolicyAlgorithm, plan: tuple[Array, Array]) -> Iterator[None]:
    """Have `_sample_action` return the planned actions, so that it doesn't draw them again."""
    patched = vars(model).get("_sample_action")
    vars(model)["_sample_action"] = lambda *_, **__: plan
    try:
        yield
    finally:
        del model._sample_action
        if patched is not None:
            vars(model)["_sample_action"] = patched


def _first_step_begun(env: VecEnv, ahead: Lookahead, watch: contextlib.ExitStack) -> StandIn:
    """Stand in for the vec env in SB3's loop, and answer its first `step` with the plan's."""

    def step(actions: Array) -> object:
        watch.close()
        was_sent = ahead.is_sent
        ahead.plan = None
        ahead.is_sent = False
        return env.step_wait() if was_sent else env.step(actions)

    return StandIn(env, step=step)


def _obstacle(env: VecEnv) -> str | None:
    inner, *wrappers = chain(env)
    if not isinstance(inner, ShmVecEnv):
        return f"the env is a {type(inner).__name__}, not a ShmVecEnv"
    for layer in (inner, *wrappers):
        if getattr(layer.step, "__func__", None) not in (ShmVecEnv.step, VecEnv.step):
            return f"{type(layer).__name__} has a step of its own"
    return None


class SAC(_StepsAhead, stable_baselines3.SAC):  # type: ignore[misc,unused-ignore]
    """SB3's SAC. The envs of a `ShmVecEnv` take their next step during its gradient steps."""


class TD3(_StepsAhead, stable_baselines3.TD3):  # type: ignore[misc,unused-ignore]
    """SB3's TD3. The envs of a `ShmVecEnv` take their next step during its gradient steps."""


class DQN(_StepsAhead, stable_baselines3.DQN):  # type: ignore[misc,unused-ignore]
    """SB3's DQN. The envs of a `ShmVecEnv` take their next step during its gradient steps."""
