"""Building several envs in one process, so that each behaves as it would in a process of its own.

Each env gets a scope with a private copy of its own code (scopes.py). If the env uses something
that can't be copied, it *stays apart*: it gets a process to itself. Three checks find such reasons.
They look at the names in the env's code (reach.py), at what its factory does to the process
(changes.py), and at what happens when its modules are imported again (trial.py).

Two kinds of env need no copy. Envs that are declared packable (layers.py) all stay in the first
scope. Envs of a trusted package get scopes, but with the same modules in each (trusted.py).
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

from shmvec._memory.serial import Parcel
from shmvec._packing import layers, libraries, trial, trusted
from shmvec._packing.changes import first_difference, process_state, shared_settings, watch_process
from shmvec._packing.layers import DECLARATION
from shmvec._packing.reach import Reach, entry_points
from shmvec._packing.scopes import Scope, Scopes
from shmvec._packing.trial import CopyError

LOG = logging.getLogger("shmvec")


@dataclasses.dataclass
class Placed:
    """An env that has been built, and the verdict on whether it may share this process."""

    env: Any
    scope: Scope
    reason: str | None = None
    """Why the env can't share a process, or None if it can. It is "" if its metadata says so."""
    is_spoiled: bool = False
    """Whether this process differs from a new one, so an env that stays apart needs another."""
    may_draw: bool = False
    """Whether the env's code names a global random generator."""


