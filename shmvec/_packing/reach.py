"""Finding the code that an env can run, to learn which packages it needs a copy of, and whether it
uses anything that can't be copied.

The search starts at objects, and follows what they hold. From a function of the env's own, it
follows the globals and attributes that the function names. It doesn't enter a library's code.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import gc
import importlib.util
import logging
import re
import socket
import subprocess
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np

from shmvec._packing import libraries
from shmvec._packing.generators import GLOBAL_GENERATORS

_PLAIN = frozenset([type(None), bool, int, float, complex, bytes, np.float64, np.float32, np.int64])
_DEAD_ENDS = (logging.Logger, logging.Handler, types.FrameType, types.CodeType, np.dtype)
_HANDLES = (threading.Thread, socket.socket, subprocess.Popen, *Connection.__bases__)
_RENDERING = re.compile("render|display|viewer|plot|screen|video|pygame|^plt$", re.I)
_DRAWING = re.compile(f"{_RENDERING.pattern}|draw|view|show|window", re.I)
"""Adds words that may have nothing to do with rendering, as in `draw_card`."""
_HUMAN_ONLY = ("close", "play", "teleop")
_WINDOW_IS_OPTIONAL = {"headless", "human", "offscreen"}
_INTEGER_CODES = tuple("bBhHiIlLqQ")
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW")


@dataclasses.dataclass(frozen=True)
class Code:
    """What a function mentions, together with the functions that are nested in it."""

    names: frozenset[str]
    unguarded: frozenset[str]
    """The names that the function uses outside the body of an `if` that tests `render_mode`."""
    strings: frozenset[str]
    imports: tuple[tuple[str, int], ...]
    """The modules that the function imports, each with its number of leading dots."""
    from_imports: frozenset[str]
    """The names that the function imports from those modules. They may be modules too."""
    stores: tuple[tuple[str, ...], ...]
    """The attributes that the function assigns to, as paths such as ("sys", "counter")."""
    may_set_variables: bool
    """Whether the function does more with `os.environ` than look a variable up."""


@functools.cache
def read_code(code: types.CodeType, *, nested: bool = True) -> Code:
    """Read a function's bytecode, and with `nested` that of the functions inside it too."""
    imports, from_imports, stores = [], [], []
    path: list[str] = []
    constants: list[Any] = [0, 0]
    instructions = list(dis.get_instructions(code))
    for op in instructions:
        if op.opname == "IMPORT_NAME":
            imports.append((op.argval, constants[-2]))
        elif op.opname == "IMPORT_FROM":
            from_imports.append(op.argval)
        elif op.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(op.argval)
        elif op.opname in ("COPY", "DUP_TOP") and path:  # As in `sys.counter += 1`.
            path.append("")
            continue
        if op.opname == "STORE_ATTR" or (op.opname == "LOAD_ATTR" and path[-1:] == [""]):
            if path and path[0] != "self":
                stores.append((*filter(None, path), op.argval))
            path = []
        elif op.opname == "LOAD_ATTR" and path:
            path.append(op.argval)
        elif op.opname != "EXTENDED_ARG":
            path = [op.argval] if op.opname in _LOADS else []
    inner = [read_code(x) for x in code.co_consts if nested and isinstance(x, types.CodeType)]
    return Code(
        frozenset(code.co_names).union(*(x.names for x in inner)),
        frozenset(_unguarded_names(instructions)).union(*(x.unguarded for x in inner)),
        frozenset(x for x in constants if type(x) is str).union(*(x.strings for x in inner)),
        tuple(imports) + sum((x.imports for x in inner), ()),
        frozenset(from_imports).union(*(x.from_imports for x in inner)),
        tuple(stores) + sum((x.stores for x in inner), ()),
        _may_set_variables(instructions) or any(x.may_set_variables for x in inner),
    )


def _unguarded_names(instructions: list[dis.Instruction]) -> Iterator[str]:
    """Yield the names that are used outside the body of an `if` that tests `render_mode`."""
    guarded_until = -1
    is_testing = False
    for op in instructions:
        if op.opname.startswith("POP_JUMP") and is_testing:
            guarded_until = max(guarded_until, op.argval)
        if op.opname.startswith(("POP_", "STORE_")):
            is_testing = False
        elif op.argval == "render_mode":
            is_testing = True
        if op.opcode in dis.hasname and op.offset >= guarded_until:
            yield op.argval


