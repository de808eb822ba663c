"""The workers of a vector env from their start until `close()`, and the data that goes to them.

A session checks and pickles what goes in, and unpacks what comes out. Its methods assume that the
engine's guard has let the call through.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from shmvec._engine import startup, wording
from shmvec._engine.batch import Batch, Results
from shmvec._engine.ledger import Ledger
from shmvec._engine.recovery import Recovery
from shmvec._engine.runners.base import Backend, Settings
from shmvec._engine.runners.lockstep import Usage
from shmvec._engine.scheduler import Scheduler
from shmvec._engine.user import Notices, raise_for_user
from shmvec._types import Arguments, Info, Keywords, Space, Stats
from shmvec._wire.actions import ActionWriter
from shmvec._wire.channel import SLOT_BITS, WITH_EXTRAS
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Answers, Job, Order
from shmvec._wire.messages import Call
from shmvec._wire.records import EMPTY
from shmvec._wire.ring import Record
from shmvec._wire.serial import Parcel, Serializer
from shmvec._worker.orders import (
    AskForMasks,
    Attach,
    CallEach,
    RepeatObservations,
    Reset,
    ResetArguments,
    Step,
    SurviveSignals,
)
from shmvec.errors import ShmVecError

Calls = Sequence[tuple[int, Arguments]]
"""Pairs of an env and a call. A call is a function that takes the env first, and its arguments."""
_Result = TypeVar("_Result")
_Argument = TypeVar("_Argument")
_STEPS = [
    [(job := Job(Step(slot=slot), flags), job.word) for slot in range(SLOT_BITS + 1)]
    for flags in (0, WITH_EXTRAS)
]
"""Each ordinary step's job and word are made in advance, which saves a microsecond per step."""
_MASKS = Job(AskForMasks())


class EnvFacts(NamedTuple):
    observation_space: Space
    action_space: Space
    metadata: Info
    render_mode: str | None


