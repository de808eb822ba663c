"""SB3's `Monitor`, which is known here by its attributes, since importing it would load torch.

A Monitor empties its file when it is made. That of a rebuilt env or a spare adds to the old one.
"""

from __future__ import annotations

import builtins
import contextlib
import csv
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shmvec._foreign.gymnasium import Chain, layers_of

CLASS = "stable_baselines3.common.monitor.Monitor"
WRITER = "results_writer"
START = "t_start"
OF_THE_FILE = {WRITER, START}
"""The attributes that go with its file, whose times count from that start."""
_Env = TypeVar("_Env")


def allow_next_reset(env: object) -> None:
    """A Monitor may refuse a reset in the middle of an episode."""
    for layer in layers_of(env):
        if "allow_early_resets" in vars(layer):
            layer.needs_reset = True


def files_of(env: object) -> list[str]:
    return [monitor.results_writer.file_handler.name for monitor in _that_write(env)]


def make_appending(factory: Callable[[], _Env], paths: list[str]) -> _Env:
    """Make an env whose Monitors append to their files, and empty none of those in `paths`."""
    with protect(paths) as diverted:
        env = factory()
    for monitor in _that_write(env):
        file = monitor.results_writer.file_handler
        _append_to(diverted.get(file, file.name), monitor)
    return env


def _that_write(env: object) -> Chain:
    return [x for x in layers_of(env) if hasattr(getattr(x, WRITER, None), "file_handler")]


@contextlib.contextmanager
def protect(paths: list[str]) -> Iterator[dict[object, str]]:
    """What opens one of these files to write gets the null device. Yield the path by the file."""
    plain = builtins.open
    diverted: dict[object, str] = {}

    def diverting(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> object:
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
