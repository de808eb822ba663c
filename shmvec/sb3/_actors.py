"""From a model to the policy that workers run for it."""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.overrides import TorchFunctionMode

from shmvec._engine import each_array
from shmvec._sb3_hook.actors import (
    ACTIVATIONS,
    Actor,
    Mlp,
    Normalizer,
    NumpyActor,
    TorchActor,
)

_PLAIN_POLICIES = ActorCriticPolicy, MultiInputActorCriticPolicy
_PLAIN_DISTRIBUTIONS = {
    spaces.Box: distributions.DiagGaussianDistribution,
    spaces.Discrete: distributions.CategoricalDistribution,
    spaces.MultiDiscrete: distributions.MultiCategoricalDistribution,
    spaces.MultiBinary: distributions.BernoulliDistribution,
}
_CHECKED_ROWS = 3
_checked_whole: weakref.WeakSet[Any] = weakref.WeakSet()
_ACTIVATION_NAMES = {getattr(nn, name): name for name in ACTIVATIONS}
_DEFAULT_SETTINGS = {nn.ELU: ("alpha", 1.0), nn.LeakyReLU: ("negative_slope", 0.01)}


def frozen(wrapper: VecNormalize | None) -> Normalizer | None:
    if wrapper is None or not wrapper.norm_obs:
        return None
    each: Any = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
    moments = {k: (x.mean.copy(), np.sqrt(x.var + wrapper.epsilon)) for k, x in each.items()}
    return Normalizer(moments, wrapper.clip_obs)


def actor_for(policy: Any, normalize: Normalizer | None, seed: Any, *, is_masked: bool) -> Actor:
    """Copy the policy for the workers. With no `seed`, the copy takes the likeliest actions."""
    space = copy.copy(policy.action_space)
    if _is_maskable(policy) and isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2))  # It has two logits for each bit.
    space._np_random = None  # Actors don't use the space's generator, which is slow to pickle.
    common = space, normalize, seed, seed is None, is_masked
    if (mlp := numpy_mlp(policy)) is None:
        return TorchActor(*common, for_travel(policy))
    is_box = isinstance(space, spaces.Box)
    return NumpyActor(*common, mlp, np.exp(_array(policy.log_std)) if is_box else None)


def agrees_with_torch(policy: Any, actor: NumpyActor, critic: Mlp | None, obs: Any) -> bool:
    """Whether numpy computes what the policy does, on a few rows of the batch `obs`.

    This notices what `numpy_mlp` can't see, such as a patched class. It draws no random number.
    The distribution, which takes longer than the networks, is compared only until it has agreed.
    """
    obs = each_array(_rows_to_check, obs)
    inputs, output = obs_as_tensor(obs, policy.device), actor.mlp(obs)
    with torch.no_grad():
        features = policy.extract_features(inputs)
        for_actor, for_critic = features if isinstance(features, tuple) else (features, features)
        trunk = policy.mlp_extractor
        pairs = [(output, _array(policy.action_net(trunk.forward_actor(for_actor))))]
        if critic is not None:
            pairs.append((critic(obs), _array(policy.value_net(trunk.forward_critic(for_critic)))))
        if policy not in _checked_whole:
            actions, _, log_probs = map(_array, policy(inputs, deterministic=True))
            pairs.append((actor.log_probs(output, actions), log_probs))
            if isinstance(actor.action_space, spaces.Box):
                pairs.append((output, actions.reshape(output.shape)))
    # Rounding errors grow with the inputs, and a GPU may multiply with fewer digits.
    scale = max(float(abs(x).max()) for x in (obs.values() if isinstance(obs, dict) else [obs]))
    precision = 1e-4 if policy.device.type == "cpu" else 1e-2
    agrees = not any(
        (abs(found - expected) > precision * (1 + scale / 10 + abs(expected))).any()
        for found, expected in pairs
    )
    if agrees:
        _checked_whole.add(policy)
    return agrees


