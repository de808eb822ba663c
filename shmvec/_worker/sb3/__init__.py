"""The part of SB3's face that runs where the envs do. It doesn't import SB3, which loads torch."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable

from shmvec._foreign import monitor
from shmvec._foreign.gymnasium import declares, layers_of
from shmvec._types import Factory, GymEnv
from shmvec._wire.messages import Hook
from shmvec.stored import stored

_PATCH_ENV = "stable_baselines3.common.vec_env.patch_gym:_patch_env"


@stored
class Monitors(Hook):
    """Every face has this, as any env may be wrapped in a Monitor. The memo is their paths."""

    def make(self, factory: Factory, memo: list[str] | None) -> object:
        return monitor.make_appending(factory, memo or [])

    def memo(self, env: object) -> list[str]:
        return monitor.files_of(env)


@stored
class SB3Hook(Monitors):
    def make(self, factory: Factory, memo: list[str] | None) -> object:
        return super().make(functools.partial(_from_legacy_gym, factory), memo)

    def extra(self, env: GymEnv) -> Callable[[], object] | None:
        if not _declares_pure_masks(env):
            return None
        return lambda: env.get_wrapper_attr("action_masks")()


def _declares_pure_masks(env: GymEnv) -> bool:
    """The declaration must come from the layer whose `action_masks` would be called."""
    owner = next((x for x in layers_of(env) if "action_masks" in dir(x)), None)
    return declares(owner, "shmvec_pure_masks")


def _from_legacy_gym(factory: Factory) -> object:
    env = factory()
    is_legacy = any(base.__module__ == "gym.core" for base in type(env).__mro__)
    return pkgutil.resolve_name(_PATCH_ENV)(env) if is_legacy else env
