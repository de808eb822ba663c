"""From a model to the function that plays an evaluation's episodes as `evaluate_policy` would."""

from __future__ import annotations

import contextlib
import copy
import gc
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from shmvec._isolation.code import parameters_of
from shmvec._rollout import keywords_of
from shmvec._types import Policy, Space
from shmvec._worker.sb3.actors import (
    ChannelsFirst,
    FrameStack,
    Normalizer,
    ObsStep,
    Predictor,
    Wrapped,
)
from shmvec.sb3._acting import NumpyPolicy, frozen
from shmvec.sb3._networks import NotPlain, for_travel
from shmvec.sb3._wrapped import chain

# These wrappers pass observations and actions on as they are.
_ONLOOKERS = vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder


def evaluator_for(model: object, env: VecEnv) -> Policy:
    """`model` is an algorithm, a policy, anything else that has a `predict`, or a function.

    `env` is what `evaluate` was called on, with its vec wrappers.
    """
    parameters = parameters_of(model.predict) if hasattr(model, "predict") else {}
    is_sb3s = isinstance(model, BaseAlgorithm | BasePolicy)
    if callable(model) and not is_sb3s and "deterministic" not in parameters:
        # It has no `predict`, or one of another library.
        wrappers = _steps_of(env)
        return Wrapped(model, wrappers, keywords_of(model)) if wrappers else model
    wrappers = _wrappers_for(model, env)
    needs_masks = "action_masks" in parameters
    if isinstance(model, BaseAlgorithm):
        needs_masks |= "action_masks" in parameters_of(model.policy.predict)
        if _has_own_predict(model):
            return Predictor(_without_training_state(model), wrappers, needs_masks)
        model = model.policy
    if not isinstance(model, torch.nn.Module):
        return Predictor(model, wrappers, needs_masks)
    policy: Any = for_travel(model)
    normalizers = [x for x in wrappers if isinstance(x, Normalizer)][:1]
    if len(normalizers) == len(wrappers):
        with contextlib.suppress(NotPlain):
            actor = NumpyPolicy(policy).actor(1, is_masked=needs_masks)
            actor.normalize = next(iter(normalizers), None)
            return actor
    return Predictor(policy, wrappers, needs_masks)


def _has_own_predict(model: BaseAlgorithm) -> bool:
    """SB3's and sb3-contrib's algorithms leave a deterministic `predict` to their policy."""
    package = str(getattr(model.predict, "__module__", "")).partition(".")[0]
    return "predict" in vars(model) or package not in ("stable_baselines3", "sb3_contrib")


def _without_training_state(model: BaseAlgorithm) -> BaseAlgorithm:
    """A copy that has only its policy and what `save` would keep."""
    if "predict" in vars(model):  # A replaced method may be bound to the whole model.
        raise ValueError(
            "evaluate() can't copy a model whose predict was replaced on the object. Override it "
            "in a subclass, or pass a function from observations to actions."
        )
    light = copy.copy(model)
    for name in model._excluded_save_params():
        vars(light).pop(name, None)
    light.policy = for_travel(model.policy)
    light.device = torch.device("cpu")
    return light


def _frame_stack(stacked: Any) -> FrameStack:
    each = getattr(stacked, "sub_stacked_observations", {None: stacked})
    parts = {key: (x.stack_dimension, x.stacked_obs.dtype) for key, x in each.items()}
    return FrameStack(stacked.n_stack, parts)


def _holders_of(value: object, kind: type, attribute: str) -> list[Any]:
    """Return the live objects of this class that have the value under this attribute."""
    referrers = gc.get_referrers(value)  # Each is a holder itself, or the dict of its attributes.
    referrers += gc.get_referrers(*(x for x in referrers if type(x) is dict))
    return [x for x in referrers if issubclass(type(x), kind) and vars(x).get(attribute) is value]


