"""Recognising SB3's default MLP policies, and viewing their networks as numpy arrays."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shmvec._foreign.gymnasium import drop_generator
from shmvec._foreign.torch import hooks_of
from shmvec._types import Arguments, Array, Function, Keywords
from shmvec._worker.sb3.actors import ACTIVATIONS, Mlp
from shmvec.sb3._stock import is_stock

_Module = TypeVar("_Module", bound=nn.Module)
_ACTIVATION_NAMES = {getattr(nn, name): name for name in ACTIVATIONS}
_DEFAULT_SETTINGS = {nn.ELU: ("alpha", 1.0), nn.LeakyReLU: ("negative_slope", 0.01)}


class NotPlain(Exception):
    """Something is not known to be safe for a fast path. The message says what, for the report."""


@functools.cache
def blas() -> Any:
    """Control the threads of matrix products, which after any use spin on the workers' cores."""
    import threadpoolctl  # It sets an environment variable, so only those who need it get it.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class Networks:
    """The actor and the critic of a default policy. Their arrays share the weights' memory.

    Raises:
        NotPlain: numpy is not known to compute what this policy does.
    """

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self.is_maskable = _is_maskable(policy)
        _check_classes(policy, is_maskable=self.is_maskable)
        trunk = policy.mlp_extractor
        self.parameters: list[nn.Parameter] = []
        """The actor's weights and biases, layer by layer, then the critic's, then `log_std`."""
        self.actor = Mlp(_inputs(policy), self._layers(trunk.policy_net, policy.action_net))
        self.critic = Mlp(self.actor.inputs, self._layers(trunk.value_net, policy.value_net))
        space = copy.copy(policy.action_space)
        if self.is_maskable and isinstance(space, spaces.MultiBinary):
            space = spaces.MultiDiscrete(np.full(space.shape, 2))  # It has two logits for each bit.
        drop_generator(space)  # Actors don't use the space's generator, which is slow to pickle.
        self.action_space = space
        self.log_std = self._view(policy.log_std) if isinstance(space, spaces.Box) else None
        check_stock([policy.action_dist, *policy.modules()])

    def _layers(self, hidden: nn.Module, last: nn.Module) -> list[tuple[Array, Array, str]]:
        if type(hidden) is not nn.Sequential or len(hidden) % 2:
            raise NotPlain("the policy's layers are not SB3's")
        modules, layers = [*hidden, last, nn.Identity()], []
        for linear, activation in zip(modules[::2], modules[1::2], strict=True):
            if type(linear) is not nn.Linear:
                raise NotPlain(f"the policy has a {type(linear).__name__}")
            weights, bias = self._view(linear.weight), self._view(linear.bias)
            layers.append((weights.T, bias, _activation_name(activation)))
        return layers

    def _view(self, weights: Tensor) -> Array:
        if type(weights) is not nn.Parameter or weights.dtype != torch.float32:
            raise NotPlain("the policy's weights are not plain float32 parameters")
        if weights.device.type != "cpu":
            raise NotPlain(f'the policy is on {weights.device.type}; try device="cpu"')
        self.parameters.append(weights)
        return weights.detach().numpy()


def _check_classes(policy: ActorCriticPolicy, *, is_maskable: bool) -> None:
    if is_maskable:
        module = sys.modules["sb3_contrib.common.maskable.distributions"]
        default: Distribution = module.make_masked_proba_distribution(policy.action_space)
    elif type(policy) in (ActorCriticPolicy, MultiInputActorCriticPolicy):
        default = distributions.make_proba_distribution(policy.action_space)
    else:
        raise NotPlain(f"the policy's class is {type(policy).__name__}")
    found = policy.action_dist
    sizes = [[vars(x).get(k) for k in ("action_dim", "action_dims")] for x in (found, default)]
    if type(found) is not type(default) or str(sizes[0]) != str(sizes[1]) or policy.squash_output:
        raise NotPlain(f"the policy draws from a {type(found).__name__}")
    if type(policy.mlp_extractor) is not MlpExtractor:
        raise NotPlain(f"the policy has a {type(policy.mlp_extractor).__name__}")


def check_stock(parts: Sequence[object]) -> None:
    """Raise `NotPlain` unless these modules and other objects are all stock."""
    if any(hooks_of(nn.modules.module)):
        raise NotPlain("torch has a global hook")
    for part in parts:
        if not is_stock(part):
            raise NotPlain(f"a {type(part).__name__} has a hook, or code that is not the library's")


def _is_maskable(policy: ActorCriticPolicy) -> bool:
    """Whether the policy has one of sb3-contrib's own masked classes, and not a subclass."""
    if (module := sys.modules.get("sb3_contrib.common.maskable.policies")) is None:
        return False
    kinds = module.MaskableActorCriticPolicy, module.MaskableMultiInputActorCriticPolicy
    return type(policy) in kinds


def _inputs(policy: Any) -> dict[str | None, Array | None]:
    """Return `Mlp.inputs`, if the policy's extractors only flatten and join vectors."""
    extractors = [getattr(policy, f"{x}features_extractor") for x in ("", "pi_", "vf_")]
    parts, *others = map(_parts, extractors)
    if any(other != parts for other in others):
        raise NotPlain("the actor and the critic have different features")
    inputs: dict[str | None, Array | None] = {}
    for key in parts:
        space = policy.observation_space if key is None else policy.observation_space[key]
        if isinstance(space, spaces.Box | spaces.MultiBinary) and not is_image_space(space):
            inputs[key] = None
        elif isinstance(space, spaces.Discrete):
            inputs[key] = np.array([space.n], np.intp)
        elif isinstance(space, spaces.MultiDiscrete):
            inputs[key] = space.nvec.ravel().astype(np.intp)
        else:
            raise NotPlain("the policy sees images")
    return inputs


def _parts(extractor: nn.Module) -> list[str | None]:
    parts: dict[str | None, nn.Module]
    if type(extractor) is FlattenExtractor:
        parts = {None: extractor.flatten}
    elif type(extractor) is CombinedExtractor:
        parts = dict(extractor.extractors.items())
    else:
        parts = {None: extractor}
    for module in parts.values():
        if type(module) is not nn.Flatten:
            raise NotPlain(f"the policy has a {type(module).__name__}")
    return list(parts)


def _activation_name(module: nn.Module) -> str:
    """Return its key in `ACTIVATIONS`."""
    setting, default = _DEFAULT_SETTINGS.get(type(module), ("", None))
    if type(module) not in _ACTIVATION_NAMES or getattr(module, setting, None) != default:
        raise NotPlain(f"the policy's activation is {module}")
    return _ACTIVATION_NAMES[type(module)]


class _WithoutGraphs(TorchFunctionMode):
    """Lets `deepcopy` take tensors that were computed from weights, as gSDE's are."""

    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().cpu().clone()
        return func(*args, **(kwargs or {}))


def for_travel(policy: _Module, *, with_optimizer: bool = False) -> _Module:
    """Return a copy on the CPU, without the distribution that the policy last computed."""
    names = ["distribution", "distributions"] + ["optimizer"] * (not with_optimizer)
    left_out: dict[int, object] = {}
    for module in policy.modules():
        holders = [module, *(x for x in vars(module).values() if hasattr(x, "proba_distribution"))]
        for holder in holders:
            for name in names:
                left_out[id(vars(holder).get(name))] = None
    with _WithoutGraphs():
        copied = copy.deepcopy(policy, left_out)
    return copied.cpu().eval()
