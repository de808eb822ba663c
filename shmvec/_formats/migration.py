"""Reading the stored files of earlier versions. Each function here goes by a file's version.

Those files also name private modules in their pickles. `MOVED` says where these are now.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import operator
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec import stored
from shmvec._foreign.gymnasium import is_instance
from shmvec._types import Arguments, EnvStep, Factory, GymEnv, Keywords, Namespace, ResetResult

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecEnv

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
    "shmvec._wire.serial._cache_anew": "shmvec.stored.cache_anew",
    "shmvec._wire.serial._main_class": "shmvec.stored.main_class",
    "shmvec._worker.calls.masks_and_purity": "shmvec._formats.migration.masks_and_purity",
    "shmvec._worker.sb3.monitors": "shmvec._worker.sb3",
    "shmvec._saving.envs.load": "shmvec._formats.migration.load_env",
    "shmvec.multiagent._AsOneEnv": "shmvec._formats.migration.AgentsAsOneEnv",
    "shmvec.compiled._batched.BatchedLanes": "shmvec._formats.migration.batched_lanes",
    "shmvec.compiled._lanes.LanesAsOneEnv": "shmvec._formats.migration.LanesAsOneEnv",
    "shmvec.compiled._lanes.BatchedLanes": "shmvec._formats.migration.batched_lanes",
}
"""The longest key that a name begins with counts. The new name may have moved again."""
_CLASSIC = "shmvec.compiled._classic:CLASSIC"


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
            return StoredFileUnpickler.find_class(self, module, name)
        return super().find_class(module, name)

    def class_of_version_1(self, module: str, name: str) -> type:
        """Such a checkpoint names a class of the env's, which may be a local one."""
        if (module, name) not in self._all_classes:
            raise pickle.UnpicklingError(f"the env knows no class {name}")
        return self._all_classes[module, name]

    @functools.cached_property
    def _all_classes(self) -> dict[tuple[str, str], type]:
        """All loaded classes, by module and name. Of two with one name, the later one is kept.

        The result is cached, because listing the classes takes milliseconds.
        """
        classes: list[type] = [object]
        for known in classes:
            heirs: list[type] = type.__subclasses__(known)
            classes += [x for x in heirs if x.__base__ is known]
        return {(str(vars(x).get("__module__")), x.__qualname__): x for x in classes}


def unpickle(data: bytes) -> Any:
    """Load an object from a stored file of any version."""
    return StoredFileUnpickler(data).load()


def upgrade_checkpoint(content: Namespace, version: int) -> None:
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
        for name in ("generators", "own_generators"):
            state[name] = state[name] and {"torch_due": None, "torch_is_ours": False, **state[name]}
        entry["state"] = state | {"data": state["data"] and _upgrade_env(state["data"])}


def _upgrade_env(data: Any) -> Any:
    """Upgrade one env's state. A replay file may hold one, with no version beside it."""
    if isinstance(data, bytes):  # Version 1 held the layers alone.
        return {**_upgrade_env({"pickle": data, "chunks": (), "classes": ()}), "has_globals": False}
    return {"tables": (), "has_keys": True, "has_globals": True, **data}


def load_env(env: object, data: object) -> object:
    """Earlier replay files call this to begin an episode from a checkpoint."""
    return stored.load_env(env, _upgrade_env(data))  # type: ignore[operator]


def masks_and_purity(env: GymEnv) -> tuple[object, bool]:
    """Replay files of version 1 call this."""
    return env.get_wrapper_attr("action_masks")(), False


def batched_lanes(env: Any, *arguments: object) -> object:
    """Make the lanes of an earlier replay file. Its built-in env may lack today's parameters."""
    if "params" not in vars(env):
        built_in = (make() for make in pkgutil.resolve_name(_CLASSIC).values())
        same = next((x for x in built_in if x.step is env.step), env)
        env = dataclasses.replace(env, params=same.params)
    return stored.BatchedLanes(env, *arguments)  # type: ignore[operator]


