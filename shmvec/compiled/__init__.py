"""Envs written as two plain functions, compiled by numba and stepped thousands at a time."""

import importlib.util

from shmvec.errors import _missing_extra

if importlib.util.find_spec("numba") is None:
    raise _missing_extra("shmvec.compiled", "numba", "numba")

from shmvec.compiled._definition import CompileError, Env
from shmvec.compiled._random import integers, normal, poisson, uniform
from shmvec.compiled._single import make
from shmvec.compiled._vector import make_vec

Env.__module__ = __name__  # Replay files name the class.

__all__ = ["CompileError", "Env", "integers", "make", "make_vec", "normal", "poisson", "uniform"]
