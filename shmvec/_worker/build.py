"""Running a factory, and describing the env that it made."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import pkgutil
from collections.abc import Iterator
from typing import Any

import gymnasium

from shmvec._transport.layout import Layout
from shmvec._transport.messages import Build, Description
from shmvec._transport.serial import Serializer
from shmvec._worker.calls import Env, layers
from shmvec.errors import SerializationError

_PACKABLE_PACKAGES = ("gymnasium", "ale_py", "stable_baselines3", "shmvec")


def make_env(factory: Any, build: Build, convert: str | None) -> Env:
    with set_aside(build.monitor_files) as old_logs:
        env = factory()
        if convert and any(base.__module__ == "gym.core" for base in type(env).__mro__):
            env = pkgutil.resolve_name(convert)(env)
        if not isinstance(env, gymnasium.Env):
            raise ValueError(f"the factory returned a {type(env).__name__}, not a gymnasium.Env")
        for path, monitor in monitors(env).items():
            if path in old_logs:
                _continue_log(monitor, old_logs[path])
                os.remove(old_logs.pop(path))
    for attribute in build.attributes:
        function, *arguments = pickle.loads(attribute)
        function(env, *arguments)
    return env


def describe(env: Env, serializer: Serializer) -> Description:
    def travels(value: Any) -> bool:
        try:
            return bool(serializer.dump_result(value, "metadata"))
        except SerializationError:
            return False

    metadata = {key: value for key, value in env.metadata.items() if travels(value)}
    details = (env.observation_space, env.action_space, metadata, env.render_mode)
    return Description(
        observation=Layout.of(env.observation_space),
        action=Layout.of(env.action_space),
        packable=_is_packable(env),
        monitor_files=list(monitors(env)),
        details=serializer.dump_result(details, "(observation_space, action_space)"),
    )


def _is_packable(env: Env) -> bool:
    declared = env.metadata.get("shmvec_packable")
    if declared is not None:
        return bool(declared)
    packages = {type(layer).__module__.partition(".")[0] for layer in layers(env)}
    return packages.issubset(_PACKABLE_PACKAGES) and env.render_mode != "human"  # One window each.


def monitors(env: Env) -> dict[str, Any]:
    """SB3's Monitors that write a file, by its path."""
    writers = ((layer, vars(layer).get("results_writer")) for layer in layers(env))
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