class Session:
    def __init__(
        self, settings: Settings, backend: Backend, ledger: Ledger, notices: Notices
    ) -> None:
        """Start the workers, build their envs, and make the ring."""
        self.settings = settings
        self.options = options = settings.options
        self.num_envs = settings.num_envs
        self.ledger = ledger
        self.notices = notices
        self.serializer = Serializer(options.serializer)
        self.usage = Usage()
        self.features: dict[type, Any] = {}
        """Objects that features such as rollouts keep here between calls, by their class."""
        self._backend = backend
        ledger.attach(None)
        seal = functools.partial(self.serializer.seal, what="the last observation")
        recovery = Recovery(ledger, options, settings.block.same_step, seal)
        self.scheduler = Scheduler(backend, recovery, notices, self.usage)
        descriptions = startup.build_envs(self.scheduler, backend, ledger)
        self.facts = [
            EnvFacts(*Serializer.load(description.details, f"env {env}: its spaces", env))
            for env, description in enumerate(descriptions)
        ]
        spec, kind_of_slots = startup.choose_ring(descriptions[0], self.num_envs, copy=options.copy)
        ring = backend.attach(spec)
        self.results = Results(ring, reward_vectors=descriptions[0].has_reward_vectors)
        ledger.attach(self.results)
        self.scheduler.submit(Attach())
        self.scheduler.wait()
        self.slots = kind_of_slots(ring)
        self.actions = ActionWriter(ring)
        self.has_extras = all(description.has_extra for description in descriptions)
        self._wants_extras = False
        self._actions_by_env = settings.actions_by_env

    def seal(self, value: object, what: str, env: int | None, phase: str) -> Parcel:
        """Pickle an object of the user's for a worker. With `workers=0` it is passed as it is."""
        is_inline = self.options.workers == 0
        return Parcel(value) if is_inline else self.serializer.seal(value, what, env, phase)

    # Steps and resets.

    def exchange(
        self,
        send: Callable[[Session, _Argument], None],
        argument: _Argument,
        present: Callable[[Batch], _Result],
        taken: list[Job],
    ) -> _Result:
        """Send a step or a reset, and present its result. `taken` gets the job, to undo that."""
        send(self, argument)
        scheduler, results = self.scheduler, self.results
        scheduler.wait()
        if (job := scheduler.finished_step()) is None:
            raise wording.half_done()
        ring, arrays = results.ring, self.slots.hand_out(job.order.slot)
        rows, rewards, marks = results.all_rows, ring.rewards.copy(), ring.marks.tobytes()
        if results.is_simple:
            result = present(Batch(results, rows, arrays[0], rewards, marks))
        else:
            result = present(results.batch(rows, arrays, rewards, marks))
        taken.append(job)
        scheduler.take_step()
        return result

    def send_step(self, actions: Any) -> None:
        scheduler = self.scheduler
        if not scheduler.is_idle():
            scheduler.wait()
        pickled = self.actions.write_all(actions, self._actions_by_env)
        job, word = _STEPS[self._wants_extras][self.slots.choose()]
        self._wants_extras = False
        if pickled:
            order = job.order.replace(by_env=self.seal_actions(pickled))
            scheduler.submit(order, flags=job.flags)
        else:
            scheduler.submit_word(job, word)

    def seal_actions(self, by_row: dict[int, list[object]]) -> dict[int, Parcel]:
        by_env: dict[int, list[object]] = {}
        for row, leaves in by_row.items():
            by_env.setdefault(row // self.results.ring.spec.width, []).append(leaves)
        return {env: self.seal(rows, "the action", env, "step") for env, rows in by_env.items()}

    def send_reset(self, arguments: dict[int, Keywords], *, is_whole: bool = True) -> None:
        """Reset the envs in `arguments`. The others repeat their observations."""
        is_whole = is_whole and len(arguments) == self.num_envs
        by_env = self.seal_resets(arguments, keep_options=False)
        if not is_whole:
            self.scheduler.wait()
        slot = self.slots.choose()
        self.scheduler.submit(Reset(by_env=by_env, slot=slot, cancels_earlier=is_whole))

    def seal_resets(
        self, arguments: dict[int, Keywords], *, keep_options: bool
    ) -> dict[int, ResetArguments]:
        sealed = {}
        for env, given in arguments.items():
            seed, options = given.get("seed"), given.get("options")
            keeps = keep_options and options is not None
            sealed[env] = ResetArguments(
                self.seal(given, "the reset's arguments", env, "reset"),
                int(seed) if isinstance(seed, numbers.Integral) else None,
                self.seal(options, "options", env, "reset") if keeps else None,
            )
        return sealed

    def owes(self, phase: Phase) -> bool:
        """Whether a job of this phase was sent, and its result is yet to be taken."""
        self.scheduler.check()
        return self.scheduler.owes(phase)

    # Calls. The result of a step that hasn't been taken stays in the ring meanwhile.

    def call(self, calls: Calls, keep_as: str | None = None) -> list[Any]:
        envs = [env for env, _ in calls]
        if len(set(envs)) < len(envs):  # An env that is named twice is called twice.
            return [self.call([call], keep_as)[0] for call in calls]
        self.send_calls(calls, keep_as)
        return self.take_results(envs)

    def send_calls(self, calls: Calls, keep_as: str | None = None) -> None:
        sealed: dict[int, Call] = {}
        for env, call in calls:
            if id(call) not in sealed:
                sealed[id(call)] = Call(
                    self.seal(call, "the call's argument", env, "call"), keep_as
                )
        by_env = {env: sealed[id(call)] for env, call in calls}
        self.ask(CallEach(envs=list(by_env), by_env=by_env))

    def ask(self, order: Order) -> None:
        """Send an order that has answers, as soon as its envs are free."""
        everyone = range(self.num_envs)
        has_leftovers = self.scheduler.has_answers()  # An interrupted call may still be running.
        self.scheduler.wait_for(everyone if has_leftovers else order.envs_in(everyone))
        self.scheduler.submit(order)

    def take_answers(self, envs: Sequence[int]) -> Answers:
        """Wait for the order that `ask` has sent to these envs. Raise the first one's error."""
        self.scheduler.wait_for(envs)
        if (answers := self.scheduler.take_answers()) is None:
            raise wording.half_done()
        for env in envs:
            if isinstance(answer := answers.get(env), ShmVecError):
                raise_for_user(answer)
        return answers

    def take_results(self, envs: Sequence[int]) -> list[object]:
        answers = self.take_answers(envs)
        return [Serializer.load(answers[env], f"env {env}: the result", env) for env in envs]

    def action_masks(self) -> list[object]:
        """Take the masks that came with the latest step as its extras, or else ask for them."""
        scheduler = self.scheduler
        scheduler.wait_for(everyone := range(self.num_envs))
        self._wants_extras = self.has_extras
        records = self.results.records
        if not scheduler.latest_flags() & WITH_EXTRAS or EMPTY in records.ids[Record.EXTRA]:
            if scheduler.is_idle():
                scheduler.take_answers()  # An interrupted call may have left some.
                scheduler.submit_word(_MASKS, _MASKS.word)
                scheduler.wait()
            else:
                self.ask(_MASKS.order)
            if scheduler.has_answers():  # It has none if it stayed on the short path.
                self.take_answers(everyone)
        return records.read_all(Record.EXTRA)

    def latest_observations(self) -> int:
        """Return a slot that has the latest observations, and that the caller can't have edited."""
        if self.slots.count == 1:
            return 0
        self.ask(RepeatObservations(slot=(slot := self.slots.scratch())))
        self.take_answers(range(self.num_envs))
        return slot

    def shield_workers(self) -> None:
        inheritance = self.settings.trainer.inheritance
        inheritance.note_handlers()  # Workers that start later get this object too.
        everyone = range(self.num_envs)
        if self.scheduler.failure is None:
            self.scheduler.wait_for(everyone)
            self.scheduler.submit(SurviveSignals(inheritance=inheritance))
            self.scheduler.wait_for(everyone)

    def stats(self) -> Stats:
        stats: Stats = {"envs": [], "workers": []}
        for worker in self._backend.stats():
            shared = {key: worker[key] for key in ("pid", "node", "memory")}
            envs = worker["envs"]
            for env in envs:
                env.update(restarts=self.ledger.histories[env["env"]].restarts, **shared)
            summed = ("steps", "step_time", "reset_time")
            sums = {key: sum(env[key] for env in envs) for key in summed}
            own = {"envs": [env["env"] for env in envs], "restarts": worker["restarts"]}
            stats["envs"] += envs
            stats["workers"].append({**own, **sums, **shared})
        return stats
