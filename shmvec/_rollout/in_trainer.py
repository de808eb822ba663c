"""Playing the episodes of an evaluation in the trainer, in one batch if that changes nothing.

Each episode must get what it would get alone: a new copy of the policy, a batch of one, and global
generators that its seed has set. One batch for all episodes is far faster, and gives the same if
the policy keeps no state and treats each row by itself. So the batch is tried first, and is given
up as soon as the policy is seen to do otherwise.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import pickle
import warnings
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from shmvec._engine import Layout, caller, each_array
from shmvec._foreign.cloudpickle import new_classes
from shmvec._isolation.generators import get_states
from shmvec._rollout import policies
from shmvec._rollout.episodes import seeded_generators
from shmvec._rollout.playing import decide
from shmvec._types import Array, Keywords, Policy
from shmvec._wire.serial import Serializer

Act = Callable[[Keywords, int], Array]
"""It takes the "obs" and the policy's keywords for so many rows, and returns their actions."""


def play_episodes(
    policy: Policy, actions: Layout, seeds: Sequence[int], play: Callable[[range, Act], None]
) -> None:
    """`play` plays the episodes with these numbers together. It may get an episode again."""
    serializer = Serializer("cloudpickle")
    parcel = policies.for_episodes(policy, serializer, meets_objects=False, tell=_warn)

    def new_copy() -> Policy:
        with new_classes():
            return cast("Policy", parcel.open("the policy"))

    # A real error is raised again when its episode is played alone.
    with seeded_generators(None, 0), contextlib.suppress(Exception):
        copy = new_copy()

        def state() -> tuple[int, bytes]:
            return policies.checksum(copy, serializer), pickle.dumps(get_states())

        before = state()
        act = _checked(functools.partial(_act, copy, actions), lambda: state() == before)
        play(range(len(seeds)), act)
        if state() == before:
            return
    for episode, seed in enumerate(seeds):
        with seeded_generators(None, seed):
            play(range(episode, episode + 1), functools.partial(_act, new_copy(), actions))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=caller()[1])


def _act(policy: Policy, actions: Layout, inputs: Keywords, count: int) -> Array:
    return decide(policy, layout=actions, count=count, **inputs).arrays[0]


def _checked(act: Act, is_unchanged: Callable[[], bool]) -> Act:
    """Raise if the policy acts otherwise on a row alone, or has changed itself or a generator.

    Each call is compared on one row. Calls 1, 2, 4, 8 and so on are examined more closely.
    """
    numbers = itertools.count(1)

    def checked(inputs: Keywords, count: int) -> Array:
        number = next(numbers)
        is_close_look = number.bit_count() == 1
        actions = act({name: each_array(np.copy, x) for name, x in inputs.items()}, count)
        for row in range(0, count, -(-count // 8)) if is_close_look else [number % count]:
            own = operator.itemgetter(slice(row, row + 1))
            alone = act({name: each_array(own, x) for name, x in inputs.items()}, 1)
            if not np.abs(alone[0] - 1.0 * actions[row]).max() <= 1e-5:  # That allows for rounding.
                raise ValueError("the policy's result for a row depends on the other rows")
        if is_close_look and not is_unchanged():
            raise ValueError("the policy keeps state, or draws random numbers")
        return actions

    return checked
