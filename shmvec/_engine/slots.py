"""Which slot of the ring a step writes to, and how its observations reach the caller."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import numpy as np

from shmvec import _os
from shmvec._memory.layout import Array
from shmvec._memory.ring import Ring

_LEND_FROM_BYTES = 48 * 1024  # Below this, a copy costs less than making views.
_LENDABLE_SLOTS = 4

_Loans = dict[int, Any]
"""By slot, a weak reference to the root of the views that were handed out."""


class Copied:
    """One slot, copied out."""

    count = 1

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def choose(self) -> int:
        return 0

    def scratch(self) -> int:
        """A slot of which the caller has no view."""
        return self.choose()

    def hand_out(self, slot: int) -> list[Array]:
        return list(map(np.ndarray.copy, self._ring.slots[slot]))


class Reused(Copied):
    """`copy=False`. Two slots take turns, as SB3 reads an observation after the next step."""

    count = 3

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        self._next = 1
        self._views = [ring.fresh_views(slot) for slot in (0, 1)]
        _note_loans(ring, {slot: weakref.ref(root) for slot, (root, _) in enumerate(self._views)})

    def choose(self) -> int:
        return self._next

    def scratch(self) -> int:
        return 2

    def hand_out(self, slot: int) -> list[Array]:
        self._next = slot ^ 1
        return [array[...] for array in self._views[slot][1]]


class Lent(Copied):
    """A slot is handed out as a view, and not written again while anything refers to it.

    Every view that numpy or torch derives keeps the root array alive, so a weak reference to the
    root tells. When all are held, slot 0 is used and copied.
    """

    count = 1 + _LENDABLE_SLOTS

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        self._loans: _Loans = {slot: lambda: None for slot in range(1, self.count)}
        _note_loans(ring, self._loans)

    def choose(self) -> int:
        for slot, loan in self._loans.items():
            if loan() is None:
                return slot
        return 0

    def hand_out(self, slot: int) -> list[Array]:
        if not slot or self._loans[slot]() is not None:  # The latter after an interrupt.
            return super().hand_out(slot)
        root, arrays = self._ring.fresh_views(slot)
        self._loans[slot] = weakref.ref(root)
        return arrays


def policies(slot_bytes: int, *, copy: bool) -> list[type[Copied]]:
    """Best first. The later ones need less memory."""
    if not copy:
        return [Reused, Copied]
    return [Lent, Copied] if slot_bytes >= _LEND_FROM_BYTES else [Copied]


# A fork would share the views with its parent. It gets memory of its own in their place instead,
# with what they held at the fork, as it does for any other array. This outlasts `close()`.
_lenders: dict[int, tuple[weakref.ref[Array], _Loans]] = {}
_snapshots: list[tuple[Array, list[tuple[Array, Array]]]] = []


def _note_loans(ring: Ring, loans: _Loans) -> None:
    key = id(ring.memory)
    _lenders[key] = weakref.ref(ring.memory, functools.partial(_lenders.pop, key)), loans


def _before_fork() -> None:
    for reference, loans in list(_lenders.values()):
        roots = [root for loan in list(loans.values()) if (root := loan()) is not None]
        if (memory := reference()) is not None and roots:
            _snapshots.append((memory, [(root, root.copy()) for root in roots]))


def _in_fork() -> None:
    for memory, copies in _snapshots:
        _os.make_private(memory)
        for root, copy in copies:
            root[:] = copy
    _snapshots.clear()
    _lenders.clear()


_os.around_forks(before=_before_fork, after_in_parent=_snapshots.clear, after_in_child=_in_fork)
