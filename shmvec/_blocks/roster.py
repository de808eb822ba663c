"""The envs of one process: building them, closing them, and noting what they raise."""

from __future__ import annotations

import abc
import bdb
import collections
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._blocks import effects, rebuilding
from shmvec._blocks.build import Budget, describe, make_env
from shmvec._blocks.env import Env, State, WaitWatch
from shmvec._blocks.faults import Abandoned, Outgrown, portable_error
from shmvec._blocks.finite import FiniteCheck
from shmvec._memory.counters import Counters
from shmvec._memory.messages import Apart, BlockSpec, Build, Fault, Phase, Report
from shmvec._memory.serial import Parcel, Serializer
from shmvec._packing import Packer, Placed, apart_notice
from shmvec._packing.scopes import Scope, Scopes
from shmvec._replay.recorder import Recorder
from shmvec._replay.tape import Tape
from shmvec.errors import EnvError

LOG = logging.getLogger("shmvec")


@dataclasses.dataclass
class Home:
    """What a block gets from the process that it is in."""

    counters: Counters
    tape: _os.SharedFile | None
    track: _os.SharedFile
    report: Report = dataclasses.field(default_factory=Report)
    factories: Sequence[Callable[[], Any]] = ()
    """Those that a fork of the trainer has inherited."""
    scopes: Scopes | None = None
    """None in the trainer, whose generators and interrupts are the user's."""
    is_closing: Callable[[], object] = bool
    shift: int = 0
    """What `env_index` adds, for a spare."""


