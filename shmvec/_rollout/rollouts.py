"""The trainer's side of a rollout: asking for a rollout, and taking its result."""

from __future__ import annotations

import numbers

from shmvec import _os
from shmvec._engine.batch import InfosOf
from shmvec._engine.session import Session
from shmvec._rollout import lockstep, policies
from shmvec._rollout.frames import Frames
from shmvec._rollout.keywords import keywords_of
from shmvec._rollout.playing import CHANGED_ITSELF, Roll
from shmvec._rollout.result import Lazy, Played, Rollout
from shmvec._types import Policy
from shmvec._wire.ring import (
    ACTION_ITEM_BYTES,
    TERMINATED,
    TRUNCATED,
)
from shmvec._wire.serial import Parcel
from shmvec.errors import ShmVecError

_SURE_TO_FIT = 16 << 20  # Up to this, free memory isn't looked up, which takes a millisecond.
_CHANGED_ITSELF = (
    "the policy has changed itself in a worker, in a way that shmvec couldn't tell from its code. "
    "Your own object lacks that change, so this rollout is dropped. From now on the policy runs in "
    "the trainer: reset the envs, and call rollout() again."
)


def check_request(policy: object, steps: object, step_bytes: int) -> None:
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
    """A rollout that is under way. Making one sends it, or plays it if the policy has to stay."""

    def __init__(self, session: Session, policy: Policy, steps: int, infos_of: InfosOf) -> None:
        """`infos_of` puts the infos of a step into the face's own form."""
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
        self._infos_of = infos_of
        self._stateful = session.features.setdefault(SentRollout, set())
        self._identity = _identity_of(policy)
        self._first_arrays = [array.copy() for array in results.ring.slots[first_slot]]
        self._first_objects = results.objects(results.all_rows)
        self._order: Roll | None = None
        if (parcel := self._seal(session, policy)) is None:
            objects = list(zip(*self._first_objects, strict=True))
            first_obs = spec.observation.merge(self._first_arrays, objects)
            self._played = lockstep.play(session, policy, int(steps), first_obs, infos_of)
            return
        self._order = Roll(
            policy=parcel,
            keywords=keywords_of(policy),
            steps=int(steps),
            first_slot=first_slot,
            slot=session.slots.choose(),
        )
        scheduler.submit(self._order)

    def _seal(self, session: Session, policy: Policy) -> Parcel | None:
        """Return None if the policy has to run in the trainer."""
        if session.options.workers == 0:
            return Parcel(policy)
        if policies.is_shmvecs(policy):
            return policies.seal(policy, session.serializer)
        # In a worker, observations that are objects would be of the env's classes.
        has_objects = any(type(x) is not str for row in self._first_objects for x in row)
        if has_objects or self._identity in self._stateful:
            return None
        return policies.seal_if_stateless(policy, session.serializer)

    @property
    def is_latest(self) -> bool:
        """Whether no other order has taken its place."""
        return self._order is None or self._scheduler.is_latest(self._order)

    def take(self) -> Played:
        """Wait for the workers, and put their logs together."""
        if self._order is None:
            return self._played
        results, spec, steps = self._results, self._results.ring.spec, self._order.steps
        self._scheduler.wait()
        if (logs := self._scheduler.take_answers()) is None:
            raise ShmVecError("the rollout was interrupted")
        if logs.pop(CHANGED_ITSELF, None) is not None:
            self._stateful.add(self._identity)
            raise ShmVecError(_CHANGED_ITSELF)
        frames = Frames(spec, results.records, steps, self._first_arrays, logs)
        count, infos_of = len(spec.action.leaves), self._infos_of
        result = Rollout(
            obs=spec.observation.merge(frames.obs, frames.objects(self._first_objects)),
            actions=spec.action.join(frames.decisions[:count]),
            rewards=results.choose_rewards(frames.marks, frames.rewards, frames.reward_vectors),
            terminated=frames.marks & TERMINATED != 0,
            truncated=frames.marks & TRUNCATED != 0,
            infos=Lazy(lambda step: infos_of(frames.batch(step)), steps),
            extras=dict(zip(frames.names, frames.decisions[count:], strict=True)),
        )
        return Played(result, frames.last_reset_infos)


def _identity_of(policy: Policy) -> object:
    """Return what policies of the same kind have in common: their code, or their class."""
    inner = getattr(policy, "func", policy)
    return getattr(inner, "__code__", type(inner))
