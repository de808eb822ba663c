"""Compiles an env's functions, and the loops over lanes that call them."""

from __future__ import annotations

import dataclasses
import inspect
import re
import types as python_types
import warnings
from types import FunctionType
from typing import TYPE_CHECKING, Any, cast

import numba
import numpy as np
from gymnasium.vector import AutoresetMode
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.core.errors import NumbaError
from numba.extending import intrinsic, models, register_model

from shmvec._types import Arguments, DType, Function, Keywords
from shmvec.compiled._checks import CheckedCompiler
from shmvec.compiled._copying import OPTIONS, Copier, shared_generator
from shmvec.compiled._definition import CompileError, Env, info_dtype, lane_dtype, tables_of
from shmvec.compiled._loops import ARGUMENTS, Loops, arguments_of, make_loops, taking_all
from shmvec.compiled._params import record_dtype
from shmvec.compiled._python import COMPILED, python_loops
from shmvec.compiled._random import jit

if TYPE_CHECKING:
    from llvmlite.ir import IRBuilder

_CACHE_SIZE = 64
_cache: dict[tuple[object, ...], Loops] = {}
_HIDDEN_WRITERS = {
    *("fill_diagonal", "put_along_axis", "put", "putmask", "place", "copyto", "nan_to_num"),
    *("nditer", "as_strided", "ascontiguousarray", "asfortranarray", "frombuffer", "ctypes"),
}
"""With these, code may write to an array although numba has typed the array as read-only."""


def _rows_as(item: types.Type | None = None) -> Function:
    """Return an intrinsic that views an array without its owner.

    Taking a row of such a view changes no reference count, which would be slow in a loop.
    With `item`, a record type of the same size, the array's records are read as that type.
    """

    @intrinsic  # type: ignore[untyped-decorator]
    def rows(_: object, array: types.Array) -> tuple[object, Function]:
        def emit(
            context: BaseContext, builder: IRBuilder, _: object, arguments: Arguments
        ) -> object:
            view = context.make_array(array)(context, builder, arguments[0])
            view.meminfo, view.parent = view.meminfo.type(None), view.parent.type(None)
            return view._getvalue()

        return array.copy(dtype=item)(array), emit

    return cast("Function", rows)


@intrinsic  # type: ignore[untyped-decorator]
def _raw(_: object, array: types.Array) -> tuple[object, Function]:
    """Return a pointer to the array's bytes, for `_clear` (memset) and `_move` (memcpy)."""

    def emit(context: BaseContext, builder: IRBuilder, _: object, arguments: Arguments) -> object:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.bitcast(data, cgutils.voidptr_t)

    return types.CPointer(types.uint8)(array), emit


@intrinsic  # type: ignore[untyped-decorator]
def _clear(
    _: object, raw: types.Type, start: types.Type, size: types.Type
) -> tuple[object, Function]:
    def emit(_: object, builder: IRBuilder, __: object, given: Arguments) -> None:
        cgutils.memset(builder, builder.gep(given[0], [given[1]]), given[2], 0)

    return types.void(raw, types.intp, types.intp), emit


