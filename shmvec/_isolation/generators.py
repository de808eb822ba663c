"""The global generators of a worker, such as `np.random`: seeding them, and switching them.

A process has one of each, and libraries such as SciPy hold references to those very objects. So an
env can't be given other objects. Instead, its state is copied into them before the env runs.
"""

from __future__ import annotations

import _random
import contextlib
import functools
import hashlib
import numbers
import os
import pickle
import random
import struct
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from shmvec import _os
from shmvec._formats.entries import Generators
from shmvec._isolation import libraries
from shmvec._types import Function

if TYPE_CHECKING:
    from torch import Tensor

NUMPY: Any = np.random.mtrand._rand  # type: ignore[attr-defined,unused-ignore]
PYTHON: Any = random.random.__self__  # type: ignore[attr-defined,unused-ignore]
GLOBAL_GENERATORS = (NUMPY, PYTHON)

# This is mixed into each seed, so that the global generators don't repeat the numbers of the
# `np_random` that Gymnasium makes from the same seed.
_STREAM = 0x5EED
# The functions that seed each generator. "own" means Python's, and is stored in checkpoints.
_SETTERS = {
    "numpy": (np.random, ("seed", "set_state", "set_bit_generator")),
    "own": (random, ("seed", "setstate")),
}
_KEY_WORDS = 624


class _Torch:
    """torch's global generator. Scopes share it, until torch reaches one of their envs.

    torch may only be imported with a policy, so a seed or a state waits here until `catch_up`.
    """

    def __init__(self) -> None:
        self.due: Any = None
        """The seed or saved state that is waiting for torch to be imported, or None."""
        self._our_seed: int | None = None

    def start(self, seed: int) -> None:
        """Seed torch whoever has seeded it before, or have it seeded once it is imported."""
        self._our_seed = None
        self.due = seed
        if torch := sys.modules.get("torch"):
            self._our_seed = torch.initial_seed()
            self.catch_up()

    def save(self) -> tuple[Tensor, int | None]:
        return sys.modules["torch"].get_rng_state(), self._our_seed

    def restore(self, saved: tuple[Tensor, int | None]) -> None:
        sys.modules["torch"].set_rng_state(saved[0])
        self._our_seed = saved[1]

    def is_ours(self, torch: ModuleType) -> bool:
        """Whether shmvec may seed the generator, as it may until the user's code has seeded it."""
        if self._our_seed is None:
            # torch starts from a random 64-bit seed, and a user's seed is rarely above 32 bits.
            return bool(torch.initial_seed() >> 32)
        return bool(torch.initial_seed() == self._our_seed)

    def catch_up(self) -> None:
        """Apply the waiting seed or state, if torch has been imported by now."""
        if self.due is None or not (torch := sys.modules.get("torch")):
            return
        due = self.due
        self.due = None
        if not isinstance(due, int):
            state, is_ours = due
            torch.set_rng_state(torch.tensor(state))
            self._our_seed = torch.initial_seed() if is_ours else -1
        elif self.is_ours(torch):
            target = torch if torch.cuda.is_initialized() else torch.default_generator
            target.manual_seed(due)
            self._our_seed = due

    def has_drawn_early(self) -> bool:
        """Whether torch was imported and drawn from while its seed was still waiting."""
        if self.due is None or not (torch := sys.modules.get("torch")):
            return False
        unused = torch.Generator().manual_seed(torch.initial_seed()).get_state()
        return self.is_ours(torch) and not torch.equal(unused, torch.get_rng_state())


TORCH = _Torch()


class Seeding:
    """Seeds the generators at each seeded reset of an env, until that env's code seeds one itself.

    Its methods act on the global generators, so the env's scope must be the current one.
    """

    def __init__(self, entropy: Sequence[int] = (0, 0, 0), index: int = 0) -> None:
        """`entropy` is from `trainers_entropy`, and each `index` gets other numbers from it."""
        seeds = [np.random.SeedSequence([x, index]).generate_state(4) for x in entropy]
        NUMPY.seed(seeds[0])
        PYTHON.seed(seeds[1].tobytes())
        self.torch_seed = int(seeds[2][0])
        """The seed that torch would have got last, had this env been alone in its process."""
        self.ours = set(_SETTERS)
        """The generators that the env's code has never seeded."""
        self._last_seeded: tuple[object, ...] | None = _position()

    def seed(self, seed: Any) -> None:
        if isinstance(seed, numbers.Integral):
            states = np.random.SeedSequence([abs(int(seed)), _STREAM]).generate_state(3).tolist()
            if "own" in self.ours:
                PYTHON.seed(states[0])
            if "numpy" in self.ours:
                NUMPY.seed(states[1])
            TORCH.due = self.torch_seed = states[2]
            TORCH.catch_up()
            self._last_seeded = _position()

    def get_state(self) -> Generators:
        torch = sys.modules.get("torch")
        return {
            "torch_due": TORCH.due,
            "torch_is_ours": TORCH.is_ours(torch) if torch else None,
            "numpy": NUMPY.get_state(legacy=False),
            "own": PYTHON.getstate(),
            "torch": torch.get_rng_state().numpy() if torch else None,
            "ours": sorted(self.ours),
            "in_use": _position() != self._last_seeded,
        }

    def set_state(self, state: Generators) -> None:
        bits = state["numpy"]["state"]
        if "key" in bits and state["numpy"]["bit_generator"] == "MT19937":
            bits = {**bits, "key": bits["key"].tolist()}  # numpy reads a list much faster.
        NUMPY.set_state({**state["numpy"], "state": bits})
        PYTHON.setstate(state["own"])
        self.ours &= set(state["ours"])
        self._last_seeded = None if state["in_use"] else _position()
        TORCH.due = state["torch_due"]
        if TORCH.due is None and state["torch"] is not None:
            TORCH.due = state["torch"], state["torch_is_ours"]
        TORCH.catch_up()


