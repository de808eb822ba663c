"""Sending a policy to the envs: asking for a rollout, and putting the blocks' logs together."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec import _os
from shmvec._engine.batch import ENDED, Batch
from shmvec._engine.session import Session
from shmvec._memory.layout import Array, mismatch
from shmvec._memory.records import RecordReader
from shmvec._memory.ring import (
    ACTION_ITEM_BYTES,
    HAS_INFO,
    HAS_RESET_INFO,
    LOGGED_RECORDS,
    TERMINATED,
    TRUNCATED,
    Record,
    RingSpec,
    selector,
)
from shmvec._memory.serial import Parcel, Serializer
from shmvec._rollout.keywords import keywords_of
from shmvec._rollout.log import RolloutLog, StepRecords
from shmvec._rollout.playing import Roll
from shmvec._rollout.policies import Outlined, Sender
from shmvec.errors import ShmVecError

_SURE_TO_FIT = 16 << 20  # Up to this, free memory isn't looked up, which takes a millisecond.
_SAME_NUMBERS = (
    "the policy has a random generator inside an object that is pickled in its own way, so every "
    "worker gets the same numbers from it. Keep it in an attribute of an ordinary object, or draw "
    "from np.random."
)
_HAS_RECORD = {kind: selector(mark) for kind, mark in LOGGED_RECORDS.items()}
_POSITIONS = {kind: position for position, kind in enumerate(LOGGED_RECORDS)}


@dataclasses.dataclass
class Rollout:
    """What `steps` calls of `step` would have given. Arrays begin with (steps, rows).

    Attributes:
        obs: The observations, with one step more: `obs[t]` is what the policy saw at step `t`.
        actions: What the policy chose.
        rewards: The rewards for those actions.
        terminated: Where an episode reached its end.
        truncated: Where an episode was cut off.
        infos: For each step, as the env's `step` gives them, final observations included.
        extras: What the policy returned beside its actions.
    """

    obs: Any
    actions: Any
    rewards: Array
    terminated: Array
    truncated: Array
    infos: Sequence[Any]
    extras: dict[Any, Array]


class Lazy(Sequence[Any]):
    """A sequence whose items are made when they are first asked for."""

    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        self.make = make
        """This makes an item without caching it, so the garbage collector has less to scan."""
        self._make = functools.cache(make)
        self._indices = range(count)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def check_request(policy: Any, steps: Any, step_bytes: int) -> None:
    if not callable(policy):
        raise TypeError(f"policy must be a function from observations to actions, not {policy!r}")
    if not isinstance(steps, numbers.Integral) or steps < 1:
        raise ValueError(f"steps must be a positive int, not {steps!r}")
    needed = (int(steps) + 1) * step_bytes
    if needed > _SURE_TO_FIT and needed > (room := _os.available_memory()):
        raise MemoryError(
            f"a rollout of {steps:,} steps needs {needed:,} bytes, and {room:,} are available. "
            "Take several shorter ones."
        )


class SentRollout:
    """A rollout that the workers have been given. Making one sends it."""

    def __init__(self, session: Session, policy: Any, steps: int) -> None:
        scheduler, results, spec = session.scheduler, session.results, session.results.ring.spec
        action_bytes = sum(leaf.size for leaf in spec.action.leaves) * ACTION_ITEM_BYTES
        # It is held twice at the most: as the workers' logs, and put together.
        check_request(policy, steps, 2 * (spec.slot_bytes + spec.rows * (action_bytes + 20)))
        if spec.action.has_objects:
            raise ShmVecError("a rollout needs an action space that is made of arrays")
        scheduler.wait()
        if not scheduler.has_started():
            raise ShmVecError("call reset() before rollout()")
        first_slot = session.latest_observations()
        self._scheduler = scheduler
        self._results = results
        self._first_arrays = [array.copy() for array in results.ring.slots[first_slot]]
        self._first_objects = results.objects(results.all_rows)
        self.order = Roll(
            policy=_seal(session, policy),
            keywords=keywords_of(policy),
            steps=int(steps),
            first_slot=first_slot,
            slot=session.slots.choose(),
        )
        scheduler.submit(self.order)

    def take(self, infos_of: Callable[[Batch], Any]) -> tuple[Rollout, Frames]:
        """Wait for the workers, and put their logs together."""
        results, spec, steps = self._results, self._results.ring.spec, self.order.steps
        self._scheduler.wait()
        if (logs := self._scheduler.take_answers()) is None:
            raise ShmVecError("the rollout was interrupted")
        frames = Frames(spec, results.records, steps, self._first_arrays, logs)
        count = len(spec.action.leaves)
        result = Rollout(
            obs=spec.observation.merge(frames.obs, frames.objects(self._first_objects)),
            actions=spec.action.join(frames.decisions[:count]),
            rewards=results.choose_rewards(frames.marks, frames.rewards, frames.reward_vectors),
            terminated=frames.marks & TERMINATED != 0,
            truncated=frames.marks & TRUNCATED != 0,
            infos=Lazy(lambda step: infos_of(frames.batch(step)), steps),
            extras=dict(zip(frames.names, frames.decisions[count:], strict=True)),
        )
        return result, frames


def _seal(session: Session, policy: Any) -> Parcel:
    if session.options.workers == 0:
        return Parcel(policy)
    if Sender not in session.features:
        session.features[Sender] = Sender(session.serializer)
    parcel: Parcel = session.features[Sender].seal(policy)
    hides_generator = isinstance(parcel, Outlined) and parcel.hides_generator
    if hides_generator and len(session.scheduler.blocks) > 1:
        session.notices.give("policy generator", _SAME_NUMBERS)
    return parcel


class Frames:
    """The steps of a rollout. It doesn't refer to the ring, so it can be read at any later time."""

    def __init__(
        self,
        spec: RingSpec,
        records: RecordReader,
        steps: int,
        first: list[Array],
        logs: dict[tuple[range, int], RolloutLog],
    ) -> None:
        self._spec = spec
        self._decode = records.decode
        self._entries: dict[int, list[tuple[range, StepRecords]]] = collections.defaultdict(list)
        self.obs = [np.empty((steps + 1, *array.shape), array.dtype) for array in first]
        for obs, array in zip(self.obs, first, strict=True):
            obs[0] = array
        model = next(iter(logs.values()))
        self.names = model.decisions.names
        self.marks, self.rewards, self.reward_vectors, *self.decisions = (
            np.empty((steps, spec.rows, *x.shape[2:]), x.dtype)
            for x in (*model.results[:3], *model.decisions.arrays)
        )
        while logs:
            (block, start), log = logs.popitem()
            self._add(spec.span(block), start, log, records)

    def _add(self, rows: range, start: int, log: RolloutLog, records: RecordReader) -> None:
        kinds = [(x.dtype, x.shape[2:]) for x in log.decisions.arrays]
        if (log.decisions.names, kinds) != (
            self.names,
            [(x.dtype, x.shape[2:]) for x in self.decisions],
        ):
            raise mismatch(
                "the policy's result", (), "the same dtypes and extras in every worker", str(kinds)
            )
        columns = self.marks, self.rewards, self.reward_vectors, *(obs[1:] for obs in self.obs)
        pairs = zip((*columns, *self.decisions), (*log.results, *log.decisions.arrays), strict=True)
        for column, part in pairs:
            column[start : start + log.steps, rows.start : rows.stop] = part[: log.steps]
        for step, entry in log.entries().items():
            if step < log.steps:
                self._entries[start + step].append((rows, entry))
            if entry.forms:
                records.learn(entry.forms, {})

    def objects(self, first: list[Any]) -> list[Any]:
        """Return the observation leaves that aren't arrays, each indexed by step and row."""
        if not first:
            return []
        steps = [first]
        for step in range(len(self.marks)):
            entries = sorted(self._entries[step], key=lambda pair: pair[0].start)
            steps.append([x for _, entry in entries for x in Serializer.load(entry.objects, "obs")])
        return list(zip(*(zip(*rows, strict=True) for rows in steps), strict=True))

    def last_reset_infos(self) -> dict[int, Any]:
        """Return the info of each row's latest reset within a step, if it had one."""
        ended = self.marks & (TERMINATED | TRUNCATED) != 0
        last_steps = len(ended) - 1 - ended[::-1].argmax(axis=0)
        records = functools.cache(functools.partial(self.records, kind=Record.RESET_INFO))
        rows = ended.any(axis=0).nonzero()[0].tolist()
        return {row: records(int(last_steps[row])).get(row, {}) for row in rows}

    def batch(self, step: int) -> Batch:
        return _Frame(self, step)

    def records(self, step: int, kind: Record) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for rows, entry in self._entries.get(step, ()):
            if data := entry.records[_POSITIONS[kind]]:
                chosen = self._rows_marked(step, rows, _HAS_RECORD[kind])
                spills = entry.spills and [
                    entry.spills.get(self._spec.record_offset(kind, row)) for row in chosen
                ]
                found.update(zip(chosen, self._decode(data, len(chosen), spills), strict=True))
        return found

    def finals(self, step: int) -> dict[int, Any]:
        layout, found = self._spec.observation, {}
        for rows, entry in self._entries.get(step, ()):
            if entry.finals and not layout.has_objects:
                ended = self._rows_marked(step, rows, ENDED)
                pairs = zip(entry.finals, self.obs, strict=True)
                arrays = [
                    np.ndarray((len(ended), *x.shape[2:]), x.dtype, data) for data, x in pairs
                ]
                for i, row in enumerate(ended):
                    leaves = [array[i, ...].copy() for array in arrays]
                    found[row] = leaves[0] if layout.is_array else layout.join(leaves)
        return found | self.records(step, Record.FINAL)

    def _rows_marked(self, step: int, rows: range, chosen: bytes) -> list[int]:
        marks = self.marks[step].tobytes()[rows.start : rows.stop]
        return list(itertools.compress(rows, marks.translate(chosen)))


class _Frame(Batch):
    """One step of a rollout, for a face's conventions of infos. It has no arrays."""

    def __init__(self, frames: Frames, step: int) -> None:
        self.marks = frames.marks[step].tobytes()
        self.rows = range(len(self.marks))
        self._infos = frames.records(step, Record.INFO)
        if self.has_endings:
            self._reset_infos = frames.records(step, Record.RESET_INFO)
            self._finals = frames.finals(step)

    def info(self, i: int) -> Any:
        return self._infos[i] if self.marks[i] & HAS_INFO else {}

    def all_infos(self) -> list[Any]:
        return list(map(self._infos.__getitem__, self.rows))

    def reset_info(self, i: int) -> Any:
        return self._reset_infos[i] if self.marks[i] & HAS_RESET_INFO else {}

    def final_observation(self, i: int) -> Any:
        return self._finals[i]

    def info_table(self, dtype_of: Any) -> None:
        return None
