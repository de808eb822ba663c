"""Whether `action_masks()` can be seen to change nothing, so that a call too many does no harm.

Its source is read, with that of all it calls. It may assign to local variables, and change arrays
and lists that it has just made. Whatever isn't understood counts against.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import types
from typing import Any

from shmvec._blocks.calls import layers
from shmvec._packing.reach import module_of

_BUILTINS = "abs all any bool dict enumerate float int isinstance len list max min range round set"
_PURE_BUILTINS = {*_BUILTINS.split(), "sorted", "sum", "super", "tuple", "zip"}
_METHODS = "all any argmax argmin astype copy count flatten get index item items keys max min"
_PURE_METHODS = {*_METHODS.split(), "nonzero", "ravel", "reshape", "sum", "tolist", "values"}
_LIST_METHODS = {"append", "extend", "fill", "add"}
_MAKERS = {"array", "copy", "empty", "full", "list", "ones", "ones_like", "zeros", "zeros_like"}
_WRITING_NUMPY = {"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask", "at"}
_NEW = (ast.Constant, ast.List, ast.ListComp, ast.SetComp, ast.BinOp, ast.Compare, ast.UnaryOp)
_NEVER = (ast.Global, ast.Nonlocal, ast.Delete, ast.With, ast.Import, ast.ImportFrom, ast.Yield)


def masks_are_pure(env: Any) -> bool:
    check = _Purity(list(layers(env)))
    return bool(check.members("action_masks")) and check.of_attribute("action_masks", called=True)


@functools.lru_cache(maxsize=256)
def _tree(code: types.CodeType) -> ast.AST | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) and tree.name == code.co_name else None


class _Purity:
    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._seen: set[Any] = set()

    def members(self, name: str) -> list[Any]:
        """All that the name may mean on any layer."""
        found = []
        for layer in self._layers:  # Not by its `__dict__`, a look at which would slow it down.
            in_classes = [vars(base)[name] for base in type(layer).__mro__ if name in vars(base)]
            found += in_classes
            if not any(isinstance(x, property) for x in in_classes) and hasattr(layer, name):
                found.append(getattr(layer, name))
        return found

    def of_attribute(self, name: str, *, called: bool) -> bool:
        members = self.members(name)
        if called:
            return all(map(self._of_function, members)) if members else name in _PURE_METHODS
        getters = (x.fget for x in members if isinstance(x, property))
        from_user = (x for x in getters if not module_of(x).startswith("gymnasium."))
        return all(map(self._of_function, from_user))

    def _of_function(self, function: Any) -> bool:
        function = getattr(function, "__func__", function)
        if not isinstance(function, types.FunctionType):
            return False
        if function in self._seen:
            return True
        self._seen.add(function)
        tree = _tree(function.__code__)
        if tree is None:
            return False
        new = _new_objects(tree)
        return all(self._of_node(node, function, new) for node in ast.walk(tree))

    def _of_node(self, node: ast.AST, function: Any, new: set[str]) -> bool:
        if isinstance(node, ast.Call):
            return self._of_call(node, function, new)
        if isinstance(node, ast.Attribute):
            return isinstance(node.ctx, ast.Load) and self.of_attribute(node.attr, called=False)
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return _is_among(node.value, new)
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            return node.target.id in new
        return not isinstance(node, _NEVER)

    def _of_call(self, call: ast.Call, function: Any, new: set[str]) -> bool:
        if any(keyword.arg in ("out", "key", None) for keyword in call.keywords):
            return False
        root, *names = ast.unparse(call.func).split(".")
        is_local = root in function.__code__.co_varnames + function.__code__.co_freevars
        target = None if is_local else function.__globals__.get(root)
        if isinstance(target, types.ModuleType):
            callee = getattr(target, names[-1], None)
            writes = names[-1] in _WRITING_NUMPY or len(call.args) > getattr(callee, "nin", 99)
            is_maths = target.__name__ in ("math", "numpy") and "random" not in names
            return is_maths and not names[-1].startswith(("save", "set")) and not writes
        if isinstance(call.func, ast.Attribute):
            changes_its_own = call.func.attr in _LIST_METHODS and _is_among(call.func.value, new)
            return changes_its_own or self.of_attribute(call.func.attr, called=True)
        if target is None:
            return root in _PURE_BUILTINS and not is_local
        return self._of_function(target)


def _is_among(node: ast.AST, names: set[str]) -> bool:
    return isinstance(node, ast.Name) and node.id in names


def _new_objects(tree: ast.AST) -> set[str]:
    """The variables that only ever hold an object made in this call."""
    new: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign):
            new.add(node.target)
        elif isinstance(node, ast.Assign) and _makes_an_object(node.value):
            new.update(node.targets)
    names = [x for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    others = {x.id for x in names if x not in new}
    others.update(x.arg for x in ast.walk(tree) if isinstance(x, ast.arg))
    return {x.id for x in names} - others


def _makes_an_object(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] in _MAKERS
    return isinstance(node, _NEW)
