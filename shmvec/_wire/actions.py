"""Passes actions through the ring, so that they arrive with the caller's type and dtype.

A trainer may change the dtype from step to step, so a code beside each row names it. An action that
no code describes is pickled, and travels with the request.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shmvec._types import Array
from shmvec._wire.layout import Keys, Leaf, mismatch
from shmvec._wire.ring import Ring

_DTYPES = [np.dtype(name) for name in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()]  # noqa: SIM905
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_PYTHON = 16  # This is added to a code if the items were Python scalars.
_PICKLED = 255


def _view(ring: Ring, leaf: int, code: int) -> Array:
    """Return the memory of one leaf of the actions, viewed as the dtype that `code` names."""
    dtype, spec = _DTYPES[code % _PYTHON], ring.spec.action.leaves[leaf]
    raw = ring.actions[leaf][:, : spec.size * dtype.itemsize]
    return raw.view(dtype).reshape(len(raw), *spec.shape)


class ActionWriter:
    """Checks actions and writes them to the ring, in the trainer."""

    def __init__(self, ring: Ring) -> None:
        self._layout, self._codes = ring.spec.action, ring.action_codes
        self._count = ring.spec.rows
        self._view = functools.cache(functools.partial(_view, ring))
        self._usual: Array | None = None  # The view that the last whole batch went to.

    def write_all(self, actions: object, by_env: bool) -> dict[int, list[object]] | None:
        """Like `write`, for all envs. An array like the last one needs no checks, only a copy."""
        usual = self._usual
        if (
            type(actions) is np.ndarray
            and usual is not None
            and actions.dtype == usual.dtype
            and actions.shape == usual.shape
        ):
            usual[...] = actions
            return None
        pickled = self.write(actions, range(self._count), by_env)
        if self._layout.is_array and self._codes[0, 0] < _PYTHON:
            self._usual = self._view(0, int(self._codes[0, 0]))
        return pickled

    def write(
        self, actions: Any, envs: Sequence[int], by_env: bool
    ) -> dict[int, list[object]] | None:
        """Check and store a batch. Return the leaves that must be pickled, by row, or None.

        With `by_env`, the batch has one action for each env, as in SB3. Without it, the batch has
        one array for each leaf, as in Gymnasium.
        """
        layout, count = self._layout, len(envs)
        if by_env and not isinstance(layout.tree, Leaf) and not isinstance(actions, dict):
            _check_count(actions, count, ())
            columns: Iterable[object] = zip(
                *(layout.split(x, "action") for x in actions), strict=True
            )
        else:
            columns = layout.split(actions, "actions")
        encoded = [_encode(x, leaf, envs) for x, leaf in zip(columns, layout.leaves, strict=True)]
        self._usual = None
        rows: slice | Array = slice(None) if isinstance(envs, range) else np.array(envs)
        for leaf, (code, column) in enumerate(encoded):
            self._codes[leaf][rows] = code
            if code != _PICKLED:
                self._view(leaf, code)[rows] = column
        pickled = [column for code, column in encoded if code == _PICKLED]
        if not pickled:
            return None
        return {env: [column[i] for column in pickled] for i, env in enumerate(envs)}


def _check_count(column: Any, count: int, path: Keys) -> None:
    try:
        found = len(column)
    except TypeError:
        raise TypeError(f"expected {count} actions, one per env, found {column!r:.60}") from None
    if found != count:
        raise mismatch("actions", path, f"{count} actions, one per env", str(found))


def _encode(column: Any, leaf: Leaf, envs: Sequence[int]) -> tuple[int, Any]:
    """Check one leaf of a batch, and return its code and the items to store."""
    _check_count(column, len(envs), leaf.path)
    if leaf.dtype is None:
        return _PICKLED, list(column)
    if hasattr(column, "__array__") and (column := np.asarray(column)).dtype.kind != "O":
        if column.shape[1:] != leaf.shape:
            wanted = (len(envs), *leaf.shape)
            raise mismatch("actions", leaf.path, f"shape {wanted}", f"shape {column.shape}")
        return _CODES.get(column.dtype, _PICKLED), column
    items = list(column)
    kinds = {(type(item), getattr(item, "dtype", None)) for item in items}
    for env, item in zip(envs, items, strict=True):
        shape = () if type(item) is int else np.shape(item)
        if shape != leaf.shape:
            error = mismatch(
                f"env {env}: action", leaf.path, f"shape {leaf.shape}", f"shape {shape}"
            )
            error.env_index = env
            raise error
    if len(kinds) == 1:
        kind, dtype = kinds.pop()
        if dtype in _CODES and (
            issubclass(kind, np.generic) or (kind is np.ndarray and leaf.shape)
        ):
            return _CODES[dtype], items
        if kind in (bool, int, float) and (array := np.array(items)).dtype == np.dtype(kind):
            return _CODES[array.dtype] + _PYTHON, array
    return _PICKLED, items


class ActionReader:
    """Reads actions in a worker. Envs get private copies, which they may keep or edit.

    The reader looks only at the rows that it is asked for, as the trainer may be writing others.
    """

    def __init__(self, ring: Ring, rows: range) -> None:
        block = slice(rows.start, rows.stop)
        self._layout = ring.spec.action
        self._count = len(rows)
        self._codes = [codes[block].data for codes in ring.action_codes]
        self._view = functools.cache(lambda leaf, code: _view(ring, leaf, code)[block])
        self._is_array = self._layout.is_array
        self._views: dict[int, Array] = {}

    def read_all(self) -> Any:
        """Return the whole block's actions. They must be from one batch with no pickled leaf."""
        code = self._codes[0][0] if self._is_array else _PICKLED
        if code in self._views:
            return self._views[code].copy()
        if code >= _PYTHON:
            return [self.read(k, []) for k in range(self._count)]
        self._views[code] = self._view(0, code)
        return self.read_all()

    def read(self, k: int, pickled: list[object]) -> object:
        """Return the action of row `k`. Its pickled leaves are popped from `pickled`."""
        leaves = []
        for leaf, codes in enumerate(self._codes):
            code = codes[k]
            if code == _PICKLED:
                leaves.append(pickled.pop(0))
            elif code >= _PYTHON:
                leaves.append(self._view(leaf, code)[k].item())
            else:
                item = self._view(leaf, code)[k]
                leaves.append(item.copy() if item.ndim else item)
        return leaves[0] if self._is_array else self._layout.join(leaves)
