"""A pickle that loses nothing in silence, where the usual one does."""

from __future__ import annotations

import functools
import io
import pickle
import types
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

from shmvec._memory.serial import is_handle
from shmvec._packing.generators import GLOBAL_GENERATORS


def dumps(layers: list[Any], value: Any) -> tuple[bytes, bool]:
    """Also return whether it holds code."""
    file = io.BytesIO()
    pickler = _Pickler(file, layers)
    pickler.dump(value)
    return file.getvalue(), pickler.has_code


def loads(layers: list[Any], data: bytes) -> Any:
    return _Unpickler(data, layers).load()


def attributes_of(thing: Any) -> dict[str, Any]:
    members = (item for base in type(thing).__mro__ for item in vars(base).items())
    slots = [name for name, x in members if type(x) is types.MemberDescriptorType]
    return {**vars(thing), **{x: getattr(thing, x) for x in slots if hasattr(thing, x)}}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    has_code = False

    def __init__(self, file: io.BytesIO, layers: list[Any]) -> None:
        super().__init__(file, 4)
        self._layers = layers
        self._positions = {
            id(x): position for position, x in enumerate([*GLOBAL_GENERATORS, *layers])
        }

    def persistent_id(self, value: Any) -> Any:
        """A script's class goes by name, so that the program which resumes uses its own."""
        if isinstance(value, type) and (
            value.__module__ == "__main__" or "<" in value.__qualname__
        ):
            return value.__module__, value.__qualname__
        return self._positions.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        self.has_code |= kind is types.CodeType
        is_file = isinstance(value, io.IOBase) and kind not in (io.BytesIO, io.StringIO)
        if is_file or is_handle(value) or kind.__module__.startswith("Box2D"):
            raise TypeError("its state lies outside Python")
        if kind is object:
            raise TypeError("it stands for itself, which no copy can")
        if kind is np.ndarray:
            return self._reduce_array(value)
        if isinstance(value, EzPickle):  # Which would call the constructor again.
            return object.__new__, (kind,), attributes_of(value), None, None, set_attributes
        if kind.__name__ == "MujocoRenderer":
            return object.__new__, (kind,), {**vars(value), "viewer": None, "_viewers": {}}
        return super().reducer_override(value)

    def _reduce_array(self, array: Any) -> Any:
        """A view stays a view, of another array or of MuJoCo's memory."""
        root = array
        while type(root.base) is np.ndarray:
            root = root.base
        for owner, name, field in self._mujoco_fields if root.base is not None else ():
            if array is field:
                return getattr, (owner, name)
            if np.may_share_memory(array, field):
                root = field
        if root is array or array.dtype.hasobject or not root.flags.forc:
            return NotImplemented
        offset = array.ctypes.data - root.ctypes.data
        return np.ndarray, (array.shape, array.dtype, root, offset, array.strides)

    @functools.cached_property
    def _mujoco_fields(self) -> list[tuple[Any, str, Any]]:
        values = (value for layer in self._layers for value in vars(layer).values())
        owners = [x for x in values if type(x).__name__ in ("MjData", "MjModel")]
        fields = ((x, name, getattr(x, name, None)) for x in owners for name in dir(x))
        return [field for field in fields if type(field[2]) is np.ndarray]


def set_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(thing, name, value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, layers: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._layers = layers

    def persistent_load(self, key: Any) -> Any:
        if isinstance(key, int):
            return [*GLOBAL_GENERATORS, *self._layers][key]
        if key not in self._classes:
            raise pickle.UnpicklingError(f"the env knows no class {key[1]}")
        return self._classes[key]

    @functools.cached_property
    def _classes(self) -> dict[tuple[str, str], type]:
        """Of two with one name, the later."""
        classes: list[type] = [object]
        for known in classes:
            heirs: list[type] = type.__subclasses__(known)
            classes += [x for x in heirs if x.__base__ is known]
        classes += map(type, self._layers)
        return {(str(vars(x).get("__module__")), x.__qualname__): x for x in classes}
