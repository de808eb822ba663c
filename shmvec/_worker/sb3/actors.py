"""SB3's policies as workers run them: an MLP in numpy, and anything else in torch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from gymnasium import spaces

from shmvec._types import Array, DType, Function, Policy, Space
from shmvec._wire.layout import each_array
from shmvec._worker import identity
from shmvec.stored import stored

if TYPE_CHECKING:
    from torch import nn

Extras = dict[str, Array]
ObsStep = Function
"""What one vec wrapper does to observations."""
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Tanh": lambda x: np.tanh(x, out=x),
    "ReLU": lambda x: np.maximum(x, 0),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "LeakyReLU": lambda x: np.maximum(x, 0.01 * x),
    "Identity": lambda x: x,
}
"""By the name of torch's class, with its default settings. They may overwrite `x`."""
NOT_FINITE = (
    "the policy's output has invalid values (NaN or infinity). Either an observation has such "
    "values, or a reward had and has spoiled the weights, or the training has diverged. Pass "
    "check_finite=True to the vec env to find the env at fault."
)
_FORBIDDEN = np.float32(-1e8)  # The logit that sb3-contrib gives a masked action.


@stored
@dataclasses.dataclass
class Normalizer:
    """`VecNormalize` with its statistics frozen."""

    moments: dict[str | None, tuple[Array, Array]]
    """By key, or under None for an array: the mean, and the deviation."""
    clip: float

    def __call__(self, obs: Any) -> Any:
        if None in self.moments:
            return self._apply(obs, *self.moments[None])
        return {**obs, **{key: self._apply(obs[key], *x) for key, x in self.moments.items()}}

    def _apply(self, obs: Array, mean: Array, deviation: Array) -> object:
        return np.minimum(np.maximum((obs - mean) / deviation, -self.clip), self.clip).astype("f4")


@dataclasses.dataclass
class Actor:
    """A policy for `rollout`. Its extras have the "masks", and for a Box the "raw" actions that
    it drew before clipping them.
    """

    action_space: Space
    normalize: Normalizer | None
    is_masked: bool
    first_obs: object = dataclasses.field(default=None, kw_only=True)
    """What the model believes all envs to show. As in SB3, the first actions follow from this."""
    _shmvec_info_keys: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True)
    """Unless this is None, the rollout keeps only these keys of each info."""

    _first_row = 0
    _step = 0

    @property
    def _shmvec_keywords(self) -> dict[str, bool]:
        return {"masks": True} if self.is_masked else {}

    def _shmvec_begin(self, first_row: int, step: int) -> None:
        self._first_row = first_row
        self._step = step

    def _draw(self, obs: Any, extras: Extras) -> Array:
        raise NotImplementedError

    def __call__(self, obs: Any, masks: Array | None = None) -> object:
        extras = {} if masks is None else {"masks": masks.reshape(len(masks), -1).astype(bool)}
        if self._step == 0 and self.first_obs is not None:
            rows = slice(self._first_row, self._first_row + count_rows(obs))
            obs = each_array(lambda x: x[rows], self.first_obs)
        elif self.normalize:
            obs = self.normalize(obs)
        with np.errstate(all="ignore"):  # torch doesn't heed `np.seterr` either.
            actions = self._draw(obs, extras)
        self._step += 1
        space = self.action_space
        if not isinstance(space, spaces.Box):
            return actions, extras
        actions = extras["raw"] = actions.reshape(len(actions), *space.shape)
        return np.minimum(np.maximum(actions, space.low), space.high), extras


def count_rows(obs: Any) -> int:
    return len(next(iter(obs.values())) if isinstance(obs, dict) else obs)


def _features(obs: Array, sizes: Array | None) -> Array:
    """Flatten each row. If `sizes` is given, its items are discrete and become one-hot vectors."""
    x = obs.reshape(len(obs), -1)
    if sizes is None:
        return np.ascontiguousarray(x, np.float32)
    x = x.astype(np.intp)
    if ((x < 0) | (x >= sizes)).any():
        raise RuntimeError(f"a discrete observation is outside its space, of sizes {sizes}")
    hot = np.zeros((len(x), sizes.sum()), np.float32)
    hot[np.arange(len(x))[:, None], x + (sizes.cumsum() - sizes)] = 1
    return hot


