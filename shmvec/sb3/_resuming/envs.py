"""Saving each env that a training holds, and loading it without losing the script's settings."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from shmvec import _checkpoint
from shmvec._face import Face
from shmvec._saving import changes, envs, settings
from shmvec._saving.inventory import WHOLE, Inventory, Place, name_of
from shmvec._saving.tables import Chunks
from shmvec._types import Array, Function, Namespace
from shmvec.errors import CheckpointError, ShmVecError

Read = Callable[[str], bytes]


def keeper_for(value: object) -> type[Keeper] | None:
    """Return None for anything but an env. A `DummyVecEnv` is a plain object that holds envs."""
    attributes = vars(value) if isinstance(value, gymnasium.vector.VectorEnv) else {}
    if isinstance(value, Face) or "_lanes" in attributes:
        return _InEngine if isinstance(value, Face) else _Lanes
    if isinstance(value, gymnasium.Env):
        return _InTrainer
    return Keeper if type(value).__name__ in ("SubprocVecEnv", "AsyncVectorEnv") else None


class Keeper:
    """It is made before training, to note the env's settings. This base class can save nothing."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._first = self._marks()
        self._inputs = self._inputs_now()
        # A slot may come back to its first value by chance. So a change in any env counts for all.
        self._changed: set[Place] = set()

    def envs_in_trainer(self) -> list[object]:
        return []

    def _each(self, function: Function, *columns: Sequence[object]) -> list[Any]:
        """Return `function(env, *its items)` for each single env."""
        return []

    def _marks(self) -> list[changes.Marks]:
        return self._each(settings.marks)

    def _inputs_now(self) -> changes.Marks:
        """Return the marks of what the script has given to the factories."""
        return {}

    def _save(self, chunks: Chunks, *, may_fail: bool) -> tuple[object, str | None]:
        """Return the state, and the reason why new episodes have to begin, if there is one."""
        return None, f"a {type(self.env).__name__} can't save its envs"

    def _load(self, state: object, own_settings: list[list[Place]], read: Read) -> None:
        pass

    def note_changes(self) -> None:
        for first, now in zip(self._first, self._marks(), strict=False):
            self._changed.update(changes.differing(first, now))

    def save(self, chunks: Chunks, *, may_fail: bool) -> Namespace:
        """With `may_fail`, an env that needs a reset is no error."""
        state, obstacle = self._save(chunks, may_fail=may_fail)
        saved = {"kind": type(self).__name__, "state": state, "obstacle": obstacle, "logs": []}
        try:
            self.note_changes()
            saved["logs"] = self._each(settings.read_logs)
        except ShmVecError:
            if not may_fail:
                raise
        return saved | {"first": self._first, "inputs": self._inputs, "changed": self._changed}

    def own_settings(self, saved: Namespace) -> list[list[Place]]:
        """Return each env's slots that training has left alone, and that differ in this run.

        One that training has changed can't keep the script's value. If the script has given the
        factory that very value anew, the file is refused. Otherwise it differs by chance.
        """
        if saved["kind"] != type(self).__name__:
            raise CheckpointError(f"it has another kind of env in place of {self.env}")
        given = [self._inputs.get(x) for x in changes.differing(saved["inputs"], self._inputs)]
        found = []
        for first, own in zip(saved["first"], self._first, strict=False):
            found.append([x for x in changes.differing(first, own) if x not in saved["changed"]])
            was, now = changes.settings_in(first), changes.settings_in(own)
            for place in saved["changed"] & was.keys() & now.keys():
                if was[place] != now[place] and now[place] in given:
                    raise changes.other_setting(name_of(*place), was[place], now[place])
        return found

    def load(self, saved: Namespace, own_settings: list[list[Place]], read: Read) -> list[str]:
        """Return the names of the env's arrays and lists that differ from the saving run's."""
        self._load(saved["state"], own_settings, read)
        if saved["logs"]:
            self._each(settings.write_logs, saved["logs"])
        self._changed |= saved["changed"]
        names = (name_of(*x) for places in own_settings for x in places if x[1] == WHOLE)
        return [x for x in names if not x.endswith("Monitor.episode_times")]


