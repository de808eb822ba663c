"""Reading which outside things a function names, and finding them without running any code."""

from __future__ import annotations

import builtins
import dis
import functools
import gc
import importlib.util
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shmvec._isolation import libraries
from shmvec._types import Function, Namespace

MISSING: object = type("Missing", (), {})()
_IS_IMMUTABLE_TYPE, _IS_HEAP_TYPE = 1 << 8, 1 << 9
_STORES = ("STORE_ATTR", "DELETE_ATTR")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR")
_COPIES = ("COPY", "DUP_TOP")  # These follow the owner in `owner.name += 1`.


class Mention(NamedTuple):
    """A name with the attributes that follow it, such as `np.random.seed`."""

    source: str
    """It is "global", "cell" or "import"."""
    root: str
    """For an import, the module's name with any leading dots."""
    attributes: tuple[str, ...] = ()
    is_changed: bool = False
    """Whether the code assigns to an attribute or an item of it."""


class Code(NamedTuple):
    """What a function names, together with the functions that are nested in it."""

    mentions: frozenset[Mention]
    names: frozenset[str]
    """All names of globals and of attributes."""
    strings: frozenset[str]
    is_simple: bool
    """Whether it has no nested code, and uses no attribute but those of its mentions."""
    assigned: frozenset[str] = frozenset()
    """The globals that it assigns to."""
    stores: bool = False
    """Whether it assigns to anything but its own variables, or has an operator such as `+=`."""
    keywords: frozenset[str] = frozenset()
    """The texts in its tuples of constants, which include the keywords of its calls."""