@stored
@dataclasses.dataclass
class Mlp:
    inputs: dict[str | None, Array | None]
    """The keys of a Dict observation in the order that they are joined, or just None for an array.
    Each maps to the sizes of its discrete items, or to None if it needs no one-hot encoding.
    """
    layers: list[tuple[Array, Array, str]]
    """Weights, bias and activation."""

    def features(self, obs: Any) -> Array:
        if None in self.inputs:
            return _features(obs, self.inputs[None])
        return np.concatenate([_features(obs[k], sizes) for k, sizes in self.inputs.items()], 1)

    def __call__(self, x: Array, tile: int = 1, first_row: int = 0) -> Any:
        """Return the output for the features `x`, which are a batch's rows from `first_row` on.

        How a matrix product rounds depends on its shape and on a row's place in it. So the batch is
        cut into tiles of `tile` rows, and whole tiles are multiplied, with zeros for missing rows.
        Each row then has the same bits however the batch is divided among workers.
        """
        count, start = len(x), first_row % tile
        if start or count % tile:
            padded = np.zeros((math.ceil((start + count) / tile) * tile, x.shape[1]), np.float32)
            padded[start : start + count] = x
            x = padded
        if len(x) > tile:
            x = x.reshape(-1, tile, x.shape[1])
        for weights, bias, activation in self.layers:
            x = x @ weights
            x += bias
            x = ACTIVATIONS[activation](x)
        return x.reshape(-1, x.shape[-1])[start : start + count]


@stored
@dataclasses.dataclass
class NumpyActor(Actor):
    """It also returns the "output" of its last layer: logits, or means."""

    mlp: Mlp
    deviation: Any
    tile: int = 1
    noise: Array | None = None
    """By step and row, what `choose` takes. With None, the actor takes the likeliest actions."""

    def _draw(self, obs: object, extras: Extras) -> Array:
        features, first = self.mlp.features(obs), self._first_row
        output = extras["output"] = self.output(features, extras.get("masks"), first)
        if self.noise is None:
            return self.choose(output, 0)
        return self.choose(output, self.noise[self._step, first : first + len(output)])

    def output(self, features: Array, masks: Array | None, first_row: int = 0) -> Array:
        output = self.mlp(features, self.tile, first_row)
        if not output.max() < math.inf:
            raise ValueError(NOT_FINITE)
        return output if masks is None else np.where(masks, output, _FORBIDDEN)

    def choose(self, output: Array, noise: Array | int) -> Array:
        """Add the noise to the means or logits, and return the actions that then come first."""
        space = self.action_space
        if isinstance(space, spaces.Box):
            return cast("Array", output + noise * self.deviation)
        scores = output.astype(np.float64) + noise  # In float32, it would be lost beside -1e8.
        if isinstance(space, spaces.Discrete):
            return cast("Array", scores.argmax(1))
        if isinstance(space, spaces.MultiDiscrete):
            return np.stack([part.argmax(1) for part in self.parts(scores)], 1)
        return (scores > 0).astype(np.float32)

    def parts(self, logits: Array) -> list[Array]:
        """Return a view of the logits of each discrete choice."""
        if not isinstance(self.action_space, spaces.MultiDiscrete):
            return [logits]
        return np.split(logits, self.action_space.nvec.cumsum()[:-1], 1)

    def log_probs(self, output: Array, actions: Array) -> Array:
        actions = actions.reshape(len(actions), -1)
        if isinstance(self.action_space, spaces.Box):
            scores = (actions - output) / self.deviation
            return cast(
                "Array",
                -(scores * scores / 2 + np.log(self.deviation * math.sqrt(math.tau))).sum(1),
            )
        if isinstance(self.action_space, spaces.MultiBinary):
            return cast("Array", -np.logaddexp(0, output * (1 - 2 * actions)).sum(1))
        total, rows = np.zeros(len(actions), output.dtype), np.arange(len(actions))
        for part, chosen in zip(self.parts(output), actions.T, strict=True):
            top = part.max(1)
            total += part[rows, chosen] - (top + np.log(np.exp(part - top[:, None]).sum(1)))
        return total


