"""Building several envs in one process, so that each behaves as it would in a process of its own.

Each env is built from copies (copier.py) of all that its factory can reach (survey.py), in a scope
of its own (scopes.py). If anything there is not known to be safe, the env *stays apart*: it gets a
process to itself. The first env of a worker shows whether that is needed, before any other is
built. What turns up only later (guard.py) is an error, as no env is ever built twice.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from shmvec._foreign import cloudpickle as classes
from shmvec._foreign.gymnasium import Chain, declares, layers_of
from shmvec._isolation import libraries
from shmvec._isolation.code import is_module, module_of
from shmvec._isolation.copier import Copier
from shmvec._isolation.guard import Guard
from shmvec._isolation.libraries import Use
from shmvec._isolation.scopes import Scope, Scopes
from shmvec._isolation.script import Script, digest
from shmvec._isolation.survey import DECLARATION, Survey
from shmvec._types import Factory, GymEnv
from shmvec._wire.serial import Parcel
from shmvec.errors import PackingError

Make = Callable[[Factory], GymEnv]
"""It turns a factory into an env."""
_Original = TypeVar("_Original")
_SLOWER = {Use.WAITS, Use.TORCH}


@dataclasses.dataclass
class Placed:
    """An env with its scope. Without an `env`, it has to be built in another process."""

    env: Any
    scope: Scope | None
    reason: str | None = None
    """Why the env can't share a process, or None if it can. It is "" if its metadata says so."""


def open_alone(scopes: Scopes | None, factory: Factory | Parcel) -> Factory:
    """Return the factory of an env that has this process to itself."""
    if isinstance(factory, Parcel):
        return cast("Factory", factory.open("the factory"))
    if scopes is not None and not scopes.has_built:
        scopes.has_built = True
        survey = Survey().add(factory)
        _note_script(scopes, survey)
        # Any other class of the script may have changed by the time that it is sent.
        for key, kind in list(scopes.first.classes.items()):
            if kind not in survey.classes:
                scopes.first.classes.pop(key)
    return factory


def _note_script(scopes: Scopes, survey: Survey) -> dict[str, int | None]:
    """Return the digests of the script's variables, with those that the env may change."""
    script = scopes.first.script
    assert script is not None
    names = survey.variables.get(script.module.__name__, set()) - script.known.keys()
    values = vars(script.module)
    script.known.update({name: digest(values[name]) for name in names & values.keys()})
    return dict(script.known)


class _Tenant:
    """One env's copies, and what is known of its code."""

    def __init__(self, packer: Packer, scopes: Scopes, survey: Survey) -> None:
        self.survey = survey
        self.checked = 0
        """How many of the survey's findings have been dealt with."""
        self._packer = packer
        self._scopes = scopes
        self._shares_trusted = survey.is_plain
        self._published = 0
        self.copier = Copier(
            scopes.loaded, survey.variables, self._is_shared, packer.refuse, self._on_demand
        )

    def _is_shared(self, module: str) -> bool:
        is_trusted = self._shares_trusted and libraries.is_trusted(module)
        return is_trusted or libraries.is_library(module)

    def _on_demand(self, value: object) -> None:
        self.survey.add(value)
        self._packer.judge(self)

    def move_in(self, scope: Scope, known: dict[str, int | None]) -> None:
        self.scope = scope
        scope.adopt = self.adopt
        main = sys.modules["__main__"] = self.adopt(self._scopes.originals["__main__"])
        scope.script = Script(main, known)
        self._scopes.claim_imports()

    def adopt(self, original: _Original) -> _Original:
        if not is_module(original) or libraries.is_native(original):
            self._on_demand(original)
        copied = self.copier.copy(original)
        self.publish()
        return cast("_Original", copied)

    def publish(self) -> None:
        """Let imports and pickles in this scope find the copies that have been made so far."""
        for name in self.copier.modules.keys() - sys.modules.keys():
            sys.modules[name] = self.copier.modules[name]
        for original, copied in self.copier.classes[self._published :]:
            if (key := classes.IDS.get(original)) is not None:
                classes.IDS[copied] = key
                self.scope.classes[key] = copied
        self._published = len(self.copier.classes)

    def note_imports(self, *, whole: bool) -> None:
        imported, self.scope.imported = self.scope.imported, []
        for module in imported:
            if libraries.is_own(module.__name__):
                self.survey.add_import(module, whole=whole)
            elif self._shares_trusted and self.survey.is_plain:
                self._scopes.originals[module.__name__] = module  # Later envs needn't import it.
        self.survey.look_again()