def _may_set_variables(instructions: list[dis.Instruction]) -> bool:
    for op, second, third in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if op.argval == "environ" and op.opname in ("LOAD_ATTR", "LOAD_GLOBAL"):
            is_lookup = second.opname == "CONTAINS_OP" or third.opname.startswith("BINARY_")
            if not (is_lookup or second.argval in ("get", "copy")):
                return True
    return False


def module_of(thing: Any) -> str:
    """Return the module that a function or class was written in."""
    if isinstance(thing, types.FunctionType):
        # `functools.wraps` changes `__module__`, but not the function's globals.
        return str(thing.__globals__.get("__name__"))
    return str(getattr(thing, "__module__", None) or "builtins")


def is_own(thing: Any) -> bool:
    """Whether this is a function or class of the env's own, or an instance of such a class."""
    kind = thing if isinstance(thing, type | types.FunctionType) else type(thing)
    module = module_of(kind)
    return (
        not libraries.is_library(module) and libraries.package_of(module) not in libraries.TRUSTED
    )


def library_attribute(path: tuple[str, ...], variables: dict[str, Any]) -> tuple[Any, str] | None:
    """Return (owner, name) if the path ends in an attribute of a library's module or class."""
    owner = variables.get(path[0])
    for name in path[1:-1]:
        owner = vars(owner).get(name) if isinstance(owner, types.ModuleType | type) else None
    if isinstance(owner, types.ModuleType):
        return (owner, path[-1]) if libraries.is_library(owner.__name__) else None
    is_shared = isinstance(owner, type) and libraries.is_library(module_of(owner))
    return (owner, path[-1]) if is_shared else None


@functools.lru_cache(maxsize=1)
def _unshareable_objects(_loaded_libraries: tuple[bool, ...]) -> dict[int, tuple[str, str]]:
    """Return the full name and the reason for each object in `UNSHAREABLE_NAMES`, keyed by id.

    The argument is only the cache's key, so that the table is rebuilt when a library is imported.
    """
    found = {}
    for module, names, why in libraries.UNSHAREABLE_NAMES:
        attributes = vars(sys.modules[module]) if module in sys.modules else {}
        for name in attributes.keys() & names.split():
            found[id(attributes[name])] = f"{module}.{name}", why
    return found


