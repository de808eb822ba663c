"""Gymnasium's batched infos, built from the shared records by whole columns where possible."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from shmvec._engine.batch import ENDED, WITH_INFO, Batch
from shmvec._transport.layout import Array
from shmvec._transport.records import Form
from shmvec._transport.ring import DONE, Lane

_INFO = int(Lane.INFO)


def batch_infos(batch: Batch, *, same_step: bool) -> dict[str, Any]:
    if not (same_step and 1 in batch.marks.translate(ENDED)):
        with_info = batch.marks.translate(WITH_INFO)
        if 1 not in with_info:
            return {}
        if (infos := _from_columns(batch, with_info)) is not None:
            return infos
    rows = []
    for row in batch.rows():
        info = batch.info(row)
        if same_step and batch.marks[row] & DONE:
            rows.append((row, {"final_obs": batch.final_observation(row), "final_info": info}))
            info = batch.reset_info(row)
        rows.append((row, info))
    return merge_infos(rows, len(batch.marks))


def merge_infos(rows: list[tuple[int, dict[str, Any]]], size: int) -> dict[str, Any]:
    """Env by env, through Gymnasium's own code, whose choice of dtypes depends on the order."""
    batcher: VectorEnv[Any, Any, Any] = VectorEnv()
    batcher.num_envs = size
    infos: dict[str, Any] = {}
    for row, info in rows:
        infos = batcher._add_info(infos, info, row)
    return infos


def _from_columns(batch: Batch, with_info: bytes) -> dict[str, Any] | None:
    ring, schemas, size = batch.results.ring, batch.results.records.schemas, len(batch.marks)
    envs: Any = slice(None) if type(batch.envs) is range else batch.envs
    ids = ring.schema_ids[_INFO][envs].tolist()
    if 0 in with_info:
        ids = list(map(operator.mul, ids, with_info))
    infos: dict[str, Any] = {}
    for schema_id in dict.fromkeys(ids):
        if not schema_id:
            continue
        dtype = record_dtype(schemas[schema_id].form)
        if dtype is None or dtype.names is None:
            return None
        table = ring.records[_INFO, :, : dtype.itemsize].view(dtype)[envs, 0]
        if ids.count(schema_id) == size:
            return _whole_columns(table, np.ones(size, bool))
        rows = np.array(ids) == schema_id
        if not _add_columns(infos, table[rows], rows):
            return None
    return infos


def _whole_columns(table: Array, mask: Array) -> dict[str, Any]:
    infos = {}
    for key in table.dtype.names or ():
        column = table[key]
        infos[key] = _whole_columns(column, mask) if column.dtype.names else column.copy()
        infos["_" + key] = mask.copy()
    return infos


def _add_columns(infos: dict[str, Any], table: Array, rows: Array) -> bool:
    """False if envs disagree on a key's type, which Gymnasium settles in its own way."""
    for key in table.dtype.names or ():
        values = table[key]
        shape = (len(rows), *values.shape[1:])
        if key not in infos:
            infos[key] = {} if values.dtype.names else np.zeros(shape, values.dtype)
            infos["_" + key] = np.zeros(len(rows), bool)
        column = infos[key]
        if isinstance(column, dict):
            if not (values.dtype.names and _add_columns(column, values, rows)):
                return False
        elif (column.dtype, column.shape) == (values.dtype, shape):
            column[rows] = values
        else:
            return False
        infos["_" + key] |= rows
    return True


@functools.lru_cache(maxsize=1024)
def record_dtype(form: Form) -> np.dtype[Any] | None:
    """A record as a numpy type, if Gymnasium would make numeric columns of all of it."""
    if not isinstance(form, tuple):
        return None if form in (object, np.bool_) else np.dtype(form)
    if form[0] is np.ndarray:
        return np.dtype((form[1], form[2])) if all(form[2]) else None
    kind, keys, forms = form
    fields = [record_dtype(sub) for sub in forms]
    special = any(not key or key == "final_obs" or key.startswith("_") for key in keys)
    if kind is not dict or not keys or special or any(field is None for field in fields):
        return None
    return np.dtype(list(zip(keys, fields, strict=True)))