class Packer:
    """Builds the envs of one worker, one after another, and then watches over them."""

    def __init__(self, scopes: Scopes, shift: int, *, is_counted: bool) -> None:
        """`is_counted` says that the user has chosen the number of workers, whatever its speed."""
        self._scopes = scopes
        self._shift = shift
        self._tolerated = _SLOWER if is_counted else set()
        self._tenants: dict[Scope, _Tenant] = {}
        self._guard: Guard | None = None
        self._reasons: list[str] | None = None  # A list while an env can still stay apart.
        self._refusal: str | None = None
        self._common: Placed | None = None  # The first env, if it is declared packable.
        self._only: Scope | None = None  # The one scope in use, if the envs don't have one each.
        self._has_declared_class = False
        self._factories: dict[int, Factory] = {}
        self._policy_scope: Scope | None = None
        self._imports_seen = 0
        self.is_checking = True
        self.needs_switching = False
        """Whether an env's scope must be entered before each step. Trusted envs don't need that."""
        self.starts_nothing = True
        """Whether it is known that no env starts a thread or process. A declared env may do so."""

    @property
    def policy_scope(self) -> Scope:
        """The scope for a rollout's policy."""
        if self._only is not None or not self._tenants:
            return self._only or self._scopes.first
        if self._policy_scope is None:
            previous = self._scopes.current
            self._policy_scope = self._scopes.enter_new()
            previous.enter()
        return self._policy_scope

    # Building.

    def build(
        self, index: int, factory: Factory | Parcel, make: Make, *, may_refuse: bool
    ) -> Placed:
        """Build an env, and leave its scope as the current one. `make` turns a factory into an env.

        `may_refuse` is False after a restart, when envs can't move to other processes any more.
        """
        scopes, is_first = self._scopes, not self._factories
        scopes.first.enter()
        original = factory.open("the factory") if isinstance(factory, Parcel) else factory
        if self._tenants:
            scopes.claim_imports()
        survey = Survey(scopes.loaded).add(original)
        if self._common is not None:
            return self._build_declared(index, original, survey, make)
        self._has_declared_class = _has_declared_class(survey)
        known = _note_script(scopes, survey)
        tenant = _Tenant(self, scopes, survey)
        self._reasons = reasons = _reasons_before_copying(scopes, survey)
        self.judge(tenant)
        self._factories[index] = original if reasons else tenant.copier.copy(original)
        if reasons and not is_first:
            self._reasons = None
            return _elsewhere(reasons[0], may_refuse=may_refuse)
        if reasons:
            placed = Placed(make(open_alone(scopes, original)), scopes.first, reasons[0])
        else:
            self._reasons = reasons if is_first else None
            placed = self._build_copy(index, tenant, known, make)
        self._reasons = None
        if is_first and _is_declared(placed.env):
            self._common = placed = Placed(placed.env, placed.scope)
        elif placed.reason is not None and not may_refuse:
            raise _error(placed.reason)
        if self._common is not None or placed.reason is not None:
            self._only = placed.scope
            self.is_checking = self.starts_nothing = self.needs_switching = False
        return placed

    def _build_copy(
        self, index: int, tenant: _Tenant, known: dict[str, int | None], make: Make
    ) -> Placed:
        scopes, survey = self._scopes, tenant.survey
        scopes.split()
        guard = self._guard = self._guard or Guard(self.refuse)
        scope = scopes.enter_new(index + self._shift)
        self._tenants[scope] = tenant
        tenant.move_in(scope, known)
        self._arm(tenant)
        env = make(self._factories[index])
        layers, is_plain = _layers(env), survey.is_plain
        guard.allows_imports = False
        scopes.claim_imports()
        tenant.note_imports(whole=False)
        survey.add(
            *(x for x in layers if not _is_trusted(x)), skipping=tenant.copier.copies.values()
        )
        tenant.checked = 0
        self.judge(tenant, renders=env.render_mode is not None)
        if env.render_mode == "human":
            self.refuse("it has a window")
        if not env.metadata.get(DECLARATION, True):
            self.refuse("")
        is_trusted = all(map(_is_trusted, layers))
        if not (is_trusted and ((is_plain and survey.is_plain) or _left_no_code(survey, layers))):
            self._expect_own_code(layers if is_plain else [])
        self.starts_nothing &= not survey.findings and env.render_mode is None
        self._imports_seen = scopes.imports
        self.check(is_thorough=True)
        return Placed(env, scope, next(iter(self._reasons or ()), None))

    def _build_declared(self, index: int, original: Factory, survey: Survey, make: Make) -> Placed:
        assert self._common is not None and self._common.scope is not None
        unlike = "unlike the env before it, it has no declaration"
        if self._has_declared_class and not _has_declared_class(survey):
            return _elsewhere(unlike, may_refuse=True)
        scope = self._common.scope
        scope.enter()
        self._factories[index] = scope.adopt(original)
        if not _is_declared(env := make(self._factories[index])):
            raise _error(unlike)
        return Placed(env, scope)

    def factory(self, index: int) -> Factory:
        """An env that is built again keeps its copies, as it would in a process of its own."""
        return self._factories[index]

    # Judging.

    def refuse(self, reason: str) -> None:
        """The running env has done something unsafe, or is about to."""
        if self._reasons is not None:
            self._reasons.append(reason)
        elif self.is_checking and self._scopes.current in self._tenants:
            self._refusal = reason  # The env may catch the error, so `check` raises it again.
            raise _error(reason)

    def judge(self, tenant: _Tenant, *, renders: bool = False) -> None:
        """Deal with the survey's new findings. Once envs share, only unsafe ones count."""
        survey, is_early = tenant.survey, self._reasons is not None
        new, tenant.checked = survey.findings[tenant.checked :], len(survey.findings)
        likely = set(survey.likely_findings(renders=renders)) if is_early else set()
        tolerated = self._tolerated if is_early else {*_SLOWER, Use.PID}
        if self._tenants.get(self._scopes.current) is tenant:
            self._arm(tenant)
        for finding in new:
            if finding.use not in tolerated and (not finding.function or finding in likely):
                self.refuse(finding.reason)

    def _arm(self, tenant: _Tenant) -> None:
        assert self._guard is not None
        findings = tenant.survey.findings
        if any(x.use is Use.TORCH for x in findings):
            tenant.scope.switch_torch()
        for path in {x.path for x in findings if x.use is Use.DRAWS}:
            self._guard.trap(path, [vars(x) for x in tenant.scope.modules.values()])
        for name, value in tenant.survey.shared.items():
            self._guard.watch(name, value)

    def admit(self, arrivals: object, env: object) -> None:
        """Check what a call brings to the running env, as if its factory had held that."""
        if (tenant := self._tenants.get(self._scopes.current)) is None or not self.is_checking:
            return
        if len(sys.modules) != self._scopes.module_count:
            self._scopes.claim_imports()
            tenant.note_imports(whole=False)
        survey = tenant.survey
        was_plain, signs = survey.is_plain, survey.signs_of_code
        survey.add(arrivals, skipping=tenant.copier.copies.values())
        try:
            self.judge(tenant)
        finally:
            self._refusal = None  # The call hasn't run, so only that call fails.
        if survey.signs_of_code > signs or (self.needs_switching and not was_plain):
            self.starts_nothing = False
            self._expect_own_code(_layers(env))

    def _expect_own_code(self, layers: Chain) -> None:
        """Such code may draw from generators, or change the trusted classes that envs share."""
        assert self._guard is not None
        self.needs_switching = True
        for kind in {base for layer in layers for base in type(layer).__mro__}:
            home = self._scopes.originals.get(kind.__module__)
            if (
                libraries.is_trusted(kind.__module__)
                and vars(home or sys).get(kind.__name__) is kind
            ):
                self._guard.watch(kind.__name__, kind)
                for name, value in (vars(home) | dict(vars(kind))).items():
                    if type(value) in (dict, list, set, np.ndarray) and not name.startswith("__"):
                        self._guard.watch(f"{kind.__name__}.{name}", value)

    def check(self, *, is_thorough: bool) -> None:
        """Raise if an env has done something unsafe. This is quick unless it `is_thorough`."""
        if not self.is_checking or self._guard is None:
            return
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            raise _error(refusal)
        scopes = self._scopes
        if len(sys.modules) != scopes.module_count:
            scopes.claim_imports()
        if scopes.imports != self._imports_seen:
            self._imports_seen, is_thorough, previous = scopes.imports, True, scopes.current
            for scope, tenant in self._tenants.items():
                scope.enter()
                tenant.publish()
                tenant.note_imports(whole=True)
                self.judge(tenant)
            previous.enter()
        change = self._guard.changed_object()
        if change := change or (self._guard.changed_process() if is_thorough else None):
            if self._reasons is None:
                raise _error(change)
            self._reasons.append(change)


