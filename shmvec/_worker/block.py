"""A block is the envs of one process. This is the one place where they are stepped and reset.

Before each call of an env, the counters are stamped with the time. So the trainer can tell which
env is in which call, or was when the worker died. Whatever goes wrong is put into the reply.
"""

from __future__ import annotations

import abc
import bdb
import contextlib
import dataclasses
import functools
import logging
import math
import os
import types
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._isolation.scopes import Scopes
from shmvec._types import Arguments, EnvStep, Factory, Keywords
from shmvec._wire.actions import ActionReader
from shmvec._wire.counters import HISTORY, Counters, Phase
from shmvec._wire.messages import BlockSpec, Fault, Reply
from shmvec._wire.ring import Ring
from shmvec._wire.serial import Parcel, Serializer
from shmvec._worker import calls, rebuilding
from shmvec._worker.env import HostedEnv, State
from shmvec._worker.faults import Abandoned, Outgrown, portable_error
from shmvec._worker.output import Output
from shmvec._worker.sharing import Sharing
from shmvec.errors import EnvError, PackingError

LOG = logging.getLogger("shmvec")
ENDLESS_STEPS = 100_000
_RESET = int(Phase.RESET)  # Looking up an enum's member costs as much as storing a reward.


@dataclasses.dataclass
class Host:
    """What a block gets from the process that it is in."""

    counters: Counters
    tape: _os.SharedFile | None
    output_file: _os.SharedFile
    """An order can write results here that the trainer should get even after a crash."""
    reply: Reply = dataclasses.field(default_factory=Reply)
    factories: Sequence[Factory] = ()
    """The factories that a fork of the trainer has inherited."""
    scopes: Scopes | None = None
    """None in the trainer, whose generators and interrupts are the user's."""
    should_stop: Callable[[], object] = bool
    """Tells a job of many steps that nobody wants its result any more."""
    shift: int = 0
    """What `env_index` adds for a spare."""
    inherited_bytes: int = 0
    """The memory that a copy of the trainer began with. It doesn't count towards the limit."""


