"""SB3's policies as workers run them: an MLP in numpy, and anything else in torch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from shmvec._blocks import identity

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "Tanh": lambda x: np.tanh(x, out=x),
    "ReLU": lambda x: np.maximum(x, 0),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "LeakyReLU": lambda x: np.maximum(x, 0.01 * x),
    "Identity": lambda x: x,
}
"""By the name of torch's class, with its default settings. They may overwrite `x`."""
_NOISE_ITEMS = 2048
_FORBIDDEN = np.float32(-1e8)  # The logit that sb3-contrib gives a masked action.


@dataclasses.dataclass
class Normalizer:
    """`VecNormalize` with its statistics frozen."""

    moments: dict[str | None, tuple[Any, Any]]
    """By key, or under None for an array: the mean, and the deviation."""
    clip: float

    def __call__(self, obs: Any) -> Any:
        if None in self.moments:
            return self._apply(obs, *self.moments[None])
        return {**obs, **{key: self._apply(obs[key], *x) for key, x in self.moments.items()}}

    def _apply(self, obs: Any, mean: Any, deviation: Any) -> Any:
        return np.minimum(np.maximum((obs - mean) / deviation, -self.clip), self.clip).astype("f4")


@dataclasses.dataclass
class Actor:
    """A policy for `rollout`. Its extras have the "masks", and for a Box the "raw" actions that
    it drew before clipping them.
    """

    action_space: Any
    normalize: Normalizer | None
    seed: Any
    """An array of ints. Each worker derives its own random numbers from it."""
    deterministic: bool
    is_masked: bool

    @property
    def _shmvec_keywords(self) -> tuple[str, ...]:
        return ("masks",) if self.is_masked else ()

    def _shmvec_begin(self, first_row: int, step: int) -> None:
        self._start([*self.seed.tolist(), first_row, step])

    def _start(self, entropy: list[int]) -> None:
        raise NotImplementedError

    def _draw(self, obs: Any, extras: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __call__(self, obs: Any, masks: Any = None) -> Any:
        extras = {} if masks is None else {"masks": masks.reshape(len(masks), -1).astype(bool)}
        actions = self._draw(self.normalize(obs) if self.normalize else obs, extras)
        space = self.action_space
        if not isinstance(space, spaces.Box):
            return actions, extras
        actions = extras["raw"] = actions.reshape(len(actions), *space.shape)
        return np.minimum(np.maximum(actions, space.low), space.high), extras


def _features(obs: Any, sizes: Any) -> Any:
    """Flatten each row. If `sizes` is given, its items are discrete and become one-hot vectors."""
    x = obs.reshape(len(obs), -1)
    if sizes is None:
        return x.astype(np.float32, copy=False)
    hot = np.zeros((len(x), sizes.sum()), np.float32)
    hot[np.arange(len(x))[:, None], x.astype(np.intp) + (sizes.cumsum() - sizes)] = 1
    return hot


@dataclasses.dataclass
class Mlp:
    inputs: dict[str | None, Any]
    """The keys of a Dict observation in the order that they are joined, or just None for an array.
    Each maps to the sizes of its discrete items, or to None if it needs no one-hot encoding.
    """
    layers: list[tuple[Any, Any, str]]
    """Weights, bias and activation."""

    def __call__(self, obs: Any) -> Any:
        if None in self.inputs:
            x = _features(obs, self.inputs[None])
        else:
            x = np.concatenate([_features(obs[k], sizes) for k, sizes in self.inputs.items()], 1)
        for weights, bias, activation in self.layers:
            x = x.dot(weights)
            x += bias
            x = ACTIVATIONS[activation](x)
        return x


@dataclasses.dataclass
class NumpyActor(Actor):
    """It also returns the "output" of its last layer: logits, or means."""

    mlp: Mlp
    deviation: Any

    def _start(self, entropy: list[int]) -> None:
        self._rng = np.random.default_rng(entropy)
        self._noise: list[Any] = []

    def _draw(self, obs: Any, extras: dict[str, Any]) -> Any:
        x = self.mlp(obs)
        if self.is_masked:
            x = np.where(extras["masks"], x, _FORBIDDEN)
        extras["output"] = x
        if not self.deterministic:
            steps = 1 + _NOISE_ITEMS // x.size
            self._noise = self._noise or list(self._more_noise((steps, *x.shape)))
            x = x + self._noise.pop()
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            return x.argmax(1)
        if isinstance(space, spaces.MultiDiscrete):
            return np.stack([part.argmax(1) for part in self._parts(x)], 1)
        return x if isinstance(space, spaces.Box) else (x > 0).astype(np.float32)

    def _parts(self, logits: Any) -> Any:
        sizes = getattr(self.action_space, "nvec", np.zeros(1, int))
        return np.split(logits, sizes.cumsum()[:-1], 1)

    def log_probs(self, output: Any, actions: Any) -> Any:
        actions = actions.reshape(len(actions), -1)
        if isinstance(self.action_space, spaces.Box):
            scores = (actions - output) / self.deviation
            return -(scores**2 / 2 + np.log(self.deviation * math.sqrt(math.tau))).sum(1)
        if isinstance(self.action_space, spaces.MultiBinary):
            return -np.logaddexp(0, output * (1 - 2 * actions)).sum(1)
        total = 0
        for part, chosen in zip(self._parts(output), actions.T, strict=True):
            logits = np.ascontiguousarray(part.T)  # Sums along short rows are slow.
            top = logits.max(0)
            normalizer = top + np.log(np.exp(logits - top).sum(0))
            total += logits[chosen, np.arange(len(chosen))] - normalizer
        return total

    def _more_noise(self, shape: tuple[int, ...]) -> Any:
        """The best of logits with Gumbel noise is a draw from their softmax."""
        if isinstance(self.action_space, spaces.Box):
            return self._rng.standard_normal(shape, np.float32) * self.deviation
        if isinstance(self.action_space, spaces.MultiBinary):
            return self._rng.logistic(size=shape)
        return self._rng.gumbel(size=shape)


@dataclasses.dataclass
class TorchActor(Actor):
    """It also returns the "log_prob" of each action."""

    policy: Any

    def _start(self, entropy: list[int]) -> None:
        import torch

        if identity.in_worker:  # With `workers=0` the trainer's own stream goes on.
            torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _draw(self, obs: Any, extras: dict[str, Any]) -> Any:
        import torch

        is_dict = isinstance(obs, dict)
        inputs = (
            {k: torch.as_tensor(x) for k, x in obs.items()} if is_dict else torch.as_tensor(obs)
        )
        more = {"action_masks": extras["masks"]} if self.is_masked else {}
        with torch.no_grad():
            actions, _, log_prob = self.policy(inputs, deterministic=self.deterministic, **more)
        extras["log_prob"] = log_prob.numpy()
        return actions.numpy()


@dataclasses.dataclass
class FrameStack:
    """`VecFrameStack`: the latest frames, oldest first, with zeros for those before the start."""

    count: int
    parts: dict[str | None, tuple[int, Any]]
    """By key, or under None for an array: the batch's axis that joins frames, and their dtype."""
    stacks: dict[str | None, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, obs: Any, starts: Any) -> Any:
        if None in self.parts:
            return self._push(None, obs, starts)
        return {key: self._push(key, obs[key], starts) for key in self.parts}

    def _push(self, key: str | None, frame: Any, starts: Any) -> Any:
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

    def __call__(self, obs: Any) -> Any:
        if not isinstance(obs, dict):
            return obs.transpose(0, 3, 1, 2)
        return {**obs, **{key: self(obs[key]) for key in self.keys}}


@dataclasses.dataclass
class Predictor:
    """Calls a model's `predict` as SB3's `evaluate_policy` does."""

    model: Any
    wrappers: list[Any]
    """What its vec wrappers do to an observation, from the inside out."""
    needs_masks: bool

    _state = None

    @property
    def _shmvec_keywords(self) -> tuple[str, ...]:
        """What it needs beside the observations."""
        return ("starts", "masks") if self.needs_masks else ("starts",)

    def __call__(self, obs: Any, *, starts: Any, masks: Any = None) -> Any:
        for wrapper in self.wrappers:
            obs = wrapper(obs, starts) if isinstance(wrapper, FrameStack) else wrapper(obs)
        more = {"action_masks": masks} if self.needs_masks else {}
        actions, self._state = self.model.predict(
            obs, state=self._state, episode_start=starts, deterministic=True, **more
        )
        return actions
