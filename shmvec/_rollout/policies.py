"""Copying a policy, together with all that it reads of the trainer."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import pickle
import pkgutil
import random
import sys
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import cloudpickle

from shmvec._engine import warn
from shmvec._foreign import cloudpickle as classes
from shmvec._isolation import libraries
from shmvec._isolation.generators import GLOBAL_GENERATORS
from shmvec._rollout.reach import Reach
from shmvec._saving import caches
from shmvec._types import CACHED, Policy
from shmvec._wire.picklers import cache_anew
from shmvec._wire.serial import Parcel, Serializer
from shmvec.errors import SerializationError


@dataclasses.dataclass
class InSetting:
    """Calls a policy with the trainer's modules, environment variables and modes of torch."""

    policy: Policy
    modules: dict[str, ModuleType]
    environ: dict[str, str] | None
    torch_modes: tuple[bool, object] | None

    def __call__(self, obs: object, **keywords: object) -> object:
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

    def open(self, what: str) -> object:
        return Serializer.load(self.skeleton, what, buffers=list(map(bytearray, self.arrays)))


class DeepCopied(Parcel):
    """With `workers=0`, this gives each use a copy of its own, as a worker would get."""

    def open(self, what: str) -> Any:
        return copy.deepcopy(self._content)


def is_shmvecs(policy: Policy) -> bool:
    """Whether it is an actor of `shmvec.sb3`, which is made to run in the workers."""
    return hasattr(policy, "_shmvec_begin")


def seal(policy: Policy, serializer: Serializer, *, meets_objects: bool = False) -> PickledPolicy:
    """Copy a policy, together with what its code reads in the user's modules."""
    if is_shmvecs(policy):
        return _pickled(
            policy, serializer, [] if hasattr(policy, "mlp") else Reach(policy).modules()
        )
    reach = Reach(policy)
    modules = reach.modules(meets_objects=meets_objects)
    return _pickled(_with_setting(policy, reach), serializer, modules)


def seal_if_stateless(policy: Policy, serializer: Serializer) -> PickledPolicy | None:
    reach = Reach(policy)
    if reach.may_change(policy):
        return None
    with contextlib.suppress(Exception):  # In the trainer, it needs no pickle.
        return _pickled(_with_setting(policy, reach), serializer, reach.modules())
    return None


def _with_setting(policy: Policy, reach: Reach) -> Policy:
    """Return the policy with what it reads of the trainer's process, if there is anything."""
    environ = dict(os.environ) if reach.reads_environ() else None
    modules = {name: sys.modules[name] for name in sorted(reach.imports)}
    modes = None
    if (torch := sys.modules.get("torch")) and reach.uses_torch():
        modes = torch.is_grad_enabled(), torch.get_default_dtype()
    return InSetting(policy, modules, environ, modes) if modules or environ or modes else policy


def _pickled(policy: Policy, serializer: Serializer, modules: list[ModuleType]) -> PickledPolicy:
    buffers: list[pickle.PickleBuffer] = []
    with contextlib.ExitStack() as undo:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        pickled = serializer.dump_policy(policy, buffers.append, _reduce)
    return PickledPolicy(pickled, [buffer.raw().tobytes() for buffer in buffers])


def _reduce(value: Any) -> object:
    """Pickle what a policy must not get as a private copy, or by its name alone."""
    if any(value is x for x in GLOBAL_GENERATORS):  # It comes with `from random import choice`.
        module = "random" if isinstance(value, random.Random) else "numpy.random"
        return pkgutil.resolve_name, (f"{module}:random.__self__",)
    if type(value) is CACHED and libraries.is_users_module(value.__module__):
        # An entry without a pickle, such as a session of ONNX, is computed again.
        entries = [x for x in caches.entries_of(value) if _has_pickle(x)]
        parts = value.__wrapped__, value.cache_parameters()
        return cache_anew, parts, entries or None, None, None, caches.refill
    return NotImplemented


def _has_pickle(value: object) -> bool:
    try:
        return bool(cloudpickle.dumps(value))
    except Exception:
        return False


def checksum(policy: Policy, serializer: Serializer) -> int:
    """This shows whether a policy has changed itself after all."""
    copied = _pickled(policy, serializer, [])
    if classes.MAKE_CLASS[0].encode() in copied.skeleton:
        copied = _pickled(policy, serializer, [])  # Pickling an object first adds to its class.
    return functools.reduce(
        lambda crc, x: zlib.crc32(x, crc), copied.arrays, zlib.crc32(copied.skeleton)
    )


def for_episodes(
    policy: Policy,
    serializer: Serializer,
    *,
    meets_objects: bool,
    tell: Callable[[str], None] | None,
) -> Parcel:
    """Return the parcel from which each episode of an evaluation takes its own copy.

    `tell` is given if the episodes are played in this process. It gets a warning if the policy has
    no pickle, since `deepcopy` then has to do, which doesn't copy a closure.
    """
    try:
        return seal(policy, serializer, meets_objects=meets_objects)
    except SerializationError as error:
        if tell is None:
            raise
        tell(
            "evaluate() can't pickle this policy, so what it keeps in closures and globals "
            f"carries over from one episode to the next: {error}"
        )
        return DeepCopied(policy)


def copier(policy: Policy) -> Callable[[], Policy]:
    """Return a function that makes a new copy of the policy in this process, with its classes."""
    parcel = for_episodes(policy, Serializer("cloudpickle"), meets_objects=False, tell=warn)

    def new_copy() -> Any:
        with classes.new_classes():
            return parcel.open("the policy")

    return new_copy
