"""What a launcher is asked to import once for all its workers, on systems where it can."""

from __future__ import annotations

from typing import NamedTuple


class Library(NamedTuple):
    """A library that a template may import once for all its workers."""

    name: str
    modules: tuple[str, ...]
    reads: tuple[str, ...]
    """The prefixes of the environment variables that it reads as it is imported."""


class Preload(NamedTuple):
    """The libraries that a launcher is asked to import ahead, on systems where it can."""

    group: str = ""
    """Vector envs of one group share a template."""
    libraries: tuple[Library, ...] = ()
    unsettled: frozenset[str] = frozenset()
    """Prefixes of variables that the envs may set. No library that reads one may be loaded."""