@stored
@dataclasses.dataclass
class TorchActor(Actor):
    """It also returns the "log_prob" of each action. Only `overlap=True` uses it."""

    policy: nn.Module
    seed: Array
    """An array of ints. Each worker derives its own random numbers from it."""

    def _shmvec_begin(self, first_row: int, step: int) -> None:
        import torch

        super()._shmvec_begin(first_row, step)
        if identity.in_worker:  # With `workers=0` the trainer's own stream goes on.
            entropy = np.random.SeedSequence([*self.seed.tolist(), first_row, step])
            torch.manual_seed(int(entropy.generate_state(1)[0]))

    def _draw(self, obs: object, extras: Extras) -> Array:
        import torch

        more = {"action_masks": extras["masks"]} if self.is_masked else {}
        with torch.no_grad():
            actions, _, log_prob = self.policy(each_array(torch.as_tensor, obs), **more)
        extras["log_prob"] = log_prob.numpy()
        return np.asarray(actions)


@dataclasses.dataclass
class FrameStack:
    """`VecFrameStack`: the latest frames, oldest first, with zeros for those before the start."""

    count: int
    parts: dict[str | None, tuple[int, DType]]
    """By key, or under None for an array: the batch's axis that joins frames, and their dtype."""
    stacks: dict[str | None, Array] = dataclasses.field(default_factory=dict)

    def __call__(self, obs: Any, starts: Array) -> Any:
        if None in self.parts:
            return self._push(None, obs, starts)
        return {key: self._push(key, obs[key], starts) for key in self.parts}

    def _push(self, key: str | None, frame: Array, starts: Array) -> Array:
        axis, dtype = self.parts[key]
        frame = frame.astype(dtype, copy=False)
        before = self.stacks.get(key)
        if before is None:
            before = np.zeros_like(frame).repeat(self.count, axis)
        kept = np.split(before, [frame.shape[axis]], axis)[1].copy()
        kept[starts] = 0
        stack = self.stacks[key] = np.concatenate([kept, frame], axis)
        return stack


@dataclasses.dataclass
class ChannelsFirst:
    """`VecTransposeImage`."""

    keys: list[str]
    """The images of a Dict observation."""

    def __call__(self, obs: Any) -> object:
        if not isinstance(obs, dict):
            return obs.transpose(0, 3, 1, 2)
        return {**obs, **{key: self(obs[key]) for key in self.keys}}


def _through(wrappers: list[ObsStep], obs: object, starts: Array) -> object:
    for wrapper in wrappers:
        obs = wrapper(obs, starts) if isinstance(wrapper, FrameStack) else wrapper(obs)
    return obs


@dataclasses.dataclass
class Wrapped:
    """Calls a function of the user's with what the vec wrappers make of the observations."""

    policy: Policy
    wrappers: list[ObsStep]
    keywords: dict[str, bool]

    @property
    def _shmvec_keywords(self) -> dict[str, bool]:
        return {**self.keywords, "starts": True}

    def __call__(self, obs: object, **keywords: Any) -> object:
        obs = _through(self.wrappers, obs, keywords["starts"])
        return self.policy(obs, **{k: x for k, x in keywords.items() if k in self.keywords})


@dataclasses.dataclass
class Predictor:
    """Calls a model's `predict` as SB3's `evaluate_policy` does."""

    model: Any
    wrappers: list[ObsStep]
    """What its vec wrappers do to an observation, from the inside out."""
    needs_masks: bool

    _state = None

    @property
    def _shmvec_keywords(self) -> dict[str, bool]:
        return dict.fromkeys(["starts"] + ["masks"] * self.needs_masks, True)

    def __call__(self, obs: object, *, starts: Array, masks: Array | None = None) -> object:
        obs = _through(self.wrappers, obs, starts)
        more = {"action_masks": masks} if self.needs_masks else {}
        actions, self._state = self.model.predict(
            obs, state=self._state, episode_start=starts, deterministic=True, **more
        )
        return actions
