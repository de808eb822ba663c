"""The one engine under every face.

    face ── send_step ──> ring (actions) ── request ──> worker: Block.step
    face <── collect ──── ring (results) <── reply ────┘

It checks what goes in, owns the state (open, broken, closed), and leaves the rest to its crew.
"""

from __future__ import annotations

import dataclasses
import functools
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._engine.batch import Batch
from shmvec._engine.crew import LOG, Crew, Plan
from shmvec._engine.job import Job
from shmvec._engine.launch import needs_sb3, without_mpi
from shmvec._engine.local import LocalCrew
from shmvec._engine.recovery import History
from shmvec._engine.startup import check_layouts, choose_ring
from shmvec._engine.user import caller, raise_for_user
from shmvec._transport.actions import ActionWriter
from shmvec._transport.channel import WITH_MASKS
from shmvec._transport.messages import ENDLESS_STEPS, Call, Phase, Reset, Setup
from shmvec._transport.ring import Lane
from shmvec._transport.serial import Serializer
from shmvec._worker import calls, context
from shmvec.errors import ClosedError, ShmVecError
from shmvec.options import _Options


@dataclasses.dataclass
class EnvFacts:
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class Engine:
    _crew: Crew

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        options: Mapping[str, Any],
        autoreset: AutoresetMode,
        *,
        start_method: str | None = None,
        max_concurrency: int | None = None,
        partial_resets: bool = False,
        convert: str | None = None,
    ) -> None:
        self.options = parsed = _Options.parse(options)
        self._serializer = serializer = Serializer(parsed.serializer)
        factories = _pickle_factories(env_fns, serializer)
        self.num_envs, self._envs = len(factories), range(len(factories))
        trainer = context.capture(serializer)
        trainer.environ = without_mpi(trainer.environ)
        setup = Setup(
            trainer, autoreset, parsed.serializer, parsed.max_worker_memory, partial_resets, convert
        )
        histories = [History(factory) for factory in factories]
        with_sb3 = needs_sb3(factories)
        self._plan = Plan(parsed, setup, histories, with_sb3, start_method, max_concurrency)
        self.closed_at: str | None = None
        self._warned: set[str] = set()
        self._masks_are_pure, self._purity_checks = True, 2
        self._open()

    def _open(self) -> None:
        nodes = self.options.nodes
        crew: Crew = LocalCrew(self._plan) if nodes is None else nodes._crew(self._plan)
        try:
            descriptions = crew.start(crew.recovery.afresh(self._envs))
            check_layouts(descriptions)
            self.facts = [
                EnvFacts(*self._serializer.load(x.details, f"env {env}: its spaces", env))
                for env, x in enumerate(descriptions)
            ]
            spec, policy = choose_ring(descriptions[0], self.num_envs, copy=self.options.copy)
            crew.attach(spec)
        except BaseException as error:
            crew.close()
            failure = error
        else:
            self._crew, self._results, self._ring = crew, crew.results, crew.results.ring
            self._finalizer = weakref.finalize(self, crew.close)
            self._slots, self._actions = policy(self._ring), ActionWriter(self._ring)
            self._plain_steps = [
                [Job(Phase.STEP, slot=slot, flags=flags) for slot in range(spec.slots)]
                for flags in (0, WITH_MASKS)
            ]
            self.closed_at = None
            self._obstacle: Callable[[], ShmVecError] | None = None
            self._busy = self._masks_wanted = self._masks_sent = False
            return
        raise_for_user(failure)

    # Lock-step: every env gets the request, and `collect` waits for all.

    def send_step(self, actions: Any, by_env: bool = False) -> None:
        if self._busy or self._obstacle:
            self.wait()
        pickled = self._actions.write_all(actions, by_env)
        self._slot = slot = self._slots.choose()
        job = self._plain_steps[self._masks_wanted][slot]
        if pickled:
            job = dataclasses.replace(job, payload=self._pickle_actions(pickled))
        self._masks_sent, self._masks_wanted, self._busy = self._masks_wanted, False, True
        self._crew.submit(job)

    def send_reset(self, arguments: dict[int, dict[str, Any]]) -> None:
        """Reset the envs in `arguments`. The others repeat their observations."""
        resets = self._prepare_reset(arguments, keep_options=False)
        if len(resets) < self.num_envs:
            self.wait()
        self._slot, self._busy = self._slots.choose(), True
        self._crew.submit(Job(Phase.RESET, None, resets, self._slot))

    def collect(self) -> Batch:
        self.wait()
        ring, results = self._ring, self._results
        obs = results.observations(self._slots.hand_out(self._slot), self._envs)
        return Batch(results, self._envs, obs, ring.rewards.copy(), ring.marks.tobytes())

    # The pool: some envs get a request, and `collect_ready` takes the first to finish.

    def send_step_to(self, envs: list[int], actions: Any) -> None:
        self.check_usable()
        pickled = self._actions.write(actions, envs, by_env=False)
        payload = self._pickle_actions(pickled) if pickled else {}
        self._busy = True
        self._crew.submit(Job(Phase.STEP, envs, payload, pooled=True))

    def send_reset_to(self, arguments: dict[int, dict[str, Any]], *, keep_options: bool) -> None:
        resets = self._prepare_reset(arguments, keep_options=keep_options)
        self._busy = True
        self._crew.submit(Job(Phase.RESET, list(resets), resets, pooled=True))

    def collect_ready(self, count: int, timeout: float | None) -> Batch | None:
        self.check_usable()
        self._wait(self._crew.wait_ready, count, None if timeout is None else monotonic() + timeout)
        ready, ring, results = self._crew.ready, self._ring, self._results
        if len(ready) < count:
            return None
        envs = [ready.popitem(last=False)[0] for _ in range(count)]
        rows = np.array(envs)
        obs = results.observations([array.take(rows, 0) for array in ring.slots[0]], envs)
        return Batch(results, envs, obs, ring.rewards.take(rows), ring.marks.take(rows).tobytes())

    # Calls. Results that haven't been collected stay in the ring meanwhile.

    def send_call(self, orders: dict[int, tuple[Any, ...]], attribute: str | None = None) -> None:
        """An order is a function of `calls` and its arguments. Restarts repeat an `attribute`."""
        self.wait()
        pickled: dict[int, Call] = {}
        for env, order in orders.items():
            if id(order) not in pickled:
                data = self._serializer.dump(order, "the call's argument", env)
                pickled[id(order)] = Call(data, attribute)
        self._crew.answers.clear()
        self._busy, self._masks_sent = True, False
        payload = {env: pickled[id(order)] for env, order in orders.items()}
        self._crew.submit(Job(Phase.CALL, list(payload), payload))

    def collect_call(self, envs: Iterable[int]) -> list[Any]:
        self.wait()
        answers, self._crew.answers = self._crew.answers, {}
        values = []
        for env in envs:
            if isinstance(answer := answers[env], ShmVecError):
                raise_for_user(answer)
            values.append(self._serializer.load(answer, f"env {env}: the result", env))
        return values

    def call(self, envs: Sequence[int], *order: Any, attribute: str | None = None) -> list[Any]:
        if len(set(envs)) < len(envs):  # An env that is named twice is called twice.
            return [self.call([env], *order, attribute=attribute)[0] for env in envs]
        self.send_call(dict.fromkeys(envs, order), attribute)
        return self.collect_call(envs)

    def action_masks(self) -> list[Any]:
        """Every env's `action_masks()`. While each step's are asked for, they come with the step.

        That takes one call more than was asked for, so it is only done if calls have no effect.
        """
        self.wait()
        if self._masks_sent:
            self._masks_sent, records = False, self._results.records
            masks = records.read_all(Lane.MASK)
            if masks is None and self._ring.schema_ids[Lane.MASK].all():
                masks = [records.read(Lane.MASK, env) for env in self._envs]
            if masks is not None:
                self._masks_wanted = True
                return masks
        if not (self._masks_are_pure and self._purity_checks):
            self._masks_wanted = self._masks_are_pure
            return self.call(self._envs, calls.method, "action_masks", (), {})
        self._purity_checks -= 1
        asked, pure = zip(*self.call(self._envs, calls.masks_and_purity), strict=True)
        self._masks_wanted = self._masks_are_pure = all(pure)
        return list(asked)

    def stats(self) -> dict[str, list[dict[str, Any]]]:
        if self.closed_at:
            self.check_usable()
        return self._crew.stats()

    @property
    def processes(self) -> list[Any]:
        return self._last_processes if self.closed_at else self._crew.processes

    def close(self, limit: float | None = None) -> None:
        if self.closed_at is None:
            self._last_processes = self._crew.processes
            self.closed_at = caller()[0]
            self._obstacle = functools.partial(_closed, self.closed_at)
            self._finalizer.detach()
            try:
                for env in self._crew.close(limit):
                    LOG.warning("env %d was not closed in time, and was ended", env)
            finally:
                del self._crew, self._results, self._ring, self._slots, self._actions

    def reopen(self) -> None:
        closed_at = self.closed_at
        self._open()
        self._warn_once(
            "reopen",
            f"reset() on an env that was closed at {closed_at}: starting fresh workers. "
            "Close an env only when you are done with it.",
        )

    def check_usable(self) -> None:
        if self._obstacle:
            raise self._obstacle()

    def _prepare_reset(
        self, arguments: dict[int, dict[str, Any]], *, keep_options: bool
    ) -> dict[int, Reset]:
        """A reset of every env also cancels what is in flight, and mends a failure."""
        if self.closed_at or len(arguments) < self.num_envs:
            self.check_usable()
        resets = {}
        for env, given in arguments.items():
            dump = functools.partial(self._serializer.dump, env=env, phase="reset")
            seed, options = given.get("seed"), given.get("options")
            kept = dump(options, "options") if keep_options and options is not None else None
            whole = int(seed) if isinstance(seed, numbers.Integral) else None
            resets[env] = Reset(dump(given, "the reset's arguments"), whole, kept)
        if len(arguments) == self.num_envs:
            self._crew.cancel()
            self._obstacle = None
        self._masks_sent = False
        return resets

    def _pickle_actions(self, leaves: dict[int, list[Any]]) -> dict[int, bytes]:
        return {
            env: self._serializer.dump(x, "the action", env, "step") for env, x in leaves.items()
        }

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for all that is in flight. False if `timeout` ran out, which loses nothing."""
        if self._obstacle:
            raise self._obstacle()
        if self._busy:
            deadline = None if timeout is None else monotonic() + timeout
            self._busy = not self._wait(self._crew.wait_all, deadline)
        return not self._busy

    def _wait(self, wait: Callable[..., Any], *arguments: Any) -> Any:
        try:
            outcome = wait(*arguments)
        except ShmVecError as error:
            failure = error
        except Exception:
            if self.closed_at:  # By a signal handler, which took the files from under the wait.
                raise _closed(self.closed_at) from None
            raise
        else:
            if self.closed_at:
                self.check_usable()
            if self._crew.endless:
                self._warn_of_endless_episode()
            return outcome
        # Other envs have moved on and their results are lost, so stepping further would be wrong.
        first_line = str(failure).partition("\n")[0]
        self._obstacle = self._obstacle or functools.partial(_broken, first_line, failure.env_index)
        raise_for_user(failure)

    def _warn_of_endless_episode(self) -> None:
        env = self._crew.endless[0]
        self._crew.endless.clear()
        self._warn_once(
            "endless",
            f"env {env} has no time limit and has run {ENDLESS_STEPS:,} steps in one episode. An "
            "evaluation that waits for its end may never finish; wrap it in "
            "gymnasium.wrappers.TimeLimit.",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=caller()[1])


def _closed(where: str) -> ShmVecError:
    hint = "Make a new one, or move that close()."
    return ClosedError(f"this env was closed at {where}. {hint}", closed_at=where, hint=hint)


def _broken(cause: str, env: int | None) -> ShmVecError:
    hint = "Reset all envs to go on."
    message = f"this env needs a reset() after its failure: {cause}\n{hint}"
    return ShmVecError(message, cause=cause, env_index=env, hint=hint)


def _pickle_factories(env_fns: Iterable[Callable[[], Any]], serializer: Serializer) -> list[bytes]:
    if not isinstance(env_fns, Iterable) or isinstance(env_fns, str):
        raise TypeError(f"env_fns must be a list of functions that make envs, not {env_fns!r}")
    env_fns = list(env_fns)
    if not env_fns:
        raise ValueError("env_fns is empty: give one function for each env")
    pickled: dict[int, bytes] = {}
    for env, factory in enumerate(env_fns):
        if not callable(factory):
            raise TypeError(f"env {env}: expected a function that makes an env, found {factory!r}")
        if id(factory) not in pickled:
            pickled[id(factory)] = serializer.dump(factory, "the factory", env, "start")
    return [pickled[id(factory)] for factory in env_fns]
