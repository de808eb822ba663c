"""From a model to the policy that workers run for it."""

from __future__ import annotations

import copy
import os
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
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

_PLAIN_POLICIES = ActorCriticPolicy, MultiInputActorCriticPolicy
_ACTIVATION_NAMES = {getattr(nn, name): name for name in ACTIVATIONS}
_DEFAULT_SETTINGS = {nn.ELU: ("alpha", 1.0), nn.LeakyReLU: ("negative_slope", 0.01)}


def frozen(wrapper: VecNormalize | None) -> Normalizer | None:
    if wrapper is None or not wrapper.norm_obs:
        return None
    each: Any = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
    moments = {k: (x.mean.copy(), np.sqrt(x.var + wrapper.epsilon)) for k, x in each.items()}
    return Normalizer(moments, wrapper.clip_obs)


def actor_for(policy: Any, normalize: Normalizer | None, seed: Any) -> Actor:
    """With no `seed`, it takes the likeliest actions."""
    space = copy.copy(policy.action_space)
    space._np_random = None  # Actors don't use the space's generator, which is slow to pickle.
    common = space, normalize, seed, seed is None
    if (mlp := numpy_mlp(policy)) is None:
        return TorchActor(*common, _for_travel(policy), os.getpid())
    is_box = isinstance(space, spaces.Box)
    return NumpyActor(*common, mlp, np.exp(_array(policy.log_std)) if is_box else None)


def evaluator_for(model: Any) -> Any:
    policy = getattr(model, "policy", model)
    normalize = frozen(getattr(model, "get_vec_normalize_env", lambda: None)())
    if numpy_mlp(policy) is None:
        return Predictor(_for_travel(policy), normalize)
    return actor_for(policy, normalize, None)


def numpy_mlp(policy: Any, *, critic: bool = False) -> Mlp | None:
    """The actor or the critic, if numpy can do exactly what the policy does."""
    if type(policy) not in _PLAIN_POLICIES or policy.use_sde:
        return None
    features = policy.vf_features_extractor if critic else policy.pi_features_extractor
    inputs, trunk = _inputs(features, policy.observation_space), policy.mlp_extractor
    if inputs is None or type(trunk) is not MlpExtractor:
        return None
    hidden = list(trunk.value_net if critic else trunk.policy_net)
    linears = [*hidden[::2], policy.value_net if critic else policy.action_net]
    names = [*map(_activation_name, hidden[1::2]), "Identity"]
    if len(linears) != len(names):
        return None
    layers = []
    for linear, name in zip(linears, names, strict=True):
        if name is None or type(linear) is not nn.Linear or linear.bias is None:
            return None
        layers.append((_array(linear.weight).T.copy(), _array(linear.bias).copy(), name))
    return Mlp(inputs, layers)


def _inputs(extractor: Any, space: Any) -> dict[str | None, Any] | None:
    """`Mlp.inputs`, or None if the extractor does more than flatten and join vectors."""
    parts: dict[Any, Any]
    if type(extractor) is FlattenExtractor:
        parts = {None: extractor.flatten}
    elif type(extractor) is CombinedExtractor:
        parts = dict(extractor.extractors.items())
    else:
        return None
    inputs: dict[str | None, Any] = {}
    for key, module in parts.items():
        part = space if key is None else space[key]
        if type(module) is not nn.Flatten or is_image_space(part):
            return None
        if isinstance(part, spaces.Box | spaces.MultiBinary):
            inputs[key] = None
        elif isinstance(part, spaces.Discrete):
            inputs[key] = np.array([part.n], np.intp)
        elif isinstance(part, spaces.MultiDiscrete):
            inputs[key] = part.nvec.ravel().astype(np.intp)
        else:
            return None
    return inputs


def _activation_name(module: Any) -> str | None:
    """Its key in `ACTIVATIONS`, or None if it isn't there or has other settings."""
    if type(module) in _DEFAULT_SETTINGS:
        setting, default = _DEFAULT_SETTINGS[type(module)]
        if getattr(module, setting) != default:
            return None
    return _ACTIVATION_NAMES.get(type(module))


def _array(tensor: Any) -> Any:
    """The result may share the tensor's memory."""
    return tensor.numpy(force=True)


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
