"""Making a worker see what the trainer saw: registry, paths, folder and environment."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, parse_env_id

from shmvec._transport import system
from shmvec._transport.messages import Context
from shmvec._transport.serial import Serializer
from shmvec.errors import SerializationError

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def thread_caps(environ: Mapping[str, str]) -> dict[str, str]:
    if "OMP_NUM_THREADS" in environ:  # The others fall back on it, and would overrule it if set.
        return {}
    return {name: "1" for name in THREAD_VARIABLES if name not in environ}


def capture(serializer: Serializer) -> Context:
    registry: dict[str, bytes | str] = {}
    for name, spec in list(gymnasium.registry.items()):
        try:
            registry[name] = serializer.dump(spec, f"the registered spec of {name}")
        except SerializationError as error:
            registry[name] = str(error)
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        cwd = None
    path = [str(entry) for entry in sys.path]
    return Context(registry, path, list(sys.argv), cwd, dict(os.environ), system.affinity())


def adopt(context: Context) -> None:
    caps = thread_caps(context.environ)
    os.environ.clear()
    os.environ.update(context.environ, **caps)
    if context.cwd is not None:
        with contextlib.suppress(OSError):
            os.chdir(context.cwd)
    sys.path[:], sys.argv[:] = context.path, context.argv
    importlib.invalidate_caches()
    system.set_affinity(context.affinity)
    adopt_registry(context.registry)
    np.random.seed()  # A fork would repeat its siblings' streams. `random` reseeds itself.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if caps and torch.get_num_threads() != 1:
            torch.set_num_threads(1)


def cap_loaded_thread_pools() -> None:
    """For workers that multiprocessing started, which loaded numpy before the caps were set."""
    if len(thread_caps(os.environ)) == len(THREAD_VARIABLES):
        with contextlib.suppress(ImportError):
            importlib.import_module("threadpoolctl").threadpool_limits(1)


def adopt_registry(registry: dict[str, bytes | str]) -> None:
    # Importing an env's package registers its ids a second time.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    for name, pickled in registry.items():
        spec = object.__new__(_LazySpec)
        named = zip(("namespace", "name", "version"), parse_env_id(name), strict=True)
        object.__getattribute__(spec, "__dict__").update(named, id=name, _pickled=pickled)
        gymnasium.registry[name] = spec


class _LazySpec(EnvSpec):
    """Unpickled on first use, so that a worker imports the modules of no env but its own."""

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name in ("id", "namespace", "name", "version"):
            return state[name]
        if isinstance(state["_pickled"], str):
            raise SerializationError(state["_pickled"])
        spec = Serializer.load(state["_pickled"], f"the registered spec of {state['id']}")
        state.pop("_pickled", None)
        state.update(vars(spec))
        object.__setattr__(self, "__class__", type(spec))
        return getattr(self, name)
