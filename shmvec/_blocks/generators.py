"""A worker's global generators: `np.random` and `random`."""

from __future__ import annotations

import functools
import numbers
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_STREAM = 0x5EED  # So that they don't repeat the `np_random` that Gymnasium makes of the same seed.


class GlobalGenerators:
    """Seeds them at each seeded reset, until the user's code seeds one itself."""

    def __init__(self) -> None:
        self._ours: dict[str, Callable[[int], None]] = {"numpy": np.random.seed, "own": random.seed}
        self._set_numpy, self._set_own = np.random.set_state, random.setstate
        np.random.seed()  # A fork would repeat its siblings' streams. `random` reseeds itself.
        self._last_seeded = _position()
        self._watch("numpy", np.random, ("seed", "set_state", "set_bit_generator"))
        self._watch("own", random, ("seed", "setstate"))

    def _watch(self, generator: str, module: Any, setters: tuple[str, ...]) -> None:
        def watched(setter: Any) -> Any:
            @functools.wraps(setter)
            def watcher(*arguments: Any, **keywords: Any) -> Any:
                self._ours.pop(generator, None)
                return setter(*arguments, **keywords)

            watcher.__module__ = module.__name__
            watcher.__qualname__ = watcher.__name__
            return watcher

        for name in setters:
            setattr(module, name, watched(getattr(module, name)))

    def get_state(self) -> dict[str, Any]:
        torch = sys.modules.get("torch")
        return {
            "numpy": np.random.get_state(legacy=False),
            "own": random.getstate(),
            "torch": torch and torch.get_rng_state().numpy(),
            "ours": list(self._ours),
            "in_use": _position() != self._last_seeded,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._set_numpy(state["numpy"])
        self._set_own(state["own"])
        self._ours = {name: seed for name, seed in self._ours.items() if name in state["ours"]}
        self._last_seeded = None if state["in_use"] else _position()
        if state["torch"] is not None and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.tensor(state["torch"]))

    def seed(self, seed: Any) -> None:
        if isinstance(seed, numbers.Integral):
            states = np.random.SeedSequence([abs(int(seed)), _STREAM]).generate_state(2).tolist()
            for generator, setter in self._ours.items():
                setter(states[generator == "numpy"])
            self._last_seeded = _position()


def _position() -> bytes | None:
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))
