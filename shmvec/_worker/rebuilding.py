"""Preparing a rebuilt env or a spare: its derived seed and its kept calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from shmvec._foreign import monitor
from shmvec._foreign.gymnasium import generator_of
from shmvec._types import Arguments, Function
from shmvec._wire.messages import Call, derived_seed
from shmvec._worker import calls
from shmvec._worker.env import Admit, HostedEnv

Notices = dict[str, str]


def reset_with_derived_seed(reset: Function, seed: int, notices: Notices) -> Arguments:
    """Reset with a derived seed, or without one if the env refuses that seed.

    Some envs read a seed as the number of a scenario, and so refuse most seeds.
    """
    try:
        return cast("Arguments", reset(seed=seed))
    except Exception as error:
        # The seed is to blame only if the reset fails with it again, and works without it.
        if _attempt(reset, seed=seed) is not None or (result := _attempt(reset)) is None:
            raise
        notices["refused seed"] = (
            f"a rebuilt env or a spare refused the seed {seed} that was derived for it, with "
            f"{error!r:.200}. It was reset without that seed, so this run may not repeat."
        )
        return cast("Arguments", result)


def _attempt(reset: Function, **arguments: object) -> object:
    try:
        return reset(**arguments)
    except Exception:
        return None


def seed_for_spare(own: object, shift: int) -> int:
    """Return a seed for a spare, for a run in which the user gave `reset` none.

    A factory may seed its env, and every copy would then play the same episodes. The new seed is
    drawn from the generator that the factory would have seeded, so such a run still repeats.
    """
    generator = generator_of(own) or np.random
    return derived_seed(int.from_bytes(generator.bytes(8), "little"), shift)


def begin_episode(env: HostedEnv, notices: Notices) -> None:
    """Reset a new env for the sake of calls that expect an episode. Nobody plays that episode."""
    assert env.build is not None
    env.has_episode = True
    options = env.kept_arguments()

    def reset(**seed: int) -> object:
        return env.own.reset(**options, **seed)

    if env.build.seed is None:
        reset()
    else:
        reset_with_derived_seed(reset, env.build.seed, notices)
    monitor.allow_next_reset(env.own)


def repeat_kept_calls(env: HostedEnv, notices: Notices, admit: Admit) -> None:
    """Repeat the kept calls on a new env, before the reset that they may affect."""
    assert env.build is not None
    for call in env.build.kept_calls:
        with tolerating(call, env.index, notices):
            _repeat(call, env, notices, admit)


@contextlib.contextmanager
def tolerating(call: Call, index: int, notices: Notices) -> Iterator[None]:
    """A call that was kept unasked may have needed what the old env had at that moment."""
    name = call.label or call.keep_as
    if call.has_gaps:
        notices[f"calls of {name}"] = (
            f"env {index} can't be saved, and had too many calls of {name} to keep. Only the "
            "latest were repeated on its new copy. Give it state_dict() and load_state_dict(), or "
            "set what has to last with set_attr or apply(..., keep=True)."
        )
    try:
        yield
    except Exception as error:
        if not call.number:
            raise
        notices[f"call of {name}"] = (
            f"repeating {name} on a new copy of env {index} raised {error!r:.200}, so later "
            "episodes lack whatever that had set."
        )


def _repeat(call: Call, env: HostedEnv, notices: Notices, admit: Admit) -> None:
    function, *arguments = call.call.open("a kept call")
    admit(arguments, env.own)
    if call.after_reset and not env.has_episode and _needs_episode(env, function, arguments):
        begin_episode(env, notices)
    try:
        function(env.own, *arguments)
    except Exception:
        if env.has_episode:
            raise
        # The call may need a running episode, as some property setters do.
        begin_episode(env, notices)
        function(env.own, *arguments)


def _needs_episode(env: HostedEnv, function: Function, arguments: Sequence[str]) -> bool:
    if function is calls.set_on_owner:  # The env may create the attribute only in its first reset.
        return not calls.has(env.own, arguments[0])
    return function in (calls.apply, calls.method, calls.call_or_get)
