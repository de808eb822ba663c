"""What is known to hold no state that two envs could share."""

from __future__ import annotations

import random
import sys
import types
from typing import Any

import numpy as np

SAFE_PACKAGES = (
    "gymnasium",
    "ale_py",
    "minigrid",
    "stable_baselines3.common.atari_wrappers",
    "stable_baselines3.common.monitor",
)
"""The tests compare these packed and apart."""

_LIBRARY = """abc bisect builtins cmath collections contextlib copy cv2 dataclasses enum fractions
    functools heapq itertools json math numbers numpy operator re reprlib statistics string struct
    types typing typing_extensions scipy.constants scipy.fft scipy.integrate scipy.interpolate
    scipy.linalg scipy.ndimage scipy.signal scipy.sparse scipy.spatial scipy.special
    logging.getLogger logging.Logger logging.debug logging.info logging.warning logging.error
    genericpath ntpath posixpath random.Random time.monotonic time.perf_counter time.time
    warnings.warn"""
_STATELESS = (*SAFE_PACKAGES, *_LIBRARY.split())

# The names within those packages that do reach beyond their arguments.
_EXCEPTIONS = {
    "builtins": """__import__ breakpoint compile delattr eval exec exit globals input open quit
        setattr vars""",
    "cv2": """destroyAllWindows grabCut imshow imwrite kmeans namedWindow randn randShuffle randu
        setNumThreads setRNGSeed VideoCapture VideoWriter waitKey""",
    "functools": "cache lru_cache singledispatch",
    "gymnasium": "AsyncVectorEnv HumanRendering make_vec register",
    "numpy": """load_library memmap open_memmap rand randn save savetxt savez savez_compressed
        set_printoptions seterr seterrcall""",
    "operator": "attrgetter methodcaller",
    "scipy": "complex_ode ode rand random random_array rvs",
}
GLOBAL_GENERATORS = (np.random.mtrand._rand, random.random.__self__)  # type: ignore[attr-defined,unused-ignore]


def is_within(name: str, packages: tuple[str, ...]) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def name_of(thing: Any, reached_by: str = "") -> str:
    """Where a function or class comes from. Native ones don't always say."""
    if isinstance(thing, types.FunctionType):  # `functools.wraps` can't disguise this.
        module = thing.__globals__.get("__name__")
    elif isinstance(thing, types.MethodDescriptorType | types.WrapperDescriptorType):
        module = thing.__objclass__.__module__
    else:
        module = getattr(thing, "__module__", None)
    if not isinstance(module, str):
        return reached_by or repr(thing)
    module = "collections" if module.startswith("namedtuple_") else module
    module = module if module.startswith("__") else module.lstrip("_")
    return f"{module}.{getattr(thing, '__name__', type(thing).__name__)}"


def is_stateless(name: str) -> bool:
    package, last = name.partition(".")[0], name.rpartition(".")[2]
    return is_within(name, _STATELESS) and last not in _EXCEPTIONS.get(package, "").split()


def is_library(name: str) -> bool:
    """Whether it is judged by its name. All else is judged by its code."""
    package = name.partition(".")[0]
    large = ("numpy", "scipy", "cv2", "torch", "jax", "tensorflow")
    is_standard = not sys.stdlib_module_names.isdisjoint([package, f"_{package}"])
    return is_standard or package in large or is_within(name, _STATELESS)


def is_global_generator(thing: Any, name: str = "") -> bool:
    """The generator itself, or any of the functions that draw from it or seed it."""
    owner = getattr(thing, "__self__", thing)
    if any(owner is generator for generator in GLOBAL_GENERATORS):
        return True
    makes_one = isinstance(thing, type) or name.endswith(".default_rng")
    return is_within(name, ("numpy.random", "random")) and not makes_one
