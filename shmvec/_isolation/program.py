"""Bringing a worker that has started afresh up to the trainer's state.

The worker imports the script, if that has a main guard. It then compares each variable of the
user's modules with the trainer's. What differs is taken over, or else is an error.
"""

from __future__ import annotations

import ast
import contextlib
import ctypes
import dis
import importlib
import inspect
import multiprocessing.spawn
import os
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import psutil

from shmvec._isolation import code, libraries
from shmvec._isolation.importing import after_import
from shmvec._isolation.origin import users_modules
from shmvec._isolation.script import digest
from shmvec._isolation.survey import Survey, public_names
from shmvec._wire.messages import Program, Value
from shmvec._wire.picklers import is_handle
from shmvec._wire.serial import Serializer
from shmvec.errors import SerializationError

_MOST_BYTES = 1 << 20  # A larger value is sent only if the envs are known to name it.
_PATCHABLE = ("gymnasium.", "stable_baselines3.common.")
_HEIRS = "__subclasses__"
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_places: set[tuple[int, ...]] = set()  # Where the script was when each vector env was made.

# In the trainer.


def note_place_in_script() -> None:
    main = vars(sys.modules["__main__"])
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.walk_stack(top) if top else ()
    _places.add(
        tuple(n for x, n in stack if x.f_globals is main and x.f_code.co_name == "<module>")
    )


def has_main_guard() -> bool:
    """Whether the script has made every vector env under a main guard, and so can be imported."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules["__main__"]))
    except (OSError, TypeError, SyntaxError):
        return False
    guards = (x for x in tree.body if isinstance(x, ast.If) and ast.unparse(x.test) in _GUARDS)
    spans = [range(x.body[0].lineno, (x.body[-1].end_lineno or 0) + 1) for x in guards]
    return all(lines and any(lines[-1] in span for span in spans) for lines in _places)


def capture(survey: Survey, serializer: Serializer, *, has_script: bool) -> Program:
    loaded = dict(sys.modules)
    reached = [x for x in survey.variables if x in loaded and not libraries.is_script(x)]
    names = {
        *reached,
        *(x.__name__ for x in users_modules()),
        *filter(libraries.is_trusted, loaded),
    }
    program = Program(needed=reached)
    for name, module in loaded.items():
        if not code.is_module(module):
            continue
        if (real := vars(module).get("__name__")) != name and name.isidentifier():
            if real in loaded and not libraries.is_script(name) and real in libraries.LIBRARIES:
                program.aliases[name] = real
        elif name in names or name.startswith(_PATCHABLE):
            wanted = survey.variables.get(name, set())
            values = {
                key: _value(key, x, serializer, is_wanted=key.partition(".")[0] in wanted)
                for key, x in _variables(module, has_code=_was_edited(module))
                if (name in names or _is_own_function(x))
                and (survey.names_subclasses or not key.endswith(_HEIRS))
            }
            program.values.update({name: values} if values else {})
    if has_script:
        data = multiprocessing.spawn.get_preparation_data("")
        program.script = {key: x for key, x in data.items() if key.startswith("init_main")}
    return program


def _value(key: str, value: object, serializer: Serializer, *, is_wanted: bool) -> Value:
    kind, pickled = f"{type(value).__module__}.{type(value).__qualname__}", None
    checksum = None if is_handle(value) or isinstance(value, ctypes.CDLL) else digest(value)
    if checksum is not None and not _is_defined_as(key, value):
        with contextlib.suppress(SerializationError):
            # dill would follow a function into all of its module, which takes long.
            serializer = serializer if is_wanted else Serializer("cloudpickle")
            pickled = serializer.dump(_without_borrowed_name(value), key)
    if pickled is not None and len(pickled) > _MOST_BYTES and not is_wanted:
        pickled = None
    return Value(checksum, pickled, kind, is_wanted)


def _without_borrowed_name(value: object) -> object:
    """A patch under `functools.wraps` would be pickled as the name of what it has replaced."""
    if type(value) is not types.FunctionType or code.module_of(value) == value.__module__:
        return value
    parts = value.__code__, value.__globals__, None, value.__defaults__, value.__closure__
    twin = types.FunctionType(*parts)
    twin.__kwdefaults__ = value.__kwdefaults__
    return twin


def _was_edited(module: ModuleType) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.path.getmtime(libraries.file_of(module)) > psutil.Process().create_time())
    return False


# On both sides.


def _variables(module: ModuleType, *, has_code: bool) -> Iterator[tuple[str, object]]:
    """Yield the module's variables, and the attributes and subclasses of the classes it defines."""
    namespace = vars(module)
    for name in public_names(namespace):
        value = namespace[name]
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            members = ((f"{name}.{x}", vars(value)[x]) for x in _members(value))
            yield from (x for x in members if has_code or not _is_defined_as(*x))
            heirs = [x for x in type.__subclasses__(value) if _is_importable(x)]
            yield f"{name}.{_HEIRS}", heirs
        elif not code.is_module(value) and (has_code or not _is_defined_as(name, value)):
            yield name, value


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        is_pythons = name.startswith("_abc_") or (name.startswith("_") and name.endswith("_"))
        is_data = not hasattr(type(member), "__get__") and type(member) is not kind
        if type(member) is types.FunctionType or (is_data and not is_pythons):
            yield name


