"""Building several envs in one process, so that each behaves as it would in a process of its own.

Each env gets a scope with a private copy of its own code (scopes.py). What can't be copied is a
reason for the env to stay apart. Such reasons come from the names in its code (reach.py), from what
its factory does to the process (changes.py), and from importing its modules again (trial.py).
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from shmvec._memory.serial import Parcel
from shmvec._packing import libraries, trial
from shmvec._packing.changes import (
    Fingerprint,
    Snapshot,
    first_difference,
    process_state,
    watch_process,
)
from shmvec._packing.reach import Reach, entry_points
from shmvec._packing.scopes import Scope, Scopes
from shmvec._packing.trial import CopyError

LOG = logging.getLogger("shmvec")
DECLARATION = "shmvec_packable"


@dataclasses.dataclass
class Placed:
    """An env that has been built."""

    env: Any
    scope: Scope
    reason: str | None = None
    """Why it can't share a process: "" if it says so itself."""
    is_spoiled: bool = False
    """With a reason: this process is no longer like a new one, so the env needs another."""
    may_draw: bool = False
    """Its code names a global generator."""


class Packer:
    """Builds the envs of one worker, one after another."""

    def __init__(self, scopes: Scopes, factories: dict[int, Any]) -> None:
        """`factories` has a parcel for each env, or the factory that a fork has inherited."""
        self._scopes = scopes
        self._factories = dict(factories)
        self._count = 0
        self._tried: set[str] = set()  # The modules that have been imported twice.
        self._from_script: list[str] = []  # The modules that every scope imports at once.
        self._script_classes: set[type] | None = None  # In a fork: those that are copied.
        self._trusted: dict[str, Any] = {}
        self._snapshot: Snapshot | None = None
        self._is_pristine = True  # No factory has been seen to change a trusted package.
        self._is_declared = False
        self.needs_switching = False
        """Whether an env's steps depend on its scope. Those of a trusted package don't."""
        self.drawing: set[int] = set()
        """The envs whose code names a global generator."""
        self.starts_nothing = True
        """No env starts a thread or a process, which a declaration doesn't promise."""

    def open(self, index: int) -> Any:
        factory = self._factories[index]
        return factory.open("the factory") if isinstance(factory, Parcel) else factory

    @functools.cached_property
    def policy_scope(self) -> Scope:
        """The scope for a rollout's policy. Envs that are declared packable all share it."""
        home = self._scopes.current
        scope = home if self._is_declared else self._scopes.enter_new()
        for name in self._from_script:
            importlib.import_module(name)
        home.enter()
        return scope

    def build(self, index: int, make: Callable[[Any], Any], *, may_refuse: bool) -> Placed:
        """`make` turns a factory into an env. The env's scope is current afterwards.

        After a restart the envs have their places, so a reason to stay apart can only be logged.
        """
        is_first = not self._count
        try:
            placed = self._build_first(index, make) if is_first else self._build_next(index, make)
        except CopyError as error:
            if not may_refuse:
                raise error.__cause__ or error from None
            placed = Placed(None, self._scopes.current, str(error), is_spoiled=True)
        if placed.reason is not None and not may_refuse:
            LOG.warning("env %d shares a process again, though now %s", index, placed.reason)
            placed = dataclasses.replace(placed, reason=None)
            self.needs_switching = True
        if placed.may_draw:
            self.drawing.add(index)
        placed.is_spoiled |= not is_first
        self._count += 1
        self._state = self._whole_state()
        return placed

    def _build_first(self, index: int, make: Callable[[Any], Any]) -> Placed:
        """It is built as in a process of its own, so it can stay here if it has to stay apart."""
        obstacle: str | None = None
        if self._scopes.generator_memory is None:
            obstacle = "shmvec can't switch the state of these global generators"
        elif self._scopes.ran_script:
            obstacle = self._prepare_copies(index)
        has_tried = bool(self._tried)
        factory = self.open(index)
        with watch_process() as changes:
            env = make(factory)
        if obstacle is not None and not _is_declared(env):
            return Placed(env, self._scopes.first, obstacle, is_spoiled=has_tried)
        placed = self._judge(env, factory, changes)
        placed.is_spoiled |= has_tried
        return placed

    def _build_next(self, index: int, make: Callable[[Any], Any]) -> Placed:
        scopes, path = self._scopes, set(sys.path)
        shares = self._is_declared or bool(self._trusted)
        try:
            if not self._is_declared:
                scopes.enter_new(self._trusted)
                for name in self._from_script:
                    importlib.import_module(name)
            factory = self.open(index)
            with watch_process() as changes:
                env = make(factory)
        except Exception as error:  # If the env is at fault, it will fail again in its own process.
            raise CopyError(f"building it beside another env raised {error!r:.200}") from error
        if set(sys.path) != path:
            changes.append("changed sys.path")
        if self._snapshot is not None and (variable := self._snapshot.changed()):
            changes.append(f"changed {variable}")
        was_declared = self._is_declared
        placed = self._judge(env, factory, changes)
        if shares and placed.reason is None and not (self._trusted or self._is_declared):
            if was_declared:
                return dataclasses.replace(placed, reason="unlike others, it has no declaration")
            env.close()  # It has code of its own, which might change the modules that it shares.
            return self._build_next(index, make)
        return placed

    def _prepare_copies(self, first: int) -> str | None:
        """Under a named start method, the worker has the script's modules as the script left them.

        Later envs import them anew, which is exact only if the script has changed nothing in them.
        """
        inherited = {k: x for k, x in self._factories.items() if not isinstance(x, Parcel)}
        reach = Reach(is_factory=True).follow(inherited.values() or [self.open(first)])
        copied_classes = set(reach.script_classes)
        reach.follow(entry_points(reach.strings))
        if reach.reasons:
            return reach.reasons[0]
        packages = (reach.packages | libraries.TRUSTED) & self._scopes.inherited
        if reason := _native_code(packages):
            return reason
        names = [name for name in sys.modules if libraries.package_of(name) in packages]
        self._scopes.make_private(packages)
        self._tried.update(names)
        try:
            in_modules = trial.check_like_a_new_import(self._scopes, names).objects if names else {}
            later = (index for index in inherited if index != first)
            copies = {x: trial.copy_of_inherited(inherited[x], in_modules) for x in later}
        except CopyError as error:
            return str(error)
        self._factories.update(copies)
        self._script_classes = copied_classes if inherited else None
        self._from_script = [x for x in names if libraries.package_of(x) not in libraries.TRUSTED]
        return None

    def _judge(self, env: Any, factory: Any, changes: list[str]) -> Placed:
        scopes = self._scopes
        placed = Placed(env, scopes.current)
        layers = _layers(env)
        undeclared = _undeclared(layers)
        self.starts_nothing &= undeclared == layers and not any(map(_may_render, layers))
        if not env.metadata.get(DECLARATION, True):
            return dataclasses.replace(placed, reason="")
        self._is_declared = scopes.current is scopes.first and _is_declared(env)
        if self._is_declared:
            return placed
        reach = Reach(renders=env.render_mode is not None)
        reach.follow(undeclared, stop_at=layers[len(undeclared) :])
        of_factory = Reach(is_factory=True).follow([factory] if undeclared == layers else [])
        reasons = [*reach.reasons, *of_factory.reasons]
        if not env.metadata.get(DECLARATION):
            reasons += [f"its factory {change}" for change in changes]
            reasons += ["it has a window"] * (env.render_mode == "human")
        packages = reach.packages | of_factory.packages
        placed.reason = next(iter(reasons), None) or self._uncopyable(packages, reach)
        if placed.reason is not None:
            return placed
        scopes.make_private(packages)
        is_trusted = not (reach.has_own_code or reach.draws_globally) and _are_trusted(layers)
        try:
            self._is_pristine &= self._try_copy(
                reach, compare_trusted=is_trusted and self._is_pristine
            )
        except CopyError as error:
            reach.reasons.append(str(error))
        if reach.reasons:
            return dataclasses.replace(placed, reason=reach.reasons[0], is_spoiled=True)
        self.needs_switching |= not is_trusted
        self._share_trusted(is_trusted and self._is_pristine)
        placed.may_draw = reach.draws_globally
        return placed

    def _uncopyable(self, packages: set[str], reach: Reach) -> str | None:
        if unchecked := (packages & self._scopes.inherited) - self._tried:
            return f"it uses {min(unchecked)}, which was loaded before the env was built"
        if self._script_classes is not None and not self._count:
            for kind in reach.script_classes - self._script_classes:
                if "<locals>" not in kind.__qualname__:
                    return f"its factory reaches the script's {kind.__name__} only indirectly"
        return _native_code(packages - self._tried)

    def _try_copy(self, reach: Reach, *, compare_trusted: bool) -> bool:
        """Import the env's new modules once more. Return whether the trusted ones are unchanged."""
        modules = self._scopes.current.modules
        new = {name: x for name, x in modules.items() if name not in self._tried}
        is_compared = compare_trusted and _trusted_of(modules).keys() != self._trusted.keys()
        if not (new or reach.unloaded - self._tried or is_compared):
            return True
        trial.check_patches(new)

        def examine(copies: dict[str, Any]) -> dict[str, Any]:
            late = Reach(renders=reach.renders, after=reach)
            trial.follow_late_imports(late)
            reach.reasons += filter(None, [*late.reasons, _native_code(late.packages)])
            reach.draws_globally |= late.draws_globally
            self._scopes.make_private(late.packages - self._scopes.inherited)
            if earlier := (late.packages & self._scopes.inherited) - self._tried:
                reach.reasons.append(f"it uses {min(earlier)}, which was loaded before the env")
            return Fingerprint(_trusted_of(copies) if is_compared else {}).checksums

        importable = [x for x in sys.modules if x in modules and _is_importable(x, modules[x])]
        pristine = trial.import_again(self._scopes, importable, examine)
        self._tried.update(modules, reach.unloaded)
        own = Fingerprint(_trusted_of(modules) if is_compared else {}).checksums
        if (name := first_difference(own, pristine)) and self._trusted:
            raise CopyError(f"its factory changed {name}")
        return name is None

    def _share_trusted(self, may_share: bool) -> None:
        """Envs of a trusted package with no other code around them can use one copy of it."""
        trusted = _trusted_of(self._scopes.current.modules) if may_share else {}
        if trusted.keys() != self._trusted.keys():
            self._trusted = trusted
            self._snapshot = Snapshot(trusted) if trusted else None

    def _whole_state(self) -> dict[str, Any]:
        return {**process_state(), "the environment variables": dict(os.environ._data)}  # type: ignore[attr-defined]

    def audit(self) -> str | None:
        """Return a warning if the envs have changed something that they share since their start."""
        name = first_difference(self._state, self._whole_state())
        name = name or (self._snapshot.changed() if self._snapshot else None)
        if name is None or self._is_declared:
            return None
        return (
            f"envs that share a process have changed {name}, so they may affect each other. Pass "
            'workers="per_env" to keep them apart.'
        )


