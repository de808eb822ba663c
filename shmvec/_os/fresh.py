"""Starting a fresh interpreter that runs one function of shmvec's, and not the user's script."""

from __future__ import annotations

import json
import pkgutil
import subprocess
import sys

IS_FROZEN = bool(getattr(sys, "frozen", False))
_MARKER = "--shmvec-process"
_BOOT = f"sys.path[:] = json.loads(sys.argv.pop(1)); import {__name__}; {__name__}.enter()"


def command(entry: str, arguments: list[str], path: list[str], first: str = "pass") -> list[str]:
    """Return the command line that runs `entry`, given as "module:function", with `arguments`.

    `path` becomes `sys.path`. `first` is a statement to run before shmvec's slow imports.
    """
    if IS_FROZEN:  # A frozen app has no interpreter but itself. Its runtime hook calls `enter`.
        return [sys.executable, _MARKER, entry, *arguments]
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    code = f"import json, os, sys; {first}; {_BOOT}"
    return [sys.executable, *flags, "-c", code, json.dumps(path), _MARKER, entry, *arguments]


def enter() -> None:
    """Call the function that the command line names. That function never returns."""
    _, _, entry, *arguments = sys.argv
    pkgutil.resolve_name(entry)(*arguments)
