"""From a model to the function that plays an evaluation's episodes as `evaluate_policy` would."""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from typing import Any

import torch
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy

from shmvec._engine import caller
from shmvec._sb3_hook.actors import ChannelsFirst, FrameStack, Normalizer, Predictor
from shmvec.sb3._acting import NumpyPolicy, frozen
from shmvec.sb3._networks import NotPlain, for_travel
from shmvec.sb3._wrapped import chain

# These wrappers pass observations and actions on as they are.
_ONLOOKERS = vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder


def evaluator_for(model: Any) -> Any:
    """`model` is an algorithm, a policy, or anything else that has a `predict`."""
    parameters = inspect.signature(model.predict).parameters
    is_sb3s = isinstance(model, BaseAlgorithm | BasePolicy)
    if callable(model) and not is_sb3s and "deterministic" not in parameters:
        return model  # Its `predict` is another library's.
    wrappers: list[Any] = []
    needs_masks = "action_masks" in parameters
    if isinstance(model, BaseAlgorithm):
        wrappers = _wrappers_of(model)
        needs_masks |= "action_masks" in inspect.signature(model.policy.predict).parameters
        if _has_own_predict(model):
            return Predictor(_without_training_state(model), wrappers, needs_masks)
        model = model.policy
    if not isinstance(model, torch.nn.Module):
        return Predictor(model, wrappers, needs_masks)
    policy = for_travel(model)
    if [type(x) for x in wrappers] in ([], [Normalizer]):
        with contextlib.suppress(NotPlain):
            actor = NumpyPolicy(policy).actor(1, is_masked=needs_masks)
            actor.normalize = wrappers[0] if wrappers else None
            return actor
    return Predictor(policy, wrappers, needs_masks)


def _has_own_predict(model: BaseAlgorithm) -> bool:
    """SB3's and sb3-contrib's algorithms leave a deterministic `predict` to their policy."""
    package = str(getattr(model.predict, "__module__", "")).partition(".")[0]
    return "predict" in vars(model) or package not in ("stable_baselines3", "sb3_contrib")


def _without_training_state(model: Any) -> Any:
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


def _wrappers_of(model: BaseAlgorithm) -> list[Any]:
    """What the vec wrappers of the model's env do to observations, from the inside out."""
    steps: list[Any] = []
    for wrapper in chain(model.get_env())[1:]:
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
                f"the model's env has a {kind.__name__}, which evaluate() can't apply where the "
                "envs are. Use SB3's evaluate_policy on the wrapped env. If this wrapper changes "
                "neither observations nor actions, pass a model whose env doesn't have it."
            )
    if steps and isinstance(steps[-1], ChannelsFirst):
        steps.pop()  # `predict` transposes the images that need it.
    was_normalized = isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None
    if was_normalized and model.get_vec_normalize_env() is None:
        warnings.warn(
            "this model was trained under VecNormalize, but its env has none now, so evaluate() "
            "gives it raw observations. Load it with load(path, VecNormalize.load(stats, env)).",
            stacklevel=caller()[1],
        )
    return steps
