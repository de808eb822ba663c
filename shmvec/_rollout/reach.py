"""Reading what a policy holds and names, to tell whether a copy can stand in for it in the workers.

A policy that keeps state has to be the user's own object, so it runs in the trainer. Reading its
code tells which kind it is. When in doubt, the answer is the trainer, which costs only speed.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
import types
from collections.abc import Iterator
from types import MethodType, ModuleType

import numpy as np

from shmvec._foreign.torch import may_change_buffers
from shmvec._isolation import code, libraries
from shmvec._saving import contents, tensors
from shmvec._saving.inventory import Inventory
from shmvec._saving.surroundings import Key, Sort, is_code
from shmvec._types import Policy

_CONTAINERS = dict, list, tuple, set, frozenset, types.CellType, types.SimpleNamespace
_PLAIN = (*_CONTAINERS, np.ndarray, np.dtype, np.ufunc, slice, types.FunctionType)
_PLAIN_PACKAGES = "torch.nn.", "argparse", "logging", "collections"
# These change their object, or an argument. So do torch's methods whose names end in "_".
_IN_PLACE = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update"),
    *("at", "copyto", "fill", "out", "put", "putmask", "shuffle"),
    *("cached_property", "heappop", "heappush", "setattr"),
    *("backward", "eval", "train", "zero_grad"),
}


class Reach(Inventory):
    """All that a policy holds, or that the user's code in it names."""

    def __init__(self, policy: Policy) -> None:
        self.functions: list[types.FunctionType] = []
        super().__init__({"policy": policy})

    def is_own(self, module: object) -> bool:
        name = str(module)
        is_users = libraries.is_users_module(name)
        return is_users and libraries.is_own(name)

    def _visit_function(self, key: Key | None, function: types.FunctionType) -> None:
        if self.is_own(code.module_of(function)):
            self.functions.append(function)
        super()._visit_function(key, function)

    def modules(self, *, meets_objects: bool = False) -> list[ModuleType]:
        """Return the user's modules that it reaches. By name, they would be a worker's old ones.

        If observations are objects, their classes must be the policy's. The modules are then left
        to travel by name, unless it reads a variable of one.
        """
        held = (x.__name__ for x in self._seen.values() if type(x) is types.ModuleType)
        named = {key[1] for key in self.things if is_code(key)} | {*held, *self.imports}
        own = {
            x for x in named & sys.modules.keys() if self.is_own(x) and not libraries.is_script(x)
        }
        if meets_objects and not any(holder[1] in own for holder, _ in self.variables):
            return []
        return [sys.modules[name] for name in sorted(own)]

    @functools.cached_property
    def imports(self) -> set[str]:
        """The user's loaded modules that its functions import as they run."""
        names = set()
        for function in self.functions:
            package = function.__globals__.get("__package__")
            for mention in code.read(function.__code__).mentions:
                if mention.source == "import" and (package or mention.root[:1] != "."):
                    root = importlib.util.resolve_name(mention.root, package)
                    names |= {root, ".".join([root, *mention.attributes[:1]])}
        loaded = names & sys.modules.keys()
        return {x for x in loaded if self.is_own(x) and not libraries.is_script(x)}

    def reads_environ(self) -> bool:
        return any(code.read(x.__code__).names & {"environ", "getenv"} for x in self.functions)

    def uses_torch(self) -> bool:
        torch, seen = sys.modules.get("torch"), self._seen.values()
        return any(x is torch or contents.module_of(type(x)).startswith("torch") for x in seen)

    def may_change(self, policy: Policy) -> bool:
        if self.native or not all(self._is_plain(key) for key in self.things):
            return True
        for function in self._that_may_run(policy):
            read = code.read(function.__code__)
            names = read.names | read.strings | read.keywords
            is_in_place = any(x in _IN_PLACE or (x[-1:] == "_" != x[:1]) for x in names)
            imports = (x.root for x in read.mentions if x.source == "import")
            if read.stores or is_in_place or any(self.is_own(x) or x[:1] == "." for x in imports):
                return True
        return False

    def _is_plain(self, key: Key) -> bool:
        """Whether only the policy's own code could change this object."""
        thing = self.things[key]
        module = contents.module_of(type(thing))
        if is_code(key):
            return self.sorts[key] is not Sort.OPEN  # That would be a cache.
        if tensors.is_tensor(thing):
            return bool(thing.device.type == "cpu")
        if may_change_buffers(thing):
            return not module.startswith("torch.")
        is_own = self.is_own(module) and contents.base_of(type(thing)) in (object, *_CONTAINERS)  # type: ignore[arg-type]
        is_constant = module == "torch" and type(thing).__name__ in ("device", "dtype")
        return (
            is_own or is_constant or isinstance(thing, _PLAIN) or module.startswith(_PLAIN_PACKAGES)
        )

    def _that_may_run(self, policy: Policy) -> Iterator[types.FunctionType]:
        """Leave out the methods that nothing names, such as one that trains the policy."""
        first = policy.func if isinstance(policy, functools.partial) else policy
        named = {"forward", getattr(first, "__name__", "")}
        held = {id(getattr(x, "__func__", x)) for x in self._held_methods()}
        waiting = [x for x in self.functions if x.__name__ not in ("__init__", "__post_init__")]
        while ready := [x for x in waiting if id(x) in held or _is_callable_as(x, named)]:
            waiting = [x for x in waiting if x not in ready]
            named.update(*(code.read(x.__code__).names for x in ready))
            yield from ready

    def _held_methods(self) -> list[MethodType]:
        return [x for x in self._seen.values() if type(x) is types.MethodType]


def _is_callable_as(function: types.FunctionType, names: set[str]) -> bool:
    """Whether it is no method, or one that Python calls itself, or has one of these names."""
    owner, _, name = function.__qualname__.rpartition(".")
    return not owner or owner.endswith(">") or name.startswith(("__", "<")) or name in names
