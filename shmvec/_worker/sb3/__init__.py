"""The part of SB3's face that runs where the envs do. It doesn't import SB3, which loads torch."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from shmvec._worker.calls import layers
from shmvec._worker.sb3.monitors import Monitors
from shmvec.stored import stored

__all__ = ["Monitors", "SB3Hook"]

_PATCH_ENV = "stable_baselines3.common.vec_env.patch_gym:_patch_env"


@stored
class SB3Hook(Monitors):
    def make(self, factory: Callable[[], Any], memo: Any) -> Any:
        return super().make(functools.partial(_from_legacy_gym, factory), memo)

    def extra(self, env: Any) -> Callable[[], Any] | None:
        if not _declares_pure_masks(env):
            return None
        return lambda: env.get_wrapper_attr("action_masks")()


def _declares_pure_masks(env: Any) -> bool:
    """The declaration must come from the layer whose `action_masks` would be called."""
    for layer in layers(env):
        if "action_masks" in dir(layer):
            is_passed_on = layer.metadata is getattr(getattr(layer, "env", None), "metadata", None)
            return bool(layer.metadata.get("shmvec_pure_masks")) and not is_passed_on
    return False


def _from_legacy_gym(factory: Callable[[], Any]) -> Any:
    env = factory()
    is_legacy = any(base.__module__ == "gym.core" for base in type(env).__mro__)
    return pkgutil.resolve_name(_PATCH_ENV)(env) if is_legacy else env
