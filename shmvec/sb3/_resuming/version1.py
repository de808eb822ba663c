"""Loading a training file of version 1. The next save is in today's format.

torch.pt    networks and optimizers, from `torch.save`
state.pkl   the attributes that training had changed in the model, its vec wrappers and its
            callbacks, and the replay buffer, the envs and the generators
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.vec_env import VecEnv

from shmvec._saving import StoredFileUnpickler, contents
from shmvec.sb3._resuming.state import set_generator_states
from shmvec.sb3._wrapped import chain, face_of


class Loader:
    """It is made before training, as it notes the objects that the script has built."""

    def __init__(self, model: Any, callback: Any) -> None:
        self._model = model
        self._inner, *wrappers = chain(model.env)
        callbacks = enumerate(_callbacks_in(callback))
        self._holders = {
            "model": model,
            **{f"vec wrapper {i}, {type(x).__name__}": x for i, x in enumerate(wrappers)},
            **{f"callback {i}, {type(x).__name__}": x for i, x in callbacks},
        }
        holders = self._holders.items()
        self._built = {(owner, k): x for owner, each in holders for k, x in vars(each).items()}
        envs = {".".join(key): x for key, x in self._built.items() if isinstance(x, VecEnv)}
        self._live = {**self._holders, "env": self._inner, **_torch_objects(model), **envs}
        self._refills: list[tuple[Any, Any]] = []

    def load(self, read: Callable[[str], bytes]) -> dict[str, Any]:
        model = self._model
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
                recursive_getattr(model, name).data.copy_(tensor)
        for own, saved in self._refills:
            contents.write(own, contents.read(saved))
        for (owner, name), value in attributes.items():
            own = vars(self._holders[owner]).get(name)
            if name == "action_noise" and value is not None and type(own) is type(value):
                vars(own).update(vars(value))  # `learn` has already passed it on.
            else:
                vars(self._holders[owner])[name] = value
        if state["replay_buffer"] is not None:
            buffer = model.replay_buffer
            vars(buffer).update(_merged(vars(buffer), state["replay_buffer"], buffer.buffer_size))
        set_generator_states(state["generators"])
        return {"plan": state["plan"], "locals": {}, "obstacle": obstacle, "notes": []}

    def _unpickle(self, data: bytes) -> Any:
        return _Unpickler(data, self._object_of).load()

    def _object_of(self, name: Any) -> Any:
        """A network or an env was saved by name, and a plain object with its owner and its copy."""
        if isinstance(name, str):
            return self._live[name]
        key, saved = name
        if type(own := self._built.get(key)).__qualname__ != type(saved).__qualname__:
            return saved
        self._refills.append((own, saved))
        return own

    def _load_envs(self, saved: dict[str, Any]) -> Any:
        face = face_of(self._inner)
        if saved["state"] is not None and not hasattr(face, "load_state_dict"):
            return f"a {type(face).__name__} can't load its envs"
        if saved["state"] is not None:
            face.load_state_dict(saved["state"])
            vars(self._inner).update(saved["adapter"])
        return saved["obstacle"]


class _Unpickler(StoredFileUnpickler):
    def __init__(self, data: bytes, object_of: Callable[[Any], Any]) -> None:
        super().__init__(data)
        self._object_of = object_of

    def persistent_load(self, name: Any) -> Any:
        return self._object_of(name)


def _callbacks_in(callback: Any) -> Iterator[BaseCallback]:
    if isinstance(callback, list):
        for each in callback:
            yield from _callbacks_in(each)
    elif isinstance(callback, BaseCallback):
        yield callback
        for name in ("callbacks", "callback", "callback_on_new_best"):
            yield from _callbacks_in(getattr(callback, name, None))


def _torch_objects(model: Any) -> dict[str, Any]:
    policy = model.policy
    parts = *policy.named_modules(), *policy.named_parameters(), *policy.named_buffers()
    objects = {f"policy.{name}": part for name, part in parts}
    for names in model._get_torch_save_params():  # These include the optimizers.
        objects.update({f"torch: {name}": recursive_getattr(model, name) for name in names})
    return objects | {x: getattr(model, x, None) for x in ("replay_buffer", "rollout_buffer")}


def _merged(own: Any, saved: Any, rows: int) -> Any:
    """The file has only the rows of the replay buffer that had been written."""
    if isinstance(own, dict) and isinstance(saved, dict):
        return {key: _merged(own.get(key), x, rows) for key, x in saved.items()}
    if not (isinstance(own, np.ndarray) and own.shape[:1] == (rows,)):
        return saved
    own[: len(saved)] = saved
    return own