class Roster(abc.ABC):
    """Before each call of an env, the counters are stamped with the time, so the trainer can tell
    what is running, or was when the worker died. What goes wrong is put in `report`.
    """

    def __init__(self, spec: BlockSpec, indices: range, home: Home) -> None:
        self.indices = indices
        self.report = home.report
        self.starts_nothing = False
        """Its envs were seen to start no thread and no process in a step."""
        self._spec = spec
        self.is_batched = spec.batched
        self.home = home
        self.counters = home.counters
        self.serializer = Serializer(spec.serializer)
        self._next_step = spec.autoreset is AutoresetMode.NEXT_STEP
        self._envs: dict[int, Env] = {}
        self._packer: Packer | None = None
        self._scopes: dict[int, Scope] = {}  # Those that the packer has made.
        self.switches = False
        """Each env's scope has to be entered before its step."""
        self._audits: collections.Counter[Phase] = collections.Counter()

    @abc.abstractmethod
    def enter(self, env: Env, state: State) -> None: ...

    def running_env(self) -> int | None:
        activity = self.counters.activity(len(self.indices))
        return activity and self.indices[activity.k]

    def env_index(self) -> int | None:
        index = self.indices[0] if len(self.indices) == 1 else self.running_env()
        return None if index is None else index + self.home.shift

    def build(self, builds: dict[int, Build], *, only_if_packable: bool = False) -> None:
        """With `only_if_packable`, stop at an env that can't share a process, and keep no other."""
        inherited, scopes = self.home.factories, self.home.scopes
        factories = {index: build.factory or inherited[index] for index, build in builds.items()}
        is_new = not self._envs and not self._scopes
        if is_new and scopes is not None and self._spec.copies_code and len(self.indices) > 1:
            self._packer = Packer(scopes, factories)
        budget = Budget(self._spec.envs_on_machine) if is_new else None
        for index, build in builds.items():
            if self.report.faults or index not in self.indices:
                if build.factory is not None:
                    build.factory.discard()
                continue
            with self._calling(index, Phase.START):
                self._build_one(index, factories[index], build, may_refuse=only_if_packable)
                if budget is not None and index in self.report.descriptions:
                    budget.note(self.report.descriptions[index].rows)
        if is_new and (packer := self._packer) is not None:
            self.starts_nothing = packer.starts_nothing
            self.switches = packer.needs_switching
        self._in_order = [self._envs[index] for index in sorted(self._envs)]

    def _build_one(self, index: int, factory: Any, build: Build, *, may_refuse: bool) -> None:
        spec, packer = self._spec, self._packer
        self._close_env(index)
        make = functools.partial(make_env, hook=spec.hook, memo=build.memo, batched=spec.batched)
        if packer is None:
            own = make(factory.open("the factory") if isinstance(factory, Parcel) else factory)
        elif index in self._scopes:  # As in a process of its own, its modules outlast the env.
            own = make(packer.open(index))
        else:
            placed = packer.build(index, make, may_refuse=may_refuse)
            own, self._scopes[index] = placed.env, placed.scope
            if placed.reason is not None:
                self._keep_apart(index, placed)
                if placed.is_spoiled:
                    return
                build = dataclasses.replace(build, apart_because=placed.reason or None)
        env = self._envs[index] = self._install(index, own, build)
        spare = index + self.home.shift if self.home.shift else None
        rebuilding.rename_videos(own, spare, is_rebuilt=build.seed is not None)
        if build.kept_calls:
            self.note_users_code()
            rebuilding.repeat_kept_calls(env, self.report.notices)
        for name in build.lost_calls:
            self.report.notices.update(effects.lost_in_restart(name, index))
        description = describe(own, self.serializer, batched=spec.batched)
        description.memo = spec.hook.memo(own)
        description.has_extra = env.extra is not None
        description.has_own_generators = env.scope is not self.policy_scope
        description.may_draw = packer is not None and index in packer.drawing
        self.report.descriptions[index] = description

    def _keep_apart(self, index: int, placed: Placed) -> None:
        """The other envs are built again in other workers."""
        if placed.is_spoiled and placed.env is not None:
            with contextlib.suppress(Exception):
                placed.env.close()
        for other in list(self._envs):
            self._close_env(other)
        self.indices = range(index, index + 1)
        self._packer = None
        self.report.apart[index] = Apart(placed.reason or "", placed.is_spoiled)

    @property
    def policy_scope(self) -> Scope | None:
        """Where a rollout's policy runs: beside the envs, unless they have scopes of their own."""
        if self._packer is not None:
            return self._packer.policy_scope
        return self.home.scopes.first if self.home.scopes else None

    def note_users_code(self) -> None:
        """A call may have given an env code that was not there when the env was examined."""
        self.starts_nothing = False
        self.switches = self._packer is not None

    def audit(self, occasion: Phase) -> None:
        """Warn if the envs are seen to affect each other. It looks less and less often."""
        self._audits[occasion] += 1
        is_due = self._audits[occasion].bit_count() == 1
        if is_due and self._packer is not None and (warning := self._packer.audit()):
            self.report.notices["sharing"] = warning

    def _install(self, index: int, own: Any, build: Build) -> Env:
        k = index - self.indices.start
        env = Env(index, k, own, own, build, build.kept_options, self._spec.hook.extra(own))
        env.scope = self._scopes.get(index) or self.policy_scope
        if self.home.tape is not None:
            tape = Tape(self.home.tape, k)
            env.player = env.recorder = Recorder(own, tape, self.serializer, build.kept_calls)
        if self._spec.check_finite:
            env.player = FiniteCheck(env.player, own.observation_space, batched=self._spec.batched)
        if build.apart_because is not None:
            notice = apart_notice(index, build.apart_because)
            tell = functools.partial(self.report.notices.update, packing=notice)
            env.player = WaitWatch(env.player, tell)
        if build.ending is None:
            self.enter(env, State.PLAYING)
        elif all(build.rows_over) and self._next_step:
            self.enter(env, State.RESET_DUE)
        else:
            self.enter(env, State.ENDING_DUE)
        return env

    def close(self) -> None:
        """Close each env, and drop it."""
        self._in_order = []
        for index in list(self._envs):
            with contextlib.suppress(Abandoned):
                self.counters.began[Phase.CLOSE][index - self.indices.start] = perf_counter()
                self._close_env(index)

    def _close_env(self, index: int) -> None:
        if (env := self._envs.pop(index, None)) is not None:
            env.stepper = None  # A stand-in refers back to it.
            try:
                self.enter_scope(index)
                env.own.close()
            except Exception as error:
                LOG.warning("env %d raised %s in close()", index, repr(error))

    def enter_scope(self, index: int) -> None:
        if index in self._scopes:
            self._scopes[index].enter()

    @contextlib.contextmanager
    def _calling(self, index: int, phase: Phase) -> Iterator[None]:
        self.counters.began[phase][index - self.indices.start] = perf_counter()
        try:
            self.enter_scope(index)
            yield
        except BaseException as error:
            self._fault(index, error, phase)

    def _fault(
        self, index: int, error: BaseException, phase: Phase | None = None, *, counted: bool = True
    ) -> None:
        in_trainer = self.home.scopes is None
        is_interrupt = isinstance(error, bdb.BdbQuit) or not isinstance(error, Exception)
        if isinstance(error, Abandoned) or (in_trainer and is_interrupt):
            raise error
        if phase is None:
            activity = self.counters.activity(len(self.indices))
            phase = activity.phase if activity else Phase.STEP
            if phase is Phase.STEP and counted:  # It is about to be counted as done.
                self.counters.other_steps[index - self.indices.start] -= 1
        portable = None if isinstance(error, Outgrown) else portable_error(error, self.serializer)
        if in_trainer and type(portable) is EnvError:
            portable._original = error
        self.report.faults.append(Fault(index, phase, portable))
