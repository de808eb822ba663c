"""The result of a rollout."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shmvec._types import Array, Info


@dataclasses.dataclass
class Rollout:
    """What `steps` calls of `step` would have given. Arrays begin with (steps, rows).

    Attributes:
        obs: The observations, with one step more: `obs[t]` is what the policy saw at step `t`.
        actions: What the policy chose.
        rewards: The rewards for those actions.
        terminated: Where an episode reached its end.
        truncated: Where an episode was cut off.
        infos: For each step, as the env's `step` gives them, final observations included.
        extras: What the policy returned beside its actions.
    """

    obs: Any
    actions: Any
    rewards: Array
    terminated: Array
    truncated: Array
    infos: Sequence[Any]
    extras: dict[str, Array]


class Lazy(Sequence[Any]):
    """A sequence whose items are made when they are first asked for."""

    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        self.make = make
        """This makes an item without caching it, so the garbage collector has less to scan."""
        self._make = functools.cache(make)
        self._indices = range(count)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


class Played(NamedTuple):
    rollout: Rollout
    reset_infos: Callable[[], dict[int, Info]]
    """It returns the info of each row's latest reset within a step, for the rows that had one."""