@intrinsic  # type: ignore[untyped-decorator]
def _move(
    _: object,
    target: types.Type,
    start: types.Type,
    source: types.Type,
    origin: types.Type,
    size: types.Type,
) -> tuple[object, Function]:
    def emit(_: object, builder: IRBuilder, __: object, given: Arguments) -> None:
        to, of = builder.gep(given[0], [given[1]]), builder.gep(given[2], [given[3]])
        cgutils.raw_memcpy(builder, to, of, given[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), emit


def _inline(function: Function) -> Function:
    return jit(function, forceinline=True)


def _checked(copy: FunctionType) -> Dispatcher:
    """Compile with checks, without which a wrong index or shape would reach another lane."""
    options = {k: x for k, x in getattr(copy, OPTIONS).items() if k != "signatures"}
    checks = {"boundscheck": True, "pipeline_class": CheckedCompiler, "forceinline": True}
    # With numpy's error model, a float divided by zero is infinite or NaN.
    return cast("Dispatcher", numba.njit(copy, **{"error_model": "numpy", **options, **checks}))


_TOOLS = {"rows": _rows_as(), "raw": _raw, "clear": _clear, "move": _move, "inline": _inline}


def frozen(env: Env) -> Env:
    """Return a copy of `env` whose functions keep the values that their globals have now.

    So a worker that compiles them later, perhaps after a restart, gets the same env.
    """
    copier = Copier()
    copies: Keywords = {}
    for name in COMPILED:
        if (function := getattr(env, name)) is None and name == "action_mask":
            continue
        if not inspect.isfunction(getattr(function, "py_func", function)):
            raise CompileError(f"{name} must be a plain function, not {function!r}")
        if not function.__module__.startswith("shmvec."):
            copies[name] = copier.function(function)
    if copier.unchecked:
        warnings.warn(
            f"numba compiles {', '.join(sorted(copier.unchecked))} without shmvec's checks, so a "
            "wrong index or shape there can reach another lane. Plain functions and numba.njit "
            "helpers are checked.",
            stacklevel=3,
        )
    return dataclasses.replace(env, **copies)


def loops_for(env: Env, mode: AutoresetMode) -> Loops:
    """Return the compiled loops. Lanes share the env's tables unless it writes to one."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined,unused-ignore]
        return python_loops(env, mode)
    copier = Copier(_checked)
    copies = {name: copier.function(x) for name in COMPILED if (x := getattr(env, name))}
    shared = tuple(tables_of(env))
    kinds = _argument_types(env, shared)
    key = *copier.fingerprint, *kinds.values(), lane_dtype(env), info_dtype(env), mode
    if key in _cache:
        return _cache[key]
    for helper in reversed(copier.copies):
        for signature in (given := getattr(helper.py_func, OPTIONS).get("signatures", ())):
            helper.compile(signature)
        helper.disable_compile(bool(given))
    # Shared tables have a read-only type, so numba refuses an env that writes to one.
    if shared and (copier.used_names & _HIDDEN_WRITERS or not _can_compile(copies, kinds)):
        shared, kinds = (), _argument_types(env, ())
    for name, function in copies.items():
        _compile(function, name, kinds)
    functions = {name: _inline(taking_all(x, name)) for name, x in copies.items()}
    tools = python_types.SimpleNamespace(**_TOOLS, param_rows=_rows_as(kinds["params"]))
    reset, step, mask = map(jit, make_loops(env, mode, functions, tools))
    if len(_cache) >= _CACHE_SIZE:
        _cache.clear()
    loops = _cache[key] = Loops(reset, step, mask, shared)
    return loops


def _can_compile(functions: dict[str, Dispatcher], kinds: dict[str, types.Type]) -> bool:
    try:
        for name, function in functions.items():
            _compile(function, name, kinds)
    except Exception:  # numba has no one error for this. Any other cause comes up again later.
        return False
    return True


def entry_point(loop: Any, arguments: Arguments) -> Function:
    """Return the version of `loop` for arguments of exactly these types.

    numba would look the types up in every call, which takes longer than stepping 100 cheap lanes.
    """
    if not hasattr(loop, "py_func"):
        return cast("Function", loop)
    return cast("Function", loop.compile(tuple(map(numba.typeof, arguments))))


def _argument_types(env: Env, shared_tables: tuple[str, ...]) -> dict[str, types.Type]:
    """Return the numba type of each argument that the env's functions can take."""
    lane, actions = lane_dtype(env), env.action_space
    dtypes = {name: lane[name] for name in ("state", "obs", "rng")}
    dtypes.update(info=info_dtype(env), mask=np.dtype((bool, (1,))))
    kinds = {name: _row_type(dtype.base, dtype.ndim) for name, dtype in dtypes.items()}
    action = _row_type(np.dtype(actions.dtype), len(actions.shape or ()))
    return {**kinds, "params": _params_type(env, shared_tables), "action": action}


class _RecordWithTables(types.Record):  # type: ignore[misc,unused-ignore]
    """A record with fields that point to arrays. numpy has no such dtype, so it sees bytes."""

    @property
    def dtype(self) -> DType:
        return np.dtype((np.void, self.size))


register_model(_RecordWithTables)(models.RecordModel)


def _params_type(env: Env, shared_tables: tuple[str, ...]) -> types.Type:
    """Return the type of a lane's parameters, in which each shared table is a read-only array."""
    stored = numba.from_dtype(record_dtype(env, shared_tables))
    if not shared_tables:
        return stored
    fields = {name: {"type": x.type, "offset": x.offset} for name, x in stored.fields.items()}
    for name in shared_tables:
        table = np.asarray((env.params or {})[name])
        fields[name]["type"] = _row_type(table.dtype, table.ndim).copy(readonly=True)
    return _RecordWithTables(list(fields.items()), stored.size, stored.aligned)


def _row_type(dtype: DType, ndim: int) -> types.Type:
    scalar = numba.from_dtype(dtype)
    return types.Array(scalar, ndim, "C") if ndim else scalar


def _compile(function: Dispatcher, name: str, kinds: dict[str, types.Type]) -> None:
    """Compile the env's function `name`, or raise a CompileError that points to the line."""
    code, arguments = function.py_func.__code__, arguments_of(function.py_func, name)
    signature = tuple(kinds[argument] for argument in arguments)
    where = f'File "{code.co_filename}", line {code.co_firstlineno}'
    if code.co_argcount != len(arguments):
        optional = " and ".join(ARGUMENTS[name][1])
        raise CompileError(
            f"{name} takes ({', '.join(ARGUMENTS[name][0])}), then only {optional} ({where})"
        )
    try:
        function.compile(signature)
    except Exception as error:
        if not isinstance(error, NumbaError | TypeError) and "numba" not in type(error).__module__:
            raise
        text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
        where = next(iter(re.findall(r'File ".*", line \d+', text)), where)
        hint = "Use numbers, arrays, math and functions of the same kind."
        message = f"numba can't compile {name}({', '.join(arguments)}) at {where}. {hint}\n{text}"
        raise CompileError(message, cause=text, hint=hint) from None
    # `Copier` can't follow some of numba's extensions, such as `overload_method`. A global
    # generator that one of them uses still shows in the compiled code.
    if re.search(r"numba_get_\w+_random_state", function.inspect_llvm(signature)):
        raise shared_generator(function.py_func, code.co_firstlineno)
    returned = function.overloads[signature].signature.return_type
    if name == "step" and not (isinstance(returned, types.BaseTuple) and len(returned) in (2, 3)):
        raise CompileError(
            f"step must return (reward, terminated) or (reward, terminated, truncated), not "
            f"{returned} ({where})"
        )
