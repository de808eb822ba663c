"""A policy on its way to the workers, and their copy of it."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import pickle
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmvec._memory.serial import Parcel, Serializer, comes_with_policies
from shmvec._rollout import imported
from shmvec._rollout.parts import (
    Bundle,
    Outline,
    Part,
    Slot,
    branch,
    checksum,
    delete_slot,
    describe_constant,
    is_generator,
    members_of,
    set_slot,
    slots_of,
    with_members,
)
from shmvec.errors import SerializationError

_RECENT_POLICIES = 8  # Policies that allow no weak reference are kept alive, up to this many.


@dataclasses.dataclass
class Weighted(Parcel):
    """A pickle, with its numpy arrays apart."""

    skeleton: bytes
    weights: list[bytes]

    @classmethod
    def seal(cls, policy: Any, serializer: Serializer, met: Any = None) -> Weighted:
        buffers: list[pickle.PickleBuffer] = []
        skeleton = serializer.dump(
            policy, "the policy", phase="rollout", apart=buffers.append, met=met
        )
        return cls(skeleton, [buffer.raw().tobytes() for buffer in buffers])

    def open(self, what: str) -> Any:
        buffers = list(map(bytearray, self.weights))
        return Serializer.load(self.skeleton, what, buffers=buffers, is_policy=True)


class Deep(Parcel):
    """For `workers=0`: each use gets a copy, as it does in a worker."""

    def open(self, what: str) -> Any:
        return copy.deepcopy(self._content)


@dataclasses.dataclass
class Outlined(Parcel):
    """A rollout's policy, with the outline by which a worker finds what the trainer has changed."""

    pickled_policy: Weighted
    root: Any
    holders: dict[int, dict[Slot, Any]]
    kept: set[int]
    """The tokens of all parts that may come again, also with other policies."""
    was_sent_before: bool
    """Whether a part of this policy was sent before, so that workers may hold state in it."""
    hides_generator: bool
    """It has a generator inside a leaf, where workers can't give it a stream of their own."""
    left_behind: dict[imported.Variable, int]
    """The digests of the variables that its code finds in imported modules."""


class Sender:
    """The trainer's side. It gives an object the same token in each rollout.

    So what counts is identity, as with `workers=0`: a new policy starts anew even if it equals the
    last one, and an object keeps its state even if a new lambda or method leads to it.
    """

    def __init__(self, serializer: Serializer) -> None:
        self._serializer = serializer
        self._tokens = itertools.count()
        self._sent: dict[int, _Sent] = {}  # By the id of the policy's owner, oldest first.

    def seal(self, policy: Any) -> Parcel:
        if hasattr(policy, "_shmvec_begin"):  # SB3's actors are new each time, and seed themselves.
            return Weighted.seal(policy, self._serializer)
        met: dict[int, tuple[int, Any]] = {}
        pickled = Weighted.seal(policy, self._serializer, met)
        known = {
            key: token
            for sent in self._sent.values()
            for key, (token, reference) in sent.parts.items()
            if reference() is not None
        }
        outline = Outline(self._serializer, met, lambda x: known.get(id(x), next(self._tokens)))
        root = outline.describe(policy)
        self._remember(getattr(policy, "__self__", policy), outline)
        return Outlined(
            pickled,
            root,
            outline.holders,
            kept={token for sent in self._sent.values() for token, _ in sent.parts.values()},
            was_sent_before=not outline.holders.keys().isdisjoint(known.values()),
            hides_generator=any(
                map(is_generator, (x for key, (_, x) in met.items() if key not in outline.objects))
            ),
            left_behind=imported.digests(x for _, x in met.values()),
        )

    def _remember(self, owner: Any, outline: Outline) -> None:
        """Forget the policies that are gone, so that the workers can drop their copies."""
        recent = list(self._sent)[-_RECENT_POLICIES:]
        sent = {
            key: x
            for key, x in self._sent.items()
            if key != id(owner)
            and x.owner() is not None
            and (isinstance(x.owner, weakref.ref) or key in recent)
        }
        parts = {key: (part.token, _reference(x)) for key, (part, x) in outline.objects.items()}
        self._sent = {**sent, id(owner): _Sent(_reference(owner), parts)}


class _Sent(NamedTuple):
    owner: Callable[[], Any]
    parts: dict[int, tuple[int, Callable[[], Any]]]
    """By id, each one's token and a reference to it."""


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:  # It has to be kept alive, or another object could get its id.
        return lambda: value


@dataclasses.dataclass
class _Twin:
    """A worker's copy of one part."""

    value: Any
    sent: Any
    """What the trainer last said of it: a holder's slots, or a leaf's checksum."""
    arrived: Any = None
    """A leaf's checksum here, before the policy ran."""


