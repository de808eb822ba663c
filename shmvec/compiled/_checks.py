"""A numba compiler that adds checks which numba's own lacks.

numba trusts the shapes in `a += b`, in a function's `out` and in `state.field = array`. A lane's
arrays lie next to those of other lanes, so a wrong shape would read or write another lane. Nor
does numba always refuse such a write to a read-only array.

numba can also either raise for every division by zero or for none. Floats should give infinity or
NaN, but an integer has no such value, and `7 // 0` would silently be 0.

The checks are added once types are known, so arithmetic on single floats gets none.
"""

from __future__ import annotations

import operator

import numpy as np
from numba import types
from numba.core import cgutils, compiler, ir, lowering, typed_passes
from numba.core.compiler_machinery import register_pass
from numba.core.errors import TypingError

from shmvec._types import Array, Function

_Value = tuple[types.Type, object]
"""A numba type, and the LLVM value of that type."""
_PLACE_OF_OUT = {np.clip: 3, np.round: 2, np.around: 2}
"""The position of `out` in functions that aren't ufuncs. Their input must have its very shape."""
_INTEGER_DIVISIONS = (operator.floordiv, operator.ifloordiv, operator.mod, operator.imod)


def _check_broadcast(given: Array, out: Array) -> None:
    extra = out.ndim - given.ndim
    fits = extra >= 0
    for axis in range(given.ndim if fits else 0):
        fits &= given.shape[axis] == 1 or given.shape[axis] == out.shape[axis + extra]
    if not fits:
        raise ValueError("an operand could not be broadcast to the shape of the output")


def _check_equal(given: Array, out: Array) -> None:
    if given.shape != out.shape:
        raise ValueError("an array does not have the shape of the one that it is written to")


def _assign(field: Array, value: Array) -> None:
    field[:] = value


class _CheckedLower(lowering.Lower):  # type: ignore[misc,unused-ignore]
    """Translates typed code to LLVM as numba does, with a check before each risky operation."""

    def lower_inst(self, inst: ir.Inst) -> None:
        if isinstance(inst, ir.SetAttr) and self._is_array_field(inst.target, inst.attr):
            self._assign_field(inst.target, inst.attr, inst.value)
        elif isinstance(inst, ir.StaticSetItem) and self._is_array_field(inst.target, inst.index):
            self._assign_field(inst.target, inst.index, inst.value)
        else:
            super().lower_inst(inst)

    def lower_expr(self, resty: types.Type, expr: ir.Expr) -> object:
        if expr.op == "inplace_binop" and isinstance(self.typeof(expr.lhs.name), types.Array):
            self._check_writable(self.typeof(expr.lhs.name))
            self._check(_check_broadcast, self._value(expr.rhs), self._value(expr.lhs))
        elif expr.op == "call":
            self._check_call(expr)
        elif expr.op in ("binop", "inplace_binop") and expr.fn in _INTEGER_DIVISIONS:
            self._check_divisor(expr.lhs, expr.rhs)
        return super().lower_expr(resty, expr)

    def _check_divisor(self, dividend: ir.Var, divisor: ir.Var) -> None:
        kinds = self.typeof(dividend.name), self.typeof(divisor.name)
        if all(isinstance(kind, types.Integer | types.Boolean) for kind in kinds):
            with cgutils.if_zero(self.builder, self.loadvar(divisor.name)):
                self.return_exception(ZeroDivisionError, ("integer division or modulo by zero",))

    def _check_call(self, call: ir.Expr) -> None:
        """Check the divisor of `divmod`, and the shapes in a call that writes to an `out` array."""
        callee = self.typeof(call.func.name)
        function = getattr(callee, "typing_key", None)
        if function is divmod and len(call.args) == 2:
            self._check_divisor(*call.args)
        if function is np.dot or function is np.outer:
            for out in [*call.args[2:], *(x for name, x in call.kws if name == "out")]:
                self._check_writable(self.typeof(out.name))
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
            self._check_writable(out[0])
            for operand in operands:
                self._check(_check_broadcast, operand, out)
            self._check(_check_equal, outs[0] if is_ufunc else named.get("a") or operands[0], out)

    def _check_writable(self, kind: types.Type) -> None:
        """Refuse to compile a write to a read-only array, which may be a table that lanes share."""
        if isinstance(kind, types.Array) and not kind.mutable:
            raise TypingError("this array is read-only", loc=self.loc)

    def _check(self, check: Function, given: _Value, out: _Value) -> None:
        if given is not out and all(isinstance(kind, types.Array) for kind, _ in (given, out)):
            self._call(check, given, out)

    def _is_array_field(self, record: ir.Var, name: str | int) -> bool:
        kind = self.typeof(record.name)
        is_field = isinstance(kind, types.Record) and isinstance(name, str)
        return is_field and isinstance(kind.typeof(name), types.Array)

    def _assign_field(self, record: ir.Var, name: str, value: ir.Var) -> None:
        """Assign as `record.name[:] = value` does, which numba checks and broadcasts."""
        kind, fields = self._value(record)
        self._check_writable(kind.typeof(name))
        get = self.context.get_getattr(kind, name)
        field = get(self.context, self.builder, kind, fields, name)
        self._call(_assign, (kind.typeof(name), field), self._value(value))

    def _value(self, variable: ir.Var) -> _Value:
        return self.typeof(variable.name), self.loadvar(variable.name)

    def _call(self, function: Function, *arguments: _Value) -> None:
        kinds, values = zip(*arguments, strict=True)
        self.context.compile_internal(self.builder, function, types.none(*kinds), values)


@register_pass(mutates_CFG=True, analysis_only=False)
class _CheckedLowering(typed_passes.NativeLowering):  # type: ignore[misc,unused-ignore]
    _name = "shmvec_checked_lowering"
    lowering_class = _CheckedLower


class CheckedCompiler(compiler.CompilerBase):  # type: ignore[misc,unused-ignore]
    """numba's usual pipeline, with the stage that emits LLVM code replaced by the checked one."""

    def define_pipelines(self) -> list[object]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        place = [stage for stage, _ in pipeline.passes].index(typed_passes.NativeLowering)
        pipeline.passes[place] = _CheckedLowering, "lowering with checks"
        pipeline.finalize()
        return [pipeline]
