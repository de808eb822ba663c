"""Noticing that a callback uses the envs, which have by then gone further than in SB3's loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv

from shmvec._types import Function, Info
from shmvec.sb3._adapter import Adapter

# The methods that read or change the state of envs, in SB3's classes and in Gymnasium's.
_METHODS = (
    *("get_attr", "set_attr", "env_method", "call", "apply", "action_masks"),
    *("get_images", "render", "state_dict", "load_state_dict"),
    *("reset", "step", "step_async", "rollout", "evaluate"),
)


def has_callback(callback: BaseCallback) -> bool:
    """Without a callback of the user's, `learn` makes an empty one."""
    return type(callback) is not ConvertCallback or callback.callback is not None


class _WatchedInfos(list[Info]):
    tell: Callable[[str], None]

    def __getitem__(self, index: Any) -> Any:
        self.tell("reset_infos")
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Info]:
        self.tell("reset_infos")
        return super().__iter__()

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


@contextlib.contextmanager
def watching(env: VecEnv, tell: Callable[[str], None]) -> Iterator[None]:
    """In this block, call `tell` with the name of each method of the bare `env` that is used."""
    infos = _WatchedInfos(env.reset_infos)
    infos.tell = tell
    with contextlib.ExitStack() as undo:
        for owner in [env, env.vector_env] if isinstance(env, Adapter) else [env]:
            for name in _METHODS:
                if not callable(getattr(type(owner), name, None)):  # A property can't be hidden.
                    continue
                if name in vars(owner):
                    undo.callback(setattr, owner, name, vars(owner)[name])
                else:
                    undo.callback(delattr, owner, name)
                setattr(owner, name, functools.partial(_use, tell, name, getattr(owner, name)))
        env.reset_infos = infos
        try:
            yield
        finally:
            if env.reset_infos is infos:
                env.reset_infos = infos.copy()


def _use(
    tell: Callable[[str], None], name: str, method: Function, /, *args: object, **kwargs: object
) -> object:
    tell(f"{name}()")
    return method(*args, **kwargs)
