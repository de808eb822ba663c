"""Plays one episode for each seed, on lanes in the trainer.

Each episode must get what it would get alone: a new copy of the policy, a batch of one, and global
generators that its seed has set. One batch for all episodes is far faster, and gives the same if
the policy keeps no state and treats each row by itself. So the batch is tried first, and is
given up as soon as the policy is seen to do otherwise.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import pickle
import random
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from shmvec._engine import Layout, each_array
from shmvec._rollout import Episodes, decide, keywords_of, show_progress
from shmvec._rollout.episodes import seeded_generators
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._infos import info_of
from shmvec.compiled._lanes import Lanes


class Plan(NamedTuple):
    """The episodes to play."""

    seeds: Any
    options: list[Any]
    """For each episode, the parameters that its reset gets in place of the lane's, if any."""
    max_steps: int
    shows_progress: bool


def evaluate_here(lanes: Lanes, space: Any, policy: Any, plan: Plan) -> Episodes:
    """Play episode `j` on a copy of lane `j % len(lanes)`."""
    seeds = plan.seeds
    player = _EpisodePlayer(lanes, space, keywords_of(policy), plan)
    try:
        pickled = _Pickled(policy)
    except Exception:  # Its state can't be watched, but it may still be possible to copy it.
        new_policy: Callable[[], Any] = functools.partial(copy.deepcopy, policy)
    else:
        new_policy = pickled.load
        # A real error is raised again when its episode is played alone.
        with seeded_generators(None, 0), contextlib.suppress(Exception):
            watched = _Watched(new_policy(), player.actions_of)
            player.play(np.arange(len(seeds)), watched.act)
            watched.check_state()
            return player.found
    for episode, seed in enumerate(seeds.tolist()):
        with seeded_generators(None, seed):
            player.play(np.array([episode]), functools.partial(player.actions_of, new_policy()))
    return player.found


class _EpisodePlayer:
    """Plays episodes, and collects their results in `found`."""

    def __init__(self, lanes: Lanes, space: Any, keywords: Any, plan: Plan) -> None:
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

    def actions_of(self, policy: Any, inputs: dict[str, Any], count: int) -> Any:
        """Call the policy. `inputs` holds the observations under "obs", and its keywords."""
        keywords = {name: value for name, value in inputs.items() if name != "obs"}
        return decide(policy, inputs["obs"], self._layout, count, **keywords).arrays[0]

    def _columns(self, lanes: Lanes, playing: Any) -> dict[str, Any]:
        """Return each parameter that some episode's options name, with a value for every lane."""
        options = [self._options[episode] or {} for episode in playing.tolist()]
        columns = {}
        for name, own in lanes.get_params(*{name for each in options for name in each}).items():
            rows = [x[name][0] if name in x else own[i % len(own)] for i, x in enumerate(options)]
            columns[name] = np.stack(rows)
        return columns

    def play(self, playing: Any, act: Callable[[Any, int], Any]) -> None:
        """Play these consecutive episodes together. Those that finish leave the batch."""
        found, done = self.found, int(playing[0])
        lanes = self._lanes.copy_of(found.envs[playing])
        lanes.first_lane = done
        found.returns[playing] = 0
        everyone, check = np.ones(len(playing), bool), ActionCheck(self._space, len(playing))
        obs = lanes.reset(everyone, self._seeds[playing], everyone, self._columns(lanes, playing))
        for length in range(1, self._limit + 1):
            inputs = {"obs": obs, **lanes.keywords(self._keywords)}
            step = lanes.step(check.checked(act(inputs, len(playing))))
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


class _MustPlayAloneError(Exception):
    """The policy may act otherwise in a batch than it would for one episode."""


class _Watched:
    """Calls a policy on a batch, and raises if that differs from playing each episode alone.

    Only calls 1, 2, 4, 8 and so on are examined, which keeps the cost small.
    """

    def __init__(self, policy: Any, actions_of: Callable[[Any, Any, int], Any]) -> None:
        self._policy = policy
        self._actions_of = actions_of
        self._calls = 0
        self._first_state = self._state()

    def act(self, inputs: dict[str, Any], count: int) -> Any:
        self._calls += 1
        if self._calls.bit_count() > 1:
            return self._actions_of(self._policy, inputs, count)
        actions = self._actions_of(self._policy, _each_input(np.copy, inputs), count)
        self.check_state()
        for row in range(0, count, -(-count // 8)):
            own = _each_input(lambda array, i=row: array[i : i + 1], inputs)
            alone = self._actions_of(self._policy, own, 1)[0]
            if not np.allclose(alone, actions[row], atol=1e-5):  # Rounding depends on the batch.
                raise _MustPlayAloneError
        return actions

    def check_state(self) -> None:
        if self._state() != self._first_state:
            raise _MustPlayAloneError

    def _state(self) -> tuple[bytes, bytes]:
        return _Pickled(self._policy).data, pickle.dumps(_generator_states())


def _each_input(function: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: each_array(function, value) for name, value in inputs.items()}


class _Pickled:
    """A policy as a pickle. Unlike `deepcopy`, loading it also copies the policy's closures."""

    def __init__(self, policy: Any) -> None:
        file = io.BytesIO()
        pickler = _PolicyPickler(file)
        pickler.dump(policy)
        self._kept = pickler.kept
        self.data = file.getvalue()

    def load(self) -> Any:
        unpickler = _PolicyUnpickler(io.BytesIO(self.data))
        unpickler.kept = self._kept
        return unpickler.load()


class _PolicyPickler(cloudpickle.Pickler):  # type: ignore[misc,unused-ignore]
    """Keeps classes and modules by reference, as loading a script's class would redefine it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.kept: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, type | types.ModuleType):
            return None
        self.kept[id(value)] = value
        return id(value)


class _PolicyUnpickler(pickle.Unpickler):
    kept: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.kept[key]


def _generator_states() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()
