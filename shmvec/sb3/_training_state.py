"""All that a training consists of, and how it is put back into the objects of a new program.

The script builds its model, vec wrappers and callbacks again in every run. So of those, only the
attributes that training has changed are saved. Where one refers to a network or an env, it is saved
by name, and refers to the new program's object after loading. Lists, dicts and plain objects that
the script has made are filled in place, since the script may hold them too.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import hashlib
import inspect
import io
import numbers
import pickle
import random
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from shmvec._checkpoint import StoredFileUnpickler
from shmvec._engine import caller
from shmvec.errors import CheckpointError
from shmvec.sb3._on_policy import WorkerRollouts
from shmvec.sb3._training_file import HINT, TrainingFile
from shmvec.sb3._wrapped import chain, face_of

# These say how a run is logged or where it runs, so each run has its own.
_OF_THE_RUN = {
    *("verbose", "tensorboard_log", "device", "start_time", "t_start", "results_writer"),
    *("_total_timesteps", "_num_timesteps_at_start", "locals", "globals", "pbar"),
}
_OF_AN_ADAPTER = {"_returns", "_lengths", "_acting"}
_OF_A_NORMALIZER = "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon"


class TrainingState:
    """It is made before training, as it notes what the script has built."""

    def __init__(self, model: Any, callback: Any) -> None:
        self._model = model
        self._inner, *wrappers = chain(model.env)
        callbacks = list(_callbacks_in(callback))
        self._holders = {
            "model": model,
            **{f"vec wrapper {i}, {type(x).__name__}": x for i, x in enumerate(wrappers)},
            **{f"callback {i}, {type(x).__name__}": x for i, x in enumerate(callbacks)},
        }
        self._live = {**self._holders, "env": self._inner, **_torch_objects(model)}
        for name, each in self._holders.items():
            others = {key: x for key, x in vars(each).items() if isinstance(x, VecEnv)}
            self._live.update({f"{name}.{key}": x for key, x in others.items()})
        self._names = {id(value): name for name, value in reversed(self._live.items())}
        self._names.update({_memory_of(x): k for k, x in self._live.items() if _is_plain_tensor(x)})
        self._built = dict(self._values())
        self._refilled = {id(x): key for key, x in self._built.items() if _can_refill(x)}
        self._at_start = {key: _digest(data) for key, data in self._attributes()}
        self._first_facts = self._current_facts()

    # Whether a file is of this training.

    def facts(self) -> list[dict[str, str]]:
        """A model must match the first, as the script builds it, or the second, as it is now."""
        return [self._first_facts, self._current_facts()]

    def _current_facts(self) -> dict[str, str]:
        model = self._model
        facts = {
            "algorithm": type(model).__name__,
            "policy": type(model.policy).__name__,
            **_env_facts(self._inner),
            "number of envs": model.n_envs,
            "vec wrappers": [type(x).__name__ for x in chain(model.env)[1:]],
            "observation space": model.observation_space,
            "action space": model.action_space,
            "network": [x for x in model.policy.modules() if not list(x.children())],
        }
        constructors = (vars(x)["__init__"] for x in type(model).__mro__ if "__init__" in vars(x))
        names = {name for x in constructors for name in inspect.signature(x).parameters}
        for name in sorted(names - _OF_THE_RUN):
            facts.update(_settings(name, vars(model).get(name, ...)))
        for wrapper in chain(model.env)[1:]:
            for name in _OF_A_NORMALIZER if isinstance(wrapper, VecNormalize) else ():
                facts[f"VecNormalize's {name}"] = getattr(wrapper, name)
        return {name: str(value) for name, value in facts.items()}

    def check(self, saved: list[dict[str, str]], path: Path) -> None:
        own = self._first_facts
        differences = [[x for x in own if facts.get(x, own[x]) != own[x]] for facts in saved]
        if all(differences):
            name = differences[0][0]
            cause = f"its {name} is {saved[0][name]:.400}, and this one's is {own[name]:.400}"
            message = f"{path} is from another training: {cause}. {HINT}"
            raise CheckpointError(message, cause=cause, hint=HINT)
        self._first_facts = saved[0]

    # Saving.

    def save(self, archive: zipfile.ZipFile, plan: Any, *, is_midstep: bool) -> None:
        model = self._model
        variables = model._get_torch_save_params()[1]
        tensors = {
            "parameters": model.get_parameters(),
            "variables": {name: recursive_getattr(model, name) for name in variables},
        }
        changed = {k: x for k, x in self._attributes() if _digest(x) != self._at_start.get(k)}
        self._at_start.update(dict.fromkeys(changed, b""))  # They are saved from now on.
        # Only one pickle for all keeps what they share, as a network and its optimizer do.
        values = {key: x for key, x in self._values() if changed.get(key) is not None}
        self._dump(values, together := io.BytesIO())
        state = {
            "attributes": changed,
            "together": together.getvalue(),
            "replay_buffer": _filled_part(getattr(model, "replay_buffer", None)),
            "envs": self._save_envs(is_midstep=is_midstep),
            "plan": plan,
            "generators": _generator_states(),
        }
        with archive.open("torch.pt", "w", force_zip64=True) as file:
            file.write(_torch_bytes(tensors))
        with archive.open("state.pkl", "w", force_zip64=True) as file:
            self._dump(state, file)

    def _dump(self, value: Any, file: IO[bytes]) -> None:
        pickler = _NamingPickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.names, pickler.refilled, pickler.copies = self._names, self._refilled, {}
        pickler.dump(value)

    def _values(self) -> Iterator[tuple[tuple[str, str], Any]]:
        """Yield each attribute's owner and name, and its value."""
        torch_names = [x for names in self._model._get_torch_save_params() for x in names]
        apart = {*self._model._excluded_save_params(), *(x.split(".")[0] for x in torch_names)}
        for owner, holder in self._holders.items():
            names = vars(holder).keys() - _OF_THE_RUN - (apart if owner == "model" else set())
            for name in sorted(names):
                yield (owner, name), vars(holder)[name]

    def _attributes(self) -> Iterator[tuple[tuple[str, str], bytes | None]]:
        """Yield each attribute's owner and name, and its pickle, or None if it has none."""
        for key, value in self._values():
            try:
                self._dump(value, file := io.BytesIO())
            except Exception:  # It is a file or the like, which a new run opens for itself.
                yield key, None
            else:
                yield key, file.getvalue()

    def _save_envs(self, *, is_midstep: bool) -> dict[str, Any]:
        """An "obstacle" says why the envs have to be reset. A "state" still has their settings."""
        face = face_of(self._inner)
        saved: dict[str, Any] = {
            "state": None,
            "obstacle": "a callback ended the training in mid-rollout" if is_midstep else None,
            "adapter": {x: vars(self._inner)[x] for x in _OF_AN_ADAPTER & vars(self._inner).keys()},
        }
        if not hasattr(face, "load_state_dict"):
            return saved | {"obstacle": f"a {type(face).__name__} can't save its envs"}
        try:
            saved["state"] = face.state_dict()
        except CheckpointError as error:
            saved["obstacle"] = error.cause or str(error)
            with contextlib.suppress(CheckpointError):
                saved["state"] = face.state_dict(allow_new_episodes=True)
        return saved

    # Loading.

    def load(self, file: TrainingFile, *, goes_on: bool) -> Any:
        """Return the plan of the `Lookahead`. Nothing is changed unless the file fits."""
        model = self._model
        refills: list[tuple[Any, Any]] = []
        try:
            with zipfile.ZipFile(file.path) as archive:
                tensors = torch.load(
                    io.BytesIO(archive.read("torch.pt")), "cpu", weights_only=False
                )
                with archive.open("state.pkl") as pickled:
                    state = self._load(pickled, refills)
            owners = {owner for owner, _ in state["attributes"]}
            if "together" in state and owners <= self._holders.keys():
                attributes = self._load(io.BytesIO(state["together"]), refills)
            else:
                attributes = {
                    key: self._load(io.BytesIO(data), refills)
                    for key, data in state["attributes"].items()
                    if data is not None and key[0] in self._holders
                }
        except Exception as error:
            raise file.unreadable(error) from error
        envs = state["envs"]
        self._load_envs(envs, file.path)
        model.set_parameters(tensors["parameters"], exact_match=True)
        for name, tensor in tensors["variables"].items():
            if tensor is not None:
                recursive_getattr(model, name).data.copy_(tensor)
        for own, saved in refills:
            _refill(own, saved)
        # A callback's `on_training_start` has just run again, and has seen the resumed counters.
        for (owner, name), value in self._built.items():
            is_unchanged = owner in owners and (owner, name) not in state["attributes"]
            if is_unchanged and isinstance(value, numbers.Number):
                vars(self._holders[owner])[name] = value
        for (owner, name), value in attributes.items():
            _put_back(self._holders[owner], name, value)
        self._at_start.update(dict.fromkeys(attributes, b""))
        if state["replay_buffer"] is not None:
            _fill(model.replay_buffer, state["replay_buffer"])
        _set_generator_states(state["generators"])
        if goes_on:
            self._warn_of_gaps(state)
        if envs["obstacle"] is None:
            return state["plan"]
        self._reset_envs(envs["obstacle"] if goes_on else None)
        return state["plan"] if isinstance(model, WorkerRollouts) else None

    def _load(self, file: IO[bytes], refills: list[tuple[Any, Any]]) -> Any:
        unpickler = _NamingUnpickler(file)
        unpickler.live, unpickler.built, unpickler.refills = self._live, self._built, refills
        return unpickler.load()

    def _load_envs(self, saved: dict[str, Any], path: Path) -> None:
        face = face_of(self._inner)
        if saved["state"] is None:
            return
        if not hasattr(face, "load_state_dict"):
            saved["obstacle"] = f"a {type(face).__name__} can't load its envs"
            return
        try:
            face.load_state_dict(saved["state"])
        except CheckpointError as error:
            message = f"{path} doesn't fit these envs: {error}. {HINT}"
            raise CheckpointError(message, cause=str(error), hint=HINT) from error
        vars(self._inner).update(saved["adapter"])

    def _warn_of_gaps(self, state: dict[str, Any]) -> None:
        gaps = [
            f"the attribute {name!r} of the {owner} can't be pickled"
            for (owner, name), data in state["attributes"].items()
            if data is None and owner in self._holders and not owner.startswith("callback")
        ]
        gaps += [
            f"the function {name!r} of the {owner}, or a variable that it reads, has changed, and "
            "the saved copy that takes its place doesn't see the script's variables"
            for (owner, name), value in self._built.items()
            if inspect.isfunction(value) and (owner, name) in state["attributes"]
        ]
        if gaps:
            message = f"the training goes on, but not as an unbroken one would: {'; '.join(gaps)}"
            warnings.warn(message, stacklevel=caller()[1])

    def _reset_envs(self, reason_to_tell: str | None) -> None:
        """Begin new episodes, with other seeds than the run has begun with."""
        model, buffer = self._model, getattr(self._model, "replay_buffer", None)
        if reason_to_tell is not None:
            warnings.warn(
                f"the envs begin new episodes, as they could not be saved: {reason_to_tell}. "
                "Everything else goes on where it was.",
                stacklevel=caller()[1],
            )
        if hasattr(buffer, "truncate_last_trajectory"):  # HER's goals must not span the reset.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                buffer.truncate_last_trajectory()  # type: ignore[union-attr]
        elif buffer is not None and buffer.optimize_memory_usage:
            buffer.dones[buffer.pos - 1] = True  # Its next observation is about to be overwritten.
        model.env.seed(int(np.random.randint(2**30)))
        model._last_obs = model.env.reset()
        model._last_episode_starts = np.ones(model.n_envs, bool)
        if (normalizer := model.get_vec_normalize_env()) is not None:
            model._last_original_obs = normalizer.get_original_obs()


