"""Pickling views of arrays and of MuJoCo's memory, so that they are still views once loaded."""

from __future__ import annotations

import functools
import operator
import pickle
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec._saving.contents import module_of
from shmvec._types import Array
from shmvec.stored import stored

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

_OWNERS = ("MjData", "MjModel")
_STRUCTS = ("opt", "stat", "vis", "global_", "quality", "headlight", "map", "scale", "rgba")


def is_mujoco(value: object) -> bool:
    return module_of(type(value)).startswith("mujoco.")


def owners_among(values: Iterable[object]) -> list[object]:
    """Return the distinct MuJoCo models and data objects among the values."""
    owners = {id(x): x for x in values if type(x).__name__ in _OWNERS}
    return list(owners.values())


def owns_its_memory(array: Array) -> bool:
    """A pickle leaves a large array over the bytes that it was read from."""
    lender = getattr(array.base, "obj", array.base)
    return lender is None or type(lender) is bytes


class Views:
    """Reduces a view to its base and its offset, or to the MuJoCo field that it is."""

    def __init__(self, owners: list[object]) -> None:
        self._owners = owners
        self.strangers: list[object] = []
        """The unrecognised objects whose memory some array is a view of."""

    @functools.cached_property
    def _fields(self) -> list[tuple[object, str, object]]:
        return [(x, *field) for x in self._owners for field in fields_of(x)]

    def reduce_array(self, array: Array) -> object:
        root = array
        while type(root.base) is np.ndarray:
            root = root.base
        if root.base is not None and not isinstance(root.base, bytes):
            for owner, path, field in self._fields:
                if array is field:
                    return operator.attrgetter(path), (owner,)
                if type(field) is np.ndarray and np.may_share_memory(array, field):
                    root = field
                    break
            else:
                self.strangers.append(getattr(root.base, "obj", root.base))
        if root is array:
            return NotImplemented
        if array.dtype.hasobject or not root.flags.forc:
            self.strangers.append(root)
            return NotImplemented
        offset = array.ctypes.data - root.ctypes.data
        return np.ndarray, (array.shape, array.dtype, root, offset, array.strides)

    def reduce_mujoco(self, value: Any) -> object:
        if type(value).__name__ == "MjData" and hasattr(sys.modules["mujoco"], "mj_copyData"):
            return data_of, (value.model, pickle.dumps(value, 4))
        if type(value).__name__ == "MjModel":
            return model_of, (pickle.dumps(value, 4),)
        if type(value).__name__ not in _OWNERS:
            for owner, path, field in self._fields:
                if value is field:
                    return operator.attrgetter(path), (owner,)
            self.strangers.append(None)  # It may be a part of a model that is met later.
        return NotImplemented


@stored
def model_of(pickled: bytes, own_models: Iterable[MjModel] = ()) -> MjModel:
    """Load an MjModel. The env's own one is nearly always equal, and is quicker to compare."""
    equal = (x for x in own_models if pickle.dumps(x, 4) == pickled)
    return next(equal, None) or pickle.loads(pickled)


_loaded_once = functools.lru_cache(1)(pickle.loads)  # One state is often copied into several envs.


@stored
def data_of(model: MjModel, pickled: bytes) -> MjData:
    """Load an MjData for this model. MuJoCo's own pickle would tie it to a copy of the model."""
    mujoco = sys.modules["mujoco"]
    data = mujoco.MjData(model)
    mujoco.mj_copyData(data, model, _loaded_once(pickled))
    return data


def numbers_of(model: MjModel) -> dict[str, Array]:
    """Return the physics of an MjModel, without its names and the paths of its files."""
    arrays = {path: x for path, x in fields_of(model) if type(x) is np.ndarray}
    numbers = {path: x.copy() for path, x in arrays.items() if not path.endswith("pathadr")}
    return numbers | {"opt.timestep": model.opt.timestep}


def set_numbers(model: MjModel, numbers: dict[str, Array]) -> None:
    model.opt.timestep = numbers["opt.timestep"]
    for path, array in fields_of(model):
        if type(array) is np.ndarray and array.flags.writeable and path in numbers:
            array[...] = numbers[path]


def fields_of(owner: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name in dir(owner):
        value = None if name.startswith("_") else getattr(owner, name, None)
        if type(value) is np.ndarray:
            yield prefix + name, value
        elif name in _STRUCTS and is_mujoco(value):
            yield prefix + name, value
            yield from fields_of(value, f"{prefix}{name}.")
