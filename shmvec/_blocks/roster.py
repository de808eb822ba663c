"""The envs of one process: building them, closing them, and noting what they raise."""

from __future__ import annotations

import abc
import bdb
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._blocks.build import Budget, describe, make_env
from shmvec._blocks.env import Env, State, WaitWatch
from shmvec._blocks.faults import Abandoned, Outgrown, portable_error
from shmvec._blocks.finite import FiniteCheck
from shmvec._blocks.generators import GlobalGenerators
from shmvec._blocks.packing import Packing
from shmvec._memory.counters import Counters
from shmvec._memory.messages import BlockSpec, Build, Fault, Phase, Report
from shmvec._memory.serial import Serializer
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
    generators: GlobalGenerators | None = None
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

    @abc.abstractmethod
    def enter(self, env: Env, state: State) -> None: ...

    def running_env(self) -> int | None:
        activity = self.counters.activity(len(self.indices))
        return activity and self.indices[activity.k]

    def env_index(self) -> int | None:
        index = self.indices[0] if len(self.indices) == 1 else self.running_env()
        return None if index is None else index + self.home.shift

    def build(self, builds: dict[int, Build], *, only_if_packable: bool = False) -> None:
        factories = {}
        # All are unpickled first, because unpickling a script's class resets its class attributes.
        for index, build in builds.items():
            with self._calling(index, Phase.START):
                parcel = build.factory
                inherited = self.home.factories
                factories[index] = parcel.open("the factory") if parcel else inherited[index]
        packing = Packing() if only_if_packable else None
        budget = None if self._envs else Budget(self._spec.envs_on_machine)
        for index, build in builds.items():
            if self.report.faults or index not in self.indices:
                break
            with self._calling(index, Phase.START):
                self._build_one(index, factories.pop(index), build, packing)
                if budget is not None:
                    budget.note(self.report.descriptions[index].rows)
        self.starts_nothing = packing is not None and packing.all_start_nothing
        self._in_order = [self._envs[index] for index in sorted(self._envs)]

    def _build_one(self, index: int, factory: Any, build: Build, packing: Packing | None) -> None:
        spec = self._spec
        self._close_env(index)
        make = functools.partial(make_env, factory, spec.hook, build.memo, batched=spec.batched)
        own, reason = packing.try_out(factory, make) if packing else (make(), None)
        if reason is not None:
            for other in list(self._envs):  # They are built again in another worker.
                self._close_env(other)
            self.indices = range(index, index + 1)
            build = dataclasses.replace(build, apart_because=reason or None)
        env = self._envs[index] = self._install(index, own, build)
        for call in build.kept_calls:
            function, *arguments = call.call.open("a kept call")
            function(own, *arguments)
        description = describe(own, self.serializer, batched=spec.batched)
        description.memo = spec.hook.memo(own)
        description.has_extra = env.extra is not None
        description.apart_because = reason
        self.report.descriptions[index] = description

    def _install(self, index: int, own: Any, build: Build) -> Env:
        k = index - self.indices.start
        env = Env(index, k, own, own, build, build.kept_options, self._spec.hook.extra(own))
        if self.home.tape is not None:
            tape = Tape(self.home.tape, k)
            env.player = env.recorder = Recorder(own, tape, self.serializer, build.kept_calls)
        if self._spec.check_finite:
            env.player = FiniteCheck(env.player, own.observation_space, batched=self._spec.batched)
        if build.apart_because is not None:
            notice = Packing.notice(index, build.apart_because)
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
            env.step = None  # A stand-in refers back to it.
            try:
                env.own.close()
            except Exception as error:
                LOG.warning("env %d raised %s in close()", index, repr(error))

    @contextlib.contextmanager
    def _calling(self, index: int, phase: Phase) -> Iterator[None]:
        self.counters.began[phase][index - self.indices.start] = perf_counter()
        try:
            yield
        except BaseException as error:
            self._fault(index, error, phase)

    def _fault(
        self, index: int, error: BaseException, phase: Phase | None = None, *, counted: bool = True
    ) -> None:
        in_trainer = self.home.generators is None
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
