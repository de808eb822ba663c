"""A worker's envs, and the one place where they are stepped and reset."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import TimeLimit

from shmvec._transport import system
from shmvec._transport.actions import ActionReader
from shmvec._transport.channel import Channel
from shmvec._transport.messages import (
    ENDLESS_STEPS,
    Build,
    Call,
    Fault,
    Phase,
    Report,
    Reset,
    Setup,
)
from shmvec._transport.ring import (
    HAS_RESET_INFO,
    TERMINATED,
    TRUNCATED,
    UNTOUCHED,
    Lane,
    Ring,
)
from shmvec._transport.serial import Serializer
from shmvec._transport.tape import Tape
from shmvec._worker.build import describe, make_env
from shmvec._worker.calls import Env, layers
from shmvec._worker.faults import Abandoned, Outgrown, portable_error
from shmvec._worker.output import Output, one_number
from shmvec._worker.recorder import Recorder
from shmvec.errors import SerializationError

LOG = logging.getLogger("shmvec")

# Plain ints, since looking up an enum member costs as much as storing a reward.
_RESET_INFO, _MASK, _RESET, _CALL = map(int, (Lane.RESET_INFO, Lane.MASK, Phase.RESET, Phase.CALL))


class Block:
    """Envs are numbered `k` within the block. Before each call of one, the block stamps the channel
    with the time, so the trainer can tell what is running, or was when the worker died.
    """

    def __init__(self, setup: Setup, envs: range, channel: Channel, tape_fd: int | None) -> None:
        self.indices, self.report = envs, Report()
        self.serializer = Serializer(setup.serializer)
        self._setup, self._channel, self._tape_fd = setup, channel, tape_fd
        self._same_step = setup.autoreset is AutoresetMode.SAME_STEP
        self._next_step = setup.autoreset is AutoresetMode.NEXT_STEP
        self._envs: dict[int, Env] = {}
        self._players: dict[int, Any] = {}  # The env, or its Recorder.
        # What the next step calls: the env's own method, or a stand-in for one step.
        self._steps: list[Any] = [None] * len(envs)
        self._rebuilt: dict[int, Build] = {}  # Until their first reset.
        self._never_reset: set[int] = set()
        self._kept_options: dict[int, bytes | None] = {}

    def attach(self, ring: Ring) -> None:
        self._out = Output(ring, self.indices, self.serializer, self.report)
        channel, count = self._channel, len(self.indices)
        stamps, taken, spent = map(
            np.asarray, (channel.step_began, channel.steps, channel.step_time)
        )
        ones = np.ones(count, np.int64)
        self._counters = stamps[:count], stamps[1 : count + 1], taken[:count], spent[:count], ones

    def step(self, ks: Sequence[int], actions: Any, slot: int) -> None:
        """`actions` is indexed by `k`."""
        # The hot loop. Whatever can wait is done after it, as a long body outgrows the processor's
        # caches, and then slows the env's own code too.
        out, steps, began, clock = self._out, self._steps, self._channel.step_began, monotonic
        rewards, latest, rows, infos = out.rewards, out.latest, out.rows[slot], []
        keep = self._setup.partial_resets
        out.clear_marks(ks)  # Before any stamp: after a crash, a stamp vouches for the marks.
        for k in ks:
            began[k] = clock()
            try:
                obs, reward, terminated, truncated, info = steps[k](actions[k])
                try:
                    rewards[k] = reward
                except (TypeError, ValueError, DeprecationWarning):
                    rewards[k] = one_number(reward)
                if terminated or truncated:
                    obs = self._end_episode(k, obs, terminated, truncated, info)
                elif info:
                    infos.append((k, info.copy()))
                try:
                    rows[k][:] = obs
                except (TypeError, ValueError, BufferError):
                    out.odd_observation(slot, k, obs)
                if keep:
                    latest[k] = obs
                del obs  # So that the next env's image gets this one's memory, which is cached.
            except BaseException as error:
                self._channel.steps[k] -= self._fault(k, error) is Phase.STEP
        self._count(ks, clock())
        for k, info in infos:
            try:
                out.info(k, info)
            except Exception as error:
                self._fault(k, error)

    def _count(self, ks: Sequence[int], end: float) -> None:
        """Count a step for each of these envs, which ran one after the other until `end`."""
        began, taken, spent = self._channel.step_began, self._channel.steps, self._channel.step_time
        if len(ks) < 12 or type(ks) is not range:
            for k in reversed(ks):
                taken[k] += 1
                spent[k] += end - (end := began[k])
        else:
            began[len(ks)] = end
            starts, ends, all_taken, all_spent, ones = self._counters
            all_spent += ends - starts
            all_taken += ones

    def step_one_by_one(
        self, ks: Sequence[int], reader: ActionReader, pickled: dict[int, bytes], slot: int
    ) -> None:
        """Step with actions that came in several batches, or have pickled leaves."""
        actions = {}
        for k in ks:
            try:
                data = pickled.get(self.indices[k])
                actions[k] = reader.read(
                    k, self.serializer.load(data, "the action") if data else []
                )
            except SerializationError as error:
                self.report.faults.append(Fault(self.indices[k], Phase.STEP, error))
        self.step(list(actions), actions, slot)

    def _end_episode(self, k: int, obs: Any, terminated: Any, truncated: Any, info: Any) -> Any:
        out = self._out
        mark = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
        if info:
            out.info(k, info)
        if not self._same_step:
            out.marks[k] |= mark
            if self._next_step:
                self._steps[k] = functools.partial(self._reset_as_step, k)
            return obs
        # The ending is stored first: the reset may reuse the array, or never return.
        out.marks[k] |= mark | out.final_observation(k, obs)
        obs, info = self._autoreset(k)
        if info:
            out.record(_RESET_INFO, self.indices[k], info)
            out.marks[k] |= HAS_RESET_INFO
        return obs

    def _reset_as_step(self, k: int, _action: Any) -> tuple[Any, ...]:
        obs, info = self._autoreset(k)
        self._channel.episode_began[k] = self._channel.steps[k]
        self._channel.steps[k] -= 1  # It is about to be counted as one.
        return obs, 0.0, False, False, info

    def _ending_as_step(self, k: int, build: Build, ending: Any, _action: Any) -> Any:
        build.failure = None  # The ending tells it, so the reset needn't.
        self._channel.steps[k] -= 1
        return ending

    def _autoreset(self, k: int) -> tuple[Any, Any]:
        channel, options = self._channel, self._kept_options[k]
        channel.phases[k] = _RESET
        channel.call_began[k] = start = monotonic()
        result = self._reset(k, {} if options is None else {"options": pickle.loads(options)})
        channel.episode_began[k] = channel.steps[k] + 1  # This step is yet to be counted.
        channel.reset_time[k] += (spent := monotonic() - start)
        channel.step_time[k] -= spent
        return result

    def _reset(self, k: int, arguments: dict[str, Any]) -> tuple[Any, Any]:
        build, limit = self._rebuilt.pop(k, None), self._setup.max_memory
        if build is None:
            if limit is not None and system.memory_of(os.getpid()) > limit:
                raise Outgrown
        elif build.seed is not None and (build.force_seed or arguments.get("seed") is None):
            arguments["seed"] = build.seed
        player = self._players[k]
        obs, info = player.reset(**arguments)
        if build is not None and build.failure is not None:
            info = {**(info or {}), "failure": build.failure}
        self._steps[k] = player.step
        self._channel.episodes[k] += 1
        return obs, info

    def reset(self, ks: Sequence[int], resets: dict[int, Reset], slot: int) -> None:
        """Reset the envs in `resets`. The others of `ks` repeat their last observation."""
        out, channel = self._out, self._channel
        for k in ks:
            with self._calling(k, _RESET):
                if reset := resets.get(self.indices[k]):
                    self._kept_options[k], out.marks[k] = reset.kept_options, 0
                    obs, info = self._reset(
                        k, self.serializer.load(reset.arguments, "the reset options")
                    )
                    channel.episode_began[k] = channel.steps[k]
                    channel.reset_time[k] += monotonic() - channel.call_began[k]
                    out.rewards[k], out.latest[k] = 0.0, obs
                    if info:
                        out.info(k, info)
                else:
                    out.marks[k], build = UNTOUCHED, self._rebuilt.get(k)
                    if build is not None and build.ending is not None:
                        out.latest[k] = pickle.loads(build.ending)[0]
                if reset or out.latest[k] is not None:
                    out.writers[slot](k, out.latest[k])

    def call(self, calls: dict[int, Call]) -> None:
        for env, call in calls.items():
            k = env - self.indices.start
            if (build := self._rebuilt.get(k)) and k in self._never_reset:
                self._never_reset.remove(k)
                with self._calling(k, _RESET):  # Methods expect an env in mid-episode.
                    self._envs[k].reset(seed=build.seed)
            with self._calling(k, _CALL):
                if isinstance(self._players[k], Recorder):
                    self._players[k].note_call(call.call)
                function, *arguments = self.serializer.load(call.call, "the call's arguments")
                result = function(self._envs[k], *arguments)
                self.report.results[env] = self.serializer.dump_result(result, "the result")

    def record_masks(self, ks: Sequence[int], ids: Any) -> None:
        """Store each env's `action_masks()`, or an id of 0, which makes the trainer ask."""
        began, phases = self._channel.call_began, self._channel.phases
        for k in ks:
            phases[k], began[k] = _CALL, monotonic()
            try:
                masks = self._envs[k].get_wrapper_attr("action_masks")()
                self._out.record(_MASK, self.indices[k], masks)
            except Exception:
                ids[self.indices[k]] = 0

    def build(self, builds: dict[int, Build], only_if_packable: bool) -> None:
        factories: dict[int, Callable[[], Any]] = {}
        # All are unpickled first, because unpickling a script's class resets its class attributes.
        for env, build in builds.items():
            with self._calling(env - self.indices.start, Phase.START):
                factories[env] = self.serializer.load(build.factory, "the factory")
        for env, build in builds.items():
            if self.report.faults:
                return
            with self._calling(k := env - self.indices.start, Phase.START):
                self._close_env(k)
                made = make_env(factories[env], build, self._setup.convert)
                self._install(k, made, build)
                self.report.descriptions[env] = description = describe(made, self.serializer)
                if only_if_packable and not description.packable:
                    self._keep_only(k, build)
                    return

    def _install(self, k: int, env: Env, build: Build) -> None:
        self._envs[k] = self._players[k] = env
        if self._tape_fd is not None:
            self._players[k] = Recorder(env, Tape(self._tape_fd, k), self.serializer)
        self._steps[k] = self._players[k].step
        self._rebuilt[k], self._kept_options[k] = build, build.kept_options
        if build.ending is not None:
            # The old episode ends through the ordinary loop, so every autoreset mode just works.
            ending = pickle.loads(build.ending)
            self._never_reset.add(k)
            if build.episode_over and self._next_step:
                self._steps[k] = functools.partial(self._reset_as_step, k)
            else:
                self._steps[k] = functools.partial(self._ending_as_step, k, build, ending)

    def _keep_only(self, k: int, build: Build) -> None:
        """Give the process to an env that can't share it. The others are built elsewhere."""
        env = self._envs.pop(k)
        for other in list(self._envs):
            self._close_env(other)
        self.indices = self.indices[k : k + 1]
        self._install(0, env, build)

    def steps_until_endless(self) -> int | None:
        """Report an episode that may never end. Return the steps until the next could be one."""
        channel = self._channel
        lengths = {
            k: channel.steps[k] - channel.episode_began[k]
            for k, env in self._envs.items()
            if not any(isinstance(layer, TimeLimit) for layer in layers(env))
        }
        self.report.endless += [self.indices[k] for k, n in lengths.items() if n >= ENDLESS_STEPS]
        return (
            ENDLESS_STEPS - max(lengths.values()) if lengths and not self.report.endless else None
        )

    def close(self) -> None:
        for k in list(self._envs):
            with contextlib.suppress(Abandoned):
                self._channel.phases[k], self._channel.call_began[k] = Phase.CLOSE, monotonic()
                self._close_env(k)

    def _close_env(self, k: int) -> None:
        if (env := self._envs.pop(k, None)) is not None:
            try:
                env.close()
            except Exception as error:
                LOG.warning("env %d raised %r in close()", self.indices[k], error)

    @contextlib.contextmanager
    def _calling(self, k: int, phase: int) -> Any:
        self._channel.phases[k], self._channel.call_began[k] = phase, monotonic()
        try:
            yield
        except BaseException as error:
            self._fault(k, error)

    def _fault(self, k: int, error: BaseException) -> Phase:
        if isinstance(error, Abandoned):
            raise error
        portable = None if isinstance(error, Outgrown) else portable_error(error, self.serializer)
        channel = self._channel
        phase = channel.phases[k] if channel.call_began[k] >= channel.step_began[k] else Phase.STEP
        self.report.faults.append(Fault(self.indices[k], Phase(phase), portable))
        return Phase(phase)
