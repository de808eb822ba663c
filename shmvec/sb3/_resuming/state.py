"""What a training has changed, wherever that is, and putting it back into a new program's objects.

The search begins at the model and the callbacks, and follows their data and their code.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import numbers
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from shmvec._foreign.gymnasium import layers_of
from shmvec._isolation import generators, libraries
from shmvec._saving import changes, pickling, shared
from shmvec._saving.inventory import Inventory
from shmvec._saving.surroundings import Key, Sort
from shmvec._saving.tables import Chunks
from shmvec._types import Array, Namespace
from shmvec.errors import CheckpointError, SerializationError
from shmvec.sb3._resuming.envs import Keeper, Read, keeper_for
from shmvec.sb3._wrapped import chain, face_of

HOOKS = {"collect_rollouts", "_init_callback", "_excluded_save_params", "_lookahead"}
UNFINISHED = "_unfinished_run"
# `learn` sets these anew in each run.
_OF_THE_RUN = {"start_time", "_total_timesteps", "_num_timesteps_at_start", "_custom_logger"}
_VECTOR_ENVS = VecEnv, gymnasium.vector.VectorEnv
_PARTS = (*_VECTOR_ENVS, BaseAlgorithm, BaseCallback, torch.nn.Module, torch.optim.Optimizer)


class OfTraining(Inventory):
    def __init__(
        self, model: BaseAlgorithm, callback: MaybeCallback, of_envs: dict[str, object]
    ) -> None:
        """`of_envs` has the objects that envs in this process share with the script."""
        self.model = model
        self.made_at_start: set[int] = set()
        """The ids of the vec envs that callbacks make as training starts, and so in each run."""
        self._buffers: dict[int, ReplayBuffer] = {}  # By the id of each of their arrays.
        callbacks = _named(callback)
        users = [model, model.policy, *chain(model.env), *callbacks.values()]
        modules = (getattr(x if inspect.isroutine(x) else type(x), "__module__", "") for x in users)
        self._packages = set(map(libraries.package_of, map(str, modules)))
        super().__init__({"model": model, **callbacks, **of_envs})

    def envs(self) -> dict[Key, object]:
        found = {key: x for key, x in self.things.items() if keeper_for(x) is not None}
        inner = {id(x) for env in found.values() for x in layers_of(env)[1:]}
        return {key: x for key, x in found.items() if id(x) not in inner}

    def is_own(self, module: object) -> bool:
        """The code of an installed package, such as Optuna's, is not searched for variables."""
        name = str(module)
        is_users = libraries.is_users_module(name)
        return libraries.is_own(name) and (is_users or libraries.package_of(name) in self._packages)

    def is_transparent(self, kind: type) -> bool:
        return issubclass(kind, _PARTS) or super().is_transparent(kind)

    def sort_of(self, value: object) -> Sort:
        is_shmvecs = type(value).__module__.startswith("shmvec.") and not isinstance(value, _PARTS)
        if is_shmvecs or isinstance(value, gymnasium.Env):
            return Sort.KEPT
        if isinstance(value, ReplayBuffer):
            for column in vars(value).values():
                parts = column.values() if isinstance(column, dict) else [column]
                self._buffers.update({id(x): value for x in parts if type(x) is np.ndarray})
        return super().sort_of(value)

    def is_left_out(self, thing: object, name: str) -> bool:
        if thing is self.model:
            return name in _OF_THE_RUN or name in HOOKS or name == UNFINISHED
        return name in ("locals", "globals") and isinstance(thing, BaseCallback)

    def part_in_use(self, array: Array) -> Array:
        """Most of a replay buffer may never have been written, and then takes no memory."""
        buffer = self._buffers.get(id(array))
        if buffer is None or buffer.full or array.shape[:1] != (buffer.buffer_size,):
            return array
        return array[: buffer.pos + 1]

    def stays_behind(self, new: object) -> bool:
        if isinstance(new, _VECTOR_ENVS) and id(new) not in self.made_at_start:
            raise TypeError("a vec env that is made during training can't be. Make it beforehand")
        return isinstance(new, _VECTOR_ENVS) or super().stays_behind(new)


def callbacks_in(callback: object) -> Iterator[object]:
    if callback is not None and not isinstance(callback, list):
        yield callback
    if isinstance(callback, list | CallbackList):
        for each in callback if isinstance(callback, list) else callback.callbacks:
            yield from callbacks_in(each)


def _named(callback: object) -> dict[str, object]:
    """A callback goes by its class, so a script may add or remove those of other classes."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for each in callbacks_in(callback):
        name = type(each).__name__ if isinstance(each, BaseCallback) else "callback"
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = each
    return named


class Keepers(dict[int, Keeper]):
    """The keeper of each env, by the env's id."""

    def __init__(
        self, model: BaseAlgorithm, callback: MaybeCallback, saved_names: list[str] | None
    ) -> None:
        """`saved_names` are the keys of `shared` in the run that is resumed, if there is one."""
        self.shared: dict[str, object] = {}
        searched = 0
        self.of(OfTraining(model, callback, {}))
        while searched < len(self):
            for number, keeper in list(enumerate(self.values()))[searched:]:
                for index, env in enumerate(keeper.envs_in_trainer()):
                    self._add_shared(f"env {number}.{index}", env, saved_names)
            searched = len(self)
            self.of(OfTraining(model, callback, self.shared))  # A shared model has envs too.
        for name in set(saved_names or ()) - self.shared.keys():
            raise CheckpointError(f"it has {name}, which this program lacks")

    def _add_shared(self, title: str, env: object, saved_names: list[str] | None) -> None:
        found, paths = shared.objects_in(env)
        names = {f"{title} {x}" for x in paths} if saved_names is None else set(saved_names)
        self.shared |= {name: x for k, x in found.items() if (name := f"{title} {k}") in names}

    def of(self, inventory: OfTraining) -> dict[Key, Keeper]:
        envs = inventory.envs()
        for env in envs.values():
            if id(env) not in self and (keeper := keeper_for(env)) is not None:
                self[id(env)] = keeper(env)
        return {key: self[id(env)] for key, env in envs.items()}