class Reach:
    """What a search has found so far among the code and objects that an env can reach."""

    def __init__(
        self, *, renders: bool = False, is_factory: bool = False, after: Reach | None = None
    ) -> None:
        """Start a search. It skips code that only draws pictures, unless the env `renders`.

        If `after` is an earlier search, this one continues with the modules that were not loaded
        then.
        """
        self.renders = renders
        self._is_factory = is_factory
        self.packages: set[str] = set()
        """The packages that were reached, other than libraries."""
        self.has_own_code = False
        self.reasons: list[str] = []
        """Why the env can't share a process."""
        self.unloaded: set[str] = set(after.unloaded if after else ())
        """The modules that aren't loaded yet, but that the env's functions import when they run."""
        self.mentioned: set[str] = set(after.mentioned if after else ("step", "reset"))
        self.strings: set[str] = set()
        self.script_classes: set[type] = set()
        self.draws_globally = False
        """Whether the code names `np.random` or `random`."""
        self._uses_numba = False
        self._chosen_by_mode: set[str] = set()  # What `render` may call, depending on its mode.
        self._seen: dict[int, Any] = {}
        self._waiting: dict[str, list[Any]] = {}  # Members that no function has named so far.
        self._todo: list[Any] = []
        self._layers: set[type] = set()
        loaded = tuple(module in sys.modules for module, _, _ in libraries.UNSHAREABLE_NAMES)
        self._unshareable = _unshareable_objects(loaded)

    def follow(self, roots: Iterable[Any], *, stop_at: Iterable[Any] = ()) -> Reach:
        """Search from these objects, without entering those in `stop_at`. Return `self`."""
        self._seen.update({id(x): x for x in stop_at})
        todo, seen = self._todo, self._seen
        todo += roots
        self._layers.update(base for root in todo for base in type(root).__mro__)
        while todo:
            value = todo.pop()
            if type(value) is str:
                if self._is_factory:
                    self.strings.add(value)
            elif type(value) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
        if self._uses_numba and self.draws_globally:
            self.reasons.append("it draws random numbers beside numba, which has its own generator")
        return self

    def follow_import(self, name: str) -> None:
        """Import one of the `unloaded` modules, and search it for the names mentioned so far."""
        if not libraries.is_library(name):
            self.follow([importlib.import_module(name)])
        for module, names, why in libraries.UNSHAREABLE_NAMES:
            if name.partition(".")[0] == module.partition(".")[0]:
                used = sorted(self.mentioned.intersection(names.split()))
                self.reasons += [f"it uses {module}.{x}, which {why}" for x in used]

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is dict:
            if "__builtins__" not in value:  # A dict with that key is the globals of a module.
                self._todo += gc.get_referents(value)
        elif kind in (list, tuple):
            self._todo += value
        elif kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, types.ModuleType):
            self._module(value)
        elif kind is np.ndarray:
            self._todo += value.ravel().tolist() if value.dtype.hasobject else ()
        elif module_of(kind).startswith("numba."):
            # A numba function refers to the whole compiler, so only its Python source is followed.
            self._todo += [kind, getattr(value, "py_func", None)]
        elif issubclass(kind, _HANDLES):
            self.reasons.append(f"it holds a {kind.__name__}")
        elif not issubclass(kind, _DEAD_ENDS):
            self.draws_globally |= any(value is generator for generator in GLOBAL_GENERATORS)
            # `vars` would create the object's `__dict__`, which makes its attributes slower.
            self._todo += [kind, *gc.get_referents(value)]

    def _add_package(self, module: str) -> bool:
        """Record the module's package, and return whether its code is the env's own."""
        if libraries.is_library(module):
            self._uses_numba |= module.startswith("numba")
            return False
        package = libraries.package_of(module)
        if package in sys.modules and not libraries.is_script(package):
            self.packages.add(package)
        return package not in libraries.TRUSTED

    def _module(self, module: types.ModuleType) -> None:
        if self._add_package(module.__name__):
            self.has_own_code = True
            self._members(vars(module), ())
        elif why := libraries.why_unshareable(module.__name__):
            self.reasons.append(f"it holds {module.__name__}, which {why}")

    def _class(self, kind: type) -> None:
        module = module_of(kind)
        if not self._add_package(module):
            if libraries.package_of(module) in ("torch", "jax", "jaxlib", "tensorflow"):
                self.reasons.append(f"it holds an object of {module}, which keeps native state")
            elif module.startswith("multiprocessing"):
                self.reasons.append(f"it holds an object of {module}")
            return
        # A class that `type()` has made claims the module of its caller, which may be no file.
        self.has_own_code |= module in sys.modules or bool(kind.__flags__ & _HEAP_TYPE)
        if libraries.is_script(module):
            self.script_classes.add(kind)
        self._todo += [type(kind), *kind.__bases__]
        members = vars(kind)
        foreign = [base for base in kind.__mro__[:-1] if not is_own(base)]
        always = [
            name
            for name in members
            if name.startswith("__")
            or any(hasattr(base, name) for base in foreign)  # A library may call it.
            or (kind in self._layers and not name.startswith("_"))  # The user may call it.
            or not callable(members[name])
        ]
        self._members(members, [x for x in always if not self._only_draws(x)])

    def _only_draws(self, name: str) -> bool:
        """Whether a member's name says that steps don't use it, as with `play` or `draw_board`."""
        return name.startswith(_HUMAN_ONLY) or (not self.renders and bool(_DRAWING.search(name)))

    def _members(self, members: Any, always: Iterable[str]) -> None:
        """Follow the members that are in `always` or have been mentioned. The others wait."""
        wanted = self.mentioned.union(always) if always else self.mentioned
        for name, member in list(members.items()):
            if name in wanted:
                self._todo.append(member)
            else:
                self._waiting.setdefault(name, []).append(member)

    def _mention(self, names: Iterable[str]) -> None:
        """Record that some code uses these names, and follow the members that waited for them."""
        for name in names:
            self._todo += self._waiting.pop(name, ())
        self.mentioned.update(names)

    def _function(self, function: types.FunctionType) -> None:
        cells = dict(_cells(function))
        self._todo += [function.__defaults__, function.__kwdefaults__, function.__dict__]
        if not self._add_package(module_of(function)):
            self._todo += cells.values()
            return
        self.has_own_code = True
        code = read_code(function.__code__)
        names = code.names
        if "render_mode" in names:  # What the function draws depends on the render mode.
            is_renderer = _RENDERING.search(function.__name__)
            if is_renderer and not self.renders:
                return
            if is_renderer:
                self._chosen_by_mode |= names
            elif not self.renders:
                names = frozenset(name for name in names if not _is_for_drawing(name, code))
        variables = {
            name: function.__globals__[name] for name in names & function.__globals__.keys()
        }
        variables.update(cells)
        for module in self._imported(function, code, names):
            variables[module.__name__] = module
        use = _Use(function, code, names)
        for value in variables.values():
            self._named(value, use, set())
        for path in code.stores:
            if library_attribute(path, variables):
                self.reasons.append(f"{use.where} assigns to {'.'.join(path)}, which envs share")
        self._mention(names | {x for x in code.strings if not self._only_draws(x)})
        if self._is_factory:
            self.strings |= code.strings
        if "getattr" in names:  # The function may compose a name, such as f"_do_{action}".
            prefixes = tuple(x for x in code.strings if x.isidentifier() and len(x) > 1)
            self._mention([name for name in self._waiting if name.startswith(prefixes)])

    def _imported(self, function: Any, code: Code, names: frozenset[str]) -> Iterator[Any]:
        """Yield the loaded modules that a function imports, and add the others to `unloaded`."""
        for name, level in code.imports:
            if name and name not in names:
                continue
            try:
                name = importlib.util.resolve_name("." * level + name, _package_around(function))
            except ImportError:
                continue
            if why := libraries.why_unshareable(name):
                self._refuse(_Use(function, code, names), name, why)
            elif name in sys.modules:
                yield sys.modules[name]
                yield sys.modules.get(name.partition(".")[0], sys.modules[name])
            else:
                self.unloaded.add(name)
            if not libraries.is_library(name):  # As in `from package import module`.
                module = sys.modules.get(name)
                if module is None or hasattr(module, "__path__"):
                    absent = (x for x in names if module is None or x not in vars(module))
                    self.unloaded.update(f"{name}.{x}" for x in absent if x in code.from_imports)

    def _named(self, value: Any, use: _Use, visited: set[int]) -> None:
        """Check and follow a value that a function of the env's own refers to by name."""
        is_module = issubclass(type(value), types.ModuleType)
        is_code = issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType)
        if is_module:
            module = vars(value).get("__name__", "")
        else:
            module = module_of(value) if is_code else ""
        if module == "ctypes" and getattr(value, "_type_", None) in _INTEGER_CODES:
            return  # Envs use types such as `c_int64` only to make integers wrap around.
        if found := self._unshareable.get(id(value)):
            self._refuse(use, *found)
        elif why := module and libraries.why_unshareable(module):
            self._refuse(use, module, why)
        elif not is_module:
            self._todo.append(value)
        elif id(value) not in visited:
            visited.add(id(value))
            is_library = libraries.is_library(module)
            if not is_library:
                self._todo.append(value)
            for name in use.names & vars(value).keys():
                attribute = vars(value)[name]
                if is_library and is_own(attribute) and callable(attribute):
                    self.reasons.append(f"{module}.{name} has been patched")
                elif name != "modules":
                    self._named(attribute, use, visited)

    def _refuse(self, use: _Use, name: str, why: str) -> None:
        """Add a reason to stay apart, unless a check at run time covers this use of `name`."""
        function = use.function
        words = use.code.names | use.code.strings
        is_optional = words & _WINDOW_IS_OPTIONAL or function.__name__ in self._chosen_by_mode
        if why == libraries.DISPLAY and "pyplot" not in name and is_optional:
            return  # If the env does open a window, that is seen when it happens.
        # `watch_process` sees what a factory or a constructor does to the variables.
        is_watched = self._is_factory or function.__name__ == "__init__"
        if name == "os.environ" and (is_watched or not use.code.may_set_variables):
            return
        self.reasons.append(f"{use.where} uses {name}, which {why}")


