"""Running a policy where the envs are, for a whole rollout."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, cast

import numpy as np

from shmvec import _os
from shmvec._foreign.cloudpickle import new_classes
from shmvec._isolation.generators import TORCH
from shmvec._rollout import policies
from shmvec._rollout.keywords import KeywordReader
from shmvec._rollout.log import LogWriter, PolicyOutput, RolloutLog, StepRecords
from shmvec._types import Array, Policy
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Answers, Order, Outcome
from shmvec._wire.layout import Layout, each_array, mismatch
from shmvec._wire.ring import DONE, LOGGED_RECORDS, selector
from shmvec._wire.serial import Parcel
from shmvec._worker.block import Block
from shmvec._worker.env import HostedEnv

_ENDED = selector(DONE)
_HAS_RECORD = [selector(mark) for mark in LOGGED_RECORDS.values()]
CHANGED_ITSELF = -1
"""A block answers under this key if its copy of the policy has changed itself."""
_SEEDED_LATE = (
    "the policy imported torch and drew from it in its first call, before shmvec could seed it, "
    "so this rollout won't repeat. Import torch at the top of the policy's module."
)


def decide(
    policy: Policy, obs: object, layout: Layout, count: int, **keywords: object
) -> PolicyOutput:
    """Call the policy and check what it gives: actions, or a tuple of them and a dict of extras."""
    actions, extras = policy(obs, **keywords), {}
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
    return PolicyOutput(arrays, tuple(extras))


def decide_for_real_rows(
    padding: int, policy: Policy, obs: object, layout: Layout, count: int, **keywords: object
) -> PolicyOutput:
    """Hide the last `padding` rows from the policy, and give them zeros as actions and extras."""
    if not padding:
        return decide(policy, obs, layout, count, **keywords)
    real_obs = each_array(lambda x: x[:-padding], obs)
    real = decide(policy, real_obs, layout, count - padding, **keywords)
    arrays = [np.concatenate([x, np.zeros((padding, *x.shape[1:]), x.dtype)]) for x in real.arrays]
    return PolicyOutput(arrays, real.names)


def _ends_like(tree: Any, last: dict[object, object]) -> bool:
    """Whether the action space is itself a pair that ends in a dict with these keys."""
    is_pair = type(tree) is tuple and len(tree) == 2 and type(tree[1]) is dict
    return is_pair and tree[1].keys() == last.keys()


def by_row(decision: PolicyOutput, layout: Layout) -> Any:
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roll(Order):
    """Have each worker run a policy on its envs for so many steps. The answers are their logs."""

    phase = Phase.ROLLOUT
    has_answers = True
    is_collective = True

    policy: Parcel
    keywords: dict[str, bool]
    """The policy's `starts` and `masks`, as `keywords_of` returns them."""
    steps: int
    first_slot: int
    """The slot of the ring that has the latest observations."""
    start: int = 0
    """After a failure, the step to go on from. Only `envs` still have to take that one."""
    pending: PolicyOutput | None = None
    """The actions for that step, if the policy had chosen them before the failure."""

    def run(self, block: Block) -> None:
        unfinished = None if self.envs is None else block.chosen(self.envs)
        with block.calling(block.indices.start, self.phase):
            Roller.of(block).roll(self, unfinished, self.slot)

    def read_output(self, file: _os.SharedFile) -> RolloutLog | None:
        return RolloutLog.read(file)

    def clear_output(self, file: _os.SharedFile) -> None:
        RolloutLog.clear(file)

    def answers(self, block: range, outcome: Outcome) -> Answers:
        log: RolloutLog | None = outcome.output
        logs = {(block, self.start): log} if log is not None and log.steps else {}
        return {**logs, **super().answers(block, outcome)}

    def last_rows(self, outcome: Outcome) -> tuple[list[Array], bytes | None] | None:
        log: RolloutLog | None = outcome.output
        if log is None or not log.steps:
            return None
        marks, _, _, *arrays = (column[-1] for column in log.results)
        return [marks, *arrays], log.last_objects()

    def rest(self, envs: list[int], outcome: Outcome) -> Roll:
        rest = self.replace(envs=None if outcome.needs_new_process else envs, first_slot=self.slot)
        if (log := outcome.output) is not None:
            rest = rest.replace(start=self.start + log.steps, pending=log.pending)
        # If the failure came before the policy had decided, no env has taken that step yet.
        return rest.replace(envs=None) if rest.pending is None else rest

    def in_first_slot(self) -> Roll:
        return self.replace(slot=0, first_slot=0)


