"""What shmvec knows about other packages, and what envs that share a process may use of them.

Code that is no library is the env's *own code*, and each env gets a copy of it. A library exists
once in a process, so any use of one that is not listed here keeps an env apart.
"""

from __future__ import annotations

import enum
import functools
import glob
import importlib.machinery
import importlib.metadata
import os
import site
import sys
import types


class Use(enum.Enum):
    """What follows from using something. The value ends a sentence in the report."""

    FREE = ""
    WAITS = "may wait, or start threads or processes"
    """It changes no result, but a process each is faster."""
    TORCH = "needs torch"
    """The same holds, if each env gets its own state of torch's generator."""
    PID = "is the same for all envs of a process"
    DRAWS = "draws on the one window or figure of a process"
    UNKNOWN = "may keep state that envs would share"


def _paths(**by_package: str) -> list[str]:
    return [f"{package}.{name}" for package, names in by_package.items() for name in names.split()]


# These keep no state that a result depends on, but for the `_EXCEPTIONS` below.
_STATELESS = """
    Box2D PIL abc ale_py array attr attrs base64 bisect builtins bz2 calendar cloudpickle cmath
    collections contextlib copy csv cv2 dataclasses datetime dateutil dill enum errno etils fnmatch
    fractions functools glob gym gymnasium gzip hashlib heapq imageio importlib_resources inspect io
    itertools jinja2 json lxml lzma math mujoco networkx numbers numpy operator packaging pandas
    pathlib pettingzoo pickle platform pprint pyarrow pymunk pytz queue random re scipy secrets
    shapely shmvec shutil six skimage sklearn statistics string struct sympy tempfile textwrap tqdm
    traceback tree types typing typing_extensions unicodedata uuid weakref xml yaml zipfile zlib
    __future__
"""
_PARTS_THAT_ARE_FREE = _paths(
    argparse="Namespace",
    ctypes="c_int8 c_int16 c_int32 c_int64 c_uint8 c_uint16 c_uint32 c_uint64 c_byte c_long",
    decimal="Decimal",
    importlib="import_module metadata resources util.find_spec",
    logging="getLogger debug info warning error exception critical log Logger NullHandler",
    matplotlib="""
        backends cm collections colormaps colors figure lines patches path transforms use
        pyplot.close pyplot.cm pyplot.get_cmap
    """,
    os="""
        PathLike access close cpu_count environ fspath fsync getcwd getenv linesep listdir makedirs
        mkdir name open path remove rename replace scandir sep stat unlink urandom walk write
    """,
    pygame="""
        Color Rect Surface Vector2 Vector3 base.init base.quit color display.quit draw font freetype
        gfxdraw image init locals mask math quit rect sprite surface surfarray time.Clock transform
    """,
    stable_baselines3="""
        common.atari_wrappers common.env_util common.envs common.monitor common.running_mean_std
        common.type_aliases
    """,
    resource="getrlimit getrusage",
    sb3_contrib="common.envs common.wrappers",
    sys="argv exc_info exit float_info getsizeof intern path stderr stdout version_info",
    threading="Lock RLock current_thread get_ident",
    time="""
        ctime gmtime localtime mktime monotonic monotonic_ns perf_counter perf_counter_ns strftime
        strptime time time_ns
    """,
    warnings="warn",
)
_WAITS = [
    *["asyncio", "concurrent", "http", "multiprocessing", "psutil", "requests", "select"],
    *["socket", "subprocess", "threading", "urllib", "urllib3", "xmlrpc"],
    *_paths(
        ctypes="string_at",
        os="_exit abort fork kill popen sched_getaffinity system waitpid",
        time="sleep",
    ),
]
_TORCH = [
    *["sb3_contrib", "stable_baselines3"],
    *_paths(
        torch="""
            Generator Size Tensor distributions enable_grad from_numpy inference_mode linalg load
            manual_seed nn no_grad random.manual_seed autograd.grad_mode operator
        """
    ),
]
_DRAWS = ["OpenGL", "glfw", "matplotlib", "mpl_toolkits", "pygame", "seaborn", "mujoco.viewer"]
_USES = {
    **dict.fromkeys(_DRAWS + _paths(cv2="imshow namedWindow waitKey"), Use.DRAWS),
    **dict.fromkeys(_WAITS, Use.WAITS),
    **dict.fromkeys(_TORCH, Use.TORCH),
    **dict.fromkeys(_STATELESS.split() + _PARTS_THAT_ARE_FREE, Use.FREE),
    "os.getpid": Use.PID,
}
# These go by package and last name, since a function's own module is often a private one.
_EXCEPTIONS = _paths(
    builtins="__import__ eval exec globals",
    cv2="grabCut kmeans randShuffle randn randu setRNGSeed",
    mujoco=" ".join(
        f"set_mjcb_{name}"
        for name in [
            "act_bias",
            "act_dyn",
            "act_gain",
            "contactfilter",
            "control",
            "passive",
            "sensor",
            "time",
        ]
    ),
    numpy="set_bit_generator set_printoptions seterr seterrcall",
    pandas="options set_option",
    scipy="complex_ode ode",
    yaml="add_constructor add_multi_constructor add_representer",
)
_NATIVE_NAMES = {"posix": "os", "nt": "os", "posixpath": "os.path", "ntpath": "os.path"}
_NATIVE_NAMES |= {"genericpath": "os.path", "_thread": "threading"}

