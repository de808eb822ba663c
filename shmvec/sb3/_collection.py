"""SB3's `collect_rollouts`, with the stepping done in the workers."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import types
import warnings
import weakref
from operator import itemgetter
from typing import Any

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from shmvec._engine import caller, each_array
from shmvec._rollout import Lazy
from shmvec._sb3_hook.actors import NumpyActor
from shmvec.sb3._actors import actor_for, agrees_with_torch, frozen, numpy_mlp
from shmvec.sb3._adapter import Adapter
from shmvec.sb3._payoff import why_workers_lose
from shmvec.sb3._vec_env import ShmVecEnv
from shmvec.sb3._watch import watching
from shmvec.sb3._wrapped import chain

LOG = logging.getLogger("shmvec")
_BATCH_ROWS = 1024  # More would leave the cache.
# What each model's user has been told of. It isn't kept on the model, which is saved whole.
_told: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class WorkerRollouts:
    """A mixin for on-policy algorithms: `class TRPO(WorkerRollouts, sb3_contrib.TRPO)`.

    On a `ShmVecEnv`, under `VecNormalize` and `VecMonitor` or not, workers run the policy for a
    whole rollout. Callbacks get each step afterwards. What it can't do exactly is left to SB3's own
    loop, with one warning. So is what the workers would do more slowly, with one line in the log.
    """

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
        own: Any = super().collect_rollouts  # type: ignore[misc]
        obstacle = _obstacle(self, env, rollout_buffer, own)
        reason = obstacle or why_workers_lose(self.policy, chain(env)[0], n_rollout_steps)
        if reason is None:
            collection = _Collection(self, env, rollout_buffer, n_rollout_steps)
            if collection.is_exact():
                return collection.run(callback)
            reason = obstacle = "this policy gives other results in numpy than in torch"
        if _is_news(self, reason):
            message = f"collecting rollouts with SB3's own loop, because {reason}"
            if obstacle:
                warnings.warn(message, stacklevel=caller()[1])
            else:
                LOG.info(message)
        return bool(own(env, callback, rollout_buffer, n_rollout_steps, *more, **keywords))


class PPO(WorkerRollouts, stable_baselines3.PPO):  # type: ignore[misc,unused-ignore]
    """SB3's PPO, whose rollouts on a `ShmVecEnv` are collected in the workers."""


class A2C(WorkerRollouts, stable_baselines3.A2C):  # type: ignore[misc,unused-ignore]
    """SB3's A2C, whose rollouts on a `ShmVecEnv` are collected in the workers if `n_steps` >= 8."""


@functools.cache
def _blas() -> Any:
    """numpy's threads. Once used they spin for 0.1 s, on cores that torch and the workers need."""
    import threadpoolctl  # It sets an environment variable, so only those who need it get it.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _is_news(model: Any, topic: str) -> bool:
    """Return True the first time that it is asked for this model and topic."""
    told = _told.setdefault(model, set())
    is_news = topic not in told
    told.add(topic)
    return is_news


def _obstacle(model: Any, env: VecEnv, buffer: RolloutBuffer, own_loop: Any) -> str | None:
    inner, *wrappers = chain(env)
    kinds = [type(wrapper) for wrapper in wrappers]
    if isinstance(inner, Adapter):
        if not hasattr(type(inner.vector_env), "rollout"):
            return f"a {type(inner.vector_env).__name__} has no rollout()"
    elif not isinstance(inner, ShmVecEnv):
        return f"the env is a {type(inner).__name__}, not a ShmVecEnv"
    elif not inner._has_own_halves or type(inner).step is not ShmVecEnv.step:
        return f"{type(inner).__name__} has a step of its own"
    for kind in kinds:
        if kind not in (VecNormalize, VecMonitor) or kinds.count(kind) > 1:
            return f"workers can't apply {kind.__name__}"
    if type(buffer) not in (RolloutBuffer, DictRolloutBuffer):
        return f"it can't fill a {type(buffer).__name__}"
    if own_loop.__func__ is not OnPolicyAlgorithm.collect_rollouts:
        return f"{type(model).__name__} inherits a collect_rollouts of its own"
    if model.use_sde:
        return "gSDE draws its noise in the trainer"
    if model.policy.squash_output:
        return "the policy squashes its actions"
    return None