class _InEngine(Keeper):
    """One of shmvec's vector envs."""

    def envs_in_trainer(self) -> list[object]:
        found: list[object] = []
        if self.env._engine.options.workers == 0:
            self._each(found.append)
        return found

    def _each(self, function: Function, *columns: Sequence[object]) -> list[object]:
        engine = self.env._engine
        count = 0 if engine.is_closed else engine.num_envs
        calls = [
            (env, (function, *items)) for env, *items in zip(range(count), *columns, strict=False)
        ]
        return list(engine.call("learn", calls)) if calls else []

    def _inputs_now(self) -> changes.Marks:
        inventory = _OfFactories({"factories": self.env._engine.factories})
        return changes.settings_in(changes.marks_of(inventory))

    def _save(self, chunks: Chunks, *, may_fail: bool) -> tuple[object, str | None]:
        engine, is_pool = self.env._engine, self.env._kind == "pool"
        if engine.is_closed:
            return None, None
        try:
            state, obstacle = engine.run("state_dict", _checkpoint.save, None, is_pool, True)
        except ShmVecError as error:
            if not (may_fail or isinstance(error, CheckpointError)):
                raise
            has_begun = engine.session.scheduler.has_started()
            state = engine.run("state_dict", _checkpoint.save_calls)
            obstacle = str(error) if has_begun else None
        return state, obstacle

    def _load(self, state: object, own_settings: list[list[Place]], read: Read) -> None:
        engine, is_pool = self.env._engine, self.env._kind == "pool"
        if isinstance(state, list):
            engine.run("load_state_dict", _checkpoint.load_calls, state)
        elif state is not None:
            arguments = state, None, is_pool, dict(enumerate(own_settings))
            engine.run("load_state_dict", _checkpoint.load, *arguments)


class _OfFactories(Inventory):
    """It is searched only for numbers and texts, so it leaves the content of arrays out."""

    def part_in_use(self, array: Array) -> Array:
        return array[:0] if getattr(array, "ndim", 0) else array


class _Lanes(Keeper):
    """A compiled vector env, whose only settings are its parameters."""

    def _marks(self) -> list[changes.Marks]:
        params = self.env._lanes.get_params(*self.env._definition.params or {})
        return [{(("params",), ("[", k)): zlib.crc32(x.tobytes()) for k, x in params.items()}]

    def own_settings(self, saved: Namespace) -> list[list[Place]]:
        for place in changes.differing(saved["first"][0], self._first[0]):
            raise CheckpointError(f"its env has other {name_of(*place)}")
        return []

    def _save(self, chunks: Chunks, *, may_fail: bool) -> tuple[object, str | None]:
        return self.env.state_dict() if self.env._is_ready else None, None

    def _load(self, state: object, own_settings: list[list[Place]], read: Read) -> None:
        if state is not None:
            self.env.load_state_dict(state)


class _InTrainer(Keeper):
    """A single env, such as one of a `DummyVecEnv`."""

    def envs_in_trainer(self) -> list[object]:
        return [self.env]

    def _each(self, function: Function, *columns: Sequence[object]) -> list[object]:
        return [function(self.env, *(column[0] for column in columns))]

    def _save(self, chunks: Chunks, *, may_fail: bool) -> tuple[object, str | None]:
        saved, obstacle = envs.save_or_wrappers(self.env)
        chunks.update(saved.chunks)
        return (envs.describe(self.env), saved.data), obstacle

    def _load(self, state: Any, own_settings: list[list[Place]], read: Read) -> None:
        layers, data = state
        if (objection := envs.other_layers(self.env, layers)) is not None:
            raise CheckpointError(f"an env can't be loaded: {objection}")
        put_back = settings.hold(self.env, own_settings[0])
        try:
            envs.load(self.env, data)
        except envs.MissingChunks as error:
            envs.load(self.env, data, {name: read(name) for name in error.args[0]})
        put_back()
