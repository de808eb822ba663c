"""SB3's vec wrappers, and what they must not pass through to the env inside."""

from __future__ import annotations

import functools
import importlib
import sys
import traceback
from typing import Any, cast

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from shmvec._engine.engine import Engine
from shmvec._types import Function


def chain(env: object) -> list[Any]:
    """Return the env, then its wrappers from the inside out."""
    return [*chain(env.venv), env] if isinstance(env, VecEnvWrapper) else [env]


def face_of(inner: VecEnv) -> Any:
    """Return the shmvec env that `as_vec_env` has adapted, or else the env itself."""
    return vars(inner).get("vector_env", inner)


def engine_of(inner: VecEnv) -> Engine | None:
    """Return None for compiled lanes in the trainer, and for an env that is not shmvec's."""
    face = face_of(inner)
    return cast("Engine | None", vars(vars(face).get("_lanes", face)).get("_engine"))


def has_workers(inner: VecEnv) -> bool:
    engine = engine_of(inner)
    return engine is not None and engine.options.workers != 0


def note_training(env: object, part: str, how: str) -> None:
    """Tell the report of one of shmvec's envs how a part of the training is done."""
    inner = chain(env)[0]
    if not isinstance(inner, _Innermost):
        return
    if (engine := engine_of(inner)) is not None:
        engine.training[part] = how
    elif (lanes := vars(face_of(inner)).get("_lanes")) is not None:
        lanes.training[part] = how


class ThroughWrappers:
    """Stands for `evaluate`. If that is called on a vec wrapper, the policy sees through it too.

    SB3 hands out the inner env's method, and doesn't say which wrapper was asked. The stack does.
    """

    def __init__(self, method: Function) -> None:
        self.__func__ = method

    def __get__(self, env: object, kind: type) -> Any:
        outer = env
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if frame.f_code.co_name not in ("getattr_recursive", "__getattr__"):
                break
            if chain(asked := frame.f_locals.get("self"))[0] is env:
                outer = asked
        if outer is env:
            return self.__func__.__get__(env, kind)

        @functools.wraps(self.__func__)
        def evaluate(policy: object, *arguments: object, **keywords: object) -> object:
            evaluators = importlib.import_module("shmvec.sb3._evaluators")
            return self.__func__(
                env, evaluators.evaluator_for(policy, outer), *arguments, **keywords
            )

        return evaluate


class _Innermost(VecEnv):
    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        """What a vec wrapper asks before it hands out one of this env's attributes."""
        is_rollout = name in ("rollout", "rollout_async", "rollout_wait")
        if already_found and (is_rollout or name == "evaluate"):  # A wrapper overrides it.
            return None
        if is_rollout:
            raise AttributeError(
                f"{name}() runs where the envs are, so it would skip the vec wrappers. Call it on "
                "env.unwrapped."
            )
        return super().getattr_depth_check(name, already_found)
