"""Loading a kept call, or reset options, that an earlier run of the script has pickled.

Such a pickle holds the script's classes by value, so a normal load would create a second copy of
each class. That breaks comparisons: a member of a copied Enum equals no member of the original.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from shmvec._foreign import cloudpickle as classes
from shmvec._formats import migration
from shmvec._types import Function


class StoredCallUnpickler(migration.StoredFileUnpickler):
    """Uses this program's class in place of a stored one, if exactly one class has that name."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._sent = dict(classes.by_id())
        script = vars(sys.modules["__main__"]).values()
        self._own = {*self._sent.values(), *(x for x in script if isinstance(x, type))}

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle.") and name in classes.MAKE_CLASS:
            return functools.partial(_make, found, self._sent, self._own)
        if module.startswith("cloudpickle.") and name == classes.FILL_CLASS:
            return functools.partial(_fill, found, self._own)
        return found


def _make(make: Function, sent: dict[str, type], own: set[type], *arguments: Any) -> object:
    """Return this program's matching class, or else let cloudpickle's `make` create the class."""
    name, tracker_id = arguments[1], arguments[-2]
    module = arguments[4] if make.__name__.endswith("enum") else arguments[3].get("__module__")
    matches = [x for x in own if x.__name__ == name and module in (None, x.__module__)]
    return matches[0] if len(matches) == 1 and tracker_id not in sent else make(*arguments)


def _fill(fill: Function, own: set[type], kind: type, state: object) -> None:
    """Set a new class's attributes, but leave this program's own classes unchanged."""
    if kind not in own:
        fill(kind, state)