class Moment:
    """The training at one moment of `learn`'s start. A save holds the changes since then."""

    def __init__(
        self,
        model: BaseAlgorithm,
        callback: MaybeCallback,
        keepers: Keepers,
        earlier: Moment | None = None,
    ) -> None:
        self.inventory = inventory = OfTraining(model, callback, keepers.shared)
        # The first weights of a model without a seed differ in each run, even if they are frozen.
        weights = *model.policy.parameters(), *model.policy.buffers()
        self.start: changes.Start = changes.Start(
            inventory, weights, earlier.start if earlier else None
        )
        self._model = model
        self._keepers = keepers.of(inventory)
        self._callbacks = collections.Counter(x.split()[0] for x in _named(callback))
        if earlier is not None:
            earlier.inventory.made_at_start.update(inventory.keys)

    @contextlib.contextmanager
    def _shared_with_envs(self) -> Iterator[None]:
        token = pickling.TRAINING.set(self.inventory)
        try:
            yield
        finally:
            pickling.TRAINING.reset(token)

    def save(self, more: Namespace, *, has_failed: bool = False) -> tuple[Namespace, Chunks]:
        """`more` is saved too, and `load` returns it."""
        chunks: Chunks = {}
        trained_on = {id(x) for x in _trained_on(self._model)}
        with self._shared_with_envs():
            envs = {
                key: x.save(chunks, may_fail=has_failed or id(x.env) not in trained_on)
                for key, x in self._keepers.items()
            }
        logs = self.inventory.read_logs()
        try:
            saved, own_chunks = self.start.save({**more, "generators": generators.get_states()})
        except SerializationError as error:
            hint = "Keep it out of the callbacks and the model, or give it a form that pickles."
            message = f"training has changed what can't be saved: {error}. {hint}"
            raise CheckpointError(message, cause=str(error), hint=hint) from None
        whole = {"changes": saved, "envs": envs, "logs": logs, "callbacks": self._callbacks}
        return whole, chunks | own_chunks

    def load(self, saved: Namespace, read: Read) -> Namespace:
        """Return what `save` was given, with "generators", any "obstacle", and "notes"."""
        for name, count in saved["callbacks"].items():
            if self._callbacks[name] not in (0, count):
                raise CheckpointError(f"it has {count} of {name}, and not {self._callbacks[name]}")
        opened = self.start.open(saved["changes"], read)
        keepers = (
            (self._keepers.get(self.inventory.resolve(k)), x) for k, x in saved["envs"].items()
        )
        envs = [(keeper, x, keeper.own_settings(x)) for keeper, x in keepers if keeper is not None]
        with self._shared_with_envs():
            other = [name for keeper, x, own in envs for name in keeper.load(x, own, read)]
        opened.apply()
        self.inventory.write_logs(saved["logs"])
        trained_on = {id(x) for x in _trained_on(self._model)}
        obstacles = {id(keeper.env): x["obstacle"] for keeper, x, _ in envs if x["obstacle"]}
        own = (x for env, x in obstacles.items() if env in trained_on)
        notes = [_OTHER_ENV.format(x) for env, x in obstacles.items() if env not in trained_on][:1]
        if other := list(dict.fromkeys(other + opened.other_data)):
            notes.append(_OTHER_DATA.format(", ".join(other[:5])))
        return {**opened.extra, "obstacle": next(own, _unknown(self._model)), "notes": notes}


_OTHER_ENV = "an env of a callback begins a new episode, as it could not be saved: {}."
_OTHER_DATA = (
    "the training goes on with this run's {}, which differs from the saved run's. If that isn't "
    "intended, seed whatever makes it."
)


def _trained_on(model: BaseAlgorithm) -> list[object]:
    face = face_of(chain(model.env)[0])
    is_in_process = isinstance(face, DummyVecEnv | gymnasium.vector.SyncVectorEnv)
    return list(face.envs) if is_in_process else [face]


def _unknown(model: BaseAlgorithm) -> str | None:
    unknown = (x for x in _trained_on(model) if keeper_for(x) is None)
    return next((f"a {type(x).__name__} can't save its envs" for x in unknown), None)


def data_in_locals(callback: BaseCallback, given_at_start: Collection[str]) -> Namespace:
    """A callback may read the last step's `locals` as the next rollout starts."""
    kinds = np.ndarray, torch.Tensor, numbers.Number, list, dict
    found = {k: x for k, x in callback.locals.items() if k not in given_at_start}
    return {k: x for k, x in found.items() if isinstance(x, kinds) and pickling.plain_pickle(x)}


def begin_new_episodes(model: BaseAlgorithm) -> None:
    """Reset the envs, with other seeds than the run has begun with."""
    buffer: Any = getattr(model, "replay_buffer", None)
    if hasattr(buffer, "truncate_last_trajectory"):  # HER's goals must not span the reset.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            buffer.truncate_last_trajectory()
    elif buffer is not None and buffer.size():
        cut = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, cut] = True
        buffer.timeouts[buffer.pos - 1, cut] = buffer.handle_timeout_termination
    assert model.env is not None
    model.env.seed(int(np.random.randint(2**30)))
    vars(model)["_last_obs"] = model.env.reset()
    model._last_episode_starts = np.ones(model.n_envs, bool)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        model._last_original_obs = normalizer.get_original_obs()
