"""One episode for each seed, on lanes in the trainer.

Each episode must get what it would get alone: a new copy of the policy, a batch of one, and global
generators that its seed has set. One batch for all episodes is far faster, and gives the same if
the policy keeps no state and treats each row by itself. So that is tried first, under watch.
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
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np

from shmvec._engine import Layout, each_array
from shmvec._rollout import Episodes, decide, show_progress
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._infos import info_of
from shmvec.compiled._lanes import Lanes


def evaluate_here(
    lanes: Lanes, space: Any, policy: Any, seeds: Any, max_steps: int, *, progress: bool
) -> Episodes:
    """`lanes` has one lane for each seed."""
    player, everyone = _Player(lanes, space, seeds, max_steps, progress), np.arange(len(seeds))
    with _generators_restored():
        try:
            pickled = _Pickled(policy)
        except Exception:  # Its state can't be watched, but it may still be possible to copy it.
            new_policy: Callable[[], Any] = functools.partial(copy.deepcopy, policy)
        else:
            new_policy = pickled.load
            # A real error is raised again when its episode is played alone.
            with contextlib.suppress(Exception):
                watched = _Watched(new_policy(), player.actions_of)
                player.play(everyone, watched.act)
                watched.check_state()
                return player.found
        for episode, seed in enumerate(seeds.tolist()):
            own = new_policy()
            _seed_generators(seed)
            player.play_alone(episode, own)
    return player.found


class _Player:
    def __init__(self, lanes: Lanes, space: Any, seeds: Any, limit: int, progress: bool) -> None:
        self._lanes = lanes
        self._space = space
        self._layout = Layout.of(space)
        self._seeds = seeds
        self._limit = limit
        self._progress = progress
        count = len(seeds)
        lengths, capped = np.zeros(count, int), np.zeros(count, bool)
        self.found = Episodes(np.zeros(count), lengths, [{}] * count, capped)

    def actions_of(self, policy: Any, obs: Any, count: int) -> Any:
        return decide(policy, obs, self._layout, count).arrays[0]

    def play_alone(self, episode: int, policy: Any) -> None:
        self.play(np.array([episode]), lambda obs, count: self.actions_of(policy, obs, count))

    def play(self, playing: Any, act: Callable[[Any, int], Any]) -> None:
        """Play these consecutive episodes together. Those that finish leave the batch."""
        found, lanes, done = self.found, self._lanes.copy_of(playing), int(playing[0])
        lanes.first_lane = done
        found.returns[playing] = 0
        everyone, check = np.ones(len(playing), bool), ActionCheck(self._space, len(playing))
        obs = lanes.reset(everyone, self._seeds[playing], everyone)
        for length in range(1, self._limit + 1):
            step = lanes.step(check.checked(act(obs, len(playing))))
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
    """A policy that is examined in its calls 1, 2, 4, 8 and so on, which keeps the cost small."""

    def __init__(self, policy: Any, actions_of: Callable[[Any, Any, int], Any]) -> None:
        self._policy = policy
        self._actions_of = actions_of
        self._calls = 0
        self._first_state = self._state()

    def act(self, obs: Any, count: int) -> Any:
        self._calls += 1
        if self._calls.bit_count() > 1:
            return self._actions_of(self._policy, obs, count)
        actions = self._actions_of(self._policy, each_array(np.copy, obs), count)
        self.check_state()
        for row in range(0, count, -(-count // 8)):
            own = each_array(lambda array, i=row: array[i : i + 1], obs)
            alone = self._actions_of(self._policy, own, 1)[0]
            if not np.allclose(alone, actions[row], atol=1e-5):  # Rounding depends on the batch.
                raise _MustPlayAloneError
        return actions

    def check_state(self) -> None:
        if self._state() != self._first_state:
            raise _MustPlayAloneError

    def _state(self) -> tuple[bytes, bytes]:
        return _Pickled(self._policy).data, pickle.dumps(_generator_states())


class _Pickled:
    """A policy with its closures, which `deepcopy` would share between the copies.

    Classes and modules are kept by reference, as loading a script's class would redefine it.
    """

    def __init__(self, policy: Any) -> None:
        self._kept: dict[int, Any] = {}
        file = io.BytesIO()
        keep = self._keep

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc,unused-ignore]
            def persistent_id(self, value: Any) -> int | None:
                return keep(value)

        Pickler(file).dump(policy)
        self.data = file.getvalue()

    def _keep(self, value: Any) -> int | None:
        if not isinstance(value, type | types.ModuleType):
            return None
        self._kept[id(value)] = value
        return id(value)

    def load(self) -> Any:
        kept = self._kept

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: int) -> Any:
                return kept[key]

        return Unpickler(io.BytesIO(self.data)).load()


def _generator_states() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**63)


@contextlib.contextmanager
def _generators_restored() -> Iterator[None]:
    """The trainer's own random streams go on as if there had been no evaluation."""
    of_python, of_numpy, of_torch = _generator_states()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        if of_torch is not None:
            torch = sys.modules["torch"]
            torch.set_rng_state(torch.from_numpy(of_torch))
