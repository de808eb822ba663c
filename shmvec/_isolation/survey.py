"""Finding all that an env can reach, and what of it speaks against sharing a process.

The search runs none of the user's code. From an object it follows what that holds. From a class it
follows every member, and from a function the variables that it names. It doesn't enter a library's
code, but looks up each use of one.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import gc
import importlib.util
import io
import logging
import socket
import subprocess
import sys
import threading
import types
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from shmvec._foreign.torch import is_operator
from shmvec._isolation import code, libraries
from shmvec._isolation.code import MISSING, Mention, is_module, module_of
from shmvec._isolation.generators import GLOBAL_GENERATORS
from shmvec._isolation.libraries import Use
from shmvec._types import Namespace

DECLARATION = "shmvec_packable"
ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, range, type(...)])
_MOST_BYTES = 8 << 20  # A copy of more than this would cost more memory than a fork does.
_MOST_OBJECTS = 100_000
_DEAD_ENDS = (logging.Handler, types.FrameType, types.CodeType, np.dtype)
HANDLES = (
    *(socket.socket, subprocess.Popen, io.FileIO, *Connection.__bases__),
    *(threading.Thread, concurrent.futures.Executor),
)
_CONTAINERS = (list, tuple, set, frozenset, dict, functools.partial, types.MethodType)
_READS_OF_ENVIRON = ("get", "copy", "items", "keys", "values")
_SETTERS = "setattr", "__setattr__", "vars", "__dict__", "patch"
_SILENCERS = "warnings.simplefilter", "warnings.filterwarnings"
_INERT = (*libraries.TRUSTED_LAYERS, "functools.partial", "builtins.range", "builtins.dict")


class Finding(NamedTuple):
    use: Use
    reason: str
    function: str = ""
    """If given, this counts only if a step or a reset may call a function of that name."""
    path: str = ""
    """For `DRAWS`, the function that draws."""


class _Body(NamedTuple):
    """A function, or the code that a module runs on import."""

    name: str
    code: code.Code
    namespace: Namespace
    cells: Namespace


class Survey:
    def __init__(self, modules: Mapping[str, object] = sys.modules) -> None:
        self._modules = modules
        self.findings: list[Finding] = []
        self.classes: list[type] = []
        """The env's own classes."""
        self.variables: dict[str, set[str]] = collections.defaultdict(set)
        """The names that were reached in each module that is no library."""
        self.handles: list[Any] = []
        """The files, connections, threads and child processes."""
        self.shared: dict[str, Any] = {}
        """The objects of libraries that the code names and could change, by their names."""
        self.signs_of_code = 0
        """How often the search has met own code, other than a factory that calls trusted code."""
        self.assigns = False
        """Whether the env's own code may assign to anything but its local variables."""
        self.names_subclasses = False
        self.size = 0
        self._seen: dict[int, Any] = {id(x): x for x in GLOBAL_GENERATORS}
        self._todo: collections.deque[tuple[Any, bool]] = collections.deque()
        self._calls: dict[str, set[str]] = collections.defaultdict(set)
        self._unloaded: list[tuple[Mention, _Body]] = []
        self._specs = gymnasium.registry.copy()  # Looking in the registry itself would copy a spec.

    def add(self, *roots: Any, skipping: Iterable[Any] = (), most: int = _MOST_OBJECTS) -> Survey:
        """Follow the roots, the nearest things first, but no further than `most` objects."""
        self._seen.update({id(x): x for x in skipping})
        self._follow(roots)
        left = most
        while self._todo and (left := left - 1):
            value, is_inside = self._todo.popleft()
            if type(value) is str:
                self._string(value)
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, is_inside=is_inside)
        self.size += _MOST_BYTES * bool(self._todo)
        self._todo.clear()
        return self

    def add_import(self, module: Any, *, whole: bool) -> None:
        """Check a module that the env has imported. `whole` adds all that the module holds."""
        with contextlib.suppress(AttributeError, ImportError, OSError):
            if (top := module.__spec__.loader.get_code(module.__name__)) is not None:
                self._body(_Body("<module>", code.read(top), vars(module), {}))
        self._module(module, whole=whole)
        self.add()

    def look_again(self) -> None:
        """Follow the mentions of modules that were not loaded at first."""
        unloaded, self._unloaded = self._unloaded, []
        for mention, body in unloaded:
            self._mention(mention, body)
        self.add()

    @property
    def is_plain(self) -> bool:
        return not self.signs_of_code

    @property
    def is_too_large(self) -> bool:
        return self.size > _MOST_BYTES

    def likely_findings(self, *, renders: bool) -> list[Finding]:
        """Leave out what only `render` or a call would run. That is caught if it does run."""
        called = ["reset", "step"] + ["render"] * renders
        for name in called:
            called += self._calls.get(name, set()) - {*called, "render"}
        return [x for x in self.findings if not x.function or x.function in called]

    def _follow(self, values: Iterable[object], *, is_inside: bool = False) -> None:
        """`is_inside` says that a library's object holds them, whose functions are its affair."""
        self._todo.extend((x, is_inside) for x in values if type(x) is str or type(x) not in ATOMS)

    def _object(self, use: Use, reason: str, function: str = "", path: str = "") -> None:
        if use is not Use.FREE:
            self.findings.append(Finding(use, f"{reason}, which {use.value}", function, path))

    def _visit(self, value: Any, *, is_inside: bool) -> None:
        kind = type(value)
        if is_module(value):
            self._module(value, whole=not is_inside)
        elif issubclass(kind, type):
            self._class(value, is_inside=is_inside)
        elif kind is types.FunctionType:
            self._function(value, is_inside=is_inside)
        elif kind is types.BuiltinFunctionType and not _is_method(value):
            self._named(value, is_inside=is_inside)
        elif issubclass(kind, np.ndarray):
            self.size += value.nbytes * (value.base is None)
            items = value.ravel()[:_MOST_OBJECTS].tolist() if value.dtype.hasobject else ()
            self._follow([value.base, *items], is_inside=is_inside)
        elif issubclass(kind, logging.Logger):
            self.shared[f"the logger {value.name}"] = value
        elif not issubclass(kind, _DEAD_ENDS):
            self._instance(value, is_inside=is_inside)

    def _instance(self, value: Any, *, is_inside: bool) -> None:
        kind, module = type(value), module_of(type(value))
        if kind is dict and "__builtins__" in value:  # These are the globals of a module.
            return
        self.size += sys.getsizeof(value) if kind in _CONTAINERS else kind.__basicsize__
        self.signs_of_code += _is_method(value)
        if issubclass(kind, HANDLES):
            self.handles.append(value)
        if code.is_cythons(value):
            self._named(value, is_inside=is_inside)
        elif module.partition(".")[0] in ("torch", "stable_baselines3", "sb3_contrib"):
            is_free = libraries.use_of(module) is Use.FREE
            self._object(Use.FREE if is_free else Use.TORCH, f"it holds a {kind.__name__}")
        elif module.startswith("numba."):  # It leads to the whole compiler.
            self._object(Use.UNKNOWN, "it holds a function of numba's")
            return
        if kind in _CONTAINERS[:5] and len(value) > _MOST_OBJECTS:
            self.size += _MOST_BYTES
            return
        is_inside |= kind not in _CONTAINERS and libraries.is_library(module)
        self._follow([kind], is_inside=True)
        # `vars` would create the object's `__dict__`, which makes its attributes slower.
        self._follow(gc.get_referents(value), is_inside=is_inside and libraries.is_library(module))

    def _string(self, text: str) -> None:
        """Follow a registered id or an entry point, as far as its module is loaded."""
        module, _, name = text.rpartition(":")
        if spec := self._specs.get(name):
            self._follow([spec.entry_point, spec.kwargs, spec.additional_wrappers])
        elif module in self._modules and name.isidentifier():
            self._mention(Mention("import", module, (name,)), _Body("", _NO_CODE, {}, {}))

    def _named(self, thing: object, *, is_inside: bool) -> bool:
        """Check a function or a class by its module. Return whether it is the env's own Python."""
        module = module_of(thing)
        path = f"{module}.{getattr(thing, '__name__', '')}"
        if libraries.is_library(module):
            if not is_inside:
                self._object(_use_of(path, thing), f"it holds {path}")
                self.signs_of_code += not path.startswith(_INERT)
            return False
        if libraries.is_native(self._modules.get(module)):
            self._object(Use.UNKNOWN, f"it uses the native code of {module}")
            return False
        self.variables.setdefault(module, set())
        return not libraries.is_trusted(module)

    def _module(self, module: ModuleType, *, whole: bool) -> None:
        """The env holds the module itself, and so may use anything in it."""
        name = str(vars(module).get("__name__"))
        if libraries.is_library(name):
            if whole:
                self._object(_use_of(name, module), f"it holds {name}")
                self.signs_of_code += 1
        elif libraries.is_native(module):
            self._object(Use.UNKNOWN, f"it uses the native code of {name}")
        elif whole and libraries.is_own(name):
            self.signs_of_code += 1
            self.variables[name].update(names := public_names(vars(module)))
            values = (vars(module)[x] for x in names)
            self._follow(x for x in values if not is_module(x))

    def _class(self, kind: type, *, is_inside: bool) -> None:
        if self._named(kind, is_inside=is_inside):
            self.signs_of_code += 1
            self.classes.append(kind)
            self._follow([type(kind), *kind.__bases__], is_inside=True)
            members = vars(kind).items()
            self._follow(x for k, x in members if not k.startswith(("_abc_", code.ANNOTATE)))

    def _function(self, function: types.FunctionType, *, is_inside: bool) -> None:
        cells = code.cells_of(function)
        held = function.__defaults__, function.__kwdefaults__, function.__dict__
        if cells and libraries.is_library(module_of(function)) and not library_name_of(function):
            # A library has made this closure, perhaps around the env's own function.
            self._follow([*cells.values(), *held], is_inside=True)
            self.signs_of_code += not module_of(function).startswith(_INERT)
        elif self._named(function, is_inside=is_inside):
            self._follow([*held, *(x for x in cells.values() if not is_module(x))])
            if sys.version_info < (3, 14):  # Later, reading annotations would run their code.
                self._follow(function.__annotations__.values(), is_inside=True)
            read = code.read(function.__code__)
            self._body(_Body(function.__name__, read, function.__globals__, cells))

    def _body(self, body: _Body) -> None:
        names = body.code.names
        self.signs_of_code += not body.code.is_simple
        self.assigns |= body.code.stores or not names.isdisjoint(_SETTERS)
        if body.name != "<module>" and not ("render" in body.name and _asks_for_mode(body)):
            self._calls[body.name] |= names
        self.names_subclasses |= "__subclasses__" in names
        self._follow(body.code.strings)
        if "__subclasses__" in names or ("import_module" in names and names & {"vars", "__dict__"}):
            self._object(Use.UNKNOWN, f"{body.name}() searches the program")
        for mention in body.code.mentions:
            self._mention(mention, body)

    def _mention(self, mention: Mention, body: _Body) -> None:
        found = code.find(mention, body.namespace, body.cells, self._modules)
        for namespace, name in found.variables:
            self.variables[str(namespace.get("__name__"))].add(name)
        value, path = found.value, found.path
        if is_module(value) and not libraries.is_library(path):
            self._module(value, whole=not mention.is_changed)
            return
        path = path or library_name_of(value, found.rest)
        if value is MISSING and path:
            self._unloaded.append((mention, body))
        if path and libraries.is_library(path):
            self._use_library(found._replace(path=path), mention, body)
        elif value is not MISSING:
            self.signs_of_code += bool(found.rest) or mention.is_changed
            self._follow([value])
        elif path and _is_installed(package := path.partition(".")[0], self._modules):
            self._object(Use.UNKNOWN, f"{body.name}() imports {package}", body.name)

    def _use_library(self, found: code.Found, mention: Mention, body: _Body) -> None:
        _, value, path, rest = found
        use, where = _use_of(path, value), f"{body.name}() uses {path}"
        self.signs_of_code += not path.startswith(_INERT) or bool(rest) or mention.is_changed
        if path.startswith("os.environ"):
            is_read = not mention.is_changed and all(x in _READS_OF_ENVIRON for x in rest[:1])
            use = Use.FREE if is_read or body.name == "<module>" else Use.UNKNOWN
        elif path.startswith("warnings.") and body.name == "<module>":
            return  # All envs of a kind import the same modules, and so set the same filters.
        elif path in _SILENCERS and _only_ignores(body):
            return  # A warning that isn't shown changes no result.
        elif value is gymnasium.registry or any(value is x for x in GLOBAL_GENERATORS):
            return  # Each env has its own.
        elif mention.is_changed:
            use, where = Use.UNKNOWN, f"{body.name}() changes {path}"
        elif is_module(value) and body.code.names & {"setattr", "vars", "__dict__"}:
            use = Use.UNKNOWN
        elif _is_data(value) and use is Use.FREE:
            self.shared[path] = value
        elif callable(value) and libraries.is_own(module_of(value)):
            self._follow([value])  # The script has put its own code there, which envs would share.
            use, where = Use.UNKNOWN, f"{body.name}() uses a patch of {path}"
        is_rendering = use is Use.DRAWS or (use is Use.WAITS and "render" in body.name)
        if use is Use.DRAWS and _asks_for_mode(body):
            self._object(use, where, _FOR_A_WINDOW, path)
        else:
            self._object(use, where, body.name * is_rendering, path)


