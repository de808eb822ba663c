"""An env's parameters: checking what is given for them, and storing them for a set of lanes."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from shmvec._types import Array, DType
from shmvec.compiled._definition import Env

Columns = dict[str, Array]
"""Parameters by name. A column has a row for each lane, or one row for all lanes."""


class Params:
    """The parameters of a set of lanes. Each lane has a record with its own values.

    The `shared_tables` are large arrays that the env only reads. They are kept outside the records,
    once for all lanes unless the lanes were given different values, and the records point to them.

    """

    def __init__(self, env: Env, count: int, shared_tables: Sequence[str]) -> None:
        self.records = np.zeros(count, record_dtype(env, shared_tables))
        self._tables = dict.fromkeys(shared_tables, (np.zeros(0), np.zeros(0, int)))
        """For each shared table: its column, and the row of that column that each lane uses."""
        for name, default in (env.params or {}).items():
            self.set(name, np.asarray(default)[None])

    def set(self, name: str, column: Array) -> None:
        if name not in self._tables:
            self.records[name] = column
            return
        column = np.array(shortened(column), order="C")
        rows = np.arange(len(self.records)) % len(column)
        # This is how numba lays out an array: its two owners (none), its size, its item size, its
        # address, its shape and its strides. Compiled code reads the field as the table itself.
        table = column[0]
        headers = np.empty_like(self.records[name])
        headers[:] = 0, 0, table.size, table.itemsize, 0, *table.shape, *table.strides
        headers[:, 4] = column.ctypes.data + rows.astype(np.intp) * table.nbytes
        # Both change in one statement, so that Ctrl-C can't leave the address of a freed table.
        self._tables[name], self.records[name] = (column, rows), headers

    def get(self, name: str) -> Array:
        if name not in self._tables:
            return self.records[name].copy()
        column, rows = self._tables[name]
        return column.copy() if len(column) == 1 else column[rows]

    def tables_of_lane(self, lane: int) -> dict[str, Array]:
        return {name: column[rows[lane]] for name, (column, rows) in self._tables.items()}

    def copy_of(self, lanes: Array | list[int]) -> Params:
        """Return a copy of these lanes' parameters. Shared tables stay shared."""
        other = copy.copy(self)
        other.records = self.records[lanes]
        other._tables = {name: (x, rows[lanes]) for name, (x, rows) in self._tables.items()}
        return other


def record_dtype(env: Env, shared_tables: Sequence[str]) -> DType:
    """Return the dtype of a lane's parameters, with an array header for each shared table."""
    fields = []
    for name, default in (env.params or {"_": False}).items():
        array = np.asarray(default)
        header = np.intp, (5 + 2 * array.ndim,)
        fields.append((name, *(header if name in shared_tables else (array.dtype, array.shape))))
    return np.dtype(fields, align=True)


def shortened(column: Array) -> Array:
    """Return only the column's first row if all rows are equal, and otherwise the column."""
    first = column[0].tobytes()
    return column[:1] if all(row.tobytes() == first for row in column[1:]) else column


def columns(env: Env, given: Mapping[str, object], count: int, unknown: type[Exception]) -> Columns:
    """Check the user's values, and return each as a column. A wrong name raises `unknown`."""
    defaults, found = env.params or {}, {}
    for name, value in given.items():
        if name not in defaults:
            raise unknown(f"this env has no parameter {name!r}; it has {list(defaults) or 'none'}")
        default, array = np.asarray(defaults[name]), np.asarray(value)
        shape = (count, *default.shape)
        if array.shape not in (default.shape, shape):
            raise ValueError(
                f"{name} must have shape {default.shape}, or {shape} to differ by lane, not "
                f"{array.shape}"
            )
        if not _fits(array, default.dtype):
            raise ValueError(f"{name} is {default.dtype}, like its default, not {value!r:.60}")
        found[name] = (array if array.shape == shape else array[None]).astype(default.dtype)
    return found


def _fits(array: Array, dtype: DType) -> bool:
    if array.dtype.kind not in "biuf" + dtype.kind:
        return False
    with np.errstate(invalid="ignore"):
        return dtype.kind in "fc" or bool((array.astype(dtype) == array).all())
