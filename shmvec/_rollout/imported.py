"""Noticing that a policy's imported code would find other values in a worker than in the trainer.

A function or class of an imported module travels by name, so its globals and class attributes stay
behind. They can't simply be sent along, as the envs may use them too.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shmvec._isolation import libraries
from shmvec._rollout.parts import describe_constant, members_of, names_in

_MOST_VALUES = 1000
_MOST_ELEMENTS = 1 << 16
_CODE = type, types.FunctionType, types.ModuleType

Variable = tuple[str, str]
"""The name of a module, and a dotted name within it."""


def digests(pickled: Iterable[Any]) -> dict[Variable, int]:
    """Return a digest of each variable in the user's modules that these objects' code names."""
    queue = [x for x in pickled if isinstance(x, _CODE)]
    found: dict[Variable, int] = {}
    seen: set[int] = set()
    for code in queue:  # The list grows.
        if id(code) in seen:
            continue
        seen.add(id(code))
        for variable, value in _variables_of(code):
            for member in members_of(value) or [value]:
                queue.append(member if isinstance(member, _CODE) else type(member))
            if variable not in found and not isinstance(value, _CODE):
                found[variable] = _digest(value)
    return found


def _is_imported(module: Any) -> bool:
    """Whether this names a file of the user's, other than the script."""
    if type(module) is not str or libraries.is_script(module) or libraries.is_library(module):
        return False
    return libraries.is_users_file(sys.modules.get(module))


def _variables_of(code: Any) -> Iterator[tuple[Variable, Any]]:
    if isinstance(code, type):
        for kind in code.__mro__:
            if _is_imported(kind.__module__) and "<" not in kind.__qualname__:
                for name, x in list(vars(kind).items()):
                    if callable(x) or not name.startswith("__"):
                        yield (kind.__module__, f"{kind.__qualname__}.{name}"), x
    elif isinstance(code, types.FunctionType):
        module = code.__globals__.get("__name__")
        if libraries.is_library(str(module)):
            return
        names, namespaces = names_in(code.__code__), [code.__globals__]
        for namespace in namespaces:  # The list grows, by the modules in names like `config.EPS`.
            module = namespace.get("__name__")
            for name in sorted(names & namespace.keys()):
                value = namespace[name]
                if not isinstance(value, types.ModuleType):
                    if _is_imported(module) and not name.startswith("__"):
                        yield (str(module), name), value
                elif _is_imported(value.__name__) and all(vars(value) is not x for x in namespaces):
                    namespaces.append(vars(value))


def _digest(value: Any) -> int:
    """Return a checksum of the plain data in a value, which is the same in every process."""
    queue, torch, found = [value], sys.modules.get("torch"), []
    for x in itertools.islice(queue, _MOST_VALUES):
        if torch and isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_meta:
            x = x.detach().flatten()[:_MOST_ELEMENTS]
            x = (x.dequantize() if x.is_quantized else x).cpu().to(torch.complex128).numpy()
        if type(x) is np.ndarray and not x.dtype.hasobject:
            found.append(repr(zlib.crc32(x.flat[:_MOST_ELEMENTS].tobytes())))
        elif torch and isinstance(x, torch.nn.Module):
            queue += [x.training, *x.parameters(), *x.buffers()]
        elif isinstance(x, dict | list | tuple):
            queue += itertools.islice(dict.values(x) if isinstance(x, dict) else x, _MOST_VALUES)
        elif type(x).__name__.endswith("Namespace") or _is_imported(type(x).__module__):
            queue += getattr(x, "__dict__", {}).values()
        elif not (type(x) is str and os.path.isabs(x)):  # Paths differ between machines.
            found.append(repr(describe_constant(x)))
    return zlib.crc32("".join(found).encode(errors="replace"))


class Comparison:
    """The worker's side. What the policy itself has changed here is no cause for a warning."""

    def __init__(self, notices: dict[str, str]) -> None:
        self._notices = notices
        self._first: dict[Variable, int] = {}
        """Each variable's digest here, before a policy that names it had run."""

    def check(self, trainers: dict[Variable, int]) -> None:
        for variable, theirs in trainers.items():
            module, path = variable
            if variable not in self._first:
                try:
                    value = functools.reduce(_member, path.split("."), sys.modules[module])
                except (KeyError, TypeError):  # The policy has yet to import it, for example.
                    self._first[variable] = theirs
                else:
                    self._first[variable] = _digest(value)
            if self._first[variable] != theirs:
                self._notices[f"policy's {module}.{path}"] = (
                    f"the policy uses {module}.{path}, which has another value in the trainer. "
                    "Workers import that module anew, so their policy doesn't see that value. "
                    "Keep it in an attribute of the policy, or pass it with functools.partial."
                )


def _member(holder: Any, name: str) -> Any:
    return vars(holder)[name]
