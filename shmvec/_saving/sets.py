"""Saving the order of a set, which a pickle loses.

The order follows from where the members lie in the set's hash table, and that follows from all that
was ever added or removed. Python has no call that reads or sets it, so this goes to the memory.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Set as AbstractSet
from typing import Any, cast

from shmvec import _os

_SIZE_T: Any = "n"
_WORD = struct.calcsize(_SIZE_T)
# These are the words of a set that follow the header of every object.
_FILL, _USED, _MASK, _TABLE, _HASH, _FINGER, _SMALL_TABLE = range(7)
_SMALLEST = 8
_WORDS = _SMALL_TABLE + 2 * _SMALLEST
_REMOVED = -1  # This is the hash in a slot whose member has been removed.
_Set = AbstractSet[object]
Layout = tuple[int, int, list[int], list[int], list[object], list[int]]
"""The table's size, where `pop` goes on, the slots of removed members, and then the members with
their slots before them and their hashes after them."""


def _words(members: _Set) -> memoryview:
    return cast(
        "memoryview",
        _os.memory_at(id(members) + object.__basicsize__, _WORDS * _WORD).cast(_SIZE_T),
    )


def _table(members: _Set) -> tuple[memoryview, memoryview]:
    """Return the address and the hash in each slot."""
    words = _words(members)
    table = _os.memory_at(words[_TABLE], (words[_MASK] + 1) * 2 * _WORD).cast(_SIZE_T)
    return table[::2], table[1::2]


@functools.cache
def _mark_of_removal() -> int:
    """Return the address that Python leaves in the slot of a removed member."""
    probe = {1, 2}
    probe.remove(1)
    words = _words(probe)
    small_table = id(probe) + object.__basicsize__ + _SMALL_TABLE * _WORD
    if words[:_HASH].tolist() != [2, 1, _SMALLEST - 1, small_table] or _table(probe)[1][1] != -1:
        raise TypeError("it holds a set, and shmvec can't save the order of sets on this Python")
    return _table(probe)[0][1]


def layout_of(members: _Set) -> Layout:
    removal = _mark_of_removal()
    addresses, hashes = (x.tolist() for x in _table(members))
    removed = [slot for slot, x in enumerate(addresses) if x == removal]
    slots = [slot for slot, x in enumerate(addresses) if x and x != removal]
    finger = _words(members)[_FINGER]
    return len(addresses), finger, removed, slots, list(members), [hashes[x] for x in slots]


def lay_out(loaded: _Set | None, layout: Layout) -> None:
    """Give a loaded set the table that it was saved with.

    Members that have other hashes now, as strings have in each run of Python, have no order that
    a run could repeat. Such a set is left as it is.
    """
    size, finger, removed, slots, members, saved_hashes = layout
    if loaded is None or list(map(hash, members)) != saved_hashes or len(members) != len(loaded):
        return
    removal = _mark_of_removal()
    # Filling a set from a dict makes room for twice its items at once.
    new: set[object] = set(dict.fromkeys(range(size // 2 - 1))) if size > _SMALLEST else set()
    for number in list(new):
        new.remove(number)
    addresses, hashes = _table(new)
    if len(addresses) != size:
        raise TypeError("shmvec can't restore the order of a set on this Python")
    empty = memoryview(bytes(size * _WORD)).cast(_SIZE_T)
    addresses[:] = hashes[:] = empty
    _words(new)[_FILL] = 0
    for member in members:  # The set now holds a reference to each. They only change places below.
        new.add(member)
    addresses[:] = hashes[:] = empty
    for slot, member, number in zip(slots, members, saved_hashes, strict=True):
        addresses[slot], hashes[slot] = id(member), number
    for slot in removed:
        addresses[slot], hashes[slot] = removal, _REMOVED
    _words(new)[_FILL] = len(slots) + len(removed)
    _words(new)[_FINGER] = finger
    _swap(loaded, new)


def _swap(first: _Set, second: _Set) -> None:
    """Exchange the tables of two sets. A small table lies within its set, and moves with it."""
    bodies = [_words(x).tolist() for x in (second, first)]
    for target, body in zip((first, second), bodies, strict=True):
        words = _words(target)
        body[_HASH] = words[_HASH]
        if body[_MASK] < _SMALLEST:
            body[_TABLE] = id(target) + object.__basicsize__ + _SMALL_TABLE * _WORD
    for target, body in zip((first, second), bodies, strict=True):
        _words(target)[:] = memoryview(struct.pack(f"{_WORDS}n", *body)).cast(_SIZE_T)