_HEAP_TYPE = 1 << 9  # A class that was made at run time, rather than written in C.


@dataclasses.dataclass
class _Use:
    """The function in which a name was found, with its code and the names that are followed."""

    function: types.FunctionType
    code: Code
    names: frozenset[str]

    @property
    def where(self) -> str:
        return f"{self.function.__qualname__.rpartition('<locals>.')[2]}()"


def _is_for_drawing(name: str, code: Code) -> bool:
    return bool((_RENDERING if name in code.unguarded else _DRAWING).search(name))


def _cells(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each variable in a function's closure."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        for content in gc.get_referents(cell):  # A cell may be empty.
            yield name, content


def _package_around(function: types.FunctionType) -> str | None:
    package: str | None = function.__globals__.get("__package__")
    return package


def entry_points(strings: Iterable[str]) -> Iterator[Any]:
    """Yield what any of these strings would lead `gymnasium.make` to, if it is loaded already."""
    for text in strings:
        module, _, name = text.rpartition(":")
        versions = (name, *(f"{name}-v{version}" for version in range(10)))
        entries = [gymnasium.registry[x].entry_point for x in versions if x in gymnasium.registry]
        for entry in (module, *entries):
            yield sys.modules.get(entry.partition(":")[0]) if isinstance(entry, str) else entry
