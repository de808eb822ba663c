"""The envs of one process, and the one place where they are built, stepped, reset and called."""

from __future__ import annotations

import abc
import bdb
import contextlib
import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any

from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._blocks.build import Budget, describe, make_env
from shmvec._blocks.env import Env, State, WaitWatch
from shmvec._blocks.faults import Abandoned, Outgrown, portable_error
from shmvec._blocks.generators import GlobalGenerators
from shmvec._blocks.output import Output
from shmvec._blocks.packing import Packing
from shmvec._memory.actions import ActionReader
from shmvec._memory.counters import HISTORY, Counters
from shmvec._memory.messages import BlockSpec, Build, Call, Fault, Phase, Report, Reset
from shmvec._memory.ring import Ring
from shmvec._memory.serial import Serializer
from shmvec._replay.recorder import Recorder
from shmvec._replay.tape import Tape
from shmvec.errors import EnvError

LOG = logging.getLogger("shmvec")
ENDLESS_STEPS = 100_000


@dataclasses.dataclass
class Home:
    """What a block gets from the process that it is in."""

    counters: Counters
    tape: _os.SharedFile | None
    report: Report = dataclasses.field(default_factory=Report)
    factories: Sequence[Callable[[], Any]] = ()
    """Those that a fork of the trainer has inherited."""
    generators: GlobalGenerators | None = None
    """None in the trainer, whose generators and interrupts are the user's."""


