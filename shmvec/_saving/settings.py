"""What a training needs of an env besides its state: the script's settings, and its log files.

An env is saved whole, so loading it would bring back the settings of an earlier run. The trainer
compares the marks of both runs to find those, and has them put back after the load.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable

from shmvec._foreign import monitor
from shmvec._foreign.gymnasium import layers_of
from shmvec._isolation.code import MISSING
from shmvec._saving import changes, contents, layers, tables
from shmvec._saving.inventory import WHOLE, Inventory, Slot
from shmvec._saving.surroundings import Key, is_code


class _OfEnv(Inventory):
    def __init__(self, env: object) -> None:
        counts: collections.Counter[str] = collections.Counter()
        roots, self._staying = {}, {}
        for layer in layers_of(env):
            name = type(layer).__name__
            counts[name] += 1
            roots[name if counts[name] == 1 else f"{name} {counts[name]}"] = layer
            self._staying[id(layer)] = layers.staying(layer) - {monitor.WRITER}
        super().__init__(roots)

    def is_left_out(self, thing: object, name: str) -> bool:
        return name in self._staying.get(id(thing), ())


def marks(env: object) -> changes.Marks:
    return changes.marks_of(_OfEnv(env))


def read_logs(env: object) -> dict[Key, object]:
    return _OfEnv(env).read_logs()


def write_logs(env: object, saved: dict[Key, object]) -> None:
    _OfEnv(env).write_logs(saved)


def hold(env: object, places: Iterable[tuple[Key, Slot]]) -> Callable[[], None]:
    """Return a function that gives these slots the values that they have now."""
    before, held = _OfEnv(env), []
    for key, slot in places:
        if key in before.things:
            value = before.slots_of(key).get(slot, MISSING)
            held.append((key, slot, value.array.copy() if type(value) is tables.Lent else value))

    def put_back() -> None:
        now = _OfEnv(env)
        for first_key, slot, value in held:
            key, own = now.resolve(first_key), before.things[first_key]
            if key not in now.things:
                continue
            if slot == WHOLE and contents.form_of(now.things[key]) != contents.form_of(own):
                now.put(key[0], _slot_in(now, *key), own)
            else:
                now.put(key, slot, value)

    return put_back


def _slot_in(inventory: Inventory, holder: Key, step: str | int) -> Slot:
    is_class = is_code(holder) and not isinstance(inventory.things[holder], dict)
    return (".", str(step).removeprefix(".")) if is_class or str(step)[0] == "." else ("[", step)
