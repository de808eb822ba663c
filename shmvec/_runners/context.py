"""Copying the trainer's paths, environment variables, limits and settings to a worker."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping

import gymnasium

from shmvec import _os
from shmvec._memory.serial import Serializer
from shmvec._protocol.messages import TrainerState
from shmvec._runners import settings
from shmvec._runners.logs import log_levels
from shmvec.errors import SerializationError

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


def capture(serializer: Serializer) -> TrainerState:
    """Return a snapshot of this process's state, for workers to `adopt`."""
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
    # A child that inherits MPI's variables believes that it is an MPI rank, and hangs.
    environ = {k: x for k, x in os.environ.items() if not k.startswith(("OMPI_", "PMI_"))}
    path = [str(entry) for entry in sys.path]
    inheritance = _os.Inheritance.capture()
    return TrainerState(
        registry, path, list(sys.argv), cwd, environ, log_levels(), inheritance, settings.capture()
    )


def adopt(trainer: TrainerState, start_method: str | None) -> None:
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
    if start_method != "fork":
        settings.adopt(trainer.settings)
    if start_method is not None and len(caps) == len(THREAD_VARIABLES):
        import threadpoolctl

        threadpoolctl.threadpool_limits(1)  # This worker loaded numpy before the caps were set.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if caps and torch.get_num_threads() != 1:
            torch.set_num_threads(1)
