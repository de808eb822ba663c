"""Deciding whether a copy of a policy can stand in for it in the workers, and making that copy.

A policy that keeps state has to be the user's own object, so it runs in the trainer. Reading its
code tells which kind it is. When in doubt, the answer is the trainer, which costs only speed.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import os
import pickle
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np

from shmvec._isolation import code, libraries
from shmvec._saving import contents, tensors
from shmvec._saving.inventory import Inventory
from shmvec._saving.surroundings import Key, Sort, is_code
from shmvec._wire import classes
from shmvec._wire.serial import Parcel, Serializer

_CONTAINERS = dict, list, tuple, set, frozenset, types.CellType, types.SimpleNamespace
_PLAIN = (*_CONTAINERS, np.ndarray, np.dtype, np.ufunc, slice, types.FunctionType)
_PLAIN_PACKAGES = "torch.nn.", "argparse", "logging", "collections"
# These change their object, or an argument. So do torch's methods whose names end in "_".
_IN_PLACE = frozenset(
    [
        "add",
        "append",
        "appendleft",
        "at",
        "clear",
        "copyto",
        "discard",
        "extend",
        "fill",
        "heappop",
        "heappush",
        "insert",
        "out",
        "pop",
        "popitem",
        "popleft",
        "put",
        "putmask",
        "remove",
        "reverse",
        "rotate",
        "setattr",
        "setdefault",
        "shuffle",
        "sort",
        "update",
        "cached_property",
        "train",
        "eval",
        "zero_grad",
        "backward",
    ]
)


class _Reach(Inventory):
    """All that a policy holds, or that the user's code in it names."""

    def __init__(self, policy: Any) -> None:
        self.functions: list[types.FunctionType] = []
        super().__init__({"policy": policy})

    def is_own(self, module: Any) -> bool:
        name = str(module)
        is_users = libraries.is_users_module(name)
        return is_users and libraries.is_own(name)

    def _visit_function(self, key: Key | None, function: types.FunctionType) -> None:
        if self.is_own(code.module_of(function)):
            self.functions.append(function)
        super()._visit_function(key, function)

    def modules(self, *, meets_objects: bool = False) -> list[Any]:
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

    def with_setting(self, policy: Any) -> Any:
        """Return the policy with what it reads of the trainer's process, if there is anything."""
        names = {name for x in self.functions for name in code.read(x.__code__).names}
        environ = dict(os.environ) if names & {"environ", "getenv"} else None
        modules = {name: sys.modules[name] for name in sorted(self.imports)}
        torch = sys.modules.get("torch")
        modes = None
        if torch is not None and self._uses(torch):
            modes = torch.is_grad_enabled(), torch.get_default_dtype()
        return InSetting(policy, modules, environ, modes) if modules or environ or modes else policy

    def _uses(self, torch: Any) -> bool:
        seen = self._seen.values()
        return any(x is torch or contents.module_of(type(x)).startswith("torch") for x in seen)

    def may_change(self, policy: Any) -> bool:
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
        if getattr(thing, "__dict__", {}).get("_buffers") and thing.training:
            return not module.startswith("torch.")  # As a batch norm does, it may count.
        is_own = self.is_own(module) and contents.base_of(type(thing)) in (object, *_CONTAINERS)  # type: ignore[arg-type]
        is_constant = module == "torch" and type(thing).__name__ in ("device", "dtype")
        return (
            is_own or is_constant or isinstance(thing, _PLAIN) or module.startswith(_PLAIN_PACKAGES)
        )

    def _that_may_run(self, policy: Any) -> Iterator[types.FunctionType]:
        """Leave out the methods that nothing names, such as one that trains the policy."""
        first = policy.func if isinstance(policy, functools.partial) else policy
        named = {"forward", getattr(first, "__name__", "")}
        held = {id(getattr(x, "__func__", x)) for x in self._held_methods()}
        waiting = [x for x in self.functions if x.__name__ not in ("__init__", "__post_init__")]
        while ready := [x for x in waiting if id(x) in held or _is_callable_as(x, named)]:
            waiting = [x for x in waiting if x not in ready]
            named.update(*(code.read(x.__code__).names for x in ready))
            yield from ready

    def _held_methods(self) -> list[Any]:
        return [x for x in self._seen.values() if type(x) is types.MethodType]