class Block(abc.ABC):
    """Before each call of an env, the block stamps the counters with the time, so the trainer can
    tell what is running, or was when the worker died. What goes wrong is put in `report`.
    """

    def __init__(self, spec: BlockSpec, indices: range, home: Home) -> None:
        self.indices = indices
        self.report = home.report
        self.starts_nothing = False
        """Its envs were seen to start no thread and no process in a step."""
        self._spec = spec
        self._home = home
        self._counters = home.counters
        self._serializer = Serializer(spec.serializer)
        self._same_step = spec.autoreset is AutoresetMode.SAME_STEP
        self._next_step = spec.autoreset is AutoresetMode.NEXT_STEP
        self._envs: dict[int, Env] = {}
        self._steps_to_checkup: float = 1

    def attach(self, ring: Ring) -> None:
        rows = ring.spec.span(self.indices)
        self._width = ring.spec.width
        self._out = Output(ring, rows, self._serializer, self.report)
        self._actions = ActionReader(ring, rows)

    def step_all(self, slot: int) -> None:
        out, counters, envs = self._out, self._counters, self._in_order
        out.marks[:] = out.no_marks  # Before any stamp: after a crash, a stamp vouches for them.
        row = counters.rounds[0] % HISTORY
        began = counters.history[row]
        self._step(envs, self._actions.read_all(), slot, began)
        began[len(envs)] = monotonic()
        counters.rounds[0] += 1
        if row == HISTORY - 1:
            counters.add_up_history(len(envs))
            self._count_down(HISTORY)

    # What differs between envs of one row and batched ones.

    @abc.abstractmethod
    def _step(self, envs: Sequence[Env], actions: list[Any], slot: int, began: Any) -> None:
        """`actions` has one for each row of these envs. Each env's stamp goes into `began`."""

    @abc.abstractmethod
    def _store_reset(self, env: Env, result: Any, slot: int) -> None: ...

    @abc.abstractmethod
    def _repeat_observation(self, env: Env, slot: int) -> None: ...

    @abc.abstractmethod
    def _reset_as_step(self, env: Env, result: Any) -> Any: ...

    @abc.abstractmethod
    def _ending_as_step(self, ending: list[Any]) -> Any: ...

    @abc.abstractmethod
    def _with_failure(self, info: Any, failure: str) -> Any: ...

    @abc.abstractmethod
    def _may_never_end(self, env: Env) -> bool: ...

    # Jobs.

    def serve(
        self, phase: int, indices: Sequence[int] | None, orders: dict[int, Any], slot: int
    ) -> None:
        if phase == Phase.START or self.report.faults:
            return
        if phase == Phase.STEP and indices is None and not orders:
            self.step_all(slot)
            return
        envs = [self._envs[index] for index in (self.indices if indices is None else indices)]
        if phase == Phase.STEP:
            self._step_some(envs, orders, slot)
            return
        for env in envs:
            if phase == Phase.CALL:
                self._call(env, orders[env.index])
            else:
                self._reset_or_repeat(env, orders.get(env.index), slot)

    def _step_some(self, envs: list[Env], orders: dict[int, Any], slot: int) -> None:
        fit, actions = [], []
        for env in envs:
            rows = range(env.k * self._width, (env.k + 1) * self._width)
            try:
                pickled = orders[env.index].open("the action") if orders else [[]] * len(rows)
            except Exception as error:
                self._fault(env.index, error, Phase.STEP)
                continue
            fit.append(env)
            for row, leaves in zip(rows, pickled, strict=True):
                actions.append(self._actions.read(row, list(leaves)))
                self._out.marks[row] = 0
        self._step_and_count(fit, actions, slot)

    def _step_and_count(self, envs: Sequence[Env], actions: Any, slot: int) -> None:
        counters = self._counters
        began = counters.began[Phase.STEP]
        self._step(envs, actions, slot, began)
        end = monotonic()
        for env in reversed(envs):
            counters.other_steps[env.k] += 1
            counters.busy_time[env.k] += end - began[env.k]
            end = began[env.k]
        self._count_down(1)

    def _reset_or_repeat(self, env: Env, reset: Reset | None, slot: int) -> None:
        with self._calling(env.index, Phase.RESET):
            if reset is None:
                self._repeat_observation(env, slot)
                return
            env.options = reset.kept_options
            result = self._reset(env, dict(reset.arguments.open("the reset options")))
            counters, k = self._counters, env.k
            counters.episodes[k] += 1
            counters.episode_began[k] = counters.steps(k)
            counters.reset_time[k] += monotonic() - counters.began[Phase.RESET][k]
            self._store_reset(env, result, slot)

    def _call(self, env: Env, call: Call) -> None:
        if env.build is not None and env.build.ending is not None and not env.has_episode:
            env.has_episode = True
            with self._calling(env.index, Phase.RESET):  # Methods expect an env in mid-episode.
                env.own.reset(seed=env.build.seed)
        with self._calling(env.index, Phase.CALL):
            if env.recorder is not None:
                env.recorder.note_call(call)
            function, *arguments = call.call.open("the call's arguments")
            result = function(env.own, *arguments)
            if call.keep_as is not None:  # What was seen of the env may no longer hold.
                self.starts_nothing = False
                env.extra = self._spec.hook.extra(env.own)
            self.report.answers[env.index] = self._serializer.dump_result(result, "the result")

    def store_extras(self) -> None:
        """An extra that can't be had is left empty, which makes the trainer ask."""
        began, extras = self._counters.began[Phase.CALL], self._out.extras
        for env in self._envs.values():
            began[env.k] = monotonic()
            try:
                if env.extra is not None and env.build is None:
                    extras.write(env.k, env.extra())
                    continue
            except Exception:
                pass
            extras.erase(env.k)

    # An env's states.

    def _enter(self, env: Env, state: State) -> None:
        env.state = state
        if state is State.PLAYING:
            env.step = env.player.step
        else:
            env.step = functools.partial(self._stand_in, env)

    def _stand_in(self, env: Env, _action: Any) -> Any:
        """It goes through the ordinary loop, so every autoreset mode gets restarts unchanged."""
        self._counters.other_steps[env.k] -= 1  # It is about to be counted as a step.
        if env.state is State.RESET_DUE:
            result = self._autoreset(env)
            self._enter(env, State.PLAYING)
            return self._reset_as_step(env, result)
        assert env.build is not None and env.build.ending is not None
        ending = env.build.ending.open("the last observation")
        env.build = dataclasses.replace(env.build, failure=None)  # The ending tells it.
        return self._ending_as_step(ending)

    def _autoreset(self, env: Env) -> Any:
        counters, k = self._counters, env.k
        counters.began[_RESET][k] = start = monotonic()
        if env.resets_plainly:
            result = env.player.reset()
        else:
            kept = env.options
            result = self._reset(env, {"options": kept.open("the options")} if kept else {})
        counters.episodes[k] += 1
        counters.episode_began[k] = counters.other_steps[k] + counters.rounds[0] + 1
        counters.autoreset_time[k] += monotonic() - start
        return result

    def _reset(self, env: Env, arguments: dict[str, Any]) -> Any:
        build, limit = env.build, self._spec.max_memory
        if build is None:
            if limit is not None and _os.memory_of(os.getpid()) > limit:
                raise Outgrown
        elif build.seed is not None and (build.force_seed or arguments.get("seed") is None):
            arguments["seed"] = build.seed
        env.build = None
        env.resets_plainly = env.options is None and limit is None
        if self._home.generators is not None:
            self._home.generators.seed(arguments.get("seed"))
        obs, info = env.player.reset(**arguments)
        if build is not None and build.failure is not None:
            info = self._with_failure(info, build.failure)
        self._enter(env, State.PLAYING)
        return obs, info

    def _count_down(self, steps: int) -> None:
        """Report an episode that may never end, and look again when the next could be one."""
        self._steps_to_checkup -= steps
        if self._steps_to_checkup > 0:
            return
        envs = filter(self._may_never_end, self._envs.values())
        lengths = {env.index: self._counters.episode_length(env.k) for env in envs}
        longest = max(lengths, key=lengths.__getitem__, default=None)
        self._steps_to_checkup = math.inf
        if longest is not None and lengths[longest] < ENDLESS_STEPS:
            self._steps_to_checkup = ENDLESS_STEPS - lengths[longest]
        elif longest is not None:
            self.report.notices["endless"] = (
                f"env {longest} has no time limit and has run {ENDLESS_STEPS:,} steps in one "
                "episode. An evaluation that waits for its end may never finish; wrap it in "
                "gymnasium.wrappers.TimeLimit."
            )

    # Building and closing.

    def build(self, builds: dict[int, Build], *, only_if_packable: bool = False) -> None:
        factories = {}
        # All are unpickled first, because unpickling a script's class resets its class attributes.
        for index, build in builds.items():
            with self._calling(index, Phase.START):
                parcel = build.factory
                inherited = self._home.factories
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
        description = describe(own, self._serializer, batched=spec.batched)
        description.memo = spec.hook.memo(own)
        description.has_extra = env.extra is not None
        description.apart_because = reason
        self.report.descriptions[index] = description

    def _install(self, index: int, own: Any, build: Build) -> Env:
        k = index - self.indices.start
        env = Env(index, k, own, own, build, build.kept_options, self._spec.hook.extra(own))
        if self._home.tape is not None:
            tape = Tape(self._home.tape, k)
            env.player = env.recorder = Recorder(own, tape, self._serializer, build.kept_calls)
        if build.apart_because is not None:
            notice = Packing.notice(index, build.apart_because)
            tell = functools.partial(self.report.notices.update, packing=notice)
            env.player = WaitWatch(env.player, tell)
        if build.ending is None:
            self._enter(env, State.PLAYING)
        elif build.episode_over and self._next_step:
            self._enter(env, State.RESET_DUE)
        else:
            self._enter(env, State.ENDING_DUE)
        return env

    def close(self) -> None:
        """Close each env, and drop it."""
        self._in_order = []
        for index in list(self._envs):
            with contextlib.suppress(Abandoned):
                self._counters.began[Phase.CLOSE][index - self.indices.start] = monotonic()
                self._close_env(index)

    def _close_env(self, index: int) -> None:
        if (env := self._envs.pop(index, None)) is not None:
            env.step = None  # A stand-in refers back to it.
            try:
                env.own.close()
            except Exception as error:
                LOG.warning("env %d raised %s in close()", index, repr(error))

    # Faults.

    @contextlib.contextmanager
    def _calling(self, index: int, phase: Phase) -> Iterator[None]:
        self._counters.began[phase][index - self.indices.start] = monotonic()
        try:
            yield
        except BaseException as error:
            self._fault(index, error, phase)

    def _fault(self, index: int, error: BaseException, phase: Phase | None = None) -> None:
        in_trainer = self._home.generators is None
        is_interrupt = isinstance(error, bdb.BdbQuit) or not isinstance(error, Exception)
        if isinstance(error, Abandoned) or (in_trainer and is_interrupt):
            raise error
        if phase is None:
            activity = self._counters.activity(len(self.indices))
            phase = activity.phase if activity else Phase.STEP
            if phase is Phase.STEP:  # It is about to be counted as done.
                self._counters.other_steps[index - self.indices.start] -= 1
        portable = None if isinstance(error, Outgrown) else portable_error(error, self._serializer)
        if in_trainer and isinstance(portable, EnvError):
            portable._original = error
        self.report.faults.append(Fault(index, phase, portable))


# Looking up an enum's member costs as much as storing a reward.
_RESET = int(Phase.RESET)