def upgrade_replay(header: Namespace, objects: Arguments, version: int) -> Arguments:
    """Change the header in place, and return the objects. Version 1 always used SB3's hook."""
    if version > 1:
        return objects
    del header["convert"]
    header.update(memo=header.pop("monitor_files"), batched=False)
    return *objects, None


# Replay files of version 1 treat a multi-agent env, or a block of compiled lanes, as a single env
# whose observation is a tuple of all its rows' results. Their checksums depend on that tuple.


class _AsOneEnv(GymEnv):
    _rows: Any

    def reset(self, *, seed: int | None = None, options: Keywords | None = None) -> ResetResult:
        obs, _ = self._rows.reset(seed=seed, options=options)
        all_false = np.zeros(self._rows.width, bool)
        return (obs, np.zeros(len(all_false)), all_false, all_false, *self._extra_fields(obs)), {}

    def step(self, action: Any) -> EnvStep:
        rows = self._rows.step(action)
        last = self._extra_fields(rows.obs if rows.final is None else rows.final)
        return (*rows[:4], *last), 0.0, rows.over, False, {}

    def _extra_fields(self, final: object) -> list[object]:
        """Return what the tuple holds after observations, rewards, terminations and truncations."""
        raise NotImplementedError

    def get_wrapper_attr(self, name: str) -> Any:
        return self._rows.get_wrapper_attr(name)

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        self._rows.set_wrapper_attr(name, value)
        return True

    def close(self) -> None:
        self._rows.close()


class AgentsAsOneEnv(_AsOneEnv):
    def __init__(self, factory: Factory) -> None:
        self._rows = stored._Agents(factory)  # type: ignore[operator]

    def _extra_fields(self, final: object) -> list[object]:
        return [~self._rows.absent]


class LanesAsOneEnv(_AsOneEnv):
    def __init__(self, env: object, count: int, mode: AutoresetMode) -> None:
        self._rows = batched_lanes(env, count, mode)
        self._same_step = mode is AutoresetMode.SAME_STEP

    def _extra_fields(self, final: object) -> list[object]:
        return [final] if self._same_step else []


# Files of `learn_or_resume`. SB3 and torch are loaded by then, and aren't imported here.

_VEC_ENV = "stable_baselines3.common.vec_env.base_vec_env.VecEnv"
_CALLBACK = "stable_baselines3.common.callbacks.BaseCallback"


def stage_of_version_1(header: Namespace, total: float) -> Keywords:
    """Return the fields of the file's one stage. It doesn't say what total it was meant for."""
    steps = header["steps"]
    return {
        "id": str(steps),
        "total": total,
        "steps": steps,
        "is_over": steps >= total or header["stopped_short_of"] == total,
        "facts": header["facts"],
        "entries": ["torch.pt", "state.pkl"],
        "version": 1,
    }