def _wrappers_for(given: object, env: VecEnv) -> list[ObsStep]:
    """Return the steps of the env's own vec wrappers, or else those of the model's env."""
    owners = _holders_of(given, BaseAlgorithm, "policy") if isinstance(given, BasePolicy) else []
    model = given if isinstance(given, BaseAlgorithm) else next(iter(owners), None)
    own_env = model.get_env() if model else None
    used = env if _steps_of(env) or vec_env.unwrap_vec_normalize(env) else own_env or env
    steps = _steps_of(used)
    if _lacks_statistics(model, own_env, env, used):
        raise ValueError(
            "this model seems to have been trained under VecNormalize, and would not get those "
            "statistics here. Call evaluate() on the wrapped env, as in "
            "VecNormalize.load(path, env).evaluate(model, seeds)."
        )
    if steps and isinstance(steps[-1], ChannelsFirst):
        steps.pop()  # `predict` transposes the images that need it.
    return steps


def _lacks_statistics(
    model: BaseAlgorithm | None, own_env: VecEnv | None, env: VecEnv, used: VecEnv
) -> bool:
    """`used` is the one of the two envs whose vec wrappers apply."""
    if model is not None and own_env is not None and _normalizes(own_env):
        return not _normalizes(used) or (model.num_timesteps > 0 and _is_new(used))
    if vec_env.unwrap_vec_normalize(used) is not None:
        return _is_new(used) and (model is None or model.num_timesteps > 0)
    # A model without an env keeps little trace, but the env that it is to play may be wrapped.
    return _was_normalized_before(model) or (own_env is None and _is_under_normalizer(env))


def _normalizes(env: VecEnv) -> bool:
    return any(isinstance(x, vec_env.VecNormalize) and x.norm_obs for x in chain(env))


def _is_new(env: VecEnv) -> bool:
    """Whether the env is under a `VecNormalize` that has seen no observation."""
    normalizers = (x for x in chain(env) if isinstance(x, vec_env.VecNormalize) and x.norm_obs)
    held = (x.obs_rms for x in normalizers)
    parts = (part for x in held for part in (x.values() if isinstance(x, dict) else [x]))
    return any(part.count < 1 for part in parts)


def _was_normalized_before(model: BaseAlgorithm | None) -> bool:
    """Whether a model has lost the `VecNormalize` that it had, by what its file still shows."""
    if model is None or model._last_original_obs is None or model.get_vec_normalize_env():
        return False
    if (is_noted := vars(model).get("_was_normalized")) is not None:
        return bool(is_noted)
    if isinstance(model, OnPolicyAlgorithm):
        return True
    # An off-policy algorithm keeps an "original" observation with or without that wrapper.
    seen, original = model._last_obs, model._last_original_obs  # `load` may have dropped the first.
    space = model.observation_space
    return seen is not None and _is_within(space, original) and not _is_within(space, seen)


def _is_within(space: Space, batch: Any) -> bool:
    if isinstance(space, spaces.Dict):
        return all(_is_within(part, batch[key]) for key, part in space.items())
    return not isinstance(space, spaces.Box) or bool(
        ((space.low <= batch) & (batch <= space.high)).all()
    )


def _is_under_normalizer(env: VecEnv) -> bool:
    outer = _holders_of(env, vec_env.VecEnvWrapper, "venv")
    return any(_normalizes(x) or _is_under_normalizer(x) for x in outer)


def _steps_of(env: VecEnv) -> list[ObsStep]:
    """Return what the env's vec wrappers do to observations, from the inside out."""
    steps: list[ObsStep] = []
    for wrapper in chain(env)[1:]:
        kind = type(wrapper)
        if kind is vec_env.VecNormalize:
            steps += filter(None, [frozen(wrapper)])
        elif kind is vec_env.VecFrameStack:
            steps.append(_frame_stack(wrapper.stacked_obs))
        elif kind is vec_env.VecTransposeImage:
            if not wrapper.skip:
                steps.append(ChannelsFirst(vars(wrapper).get("image_space_keys", [])))
        elif kind not in _ONLOOKERS:
            raise ValueError(
                f"evaluate() can't apply a {kind.__name__} where the envs are. Use SB3's "
                "evaluate_policy on the wrapped env. If this wrapper changes neither observations "
                "nor actions, pass an env and a model without it."
            )
    return steps
