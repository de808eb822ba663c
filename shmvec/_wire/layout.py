"""A space as a flat list of leaves: arrays that fit shared memory, and objects that don't."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from shmvec._types import Array, Function, Space
from shmvec.errors import SpaceMismatchError

Keys = tuple[Hashable, ...]
"""The keys and indices that lead from a whole space to one of its parts."""
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def each_array(function: Function, *values: Any) -> Any:
    """Apply `function` to arrays, or key by key to flat dicts of arrays."""
    if isinstance(values[0], dict):
        return {key: function(*(value[key] for value in values)) for key in values[0]}
    return function(*values)


def mismatch(what: str, path: Sequence[object], expected: str, found: str) -> SpaceMismatchError:
    """Return the error for a value that doesn't fit its space at this path."""
    key = "".join(f"[{part!r}]" for part in path)
    message = f"{what}{key}: expected {expected}, found {found}"
    return SpaceMismatchError(message, key=key or None, expected=expected, found=found)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A space that is no Dict or Tuple, with the keys that lead to it from the whole space."""

    path: Keys
    shape: tuple[int, ...] = ()
    dtype: str | None = None
    """The dtype, or None if the leaf's values are objects, which are pickled."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def fit(self, value: object) -> Array:
        """Return the observation as an array that can be stored unchanged, or raise.

        Nothing is broadcast, and only a float may lose precision.
        """
        dtype = np.dtype(self.dtype)
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise mismatch("observation", self.path, "an array", str(error)) from None
        if array.shape != self.shape:
            raise mismatch("observation", self.path, f"shape {self.shape}", f"shape {array.shape}")
        if array.dtype == dtype or (dtype.kind == "f" and array.dtype.kind in "biuf"):
            return array
        found = f"{array.dtype} {value!r:.60}"
        if array.dtype.kind in "biuf":
            with np.errstate(invalid="ignore"):
                cast = array.astype(dtype)
            changed = cast != array
            if not changed.any():
                return cast
            found = f"{array.dtype} value {array[changed].flat[0]}"
        raise mismatch("observation", self.path, f"values that fit {dtype}", found)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure of a space, for taking its values apart and putting them together again."""

    tree: Any
    """Dicts and tuples nested like the space, with a Leaf at each end."""
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, space: Space) -> Layout:
        leaves: list[Leaf] = []

        def walk(node: Space, path: Keys) -> object:
            if isinstance(node, spaces.Dict):
                return {key: walk(sub, (*path, key)) for key, sub in node.spaces.items()}
            if isinstance(node, spaces.Tuple):
                return tuple(walk(sub, (*path, i)) for i, sub in enumerate(node.spaces))
            if isinstance(node, _ARRAY_SPACES):
                leaves.append(
                    Leaf(path, tuple(map(int, node.shape or ())), np.dtype(node.dtype).str)
                )
            else:
                leaves.append(Leaf(path))
            return leaves[-1]

        return cls(walk(space, ()), tuple(leaves))

    @functools.cached_property
    def is_array(self) -> bool:
        return isinstance(self.tree, Leaf) and self.tree.dtype is not None

    @property
    def arrays(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.dtype is not None]

    @functools.cached_property
    def has_objects(self) -> bool:
        return any(leaf.dtype is None for leaf in self.leaves)

    @functools.cached_property
    def flat_keys(self) -> Keys:
        """The keys of a Dict space that holds only arrays. Empty for any other space."""
        if type(self.tree) is not dict or self.has_objects:
            return ()
        return tuple(self.tree) if all(type(x) is Leaf for x in self.tree.values()) else ()

    def split(self, value: object, what: str) -> list[Any]:
        """Return the leaves of one value, or of one batch. `what` names the value in errors."""
        parts: list[object] = []
        _split(self.tree, value, what, (), parts)
        return parts

    def join(self, parts: Sequence[object]) -> object:
        """Put a value together from its leaves, which is the reverse of `split`."""
        if self.flat_keys:
            return dict(zip(self.flat_keys, parts))  # noqa: B905
        return _join(self.tree, iter(parts))

    def merge(self, arrays: Sequence[object], objects: Sequence[object]) -> object:
        """Like `join`, but the array leaves and the object leaves come in separate lists."""
        if not self.has_objects:
            return self.join(arrays)
        next_array, next_object = iter(arrays), iter(objects)
        return self.join([next(next_array if leaf.dtype else next_object) for leaf in self.leaves])


def _split(node: Any, value: Any, what: str, path: Keys, parts: list[object]) -> None:
    if type(node) is Leaf:
        parts.append(value)
        return
    if type(node) is tuple and not (hasattr(value, "__len__") and len(value) == len(node)):
        raise mismatch(what, path, f"a tuple of {len(node)}", f"{value!r:.60}")
    for key, sub in node.items() if type(node) is dict else enumerate(node):
        try:
            part = value[key]
        except (KeyError, IndexError, TypeError):
            has = f"only the keys {list(value)}" if hasattr(value, "keys") else f"{value!r:.60}"
            raise mismatch(what, (*path, key), "this key", has) from None
        _split(sub, part, what, (*path, key), parts)


def _join(node: object, parts: Iterator[object]) -> object:
    if type(node) is dict:
        return {key: _join(sub, parts) for key, sub in node.items()}
    if type(node) is tuple:
        return tuple([_join(sub, parts) for sub in node])
    return next(parts)