class TrainingOfVersion1:
    """Loads such a file of `learn_or_resume`. The next save is in today's format.

    torch.pt    networks and optimizers, from `torch.save`
    state.pkl   the attributes that training had changed in the model, its vec wrappers and its
                callbacks, and the replay buffer, the envs and the generators

    It is made before training, as it notes the objects that the script has built.
    """

    def __init__(self, model: BaseAlgorithm, callback: object, chain: list[VecEnv]) -> None:
        """`chain` has the model's env, and then its vec wrappers from the inside out."""
        self._model = model
        self._inner, *wrappers = chain
        callbacks = enumerate(_callbacks_in(callback))
        self._holders = {
            "model": model,
            **{f"vec wrapper {i}, {type(x).__name__}": x for i, x in enumerate(wrappers)},
            **{f"callback {i}, {type(x).__name__}": x for i, x in callbacks},
        }
        holders = self._holders.items()
        self._built = {(owner, k): x for owner, each in holders for k, x in vars(each).items()}
        envs = {".".join(key): x for key, x in self._built.items() if is_instance(x, _VEC_ENV)}
        self._live = {**self._holders, "env": self._inner, **_torch_objects(model), **envs}
        self._refills: list[tuple[object, object]] = []

    def load(
        self, read: Callable[[str], bytes], refill: Callable[[object, object], None]
    ) -> Namespace:
        """`refill` gives one object the content of another. The caller sets the "generators"."""
        model, torch = self._model, sys.modules["torch"]
        tensors = torch.load(io.BytesIO(read("torch.pt")), "cpu", weights_only=False)
        state = self._unpickle(read("state.pkl"))
        pickles = {k: x for k, x in state["attributes"].items() if x and k[0] in self._holders}
        if "together" in state and all(owner in self._holders for owner, _ in state["attributes"]):
            attributes = self._unpickle(state["together"])
        else:
            attributes = {key: self._unpickle(data) for key, data in pickles.items()}
        obstacle = self._load_envs(state["envs"])
        model.set_parameters(tensors["parameters"], exact_match=True)
        for name, tensor in tensors["variables"].items():
            if tensor is not None:
                operator.attrgetter(name)(model).data.copy_(tensor)
        for own, saved in self._refills:
            refill(own, saved)
        for (owner, name), value in attributes.items():
            own = vars(self._holders[owner]).get(name)
            if name == "action_noise" and value is not None and type(own) is type(value):
                vars(own).update(vars(value))  # `learn` has already passed it on.
            else:
                vars(self._holders[owner])[name] = value
        if state["replay_buffer"] is not None:
            buffer = vars(model)["replay_buffer"]
            vars(buffer).update(_merged(vars(buffer), state["replay_buffer"], buffer.buffer_size))
        kept = {"plan": state["plan"], "generators": state["generators"]}
        return {**kept, "locals": {}, "obstacle": obstacle, "notes": []}

    def _unpickle(self, data: bytes) -> Any:
        return _ByName(data, self._object_of).load()

    def _object_of(self, name: Any) -> object:
        """A network or an env was saved by name, and a plain object with its owner and its copy."""
        if isinstance(name, str):
            return self._live[name]
        key, saved = name
        if type(own := self._built.get(key)).__qualname__ != type(saved).__qualname__:
            return saved
        self._refills.append((own, saved))
        return own

    def _load_envs(self, saved: Namespace) -> object:
        face = vars(self._inner).get("vector_env", self._inner)
        if saved["state"] is not None and not hasattr(face, "load_state_dict"):
            return f"a {type(face).__name__} can't load its envs"
        if saved["state"] is not None:
            face.load_state_dict(saved["state"])
            vars(self._inner).update(saved["adapter"])
        return saved["obstacle"]


class _ByName(StoredFileUnpickler):
    def __init__(self, data: bytes, object_of: Callable[[object], object]) -> None:
        super().__init__(data)
        self._object_of = object_of

    def persistent_load(self, name: object) -> object:
        return self._object_of(name)


def _callbacks_in(callback: object) -> Iterator[object]:
    if isinstance(callback, list):
        for each in callback:
            yield from _callbacks_in(each)
    elif is_instance(callback, _CALLBACK):
        yield callback
        for name in ("callbacks", "callback", "callback_on_new_best"):
            yield from _callbacks_in(getattr(callback, name, None))


def _torch_objects(model: BaseAlgorithm) -> Namespace:
    policy = model.policy
    parts = *policy.named_modules(), *policy.named_parameters(), *policy.named_buffers()
    objects = {f"policy.{name}": part for name, part in parts}
    for names in model._get_torch_save_params():  # These include the optimizers.
        objects.update({f"torch: {name}": operator.attrgetter(name)(model) for name in names})
    return objects | {x: getattr(model, x, None) for x in ("replay_buffer", "rollout_buffer")}


def _merged(own: object, saved: Any, rows: int) -> object:
    """The file has only the rows of the replay buffer that had been written."""
    if isinstance(own, dict) and isinstance(saved, dict):
        return {key: _merged(own.get(key), x, rows) for key, x in saved.items()}
    if not (isinstance(own, np.ndarray) and own.shape[:1] == (rows,)):
        return saved
    own[: len(saved)] = saved
    return own
