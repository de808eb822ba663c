"""SB3's Monitor empties its file when it is made. An env that is rebuilt goes on in the old one."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from shmvec._blocks.calls import layers
from shmvec._memory.messages import Hook


class Monitors(Hook):
    """Every face has this, as any env may be wrapped in a Monitor. The memo is their paths."""

    def make(self, factory: Callable[[], Any], memo: Any) -> Any:
        with set_aside(memo or []) as old_logs:
            env = factory()
            for path, monitor in _monitors(env).items():
                if path in old_logs:
                    _continue_log(monitor, old_logs[path])
                    os.remove(old_logs.pop(path))
        return env

    def memo(self, env: Any) -> Any:
        return list(_monitors(env))


def _monitors(env: Any) -> dict[str, Any]:
    """SB3's Monitors that write a file, by its path."""
    writers: Any = ((layer, getattr(layer, "results_writer", None)) for layer in layers(env))
    return {w.file_handler.name: layer for layer, w in writers if hasattr(w, "file_handler")}


@contextlib.contextmanager
def set_aside(paths: list[str]) -> Iterator[dict[str, str]]:
    """Keep Monitor files from a factory that would empty them, and put back those not claimed."""
    aside = {}
    for path in paths:
        kept = f"{path}.kept"
        if not os.path.exists(kept) and os.path.exists(path):  # A crashed build leaves it there.
            os.replace(path, kept)
        if os.path.exists(kept):
            aside[path] = kept
    try:
        yield aside
    finally:
        for path, kept in aside.items():
            os.replace(kept, path)


def _continue_log(monitor: Any, old_path: str) -> None:
    with open(old_path, newline="") as old:
        text = old.read()
    file = monitor.results_writer.file_handler
    file.seek(0)
    file.truncate()
    file.write(text)
    file.flush()
    with contextlib.suppress(ValueError, KeyError, TypeError):  # A file with no header.
        monitor.t_start = json.loads(text.partition("\n")[0][1:])["t_start"]
