"""Knowing that an object is *stock*, which means as SB3 or torch made it, and that it stays so.

A fast path stands in for stock code alone. Anything that a user has changed is left to that code.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from shmvec._foreign.torch import hooks_of, module_table, parameter_table

_PACKAGES = {
    *("stable_baselines3", "sb3_contrib", "torch"),
    # These supply base classes, decorators and aliases of types.
    *("builtins", "abc", "collections", "typing", "typing_extensions", "_py_warnings"),
}


def is_stock_function(function: Any) -> bool:
    """Judge a function by where its code is, as `functools.wraps` gives a patch the old name."""
    function = getattr(function, "__func__", function)
    is_python = inspect.isfunction(function)
    module = function.__globals__.get("__name__", "") if is_python else type(function).__module__
    return module.partition(".")[0] in _PACKAGES


def has_own_method(value: object) -> bool:
    """Whether a method of its class has been replaced on the object."""
    return any(callable(getattr(type(value), name, None)) for name in vars(value))


def is_stock(value: object) -> bool:
    """Whether its class is the library's own, with no patch, no replaced method and no hook."""
    for kind in type(value).__mro__:
        if kind.__module__.partition(".")[0] not in _PACKAGES:
            return False
        if not all(is_stock_function(x) for x in vars(kind).values() if callable(x)):
            return False
    return not has_own_method(value) and not any(hooks_of(value))


class Snapshot:
    """Notices, in a few microseconds, that torch modules are no longer as they were.

    The values of their weights don't count, but where those lie in memory does.
    """

    def __init__(self, modules: list[nn.Module], classes: Iterable[type] = ()) -> None:
        bases = {base for kind in classes for base in kind.__mro__}
        self._hooks = [x for holder in (*modules, nn.modules.module) for x in hooks_of(holder)]
        self._had_hooks = any(self._hooks)
        self._parameters = list(filter(None, map(parameter_table, modules)))
        self._addresses = self._current_addresses()
        self._namespaces = [*map(vars, (*modules, *bases)), *map(module_table, modules)]
        self._copies = [dict(namespace) for namespace in self._namespaces]

    def _current_addresses(self) -> list[int]:
        return [x.data_ptr() for table in self._parameters for x in table.values() if x is not None]

    def holds(self) -> bool:
        try:
            is_equal = self._namespaces == self._copies
        except (RuntimeError, ValueError):  # An array has been replaced, and has no plain `==`.
            return False
        has_hooks = any(self._hooks)
        return (
            is_equal
            and has_hooks == self._had_hooks
            and self._current_addresses() == self._addresses
        )
