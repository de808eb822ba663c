"""Turns the info records of lanes into Gymnasium's dicts."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from shmvec._infos import merge_infos
from shmvec._types import Array, Info
from shmvec.compiled._definition import STEPPED
from shmvec.compiled._lanes import LaneResults
from shmvec.compiled._python import Fields


def batched_infos(step: LaneResults) -> Info:
    """Return a vector env's infos: a column and a mask for each key."""
    if step.final is None:
        return {} if step.infos is None and not step.failures else _columns(step, True)
    ended = step.terminated | step.truncated
    if isinstance(step.final, dict):
        columns = zip(*(array[ended] for array in step.final.values()), strict=True)
        rows: Iterable[object] = (dict(zip(step.final, row, strict=True)) for row in columns)
    else:
        rows = step.final[ended]
    last = np.full(len(ended), None, object)
    last[ended] = np.fromiter(rows, object)
    finals = {"final_obs": last, "_final_obs": ended, "final_info": _columns(step, ended)}
    return {**_columns(step._replace(failures=[]), ~ended), **finals, "_final_info": ended.copy()}


def _columns(step: LaneResults, chosen: Array | bool) -> Info:
    """Return the failures, and the infos of the lanes in the mask `chosen`."""
    infos = merge_infos(
        [(lane, {"failure": why}) for lane, why in step.failures], len(step.truncated)
    )
    if step.infos is not None and (mask := step.infos[STEPPED] & chosen).any():
        for name in _names(step.infos):
            infos[name] = step.infos[name].copy()
            infos[name][~mask] = 0
            infos[f"_{name}"] = mask.copy()
    return infos


def info_of(step: LaneResults, lane: int) -> Info:
    """Return one lane's info, as a single env gives it."""
    if step.infos is None:
        return {}
    fields = Fields(step.infos[lane].copy())
    return {name: fields[name] for name in _names(step.infos)}


def _names(records: Array) -> list[str]:
    return [name for name in records.dtype.names or () if name != STEPPED]