class Resident:
    """The worker's side. It keeps its copy of a policy, and takes over the trainer's changes."""

    def __init__(self, serializer: Serializer, first_row: int, notices: dict[str, str]) -> None:
        self._serializer = serializer
        self._first_row = first_row
        self._notices = notices
        self._imported = imported.Comparison(notices)
        self._twins: dict[int, _Twin] = {}
        self._latest: Outlined | None = None
        self._policy: Any = None
        self._class_slots: dict[type, dict[Slot, Any]] = {}

    @property
    def is_new(self) -> bool:
        return not self._twins

    def update(self, parcel: Parcel) -> Any:
        if not isinstance(parcel, Outlined):
            return parcel.open("the policy")
        latest, self._latest = self._latest, None
        for kind, slots in self._class_slots.items():
            for slot, value in slots.items():
                set_slot(kind, slot, value)
        if latest is None or (latest.root, latest.holders) != (parcel.root, parcel.holders):
            self._twins = {token: x for token, x in self._twins.items() if token in parcel.kept}
            self._holders = dict(parcel.holders)  # Those that are yet to be merged.
            self._policy = self._merge(parcel.pickled_policy.open("the policy"), parcel.root)
        self._imported.check(parcel.left_behind)
        self._latest = dataclasses.replace(parcel, pickled_policy=Weighted(b"", []))
        return self._policy

    def note_classes(self) -> None:
        """After a rollout. Unpickling any policy sets its classes' attributes again, also for
        `evaluate`, so the next `update` has to put these back.
        """
        classes = [x.value for x in self._twins.values() if isinstance(x.value, type)]
        self._class_slots = {x: slots_of(x) for x in classes if comes_with_policies(x)}

    def _merge(self, fresh: Any, description: Any) -> Any:
        """Return what stands here for `fresh`, which is a new copy of a value of the trainer's."""
        if isinstance(description, Bundle):
            pairs = zip(members_of(fresh) or (), description.members, strict=True)
            return with_members(fresh, [self._merge(*pair) for pair in pairs])
        if not isinstance(description, Part):
            return fresh
        if description.checksum is not None:
            return self._merge_leaf(fresh, description)
        if isinstance(fresh, type) and not comes_with_policies(fresh):
            return fresh  # It is an env's, and unpickling has left it as it was.
        twin = self._twins.get(description.token)
        if twin is None or not isinstance(twin.sent, dict):  # A container may have been a leaf.
            if twin is not None:
                self._note_replacement(twin)
            twin = self._twins[description.token] = _Twin(fresh, {})
        if (slots := self._holders.pop(description.token, None)) is not None:
            self._merge_holder(twin, fresh, slots)
        return twin.value

    def _merge_holder(self, twin: _Twin, fresh: Any, slots: dict[Slot, Any]) -> None:
        holder, before, theirs = twin.value, twin.sent, slots_of(fresh)
        merged = {x: self._merge(theirs[x], slots[x]) for x in slots if x in theirs}
        twin.sent = slots
        if isinstance(holder, list) and not len(holder) == len(before) == len(slots):
            if slots != before:  # Positions mean nothing once the lengths differ.
                holder[:] = [merged.get(slot, x) for slot, x in theirs.items()]
            return
        kept = self._class_slots.get(holder, {}) if isinstance(holder, type) else {}
        for slot, value in merged.items():
            if slots[slot] != before.get(slot):
                set_slot(holder, slot, value)
            elif slot in kept:
                set_slot(holder, slot, kept[slot])
        for slot in before.keys() - slots.keys():
            if slot in slots_of(holder):
                delete_slot(holder, slot)

    def _merge_leaf(self, fresh: Any, part: Part) -> Any:
        twin = self._twins.get(part.token)
        if twin is not None and twin.sent == part.checksum:
            return twin.value
        if is_generator(fresh):
            # If the trainer has drawn from it too, its next numbers have been used here already.
            if self._first_row or twin is not None:
                branch(fresh, self._first_row)
        elif twin is not None and _can_overwrite(twin.value, fresh):
            twin.value[...] = fresh  # The policy may have made views of it.
            fresh = twin.value
        elif twin is not None and not hasattr(fresh, "shape"):  # An array is meant to be one part.
            self._note_replacement(twin)
        is_array = isinstance(part.checksum, tuple)  # Its checksum is the same in any process.
        arrived = part.checksum if is_array and not is_generator(fresh) else self._checksum(fresh)
        self._twins[part.token] = _Twin(fresh, part.checksum, arrived)
        return fresh

    def _note_replacement(self, twin: _Twin) -> None:
        if self._has_changed(twin):
            self._notices["policy replaced"] = (
                f"a {type(twin.value).__name__} in the policy has changed both in the trainer and "
                "in a worker. shmvec can't merge such an object, so the worker's changes are lost. "
                "Keep what the policy builds up in an attribute of an ordinary object."
            )

    def _checksum(self, leaf: Any) -> Any:
        try:
            return checksum(leaf, self._serializer)
        except SerializationError:  # The policy has put something there that can't be pickled.
            return None

    def has_state(self) -> bool:
        """Whether a policy has changed anything in its copy, which the trainer's copy lacks."""
        return any(map(self._has_changed, self._twins.values()))

    def _has_changed(self, twin: _Twin) -> bool:
        if not isinstance(twin.sent, dict):
            return bool(self._checksum(twin.value) != twin.arrived)
        slots = slots_of(twin.value)
        if not all(self._is_as_sent(slots.get(slot), x) for slot, x in twin.sent.items()):
            return True
        has_more = any(how in ("item", "attribute") for how, _ in slots.keys() - twin.sent.keys())
        # torch's own modules add caches as they are unpickled.
        return has_more and not type(twin.value).__module__.startswith("torch.")

    def _is_as_sent(self, value: Any, description: Any) -> bool:
        if isinstance(description, Bundle):
            members = members_of(value) or ()
            is_as_long = len(members) == len(description.members)
            return is_as_long and all(map(self._is_as_sent, members, description.members))
        if isinstance(description, Part):
            twin = self._twins.get(description.token)
            return twin is None or twin.value is value
        return bool(describe_constant(value) == description)


def _can_overwrite(old: Any, new: Any) -> bool:
    are_arrays = type(old) is type(new) is np.ndarray
    return are_arrays and (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable
