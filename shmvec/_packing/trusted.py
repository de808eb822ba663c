"""Lets envs of a trusted package share one copy of it, if no code of the user's wraps them."""

from __future__ import annotations

from typing import Any

from shmvec._packing import libraries
from shmvec._packing.changes import Fingerprint, Snapshot, first_difference
from shmvec._packing.trial import CopyError


def trusted_of(modules: dict[str, Any]) -> dict[str, Any]:
    """Return those of these modules that belong to a trusted package."""
    return {k: x for k, x in modules.items() if libraries.package_of(k) in libraries.TRUSTED}


def checksums(modules: dict[str, Any]) -> dict[str, Any]:
    """Return a checksum for each variable of the trusted ones among these modules."""
    return Fingerprint(trusted_of(modules)).checksums


class TrustedCopy:
    """The trusted modules that the next env's scope starts with, in case it is trusted too."""

    def __init__(self) -> None:
        self.modules: dict[str, Any] = {}
        self._snapshot: Snapshot | None = None
        self._is_pristine = True  # No factory has been seen to change a trusted package.

    def needs_comparing(self, modules: dict[str, Any]) -> bool:
        """Whether an env has loaded trusted modules that haven't been compared with new imports."""
        return self._is_pristine and trusted_of(modules).keys() != self.modules.keys()

    def compare(self, modules: dict[str, Any], of_new_import: dict[str, Any]) -> None:
        """Compare the modules with the checksums of a new import.

        If the factory has changed a trusted package, every later env gets its own copy.
        """
        if name := first_difference(checksums(modules), of_new_import):
            if self.modules:  # An earlier env already shares the copy that has been changed.
                raise CopyError(f"its factory changed {name}")
            self._is_pristine = False

    def pass_on(self, modules: dict[str, Any]) -> None:
        """Keep the trusted ones among these modules for the next env."""
        trusted = trusted_of(modules) if self._is_pristine else {}
        if trusted.keys() != self.modules.keys():
            self.modules = trusted
            self._snapshot = Snapshot(trusted) if trusted else None

    def changed(self) -> str | None:
        """Return the name of a variable that has changed since it was passed on, if any has."""
        return self._snapshot.changed() if self._snapshot else None
