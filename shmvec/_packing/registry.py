"""Gymnasium's registry in a worker: the trainer's specs, with a copy for each env that uses one."""

from __future__ import annotations

import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, parse_env_id

from shmvec._memory.serial import Serializer
from shmvec._packing import libraries
from shmvec.errors import SerializationError

Pickled = dict[str, bytes | str]
"""Each of the trainer's specs, pickled, or the reason why it couldn't be."""
_REGISTER = registration.register.__code__


def adopt_registry(
    pickled: Pickled,
    own_specs: Callable[[], dict[str, Any]] | None = None,
    load: Callable[[bytes], Any] | None = None,
    *,
    is_fork: bool = False,
) -> None:
    """Replace Gymnasium's registry. `own_specs` returns the specs of the env that is running.

    In a fork of the trainer, the first env keeps the specs that have been inherited.
    """
    if is_fork and own_specs is not None:
        own_specs().update(gymnasium.registry)
    default_specs: dict[str, Any] = {}
    registry: Any = _Registry(pickled, own_specs or (lambda: default_specs), load)
    gymnasium.registry = gymnasium.envs.registry = registration.registry = registry  # type: ignore[attr-defined,unused-ignore]


def importing_module() -> str | None:
    """Return the name of the module whose import has led to this call, if there is one."""
    module = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_load_unlocked":
            return module or ""
        if frame.f_code.co_name == "<module>":
            module = frame.f_globals.get("__name__")
    return None


class _Registry(ChainMap[str, Any]):
    """A registry that looks in the running env's own specs first, and then in the common ones."""

    def __init__(
        self,
        pickled: Pickled,
        own_specs: Callable[[], dict[str, Any]],
        load: Callable[[bytes], Any] | None,
    ) -> None:
        self._pickled = pickled
        self._own_specs = own_specs
        self._load = load
        self._common = {**gymnasium.registry, **{x: _Unopened(x, self) for x in pickled}}

    @property
    def maps(self) -> list[Any]:  # type: ignore[override]
        return [self._own_specs(), self._common]

    def __contains__(self, name: object) -> bool:
        # `gymnasium.register` looks for an id only to warn of a duplicate, so it is told that there
        # is none. Every copy of a package registers its ids again, and some packages turn warnings
        # into errors.
        is_registering = sys._getframe(1).f_code is _REGISTER
        return not is_registering and (name in self._common or name in self._own_specs())

    def __getitem__(self, name: str) -> Any:
        own = self._own_specs()
        if name not in own and type(self._common[name]) is _Unopened:
            # A spec is unpickled on first use, so the worker doesn't import other envs' modules.
            if isinstance(pickled := self._pickled[name], str):
                raise SerializationError(pickled)
            what = f"the registered spec of {name}"
            own[name] = self._load(pickled) if self._load else Serializer.load(pickled, what)
        return own[name] if name in own else self._common[name]

    def __setitem__(self, name: str, spec: EnvSpec) -> None:
        module = importing_module()
        if module is not None and name in self._pickled and name in self:
            return  # The trainer imported this package too, and may have changed the spec since.
        if module is None or not libraries.is_library(module):
            self._own_specs()[name] = spec
        if module is not None and (libraries.is_library(module) or type(spec.entry_point) is str):
            self._common[name] = spec  # Other envs may not import that package themselves.

    def __delitem__(self, name: str) -> None:
        if not [specs.pop(name) for specs in self.maps if name in specs]:
            raise KeyError(name)

    def pop(self, name: str, *default: Any) -> Any:
        if name not in self and default:
            return default[0]
        spec = self[name]
        del self[name]
        return spec

    def copy(self) -> Any:
        return {**self._common, **self._own_specs()}

    def __iter__(self) -> Iterator[str]:
        return iter({**self._common, **self._own_specs()})

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()


class _Unopened:
    """Stands in for a spec that is still pickled. A search of the registry needs only its id."""

    def __init__(self, id: str, registry: _Registry) -> None:
        self.id = id
        self.namespace, self.name, self.version = parse_env_id(id)
        self._registry = registry

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._registry[self.id], name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._registry[self.id].__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return EnvSpec  # `gymnasium.make` checks that it has been given an EnvSpec.