class _NamingPickler(cloudpickle.Pickler):  # type: ignore[misc,unused-ignore]
    names: dict[Any, str]
    refilled: dict[int, tuple[str, str]]
    copies: dict[int, Any]

    def persistent_id(self, value: Any) -> Any:
        if (name := self.names.get(id(value))) is not None:
            return name
        if (key := self.refilled.get(id(value))) is not None:
            return key, self.copies.setdefault(id(value), copy.copy(value))
        return self.names.get(_memory_of(value)) if _is_plain_tensor(value) else None


class _NamingUnpickler(StoredFileUnpickler):
    live: dict[str, Any]
    built: dict[tuple[str, str], Any]
    refills: list[tuple[Any, Any]]

    def persistent_load(self, name: Any) -> Any:
        if isinstance(name, str):
            return self.live[name]
        key, saved = name
        own = self.built.get(key)
        if type(own).__qualname__ != type(saved).__qualname__:
            return saved
        self.refills.append((own, saved))
        return own


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and value.numel() > 0


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """SB3 updates a target network's batch norms through other tensors on the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _can_refill(value: Any) -> bool:
    """It is a container, or an object that consists of its `__dict__`."""
    if type(value) in (list, dict, set, collections.deque):
        return True
    special = "__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__copy__", "__del__"
    bases = [vars(x) for x in type(value).__mro__[:-1]]
    is_plain = not any(x.keys() & special or x.get("__slots__") for x in bases)
    return is_plain and hasattr(value, "__dict__") and not inspect.isroutine(value)


def _refill(own: Any, saved: Any) -> None:
    if hasattr(own, "__dict__"):
        own, saved = vars(own), vars(saved)
    own.clear()
    (own.update if isinstance(own, dict | set) else own.extend)(saved)


def _settings(name: str, value: Any) -> dict[str, Any]:
    """Return what can be compared as text. SB3's schedules and noises print their numbers."""
    if isinstance(value, dict):
        parts = (_settings(f"{name}[{key!r}]", x) for key, x in value.items())
        return {key: x for part in parts for key, x in part.items()}
    is_sb3s = type(value).__module__.startswith("stable_baselines3.")
    is_printed = is_sb3s and callable(value) and not isinstance(value, torch.nn.Module)
    is_plain = isinstance(value, numbers.Real | str | tuple | None)
    return {name: value} if (is_plain or is_printed) and " at 0x" not in str(value) else {}


