"""Checking what is given for an env's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmvec.compiled._definition import Env


def columns(
    env: Env, given: Mapping[str, Any], count: int, unknown: type[Exception]
) -> dict[str, Any]:
    """Each with an item for each lane, whether it was given so or once for all."""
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
        found[name] = np.broadcast_to(array, shape).astype(default.dtype)
    return found


def _fits(array: Any, dtype: Any) -> bool:
    if array.dtype.kind not in "biuf" + dtype.kind:
        return False
    with np.errstate(invalid="ignore"):
        return dtype.kind in "fc" or bool((array.astype(dtype) == array).all())
