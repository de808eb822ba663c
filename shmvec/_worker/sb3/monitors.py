"""SB3's Monitor empties its file when it is made. A rebuilt env or a spare adds to the old one."""

from __future__ import annotations

import builtins
import contextlib
import csv
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from shmvec._wire.messages import Hook
from shmvec._worker.calls import layers
from shmvec.stored import stored


@stored
class Monitors(Hook):
    """Every face has this, as any env may be wrapped in a Monitor. The memo is their paths."""

    def make(self, factory: Callable[[], Any], memo: Any) -> Any:
        with protect(memo or []) as diverted:
            env = factory()
        for monitor in _monitors(env):
            file = monitor.results_writer.file_handler
            _append_to(diverted.get(file, file.name), monitor)
        return env

    def memo(self, env: Any) -> Any:
        return [monitor.results_writer.file_handler.name for monitor in _monitors(env)]


def _monitors(env: Any) -> list[Any]:
    """Those that write a file."""
    return [x for x in layers(env) if hasattr(getattr(x, "results_writer", None), "file_handler")]


@contextlib.contextmanager
def protect(paths: list[str]) -> Iterator[dict[Any, str]]:
    """What opens one of these files to write gets the null device. Yield the path by the file."""
    plain = builtins.open
    diverted: dict[Any, str] = {}

    def diverting(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        if mode.startswith("r") or file not in paths or not os.path.exists(file):
            return plain(file, mode, *arguments, **keywords)
        null = plain(os.devnull, mode, *arguments, **keywords)
        diverted[null] = file
        return null

    if paths:
        builtins.open = diverting  # type: ignore[assignment,unused-ignore]
    try:
        yield diverted
    finally:
        builtins.open = plain


def _append_to(path: str, monitor: Any) -> None:
    """Each row is one write at the end, so several processes can share the file."""
    writer = monitor.results_writer
    writer.file_handler.close()
    writer.file_handler = open(path, "a", newline="\n")  # noqa: SIM115
    writer.logger = csv.DictWriter(writer.file_handler, writer.logger.fieldnames)
    with open(path) as file, contextlib.suppress(ValueError, KeyError, TypeError):  # No header.
        monitor.t_start = json.loads(file.readline()[1:])["t_start"]