def _left_no_code(survey: Survey, layers: Chain) -> bool:
    """Whether a factory with code of its own has built trusted layers, and put none of it there."""
    if survey.assigns or survey.classes:
        return False
    members = [x for layer in layers for kind in type(layer).__mro__ for x in vars(kind).values()]
    patches = [x for x in members if callable(x) and libraries.is_own(module_of(x))]
    held = Survey().add(*layers)
    return not patches and held.is_plain and not held.is_too_large


def _reasons_before_copying(scopes: Scopes, survey: Survey) -> list[str]:
    if scopes.generator_memory is None:
        return ["shmvec can't switch the state of these global generators"]
    if any(_declaration(kind) is False for kind in survey.classes):
        return [""]
    return ["it holds too much data to copy"] * survey.is_too_large


def _elsewhere(reason: str, *, may_refuse: bool) -> Placed:
    if not may_refuse:
        raise _error(reason)
    return Placed(None, None, reason)


def _error(reason: str) -> PackingError:
    cause = f"it can't share a process with other envs: {reason or 'its metadata says so'}"
    hint = 'Pass workers="per_env".'
    return PackingError(f"{cause}. {hint}", cause=cause, hint=hint)


def _layers(env: object) -> Chain:
    """Return the user's layers, without the one that shmvec puts around a multi-agent env."""
    return layers_of(getattr(env, "parallel_env", env))


def _is_trusted(layer: object) -> bool:
    return type(layer).__module__.startswith(libraries.TRUSTED_LAYERS)


def _declaration(kind: type) -> object:
    metadata = vars(kind).get("metadata")
    return metadata.get(DECLARATION) if isinstance(metadata, dict) else None


def _has_declared_class(survey: Survey) -> bool:
    return any(map(_declaration, survey.classes))


def _is_declared(env: object) -> bool:
    """Whether the env is declared packable, with only trusted wrappers around the declaration."""
    for layer in _layers(env):
        if declares(layer, DECLARATION):
            return True
        if not _is_trusted(layer):
            return False
    return False


def apart_notice(env: int, reason: str) -> str:
    """Return the message that tells the user why an env has a process to itself."""
    return (
        f"env {env} has a process to itself, because {reason}. With more processes than cores, "
        "stepping is slower. If these envs can't affect each other, declare "
        f'metadata = {{"{DECLARATION}": True}}; workers="per_env" keeps them apart without this '
        "notice."
    )
