"""A rollout of lanes that run in the trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec._engine import Layout, Rollout, check_request, decide


def rollout_here(
    step: Callable[[Any], Any], obs: Any, space: Any, policy: Any, steps: int
) -> Rollout:
    layout = Layout.of(space)
    check_request(policy, steps, 2 * (obs.nbytes + len(obs) * (layout.leaves[0].size * 8 + 10)))
    seen, decisions, results = [obs], [], []
    for _ in range(steps):
        decisions.append(decide(policy, seen[-1].copy(), layout, len(obs)))
        obs, *result = step(decisions[-1].arrays[0])
        seen.append(obs)
        results.append(result)
    *columns, infos = zip(*results, strict=True)
    rewards, terminated, truncated = map(np.stack, columns)
    actions, *extras = map(np.stack, zip(*(x.arrays for x in decisions), strict=True))
    named = dict(zip(decisions[0].names, extras, strict=True))
    return Rollout(np.stack(seen), actions, rewards, terminated, truncated, infos, named)