def _is_callable_as(function: types.FunctionType, names: set[str]) -> bool:
    """Whether it is no method, or one that Python calls itself, or has one of these names."""
    owner, _, name = function.__qualname__.rpartition(".")
    return not owner or owner.endswith(">") or name.startswith(("__", "<")) or name in names


@dataclasses.dataclass
class InSetting:
    """Calls a policy with the trainer's modules, environment variables and modes of torch."""

    policy: Any
    modules: dict[str, Any]
    environ: dict[str, str] | None
    torch_modes: tuple[bool, Any] | None

    def __call__(self, obs: Any, **keywords: Any) -> Any:
        with contextlib.ExitStack() as undo:
            for name, module in self.modules.items():
                if name in sys.modules:
                    undo.callback(sys.modules.__setitem__, name, sys.modules[name])
                else:
                    undo.callback(sys.modules.pop, name)
                sys.modules[name] = module
            if self.environ is not None:
                undo.callback(setattr, os, "environ", os.environ)
                vars(os)["environ"] = dict(self.environ)
            if self.torch_modes is not None:
                torch, (has_grad, dtype) = sys.modules["torch"], self.torch_modes
                undo.enter_context(torch.set_grad_enabled(has_grad))
                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(dtype)
            return self.policy(obs, **keywords)


@dataclasses.dataclass
class PickledPolicy(Parcel):
    """A policy as it was when it was sealed. Each `open` gives a new copy."""

    skeleton: bytes
    arrays: list[bytes]
    """The memory of its numpy arrays, which is quicker to send beside the pickle."""

    def open(self, what: str) -> Any:
        return Serializer.load(self.skeleton, what, buffers=list(map(bytearray, self.arrays)))


class DeepCopied(Parcel):
    """With `workers=0`, this gives each use a copy of its own, as a worker would get."""

    def open(self, what: str) -> Any:
        return copy.deepcopy(self._content)


def is_shmvecs(policy: Any) -> bool:
    """Whether it is an actor of `shmvec.sb3`, which is made to run in the workers."""
    return hasattr(policy, "_shmvec_begin")


def seal(policy: Any, serializer: Serializer, *, meets_objects: bool = False) -> PickledPolicy:
    """Copy a policy, together with what its code reads in the user's modules."""
    if is_shmvecs(policy):
        return _pickled(
            policy, serializer, [] if hasattr(policy, "mlp") else _Reach(policy).modules()
        )
    reach = _Reach(policy)
    modules = reach.modules(meets_objects=meets_objects)
    return _pickled(reach.with_setting(policy), serializer, modules)


def seal_if_stateless(policy: Any, serializer: Serializer) -> PickledPolicy | None:
    reach = _Reach(policy)
    if reach.may_change(policy):
        return None
    with contextlib.suppress(Exception):  # In the trainer, it needs no pickle.
        return _pickled(reach.with_setting(policy), serializer, reach.modules())
    return None


def _pickled(policy: Any, serializer: Serializer, modules: list[Any]) -> PickledPolicy:
    buffers: list[pickle.PickleBuffer] = []
    with contextlib.ExitStack() as undo:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        pickled = serializer.dump_policy(policy, buffers.append)
    return PickledPolicy(pickled, [buffer.raw().tobytes() for buffer in buffers])


def checksum(policy: Any, serializer: Serializer) -> int:
    """In a worker, this shows whether a policy has changed itself after all."""
    copied = _pickled(policy, serializer, [])
    if classes.MAKE_CLASS[0].encode() in copied.skeleton:
        copied = _pickled(policy, serializer, [])  # Pickling an object first adds to its class.
    return functools.reduce(
        lambda crc, x: zlib.crc32(x, crc), copied.arrays, zlib.crc32(copied.skeleton)
    )
