"""A default policy that acts in numpy, on the very random numbers that torch would have drawn."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from shmvec._engine import each_array
from shmvec._isolation.generators import put_back
from shmvec._types import Array
from shmvec._worker.sb3.actors import NOT_FINITE, Normalizer, NumpyActor, count_rows
from shmvec.sb3._networks import Networks, NotPlain
from shmvec.sb3._stock import Snapshot, has_own_method

_LARGEST_TILE = 64
_CHECKED_ROWS = 20


def frozen(wrapper: VecNormalize | None) -> Normalizer | None:
    if wrapper is None or not wrapper.norm_obs:
        return None
    each: Any = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
    moments = {k: (x.mean.copy(), np.sqrt(x.var + wrapper.epsilon)) for k, x in each.items()}
    return Normalizer(moments, wrapper.clip_obs)


@functools.cache
def tile_for(num_envs: int) -> int:
    """Return how many rows go into one matrix product. That divides the rows of a step."""
    return max(x for x in range(1, _LARGEST_TILE + 1) if num_envs % x == 0)


def draw_noise(actor: NumpyActor, steps: int, rows: int) -> Array:
    """Draw the random numbers for these steps, as torch would in a call of the policy for each.

    What torch draws depends on the size of each request, so this makes the same requests.
    """
    space, width = actor.action_space, len(actor.mlp.layers[-1][1])
    if isinstance(space, spaces.Box):
        return _draw(torch.Tensor.normal_, steps, rows, [width])
    if isinstance(space, spaces.MultiBinary):  # A bit is set if this is below its probability.
        uniform = _draw(torch.Tensor.uniform_, steps, rows, [width]).clip(1e-30)
        return cast("Array", np.log1p(-uniform) - np.log(uniform))
    # torch takes the action whose probability, divided by such a number, is largest.
    widths = space.nvec.tolist() if isinstance(space, spaces.MultiDiscrete) else [width]
    return -np.log(_draw(torch.Tensor.exponential_, steps, rows, widths))


def _draw(fill: Callable[[Tensor], object], steps: int, rows: int, widths: list[int]) -> Array:
    parts = [np.empty((steps, rows, width), np.float32) for width in widths]
    for step in range(steps):
        for part in parts:
            fill(torch.from_numpy(part[step]))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 2)


class NumpyPolicy:
    """Does what SB3's loop asks of a policy, with the weights that the policy has at that moment.

    Raises:
        NotPlain: The policy is not a default one, or numpy and torch disagree on it.
    """

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self.policy = policy
        self.networks = Networks(policy)
        # sb3-contrib's masked policies use another name if they make several choices.
        has_list = hasattr(policy.action_dist, "distributions")
        self._latest_name = "distributions" if has_list else "distribution"
        self._check_against_torch()
        self._snapshot = Snapshot(list(policy.modules()))
        self._dist_size = len(vars(policy.action_dist))

    def is_current(self, policy: BasePolicy) -> bool:
        """Whether this still stands for the policy, which a callback may change at any step."""
        if policy is not self.policy or not self._snapshot.holds():
            return False
        dist = policy.action_dist
        return len(vars(dist)) == self._dist_size or not has_own_method(dist)

    def actor(self, num_envs: int, *, is_masked: bool) -> NumpyActor:
        """Return an actor that shares the policy's weights. It has no noise yet."""
        networks, deviation = self.networks, None
        if networks.log_std is not None:
            deviation = np.exp(networks.log_std)
            if not deviation.min() > 0:
                raise ValueError(NOT_FINITE)
        space, tile = networks.action_space, tile_for(num_envs)
        return NumpyActor(space, None, is_masked, networks.actor, deviation, tile)

    def act(self, obs: Any, action_masks: Array | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Take and return tensors, as a call of the policy does."""
        with np.errstate(all="ignore"):  # torch doesn't heed `np.seterr` either.
            features = self.networks.actor.features(_arrays(obs))
            rows = len(features)
            actor = self.actor(rows, is_masked=action_masks is not None)
            masks = None if action_masks is None else action_masks.reshape(rows, -1)
            output = actor.output(features, masks)
            actions = actor.choose(output, draw_noise(actor, 1, rows)[0])
            self.note_output(output, masks, self.networks.log_std)
            return (
                torch.from_numpy(actions.reshape(rows, *actor.action_space.shape or ())),
                torch.from_numpy(self.networks.critic(features, actor.tile)),
                torch.from_numpy(actor.log_probs(output, actions)),
            )

    def predict_values(self, obs: object) -> Tensor:
        obs = _arrays(obs)
        return torch.from_numpy(self.values(obs, tile_for(count_rows(obs))))

    def values(self, obs: Any, tile: int) -> Array:
        with np.errstate(all="ignore"):
            return cast("Array", self.networks.critic(self.networks.critic.features(obs), tile))

    def note_output(self, output: Array, masks: Array | None, log_std: Array | None) -> None:
        """Leave the distribution in the policy that torch would have left after this output."""
        latest = _Distribution(self, output, masks, log_std)
        setattr(self.policy.action_dist, self._latest_name, latest)

    def _torch_dist(self, output: Array, masks: Array | None, log_std: Array | None) -> Any:
        """Return a copy of the policy's `action_dist`, set to this output of the network."""
        dist: Any = copy.copy(self.policy.action_dist)
        arrays = [output] if self.networks.log_std is None else [output, log_std]
        dist.proba_distribution(*map(torch.from_numpy, arrays))
        if masks is not None:
            dist.apply_masking(masks)
        return dist

    def distribution(self, *arguments: Any) -> object:
        return getattr(self._torch_dist(*arguments), self._latest_name)

    def _check_against_torch(self) -> None:
        """Act in both ways on made-up observations, and leave the generator as it was.

        A new policy is nearly uniform, which would hide a difference in how actions are drawn. So
        both also draw from made-up outputs.
        """
        rng, shape = (
            np.random.default_rng(0),
            (_CHECKED_ROWS, len(self.networks.actor.layers[-1][1])),
        )
        obs = each_array(torch.from_numpy, _made_up(self.policy.observation_space))
        output = rng.standard_normal(shape, np.float32)
        masks = {"action_masks": rng.random(shape) < 0.7} if self.networks.is_maskable else {}

        def in_torch() -> tuple[Tensor, ...]:
            dist = self._torch_dist(output, None, self.networks.log_std)
            return *self.policy(obs, **masks), dist.get_actions()

        def in_numpy() -> tuple[Tensor, ...]:
            acted, actor = self.act(obs, **masks), self.actor(_CHECKED_ROWS, is_masked=False)
            drawn = actor.choose(output, draw_noise(actor, 1, _CHECKED_ROWS)[0])
            return *acted, torch.from_numpy(drawn)

        for expected, found in zip(_tried(in_torch), _tried(in_numpy), strict=True):
            is_alike = (found.dtype, found.shape) == (expected.dtype, expected.shape)
            tolerance = 1e-4 * (1 + float(expected.abs().max()))
            if not (is_alike and np.allclose(found, expected, rtol=0, atol=tolerance)):
                raise NotPlain("this policy gives other results in numpy than in torch")


def _tried(act: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Return the results and the state of torch's generator afterwards. Then restore that."""
    try:
        with put_back(), torch.no_grad():
            return *act(), torch.get_rng_state()
    except Exception as error:  # If the fault is the policy's, SB3's loop will raise it again.
        raise NotPlain(f"a trial of the policy raised {error!r:.200}") from None


def _arrays(obs: Any) -> object:
    return {key: x.numpy() for key, x in obs.items()} if isinstance(obs, dict) else obs.numpy()


def _made_up(space: Any) -> object:
    """Return a batch of observations for the comparison with torch."""
    if isinstance(space, spaces.Dict):
        return {key: _made_up(part) for key, part in space.items()}
    rng, shape = np.random.default_rng(0), (_CHECKED_ROWS, *space.shape)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return rng.standard_normal(shape, np.float32)
    return rng.integers(space.n if isinstance(space, spaces.Discrete) else space.nvec, size=shape)


class _Distribution:
    """A policy keeps its latest distribution, and callbacks may read it. Few do, and it is slow to
    make, so this makes it on first use. It may be a list of distributions.
    """

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    @functools.cached_property
    def _real(self) -> Any:
        return NumpyPolicy.distribution(*self._arguments)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def __getitem__(self, index: int) -> object:
        return self._real[index]

    def __len__(self) -> int:
        return len(self._real)

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._real.__reduce_ex__(protocol)
