"""Copying library settings that affect results, such as torch's default dtype, to workers.

Only a worker that starts afresh needs this. Values that equal the library's default are left out,
so a worker's own environment variables still apply to them.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from shmvec._isolation.importing import after_import

LibrarySettings = dict[str, dict[str, object]]
"""Values by library and setting. They are plain data, so unpickling them imports no library."""


class _Setting(NamedTuple):
    default: object
    read: Callable[[ModuleType], object]
    write: Callable[[ModuleType, Any], object]


def _attribute(path: str, default: object) -> _Setting:
    owner, _, name = path.rpartition(".")
    find = operator.attrgetter(owner)
    return _Setting(default, operator.attrgetter(path), lambda x, to: setattr(find(x), name, to))


def _jax_option(name: str, default: object) -> _Setting:
    def read(jax: ModuleType) -> object:
        value = jax.config.values[name]
        return getattr(value, "value", value)  # Some options are Enum members.

    return _Setting(default, read, lambda jax, to: jax.config.update(name, to))


_VARIES = object()  # The default depends on the library's version, so the value is always carried.
_JAX_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": _VARIES,
    "jax_random_seed_offset": 0,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_disable_jit": False,
    "jax_debug_nans": False,
    "jax_debug_infs": False,
}
_SETTINGS: dict[str, dict[str, _Setting]] = {
    "decimal": {
        "context": _Setting(
            _VARIES, lambda x: x.getcontext().copy(), lambda x, to: x.setcontext(to)
        )
    },
    "jax": {name: _jax_option(name, default) for name, default in _JAX_DEFAULTS.items()},
    "keras": {
        "floatx": _Setting(
            "float32", lambda x: x.backend.floatx(), lambda x, to: x.backend.set_floatx(to)
        )
    },
    "matplotlib": {
        "style": _Setting(
            _VARIES,
            lambda x: pickle.dumps({k: y for k, y in dict.items(x.rcParams) if k != "backend"}),
            lambda x, to: x.rcParams.update(pickle.loads(to)),
        )
    },
    "sys": {
        "depth": _Setting(
            1000, lambda x: x.getrecursionlimit(), lambda x, to: x.setrecursionlimit(to)
        )
    },
    "mpmath": {"precision": _attribute("mp.prec", 53)},
    "numpy": {
        "errors": _Setting(
            {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
            # The modes "call" and "log" are left out, because they need the trainer's callback.
            lambda x: {k: mode for k, mode in x.geterr().items() if mode not in ("call", "log")},
            lambda x, to: x.seterr(**to),
        )
    },
    "torch": {
        "dtype": _Setting(
            "float32",
            lambda x: str(x.get_default_dtype()).removeprefix("torch."),
            lambda x, to: x.set_default_dtype(getattr(x, to)),
        ),
        "device": _Setting(
            "cpu", lambda x: str(x.get_default_device()), lambda x, to: x.set_default_device(to)
        ),
        "matmul": _Setting(
            "highest",
            lambda x: x.get_float32_matmul_precision(),
            lambda x, to: x.set_float32_matmul_precision(to),
        ),
        "deterministic": _Setting(
            0,
            lambda x: x.get_deterministic_debug_mode(),
            lambda x, to: x.set_deterministic_debug_mode(to),
        ),
        "flush_denormal": _Setting(
            False,
            lambda _: sys.float_info.min / 2 == 0,  # torch has no getter for this setting.
            lambda x, to: x.set_flush_denormal(to),
        ),
        "fp32_precision": _attribute("backends.fp32_precision", "none"),
        "cudnn_tf32": _attribute("backends.cudnn.allow_tf32", True),
        "cudnn_benchmark": _attribute("backends.cudnn.benchmark", False),
        "cudnn_deterministic": _attribute("backends.cudnn.deterministic", False),
        "mkldnn": _attribute("backends.mkldnn.enabled", True),
    },
}


def capture() -> LibrarySettings:
    settings: LibrarySettings = {}
    for library in _SETTINGS.keys() & sys.modules.keys():
        for name, setting in _SETTINGS[library].items():
            with contextlib.suppress(Exception):  # This version of the library has no such setting.
                if (value := setting.read(sys.modules[library])) != setting.default:
                    settings.setdefault(library, {})[name] = value
    return settings


def adopt(settings: LibrarySettings) -> None:
    """Set up the libraries that are loaded now, and each of the others when it is imported."""
    for library in settings.keys() & sys.modules.keys():
        _apply(settings, sys.modules[library])
    if later := settings.keys() - sys.modules.keys():
        after_import(later, functools.partial(_apply, settings))


def _apply(settings: LibrarySettings, library: ModuleType) -> None:
    for name, value in settings[library.__name__].items():
        _SETTINGS[library.__name__][name].write(library, value)
