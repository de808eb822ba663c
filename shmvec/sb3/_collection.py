"""A rollout of an on-policy algorithm that is played in the workers, and then taken in."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import types
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize
from torch import Tensor

from shmvec._engine import each_array
from shmvec._rollout import Rollout
from shmvec._types import Arguments, Array
from shmvec._worker.sb3.actors import Actor, NumpyActor, TorchActor, count_rows
from shmvec.sb3._acting import NumpyPolicy, draw_noise, frozen, tile_for
from shmvec.sb3._lookahead import Lookahead, warn_once
from shmvec.sb3._networks import NotPlain, blas, for_travel
from shmvec.sb3._own_loop import QuickPolicy, Request
from shmvec.sb3._placement import reads_infos
from shmvec.sb3._stand_in import StandIn
from shmvec.sb3._watch import has_callback, watching
from shmvec.sb3._wrapped import chain, has_workers

_STRETCH_BYTES = 1 << 21  # A long rollout is played in stretches of this size, to bound memory.
_SHORTEST_STRETCH = 16
_BATCH_ROWS = 1024  # A larger batch would not fit in the CPU's cache.
_INFO_KEYS = "episode", "is_success"  # What SB3's loop reads of an env's info.
_LATE_CALLBACK = (
    "a callback used the training env's {} in on_rollout_start or on_step, but with overlap=True "
    "the workers have already played the whole rollout. It reads the state at the rollout's end, "
    "and what it changes takes effect only from there. Read a step from self.locals['infos'], use "
    "the env in on_rollout_end, or leave out overlap=True."
)


def run_in_workers(request: Request, ahead: Lookahead) -> bool:
    """Collect with the current policy. No callback or wrapper may need to see each step."""
    ahead.is_sent = True
    with blas().limit(limits=1):
        if request.env is request.inner and not getattr(request.inner, "has_agents", False):
            _fill(request, _play(request))
        else:
            _Replay(request, _play(request)).run()
    ahead.is_sent = False
    return True


def begin(request: Request, ahead: Lookahead) -> None:
    """Have the workers collect during the update. `finish` takes the result."""
    actor = _actor(request)
    ahead.plan = _with_noise(copy.deepcopy(actor), request, request.steps), request.steps
    if has_workers(request.inner) and not ahead.must_hold():
        ahead.is_sent = True
        request.inner.rollout_async(*ahead.plan)


def finish(request: Request, ahead: Lookahead) -> bool:
    """Take in the rollout that `begin` has planned. Values come from the current critic."""
    inner, (actor, steps) = request.inner, ahead.plan
    if steps != request.steps:
        raise ValueError(
            f"n_steps has become {request.steps}, but with overlap=True a rollout of {steps} steps "
            "has already been begun. Change it between two calls of learn()."
        )
    was_sent, ahead.is_sent = ahead.is_sent, True
    with blas().limit(limits=1):
        if was_sent:
            raw = inner.rollout_wait()
        else:
            raw = inner.rollout(_with_noise(actor, request, steps), steps)
        ahead.plan = None
        replay = _Replay(request, iter([_Stretch.of(request, actor, raw)]))

    def tell(name: str) -> None:
        if replay.steps_left:
            warn_once(request.model, _LATE_CALLBACK.format(name))

    with watching(inner, tell) if has_callback(request.callback) else contextlib.nullcontext():
        goes_on = replay.run()
    ahead.is_sent = False
    return goes_on


def _actor(request: Request) -> Actor:
    """Return the policy as the workers are to run it, from where the model is now."""
    model, quick, wrappers = request.model, request.in_numpy, chain(request.env)[1:]
    if quick is None or not quick.is_current(model.policy):
        policy, quick = for_travel(model.policy), None  # It may be a default policy on a GPU.
        with contextlib.suppress(NotPlain):
            quick = NumpyPolicy(policy)
    actor: Actor
    if quick is not None:
        actor = quick.actor(request.env.num_envs, is_masked=request.is_masked)
    else:
        seed = torch.randint(2**31, (2,)).numpy()
        actor = TorchActor(model.action_space, None, request.is_masked, policy, seed)
    if isinstance(model.action_space, spaces.Box):  # SB3 clips to the model's, not the policy's.
        actor.action_space = model.action_space
    actor.normalize = frozen(next((x for x in wrappers if type(x) is VecNormalize), None))
    actor.first_obs = model._last_obs
    if not reads_infos(request):
        more = (key for x in wrappers if type(x) is VecMonitor for key in x.info_keywords)
        actor._shmvec_info_keys = (*_INFO_KEYS, *more)
    return actor


def _with_noise(actor: Actor, request: Request, steps: int) -> Actor:
    """A plan from a stored training may lack the noise."""
    if isinstance(actor, NumpyActor) and actor.noise is None:
        actor.noise = draw_noise(actor, steps, request.env.num_envs)
    return actor


def _play(request: Request) -> Iterator[_Stretch]:
    """Play each stretch when it is asked for, which is after the one before has been taken in."""
    env, left = request.env, request.steps
    items = spaces.flatdim(env.observation_space) + spaces.flatdim(env.action_space)
    longest = max(_STRETCH_BYTES // (4 * items * env.num_envs), _SHORTEST_STRETCH)
    while left:
        steps = math.ceil(left / math.ceil(left / longest))
        actor = _with_noise(_actor(request), request, steps)
        yield _Stretch.of(request, actor, request.inner.rollout(actor, steps))
        left -= steps


@dataclasses.dataclass
class _Stretch:
    """Steps that the workers have played. Arrays begin with (step, env)."""

    raw: Rollout
    obs: Any
    """The observations as the policy saw them. Like `values`, they have one step more."""
    values: Array
    actions: Array
    log_probs: Array
    dones: Array

    @classmethod
    def of(cls, request: Request, actor: Actor, raw: Rollout) -> _Stretch:
        count, actions = request.env.num_envs, raw.extras.get("raw", raw.actions)
        obs = actor.normalize(raw.obs) if actor.normalize else raw.obs
        each_array(lambda x, first: np.copyto(x[0], first, "unsafe"), obs, request.model._last_obs)
        if isinstance(actor, NumpyActor):
            with np.errstate(all="ignore"):
                log_probs = actor.log_probs(_as_batch(raw.extras["output"]), _as_batch(actions))
        else:
            log_probs = raw.extras["log_prob"]
        values = _values(request, each_array(_as_batch, obs), tile_for(count)).reshape(-1, count)
        dones = raw.terminated | raw.truncated
        return cls(raw, obs, values, actions, log_probs.reshape(-1, count), dones)

    def note_output(self, quick: NumpyPolicy | None, step: int) -> None:
        extras = self.raw.extras
        if quick is not None and "output" in extras:
            masks = extras["masks"][step] if "masks" in extras else None
            quick.note_output(extras["output"][step], masks, quick.networks.log_std)


def _as_batch(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _values(request: Request, obs: object, tile: int) -> Array:
    policy, quick, parts = request.model.policy, request.in_numpy, []
    size = _BATCH_ROWS // tile * tile
    for start in range(0, count_rows(obs), size):
        batch = each_array(itemgetter(slice(start, start + size)), obs)
        if quick is not None:
            parts.append(quick.values(batch, tile))
        else:
            with torch.no_grad():
                values = policy.predict_values(obs_as_tensor(batch, policy.device))
            parts.append(values.numpy(force=True))
    return np.concatenate(parts).ravel()


def _fill(request: Request, stretches: Iterator[_Stretch]) -> None:
    """Fill the buffer as SB3's loop would on an env without wrappers, many steps at a time."""
    model, buffer = request.model, request.buffer
    buffer.reset()
    for stretch in stretches:
        steps = slice(buffer.pos, buffer.pos + len(stretch.dones))
        columns = {
            "observations": each_array(itemgetter(slice(-1)), stretch.obs),
            "actions": stretch.actions,
            "rewards": stretch.raw.rewards,
            "episode_starts": np.vstack(
                [np.asarray(model._last_episode_starts), stretch.dones[:-1]]
            ),
            "values": stretch.values[:-1],
            "log_probs": stretch.log_probs,
            **({"action_masks": stretch.raw.extras["masks"]} if request.is_masked else {}),
        }
        for name, played in columns.items():
            _store(getattr(buffer, name), steps, played)
        _read_infos(request, stretch, buffer.rewards[steps])
        buffer.pos = steps.stop
        model.num_timesteps += stretch.dones.size
        model._last_obs = each_array(lambda x: x[-1].copy(), stretch.obs)
        model._last_episode_starts = stretch.dones[-1].copy()
    stretch.note_output(request.in_numpy, -1)
    buffer.full = buffer.pos == buffer.buffer_size
    buffer.compute_returns_and_advantage(torch.from_numpy(stretch.values[-1]), stretch.dones[-1])


