"""A vector env is open, closed, or another process's.

One process, one caller. A face holds `turn` for the whole of each of its calls, so threads take
turns. In a forked child, as after `close()`, one write has swapped all the working parts for an
object that refuses every use, so no path can forget to check.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._engine import startup, wording
from shmvec._engine.batch import Results
from shmvec._engine.ledger import Ledger
from shmvec._engine.recovery import Recovery
from shmvec._engine.scheduler import Scheduler
from shmvec._engine.slots import Copied
from shmvec._engine.user import Notices, caller
from shmvec._memory.actions import ActionWriter
from shmvec._memory.messages import BlockSpec, Hook, Phase
from shmvec._memory.policies import Deep, Sender, Weighted
from shmvec._memory.serial import Inherited, Parcel, Serializer
from shmvec._runners import context, patches, preload
from shmvec._runners.base import Failure, Job, Site, Terms
from shmvec._runners.inline import InlineSite
from shmvec._runners.notes import Logged, Note
from shmvec._runners.spares import local_site
from shmvec.errors import ShmVecError
from shmvec.options import _Options

LOG = logging.getLogger("shmvec")
_NEED_WORKERS = ("step_timeout", "reset_timeout", "start_timeout", "close_timeout", "warn_after")
_TURN_TO_FINISH = 1.0  # For another thread's call, before a `close()` ends its wait.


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
    has_extras: bool
    """Every env's hook has one."""


class _Refusal:
    def __init__(self, error: Callable[[], ShmVecError]) -> None:
        self.error = error

    def __getattr__(self, _name: str) -> Any:
        raise self.error()


class Lifecycle:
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
        self.serializer = Serializer(parsed.serializer)
        self._policies = Sender(self.serializer)
        self._is_inline = parsed.workers == 0
        memory_limit = None if self._is_inline else parsed.max_worker_memory
        taped = parsed.failure_dir is not None
        block = BlockSpec(
            self.num_envs,
            autoreset,
            parsed.serializer,
            hook,
            batched,
            memory_limit,
            taped,
            has_spares=bool(parsed.spare_envs),
            check_finite=parsed.check_finite,
            copies_code=parsed.workers == "auto",
        )
        self.autoreset, self.same_step = autoreset, block.same_step
        if block.has_spares and autoreset is AutoresetMode.DISABLED:
            raise ValueError("spare_envs take over at automatic resets, which are disabled")
        _os.plug_standard_descriptors()
        variables = startup.variables_of(parsed, self.num_envs)
        trainer = context.capture(self.serializer)
        self._terms = Terms(parsed, trainer, block, start_method, self.num_envs, variables)
        keeps_rows = parsed.restarts or memory_limit is not None
        self.ledger = Ledger(self._seal_factories(factories), keeps_rows=keeps_rows)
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
            distinct = {id(factory): factory for factory in factories}
            inherited = {key: Inherited(factory) for key, factory in distinct.items()}
            return [inherited[id(factory)] for factory in factories]
        parcels: dict[int, Parcel] = {}
        for env, factory in enumerate(factories):
            if id(factory) not in parcels:
                parcels[id(factory)] = self.seal(factory, "the factory", env, "start")
        if terms.start_method is None and not self._is_inline:
            variables = terms.variables.values()
            needs = preload.needs_of(factories)
            terms.preload = preload.choose(needs, terms.trainer.environ, variables)
            terms.trainer.script = patches.capture(needs.all_modules)
        return [parcels[id(factory)] for factory in factories]

    def seal(self, value: Any, what: str, env: int | None, phase: str) -> Parcel:
        return Parcel(value) if self._is_inline else self.serializer.seal(value, what, env, phase)

    def seal_policy(self, policy: Any, *, copy: bool = False) -> Parcel:
        if self._is_inline:
            return Deep(policy) if copy else Parcel(policy)
        return Weighted.seal(policy, self.serializer) if copy else self._policies.seal(policy)

    def _open(self) -> None:
        options, nodes = self.options, self.options.nodes
        make_site = InlineSite if self._is_inline else nodes._site if nodes else local_site
        site: Site = make_site(self._terms, _deliver)
        finalizer = weakref.finalize(self, _close_dropped, site, options.close_timeout)
        try:
            parts = self._start(site)
        except BaseException:
            site.close(options.close_timeout)
            finalizer.detach()
            raise
        self._site, self._finalizer = site, finalizer
        self.closed_at = None
        self.parts = parts

    def _start(self, site: Site) -> Parts:
        ledger, block = self.ledger, self._terms.block
        ledger.attach(None)
        seal = functools.partial(self.serializer.seal, what="the last observation")
        recovery = Recovery(ledger, self.options, block.same_step, seal)
        scheduler = Scheduler(site, recovery, self.notices, self._max_concurrency)
        descriptions = startup.build_envs(scheduler, ledger, self.options.workers)
        startup.check_memory_limit(scheduler, block.max_memory)
        startup.check_layouts(descriptions)
        self.facts = [
            EnvFacts(*Serializer.load(description.details, f"env {env}: its spaces", env))
            for env, description in enumerate(descriptions)
        ]
        has_extras = all(description.has_extra for description in descriptions)
        first = descriptions[0]
        spec, policy = startup.choose_ring(first, self.num_envs, copy=self.options.copy)
        ring = site.attach(spec)
        scheduler.results = results = Results(ring, reward_vectors=first.has_reward_vectors)
        ledger.attach(results)
        scheduler.submit(Job(Phase.START))
        scheduler.wait()
        self.width = spec.width
        return Parts(scheduler, results, policy(ring), ActionWriter(ring), has_extras)

    def close(self, timeout: float | None = None) -> None:
        """`timeout` overrides `close_timeout`. If this is interrupted, the next one finishes it."""
        if self._owner != os.getpid():
            return
        where = self.closed_at or caller()[0]
        if isinstance(parts := self.parts, Parts):
            parts.scheduler.abort = functools.partial(
                _abort, where, perf_counter() + _TURN_TO_FINISH
            )
        with self.turn:
            if isinstance(parts, Parts):
                parts.scheduler.abort = functools.partial(_abort, where, 0.0)
                self._last_processes = self._site.processes
                self.parts = _Refusal(functools.partial(wording.closed, where))  # type: ignore[assignment]
            self.closed_at = where
            self.awaited = None
            self._site.close(self.options.close_timeout if timeout is None else timeout)
            self.ledger.attach(None)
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

    # These read what workers keep, so they need no turn, and work while those are busy.

    def stats(self) -> dict[str, list[dict[str, Any]]]:
        stats: dict[str, list[dict[str, Any]]] = {"envs": [], "workers": []}
        for worker in self.parts.scheduler.site.stats():
            shared = {key: worker[key] for key in ("pid", "node", "memory")}
            envs = worker["envs"]
            for env in envs:
                env.update(restarts=self.ledger.entries[env["env"]].restarts, **shared)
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


def _close_dropped(site: Site, timeout: float | None) -> None:
    """A program that ends without `close()` gets nothing of ours on stderr."""

    def tell(note: Note) -> None:
        if isinstance(note, Logged) and note.fields["name"] == LOG.name:
            LOG.info("%s", note.fields["msg"])
        else:
            _deliver(note)

    site.tell = tell
    site.close(timeout)


def _abort(closed_at: str, after: float) -> None:
    if perf_counter() > after:
        raise wording.closed(closed_at)


_engines: weakref.WeakSet[Lifecycle] = weakref.WeakSet()


def _in_fork() -> None:
    for engine in list(_engines):
        engine._disown()


_os.around_forks(after_in_child=_in_fork)