def _position() -> tuple[object, ...]:
    """Return the state of both generators, to tell later whether they have been used."""
    state = NUMPY.get_state(legacy=False)
    parts = (x.tobytes() if isinstance(x, np.ndarray) else x for x in state.pop("state").values())
    return state, *parts, PYTHON.getstate()


class States(TypedDict):
    """The global generators of a process. Files of `learn_or_resume` hold this."""

    python: tuple[object, ...]
    numpy: object
    torch: NDArray[np.uint8] | None
    cuda: list[NDArray[np.uint8]]


def get_states() -> States:
    torch = sys.modules.get("torch")
    on_gpus = torch.cuda.get_rng_state_all() if torch and torch.cuda.is_initialized() else []
    return {
        "python": PYTHON.getstate(),
        "numpy": NUMPY.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy() if torch else None,
        "cuda": [x.numpy() for x in on_gpus],
    }


def set_states(states: States) -> None:
    PYTHON.setstate(states["python"])
    NUMPY.set_state(states["numpy"])
    if states["torch"] is not None:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.tensor(states["torch"], device="cpu"))
    for device, state in enumerate(states["cuda"]):
        if device < torch.cuda.device_count():
            torch.cuda.set_rng_state(torch.tensor(state, device="cpu"), device)


@contextlib.contextmanager
def put_back() -> Iterator[None]:
    """Afterwards, the global generators are as if nothing had drawn from them in this block."""
    before = get_states()
    try:
        yield
    finally:
        set_states(before)


def trainers_entropy() -> list[int]:
    """Return a number for each of numpy's, Python's and torch's generator, and draw from none.

    So a script that has seeded them gives its envs the same streams in every run.
    """
    torch = sys.modules.get("torch")
    bits = NUMPY._bit_generator
    is_seeded = bits._seed_seq is None or type(bits) is not np.random.MT19937
    states = (
        pickle.dumps(NUMPY.get_state(legacy=False)) if is_seeded else os.urandom(16),
        repr(PYTHON.getstate()).encode(),
        torch.get_rng_state().numpy().tobytes() if torch else os.urandom(16),
    )
    return [int.from_bytes(hashlib.sha256(x).digest()[:16], "little") for x in states]


def bit_generator_id() -> int:
    """Return a number that changes if `np.random` is given another bit generator."""
    return id(NUMPY._bit_generator)


def watch_seeding(on_seed: Callable[[str], None]) -> None:
    """Patch the functions that seed a generator, so that `on_seed` hears which one was seeded.

    The user's modules may have imported such a function by name, so those names are patched too.
    """
    watchers = {}
    for generator, (module, names) in _SETTERS.items():
        for name in names:
            setter = getattr(module, name)
            watchers[id(setter)] = _watcher(setter, module, functools.partial(on_seed, generator))
    modules: list[ModuleType] = [np.random, random]
    modules += [x for name, x in list(sys.modules.items()) if not libraries.is_library(name)]
    for module in modules:
        if type(module) is types.ModuleType:
            names_and_values = list(vars(module).items())
            vars(module).update(
                {name: watchers[id(x)] for name, x in names_and_values if id(x) in watchers}
            )


def _watcher(setter: Function, module: ModuleType, tell: Callable[[], None]) -> Function:
    """Return a stand-in for `setter` that calls `tell` first, and is pickled by the same name."""

    @functools.wraps(setter)
    def watcher(*arguments: object, **keywords: object) -> object:
        tell()
        return setter(*arguments, **keywords)

    watcher.__module__ = module.__name__
    watcher.__qualname__ = watcher.__name__
    return watcher


def state_memory() -> tuple[memoryview, memoryview, memoryview] | None:
    """Return views of the generators' state: numpy's key, its cached normal, and `random`'s key.

    Copying that memory is a hundred times as fast as `get_state` and `set_state`. Its layout is not
    public, so it is compared with what those report. If they disagree, the result is None.
    """
    bits = NUMPY._bit_generator
    if type(bits) is not np.random.MT19937 or (offset := _offset_of_cached_normal()) is None:
        return None
    _, key, position, *_ = NUMPY.get_state()
    numpy_state = struct.pack(f"{_KEY_WORDS}Ii", *key, position)
    numpy_memory = _os.memory_at(bits.ctypes.state_address, len(numpy_state))
    *key, position = PYTHON.getstate()[1]
    python_state = struct.pack(f"i{_KEY_WORDS}I", position, *key)
    if _random.Random.__basicsize__ < object.__basicsize__ + len(python_state):
        return None
    python_memory = _os.memory_at(id(PYTHON) + object.__basicsize__, len(python_state))
    if numpy_memory != numpy_state or python_memory != python_state:
        return None
    _kept_alive.append(bits)  # The view must stay valid even if an env replaces the bit generator.
    return numpy_memory, _os.memory_at(id(NUMPY) + offset, struct.calcsize("id")), python_memory


_kept_alive: list[object] = []


def _offset_of_cached_normal() -> int | None:
    """Find where a RandomState keeps its spare normal variate, by searching for a known value."""
    probe: Any = np.random.RandomState(0)
    normal = 0.123456789
    probe.set_state((*probe.get_state()[:3], 1, normal))
    content = _os.memory_at(id(probe), type(probe).__basicsize__).tobytes()
    offset = content.find(struct.pack("id", 1, normal))
    return offset if offset >= 0 else None
