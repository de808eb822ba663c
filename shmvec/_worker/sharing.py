"""How the envs of one block share their process.

A *scope* is a set of modules and global generators. Either each env has its own scope, or all the
envs use the same one.
"""

from __future__ import annotations

from shmvec._isolation.packer import Make, Packer, Placed, open_alone
from shmvec._isolation.scopes import Scope, Scopes
from shmvec._types import Factory
from shmvec._wire.serial import Parcel


class Sharing:
    """Builds a block's envs in their scopes, and switches between the scopes."""

    def __init__(self, scopes: Scopes | None) -> None:
        """`scopes` is None with `workers=0`, where envs use the user's modules and generators."""
        self._scopes = scopes
        self._packer: Packer | None = None
        self._own: dict[int, Scope] = {}  # Each env's scope. It stays empty without a packer.
        self._steps = 0
        self.switches = False
        """Whether each env's scope has to be entered before its step."""

    def give_each_a_scope(self, shift: int, *, is_counted: bool) -> None:
        if self._scopes is not None:
            self._packer = Packer(self._scopes, shift, is_counted=is_counted)

    def build(
        self, index: int, factory: Factory | Parcel, make: Make, *, may_refuse: bool
    ) -> Placed:
        """Build an env in its scope. `make` turns a factory into an env."""
        if self._packer is None:
            return Placed(make(open_alone(self._scopes, factory)), self.policy_scope)
        if index in self._own:
            return Placed(make(self._packer.factory(index)), self._own[index])
        placed = self._packer.build(index, factory, make, may_refuse=may_refuse)
        if placed.env is not None and placed.scope is not None:
            self._own[index] = placed.scope
        self.switches = self._packer.needs_switching
        return placed

    def scopes_of(self, own: Scope | None) -> list[Scope]:
        """Return the scopes whose generators an env's seed seeds: the policy's, then its own."""
        return [x for x in dict.fromkeys([self.policy_scope, own]) if own and x]

    def enter(self, index: int) -> None:
        if index in self._own:
            self._own[index].enter()

    @property
    def policy_scope(self) -> Scope | None:
        """The scope in which a rollout's policy runs. Envs without their own scope use it too."""
        if self._packer is not None:
            return self._packer.policy_scope
        return self._scopes.first if self._scopes else None

    @property
    def starts_nothing(self) -> bool:
        """Whether the envs were seen to start no thread and no process in a step."""
        return self._packer is not None and self._packer.starts_nothing

    def admit(self, arrivals: object, env: object) -> None:
        """Raise if what a call or a reset brings to this env is not safe in a shared process."""
        if self._packer is not None:
            self._packer.admit(arrivals, env)
            self.switches = self._packer.needs_switching

    def check(self, *, is_step: bool) -> None:
        """Raise if the envs have affected each other. The slow checks follow steps 1, 2, 4, ..."""
        self._steps += is_step
        if self._packer is not None:
            self._packer.check(is_thorough=not is_step or self._steps.bit_count() == 1)