def _rows_to_check(array: Any) -> Any:
    """A few rows, and the same rows shifted, since unlike networks may agree on zeros."""
    rows = array[:_CHECKED_ROWS]
    if rows.dtype.kind != "f":
        return np.concatenate([rows, rows])
    shift = np.cos(np.arange(rows.size)).astype(rows.dtype).reshape(rows.shape)
    return np.concatenate([rows, rows + shift])


def numpy_mlp(policy: Any, *, critic: bool = False) -> Mlp | None:
    """The actor or the critic, if numpy can do exactly what the policy does."""
    if not _is_as_sb3_made_it(policy):
        return None
    features = policy.vf_features_extractor if critic else policy.pi_features_extractor
    if policy.share_features_extractor and features is not policy.features_extractor:
        return None
    inputs, trunk = _inputs(features, policy.observation_space), policy.mlp_extractor
    if inputs is None or type(trunk) is not MlpExtractor:
        return None
    network = trunk.value_net if critic else trunk.policy_net
    if type(network) is not nn.Sequential:
        return None
    hidden = list(network)
    linears = [*hidden[::2], policy.value_net if critic else policy.action_net]
    names = [*map(_activation_name, hidden[1::2]), "Identity"]
    if len(linears) != len(names):
        return None
    layers = []
    for linear, name in zip(linears, names, strict=True):
        if name is None or type(linear) is not nn.Linear:
            return None
        weight, bias = linear.weight, linear.bias
        if any(type(x) is not nn.Parameter or x.dtype != torch.float32 for x in (weight, bias)):
            return None
        layers.append((_array(weight).T.copy(), _array(bias).copy(), name))
    return Mlp(inputs, layers)


def _is_as_sb3_made_it(policy: Any) -> bool:
    """Whether it has SB3's own class and distribution, no hook, and no replaced method."""
    if _is_maskable(policy):
        module = sys.modules["sb3_contrib.common.maskable.distributions"]
        plain_distribution: Any = type(module.make_masked_proba_distribution(policy.action_space))
    elif type(policy) in _PLAIN_POLICIES and not policy.use_sde:
        plain_distribution = _PLAIN_DISTRIBUTIONS.get(type(policy.action_space))
    else:
        return False
    if policy.squash_output or type(policy.action_dist) is not plain_distribution:
        return False
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return False
    modules = [policy]
    for module in modules:  # The list grows. `policy.modules()` would build every name too.
        if module._forward_hooks or module._forward_pre_hooks:
            return False
        modules += [x for x in module._modules.values() if x is not None]
    return not any(map(_has_replaced_method, [policy.action_dist, *modules]))


def _is_maskable(policy: Any) -> bool:
    """Whether the policy has one of sb3-contrib's own masked classes, and not a subclass."""
    if (module := sys.modules.get("sb3_contrib.common.maskable.policies")) is None:
        return False
    kinds = module.MaskableActorCriticPolicy, module.MaskableMultiInputActorCriticPolicy
    return type(policy) in kinds


def _has_replaced_method(value: Any) -> bool:
    kind: Any = type(value)
    return not _methods(kind).isdisjoint(vars(value))


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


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


class _WithoutGraphs(TorchFunctionMode):
    """Lets `deepcopy` take tensors that were computed from weights, as gSDE's are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().cpu().clone()
        return func(*args, **(kwargs or {}))


def for_travel(policy: Any) -> Any:
    """A copy on the CPU, without its optimizer or the distribution that it last computed."""
    left_out: dict[int, Any] = {}
    for module in policy.modules():
        holders = [module, *(x for x in vars(module).values() if hasattr(x, "proba_distribution"))]
        for holder in holders:
            for name in ("distribution", "optimizer"):
                left_out[id(vars(holder).get(name))] = None
    with _WithoutGraphs():
        copied = copy.deepcopy(policy, left_out)
    return copied.cpu().eval()
