"""Choosing the libraries that the template imports, so that workers share one copy of each."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shmvec._os import Library, Preload
from shmvec._runners.needs import Needs

_SB3 = "stable_baselines3"
_PILLOW = ("PILLOW_",)
_MATPLOTLIB = ("MPL", "MATPLOTLIB", *_PILLOW)
_IMAGEIO = ("IMAGEIO_FORMAT_ORDER", *_PILLOW)
_PANDAS = ("PANDAS_",)
_SCIPY = ("SCIPY_",)
_TORCH = ("TORCH", "PYTORCH_", "OMP_", "MKL_")
LIBRARIES: dict[str, tuple[str, ...]] = {
    "PIL": _PILLOW,
    "glfw": ("PYGLFW_",),
    "imageio": _IMAGEIO,
    "matplotlib": _MATPLOTLIB,
    "mujoco": ("MUJOCO_GL", "PYOPENGL_", "PYGLFW_"),
    "networkx": ("NETWORKX_",),
    "numba": ("NUMBA_", *_SCIPY),
    "pandas": _PANDAS,
    "pygame": ("PYGAME_FREETYPE", "PYGAME_BLEND"),
    "scipy": _SCIPY,
    "shapely": (),
    "skimage": ("SKIMAGE_", *_SCIPY, *_IMAGEIO),
    "sklearn": ("SKLEARN_", *_SCIPY, *_PANDAS),
    "torch": _TORCH,
    _SB3: (*_TORCH, *_MATPLOTLIB, *_PANDAS),
}
"""The libraries that are safe to import before a fork.

Each maps to the prefixes of the environment variables that it reads during its import, including
those read by the libraries that it imports.
"""

_PREFIXES = frozenset(prefix for prefixes in LIBRARIES.values() for prefix in prefixes)
# Code with one of these words may set variables whose names it doesn't spell out.
_SETS_ANY_VARIABLE = {"environ.update", "putenv", "load_dotenv"}
# These modules choose a window system or load a driver, which each process must do for itself.
_NEVER = ("matplotlib.backends", "mujoco.viewer", "mujoco.egl", "mujoco.osmesa", "numba.cuda")


def needs_of(factories: Sequence[Any]) -> Needs:
    return Needs(factories, LIBRARIES)


def choose(
    needs: Needs, environ: Mapping[str, str], per_env: Iterable[Mapping[str, str]]
) -> Preload:
    """Return the libraries that the template should import for these envs.

    A library is left out if an env may set a variable that the library reads during its import.
    `per_env` holds the variables that the `environ` option gave.
    """
    modules: dict[str, list[str]] = {}
    for module in sorted(needs.modules):
        if not module.startswith(_NEVER):
            modules.setdefault(module.partition(".")[0], []).append(module)
    unsettled = _unsettled(needs.words.union(*per_env))
    if _SB3 in modules:
        # A worker would import SB3 as it unpickles the factory, before the env can set anything.
        unsettled -= set(LIBRARIES[_SB3])
        modules[_SB3].insert(0, f"{_SB3}.common.env_util")
    if environ.get("MUJOCO_GL", "").lower().strip() in ("egl", "osmesa"):
        modules.pop("mujoco", None)  # Its import would load the graphics driver.
    libraries = tuple(
        Library(name, tuple(names), LIBRARIES[name])
        for name, names in modules.items()
        if unsettled.isdisjoint(LIBRARIES[name])
    )
    # Workers that don't need torch shouldn't carry it, so envs that do get another template.
    has_torch = any(library.name in ("torch", _SB3) for library in libraries)
    return Preload("torch" if has_torch else "", libraries, frozenset(unsettled))


def _unsettled(words: set[str]) -> set[str]:
    """Return the prefixes of the variables that an env may set before it imports a library."""
    if words & _SETS_ANY_VARIABLE:
        return set(_PREFIXES)
    names = [word for word in words if word.isupper()]
    unsettled = {x for x in _PREFIXES if any(name.startswith(x) for name in names)}
    if os.path.exists("matplotlibrc"):  # matplotlib reads it from the current folder.
        unsettled.add("MPL")
    return unsettled


class VariableCheck:
    """Warns if an env sets a variable after the template imported the library that reads it.

    `choose` normally prevents this, but it can miss a computed name, or code that it didn't reach.
    """

    def __init__(self) -> None:
        exempt = LIBRARIES[_SB3] if _SB3 in sys.modules else ()
        self._readers = {
            prefix: name
            for name, prefixes in LIBRARIES.items()
            if name in sys.modules
            for prefix in prefixes
            if prefix not in exempt
        }
        self._before = self._values()

    def _values(self) -> set[tuple[str, str]]:
        prefixes = tuple(self._readers)
        return {(name, os.environ[name]) for name in os.environ if name.startswith(prefixes)}

    def notices(self) -> dict[str, str]:
        return {
            f"late {name}": (
                f"an env set {name} as it was made, but its worker started with {library} already "
                "imported, so the value may have no effect. Set it before you make the vector env, "
                "or with the `environ` option."
            )
            for name, _ in self._values() ^ self._before
            for prefix, library in self._readers.items()
            if name.startswith(prefix)
        }