def _only_ignores(body: _Body) -> bool:
    return "ignore" in body.code.strings and "error" not in body.code.strings


def _asks_for_mode(body: _Body) -> bool:
    return "render_mode" in body.code.names and bool(body.code.strings & {"human", "rgb_array"})


_FOR_A_WINDOW = "<human>"  # This stands for code that only render_mode="human" is likely to run.
_NO_CODE = code.Code(frozenset(), frozenset(), frozenset(), is_simple=True)


def public_names(namespace: Namespace) -> list[str]:
    return [name for name in namespace if not (name.startswith("__") and name.endswith("__"))]


def _is_method(value: Any) -> bool:
    is_bound = type(value) in (types.MethodType, types.BuiltinFunctionType)
    return is_bound and value.__self__ is not None and not is_module(value.__self__)


def _is_data(value: object) -> bool:
    kind = type(value)
    is_code = issubclass(kind, type | types.ModuleType | np.ufunc) or hasattr(kind, "__get__")
    is_fixed = kind in ATOMS or value is MISSING or kind is types.BuiltinFunctionType
    return not (is_code or is_fixed or kind is types.MethodType)


def _use_of(path: str, value: Any) -> Use:
    """Constants and exceptions are free in any library."""
    kind = type(value)
    is_error = issubclass(kind, type) and issubclass(value, BaseException)
    is_constant = kind in ATOMS or (issubclass(kind, int) and kind is not bool)
    if is_error or is_constant or (value is MISSING and path.rpartition(".")[2].isupper()):
        return Use.FREE
    if path.startswith("torch.") and is_operator(path.split(".")[1]):
        path = "torch.operator"
    return libraries.use_of(path)


