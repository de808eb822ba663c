"""Reading the stored files of earlier versions. Each function here goes by a file's version.

Those files also name private modules in their pickles. `MOVED` says where these are now. Files of
`learn_or_resume` of version 1 need torch, so sb3/_resuming/version1.py reads them.
"""

from __future__ import annotations

import importlib
import io
import pickle
from typing import IO, Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

MOVED = {
    "shmvec._blocks": "shmvec._worker",
    "shmvec._blocks.saving": "shmvec._saving.envs",
    "shmvec._blocks.saving.pickling": "shmvec._saving.pickling",
    "shmvec._checkpoint.saving": "shmvec._saving.envs",
    "shmvec._checkpoint.saving.contents": "shmvec._saving.contents",
    "shmvec._checkpoint.saving.views": "shmvec._saving.views",
    "shmvec._memory": "shmvec._wire",
    "shmvec._protocol": "shmvec._wire",
    "shmvec._sb3_hook": "shmvec._worker.sb3",
    "shmvec._transport": "shmvec._wire",
    "shmvec.multiagent._AsOneEnv": "shmvec._formats.migration.AgentsAsOneEnv",
    "shmvec.compiled._lanes.LanesAsOneEnv": "shmvec._formats.migration.LanesAsOneEnv",
    "shmvec.compiled._lanes.BatchedLanes": "shmvec.compiled._batched.BatchedLanes",
}
"""The longest key that a name begins with counts."""


class StoredFileUnpickler(pickle.Unpickler):
    """Loads a stored pickle, and looks for each class or function where it is now."""

    def __init__(self, data: bytes | IO[bytes]) -> None:
        super().__init__(io.BytesIO(data) if isinstance(data, bytes) else data)

    def find_class(self, module: str, name: str) -> Any:
        old, rest = f"{module}.{name}", ""
        while old and old not in MOVED:
            old, _, last = old.rpartition(".")
            rest = f".{last}{rest}"
        if old:
            module, _, name = f"{MOVED[old]}{rest}".rpartition(".")
        return super().find_class(module, name)


def unpickle(data: bytes) -> Any:
    """Load an object from a stored file of any version."""
    return StoredFileUnpickler(data).load()


def upgrade_checkpoint(content: dict[str, Any], version: int) -> None:
    """Bring the content of a checkpoint into today's form."""
    if version > 2:
        return
    content["is_whole"] = True
    if content["facts"]["kind"] == "lanes":
        content.setdefault("tables", None)  # Without them, each lane's record has its own.
        return
    content["tables"] = {}
    for entry in content["envs"]:
        calls = entry["kept_calls"]
        entry["kept_calls"] = [(x, {"keep_as": name, "after_reset": True}) for name, x in calls]
        state = entry["state"] | {"wrappers": None, "has_own_stream": False}
        if version == 1:  # An env whose place in its episode is unknown counts as in the middle.
            entry["sharing"] = None
            state = {"own_generators": None, "doubts": (), "episode_length": 1, **state}
        entry["state"] = state | {"data": state["data"] and upgrade_env(state["data"])}


def upgrade_env(data: Any) -> Any:
    """Upgrade one env's state. A replay file may hold one, with no version beside it."""
    if isinstance(data, bytes):  # Version 1 held the layers alone.
        return {**upgrade_env({"pickle": data, "chunks": (), "classes": ()}), "has_globals": False}
    return {"tables": (), "has_keys": True, "has_globals": True, **data}


def upgrade_replay(header: dict[str, Any], objects: tuple[Any, ...], version: int) -> Any:
    """Change the header in place, and return the objects. Version 1 always used SB3's hook."""
    if version > 1:
        return objects
    del header["convert"]
    header.update(memo=header.pop("monitor_files"), batched=False)
    return *objects, None


# Replay files of version 1 treat a multi-agent env, or a block of compiled lanes, as a single env
# whose observation is a tuple of all its rows' results. Their checksums depend on that tuple.


class _AsOneEnv(gymnasium.Env[Any, Any]):
    _rows: Any

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, _ = self._rows.reset(seed=seed, options=options)
        all_false = np.zeros(self._rows.width, bool)
        return (obs, np.zeros(len(all_false)), all_false, all_false, *self._extra_fields(obs)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rows = self._rows.step(action)
        last = self._extra_fields(rows.obs if rows.final is None else rows.final)
        return (*rows[:4], *last), 0.0, rows.over, False, {}

    def _extra_fields(self, final: Any) -> list[Any]:
        """Return what the tuple holds after observations, rewards, terminations and truncations."""
        raise NotImplementedError

    def get_wrapper_attr(self, name: str) -> Any:
        return self._rows.get_wrapper_attr(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        self._rows.set_wrapper_attr(name, value)
        return True

    def close(self) -> None:
        self._rows.close()


class AgentsAsOneEnv(_AsOneEnv):
    def __init__(self, factory: Any) -> None:
        self._rows = importlib.import_module("shmvec.multiagent")._Agents(factory)

    def _extra_fields(self, final: Any) -> list[Any]:
        return [~self._rows.absent]


class LanesAsOneEnv(_AsOneEnv):
    def __init__(self, env: Any, count: int, mode: AutoresetMode) -> None:
        self._rows = importlib.import_module("shmvec.compiled._batched").BatchedLanes(
            env, count, mode
        )
        self._same_step = mode is AutoresetMode.SAME_STEP

    def _extra_fields(self, final: Any) -> list[Any]:
        return [final] if self._same_step else []