_OTHER_LIBRARIES = """
    _cffi_backend absl cffi importlib_metadata jax jaxlib llvmlite numba pkg_resources pyparsing ray
    rich tensorflow threadpoolctl wandb _pytest hypothesis pluggy pytest
"""
LIBRARIES = frozenset(
    [*sys.stdlib_module_names, *_OTHER_LIBRARIES.split(), *(x.partition(".")[0] for x in _USES)]
)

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
    "stable_baselines3.common.env_util",
    "stable_baselines3.common.monitor",
)
"""The envs and wrappers in these modules draw from no global generator."""

_ENV_FOLDERS = {
    "gymnasium.envs": ("box2d", "classic_control", "mujoco", "phys2d", "tabular", "toy_text"),
    "pettingzoo": ("atari", "butterfly", "classic", "mpe", "sisl"),
}
ENV_PACKAGES = [f"{parent}.{name}" for parent, names in _ENV_FOLDERS.items() for name in names]
# Binding generators create modules with these prefixes, which all their native modules share.
_BINDINGS = ("_cython_", "nanobind", "pybind11_", "swig_runtime")
_SCRIPT = ("__main__", "__mp_main__")
_namesakes: set[str] = set()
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
def use_of(path: str) -> Use:
    """Look up something in a library, such as "os.path.join". The longest listed start counts."""
    package, *names = path.split(".")
    if any(f"{package}.{name}" in _EXCEPTIONS for name in names):
        return Use.UNKNOWN
    parts = [*_NATIVE_NAMES.get(package, package).split("."), *names]
    if parts[0].startswith("_") and parts[0][1:] in sys.stdlib_module_names:
        parts[0] = parts[0][1:]  # As `_heapq` is the native half of `heapq`.
    starts = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
    return next((_USES[start] for start in starts if start in _USES), Use.UNKNOWN)


def is_library(module: str) -> bool:
    """Whether a process has one copy of this module, whatever its envs do."""
    package = package_of(module)
    if package in LIBRARIES:
        if _is_namesake(package, file_of(sys.modules.get(package))):
            _namesakes.add(package)  # A scope may have put it aside when it is asked for next.
        return package not in _namesakes
    return package.startswith(_BINDINGS)


def is_trusted(module: str) -> bool:
    return package_of(module) in TRUSTED


def is_own(module: str) -> bool:
    """Whether this is code that nothing is known of."""
    return not is_library(module) and not is_trusted(module)


@functools.cache
def _is_namesake(package: str, file: str) -> bool:
    """Whether a file of the user's, such as `tree.py`, has taken the name of a library."""
    if package == "shmvec" or not is_users(file) or is_script(package):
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


def is_native(module: object) -> bool:
    return file_of(module).endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))


def is_users_module(name: str) -> bool:
    """Whether the module is the script, or was loaded from a file of the user's."""
    return is_script(name) or is_users_file(sys.modules.get(name))


def is_users_file(module: object) -> bool:
    """Whether the module lies outside the folders that packages are installed in."""
    file = file_of(module)
    if not file and isinstance(module, types.ModuleType):  # It may be a folder without __init__.py.
        folders = getattr(vars(module).get("__path__"), "_path", ())
        return any(map(is_users, folders))
    return is_users(file)


def is_users(path: str) -> bool:
    return bool(path) and not path.startswith(_INSTALLED) and "site-packages" not in path


def file_of(module: object) -> str:
    # `getattr` could set off a module's lazy loading.
    return str(vars(module).get("__file__") or "") if isinstance(module, types.ModuleType) else ""