def library_name_of(value: Any, rest: tuple[str, ...] = ()) -> str:
    """Return the full name of something that a library's module holds, or else ""."""
    kind = type(value)
    if kind in ATOMS or value is MISSING:
        return ""
    is_named = issubclass(kind, type) or kind in (types.FunctionType, types.BuiltinFunctionType)
    if is_named and not _is_method(value):
        module = module_of(value)
        is_closure = kind is types.FunctionType and bool(value.__closure__)
        if libraries.is_library(module) and not is_closure:
            return ".".join([module, value.__name__, *rest])
    package = module_of(value if is_named else kind).partition(".")[0]
    packages = ["sys", "os"] if package in ("builtins", "_io", "io") else [package]
    if kind is types.FunctionType:  # One library may have decorated a function of another.
        packages.append(str(value.__module__).partition(".")[0])
    for each in filter(libraries.is_library, packages):
        if (known := _variables_of(each).get(id(value))) is not None and known[1] is value:
            return ".".join([known[0], *rest])
    return ""


def _variables_of(package: str) -> dict[int, tuple[str, object]]:
    """Return the name and the value of each global in a library's loaded modules, by its id."""
    count, found = _tables.get(package, (0, {}))
    if count != len(sys.modules):
        names = sorted((x for x in list(sys.modules) if x.partition(".")[0] == package), key=len)
        for name in reversed(names):  # The shortest name is the public one, and wins.
            if is_module(module := sys.modules.get(name)):
                items = list(vars(module).items())
                found.update({id(x): (f"{name}.{key}", x) for key, x in items if key != "_"})
        _tables[package] = len(sys.modules), found
    return found


_tables: dict[str, tuple[int, dict[int, tuple[str, object]]]] = {}


def _is_installed(package: str, modules: Mapping[str, object]) -> bool:
    """Whether a package that isn't loaded yet is somebody else's, and so may have native code."""
    if package in modules or libraries.is_trusted(package):
        return False
    with contextlib.suppress(ImportError, ValueError):
        origin = getattr(importlib.util.find_spec(package), "origin", None)
        return bool(origin) and not (origin.endswith(".py") and libraries.is_users(origin))  # type: ignore[union-attr,arg-type]
    return False
