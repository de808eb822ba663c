"""What shmvec knows about other packages: which ones envs may share, and which calls they may not.

Code that is listed nowhere here is the env's *own code*. Each env gets a private copy of it.
"""

from __future__ import annotations

import functools
import glob
import importlib.machinery
import importlib.metadata
import os
import site
import sys
import types
from typing import Any

_LIBRARIES = """
    Box2D OpenGL PIL _cffi_backend absl ale_py attr attrs cffi cloudpickle cv2 dateutil dill etils
    glfw gym gymnasium imageio importlib_metadata importlib_resources jinja2 llvmlite lxml
    matplotlib mujoco mpl_toolkits networkx numba numpy packaging pandas pettingzoo pkg_resources
    pyarrow pygame pymunk pyparsing pytz rich sb3_contrib scipy seaborn shapely shmvec six skimage
    sklearn stable_baselines3 sympy tqdm tree typing_extensions yaml
    _pytest hypothesis pluggy pytest
"""
LIBRARIES = frozenset([*sys.stdlib_module_names, *_LIBRARIES.split()])
"""The allowlist of libraries. All envs of a process share one copy of each."""

TRUSTED = frozenset(
    [f"gymnasium.envs.{name}" for name in ("box2d", "classic_control", "mujoco", "toy_text")]
    + ["minigrid"]
)
"""Packages of envs that change no global state. The tests compare them packed and apart."""

TRUSTED_LAYERS = (
    "ale_py.",
    "gymnasium.",
    "minigrid.",
    "stable_baselines3.common.atari_wrappers",
    "stable_baselines3.common.monitor",
)
"""The envs and wrappers in these modules draw from no global generator."""

_NATIVE_STATE = "keeps its state in native code"
_WAITS = "may wait, or start threads or processes"
_PROCESS_WIDE = "concerns the whole process"
DISPLAY = "has one current window or figure in a process"

UNSHAREABLE = {
    **dict.fromkeys(["ctypes", "cffi", "jax", "jaxlib", "tensorflow", "torch"], _NATIVE_STATE),
    **dict.fromkeys(["asyncio", "concurrent", "http", "multiprocessing", "ray"], _WAITS),
    **dict.fromkeys(["requests", "select", "selectors", "socket", "subprocess", "wandb"], _WAITS),
    **dict.fromkeys(["_socket", "urllib.request", "urllib3", "xmlrpc"], _WAITS),
    **dict.fromkeys(["_signal", "absl.flags", "fcntl", "psutil"], _PROCESS_WIDE),
    **dict.fromkeys(["logging.config", "resource", "signal"], _PROCESS_WIDE),
    **dict.fromkeys(["matplotlib.pyplot", "mujoco.viewer", "pygame.display", "tkinter"], DISPLAY),
}
"""An env whose own code uses one of these modules stays apart. The value says why."""

_CALLBACKS = "act_bias act_dyn act_gain contactfilter control passive sensor time"
UNSHAREABLE_NAMES = [
    ("cv2", "grabCut kmeans randShuffle randn randu setRNGSeed", _NATIVE_STATE),
    ("cv2", "imshow namedWindow waitKey", DISPLAY),
    ("decimal", "getcontext setcontext", _PROCESS_WIDE),
    ("locale", "setlocale", _PROCESS_WIDE),
    ("logging", "basicConfig FileHandler StreamHandler", _PROCESS_WIDE),
    ("mujoco", " ".join(f"set_mjcb_{name}" for name in _CALLBACKS.split()), _PROCESS_WIDE),
    ("numpy", "set_printoptions seterr seterrcall", _PROCESS_WIDE),
    ("numpy.random", "set_bit_generator", _PROCESS_WIDE),
    ("os", "fork popen posix_spawn system waitpid", _WAITS),
    ("os", "_exit abort chdir environ getpid kill nice putenv sched_setaffinity", _PROCESS_WIDE),
    ("pandas", "set_option", _PROCESS_WIDE),
    ("pygame.time", "delay get_ticks wait", _WAITS),
    ("scipy.integrate", "complex_ode ode", _NATIVE_STATE),
    ("threading", "Barrier Condition Event Thread Timer", _WAITS),
    ("time", "sleep", _WAITS),
    ("yaml", "add_constructor add_multi_constructor add_representer", _PROCESS_WIDE),
]
"""Single names that keep an env apart in the same way, as (module, its names, why)."""

_ENV_FOLDERS = {
    "gymnasium.envs": ("box2d", "classic_control", "mujoco", "phys2d", "tabular", "toy_text"),
    "pettingzoo": ("atari", "butterfly", "classic", "mpe", "sisl"),
}
ENV_PACKAGES = [f"{parent}.{name}" for parent, names in _ENV_FOLDERS.items() for name in names]
# Binding generators create modules with these prefixes, which all their native modules share.
_BINDINGS = ("_cython_", "nanobind", "pybind11_", "swig_runtime")
_SCRIPT = ("__main__", "__mp_main__")
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.__file__),
    )
)


@functools.cache
def package_of(module: str) -> str:
    """Return the package that is copied together with this module.

    That is the top-level package, except that each of `ENV_PACKAGES` is copied without its library.
    """
    inner = (x for x in ENV_PACKAGES if f"{module}.".startswith(f"{x}."))
    return next(inner, module.partition(".")[0])


@functools.cache
def why_unshareable(module: str) -> str | None:
    """Look a module up in `UNSHAREABLE`, by its own name or that of a package above it."""
    parent = module.rpartition(".")[0]
    return UNSHAREABLE.get(module) or (why_unshareable(parent) if parent else None)


def is_library(module: str) -> bool:
    """Whether a process has one copy of this module, whatever its envs do."""
    package = package_of(module)
    if package in LIBRARIES or package in UNSHAREABLE:
        return not _is_namesake(package, _file_of(sys.modules.get(package)))
    return package.startswith(_BINDINGS)


@functools.cache
def _is_namesake(package: str, file: str) -> bool:
    """Whether a file of the user's, such as `tree.py`, has taken the name of a library."""
    if package == "shmvec" or not _is_users(file) or is_script(package):
        return False
    if file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
        return False
    folder = os.path.dirname(file.removesuffix(f"{os.sep}__init__.py"))
    if glob.glob("*.dist-info", root_dir=folder):
        # `pip install --target` has installed the real library in this folder.
        return False
    try:  # The library itself may have been installed from a checkout.
        importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        return True
    return False


def is_script(module: str) -> bool:
    return module in _SCRIPT


def is_native(module: Any) -> bool:
    return _file_of(module).endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))


def is_users_file(module: Any) -> bool:
    """Whether the module lies outside the folders that packages are installed in."""
    file = _file_of(module)
    if not file and isinstance(module, types.ModuleType):  # It may be a folder without __init__.py.
        folders = getattr(vars(module).get("__path__"), "_path", ())
        return any(map(_is_users, folders))
    return _is_users(file)


def _is_users(path: str) -> bool:
    return bool(path) and not path.startswith(_INSTALLED) and "site-packages" not in path


def native_module_in(packages: set[str]) -> str | None:
    """Return the name of a loaded module of these packages that is native code, if there is one."""
    modules = list(sys.modules.items()) if packages else ()
    return next(
        (name for name, x in modules if package_of(name) in packages and is_native(x)), None
    )


def _file_of(module: Any) -> str:
    # `getattr` could set off a module's lazy loading.
    return str(vars(module).get("__file__") or "") if isinstance(module, types.ModuleType) else ""
