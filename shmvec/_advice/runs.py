"""Playing the same calls on two envs in several ways, and finding where two such runs differ."""

from __future__ import annotations

import copy
import functools
import re
import textwrap
import zlib
from collections.abc import Collection, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from shmvec import _checkpoint
from shmvec._engine import DONE, Batch, Engine, calls
from shmvec._foreign.gymnasium import layers_of
from shmvec._saving import contents
from shmvec._saving.inventory import Inventory
from shmvec._saving.surroundings import describe
from shmvec._types import Factory, Keywords, Space, StateDict
from shmvec._wire.constants import ConstantWriter
from shmvec._wire.forms import has_pickled_part
from shmvec._worker.sb3 import Monitors

SEEDS = 11, 12
"""One for each env."""
_LEAST_STEPS, _MOST_STEPS = 12, 600
_LARGE_BYTES = 8192  # Of a larger array, only a checksum is kept.
_SECONDS = 4.0  # The first run ends after this time, and the others repeat its calls.
_RESET_AFTER = 2 / 3  # A reset comes after this share of the run, since episodes may be long.
_MONITORS_CLOCK = "['episode']['t']"  # Monitor and RecordEpisodeStatistics put the time here.

Script = list[list[object] | None]
"""A run's calls. Each is an action for each env, or None to reset."""
Results = list[dict[str, Any]]
"""What one call has returned, for each env."""


class Run:
    """Two envs, and the results of their calls."""

    def __init__(self, factory: Factory, options: Keywords, **details: Any) -> None:
        factories, mode = [factory] * len(SEEDS), AutoresetMode.SAME_STEP
        self.engine = Engine(factories, options, mode, Monitors(), actions_by_env=True, **details)
        self.results: list[Results] = []
        self._masks: list[object] = [None] * len(SEEDS)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()

    def play(self, script: Script) -> None:
        for actions in script:
            if actions is not None:
                self._ask_for_masks()
            self._make(actions)

    def _ask_for_masks(self) -> list[object]:
        """They are compared as a part of the next step's results."""
        if self.is_masked:
            self._masks = self.call(*calls.ACTION_MASKS)
        return self._masks

    def _make(self, actions: list[object] | None) -> None:
        if actions is None:
            seeds = [None] * len(SEEDS) if self.results else SEEDS
            arguments = {env: {"seed": seed} for env, seed in enumerate(seeds)}
            self.results.append(self.engine.reset(arguments, _results_of))
        else:
            pairs = zip(self._masks, self.engine.step(actions, _results_of), strict=True)
            self.results.append([{"action mask": _slim(mask), **x} for mask, x in pairs])

    @functools.cached_property
    def is_masked(self) -> bool:
        return all(self.call(calls.has, "action_masks"))

    def improvise(self) -> Script:
        """Play random actions for a few seconds, and return the calls that were made."""
        space = copy.deepcopy(self.engine.facts[0].action_space)
        space.seed(SEEDS[0])
        script: Script = [None]
        self.play(script)
        start, has_reset = perf_counter(), False
        while (done := _progress(len(script), perf_counter() - start)) < 1:
            if done > _RESET_AFTER and not has_reset:
                has_reset = True
                script.append(None)
            else:
                script.append([_sample(space, mask) for mask in self._ask_for_masks()])
            self._make(script[-1])
            if len(script) == 2:  # The first step may compile something.
                start = perf_counter()
        return script

    def unseeded_generator(self, script: Script) -> str | None:
        """Return a generator that makes a second episode with the same seeds another one."""
        states, episodes = [], []
        for _ in range(2):
            self.results = []
            self.play(script[:1])
            states.append(self.call(_generators_of)[0])
            self.play(script[1:_LEAST_STEPS])
            episodes.append(self.results)
        names = (name for name, state in states[0].items() if states[1].get(name, state) != state)
        return next(names, None) if any(differences(episodes[0], episodes[1])) else None

    def call(self, *call: object) -> list[Any]:
        return self.engine.call("check", [(env, call) for env in range(len(SEEDS))])

    def pickled_entries(self) -> list[str]:
        """Return the entries of the infos that have no faster way to travel than a pickle."""
        found: dict[str, str] = {}
        constants = ConstantWriter(self.engine.session.serializer, [], rows=1)
        for results in self.results[1:]:
            for key, value in results[0]["info"].items():
                if type(value) is not _Checksum and has_pickled_part(value, constants):
                    found.setdefault(key, f"info[{key!r}] ({type(value).__name__})")
        return list(found.values())

    def save(self) -> StateDict:
        return self.engine.run("state_dict", _checkpoint.save, None, False, False)[0]

    def load(self, state: StateDict, results_so_far: list[Results]) -> None:
        self.engine.run("load_state_dict", _checkpoint.load, state, None, False)
        self.results = list(results_so_far)


def _progress(calls: int, seconds: float) -> float:
    """Return how much of the first run is done. However slow an env is, it takes a few steps."""
    return min(max(calls / _MOST_STEPS, seconds / _SECONDS), calls / _LEAST_STEPS)