def _digest(data: bytes | None) -> bytes:
    return hashlib.sha256(data or b"").digest()


def _torch_bytes(value: Any) -> memoryview:
    """torch would turn a full disk's OSError into an error of its own, so it gets no file."""
    torch.save(value, file := io.BytesIO())
    return file.getbuffer()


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
        parts = tuple((name, recursive_getattr(model, name)) for name in names)
        objects.update({f"torch: {name}": x for name, x in parts if x is not None})
    for name in ("replay_buffer", "rollout_buffer"):
        if (buffer := getattr(model, name, None)) is not None:
            objects[name] = buffer
    return objects


def _env_facts(inner: Any) -> dict[str, Any]:
    """Return the registered envs' ids and numeric keywords. Loading compares their classes too."""
    specs = list(filter(None, inner.get_attr("spec") if inner.has_attr("spec") else []))
    known = [spec for spec in specs if isinstance(spec, EnvSpec)]
    given = [{**spec.kwargs, "max_episode_steps": spec.max_episode_steps} for spec in known]
    numeric = [
        {k: str(x) for k, x in sorted(y.items()) if isinstance(x, numbers.Real)} for y in given
    ]
    texts = [", ".join(map("=".join, each.items())) for each in numeric]
    return {"env": sorted({spec.id for spec in specs}), "envs' setup": list(dict.fromkeys(texts))}


