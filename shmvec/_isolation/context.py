"""Copying the trainer's paths, environment variables, limits and settings to a worker."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Mapping

from shmvec import _os
from shmvec._isolation import registry, settings
from shmvec._isolation.generators import trainers_entropy
from shmvec._wire.logs import log_levels
from shmvec._wire.messages import TrainerState
from shmvec._wire.serial import Serializer

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def thread_caps(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that limit numeric libraries to one thread, unless the user set them."""
    # The other variables default to this one, so setting them would overrule the user's value.
    if "OMP_NUM_THREADS" in environ:
        return {}
    return {name: "1" for name in THREAD_VARIABLES if name not in environ}


def capture() -> TrainerState:
    """Return a snapshot of this process's state, for workers to `adopt`."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        cwd = None
    # A child that inherits MPI's variables believes that it is an MPI rank, and hangs.
    environ = {k: x for k, x in os.environ.items() if not k.startswith(("OMPI_", "PMI_"))}
    path = [str(entry) for entry in sys.path]
    inheritance = _os.Inheritance.capture()
    entropy = trainers_entropy()
    return TrainerState(path, list(sys.argv), cwd, environ, log_levels(), inheritance, entropy)


def add_what_a_fork_would_have(trainer: TrainerState, serializer: Serializer) -> None:
    trainer.registry = trainer.registry or registry.capture(serializer)
    trainer.settings = settings.capture()
    # Unpickling any other category would import its library.
    trainer.warning_filters = [x for x in warnings.filters if x[2].__module__ == "builtins"]


def cap_threads(environ: Mapping[str, str]) -> None:
    """Limit the libraries that were loaded before the variables of `thread_caps` were set."""
    caps = thread_caps(environ)
    if len(caps) == len(THREAD_VARIABLES):
        import threadpoolctl

        threadpoolctl.threadpool_limits(1)
    if caps and (torch := sys.modules.get("torch")) and torch.get_num_threads() != 1:
        torch.set_num_threads(1)


def adopt(trainer: TrainerState) -> None:
    """Apply the trainer's snapshot to this worker process."""
    caps = thread_caps(trainer.environ)
    os.environ.clear()
    os.environ.update(trainer.environ, **caps)
    if trainer.cwd is not None:
        with contextlib.suppress(OSError):
            os.chdir(trainer.cwd)
    sys.path[:] = trainer.path
    sys.argv[:] = trainer.argv
    importlib.invalidate_caches()
    trainer.inheritance.adopt()
    if not trainer.is_copied:
        warnings.filters[:] = trainer.warning_filters  # type: ignore[index]
        settings.adopt(trainer.settings)
        registry.adopt_registry(trainer.registry)
        if trainer.program is None:  # multiprocessing has started this worker.
            cap_threads(trainer.environ)