def _as_one_batch(array: Any) -> Any:
    return array.reshape(-1, *array.shape[2:])


def _by_step(obs: Any) -> list[Any]:
    """Split arrays or tensors into steps all at once, which is quicker than indexing for each."""
    if isinstance(obs, dict):
        steps = zip(*map(_by_step, obs.values()), strict=True)
        return [dict(zip(obs, parts, strict=True)) for parts in steps]
    return list(obs.unbind() if isinstance(obs, torch.Tensor) else obs)


class _Collection:
    """Of one rollout. Arrays begin with (step, env)."""

    def __init__(self, model: Any, env: VecEnv, buffer: RolloutBuffer, steps: int) -> None:
        self._model = model
        self._env = env
        self._buffer = buffer
        self._steps = steps
        self._inner, *self._wrappers = chain(env)
        self._normalizer = next((x for x in self._wrappers if type(x) is VecNormalize), None)

    def is_exact(self) -> bool:
        """Whether the workers would act as the policy does. Only a numpy actor could differ."""
        policy = self._model.policy
        policy.set_training_mode(False)
        self._make_actor()
        if not isinstance(self._actor, NumpyActor):
            return True
        with _blas().limit(limits=1):
            return agrees_with_torch(policy, self._actor, self._critic, self._model._last_obs)

    def run(self, callback: BaseCallback) -> bool:
        model, buffer = self._model, self._buffer
        has_callback = type(callback) is not ConvertCallback or callback.callback is not None
        buffer.reset()
        callback.on_rollout_start()
        if has_callback:  # It may just have changed the policy or the normalization.
            self._make_actor()
        with _blas().limit(limits=1):  # The critic runs in this process, and the actor may too.
            self._roll()
            self._evaluate()
        self._first_starts = model._last_episode_starts
        if has_callback:
            self._store(self._rewards)
        all_infos = map(self._infos, range(self._steps))
        watch = watching(self._inner, self._note_use) if has_callback else contextlib.nullcontext()
        try:
            with watch:
                for step, infos in enumerate(all_infos):
                    model.num_timesteps += self._env.num_envs
                    if has_callback:
                        self._show(step)
                    callback.update_locals(self._locals(step, infos, callback))
                    if not callback.on_step():
                        return False
                    self._note_episodes(infos, self._dones[step])
                    self._note_time_limits(step, infos)
            self._fill()
        finally:  # The envs have got to the end, wherever the callbacks stopped.
            collections.deque(all_infos, 0)  # For VecMonitor.
            model._last_obs = each_array(lambda x: x[-1].copy(), self._obs)
            model._last_episode_starts = self._dones[-1].copy()
            self._update_statistics()
        callback.update_locals({"values": self._values[-1], "n_steps": self._steps})
        callback.on_rollout_end()
        return True

    def _make_actor(self) -> None:
        policy = self._model.policy
        self._normalize = frozen(self._normalizer)
        self._actor: Any = actor_for(policy, self._normalize, np.zeros(2, np.int64))
        is_numpy = policy.device.type == "cpu" and isinstance(self._actor, NumpyActor)
        self._critic: Any = numpy_mlp(policy, critic=True) if is_numpy else None

    def _roll(self) -> None:
        self._actor.seed = torch.randint(2**31, (2,)).numpy()
        raw: Any = self._inner.rollout(self._actor, self._steps)
        self._raw = raw
        self._obs = self._normalize(raw.obs) if self._normalize else raw.obs
        self._actions = raw.extras.get("raw", raw.actions)
        self._dones = raw.terminated | raw.truncated
        scale = self._normalizer.normalize_reward if self._normalizer else np.copy
        self._rewards = scale(raw.rewards)
        self._time_limits: list[tuple[int, int, Any]] = []

    def _show(self, step: int) -> None:
        """Set what a callback can read in the trainer to what SB3's loop has at this step."""
        self._shown = self._buffer.pos = step
        self._model._last_obs = self._step_obs[step]
        self._model._last_episode_starts = self._dones[step - 1] if step else self._first_starts
        if self._normalizer is not None:
            self._normalizer.old_obs = each_array(itemgetter(step + 1), self._raw.obs)
            self._normalizer.old_reward = self._raw.rewards[step]

    def _note_use(self, name: str) -> None:
        """A callback has used the env. That is exact only at the step where the envs really are."""
        if self._shown < self._steps - 1 and _is_news(self._model, "a late callback"):
            warnings.warn(
                f"a callback used the training env's {name} in on_step, but the workers have "
                "already played the whole rollout. It reads the state at the rollout's end, and "
                "what it changes takes effect only from there. Read the step from "
                "self.locals['infos'], use the env in on_rollout_start or on_rollout_end, or "
                "train with SB3's own class.",
                stacklevel=caller()[1],
            )

    def _evaluate(self) -> None:
        """Values and log-probabilities, in few large batches."""
        model, count = self._model, self._env.num_envs
        self._inputs = obs_as_tensor(self._obs, model.device)
        if self._critic:
            values, log_probs = map(torch.as_tensor, self._in_numpy())
        else:
            values, log_probs = self._in_torch()
        self._all_values = values.reshape(-1, count, 1)
        self._all_log_probs = log_probs.reshape(-1, count)
        self._values = self._all_values.unbind()
        self._log_probs = self._all_log_probs.unbind()
        self._step_inputs = _by_step(self._inputs)
        self._step_obs = _by_step(self._obs)

    def _in_numpy(self) -> tuple[Any, Any]:
        """On a CPU this takes a third of torch's time, and the actor needn't run again."""
        arrays = self._obs, self._raw.extras["output"], self._actions
        obs, output, actions = (each_array(_as_one_batch, x) for x in arrays)
        return self._values_of(obs), self._actor.log_probs(output, actions).astype(np.float32)

    def _values_of(self, obs: Any) -> Any:
        if not self._critic:
            policy = self._model.policy
            with torch.no_grad():
                return policy.predict_values(policy.obs_to_tensor(obs)[0]).cpu().numpy()
        count = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        batches = (slice(x, x + _BATCH_ROWS) for x in range(0, count, _BATCH_ROWS))
        return np.concatenate([self._critic(each_array(itemgetter(x), obs)) for x in batches])

    @torch.no_grad()
    def _in_torch(self) -> tuple[Any, Any]:
        policy = self._model.policy
        actions = torch.as_tensor(self._actions, device=policy.device).flatten(0, 1)
        flat = each_array(lambda x: x.flatten(0, 1), self._inputs)
        values, log_probs = [], []
        for start in range(0, len(actions), _BATCH_ROWS):
            rows = slice(start, min(start + _BATCH_ROWS, len(actions)))
            chosen = actions[rows].flatten(1) if actions.ndim > 1 else actions[rows]
            obs = each_array(lambda x, rows=rows: x[rows], flat)
            value, log_prob, _ = policy.evaluate_actions(obs, chosen)
            values.append(value)
            log_probs.append(log_prob)
        values.append(policy.predict_values(each_array(lambda x: x[-1], self._inputs)))
        return torch.cat(values), torch.cat(log_probs)

    def _infos(self, step: int) -> Any:
        """As they would have come out of the wrappers."""
        infos = self._raw.infos.make(step)
        dones, rewards = self._dones[step], self._raw.rewards[step]
        for wrapper in self._wrappers:
            if wrapper is self._normalizer:
                rewards = self._rewards[step]
                for env in dones.nonzero()[0].tolist() if self._normalize else ():
                    last = infos[env]["terminal_observation"]
                    infos[env]["terminal_observation"] = self._normalize(last)  # type: ignore[misc]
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
            "env": self._env,
            "callback": callback,
            "rollout_buffer": self._buffer,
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
        }

    def _note_episodes(self, infos: Any, dones: Any) -> None:
        if isinstance(infos, Lazy):  # An adapter's. With thousands of rows, most are never made.
            ended = dones.nonzero()[0]
            infos, dones = list(map(infos.make, ended.tolist())), dones[ended]
        self._model._update_info_buffer(infos, dones)

    def _note_time_limits(self, step: int, infos: list[Any]) -> None:
        for env in self._raw.truncated[step].nonzero()[0].tolist():
            if infos[env].get("TimeLimit.truncated"):
                self._time_limits.append((step, env, infos[env]["terminal_observation"]))

    def _fill(self) -> None:
        model, buffer = self._model, self._buffer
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
        buffer = self._buffer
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
        buffer.values[:] = self._all_values[:-1, :, 0].cpu().numpy()
        buffer.log_probs[:] = self._all_log_probs.cpu().numpy()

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
