"""SB3's rollout buffers: which of them are known, and taking some of their rows."""

from __future__ import annotations

import copy
import sys

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from shmvec._engine import each_array
from shmvec._types import Array
from shmvec.sb3._stock import is_stock

_COLUMNS = (
    *("observations", "actions", "rewards", "returns", "episode_starts"),
    *("values", "log_probs", "advantages", "action_masks"),
)


def is_plain(buffer: RolloutBuffer) -> bool:
    kinds: list[type] = [RolloutBuffer, DictRolloutBuffer]
    if module := sys.modules.get("sb3_contrib.common.maskable.buffers"):
        kinds += [module.MaskableRolloutBuffer, module.MaskableDictRolloutBuffer]
    return type(buffer) in kinds and is_stock(buffer)


def with_rows(buffer: RolloutBuffer, rows: Array) -> RolloutBuffer:
    """Return a buffer that holds just these rows of a full one, as if one env had played them."""

    def chosen(column: Array) -> Array:
        is_flat = buffer.generator_ready and len(column) == buffer.buffer_size * buffer.n_envs
        flat = column if is_flat else column.reshape(-1, *column.shape[2:])
        return flat[rows] if is_flat else flat[rows, np.newaxis]

    part = copy.copy(buffer)
    for name in vars(buffer).keys() & _COLUMNS:
        setattr(part, name, each_array(chosen, getattr(buffer, name)))
    part.buffer_size = part.pos = len(rows)
    part.n_envs = 1
    return part
