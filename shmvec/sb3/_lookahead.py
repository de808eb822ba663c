"""Keeping the envs busy during an update, inside SB3's own `learn`.

`learn` takes turns between `collect_rollouts` and `train`. To overlap the two, `collect_rollouts`
ends by deciding how the envs are to go on, and sending that to them. The next call takes the
result. So SB3's update runs unchanged, and what the envs do meanwhile lags by one update.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from shmvec._engine import warn

if TYPE_CHECKING:
    from typing_extensions import Self

# What each model's user has been told. It isn't kept on the model, which is saved whole.
_told: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Lookahead:
    """What one `collect_rollouts` leaves for the next."""

    plan: Any = None
    """The actor for the next rollout, or the actions for the next step. It can be pickled."""
    is_sent: bool = False
    """The envs have been given work whose result the model has not yet taken in."""
    must_hold: Callable[[], bool] = bool
    """If this returns True, the plan is sent only after the update. The results are the same, but
    the envs are idle between the two, so they can be saved.
    """


class LooksAhead:
    """The base of the algorithms whose envs may work during `train`."""

    env: VecEnv | None
    _lookahead: Lookahead | None = None
    """None outside `learn`, where nothing may be left running."""

    def learn(self, total_timesteps: int, *arguments: object, **keywords: object) -> Self:
        """Train as SB3's `learn` does. Nothing is left running when this returns or raises."""
        normalizer = unwrap_vec_normalize(self.env) if self.env else None
        self._was_normalized = bool(normalizer and normalizer.norm_obs)  # `evaluate` asks for it.
        ahead = self._lookahead = self._lookahead or Lookahead()
        try:
            super().learn(total_timesteps, *arguments, **keywords)  # type: ignore[misc]
        finally:
            del self._lookahead
            if ahead.is_sent:
                self._end_early(ahead)
        return self

    def _looks_ahead_on(self, env: VecEnv) -> bool:
        """Work is sent ahead only within `learn`, and not after a callback's `set_env`."""
        return self._lookahead is not None and self.env is env

    def _end_early(self, ahead: Lookahead) -> None:
        """An exception has ended `learn` while the envs were ahead of the model."""
        raise NotImplementedError

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_lookahead"]  # type: ignore[misc]


def is_news(model: BaseAlgorithm, topic: str) -> bool:
    """Return True the first time that it is asked for this model and topic."""
    told = _told.setdefault(model, set())
    is_new = topic not in told
    told.add(topic)
    return is_new


def warn_once(model: BaseAlgorithm, message: str) -> None:
    if is_news(model, message):
        warn(message)