def _generators_of(env: object) -> dict[str, str]:
    """In a worker, return the state of each generator that the env holds, but for its spaces'."""
    inventory = Inventory({type(x).__name__: x for x in layers_of(env)})
    generators = (x for x in inventory.things.items() if isinstance(x[1], contents.GENERATORS))
    return {
        describe(key): repr(contents.read(x)) for key, x in generators if "space" not in str(key)
    }


def _sample(space: Space, mask: object) -> object:
    """Masks are in sb3-contrib's form: one flat array, with two items for each binary action."""
    if mask is None:
        return space.sample()
    mask = np.asarray(mask, np.int8).ravel()
    if isinstance(space, spaces.MultiDiscrete):
        return space.sample(tuple(np.split(mask, space.nvec.cumsum()[:-1])))
    if isinstance(space, spaces.MultiBinary):
        may_be_off, may_be_on = mask.reshape(-1, 2).T
        return space.sample(np.where(may_be_off == may_be_on, 2, may_be_on).astype(np.int8))
    return space.sample(mask)


def _results_of(batch: Batch) -> Results:
    terminated, truncated = batch.flags()
    layout, results = batch.results.ring.spec.observation, []
    leaves = layout.split(batch.obs, "observation")
    for env in batch.rows:
        obs = layout.join([copy.copy(leaf[env]) for leaf in leaves])
        has_ended = batch.marks[env] & DONE
        result = {
            "observation": batch.final_observation(env) if has_ended else obs,
            "reward": batch.rewards[env],
            "terminated": terminated[env],
            "truncated": truncated[env],
            "info": batch.info(env),
            "next reset's observation": obs if has_ended else None,
            "next reset's info": batch.reset_info(env),
        }
        results.append(_slim(result))
    return results


class _Checksum(NamedTuple):
    shape: tuple[int, ...]
    crc: int

    def __repr__(self) -> str:
        return f"an array of the shape {self.shape} with the checksum {self.crc:08x}"


def _slim(value: Any) -> Any:
    if type(value) is np.ndarray and value.nbytes > _LARGE_BYTES and not value.dtype.hasobject:
        return _Checksum(value.shape, zlib.crc32(np.ascontiguousarray(value).data))
    if type(value) is dict:
        return {key: _slim(x) for key, x in value.items()}
    return type(value)(map(_slim, value)) if type(value) in (list, tuple) else value


class Difference(NamedTuple):
    call: int
    env: int
    path: str
    expected: str
    found: str

    @property
    def entry(self) -> str:
        """The path without any indices at its end."""
        return re.sub(r"(\[[\d, ]+\])+$", "", self.path)

    def __str__(self) -> str:
        when = f"step {self.call}" if self.call else "the first reset"
        return f"At {when}, env {self.env}'s {self.path} was {self.found}, not {self.expected}."


def differences(
    expected: list[Results], found: list[Results], ignored: Collection[str] = ()
) -> Iterator[Difference]:
    for call, pair in enumerate(zip(expected, found, strict=True)):
        for env, (first, second) in enumerate(zip(*pair, strict=True)):
            for name in first:
                for path, one, other in _compare(first[name], second[name], name):
                    difference = Difference(call, env, path, _shown(one), _shown(other))
                    if not path.endswith(_MONITORS_CLOCK) and difference.entry not in ignored:
                        yield difference


def _compare(one: object, other: Any, path: str) -> Iterator[tuple[str, object, object]]:
    if isinstance(one, _Checksum) or isinstance(other, _Checksum):
        if type(one) is not type(other) or one != other:
            yield path, one, other
    elif isinstance(one, dict) and isinstance(other, dict):
        for key in dict.fromkeys([*one, *other]):
            parts = one.get(key, "absent"), other.get(key, "absent")
            yield from _compare(*parts, f"{path}[{key!r}]")
    elif isinstance(one, np.ndarray | np.generic) and one.dtype.kind in "biufc":
        if np.shape(one) != np.shape(other):
            yield path, one, other
        elif (unequal := (one != other) & ((one == one) | (other == other))).any():  # NaN is NaN.
            index = tuple(np.argwhere(unequal)[0].tolist())
            place = f"{path}{list(index) if index else ''}"
            yield place, np.asarray(one)[index], np.asarray(other)[index]
    elif isinstance(one, list | tuple | np.ndarray) and type(other) is type(one):
        if len(one) != len(other):
            yield path, one, other
        for i, (x, y) in enumerate(zip(one, other, strict=False)):
            yield from _compare(x, y, f"{path}[{i}]")
    elif type(one) is type(other) and contents.can_refill(one) and hasattr(one, "__dict__"):
        for name, held in vars(one).items():
            yield from _compare(held, vars(other).get(name, "absent"), f"{path}.{name}")
    elif not _are_equal(one, other):
        yield path, one, other


def _are_equal(one: object, other: Any) -> bool:
    """An object that has no `==` of its own, or is NaN, is compared by its pickle."""
    try:
        if one == other:
            return True
    except Exception:  # A tensor or a DataFrame is neither true nor false.
        if hasattr(one, "__array__"):
            return np.array_equal(one, other)
    return bool(cloudpickle.dumps(one) == cloudpickle.dumps(other))


def _shown(value: object) -> str:
    text = str(value) if isinstance(value, np.generic) else repr(value)
    return textwrap.shorten(text, 80, placeholder=" ...")
