"""Makes an env's functions divide by zero in plain Python as they do when they are compiled.

Compiled code raises for `//`, `%` and `divmod` of two integers, and otherwise gives infinity or
NaN. Python's numbers always raise, and numpy's never do. So a function is compiled again from its
source, with each divisor passed through `_divisor`. Its lines stay the same, so debuggers work.
"""

from __future__ import annotations

import ast
import functools
import linecache
import types
from collections.abc import Iterator
from types import FunctionType

import numpy as np

from shmvec._types import Function

DIVISION_FILES = (__file__, np.lib.mixins.__file__)
"""The files whose frames follow the env's own line in the traceback of a division by zero."""
_DIVISOR = "__shmvec_divisor__"
_INTEGERS = (int, np.integer, np.bool_)
_DIVISIONS = (ast.Div, ast.FloorDiv, ast.Mod)


def use_compiled_division(function: FunctionType) -> FunctionType:
    """Change `function`, which must be a copy with globals of its own, and return it.

    If its source is missing or has been edited since, it keeps Python's and numpy's own rules.
    """
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename))
    function.__code__ = _rewritten_code(source, code.co_filename).get(code, code)
    function.__globals__[_DIVISOR] = _divisor
    return function


@functools.lru_cache(maxsize=16)
def _rewritten_code(source: str, filename: str) -> dict[types.CodeType, types.CodeType]:
    """Map the code of each function in a file to the same code with its divisors wrapped."""
    try:
        tree = ast.parse(source)
        original = compile(tree, filename, "exec", dont_inherit=True)
    except SyntaxError:
        return {}
    for node in list(ast.walk(tree)):
        match node:
            case ast.BinOp(left=ast.Constant(value=str())):
                pass  # This `%` formats a string.
            case ast.BinOp() if isinstance(node.op, _DIVISIONS):
                node.right = _wrapped(node.right)
            case ast.AugAssign() if isinstance(node.op, _DIVISIONS):
                node.value = _wrapped(node.value)
            case ast.Call(func=ast.Name(id="divmod"), args=[_, divisor]):
                node.args[1] = _wrapped(divisor)
    rewritten = compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)
    return dict(zip(_nested_code(original), _nested_code(rewritten), strict=True))


def _wrapped(divisor: ast.expr) -> ast.expr:
    if isinstance(divisor, ast.Constant) and divisor.value != 0:
        return divisor
    return ast.copy_location(ast.Call(ast.Name(_DIVISOR, ast.Load()), [divisor], []), divisor)


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


def _divisor(value: object) -> object:
    is_real = isinstance(value, (*_INTEGERS, float, np.floating))
    return _ZeroDivisor(value) if is_real and value == 0 else value


class _ZeroDivisor(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for a zero. The mixin sends every division by it to `__array_ufunc__`."""

    def __init__(self, zero: object) -> None:
        self._zero = zero

    def __array_ufunc__(
        self, ufunc: Function, _: str, dividend: object, __: object, **out: object
    ) -> object:  # type: ignore[override,unused-ignore]
        are_integers = isinstance(dividend, _INTEGERS) and isinstance(self._zero, _INTEGERS)
        if are_integers and ufunc is not np.true_divide:
            raise ZeroDivisionError("integer division or modulo by zero")
        with np.errstate(all="ignore"):
            return ufunc(dividend, self._zero, **out)
