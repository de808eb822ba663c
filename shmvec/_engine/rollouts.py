"""Sending a policy to the envs: asking for a rollout, and putting the blocks' tracks together."""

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
from shmvec._engine.engine import Engine
from shmvec._memory.layout import Array, mismatch
from shmvec._memory.messages import Phase, Roll
from shmvec._memory.policies import Outlined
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
from shmvec._memory.serial import Serializer
from shmvec._memory.track import Entry, Track
from shmvec._runners.base import Job
from shmvec.errors import ShmVecError

_SURE_TO_FIT = 16 << 20  # Asking the system takes a millisecond.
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
    """Each item is made when it is first asked for."""

    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        self.make = make
        """Keeps nothing, which spares the garbage collector."""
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


def rollout(
    engine: Engine, policy: Any, steps: int, infos_of: Callable[[Batch], Any]
) -> tuple[Rollout, Frames]:
    with engine.turn:
        parts = engine.parts
        scheduler, results, spec = parts.scheduler, parts.results, parts.results.ring.spec
        action_bytes = sum(leaf.size for leaf in spec.action.leaves) * ACTION_ITEM_BYTES
        # It is held twice at the most: as the blocks' tracks, and put together.
        check_request(policy, steps, 2 * (spec.slot_bytes + spec.rows * (action_bytes + 20)))
        if spec.action.has_objects:
            raise ShmVecError("a rollout needs an action space that is made of arrays")
        engine.wait()
        if not scheduler.has_rows:
            raise ShmVecError("call reset() before rollout()")
        first_slot = engine.latest_observations()
        first = [array.copy() for array in results.ring.slots[first_slot]]
        objects = results.objects(results.all_rows)
        roll = Roll(engine.seal_policy(policy), int(steps), first_slot)
        hides_generator = isinstance(roll.policy, Outlined) and roll.policy.hides_generator
        if hides_generator and len(scheduler.blocks) > 1:
            engine.notices.give("policy generator", _SAME_NUMBERS)
        scheduler.submit(Job(Phase.ROLLOUT, slot=parts.slots.choose(), roll=roll))
        engine.wait()
        if scheduler.uncollected is None:
            raise ShmVecError("the rollout was interrupted")
        tracks, scheduler.tracks, scheduler.uncollected = scheduler.tracks, {}, None
        frames = Frames(spec, results.records, roll.steps, first, tracks)
        rewards = results.choose_rewards(frames.marks, frames.rewards, frames.reward_vectors)
    count = len(spec.action.leaves)
    result = Rollout(
        obs=spec.observation.merge(frames.obs, frames.objects(objects)),
        actions=spec.action.join(frames.decisions[:count]),
        rewards=rewards,
        terminated=frames.marks & TERMINATED != 0,
        truncated=frames.marks & TRUNCATED != 0,
        infos=Lazy(lambda step: infos_of(frames.batch(step)), roll.steps),
        extras=dict(zip(frames.names, frames.decisions[count:], strict=True)),
    )
    return result, frames


class Frames:
    """The steps of a rollout. It doesn't refer to the ring, so it can be read at any later time."""

    def __init__(
        self,
        spec: RingSpec,
        records: RecordReader,
        steps: int,
        first: list[Array],
        tracks: dict[tuple[range, int], Track],
    ) -> None:
        self._spec = spec
        self._decode = records.decode
        self._entries: dict[int, list[tuple[range, Entry]]] = collections.defaultdict(list)
        self.obs = [np.empty((steps + 1, *array.shape), array.dtype) for array in first]
        for obs, array in zip(self.obs, first, strict=True):
            obs[0] = array
        model = next(iter(tracks.values()))
        self.names = model.decisions.names
        self.marks, self.rewards, self.reward_vectors, *self.decisions = (
            np.empty((steps, spec.rows, *x.shape[2:]), x.dtype)
            for x in (*model.results[:3], *model.decisions.arrays)
        )
        while tracks:
            (block, start), track = tracks.popitem()
            self._add(spec.span(block), start, track, records)

    def _add(self, rows: range, start: int, track: Track, records: RecordReader) -> None:
        kinds = [(x.dtype, x.shape[2:]) for x in track.decisions.arrays]
        if (track.decisions.names, kinds) != (
            self.names,
            [(x.dtype, x.shape[2:]) for x in self.decisions],
        ):
            raise mismatch(
                "the policy's result", (), "the same dtypes and extras in every worker", str(kinds)
            )
        columns = self.marks, self.rewards, self.reward_vectors, *(obs[1:] for obs in self.obs)
        pairs = zip(
            (*columns, *self.decisions), (*track.results, *track.decisions.arrays), strict=True
        )
        for column, part in pairs:
            column[start : start + track.steps, rows.start : rows.stop] = part[: track.steps]
        for step, entry in track.entries().items():
            if step < track.steps:
                self._entries[start + step].append((rows, entry))
            if entry.forms:
                records.learn(entry.forms, {})

    def objects(self, first: list[Any]) -> list[Any]:
        """For each leaf that isn't an array: by step, a tuple with an item for each row."""
        if not first:
            return []
        steps = [first]
        for step in range(len(self.marks)):
            entries = sorted(self._entries[step], key=lambda pair: pair[0].start)
            steps.append([x for _, entry in entries for x in Serializer.load(entry.objects, "obs")])
        return list(zip(*(zip(*rows, strict=True) for rows in steps), strict=True))

    def last_reset_infos(self) -> dict[int, Any]:
        """By row, for those that were reset within a step."""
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
