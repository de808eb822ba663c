"""Importing a library into the template, which must remain safe to fork."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib
import os
import sys
import threading
import warnings


@dataclasses.dataclass
class Load:
    """Modules to import, with the variables and the path that a worker would have."""

    modules: tuple[str, ...]
    environ: dict[str, str]
    path: list[str]

    def run(self) -> bool:
        """Import the modules, and return whether that has left no new thread running."""
        before = _threads()
        os.environ.clear()
        os.environ.update(self.environ)
        # pandas imports pyarrow if it can, whose allocator would start a thread.
        os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
        sys.path[:] = self.path
        os.chdir("/")  # matplotlib would read its settings from an earlier env's folder.
        importlib.invalidate_caches()
        for module in self.modules:
            # A name may turn out not to be a module. A worker will report any real error.
            with contextlib.suppress(Exception):
                importlib.import_module(module)
        gc.freeze()  # A collection in a worker would otherwise copy every page that it visits.
        if _threads() > before:
            _stop_thread_pools()
        return _threads() <= before


def _threads() -> int:
    try:
        return len(os.listdir("/proc/self/task"))
    except OSError:
        return threading.active_count()


def _stop_thread_pools() -> None:
    """Fork once, which makes a fork-aware pool such as OpenBLAS's stop until its next use."""
    with warnings.catch_warnings(), contextlib.suppress(OSError):
        warnings.simplefilter("ignore")  # Python warns of a fork beside threads.
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
