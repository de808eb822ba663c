"""Which slot of the ring a step writes to, and how its observations reach the caller."""

from __future__ import annotations

import os
import weakref
from typing import Any

from shmvec._transport.layout import Array
from shmvec._transport.ring import Ring

_LEND_FROM_BYTES = 48 * 1024  # Below this, a copy costs less than making views.
_LENDABLE_SLOTS = 4


class Copied:
    """One slot, copied out."""

    count = 1

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def choose(self) -> int:
        return 0

    def hand_out(self, slot: int) -> list[Array]:
        return [array.copy() for array in self._ring.slots[slot]]


class Reused(Copied):
    """`copy=False`. Two slots take turns, as SB3 reads an observation after the next step."""

    count = 2
    _slot = 0

    def choose(self) -> int:
        self._slot ^= 1
        return self._slot

    def hand_out(self, slot: int) -> list[Array]:
        return [array[...] for array in self._ring.slots[slot]]


class Lent(Copied):
    """A slot is handed out as a view, and not written again while anything refers to it.

    Every view that numpy or torch derives keeps the root array alive, so a weak reference to the
    root tells. When all are held, slot 0 is used and copied.
    """

    count = 1 + _LENDABLE_SLOTS

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        self._loans: dict[int, Any] = {slot: lambda: None for slot in range(1, self.count)}
        _lenders.add(self)

    def choose(self) -> int:
        for slot, loan in self._loans.items():
            if loan() is None:
                return slot
        return 0

    def hand_out(self, slot: int) -> list[Array]:
        if not slot:
            return super().hand_out(slot)
        root, arrays = self._ring.fresh_views(slot)
        self._loans[slot] = weakref.ref(root)
        return arrays

    def write_off_loans(self) -> None:
        """A forked child shares the memory of the arrays that it inherits, and may keep them."""
        self._loans = {slot: loan for slot, loan in self._loans.items() if loan() is None}


_lenders: weakref.WeakSet[Lent] = weakref.WeakSet()


def _before_fork() -> None:
    for lender in list(_lenders):
        lender.write_off_loans()


os.register_at_fork(before=_before_fork)


def policies(slot_bytes: int, *, copy: bool) -> list[type[Copied]]:
    """Best first. The later ones need less memory."""
    if not copy:
        return [Reused, Copied]
    return [Lent, Copied] if slot_bytes >= _LEND_FROM_BYTES else [Copied]