def _put_back(holder: Any, name: str, value: Any) -> None:
    own = vars(holder).get(name)
    if (
        name == "action_noise" and value is not None and type(own) is type(value)
    ):  # `learn` has already passed it on.
        vars(own).update(vars(value))
    else:
        vars(holder)[name] = value


def _filled_part(buffer: Any) -> dict[str, Any] | None:
    """Return a replay buffer's attributes, without the rows that have never been written."""
    if buffer is None:
        return None
    rows = buffer.buffer_size if buffer.full else buffer.pos + 1

    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(x) for key, x in value.items()}
        is_column = isinstance(value, np.ndarray) and value.shape[:1] == (buffer.buffer_size,)
        return value[:rows] if is_column else value

    return {name: cut(value) for name, value in vars(buffer).items() if name != "device"}


def _fill(buffer: Any, saved: dict[str, Any]) -> None:
    def merged(own: Any, value: Any) -> Any:
        if isinstance(own, dict) and isinstance(value, dict):
            return {key: merged(own.get(key), x) for key, x in value.items()}
        is_column = isinstance(own, np.ndarray) and own.shape[:1] == (buffer.buffer_size,)
        if not is_column:
            return value
        own[: len(value)] = value
        return own

    vars(buffer).update(merged(vars(buffer), saved))


def _generator_states() -> dict[str, Any]:
    has_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call,unused-ignore]
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state().numpy(),
        "cuda": [x.numpy() for x in torch.cuda.get_rng_state_all()] if has_cuda else [],
    }


def _set_generator_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(torch.tensor(states["torch"]))
    for device, state in enumerate(states["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(torch.tensor(state), device)
