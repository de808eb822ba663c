"""The orders that every vector env needs: start, step, reset and call."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import pickle
from typing import NamedTuple

import numpy as np

from shmvec._os import Inheritance
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Order
from shmvec._wire.messages import Call, History
from shmvec._wire.serial import Parcel, Sealed
from shmvec._worker import calls, rebuilding
from shmvec._worker.block import Block
from shmvec._worker.env import HostedEnv


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Setup(Order):
    """It asks nothing of the envs themselves, and its failures are never mended by a restart."""

    phase = Phase.START

    def run(self, block: Block) -> None:
        pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Start(_Setup):
    """The first order of a worker. Its job brings the envs to build."""

    only_if_packable: bool = False
    """The worker stops at an env that can't share a process, and gives up the rest."""


class Attach(_Setup):
    """Its request brings the ring, which can't be made until the envs' spaces are known."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cancel(_Setup):
    """Drop all earlier jobs and failures, and replace the workers that are gone."""

    cancels_earlier: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class SurviveSignals(_Setup):
    """Have the worker ignore the signals that the trainer has come to handle since its start."""

    inheritance: Inheritance

    def run(self, block: Block) -> None:
        self.inheritance.ignore_handled()


class Step(Order):
    """The actions are in the ring. `by_env` has only those leaves that had to be pickled."""

    phase = Phase.STEP

    @property
    def fits_in_a_word(self) -> bool:
        return not self.by_env

    def run(self, block: Block) -> None:
        if self.envs is None and not self.by_env:
            block.step_all(self.slot)
        else:
            block.step_some(block.chosen(self.envs), self.by_env, self.slot)


class ResetArguments(NamedTuple):
    keywords: Parcel
    seed: int | None
    kept_options: Parcel | None
    """The options that automatic resets are to get from now on."""


class Reset(Order):
    """`by_env` has `ResetArguments`. An env that is not in it repeats its observation."""

    phase = Phase.RESET

    def run_in(self, block: Block, env: HostedEnv) -> None:
        if (arguments := self.by_env.get(env.index)) is None:
            block.store_as_untouched(env, self.slot)
            return
        env.options = arguments.kept_options
        keywords = dict(arguments.keywords.open("the reset options"))
        options = keywords.get("options")
        names = list(options) if isinstance(options, dict) else []
        if options is not None:
            block.sharing.admit(options, env.own)
        result = block.reset(env, keywords)
        if names and env.options is None and not block.spec.batched:
            env.lasting.note_reset(arguments.keywords, names)
        block.store_reset(env, result, self.slot)

    def remember(self, env: int, history: History) -> History:
        _, seed, kept_options = self.by_env[env]
        seed = history.seed if seed is None else seed
        return history._replace(kept_options=kept_options, seed=seed, was_reset=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallEach(Order):
    """`by_env` has a `Call` for each env."""

    phase = Phase.CALL
    has_answers = True

    def run(self, block: Block) -> None:
        for env in block.chosen(self.envs):
            if env.build is not None and env.build.ending is not None and not env.has_episode:
                # The env has just been rebuilt, and methods expect an env in mid-episode.
                with block.calling(env.index, Phase.RESET):
                    rebuilding.begin_episode(env, block.reply.notices)
        super().run(block)

    def run_in(self, block: Block, env: HostedEnv) -> None:
        call: Call = self.by_env[env.index]
        if env.recorder is not None:
            env.recorder.record_call(call)
        _copy_latest_observation(env)
        function, *arguments = call.call.open("the call's arguments")
        block.sharing.admit(arguments, env.own)
        if call.keep_as is None:
            steps = block.counters.steps(env.k) if env.build is None or env.has_episode else None
            result = env.lasting.run(call, function, arguments, steps)
        else:
            result = function(env.own, *arguments)
            env.lasting.note_kept(call)
            env.extra = block.spec.hook.extra(env.own)
        block.reply.answers[env.index] = block.serializer.dump_result(result, "the result")

    def remember(self, env: int, history: History) -> History:
        call: Call = self.by_env[env]
        return history if call.keep_as is None else history.keeping(call)


class AskForMasks(CallEach):
    """Put the envs' `action_masks()` in the ring's EXTRA records.

    MaskablePPO asks before every step, so the request is one word, as a step's is, and nothing is
    pickled. Its only answers are errors.
    """

    @property
    def fits_in_a_word(self) -> bool:
        return True

    @property
    def writes_rows(self) -> bool:
        return True

    def run_in(self, block: Block, env: HostedEnv) -> None:
        if env.recorder is not None:
            env.recorder.record_call(masks_call())
        _copy_latest_observation(env)
        block.out.extras.write(env.k, calls.method(env.own, "action_masks", (), {}))


@functools.cache
def masks_call() -> Call:
    """Return the call to record. A replay repeats it, since `action_masks` may change the env."""
    return Call(Sealed(pickle.dumps(calls.ACTION_MASKS)))


def _copy_latest_observation(env: HostedEnv) -> None:
    """An env may reuse the array of its last observation in a call, as for drawing a frame."""
    if env.latest is not env.copy_of_latest:
        with contextlib.suppress(Exception):  # A tensor with a gradient, say, can't be copied.
            is_array = type(env.latest) is np.ndarray
            env.latest = env.latest.copy() if is_array else copy.deepcopy(env.latest)
        env.copy_of_latest = env.latest


class RepeatObservations(Order):
    """Store the latest observations again, as the caller may have edited its view of them."""

    phase = Phase.CALL
    has_answers = True

    @property
    def writes_rows(self) -> bool:
        return True

    def run_in(self, block: Block, env: HostedEnv) -> None:
        block.store_latest(env, self.slot)
