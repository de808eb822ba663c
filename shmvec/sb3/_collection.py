"""One rollout of an on-policy algorithm, played in the workers.

The result is then put through the callbacks and into the buffer, as SB3's own loop would have.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
import warnings
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from shmvec._engine import caller, each_array
from shmvec._rollout import Lazy, Rollout
from shmvec._sb3_hook.actors import NumpyActor
from shmvec.sb3._actors import actor_for, agrees_with_torch, frozen, numpy_mlp
from shmvec.sb3._lookahead import Lookahead, is_news
from shmvec.sb3._watch import has_callback, watching
from shmvec.sb3._wrapped import chain, has_workers

_BATCH_ROWS = 1024  # A larger batch would not fit in the CPU's cache.


@functools.cache
def _blas() -> Any:
    """Control numpy's threads, which after any use spin for 0.1 s on the workers' cores."""
    import threadpoolctl  # It sets an environment variable, so only those who need it get it.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _as_one_batch(array: Any) -> Any:
    return array.reshape(-1, *array.shape[2:])


def _by_step(obs: Any) -> list[Any]:
    """Split arrays or tensors into steps all at once, which is quicker than indexing for each."""
    if isinstance(obs, dict):
        steps = zip(*map(_by_step, obs.values()), strict=True)
        return [dict(zip(obs, parts, strict=True)) for parts in steps]
    return list(obs.unbind() if isinstance(obs, torch.Tensor) else obs)


class Collection:
    """One rollout on its way into the buffer. Its arrays begin with (step, env)."""

    _actor: Any

    def __init__(self, model: Any, env: VecEnv, buffer: RolloutBuffer, *, is_masked: bool) -> None:
        self.env = env
        self.buffer = buffer
        self._model = model
        self._is_masked = is_masked
        self._inner, *self._wrappers = chain(env)
        self._normalizer = next((x for x in self._wrappers if type(x) is VecNormalize), None)

    def is_exact(self) -> bool:
        """Make the actor, and return whether it acts as the policy does, which numpy may not."""
        self._make_actor()
        if not isinstance(self._actor, NumpyActor):
            return True
        policy, obs = self._model.policy, self._model._last_obs
        with _blas().limit(limits=1):
            return agrees_with_torch(policy, self._actor, self._critic, obs)

    def run(self, ahead: Lookahead, steps: int, callback: BaseCallback) -> bool:
        """Collect with the current policy. Return False if a callback has stopped the training."""
        self.buffer.reset()
        callback.on_rollout_start()
        if has_callback(callback):  # It may just have changed the policy or the normalization.
            self._make_actor()
        ahead.is_sent = True
        with _blas().limit(limits=1):  # With `workers=0` the actor runs in this process.
            raw = self._inner.rollout(self._seeded_actor(), steps)
        return self._take_in(raw, ahead, callback)

    def begin(self, ahead: Lookahead, steps: int) -> None:
        """Have the workers collect during the update. `finish` takes the result."""
        ahead.plan = self._seeded_actor(), steps
        if has_workers(self._inner) and not ahead.must_hold():
            ahead.is_sent = True
            self._inner.rollout_async(*ahead.plan)

    def finish(self, ahead: Lookahead, callback: BaseCallback) -> bool:
        """Like `run`, with the actor that `begin` has made. Values come from the current critic."""
        self._actor = ahead.plan[0]
        self._model.policy.set_training_mode(False)
        self._make_critic()
        was_sent, ahead.is_sent = ahead.is_sent, True
        with _blas().limit(limits=1):
            raw = self._inner.rollout_wait() if was_sent else self._inner.rollout(*ahead.plan)
        ahead.plan = None
        self.buffer.reset()
        tell = functools.partial(self._warn_of_late_use, "on_rollout_start", "on_rollout_end")
        with self._watching(callback, tell):
            callback.on_rollout_start()
        return self._take_in(raw, ahead, callback)

    def _make_actor(self) -> None:
        policy, normalize = self._model.policy, frozen(self._normalizer)
        policy.set_training_mode(False)
        no_seed_yet = np.zeros(2, np.int64)
        self._actor = actor_for(policy, normalize, no_seed_yet, is_masked=self._is_masked)
        self._make_critic()

    def _make_critic(self) -> None:
        """On a CPU, numpy takes a third of torch's time. Without this copy, torch is used."""
        policy = self._model.policy
        is_numpy = policy.device.type == "cpu" and isinstance(self._actor, NumpyActor)
        self._critic: Any = numpy_mlp(policy, critic=True) if is_numpy else None

    def _seeded_actor(self) -> Any:
        self._actor.seed = torch.randint(2**31, (2,)).numpy()
        return self._actor

    def _watching(self, callback: BaseCallback, tell: Any) -> Any:
        return watching(self._inner, tell) if has_callback(callback) else contextlib.nullcontext()

    def _take_in(self, raw: Rollout, ahead: Lookahead, callback: BaseCallback) -> bool:
        """Show each step to the callbacks, and fill the buffer."""
        model, is_watched = self._model, has_callback(callback)
        self._unpack(raw)
        with _blas().limit(limits=1):
            self._evaluate()
        if is_watched:
            self._store(self._rewards)
        all_infos = map(self._infos, range(self._steps))
        try:
            with self._watching(callback, self._note_use):
                for step, infos in enumerate(all_infos):
                    model.num_timesteps += self.env.num_envs
                    if is_watched:
                        self._show(step)
                    callback.update_locals(self._locals(step, infos, callback))
                    if not callback.on_step():
                        return False
                    self._note_episodes(infos, self._dones[step])
                    self._note_time_limits(step, infos)
            self._fill()
        finally:  # The envs have got to the end, wherever the callbacks stopped.
            collections.deque(all_infos, 0)  # VecMonitor has to count the remaining steps.
            model._last_obs = each_array(lambda x: x[-1].copy(), self._obs)
            model._last_episode_starts = self._dones[-1].copy()
            self._update_statistics()
            ahead.is_sent = False
        callback.update_locals({"values": self._values[-1], "n_steps": self._steps})
        callback.on_rollout_end()
        return True

    def _unpack(self, raw: Any) -> None:
        self._raw = raw
        self._steps = len(raw.rewards)
        self._normalize = self._actor.normalize
        self._obs = self._normalize(raw.obs) if self._normalize else raw.obs
        self._actions = raw.extras.get("raw", raw.actions)
        self._dones = raw.terminated | raw.truncated
        self._first_starts = self._model._last_episode_starts
        scale = self._normalizer.normalize_reward if self._normalizer else np.copy
        self._rewards = scale(raw.rewards)
        self._time_limits: list[tuple[int, int, Any]] = []

    def _show(self, step: int) -> None:
        """Set what a callback can read in the trainer to what SB3's loop has at this step."""
        self._shown = self.buffer.pos = step
        self._model._last_obs = self._step_obs[step]
        self._model._last_episode_starts = self._dones[step - 1] if step else self._first_starts
        if self._normalizer is not None:
            self._normalizer.old_obs = each_array(itemgetter(step + 1), self._raw.obs)
            self._normalizer.old_reward = self._raw.rewards[step]

    def _note_use(self, name: str) -> None:
        """A callback has used the env. That is exact only at the step where the envs really are."""
        if self._shown < self._steps - 1:
            in_time = "on_rollout_end" if self._model.overlap else "on_rollout_start"
            self._warn_of_late_use("on_step", in_time, name)

    def _warn_of_late_use(self, hook: str, in_time: str, name: str) -> None:
        if is_news(self._model, f"a late callback in {hook}"):
            warnings.warn(
                f"a callback used the training env's {name} in {hook}, but the workers have "
                "already played the whole rollout. It reads the state at the rollout's end, and "
                "what it changes takes effect only from there. Read a step from "
                f"self.locals['infos'], use the env in {in_time}, or train with SB3's own class.",
                stacklevel=caller()[1],
            )

    def _evaluate(self) -> None:
        """Compute the values, and the log-probabilities under the actor that chose the actions."""
        device, count, extras = self._model.device, self.env.num_envs, self._raw.extras
        if isinstance(self._actor, NumpyActor):
            output, actions = map(_as_one_batch, (extras["output"], self._actions))
            log_probs = self._actor.log_probs(output, actions).astype(np.float32)
        else:
            log_probs = extras["log_prob"]
        self._all_log_probs = log_probs.reshape(-1, count)
        self._all_values = self._values_of(each_array(_as_one_batch, self._obs)).reshape(-1, count)
        # Callbacks get tensors, as in SB3's loop.
        self._values = torch.as_tensor(self._all_values[..., None], device=device).unbind()
        self._log_probs = torch.as_tensor(self._all_log_probs, device=device).unbind()
        self._step_inputs = _by_step(obs_as_tensor(self._obs, device))
        self._step_obs = _by_step(self._obs)

    def _values_of(self, obs: Any) -> Any:
        critic = self._critic or self._values_in_torch
        count = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        batches = (slice(x, x + _BATCH_ROWS) for x in range(0, count, _BATCH_ROWS))
        return np.concatenate([critic(each_array(itemgetter(x), obs)) for x in batches])

    @torch.no_grad()
    def _values_in_torch(self, obs: Any) -> Any:
        policy = self._model.policy
        return policy.predict_values(obs_as_tensor(obs, policy.device)).cpu().numpy()

    def _infos(self, step: int) -> Any:
        """Return a step's infos as they would have come out of the vec wrappers."""
        infos = self._raw.infos.make(step)
        dones, rewards = self._dones[step], self._raw.rewards[step]
        for wrapper in self._wrappers:
            if wrapper is self._normalizer:
                rewards = self._rewards[step]
                for env in dones.nonzero()[0].tolist() if self._normalize else ():
                    last = infos[env]["terminal_observation"]
                    infos[env]["terminal_observation"] = self._normalize(last)
                continue
            result = None, rewards, dones, infos
            below, wrapper.venv = wrapper.venv, types.SimpleNamespace(step_wait=lambda x=result: x)
            try:
                infos = wrapper.step_wait()[3]
            finally:
                wrapper.venv = below
        return infos

    def _locals(self, step: int, infos: list[Any], callback: BaseCallback) -> dict[str, Any]:
        return {
            "self": self._model,
            "env": self.env,
            "callback": callback,
            "rollout_buffer": self.buffer,
            "n_rollout_steps": self._steps,
            "n_steps": step,
            "obs_tensor": self._step_inputs[step],
            "actions": self._actions[step],
            "values": self._values[step],
            "log_probs": self._log_probs[step],
            "clipped_actions": self._raw.actions[step],
            "new_obs": self._step_obs[step + 1],
            "rewards": self._rewards[step],
            "dones": self._dones[step],
            "infos": infos,
            **({"action_masks": self._raw.extras["masks"][step]} if self._is_masked else {}),
        }

    def _note_episodes(self, infos: Any, dones: Any) -> None:
        if isinstance(infos, Lazy):  # An adapter may have thousands of rows, so skip most.
            ended = dones.nonzero()[0]
            infos, dones = list(map(infos.make, ended.tolist())), dones[ended]
        self._model._update_info_buffer(infos, dones)

    def _note_time_limits(self, step: int, infos: list[Any]) -> None:
        for env in self._raw.truncated[step].nonzero()[0].tolist():
            if infos[env].get("TimeLimit.truncated"):
                self._time_limits.append((step, env, infos[env]["terminal_observation"]))

    def _fill(self) -> None:
        model, buffer = self._model, self.buffer
        rewards = self._rewards.copy()
        if self._time_limits:
            steps, envs, last = zip(*self._time_limits, strict=True)
            obs = each_array(lambda *arrays: np.stack(arrays), *last)
            with _blas().limit(limits=1):
                rewards[steps, envs] += model.gamma * self._values_of(obs).ravel()
        self._store(rewards)
        buffer.pos = buffer.buffer_size
        buffer.full = True
        buffer.compute_returns_and_advantage(self._values[-1], self._dones[-1])

    def _store(self, rewards: Any) -> None:
        buffer = self.buffer
        observations: Any = buffer.observations
        pairs = [(observations, self._obs)]
        if isinstance(observations, dict):
            pairs = [(column, self._obs[key]) for key, column in observations.items()]
        for column, seen in pairs:
            column[:] = seen[:-1].reshape(column.shape)
        buffer.actions[:] = self._actions.reshape(buffer.actions.shape)
        buffer.rewards[:] = rewards
        buffer.episode_starts[0] = self._first_starts
        buffer.episode_starts[1:] = self._dones[:-1]
        buffer.values[:] = self._all_values[:-1]
        buffer.log_probs[:] = self._all_log_probs
        if self._is_masked:
            buffer.action_masks[:] = self._raw.extras["masks"]  # type: ignore[attr-defined]

    def _update_statistics(self) -> None:
        wrapper, raw = self._normalizer, self._raw
        if wrapper is None:
            return
        wrapper.old_obs = each_array(lambda x: x[-1].copy(), raw.obs)
        wrapper.old_reward = raw.rewards[-1].copy()
        if wrapper.training and wrapper.norm_obs:
            is_dict = isinstance(wrapper.obs_rms, dict)
            pairs = wrapper.obs_rms.items() if is_dict else [(None, wrapper.obs_rms)]
            for key, moments in pairs:
                obs = raw.obs[key] if is_dict else raw.obs
                moments.update(obs[1:].reshape(-1, *obs.shape[2:]).astype(np.float64))
        returns = np.empty_like(raw.rewards)
        for step, dones in enumerate(self._dones):
            if wrapper.training:
                returns[step] = wrapper.returns = (
                    wrapper.returns * wrapper.gamma + raw.rewards[step]
                )
            wrapper.returns[dones] = 0
        if wrapper.training:
            wrapper.ret_rms.update(returns.ravel())
