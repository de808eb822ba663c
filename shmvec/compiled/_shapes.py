"""A numba compiler that checks the shapes of arrays wherever numba's own writes to one unchecked.

numba trusts the shapes in `a += b`, in a function's `out` and in `state.field = array`. A lane's
arrays lie next to those of other lanes, so a wrong shape would read or write another lane. The
checks are added once types are known, so code that works on single numbers gets none.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, compiler, ir, lowering, typed_passes
from numba.core.compiler_machinery import register_pass
from numba.core.errors import TypingError

_Value = tuple[Any, Any]
"""A numba type, and the LLVM value of that type."""
_PLACE_OF_OUT = {np.clip: 3, np.round: 2, np.around: 2}
"""These aren't ufuncs, and numba doesn't broadcast their first argument to `out`."""


def _check_broadcast(given: Any, out: Any) -> None:
    extra = out.ndim - given.ndim
    fits = extra >= 0
    for axis in range(given.ndim if fits else 0):
        fits &= given.shape[axis] == 1 or given.shape[axis] == out.shape[axis + extra]
    if not fits:
        raise ValueError("an operand could not be broadcast to the shape of the output")


def _check_equal(given: Any, out: Any) -> None:
    if given.shape != out.shape:
        raise ValueError("an array does not have the shape of the one that it is written to")


def _assign(field: Any, value: Any) -> None:
    field[:] = value


class _CheckedLower(lowering.Lower):  # type: ignore[misc,unused-ignore]
    def lower_inst(self, inst: Any) -> Any:
        if isinstance(inst, ir.SetAttr) and self._is_array_field(inst.target, inst.attr):
            return self._assign_field(inst.target, inst.attr, inst.value)
        if isinstance(inst, ir.StaticSetItem) and self._is_array_field(inst.target, inst.index):
            return self._assign_field(inst.target, inst.index, inst.value)
        return super().lower_inst(inst)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        if expr.op == "inplace_binop" and isinstance(self.typeof(expr.lhs.name), types.Array):
            self._check(_check_broadcast, self._value(expr.rhs), self._value(expr.lhs))
        elif expr.op == "call":
            self._check_call(expr)
        return super().lower_expr(resty, expr)

    def _check_call(self, call: Any) -> None:
        callee = self.typeof(call.func.name)
        function = getattr(callee, "typing_key", None)
        is_method = isinstance(callee, types.BoundFunction)
        if is_method and isinstance(function, tuple) and function[-1] == "clip":
            function = np.clip
        is_ufunc = hasattr(function, "nin") and getattr(function, "signature", None) is None
        if not is_ufunc and not any(function is known for known in _PLACE_OF_OUT):
            return
        given = [(callee.this, self.loadvar(call.func.name))] if is_method else []
        given += map(self._value, call.args)
        if call.vararg is not None:
            kinds, packed = self._value(call.vararg)
            given += zip(kinds, cgutils.unpack_tuple(self.builder, packed), strict=True)
        place = function.nin if is_ufunc else _PLACE_OF_OUT[function]  # type: ignore[union-attr,index,unused-ignore]
        named = {name: self._value(variable) for name, variable in call.kws}
        outs = given[place:] + ([named.pop("out")] if "out" in named else [])
        operands = given[:place] + list(named.values())
        for out in outs:
            for operand in operands:
                self._check(_check_broadcast, operand, out)
            self._check(_check_equal, outs[0] if is_ufunc else named.get("a", operands[0]), out)

    def _check(self, check: Any, given: _Value, out: _Value) -> None:
        if given is not out and all(isinstance(kind, types.Array) for kind, _ in (given, out)):
            self._call(check, given, out)

    def _is_array_field(self, record: Any, name: Any) -> bool:
        kind = self.typeof(record.name)
        is_field = isinstance(kind, types.Record) and isinstance(name, str)
        return is_field and isinstance(kind.typeof(name), types.Array)

    def _assign_field(self, record: Any, name: str, value: Any) -> None:
        """Assign as `record.name[:] = value` does, which numba checks and broadcasts."""
        kind, fields = self._value(record)
        if not kind.typeof(name).mutable:
            raise TypingError(f"the parameter {name} is a table, which is read-only", loc=self.loc)
        get = self.context.get_getattr(kind, name)
        field = get(self.context, self.builder, kind, fields, name)
        self._call(_assign, (kind.typeof(name), field), self._value(value))

    def _value(self, variable: Any) -> _Value:
        return self.typeof(variable.name), self.loadvar(variable.name)

    def _call(self, function: Any, *arguments: _Value) -> None:
        kinds, values = zip(*arguments, strict=True)
        self.context.compile_internal(self.builder, function, types.none(*kinds), values)


@register_pass(mutates_CFG=True, analysis_only=False)
class _CheckedLowering(typed_passes.NativeLowering):  # type: ignore[misc,unused-ignore]
    _name = "shmvec_checked_lowering"
    lowering_class = _CheckedLower


class CheckedCompiler(compiler.CompilerBase):  # type: ignore[misc,unused-ignore]
    """numba's usual pipeline, with the last stage replaced."""

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        place = [stage for stage, _ in pipeline.passes].index(typed_passes.NativeLowering)
        pipeline.passes[place] = _CheckedLowering, "lowering with checks of shapes"
        pipeline.finalize()
        return [pipeline]