class Packer:
    """Builds the envs of one worker, one after another."""

    def __init__(self, scopes: Scopes, factories: dict[int, Any]) -> None:
        """`factories` has a parcel for each env, or the factory that a fork has inherited."""
        self._scopes = scopes
        self._factories = dict(factories)
        self._count = 0
        self._tried: set[str] = set()  # The modules that have been imported twice.
        self._from_script: list[str] = []  # The modules that every scope imports at once.
        # In a fork of the trainer, these are the script's classes that each env gets a copy of.
        self._script_classes: set[type] | None = None
        self._trusted = trusted.TrustedCopy()
        self._is_declared = False  # All envs so far are declared packable.
        # The state of the process, and the libraries' settings, after the latest env was built.
        self._state: dict[str, Any] = {}
        self._settings: dict[str, Any] = {}
        scopes.watch_imports()
        self.needs_switching = False
        """Whether an env's scope must be entered before each step. Trusted envs don't need that."""
        self.drawing: set[int] = set()
        """The envs whose code names a global generator."""
        self.starts_nothing = True
        """Whether it is known that no env starts a thread or process. A declared env may do so."""

    def open(self, index: int) -> Any:
        """Return the factory of this env, unpickled in the current scope."""
        factory = self._factories[index]
        return factory.open("the factory") if isinstance(factory, Parcel) else factory

    @functools.cached_property
    def policy_scope(self) -> Scope:
        """The scope for a rollout's policy. Envs that are declared packable all share it."""
        previous = self._scopes.current
        scope = previous if self._is_declared else self._enter_new_scope()
        previous.enter()
        return scope

    def build(self, index: int, make: Callable[[Any], Any], *, may_refuse: bool) -> Placed:
        """Build an env, decide whether it may stay here, and leave its scope as the current one.

        `make` turns a factory into an env. `may_refuse` is False after a restart, when the envs can
        no longer be moved to other processes, so a reason to stay apart is only logged.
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
        self._state = _whole_state()
        self._settings = shared_settings()
        return placed

    def _build_first(self, index: int, make: Callable[[Any], Any]) -> Placed:
        """Build the first env as in a process of its own, so that it can always stay here."""
        obstacle: str | None = None
        if self._scopes.generator_memory is None:
            obstacle = "shmvec can't switch the state of these global generators"
        elif self._scopes.ran_script:
            obstacle = self._prepare_copies(index)
        has_tried = bool(self._tried)  # A trial import leaves traces that a new process lacks.
        factory = self.open(index)
        with watch_process() as changes:
            env = make(factory)
        if obstacle is not None and not layers.is_declared(env):
            return Placed(env, self._scopes.first, obstacle, is_spoiled=has_tried)
        placed = self._judge(env, factory, changes)
        placed.is_spoiled |= has_tried
        return placed

    def _build_next(self, index: int, make: Callable[[Any], Any]) -> Placed:
        """Build a later env, on the guess that it is declared or trusted if the last one was."""
        path = set(sys.path)
        guessed_declared = self._is_declared
        guessed_trusted = bool(self._trusted.modules)
        try:
            if not guessed_declared:
                self._enter_new_scope(self._trusted.modules)
            factory = self.open(index)
            with watch_process() as changes:
                env = make(factory)
        except Exception as error:  # If the env is at fault, it will fail again in its own process.
            raise CopyError(f"building it beside another env raised {error!r:.200}") from error
        if set(sys.path) != path:
            changes.append("changed sys.path")
        if name := self._changed_setting():
            changes.append(f"changed {name}")
        placed = self._judge(env, factory, changes)
        if placed.reason is not None or self._trusted.modules or self._is_declared:
            return placed
        if guessed_declared:
            return dataclasses.replace(placed, reason="unlike others, it has no declaration")
        if guessed_trusted:
            # The guess was wrong: the env has code of its own, which might change the modules that
            # it shares. So it is built again, with its own copies.
            env.close()
            return self._build_next(index, make)
        return placed

    def _enter_new_scope(self, modules: dict[str, Any] | None = None) -> Scope:
        scope = self._scopes.enter_new(modules)
        for name in self._from_script:
            importlib.import_module(name)
        return scope

    def _prepare_copies(self, first: int) -> str | None:
        """Prepare to copy what the script has loaded. Return the reason if that can't be done.

        Under a named start method, the worker has the script's modules as the script left them.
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
        """Decide whether an env may stay. If so, its modules become private to its scope."""
        scopes = self._scopes
        every_layer = layers.layers_of(env)
        undeclared = layers.undeclared(every_layer)
        declared = every_layer[len(undeclared) :]
        self.starts_nothing &= not declared and not any(map(layers.may_render, every_layer))
        if not env.metadata.get(DECLARATION, True):
            return Placed(env, scopes.current, "")
        self._is_declared = scopes.current is scopes.first and layers.is_declared(env)
        if self._is_declared:
            return Placed(env, scopes.current)

        # First come the reasons that show without touching the process.
        reach = Reach(renders=env.render_mode is not None).follow(undeclared, stop_at=declared)
        of_factory = Reach(is_factory=True).follow([] if declared else [factory])
        reasons = [*reach.reasons, *of_factory.reasons]
        if not env.metadata.get(DECLARATION):
            reasons += [f"its factory {change}" for change in changes]
            if env.render_mode == "human":
                reasons.append("it has a window")
        packages = reach.packages | of_factory.packages | scopes.seeding_packages
        if reason := next(iter(reasons), None) or self._uncopyable(packages, reach):
            return Placed(env, scopes.current, reason)

        scopes.make_private(packages)
        has_own_state = reach.has_own_code or reach.draws_globally or scopes.seeding_packages
        is_trusted = not has_own_state and layers.are_trusted(every_layer)
        try:
            self._try_copy(reach, is_trusted=is_trusted)
        except CopyError as error:
            return Placed(env, scopes.current, str(error), is_spoiled=True)
        self.needs_switching |= not is_trusted
        self._trusted.pass_on(scopes.current.modules if is_trusted else {})
        return Placed(env, scopes.current, may_draw=reach.draws_globally)

    def _uncopyable(self, packages: set[str], reach: Reach) -> str | None:
        """Return the reason why these packages or the script's classes can't be copied, or None."""
        if unchecked := (packages & self._scopes.inherited) - self._tried:
            return f"it uses {min(unchecked)}, which was loaded before the env was built"
        if self._script_classes is not None and not self._count:
            for kind in reach.script_classes - self._script_classes:
                if "<locals>" not in kind.__qualname__:
                    return f"its factory reaches the script's {kind.__name__} only indirectly"
        return _native_code(packages - self._tried)

    def _try_copy(self, reach: Reach, *, is_trusted: bool) -> None:
        """Import the env's new modules once more, and raise `CopyError` if that shows a reason."""
        modules = self._scopes.current.modules
        new = {name: x for name, x in modules.items() if name not in self._tried}
        is_compared = is_trusted and self._trusted.needs_comparing(modules)
        if not (new or reach.unloaded - self._tried or is_compared):
            return
        trial.check_patches(new)

        def examine(copies: dict[str, Any]) -> dict[str, Any]:
            self._examine_late_imports(reach)
            return trusted.checksums(copies) if is_compared else {}

        importable = [x for x in sys.modules if x in modules and _is_importable(x, modules[x])]
        of_new_import = trial.import_again(self._scopes, importable, examine)
        self._tried.update(modules, reach.unloaded)
        if is_compared:
            self._trusted.compare(modules, of_new_import)

    def _examine_late_imports(self, reach: Reach) -> None:
        """Check the modules that the env's functions import only when they run.

        This runs in a trial's scope, so the env itself still imports them at the usual moment.
        """
        scopes = self._scopes
        late = Reach(renders=reach.renders, after=reach)
        trial.follow_late_imports(late)
        if reason := next(iter(late.reasons), None) or _native_code(late.packages):
            raise CopyError(reason)
        if earlier := (late.packages & scopes.inherited) - self._tried:
            raise CopyError(f"it uses {min(earlier)}, which was loaded before the env")
        reach.draws_globally |= late.draws_globally
        scopes.make_private(late.packages - scopes.inherited)

    def _changed_setting(self) -> str | None:
        return first_difference(self._settings, shared_settings()) or self._trusted.changed()

    def audit(self) -> str | None:
        """Return a warning if the envs have changed something that they share since their start."""
        name = first_difference(self._state, _whole_state()) or self._changed_setting()
        if name is None or self._is_declared:
            return None
        return (
            f"envs that share a process have changed {name}, so they may affect each other. Pass "
            'workers="per_env" to keep them apart.'
        )


def apart_notice(env: int, reason: str) -> str:
    """Return the message that tells the user why an env has a process to itself."""
    return (
        f"env {env} has a process to itself, because {reason}. With more processes than cores, "
        'stepping is slower. If these envs can\'t affect each other, pass workers="cores", or '
        f'declare metadata = {{"{DECLARATION}": True}}; workers="per_env" keeps them apart '
        "without this notice."
    )


def _native_code(packages: set[str]) -> str | None:
    """Return a reason to stay apart if one of these packages has loaded native code."""
    name = libraries.native_module_in(packages)
    return name and f"it uses {name}, whose native code may keep state"


def _whole_state() -> dict[str, Any]:
    return {**process_state(), "the environment variables": dict(os.environ._data)}  # type: ignore[attr-defined]


def _is_importable(name: str, module: Any) -> bool:
    """Whether `import` finds this module. An env may have made it, or loaded it from a path."""
    spec = getattr(module, "__spec__", None)
    if spec is None or spec.name != name:
        return False
    parent = sys.modules.get(name.rpartition(".")[0])
    finders = (x for x in sys.meta_path if hasattr(x, "find_spec"))
    return any(x.find_spec(name, getattr(parent, "__path__", None)) for x in finders)