def _is_importable(kind: type) -> bool:
    return "<" not in kind.__qualname__ and libraries.is_users_file(
        sys.modules.get(kind.__module__)
    )


def _is_defined_as(key: str, value: object) -> bool:
    """Whether this is the function that the module's source defines under that name."""
    if not callable(value) or issubclass(type(value), type):
        return False
    is_patch = _is_own_function(value) and code.module_of(value) != value.__module__
    is_scripts = libraries.is_script(code.module_of(value))
    return getattr(value, "__qualname__", None) == key and not (is_patch or is_scripts)


def _is_own_function(value: object) -> bool:
    module = code.module_of(value)
    is_users = libraries.is_users_module(module)
    return type(value) is types.FunctionType and libraries.is_own(module) and is_users


# In the worker.


class Catchup:
    def __init__(self, program: Program, own_environ: dict[str, str]) -> None:
        """`own_environ` has the variables that the `environ` option gives this worker."""
        self._program = program
        self._own_environ = own_environ
        self._has_read_environ = False

    def run(self) -> None:
        program = self._program
        for alias, real in program.aliases.items():
            with contextlib.suppress(ImportError):
                sys.modules.setdefault(alias, importlib.import_module(real))
        with self._noting_environ():
            multiprocessing.spawn.prepare(program.script)
            for name in program.needed:
                with contextlib.suppress(ModuleNotFoundError):  # It may have come by value.
                    importlib.import_module(name)
            while loaded := program.values.keys() & sys.modules.keys():
                self._update(sys.modules[min(loaded)], min(loaded))
        after_import(program.values, lambda module: self._update(module, module.__name__))

    @contextlib.contextmanager
    def _noting_environ(self) -> Iterator[None]:
        kind: Any = type(os.environ)
        plain = kind.__getitem__

        def get(environ: Any, name: str) -> object:
            self._has_read_environ |= name in self._own_environ
            return plain(environ, name)

        kind.__getitem__ = get
        try:
            yield
        finally:
            kind.__getitem__ = plain

    def _update(self, module: ModuleType, name: str) -> None:
        theirs = self._program.values.pop(name, {})
        ours = dict(_variables(module, has_code=True))
        has_handles = any(x.digest is None for x in theirs.values())
        lazy = _set_on_first_use(module) if has_handles else set()
        for key, value in theirs.items():
            own = ours.get(key, code.MISSING)
            if (own is None or own is False) and key.rpartition(".")[2] in lazy:
                continue  # This says what a process has opened so far, and each opens its own.
            if value.digest is None:
                # An import gives a handle of the same kind, but none that the trainer shares.
                is_alike = value.kind == f"{type(own).__module__}.{type(own).__qualname__}"
                is_shared = value.kind.startswith(("multiprocessing.", "mmap."))
                if value.is_wanted and (is_shared or not is_alike):
                    raise _lost(f"{name}.{key}", "it can't be pickled")
            elif own is code.MISSING or digest(own) != value.digest:
                self._take(module, key, own, value)

    def _take(self, module: ModuleType, key: str, own: Any, value: Value) -> None:
        label = f"{module.__name__}.{key}"
        if any(x in repr(own) for x in self._own_environ.values()) and self._has_read_environ:
            return  # It follows from this worker's own variables.
        if value.pickled is None:
            raise _lost(label, "it is too large to send, or its file has been edited")
        if self._has_read_environ and value.is_wanted:
            raise _lost(label, "that may or may not follow from the environ option")
        new = Serializer.load(value.pickled, label)
        owner, _, name = key.rpartition(".")
        if name == _HEIRS:  # Unpickling has imported them.
            return
        if type(own) is type(new) and type(own) in (dict, list, set):
            own.clear()  # Others may hold this very object.
            (own.extend if type(own) is list else own.update)(new)
        elif type(own) is type(new) and _is_plain_object(own):
            vars(own).clear()
            vars(own).update(vars(new))
        else:
            setattr(vars(module)[owner] if owner else module, name, new)


def _is_plain_object(value: object) -> bool:
    kind: object = type(value)
    is_own = libraries.is_own(kind.__module__) and kind.__new__ is object.__new__
    return kind is types.SimpleNamespace or (is_own and hasattr(value, "__dict__"))


def _set_on_first_use(module: ModuleType) -> set[str]:
    """Return the names that one function both reads and sets, as in `if client is None: ...`."""
    members = [x for _, x in _variables(module, has_code=True)]
    for kind in (x for x in vars(module).values() if issubclass(type(x), type)):
        members += [x.__func__ for x in vars(kind).values() if type(x) is classmethod]
    names = set()
    for function in (x for x in members if type(x) is types.FunctionType):
        ops = [x for x in dis.get_instructions(function) if x.opcode in dis.hasname]
        stored = {x.argval for x in ops if x.opname.startswith("STORE")}
        names |= stored & {x.argval for x in ops if x.opname.startswith("LOAD")}
    return names


def _lost(label: str, why: str) -> SerializationError:
    hint = "Set it in the factory, or make the vector env earlier, while it can copy the trainer."
    message = f"{label} differs between the trainer and a worker that started afresh, and {why}."
    return SerializationError(f"{message} {hint}", key=label, cause=message, hint=hint)
