"""From a model to the policy that workers run for it."""

from __future__ import annotations

import copy
import os
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from shmvec._sb3_hook.actors import (
    ACTIVATIONS,
    Actor,
    Mlp,
    Normalizer,
    NumpyActor,
    Predictor,
    TorchActor,
)


def frozen(wrapper: VecNormalize | None) -> Normalizer | None:
    if wrapper is None or not wrapper.norm_obs:
        return None
    each: Any = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
    moments = {k: (x.mean.copy(), np.sqrt(x.var + wrapper.epsilon)) for k, x in each.items()}
    return Normalizer(moments, wrapper.clip_obs)


def actor_for(policy: Any, normalize: Normalizer | None, seed: Any) -> Actor:
    """With no `seed`, it takes the likeliest actions."""
    common = policy.action_space, normalize, seed, seed is None
    if (mlp := numpy_mlp(policy)) is None:
        return TorchActor(*common, _for_travel(policy), os.getpid())
    is_box = isinstance(policy.action_space, spaces.Box)
    return NumpyActor(*common, mlp, _array(policy.log_std.exp()) if is_box else None)


def evaluator_for(model: Any) -> Any:
    policy = getattr(model, "policy", model)
    normalize = frozen(getattr(model, "get_vec_normalize_env", lambda: None)())
    if numpy_mlp(policy) is None:
        return Predictor(_for_travel(policy), normalize)
    return actor_for(policy, normalize, None)


def numpy_mlp(policy: Any, *, critic: bool = False) -> Mlp | None:
    """The actor or the critic, if numpy can do exactly what the policy does."""
    if type(policy) is not ActorCriticPolicy or policy.use_sde:
        return None
    features = policy.vf_features_extractor if critic else policy.pi_features_extractor
    parts = type(features), type(policy.mlp_extractor)
    if parts != (FlattenExtractor, MlpExtractor) or is_image_space(policy.observation_space):
        return None
    hidden = policy.mlp_extractor.value_net if critic else policy.mlp_extractor.policy_net
    modules: list[Any] = [*hidden, policy.value_net if critic else policy.action_net, nn.Identity()]
    layers = list(zip(modules[::2], modules[1::2], strict=False))
    for linear, activation in layers:
        name = type(activation).__name__
        is_default = name in ACTIVATIONS and repr(activation) == repr(getattr(nn, name)())
        if type(linear) is not nn.Linear or linear.bias is None or not is_default:
            return None
    space, one_hot = policy.observation_space, None
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        one_hot = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).copy()
    return Mlp(one_hot, [(_array(x.weight.T), _array(x.bias), type(y).__name__) for x, y in layers])


def _array(tensor: Any) -> Any:
    return np.array(tensor.detach().cpu().numpy(), order="C")


def _for_travel(policy: Any) -> Any:
    """On the CPU, without its optimizer or what it last computed."""
    left_out: dict[int, Any] = {}
    for module in policy.modules():
        holders = [module, *(x for x in vars(module).values() if hasattr(x, "proba_distribution"))]
        for holder in holders:
            for name, value in vars(holder).items():
                is_result = getattr(value, "grad_fn", None) is not None or name == "distribution"
                if is_result or name == "optimizer":
                    left_out[id(value)] = None
    return copy.deepcopy(policy, left_out).cpu().eval()