def apart_notice(env: int, reason: str) -> str:
    return (
        f"env {env} has a process to itself, because {reason}. With more processes than cores, "
        'stepping is slower. If these envs can\'t affect each other, pass workers="cores", or '
        f'declare metadata = {{"{DECLARATION}": True}}; workers="per_env" keeps them apart '
        "without this notice."
    )


def _native_code(packages: set[str]) -> str | None:
    for name, module in list(sys.modules.items()) if packages else ():
        if libraries.package_of(name) in packages and libraries.is_native(module):
            return f"it uses {name}, whose native code may keep state"
    return None


def _is_importable(name: str, module: Any) -> bool:
    """An env may also load a module from a path, or make one."""
    spec = getattr(module, "__spec__", None)
    if spec is None or spec.name != name:
        return False
    parent = sys.modules.get(name.rpartition(".")[0])
    finders = (x for x in sys.meta_path if hasattr(x, "find_spec"))
    return any(x.find_spec(name, getattr(parent, "__path__", None)) for x in finders)


def _trusted_of(modules: dict[str, Any]) -> dict[str, Any]:
    return {k: x for k, x in modules.items() if libraries.package_of(k) in libraries.TRUSTED}


def _layers(env: Any) -> list[Any]:
    """Return the wrappers from the outside in, and then the env."""
    layers = [getattr(env, "parallel_env", env)]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return layers


def _undeclared(layers: list[Any]) -> list[Any]:
    """A declaration covers its own layer and those under it."""
    for position, layer in enumerate(layers):
        metadata = getattr(layer, "metadata", {})
        is_passed_on = metadata is getattr(getattr(layer, "env", None), "metadata", None)
        if metadata.get(DECLARATION) and not is_passed_on:
            return layers[:position]
    return layers


def _is_declared(env: Any) -> bool:
    """Whether a declaration covers all of the env that isn't trusted anyway."""
    layers = _layers(env)
    above = _undeclared(layers)
    if len(above) == len(layers) or not _are_trusted(above):
        return False
    return not Reach().follow(above, stop_at=layers[len(above) :]).has_own_code


def _are_trusted(layers: list[Any]) -> bool:
    return all(type(layer).__module__.startswith(libraries.TRUSTED_LAYERS) for layer in layers)


def _may_render(layer: Any) -> bool:
    """Renderers start threads, and video encoders are processes."""
    bases = (base.__module__ + base.__name__ for base in type(layer).__mro__)
    return any("render" in name.lower() for name in bases)
