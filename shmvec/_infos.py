"""Gymnasium's batched infos: a column and a mask for each key."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from shmvec._engine import DONE, WITH_INFO, Batch
from shmvec._types import Array, DType, Info
from shmvec._wire.constants import Constants
from shmvec._wire.forms import MEMBER, SCALARS, Form

_MEMBER_CODE = np.dtype("V8")  # No number has this type, so it marks a column of Enum members.


def batch_infos(batch: Batch, *, same_step: bool) -> Info:
    """Return a batch's infos in Gymnasium's form. Infos of one schema are copied by column."""
    size = len(batch.marks)
    if not (same_step and batch.has_endings):
        with_info = batch.marks.translate(WITH_INFO)
        if 1 not in with_info:
            return {}
        if 0 not in with_info and (table := batch.info_table(_record_dtype)) is not None:
            return _whole_columns(table, np.ones(size, bool), batch.results.records.constants)
    rows = []
    for i in batch.pick():
        info = batch.info(i)
        if same_step and batch.marks[i] & DONE:
            rows.append((i, {"final_obs": batch.final_observation(i), "final_info": info}))
            info = batch.reset_info(i)
        rows.append((i, info))
    return merge_infos(rows, size)


def merge_infos(rows: Iterable[tuple[int, Info]], size: int) -> Info:
    """Merge pairs of a row and its info into columns with `size` rows.

    As in Gymnasium, the first row that has a key sets the type of that key's column. Unlike there,
    a column of integers or booleans is widened if it can't hold a later value exactly.
    """
    infos: Info = {}
    for row, info in rows:
        _add(infos, info, row, size)
    return infos


def _add(infos: Info, info: Info, row: int, size: int) -> None:
    for key, value in info.items():
        if isinstance(value, dict) and key != "final_obs":
            _add(infos.setdefault(key, {}), value, row, size)
        else:
            if key not in infos:
                infos[key] = _empty_column(None if key == "final_obs" else value, size)
            elif infos[key].dtype.kind in "biu" and type(value) is not bool:
                infos[key] = _wide_enough(infos[key], value)
            infos[key][row] = value
        mask = f"_{key}"
        if mask not in infos:
            infos[mask] = np.zeros(size, bool)
        infos[mask][row] = True


def _empty_column(value: object, size: int) -> Array:
    if type(value) in (int, float, bool) or isinstance(value, np.number):
        return np.zeros(size, type(value))
    if isinstance(value, np.ndarray):
        return np.zeros((size, *value.shape), value.dtype)
    return np.full(size, None, object)


def _wide_enough(column: Array, value: object) -> Array:
    """Return the column, or a copy of a wider dtype if storing `value` would change the value."""
    if type(value) is int and column.itemsize == 8 and value >= 0:
        return column
    array = np.asarray(value)
    if array.dtype == column.dtype or array.dtype.kind not in "biuf":
        return column
    with np.errstate(invalid="ignore"):
        fits = (array.astype(column.dtype) == array).all()
    return column if fits else column.astype(np.result_type(column, array.dtype))


def _whole_columns(table: Array, mask: Array, constants: Constants) -> Info:
    """Return the infos of a structured array that has one record for each row."""
    infos: Info = {}
    for key in table.dtype.names or ():
        column = table[key]
        if column.dtype.kind != "V":
            infos[key] = column.copy()
        elif column.dtype.names:
            infos[key] = _whole_columns(column, mask, constants)
        else:
            members = map(constants.__getitem__, column.view(np.int64).tolist())
            infos[key] = np.fromiter(members, object, len(column))
        infos["_" + key] = mask.copy()
    return infos


@functools.lru_cache(maxsize=1024)
def _record_dtype(form: Form) -> DType | None:
    """Return a structured dtype for viewing records of this form, or None if there is none.

    There is one only if each value in the record is an Enum member or belongs in a numeric column.
    """
    if form == MEMBER:
        return _MEMBER_CODE
    if not isinstance(form, tuple):
        return np.dtype(form) if form in SCALARS and form is not np.bool_ else None
    if form[0] is np.ndarray:
        return np.dtype((form[1], form[2])) if all(form[2]) else None
    if form[0] is not dict:
        return None
    _, keys, forms = form
    fields = [_record_dtype(sub) for sub in forms]
    special = any(not key or key == "final_obs" or key.startswith("_") for key in keys)
    if not keys or special or any(field is None for field in fields):
        return None
    return np.dtype(list(zip(keys, fields, strict=True)))