class Roller:
    """A rollout is the ordinary step again and again, each time copied to the log."""

    @classmethod
    def of(cls, block: Block) -> Roller:
        """Return the block's roller, and make it if this is the first rollout."""
        if cls not in block.features:
            block.features[cls] = cls(block)
        roller: Roller = block.features[cls]
        return roller

    def __init__(self, block: Block) -> None:
        self._block = block
        self._ring = ring = block.ring
        block.exempt_bytes = self._own_bytes
        self._rows = rows = ring.spec.span(block.indices)
        self._own = own = slice(rows.start, rows.stop)
        self._records = [ring.records[kind, own] for kind in LOGGED_RECORDS]
        self._finals = [array[own] for array in ring.final]
        self._has_objects = ring.spec.observation.has_objects
        self._counts_memory = block.spec.max_memory is not None
        self._policy_bytes = 0
        self._log: LogWriter | None = None
        self._last_spills: dict[int, bytes] = {}
        self._spills: dict[int, bytes] = {}  # Of the current step, which may take several jobs.

    def _own_bytes(self) -> int:
        """The memory that steps would not have taken, which `max_worker_memory` leaves out."""
        return self._policy_bytes + (self._log.written_bytes if self._log else 0)

    def roll(self, roll: Roll, unfinished: Sequence[HostedEnv] | None, slot: int) -> None:
        """Play the rollout. After a failure, only the envs in `unfinished` take its first step."""
        block, policy = self._block, self._load(roll)
        is_copy = isinstance(roll.policy, policies.PickledPolicy) and not policies.is_shmvecs(
            policy
        )
        before = self._checksum(policy) if is_copy else None
        try:
            self._play(roll, policy, unfinished, slot)
        finally:
            self._log = None
            block.out.info_keys = None
        self._enter_scope()
        if is_copy and self._checksum(policy) != before:
            block.reply.answers[CHANGED_ITSELF] = b""

    def _checksum(self, policy: Policy) -> int:
        with loading(self._block, 0):
            return policies.checksum(policy, self._block.serializer)

    def _enter_scope(self) -> None:
        if (scope := self._block.sharing.policy_scope) is not None:
            scope.enter()

    def _load(self, roll: Roll) -> Policy:
        before = _os.memory_of(os.getpid()) if self._counts_memory else 0
        with loading(self._block, 0):
            self._enter_scope()
            with new_classes():
                policy = roll.policy.open("the policy")
            TORCH.catch_up()
        if self._counts_memory:
            self._policy_bytes = max(self._policy_bytes, _os.memory_of(os.getpid()) - before)
        return cast("Policy", policy)

    def _play(
        self, roll: Roll, policy: Policy, unfinished: Sequence[HostedEnv] | None, slot: int
    ) -> None:
        block, ring, own = self._block, self._ring, self._own
        reply, actions = block.reply, ring.spec.action
        arrays = [array[own] for array in ring.slots[slot]]
        results = [ring.marks[own], ring.rewards[own], ring.reward_vectors[own], *arrays]
        stamp, should_stop = block.counters.began[Phase.ROLLOUT], block.host.should_stop
        if roll.first_slot != slot:
            for array, first in zip(arrays, ring.slots[roll.first_slot], strict=True):
                array[:] = first[own]
        if unfinished is None:
            self._show_lost_observations(slot)
        scope = block.sharing.policy_scope
        enter_scope = scope.enter if scope else bool
        enter_scope()
        getattr(policy, "_shmvec_begin", lambda *_: None)(self._rows.start, roll.start)
        block.out.info_keys = getattr(policy, "_shmvec_info_keys", None)
        choose = functools.partial(decide_for_real_rows, block.padding) if block.padding else decide
        self._forms_logged = 0
        reader = KeywordReader(block, roll.keywords) if roll.keywords else None
        log, decision = None, roll.pending
        for step in range(roll.steps - roll.start):
            if decision is None:
                if (keywords := reader.read() if reader else {}) is None:
                    break
                enter_scope()
                obs = self._observe(arrays)
                decision = choose(policy, obs, actions, len(self._rows), **keywords)
            if log is None:
                steps = roll.steps - roll.start
                log = self._log = LogWriter(block.host.output_file, steps, results, decision)
                if TORCH.has_drawn_early():
                    reply.notices["policy seeded late"] = _SEEDED_LATE
                TORCH.catch_up()
            log.decide(step, decision)
            if unfinished is None:
                block.step_all(slot, by_row(decision, actions))
            else:
                block.step_again(unfinished, by_row(decision, actions), slot)
            if reply.spills:
                self._spills.update(reply.spills)
                reply.spills.clear()
            if reply.faults or should_stop():
                reply.spills.update(self._spills)
                return
            stamp[0] = perf_counter()  # From here on, the ring's marks may be of a finished step.
            log.finish(step, self._entry(step))
            decision = unfinished = None
        reply.spills.update(self._last_spills)  # The ring has the last step, as after any other.

    def _show_lost_observations(self, slot: int) -> None:
        """Put the last observations of the envs that were lost where the policy looks."""
        block = self._block
        for env in block.chosen(None):
            block.sharing.enter(env.index)
            if env.build is not None:
                block.store_as_untouched(env, slot)
            elif block.spec.batched:  # Compiled lanes are reset as soon as they are rebuilt.
                block.store_latest(env, slot)

    def _observe(self, arrays: list[Array]) -> object:
        layout = self._ring.spec.observation
        if layout.is_array:
            return arrays[0].copy()
        latest = self._block.out.latest_objects if self._has_objects else ()
        objects = list(zip(*copy.deepcopy(latest), strict=True))
        return layout.merge([array.copy() for array in arrays], objects)

    def _entry(self, step: int) -> StepRecords | None:
        out, forms = self._block.out, self._block.reply.forms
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
        return StepRecords(step, records, finals, self._last_spills, new_forms, objects)


def _rows(array: Array, chosen: bytes) -> bytes:
    data: bytes = (array[np.frombuffer(chosen, bool)] if 0 in chosen else array).tobytes()
    return data
