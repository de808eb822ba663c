"""Running a policy where the envs are, for a whole rollout."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec import _os
from shmvec._blocks.env import Env
from shmvec._memory.layout import Layout, mismatch
from shmvec._memory.messages import Phase, Roll
from shmvec._memory.policies import Outlined, Resident
from shmvec._memory.ring import DONE, LOGGED_RECORDS, Ring, selector
from shmvec._memory.track import Decision, Entry, TrackWriter
from shmvec._packing.generators import TORCH

if TYPE_CHECKING:
    from shmvec._blocks.block import Block

_ENDED = selector(DONE)
_HAS_RECORD = [selector(mark) for mark in LOGGED_RECORDS.values()]
_LOST_IN_RESTART = (
    "a worker was replaced, or a spare has taken over, so the state that its copy of the policy "
    "had built up is lost. The new copy starts from the trainer's."
)
_NOT_SAVED = (
    "the workers' copies of the rollout's policy have built up state, which the checkpoint leaves "
    "out. After loading it in a new env, they start from the trainer's copy."
)
_SEEDED_LATE = (
    "the policy imported torch and drew from it in its first call, before shmvec could seed it, "
    "so this rollout won't repeat. Import torch at the top of the policy's module."
)


def decide(policy: Callable[[Any], Any], obs: Any, layout: Layout, count: int) -> Decision:
    """Call the policy and check what it gives: actions, or a tuple of them and a dict of extras."""
    actions, extras = policy(obs), {}
    is_pair = type(actions) is tuple and len(actions) == 2 and isinstance(actions[1], dict)
    if is_pair and not _ends_like(layout.tree, actions[1]):
        actions, extras = actions
    leaves = [actions] if layout.is_array else layout.split(actions, "the policy's actions")
    arrays = [np.array(x) for x in (*leaves, *extras.values())]
    for array, leaf in zip(arrays, layout.leaves):  # noqa: B905
        if array.shape != (count, *leaf.shape) or array.dtype.kind not in "biuf":
            expected = f"numbers of shape {(count, *leaf.shape)}, a row for each observation"
            raise mismatch("the policy's actions", leaf.path, expected, f"shape {array.shape}")
    for name, array in zip(extras, arrays[len(leaves) :]):  # noqa: B905
        if array.shape[:1] != (count,) or array.dtype.hasobject:
            raise mismatch("the policy's extras", (name,), f"{count} rows", f"shape {array.shape}")
    return Decision(arrays, tuple(extras))


def _ends_like(tree: Any, last: dict[Any, Any]) -> bool:
    """Whether a pair that ends in this dict is itself an action."""
    is_pair = type(tree) is tuple and len(tree) == 2 and type(tree[1]) is dict
    return is_pair and tree[1].keys() == last.keys()


def by_row(decision: Decision, layout: Layout) -> Any:
    if layout.is_array:
        return decision.arrays[0]
    return [layout.join(row) for row in zip(*decision.arrays[: len(layout.leaves)], strict=True)]


@contextlib.contextmanager
def loading(block: Block, k: int) -> Iterator[None]:
    """A policy may import torch as it is unpickled, so that falls under `start_timeout`."""
    block.counters.began[Phase.START][k] = perf_counter()
    try:
        yield
    finally:
        block.counters.began[Phase.ROLLOUT][k] = perf_counter()


class Roller:
    """A rollout is the ordinary step again and again, each time copied to the track."""

    def __init__(self, block: Block, ring: Ring, *, counts_memory: bool) -> None:
        self._block = block
        self._ring = ring
        self._rows = rows = ring.spec.span(block.indices)
        self._own = own = slice(rows.start, rows.stop)
        self._records = [ring.records[kind, own] for kind in LOGGED_RECORDS]
        self._finals = [array[own] for array in ring.final]
        self._has_objects = ring.spec.observation.has_objects
        self._resident = Resident(block.serializer, rows.start, block.report.notices)
        self._counts_memory = counts_memory
        self._policy_bytes = 0
        self._track: TrackWriter | None = None
        self._last_spills: dict[int, bytes] = {}
        self._spills: dict[int, bytes] = {}  # Of the current step, which may take several jobs.

    @property
    def own_bytes(self) -> int:
        """The memory that steps would not have taken, which `max_worker_memory` leaves out."""
        return self._policy_bytes + (self._track.written_bytes if self._track else 0)

    def note_checkpoint(self) -> None:
        if not self._resident.is_new:
            self._enter_scope()
            if self._resident.has_state():
                self._block.report.notices["policy not saved"] = _NOT_SAVED

    def roll(self, roll: Roll, unfinished: Sequence[Env] | None, slot: int) -> None:
        """After a failure, the first step may be decided on, and owed only by `unfinished`."""
        has_run = isinstance(roll.policy, Outlined) and (
            roll.policy.was_sent_before or roll.start > 0 or roll.pending is not None
        )
        follows_lost_copy = has_run and self._resident.is_new
        try:
            self._play(roll, unfinished, slot)
        finally:
            self._track = None
            self._resident.note_classes()
        # Nobody can ask the lost copy, but it had state if this one builds up any.
        if follows_lost_copy:
            self._enter_scope()
            if self._resident.has_state():
                self._block.report.notices["policy lost"] = _LOST_IN_RESTART

    def _enter_scope(self) -> None:
        if (scope := self._block.policy_scope) is not None:
            scope.enter()

    def _load(self, roll: Roll) -> Any:
        before = _os.memory_of(os.getpid()) if self._counts_memory else 0
        with loading(self._block, 0):
            self._enter_scope()
            policy = self._resident.update(roll.policy)
            TORCH.catch_up()
        if self._counts_memory:
            self._policy_bytes = max(self._policy_bytes, _os.memory_of(os.getpid()) - before)
        return policy

    def _play(self, roll: Roll, unfinished: Sequence[Env] | None, slot: int) -> None:
        block, ring, own = self._block, self._ring, self._own
        report, actions = block.report, ring.spec.action
        arrays = [array[own] for array in ring.slots[slot]]
        results = [ring.marks[own], ring.rewards[own], ring.reward_vectors[own], *arrays]
        stamp, is_closing = block.counters.began[Phase.ROLLOUT], block.home.is_closing
        if roll.first_slot != slot:
            for array, first in zip(arrays, ring.slots[roll.first_slot], strict=True):
                array[:] = first[own]
        if unfinished is None:
            block.repeat_rebuilt(slot)
        scope = block.policy_scope
        enter_scope = scope.enter if scope else bool
        policy = self._load(roll)
        getattr(policy, "_shmvec_begin", lambda *_: None)(self._rows.start, roll.start)
        self._forms_logged = 0
        track, decision = None, roll.pending
        for step in range(roll.steps - roll.start):
            enter_scope()
            decision = decision or decide(policy, self._observe(arrays), actions, len(self._rows))
            if track is None:
                steps = roll.steps - roll.start
                track = self._track = TrackWriter(block.home.track, steps, results, decision)
                if TORCH.has_drawn_early():
                    report.notices["policy seeded late"] = _SEEDED_LATE
                TORCH.catch_up()
            track.decide(step, decision)
            if unfinished is None:
                block.step_all(slot, by_row(decision, actions))
            else:
                block.step_again(unfinished, by_row(decision, actions), slot)
            if report.spills:
                self._spills.update(report.spills)
                report.spills.clear()
            if report.faults or is_closing():
                report.spills.update(self._spills)
                return
            stamp[0] = perf_counter()  # From here on, the ring's marks may be of a finished step.
            track.finish(step, self._entry(step))
            decision = unfinished = None
        report.spills.update(self._last_spills)  # The ring has the last step, as after any other.

    def _observe(self, arrays: list[Any]) -> Any:
        layout = self._ring.spec.observation
        if layout.is_array:
            return arrays[0].copy()
        objects = list(zip(*self._objects(), strict=True)) if self._has_objects else []
        return layout.merge([array.copy() for array in arrays], objects)

    def _objects(self) -> list[Any]:
        """By row, copies of the leaves that are no arrays, as a step would hand out.

        An env with a scope of its own has its own copy of the user's classes. So its objects are
        pickled in its scope and unpickled in the policy's, which gives them the policy's classes.
        """
        block, width = self._block, self._ring.spec.width
        rows = list(block.out.latest_objects)
        for k, leaves in enumerate(rows):
            if any(type(leaf) is not str for leaf in leaves):
                block.enter_scope(block.indices[k // width])
                pickled = block.serializer.dump(leaves, "an observation", phase="rollout")
                self._enter_scope()
                rows[k] = block.serializer.load(pickled, "an observation")
        return rows

    def _entry(self, step: int) -> Entry | None:
        out, forms = self._block.out, self._block.report.forms
        marks = out.marks.tobytes()
        if marks == out.no_marks and not self._has_objects:
            return None
        records = []
        for table, has_one, writer in zip(self._records, _HAS_RECORD, out.logged):  # noqa: B905
            chosen, used = marks.translate(has_one), table[:, : writer.longest]
            records.append(_rows(used, chosen) if 1 in chosen else b"")
        ended = marks.translate(_ENDED)
        finals = [_rows(array, ended) for array in self._finals] if 1 in ended else []
        objects = None
        if self._has_objects:
            objects = self._block.serializer.dump_result(out.latest_objects, "observation")
        new_forms, self._forms_logged = forms[self._forms_logged :], len(forms)
        self._last_spills, self._spills = self._spills, {}
        return Entry(step, records, finals, self._last_spills, new_forms, objects)


def _rows(array: Any, chosen: bytes) -> bytes:
    data: bytes = (array[np.frombuffer(chosen, bool)] if 0 in chosen else array).tobytes()
    return data
