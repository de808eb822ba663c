"""Gymnasium's registry in a worker: the trainer's specs, with a copy for each env that uses one."""

from __future__ import annotations

import functools
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, parse_env_id

from shmvec._foreign.gymnasium import replace_registry
from shmvec._isolation import libraries
from shmvec._types import Namespace
from shmvec._wire.serial import Serializer
from shmvec.errors import SerializationError

Pickled = dict[str, bytes | str]
"""Each of the trainer's specs, pickled, or the reason why it couldn't be."""
_REGISTER = registration.register.__code__


def capture(serializer: Serializer) -> Pickled:
    pickled: Pickled = {}
    for name, spec in list(gymnasium.registry.items()):
        try:
            pickled[name] = serializer.dump(spec, f"the registered spec of {name}")
        except SerializationError as error:
            pickled[name] = str(error)
    return pickled


def adopt_registry(pickled: Pickled, load: Callable[[bytes], EnvSpec] | None = None) -> None:
    """Register the trainer's specs, in a process that has started afresh.

    A spec is unpickled on first use, so that the process doesn't import other envs' modules.
    """

    def opened(name: str) -> EnvSpec:
        if isinstance(data := pickled[name], str):
            raise SerializationError(data)
        return load(data) if load else Serializer.load(data, f"the registered spec of {name}")

    common = {**gymnasium.registry, **{x: _Unopened(x, functools.cache(opened)) for x in pickled}}
    own: dict[str, EnvSpec] = {}
    replace_registry(_Registry(common, set(pickled), lambda: own, lambda spec: spec))


def give_each_env_its_specs(
    own_specs: Callable[[], dict[str, EnvSpec]], copy: Callable[[EnvSpec], EnvSpec]
) -> None:
    """`own_specs` returns those of the running env, and `copy` makes a spec that env's own."""
    specs = gymnasium.registry.copy()
    replace_registry(_Registry(specs, set(specs), own_specs, copy))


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
        common: Namespace,
        trainers: set[str],
        own_specs: Callable[[], dict[str, EnvSpec]],
        copy: Callable[[EnvSpec], EnvSpec],
    ) -> None:
        self._common = common
        self._trainers = trainers
        self._own_specs = own_specs
        self._copy = copy

    @property
    def maps(self) -> list[Namespace]:  # type: ignore[override]
        return [self._own_specs(), self._common]

    def __contains__(self, name: object) -> bool:
        # `gymnasium.register` looks for an id only to warn of a duplicate, so it is told that there
        # is none. Every copy of a package registers its ids again, and some packages turn warnings
        # into errors.
        is_registering = sys._getframe(1).f_code is _REGISTER
        return not is_registering and (name in self._common or name in self._own_specs())

    def __getitem__(self, name: str) -> EnvSpec:
        own = self._own_specs()
        if name not in own:
            spec = self._common[name]
            own[name] = self._copy(spec.opened() if type(spec) is _Unopened else spec)
        return own[name]

    def __setitem__(self, name: str, spec: EnvSpec) -> None:
        module = importing_module()
        if module is not None and name in self._trainers and name in self:
            return  # The trainer imported this package too, and may have changed the spec since.
        if module is None or not libraries.is_library(module):
            self._own_specs()[name] = spec
        if module is not None and (libraries.is_library(module) or type(spec.entry_point) is str):
            self._common[name] = spec  # Other envs may not import that package themselves.

    def __delitem__(self, name: str) -> None:
        if not [specs.pop(name) for specs in self.maps if name in specs]:
            raise KeyError(name)

    def pop(self, name: str, *default: object) -> Any:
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

    def __init__(self, id: str, opened: Callable[[str], EnvSpec]) -> None:
        self.id = id
        self.namespace, self.name, self.version = parse_env_id(id)
        self.opened = functools.partial(opened, id)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.opened(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.opened().__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return EnvSpec  # `gymnasium.make` checks that it has been given an EnvSpec.
