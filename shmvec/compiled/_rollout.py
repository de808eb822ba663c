"""Running a policy on lanes that are in the trainer, for a whole rollout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec._engine import Layout, each_array
from shmvec._rollout import Lazy, Rollout, check_request, decide
from shmvec.compiled._lanes import Lanes, Step


def rollout_here(
    lanes: Lanes,
    step: Callable[[Any], Step],
    space: Any,
    policy: Any,
    steps: int,
    infos_of: Callable[[Step], Any],
) -> Rollout:
    layout, count = Layout.of(space), len(lanes.obs)
    check_request(policy, steps, 3 * (lanes.obs.nbytes + count * (layout.leaves[0].size * 8 + 10)))
    getattr(policy, "_shmvec_begin", lambda *_: None)(0, 0)
    first, decisions, results = lanes.present(lanes.obs), [], []
    for _ in range(steps):
        decisions.append(decide(policy, lanes.present(lanes.obs), layout, count))
        results.append(step(decisions[-1].arrays[0]))
    seen, *columns = list(zip(*results, strict=True))[:4]
    obs = each_array(lambda *arrays: np.stack(arrays), first, *seen)
    rewards, terminated, truncated = map(np.stack, columns)
    actions, *extras = map(np.stack, zip(*(x.arrays for x in decisions), strict=True))
    named = dict(zip(decisions[0].names, extras, strict=True))
    rest = [result._replace(obs=None) for result in results]
    infos = Lazy(lambda t: infos_of(rest[t]), steps)
    return Rollout(obs, actions, rewards, terminated, truncated, infos, named)
