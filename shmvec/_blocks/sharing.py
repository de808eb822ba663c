"""How the envs of one block share their process.

A *scope* is a set of modules and global generators. Either each env has its own scope, or all the
envs use the same one.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from shmvec._memory.counters import Phase
from shmvec._memory.serial import Parcel
from shmvec._packing import Packer, Placed
from shmvec._packing.scopes import Scope, Scopes


class Sharing:
    """Builds a block's envs in their scopes, and switches between the scopes."""

    def __init__(self, scopes: Scopes | None) -> None:
        """`scopes` is None with `workers=0`, where envs use the user's modules and generators."""
        self._scopes = scopes
        self._packer: Packer | None = None
        self._own: dict[int, Scope] = {}  # Each env's scope. It stays empty without a packer.
        self._has_later_code = False
        self._audits: collections.Counter[Phase] = collections.Counter()
        self.switches = False
        """Whether each env's scope has to be entered before its step."""

    def give_each_a_scope(self, factories: dict[int, Any]) -> None:
        if self._scopes is not None:
            self._packer = Packer(self._scopes, factories)

    def keep_one_env(self) -> None:
        self._packer = None
        self.switches = False

    def build(
        self, index: int, factory: Any, make: Callable[[Any], Any], *, may_refuse: bool
    ) -> Placed:
        """Build an env in its scope. `make` turns a factory into an env."""
        if self._packer is None:
            opened = factory.open("the factory") if isinstance(factory, Parcel) else factory
            return Placed(make(opened), self._own.get(index) or self.policy_scope)
        # A rebuilt env keeps its modules, just as it would in a process of its own.
        if index in self._own:
            return Placed(make(self._packer.open(index)), self._own[index])
        placed = self._packer.build(index, make, may_refuse=may_refuse)
        self._own[index] = placed.scope
        self.switches |= self._packer.needs_switching
        return placed

    def enter(self, index: int) -> None:
        if index in self._own:
            self._own[index].enter()

    @property
    def policy_scope(self) -> Any:
        """The scope in which a rollout's policy runs. Envs without their own scope use it too."""
        if self._packer is not None:
            return self._packer.policy_scope
        return self._scopes.first if self._scopes else None

    @property
    def starts_nothing(self) -> bool:
        """Whether the envs were seen to start no thread and no process in a step."""
        return self._packer is not None and self._packer.starts_nothing and not self._has_later_code

    def may_draw(self, index: int) -> bool:
        """Whether the env's code was seen to name a global generator."""
        return self._packer is not None and index in self._packer.drawing

    def note_users_code(self) -> None:
        """Record that a call may have given an env new code, which the packer has not examined."""
        self._has_later_code = True
        self.switches = self._packer is not None

    def audit(self, occasion: Phase, notices: dict[str, str]) -> None:
        """Warn if the envs affect each other. To stay cheap, it checks on calls 1, 2, 4, 8, ..."""
        self._audits[occasion] += 1
        is_due = self._audits[occasion].bit_count() == 1
        if is_due and self._packer is not None and (warning := self._packer.audit()):
            notices["sharing"] = warning
