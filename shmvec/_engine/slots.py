"""Which slot of the ring a step writes to, and how its observations reach the caller."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import numpy as np

from shmvec import _os
from shmvec._types import Array
from shmvec._wire.ring import Ring

_LEND_FROM_BYTES = 48 * 1024  # Below this, a copy costs less than making views.
_LENDABLE_SLOTS = 4

_Loans = dict[int, Callable[[], Array | None]]
"""A weak reference for each slot, to the array that all the views handed out are based on."""


class Copied:
    """Uses one slot, and gives the caller a copy of it. The other policies build on this one."""

    count = 1

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def choose(self) -> int:
        """Return the slot that the next step writes to."""
        return 0

    def scratch(self) -> int:
        """Return a slot of which the caller has no view."""
        return self.choose()

    def hand_out(self, slot: int) -> list[Array]:
        return list(map(np.ndarray.copy, self._ring.slots[slot]))


class Reused(Copied):
    """Hands out views, for `copy=False`.

    Two slots take turns, because SB3 still reads an observation after the next step.
    """

    count = 3

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        self._next = 1
        self._views = [ring.fresh_views(slot) for slot in (0, 1)]
        _register_loans(
            ring, {slot: weakref.ref(root) for slot, (root, _) in enumerate(self._views)}
        )

    def choose(self) -> int:
        return self._next

    def scratch(self) -> int:
        return 2

    def hand_out(self, slot: int) -> list[Array]:
        self._next = slot ^ 1
        return [array[...] for array in self._views[slot][1]]


class Lent(Copied):
    """Hands out a slot as a view, and doesn't write to it again while anything refers to it.

    Every view that numpy or torch derives keeps the root array alive, so a weak reference to the
    root shows whether the slot is free. When no slot is free, slot 0 is used and copied.
    """

    count = 1 + _LENDABLE_SLOTS

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        self._loans: _Loans = {slot: lambda: None for slot in range(1, self.count)}
        _register_loans(ring, self._loans)

    def choose(self) -> int:
        for slot, loan in self._loans.items():
            if loan() is None:
                return slot
        return 0

    def hand_out(self, slot: int) -> list[Array]:
        # A slot is already on loan if Ctrl-C interrupted an earlier call that handed it out.
        if not slot or self._loans[slot]() is not None:
            return super().hand_out(slot)
        root, arrays = self._ring.fresh_views(slot)
        self._loans[slot] = weakref.ref(root)
        return arrays


def policies(slot_bytes: int, *, copy: bool) -> list[type[Copied]]:
    """Return the policies that may be used, fastest first. The later ones need less memory."""
    if not copy:
        return [Reused, Copied]
    return [Lent, Copied] if slot_bytes >= _LEND_FROM_BYTES else [Copied]


# A forked child would share the views' memory with its parent, unlike any ordinary array. So the
# hooks below give the child private memory, with the contents that the views had at the fork. The
# state is global because views may outlive `close()`.
_lenders: dict[int, tuple[weakref.ref[Array], _Loans]] = {}
_snapshots: list[tuple[Array, list[tuple[Array, Array]]]] = []


def _register_loans(ring: Ring, loans: _Loans) -> None:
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
