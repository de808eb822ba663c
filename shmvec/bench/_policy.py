"""The small torch network that `--policy` runs between steps.

A policy changes which contender is fastest, because it evicts the caches, lets workers fall asleep,
and has threads that spin on the workers' cores.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec._types import Array

if TYPE_CHECKING:
    from torch import nn

HAS_TORCH = importlib.util.find_spec("torch") is not None
_MOST_INPUTS, _HIDDEN = 256, 64


class Policy:
    """A network the size of SB3's default actor and critic. Its output is never used as actions."""

    def __init__(self) -> None:
        import torch

        self._torch = torch
        self._networks: list[nn.Module] = []

    def __call__(self, obs: object) -> None:
        torch = self._torch
        inputs = torch.as_tensor(_inputs(obs), dtype=torch.float32)
        if not self._networks:
            self._networks = [self._network(inputs.shape[1]) for _ in range(2)]
        with torch.no_grad():
            logits, _value = (network(inputs) for network in self._networks)
            choice = torch.distributions.Categorical(logits=logits, validate_args=False)
            choice.log_prob(choice.sample())

    def _network(self, inputs: int) -> Any:
        nn = self._torch.nn
        hidden = nn.Linear(inputs, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, _HIDDEN), nn.Tanh()
        return nn.Sequential(*hidden, nn.Linear(_HIDDEN, 4))


def _inputs(obs: Any) -> Array:
    """Return the first numbers of each row, from the first array in the observation."""
    if isinstance(obs, np.ndarray):
        return np.nan_to_num(obs.reshape(len(obs), -1)[:, :_MOST_INPUTS])
    parts = list(obs.values() if isinstance(obs, dict) else obs)
    nested = (x for x in parts if isinstance(x, np.ndarray | dict) and len(x))
    return _inputs(next(nested, np.zeros((len(parts), 1))))
