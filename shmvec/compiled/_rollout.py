"""Running a policy on lanes that are in the trainer: whole rollouts, and single episodes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec._engine import (
    Episodes,
    Layout,
    Lazy,
    Rollout,
    check_request,
    decide,
    each_array,
    show_progress,
)
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._infos import info_of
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


def evaluate_here(
    lanes: Lanes, space: Any, policy: Any, seeds: Any, max_steps: int, *, progress: bool
) -> Episodes:
    """`lanes` has one for each seed. Those that have finished are dropped."""
    count, layout, policy = len(seeds), Layout.of(space), copy.deepcopy(policy)
    everyone, playing = np.ones(count, bool), np.arange(count)
    found = Episodes(np.zeros(count), np.zeros(count, int), [{}] * count, np.zeros(count, bool))
    lanes.reset(everyone, seeds, everyone)
    for length in range(1, max_steps + 1):
        actions = decide(policy, lanes.present(lanes.obs), layout, len(playing)).arrays[0]
        step = lanes.step(ActionCheck(space, len(playing)).checked(actions))
        found.returns[playing] += step.rewards
        ended = step.terminated | step.truncated
        if not (over := ended | (length == max_steps)).any():
            continue
        found.lengths[playing[over]] = length
        found.capped[playing[over]] = ~ended[over]
        for lane in np.flatnonzero(over).tolist():
            found.infos[playing[lane]] = info_of(step, lane)
        lanes.allocate(lanes.snapshot()[~over])
        playing = playing[~over]
        if progress:
            show_progress(count - len(playing), count)
        if not len(playing):
            break
    return found
