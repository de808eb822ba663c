"""Plays one episode for each seed, on lanes in the trainer.

Each episode gets what it would get alone: a new copy of the policy, a batch of one, and global
generators that its seed has set. Only shmvec's own actors are known to treat each row by itself,
so only they play all episodes in one batch.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shmvec._engine import Layout
from shmvec._rollout import Episodes, decide, keywords_of, policies, show_progress
from shmvec._rollout.episodes import seeded_generators
from shmvec._types import Array, Policy, Space
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._infos import info_of
from shmvec.compiled._lanes import Lanes
from shmvec.compiled._params import Columns


class Plan(NamedTuple):
    """The episodes to play."""

    seeds: Array
    options: list[Columns]
    """For each episode, the parameters that its reset gets in place of the lane's."""
    max_steps: int
    shows_progress: bool


def evaluate_here(lanes: Lanes, space: Space, policy: Policy, plan: Plan) -> Episodes:
    """Play episode `j` on a copy of lane `j % len(lanes)`."""
    player = _EpisodePlayer(lanes, space, keywords_of(policy), plan)
    if policies.is_shmvecs(policy):
        player.play(range(len(plan.seeds)), policy)
    else:
        new_copy = policies.copier(policy)
        for episode, seed in enumerate(plan.seeds.tolist()):
            with seeded_generators(None, seed):
                player.play(range(episode, episode + 1), new_copy())
    return player.found


class _EpisodePlayer:
    """Plays episodes, and collects their results in `found`."""

    def __init__(self, lanes: Lanes, space: Space, keywords: dict[str, bool], plan: Plan) -> None:
        """`keywords` names what the policy takes beside the observations: "starts" or "masks"."""
        self._lanes = lanes
        self._space = space
        self._layout = Layout.of(space)
        self._keywords = keywords
        self._seeds, self._options, self._limit, self._progress = plan
        count = len(plan.seeds)
        lengths, capped = np.zeros(count, int), np.zeros(count, bool)
        envs = np.arange(count) % len(lanes.obs)
        self.found = Episodes(np.zeros(count), lengths, [{}] * count, capped, envs)

    def _columns(self, lanes: Lanes, playing: Array) -> Columns:
        """Return each parameter that some episode's options name, with a value for every lane."""
        options = [self._options[episode] for episode in playing.tolist()]
        columns = {}
        for name, own in lanes.get_params(*{name for each in options for name in each}).items():
            rows = [x[name][0] if name in x else own[i % len(own)] for i, x in enumerate(options)]
            columns[name] = np.stack(rows)
        return columns

    def play(self, episodes: range, policy: Policy) -> None:
        """Play these consecutive episodes together. Those that finish leave the batch."""
        found, done, playing = self.found, episodes.start, np.array(episodes)
        lanes = self._lanes.copy_of(found.envs[playing])
        lanes.first_lane = done
        found.returns[playing] = 0
        everyone, check = np.ones(len(playing), bool), ActionCheck(self._space, len(playing))
        obs = lanes.reset(everyone, self._seeds[playing], everyone, self._columns(lanes, playing))
        for length in range(1, self._limit + 1):
            keywords = lanes.keywords(self._keywords)
            decision = decide(policy, obs, self._layout, len(playing), **keywords)
            step = lanes.step(check.checked(decision.arrays[0]))
            found.returns[playing] += step.rewards
            obs, ended = step.obs, step.terminated | step.truncated
            if not (over := ended | (length == self._limit)).any():
                continue
            found.lengths[playing[over]] = length
            found.capped[playing[over]] = ~ended[over]
            for lane in np.flatnonzero(over).tolist():
                found.infos[playing[lane]] = info_of(step, lane)
            done += int(over.sum())
            if self._progress:
                show_progress(done, len(self._seeds))
            if over.all():
                return
            lanes, playing = lanes.copy_of(np.flatnonzero(~over)), playing[~over]
            obs, check = lanes.present(lanes.obs), ActionCheck(self._space, len(playing))
