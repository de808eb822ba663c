"""The one engine under every face.

    face ── send_step ──> ring (actions) ── request ──> worker: Block.step_all
    face <── collect ──── ring (results) <── reply ────┘

It checks what goes in, is open or closed, and leaves the rest to its scheduler.

One process, one caller. A face holds `turn` for the whole of each of its calls, so threads take
turns. In a forked child, as after `close()`, one write has swapped all the working parts for an
object that refuses every use, so no path can forget to check.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import gymnasium
from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._engine import startup, wording
from shmvec._engine.batch import Batch, Results
from shmvec._engine.ledger import Ledger
from shmvec._engine.recovery import Recovery
from shmvec._engine.scheduler import Scheduler
from shmvec._engine.slots import Copied
from shmvec._engine.user import Notices, caller, raise_for_user
from shmvec._memory.actions import ActionWriter
from shmvec._memory.channel import WITH_EXTRAS
from shmvec._memory.messages import BlockSpec, Call, Hook, Phase, Reset
from shmvec._memory.records import EMPTY
from shmvec._memory.ring import Record
from shmvec._memory.serial import Inherited, Parcel, Serializer
from shmvec._runners import context
from shmvec._runners.base import Failure, Job, Site, Terms
from shmvec._runners.inline import InlineSite
from shmvec._runners.notes import Note
from shmvec._runners.process import ProcessSite
from shmvec.errors import ShmVecError
from shmvec.options import _Options

LOG = logging.getLogger("shmvec")
_NEED_WORKERS = ("step_timeout", "reset_timeout", "start_timeout", "close_timeout", "warn_after")
_TURN_TO_FINISH = 1.0  # For another thread's call, before a `close()` ends its wait.
_Result = TypeVar("_Result")


class EnvFacts(NamedTuple):
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


@dataclasses.dataclass(slots=True)
class Parts:
    scheduler: Scheduler
    results: Results
    slots: Copied
    actions: ActionWriter


class _Refusal:
    def __init__(self, error: Callable[[], ShmVecError]) -> None:
        self.error = error

    def __getattr__(self, _name: str) -> Any:
        raise self.error()


class Engine:
    parts: Parts

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        options: Mapping[str, Any],
        autoreset: AutoresetMode,
        hook: Hook,
        *,
        start_method: str | None = None,
        max_concurrency: int | None = None,
        partial_resets: bool = False,
        batched: bool = False,
    ) -> None:
        self.options = parsed = _Options.parse(options)
        factories = startup.listed(env_fns, batched=batched)
        self.num_envs = len(factories)
        self.turn = threading.RLock()
        self.notices = Notices()
        self.awaited: Phase | None = None
        """What a face has sent with a promise to wait for it."""
        self.closed_at: str | None = None
        self._owner = os.getpid()
        self._max_concurrency = max_concurrency
        self._serializer = Serializer(parsed.serializer)
        self._is_inline = parsed.workers == 0
        memory_limit = None if self._is_inline else parsed.max_worker_memory
        taped = parsed.failure_dir is not None
        block = BlockSpec(
            self.num_envs,
            autoreset,
            parsed.serializer,
            hook,
            batched,
            partial_resets,
            memory_limit,
            taped,
        )
        _os.plug_standard_descriptors()
        self._terms = Terms(parsed, context.capture(self._serializer), block, start_method)
        keeps_rows = parsed.restarts or memory_limit is not None
        self._ledger = Ledger(self._seal_factories(factories), keeps_rows=keeps_rows)
        self._open()
        _engines.add(self)
        asked = [x for x in (*_NEED_WORKERS, "max_worker_memory") if options.get(x) is not None]
        if self._is_inline and asked:
            message = (
                f"with workers=0 the envs run in this process, so {', '.join(asked)} can't apply"
            )
            self.notices.give("inline", message)

    def _seal_factories(self, factories: list[Callable[[], Any]]) -> list[Parcel]:
        terms = self._terms
        if terms.start_method == "fork" and self.options.nodes is None and not self._is_inline:
            terms.factories = factories
            return [Inherited(factory) for factory in factories]
        parcels: dict[int, Parcel] = {}
        for env, factory in enumerate(factories):
            if id(factory) not in parcels:
                parcels[id(factory)] = self.seal(factory, "the factory", env, "start")
        terms.uses_sb3 = context.uses_sb3([parcel.outline for parcel in parcels.values()])
        return [parcels[id(factory)] for factory in factories]

    def seal(self, value: Any, what: str, env: int | None, phase: str) -> Parcel:
        return Parcel(value) if self._is_inline else self._serializer.seal(value, what, env, phase)

    # Opening and closing.

    def _open(self) -> None:
        options, nodes = self.options, self.options.nodes
        make_site = InlineSite if self._is_inline else nodes._site if nodes else ProcessSite
        site: Site = make_site(self._terms, _deliver)
        finalizer = weakref.finalize(self, site.close, options.close_timeout)
        try:
            parts = self._start(site)
        except BaseException:
            site.close(options.close_timeout)
            finalizer.detach()
            raise
        self._site, self._finalizer = site, finalizer
        self._steps = [
            [(job := Job(Phase.STEP, slot=slot, flags=flags), job.word) for slot in range(8)]
            for flags in (0, WITH_EXTRAS)
        ]
        self._wants_extras = False
        self.closed_at = None
        self.parts = parts

    def _start(self, site: Site) -> Parts:
        ledger, block = self._ledger, self._terms.block
        ledger.attach(None)
        seal = functools.partial(self._serializer.seal, what="the last observation")
        same_step = block.autoreset is AutoresetMode.SAME_STEP
        recovery = Recovery(ledger, self.options, same_step, seal)
        scheduler = Scheduler(site, recovery, self.notices, self._max_concurrency)
        descriptions = startup.build_envs(scheduler, ledger, self.options.workers)
        startup.check_memory_limit(scheduler, block.max_memory)
        startup.check_layouts(descriptions)
        self.facts = [
            EnvFacts(*Serializer.load(description.details, f"env {env}: its spaces", env))
            for env, description in enumerate(descriptions)
        ]
        self._has_extras = all(description.has_extra for description in descriptions)
        first = descriptions[0]
        spec, policy = startup.choose_ring(first, self.num_envs, copy=self.options.copy)
        ring = site.attach(spec)
        scheduler.results = results = Results(ring, reward_vectors=first.has_reward_vectors)
        ledger.attach(results)
        scheduler.submit(Job(Phase.START))
        scheduler.wait()
        self.width = spec.width
        return Parts(scheduler, results, policy(ring), ActionWriter(ring))

    def close(self, timeout: float | None = None) -> None:
        """`timeout` overrides `close_timeout`. If this is interrupted, the next one finishes it."""
        if self._owner != os.getpid():
            return
        where = self.closed_at or caller()[0]
        if isinstance(parts := self.parts, Parts):
            parts.scheduler.abort = functools.partial(_abort, where, monotonic() + _TURN_TO_FINISH)
        with self.turn:
            if isinstance(parts, Parts):
                parts.scheduler.abort = functools.partial(_abort, where, 0.0)
                self._last_processes = self._site.processes
                self.parts = _Refusal(functools.partial(wording.closed, where))  # type: ignore[assignment]
            self.closed_at = where
            self.awaited = None
            self._site.close(self.options.close_timeout if timeout is None else timeout)
            self._ledger.attach(None)
            self._finalizer.detach()

    def reopen(self) -> None:
        closed_at = self.closed_at
        if self._owner != os.getpid():
            raise wording.forked(self._owner)
        self.close()
        self._open()
        self.notices.give(
            "reopen",
            f"reset() on an env that was closed at {closed_at}: starting fresh workers. "
            "Close an env only when you are done with it.",
        )

    def _disown(self) -> None:
        self.turn = threading.RLock()
        self._last_processes = []
        self.awaited = None
        self.parts = _Refusal(functools.partial(wording.forked, self._owner))  # type: ignore[assignment]

    def check_usable(self) -> None:
        scheduler = self.parts.scheduler
        scheduler.resume()
        scheduler.check()

    # Lock-step: every env gets the job, and `collect` waits for all.

    def send_step(self, actions: Any, by_env: bool = False) -> None:
        parts = self.parts
        if not parts.scheduler.is_clear:
            self.wait()
        pickled = parts.actions.write_all(actions, by_env)
        job, word = self._steps[self._wants_extras][parts.slots.choose()]
        self._wants_extras = False
        if pickled:
            parts.scheduler.submit(job._replace(orders=self.seal_actions(pickled)))
        else:
            parts.scheduler.step_all(job, word)

    def seal_actions(self, by_row: dict[int, list[Any]]) -> dict[int, Parcel]:
        by_env: dict[int, list[Any]] = {}
        for row, leaves in by_row.items():
            by_env.setdefault(row // self.width, []).append(leaves)
        return {env: self.seal(rows, "the action", env, "step") for env, rows in by_env.items()}

    def send_reset(self, arguments: dict[int, dict[str, Any]]) -> None:
        """Reset the envs in `arguments`. The others repeat their observations."""
        parts, mends = self.parts, len(arguments) == self.num_envs
        resets = self.seal_resets(arguments, keep_options=False)
        if not mends:
            self.wait()
        parts.scheduler.submit(Job(Phase.RESET, None, resets, parts.slots.choose(), mends=mends))

    def seal_resets(
        self, arguments: dict[int, dict[str, Any]], *, keep_options: bool
    ) -> dict[int, Reset]:
        resets = {}
        for env, given in arguments.items():
            seed, options = given.get("seed"), given.get("options")
            keeps = keep_options and options is not None
            kept = self.seal(options, "options", env, "reset") if keeps else None
            whole = int(seed) if isinstance(seed, numbers.Integral) else None
            resets[env] = Reset(
                self.seal(given, "the reset's arguments", env, "reset"), whole, kept
            )
        return resets

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for all that is in flight. False if `timeout` ran out, which loses nothing."""
        try:
            return self.parts.scheduler.wait(None if timeout is None else monotonic() + timeout)
        except Exception as error:
            self.raise_if_closed(error)
            raise

    def raise_if_closed(self, error: BaseException) -> None:
        """A signal handler that closes takes the files from under a wait, which may fail anyhow."""
        if self.closed_at and isinstance(error, Exception) and self._owner == os.getpid():
            raise wording.closed(self.closed_at) from None

    def collect(self, present: Callable[[Batch], _Result]) -> _Result:
        """Wait for the latest step or reset, and take its result in a face's form.

        If this is interrupted, it may be called again, or a new job may drop the result.
        """
        scheduler = job = None
        try:
            with self.turn:
                self.awaited = None
                self.parts.scheduler.wait()
                parts = self.parts
                scheduler, results = parts.scheduler, parts.results
                if (job := scheduler.uncollected) is None:
                    raise wording.half_done()
                ring, arrays = results.ring, parts.slots.hand_out(job.slot)
                rows, rewards, marks = results.all_rows, ring.rewards.copy(), ring.marks.tobytes()
                if results.is_simple:
                    result = present(Batch(results, rows, arrays[0], rewards, marks))
                else:
                    result = present(results.batch(rows, arrays, rewards, marks))
                scheduler.uncollected = None
                return result
        except BaseException as error:
            self.raise_if_closed(error)
            if scheduler is not None and scheduler.uncollected is None:
                scheduler.uncollected = job
            raise

    def owes(self, phase: Phase) -> bool:
        """Whether such a job was sent, and its result is yet to be taken."""
        self.check_usable()
        scheduler = self.parts.scheduler
        if phase is Phase.CALL:
            return scheduler.answers is not None
        return scheduler.uncollected is not None and scheduler.uncollected.phase is phase

    # Calls. Results that haven't been collected stay in the ring meanwhile.

    def send_call(self, orders: dict[int, tuple[Any, ...]], keep_as: str | None = None) -> None:
        """An order is a function of `calls` and its arguments."""
        self.wait()
        calls: dict[int, Call] = {}
        for env, order in orders.items():
            if id(order) not in calls:
                calls[id(order)] = Call(
                    self.seal(order, "the call's argument", env, "call"), keep_as
                )
        by_env = {env: calls[id(order)] for env, order in orders.items()}
        self.parts.scheduler.submit(Job(Phase.CALL, list(by_env), by_env))

    def collect_call(self, envs: Iterable[int]) -> list[Any]:
        self.wait()
        scheduler = self.parts.scheduler
        answers, values = scheduler.answers or {}, []
        for env in envs:
            if isinstance(answer := answers[env], ShmVecError):
                scheduler.answers = None
                raise_for_user(answer)
            values.append(Serializer.load(answer, f"env {env}: the result", env))
        scheduler.answers = None
        return values

    def call(self, envs: Sequence[int], *order: Any, keep_as: str | None = None) -> list[Any]:
        with self.turn:
            if len(set(envs)) < len(envs):  # An env that is named twice is called twice.
                return [self.call([env], *order, keep_as=keep_as)[0] for env in envs]
            self.send_call(dict.fromkeys(envs, order), keep_as)
            return self.collect_call(envs)

    def extras(self) -> list[Any] | None:
        """The hook's extra of every env, if they came with the latest job. They will with the next
        step.
        """
        with self.turn:
            self.wait()
            self._wants_extras = self._has_extras
            latest, records = self.parts.scheduler.latest, self.parts.results.records
            if (
                latest is None
                or not latest.flags & WITH_EXTRAS
                or EMPTY in records.ids[Record.EXTRA]
            ):
                return None
            return records.read_all(Record.EXTRA)

    # These read what workers keep, so they need no turn, and work while those are busy.

    def stats(self) -> dict[str, list[dict[str, Any]]]:
        stats: dict[str, list[dict[str, Any]]] = {"envs": [], "workers": []}
        for worker in self.parts.scheduler.site.stats():
            shared = {key: worker[key] for key in ("pid", "node", "memory")}
            envs = worker["envs"]
            for env in envs:
                env.update(restarts=self._ledger.entries[env["env"]].restarts, **shared)
            sums = {
                key: sum(env[key] for env in envs) for key in ("steps", "step_time", "reset_time")
            }
            own = {"envs": [env["env"] for env in envs], "restarts": worker["restarts"]}
            stats["envs"] += envs
            stats["workers"].append({**own, **sums, **shared})
        return stats

    @property
    def processes(self) -> list[Any]:
        return self._site.processes if isinstance(self.parts, Parts) else self._last_processes


def _deliver(note: Note) -> None:
    if isinstance(note, Failure):
        LOG.warning("%s", wording.slow_call(note))
    else:
        note.deliver()


def _abort(closed_at: str, after: float) -> None:
    if monotonic() > after:
        raise wording.closed(closed_at)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _in_fork() -> None:
    for engine in list(_engines):
        engine._disown()


_os.around_forks(after_in_child=_in_fork)