@functools.cache
def read(code: types.CodeType, outer: frozenset[tuple[str, Mention]] = frozenset()) -> Code:
    """Read a function. Of a module's own code, read what runs on import, and not its functions.

    `outer` has the imports that the enclosing code has bound to names.
    """
    ops = list(_without_main_block([x for x in dis.get_instructions(code) if x.opcode != _PREFIX]))
    imports = _imports(ops) | dict(outer)
    mentions, attributes = set(), 0
    for i, op in enumerate(ops):
        if (mention := _root(op, imports)) is None:
            continue
        end = i + 1
        while ops[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        more = tuple(x.argval for x in ops[i + 1 : end])
        then = ops[end + 1].opname if end + 1 < len(ops) else ""
        # `x.y += 1` copies `x`. So does Python 3.14 for `any(...)`, to see if it is the built-in.
        is_augmented = ops[end].opname in _COPIES and then != "LOAD_COMMON_CONSTANT"
        is_changed = ops[end].opname in _STORES or is_augmented or then in _ITEM_STORES
        mentions.add(mention._replace(attributes=mention.attributes + more, is_changed=is_changed))
        attributes += len(more)
    inner = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    inner = [x for x in inner if x.co_name != "__annotate__"]
    if not code.co_flags & inspect.CO_OPTIMIZED:
        inner = [x for x in inner if not x.co_flags & inspect.CO_OPTIMIZED]
    nested = [read(x, frozenset(imports.items())) for x in inner]
    all_attributes = sum(x.opname.endswith(("_ATTR", "_METHOD", "_SUBSCR")) for x in ops)
    assigned = (x.argval for x in ops if x.opname == "STORE_GLOBAL")
    keywords = (x for each in code.co_consts if type(each) is tuple for x in each if type(x) is str)
    return Code(
        frozenset(mentions).union(*(x.mentions for x in nested)),
        frozenset(code.co_names).union(*(x.names for x in nested)),
        frozenset(x for x in code.co_consts if type(x) is str).union(*(x.strings for x in nested)),
        is_simple=not inner and attributes == all_attributes,
        stores=any(_stores(x, code) for x in ops) or any(x.stores for x in nested),
        keywords=frozenset(keywords).union(*(x.keywords for x in nested)),
        assigned=frozenset(assigned).union(*(x.assigned for x in nested)),
    )


def _stores(op: dis.Instruction, code: types.CodeType) -> bool:
    if op.opname.startswith(("STORE_", "DELETE_")):
        is_own_cell = "DEREF" in op.opname and op.argval in code.co_cellvars
        return not ("FAST" in op.opname or is_own_cell)
    return op.opname.startswith("INPLACE_") or (op.opname == "BINARY_OP" and "=" in op.argrepr)


ANNOTATE = "__annotate_func__"
"""Since Python 3.14, this member of a class computes its annotations. It has no state."""
_PREFIX = dis.opmap["EXTENDED_ARG"]


def _without_main_block(ops: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    """Leave out the body of `if __name__ == "__main__":`, which no import runs."""
    skipped = range(0)
    for i, op in enumerate(ops):
        is_test = [x.argval for x in ops[i - 3 : i]] == ["__name__", "__main__", "=="]
        if is_test and "JUMP" in op.opname and op.opname.endswith("FALSE"):
            skipped = range(op.offset + 1, op.argval)
        if op.offset not in skipped:
            yield op


def _imports(ops: list[dis.Instruction]) -> dict[str, Mention]:
    """Return what the code's import statements bind, by name."""
    bound, module, latest = {}, "", None
    for i, op in enumerate(ops):
        if op.opname == "IMPORT_NAME":
            level, has_list = ops[i - 2].argval, ops[i - 1].argval is not None
            module = "." * level + op.argval if has_list else op.argval.partition(".")[0]
            latest = Mention("import", module)
        elif op.opname == "IMPORT_FROM":  # `import a.b.c as x` has several of these in a row.
            latest = Mention("import", module, (*(latest.attributes if latest else ()), op.argval))
        elif op.opname.startswith("STORE_") and latest:
            bound[op.argval[0] if isinstance(op.argval, tuple) else op.argval] = latest
            latest = None
    return bound


def _root(op: dis.Instruction, imports: dict[str, Mention]) -> Mention | None:
    if "LOAD_" not in op.opname or not any(x in op.opname for x in _VARIABLES):
        return None
    name = op.argval[-1] if isinstance(op.argval, tuple) else op.argval
    if name in imports:
        return imports[name]
    if "FAST" in op.opname:
        return None
    return Mention("cell" if "DEREF" in op.opname else "global", name)


_VARIABLES = "GLOBAL", "NAME", "DEREF", "FAST"


class Found(NamedTuple):
    """Where a mention leads."""

    variables: list[tuple[Namespace, str]]
    """The variables of the env's own modules on the way, each as its namespace and its name."""
    value: Any
    """The first thing that is no module, or else the last module, or `MISSING`."""
    path: str
    """The full name, if the way has led into a library or to a module that isn't loaded."""
    rest: tuple[str, ...]
    """The attributes that follow `value`."""


def find(
    mention: Mention, namespace: Namespace, cells: Namespace, modules: Mapping[str, object]
) -> Found:
    """`namespace` and `cells` have the function's variables, and `modules` the loaded modules."""
    source, name, rest, _ = mention
    variables, path = [], ""
    if source == "import":
        try:
            path = importlib.util.resolve_name(name, namespace.get("__package__"))
        except ImportError:
            return Found([], MISSING, "", ())
        value = modules.get(path, MISSING)
    elif source == "cell":
        value = cells.get(name, MISSING)
    elif name in namespace:
        variables.append((namespace, name))
        value = namespace[name]
    else:
        value = vars(builtins).get(name, MISSING)
    while is_module(value):
        path = str(vars(value).get("__name__"))
        if not rest or rest[0] == "__dict__":
            break
        holder, name, rest = vars(value), rest[0], rest[1:]
        is_library = libraries.is_library(path)
        if name in holder and not is_library:
            variables.append((holder, name))
        value = holder[name] if name in holder else modules.get(f"{path}.{name}", MISSING)
        path = f"{path}.{name}" if is_library or value is MISSING else ""
    return Found(variables, value, ".".join([path, *rest]) if path else "", rest)


def cells_of(function: types.FunctionType) -> Namespace:
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: x.cell_contents for name, x in pairs if is_filled(x)}


def is_module(value: object) -> bool:
    """Unlike `isinstance`, this runs no `__class__` of the value's."""
    return issubclass(type(value), types.ModuleType)


def is_cythons(value: object) -> bool:
    """Whether this is a function that Cython has compiled."""
    kind = type(value)
    return (
        kind.__name__.endswith("cython_function_or_method")
        or kind.__name__ == "fused_cython_function"
    )


def is_heap_type(kind: type) -> bool:
    """Whether a class was made as the program ran, and can be changed."""
    return kind.__flags__ & (_IS_HEAP_TYPE | _IS_IMMUTABLE_TYPE) == _IS_HEAP_TYPE


def is_pythons(kind: type) -> bool:
    """Whether a class was written in Python, so that its instances hold only their attributes."""
    has_native_new = getattr(vars(kind).get("__new__"), "__self__", None) is kind
    is_bound = module_of(type(kind)).startswith(("pybind11", "nanobind"))
    return is_heap_type(kind) and not has_native_new and not is_bound


def module_of(thing: object) -> str:
    """Return the module that a function or class was written in."""
    if type(thing) is types.FunctionType:
        # `functools.wraps` changes `__module__`, but not the function's globals.
        return str(thing.__globals__.get("__name__"))
    if type(thing) is types.BuiltinFunctionType and is_module(thing.__self__):
        return str(thing.__module__ or vars(thing.__self__)["__name__"])
    return str(getattr(thing, "__module__", None) or "builtins")


def is_filled(cell: types.CellType) -> bool:
    return bool(gc.get_referents(cell))


def parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    """Return a function's parameters. Its annotations may name what only a type checker knows."""
    if sys.version_info >= (3, 14):
        as_text = importlib.import_module("annotationlib").Format.STRING
        return inspect.signature(function, annotation_format=as_text).parameters
    return inspect.signature(function).parameters