class Block(abc.ABC):
    """Subclasses say how results are stored, for envs of one row and for envs of several."""

    def __init__(self, spec: BlockSpec, indices: range, host: Host) -> None:
        self.spec = spec
        self.indices = indices
        self.host = host
        self.reply = host.reply
        self.counters = host.counters
        self.serializer = Serializer(spec.serializer)
        self.sharing = Sharing(host.scopes)
        self.envs: dict[int, HostedEnv] = {}
        self.features: dict[type, Any] = {}
        """Objects that orders keep here from one job to the next, by their class."""
        self.exempt_bytes: Callable[[], int] = int
        """Returns the memory that such objects hold, which `max_worker_memory` leaves out."""
        self.resets_at_once = spec.same_step
        """An episode's end is followed by the reset within the same step."""
        self._in_order: list[HostedEnv] = []
        self._same_step = spec.same_step
        self._next_step = spec.autoreset is AutoresetMode.NEXT_STEP
        self._steps_to_checkup: float = 1

    def attach(self, ring: Ring) -> None:
        rows = ring.spec.span(self.indices)
        self.ring = ring
        self.out = Output(ring, rows, self.serializer, self.reply)
        self._width = ring.spec.width
        self._actions = ActionReader(ring, rows)

    def after_building(self) -> None:
        self._in_order = [self.envs[index] for index in sorted(self.envs)]

    @property
    def padding(self) -> int:
        """How many of the block's last rows only fill up its width."""
        return self._in_order[-1].own.padding if self.spec.batched else 0

    def chosen(self, indices: Sequence[int] | None) -> list[HostedEnv]:
        return self._in_order if indices is None else [self.envs[index] for index in indices]

    # What differs between envs of one row and batched ones.

    @abc.abstractmethod
    def _step(
        self,
        envs: Sequence[HostedEnv],
        actions: Sequence[object],
        slot: int,
        began: memoryview[float],
    ) -> None:
        """Step these envs with an action for each of their rows, and stamp each in `began`."""

    @abc.abstractmethod
    def store_reset(self, env: HostedEnv, result: Arguments, slot: int) -> None: ...

    @abc.abstractmethod
    def store_autoreset(self, env: HostedEnv, result: Arguments, slot: int) -> None:
        """Store the start of an episode, and keep the ending of the one before."""

    @abc.abstractmethod
    def store_as_untouched(self, env: HostedEnv, slot: int) -> None:
        """Repeat the last observation, marked as that of an env which a reset has left out."""

    @abc.abstractmethod
    def store_latest(self, env: HostedEnv, slot: int) -> None:
        """Repeat the last observation, and leave the marks as they are."""

    @abc.abstractmethod
    def _reset_as_step(self, env: HostedEnv, result: Arguments) -> tuple[object, ...]: ...

    @abc.abstractmethod
    def _ending_as_step(self, ending: list[EnvStep]) -> tuple[object, ...]: ...

    @abc.abstractmethod
    def _with_failure(self, info: Any, failure: str) -> object: ...

    @abc.abstractmethod
    def _may_never_end(self, env: HostedEnv) -> bool: ...

    # Stepping.

    def step_all(self, slot: int, actions: Sequence[object] | None = None) -> None:
        """Step every env, by default with the actions in the ring."""
        out, counters, envs = self.out, self.counters, self._in_order
        # The marks are cleared before any stamp. After a crash, a stamp of this step then shows
        # that the marks are of this step too.
        out.marks[:] = out.no_marks
        row = counters.rounds[0] % HISTORY
        began = counters.history[row]
        self._step(envs, self._actions.read_all() if actions is None else actions, slot, began)
        began[len(envs)] = perf_counter()
        counters.rounds[0] += 1
        if self.sharing.switches:
            self.check_sharing(Phase.STEP)
        if row == HISTORY - 1:
            counters.add_up_history(len(envs))
            self._check_up(HISTORY)

    def step_some(self, envs: list[HostedEnv], pickled: dict[int, Parcel], slot: int) -> None:
        """`pickled` has, by env, the leaves of the actions that didn't fit in the ring."""
        fit, actions = [], []
        for env in envs:
            rows = self._own_rows(env)
            try:
                self.sharing.enter(env.index)
                leaves = pickled[env.index].open("the action") if pickled else [[]] * len(rows)
            except Exception as error:
                self.fault(env.index, error, Phase.STEP)
                continue
            fit.append(env)
            for row, own in zip(rows, leaves, strict=True):
                actions.append(self._actions.read(row, list(own)))
        self._step_and_count(fit, actions, slot)

    def step_again(self, envs: Sequence[HostedEnv], actions: Sequence[object], slot: int) -> None:
        """Step these envs with their part of `actions`, which is for the whole block."""
        own = [actions[row] for env in envs for row in self._own_rows(env)]
        self._step_and_count(envs, own, slot)

    def _own_rows(self, env: HostedEnv) -> range:
        return range(env.k * self._width, (env.k + 1) * self._width)

    def _step_and_count(
        self, envs: Sequence[HostedEnv], actions: Sequence[object], slot: int
    ) -> None:
        counters, marks = self.counters, self.out.marks
        for env in envs:
            for row in self._own_rows(env):
                marks[row] = 0
        began = counters.began[Phase.STEP]
        self._step(envs, actions, slot, began)
        end = perf_counter()
        for env in reversed(envs):
            counters.other_steps[env.k] += 1
            counters.busy_time[env.k] += end - began[env.k]
            end = began[env.k]
        self._check_up(1)
        if self.sharing.switches:
            self.check_sharing(Phase.STEP)

    def store_extras(self) -> None:
        """An extra that can't be had is left empty, which makes the trainer ask for it."""
        began, extras = self.counters.began[Phase.CALL], self.out.extras
        for env in self._in_order:
            began[env.k] = perf_counter()
            try:
                if env.extra is not None and env.build is None:
                    self.sharing.enter(env.index)
                    extras.write(env.k, env.extra())
                    continue
            except Exception:
                pass
            extras.erase(env.k)

    def set_state(self, env: HostedEnv, state: State) -> None:
        env.state = state
        if state is State.PLAYING:
            env.stepper = env.player
        else:
            env.stepper = types.SimpleNamespace(step=functools.partial(self._stand_in, env))

    def _stand_in(self, env: HostedEnv, _action: Any) -> tuple[object, ...]:
        """Take the place of one step, to reset the env or to end the episode of a lost one.

        The result goes through the ordinary loop, so restarts work in every autoreset mode.
        """
        self.counters.other_steps[env.k] -= 1  # The loop is about to count this as a step.
        if env.state is State.RESET_DUE:
            result = self.autoreset(env)
            self.set_state(env, State.PLAYING)
            return self._reset_as_step(env, result)
        assert env.build is not None and env.build.ending is not None
        ending = env.build.ending.open("the last observation")
        # The ending reports the failure, so the reset after it must not report it again.
        env.build = dataclasses.replace(env.build, failure=None)
        return self._ending_as_step(ending)

    # Resetting.

    def reset(self, env: HostedEnv, arguments: Keywords) -> Arguments:
        """Make a reset that the user has asked for, and count it."""
        counters, k = self.counters, env.k
        result = self.begin_episode(env, arguments)
        counters.episodes[k] += 1
        counters.episode_began[k] = counters.steps(k)
        counters.reset_time[k] += perf_counter() - counters.began[Phase.RESET][k]
        return result

    def autoreset(self, env: HostedEnv) -> Arguments:
        """Make the reset that follows the end of an episode, and count it."""
        counters, k = self.counters, env.k
        counters.began[_RESET][k] = start = perf_counter()
        if env.resets_plainly:
            result = env.player.reset()
        elif env.held is not None:
            result, env.held = env.held, None
        else:
            result = self.begin_episode(env, env.kept_arguments())
        counters.episodes[k] += 1
        counters.episode_began[k] = counters.other_steps[k] + counters.rounds[0] + 1
        counters.autoreset_time[k] += perf_counter() - start
        return result

    def _own_memory(self) -> int:
        return _os.memory_of(os.getpid()) - self.host.inherited_bytes - self.exempt_bytes()

    def begin_episode(
        self, env: HostedEnv, arguments: Keywords, derived: int | None = None
    ) -> Arguments:
        """Reset the env. A `derived` seed is not the user's, so the env need not accept it."""
        build, limit = env.build, self.spec.max_memory
        if build is None:
            if limit is not None and self._own_memory() > limit:
                raise Outgrown
        elif derived is None and (build.force_seed or arguments.get("seed") is None):
            derived = build.seed
        env.build = env.held = None
        env.resets_plainly = env.options is None and limit is None and not self.spec.has_spares
        reset = functools.partial(self._seed_and_reset, env, **arguments)
        if derived is None:
            obs, info = reset()
        else:
            obs, info = rebuilding.reset_with_derived_seed(reset, derived, self.reply.notices)
        if build is not None and build.failure is not None:
            info = self._with_failure(info, build.failure)
        self.set_state(env, State.PLAYING)
        return obs, info

    def _seed_and_reset(self, env: HostedEnv, /, **arguments: object) -> Arguments:
        if arguments.get("seed") is not None:
            for scope in self.sharing.scopes_of(env.scope):
                scope.enter()
                scope.seeding.seed(arguments["seed"])
        return env.player.reset(**calls.reset_arguments(env.own, arguments))

    # Watching calls.

    @contextlib.contextmanager
    def calling(self, index: int, phase: Phase) -> Iterator[None]:
        """Time a call of an env, in its scope. An exception becomes a fault in the reply."""
        self.counters.began[phase][index - self.indices.start] = perf_counter()
        try:
            self.sharing.enter(index)
            yield
        except BaseException as error:
            self.fault(index, error, phase)

    def fault(
        self, index: int, error: BaseException, phase: Phase | None = None, *, counted: bool = True
    ) -> None:
        """Without a `phase`, the newest stamp says what the env was doing."""
        in_trainer = self.host.scopes is None
        is_interrupt = isinstance(error, bdb.BdbQuit) or not isinstance(error, Exception)
        if isinstance(error, Abandoned) or (in_trainer and is_interrupt):
            raise error
        if phase is None:
            activity = self.counters.activity(len(self.indices))
            phase = activity.phase if activity else Phase.STEP
            if phase is Phase.STEP and counted:  # The loop is about to count the step as done.
                self.counters.other_steps[index - self.indices.start] -= 1
        portable = None if isinstance(error, Outgrown) else portable_error(error, self.serializer)
        if in_trainer and type(portable) is EnvError:
            portable._original = error
        self.reply.faults.append(Fault(index, phase, portable))

    def check_sharing(self, phase: Phase) -> None:
        """Fail the job if its envs have affected each other, before the trainer takes a result."""
        try:
            self.sharing.check(is_step=phase is Phase.STEP)
        except PackingError as error:
            if not self.reply.faults:
                self.fault(self.indices[0], error, phase)

    def running_env(self) -> int | None:
        activity = self.counters.activity(len(self.indices))
        return activity and self.indices[activity.k]

    def env_index(self) -> int | None:
        index = self.indices[0] if len(self.indices) == 1 else self.running_env()
        return None if index is None else index + self.host.shift

    def _check_up(self, steps: int) -> None:
        """Do what is due only now and then: take snapshots, and warn of a very long episode."""
        if self.spec.restarts and not self.spec.batched and not self.reply.faults:
            for env in self._in_order:
                if env.build is None and env.lasting.is_due(self.counters.steps(env.k)):
                    self.sharing.enter(env.index)
                    env.lasting.note_steps(self.counters.steps(env.k))
        self._steps_to_checkup -= steps
        if self._steps_to_checkup > 0:
            return
        envs = filter(self._may_never_end, self._in_order)
        lengths = {env.index: self.counters.episode_length(env.k) for env in envs}
        longest = max(lengths, key=lengths.__getitem__, default=None)
        self._steps_to_checkup = math.inf
        if longest is not None and lengths[longest] < ENDLESS_STEPS:
            self._steps_to_checkup = ENDLESS_STEPS - lengths[longest]
        elif longest is not None:
            self.reply.notices["endless"] = (
                f"env {longest} has no time limit and has run {ENDLESS_STEPS:,} steps in one "
                "episode. An evaluation that waits for its end may never finish; wrap it in "
                "gymnasium.wrappers.TimeLimit."
            )

    # Closing.

    def close(self) -> None:
        self._in_order = []
        for index in list(self.envs):
            with contextlib.suppress(Abandoned):
                self.counters.began[Phase.CLOSE][index - self.indices.start] = perf_counter()
                self.close_env(index)

    def close_env(self, index: int) -> None:
        if (env := self.envs.pop(index, None)) is not None:
            env.stepper = (
                env.player
            )  # A stand-in refers back to the env, which would delay its end.
            try:
                self.sharing.enter(index)
                env.own.close()
            except Exception as error:
                LOG.warning("env %d raised %s in close()", index, repr(error))