def _store(column: Any, steps: slice, played: Any) -> None:
    if isinstance(column, dict):
        for key, part in column.items():
            _store(part, steps, played[key])
    else:
        column[steps] = played.reshape(column[steps].shape)


def _read_infos(request: Request, stretch: _Stretch, rewards: Array) -> None:
    """Note finished episodes, and add the value of what a time limit has cut off to `rewards`."""
    model, cut = request.model, []
    for step, dones in enumerate(stretch.dones):
        infos, ended = stretch.raw.infos.make(step), dones.nonzero()[0].tolist()  # type: ignore[attr-defined]
        if isinstance(infos, list):
            model._update_info_buffer(infos, dones)
        else:  # An adapter may have thousands of rows, and reports episodes only as they end.
            model._update_info_buffer([infos[env] for env in ended], dones[ended])
        for env in ended:
            if infos[env].get("TimeLimit.truncated"):
                cut.append((step, env, infos[env]["terminal_observation"]))
    if cut:
        steps, envs, last = zip(*cut, strict=True)
        obs = each_array(lambda *arrays: np.stack(arrays), *last)
        rewards[steps, envs] += np.float32(model.gamma) * _values(request, obs, tile=1)


class _Replay:
    """Puts played steps through the vec wrappers and SB3's loop, as if they were happening now."""

    def __init__(self, request: Request, stretches: Iterator[_Stretch]) -> None:
        self.steps_left = request.steps
        self._request = request
        self._stretches = stretches
        self._stretch = next(stretches)
        self._step = 0
        self._wrappers = chain(request.env)[1:]

    def run(self) -> bool:
        request = self._request
        env = StandIn(request.env, step=self.step, env_method=self._masks, has_attr=bool)
        goes_on = request.run(_ReplayedPolicy(request, self), env, self)
        while self.steps_left:  # A callback has stopped the loop, but the envs got to the end.
            request.model._last_obs, _, request.model._last_episode_starts, _ = self.step(None)
        return goes_on

    @property
    def acting(self) -> Array:
        return cast("Array", self._stretch.raw.extras["_acting"][self._step])

    def _current(self) -> tuple[_Stretch, int]:
        if self._step == len(self._stretch.dones):
            self._stretch, self._step = next(self._stretches), 0
        return self._stretch, self._step

    def _masks(self, _: str) -> object:
        stretch, step = self._current()
        return stretch.raw.extras["masks"][step]

    def decision(self) -> list[Array]:
        stretch, step = self._current()
        stretch.note_output(self._request.in_numpy, step)
        return [stretch.actions[step], stretch.values[step, :, None], stretch.log_probs[step]]

    def step(self, _: object) -> Arguments:
        stretch, step = self._current()
        self._step += 1
        self.steps_left -= 1
        raw, after = stretch.raw, lambda x: x[step + 1].copy()
        infos = list(raw.infos.make(step))  # type: ignore[attr-defined]
        result = each_array(after, raw.obs), raw.rewards[step], stretch.dones[step].copy(), infos
        if self._wrappers:
            first = self._wrappers[0]
            inner, first.venv = first.venv, types.SimpleNamespace(step_wait=lambda: result)
            try:
                result = self._request.env.step_wait()
            finally:
                first.venv = inner
        # With overlap, the policy saw observations under older statistics than the wrapper has.
        return (each_array(after, stretch.obs), *result[1:]) if self.steps_left else result


class _ReplayedPolicy(QuickPolicy):
    def __init__(self, request: Request, replay: _Replay) -> None:
        super().__init__(request.model, request.in_numpy)
        self._replay = replay

    def __call__(self, obs: object, **masks: Array) -> list[Tensor]:
        return [torch.as_tensor(x, device=self._model.device) for x in self._replay.decision()]
