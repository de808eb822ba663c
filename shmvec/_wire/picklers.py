"""The picklers for users' objects. They know the script's classes, and handles such as pipes."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import marshal
import pickle
import pkgutil
import socket
import sys
import types
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from shmvec._foreign import cloudpickle as classes
from shmvec._types import CACHED, Function, Keywords
from shmvec.stored import stored

_FUNCTION_STEPS = {classes.MAKE_FUNCTION: "make_function", classes.FILL_FUNCTION: "fill_function"}
COPIED_MODULES: set[str] = set()
"""The modules of which each env of this worker has its own copy. It is empty in the trainer."""
current_script: list[Callable[[], object]] = []
"""In a worker, its one item returns the `Script` of the running env, if there is one."""


@stored
def _main_class(name: str, sent_as: str | None = None) -> object:
    """Return the class of the trainer's script that a worker has referred to by name.

    A class that a function has made, such as a namedtuple, may have no name in the script. It is
    then found by `sent_as`, the id that cloudpickle gave it on its way to the worker.
    """
    try:
        return functools.reduce(getattr, name.split("."), sys.modules["__main__"])
    except AttributeError:
        sent = classes.by_id()
        if sent_as is not None and sent_as in sent:
            return sent[sent_as]
        raise


class Unpickler(pickle.Unpickler):
    """An unpickler that doesn't overwrite the attributes of a class that this process has.

    cloudpickle sends a script's class by value, and would set all its attributes again whenever
    it arrives. A call that merely names the class would then undo what the env has kept there.
    The script's functions get the env's own globals, unless they come with a policy.
    """

    def __init__(self, data: bytes, buffers: Iterable[bytearray] | None) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._known = set(classes.by_id().values())
        self._is_policy = buffers is not None

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        if name == classes.FILL_CLASS and module.startswith("cloudpickle."):
            return functools.partial(_fill_class, found, self._known)
        script = current_script[0]() if current_script and not self._is_policy else None
        if script is not None and name in _FUNCTION_STEPS and module.startswith("cloudpickle."):
            return functools.partial(getattr(script, _FUNCTION_STEPS[name]), found)
        return found


def _fill_class(fill: Function, known: set[type], kind: type, state: object) -> None:
    if kind not in known:
        fill(kind, state)


def is_handle(value: object) -> bool:
    """Whether this is a pipe, socket or shared tensor, which a plain pickle would disconnect."""
    if isinstance(value, (*Connection.__bases__, socket.socket)):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and bool(value.is_shared())


class _Handles:
    """A mixin that pickles handles as multiprocessing does. The pickle can be loaded only once."""

    met_handle = False
    shares_tensors = True
    reduce_first: Callable[[object], object] | None = None

    def reduce_handle(self, value: object) -> object:
        if not self.shares_tensors and hasattr(value, "is_shared"):
            return NotImplemented
        self.met_handle = True
        return pickle.loads, (bytes(ForkingPickler.dumps(value)),)


class Plain(_Handles, pickle.Pickler):
    """The standard pickler, which is the fastest, with support for handles."""

    def reducer_override(self, value: object) -> Any:
        return self.reduce_handle(value) if is_handle(value) else NotImplemented


def _is_importable(function: Function) -> bool:
    return function.__module__ != "__main__" and "<" not in function.__qualname__


@stored
def cache_anew(function: Function, parameters: Keywords) -> Function:
    """Wrap a function of the script in `lru_cache` again. Its cache is empty, as after import."""
    return functools.lru_cache(**parameters)(function)


class _Cloudpickler(_Handles, cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> object:
        if self.reduce_first and (reduced := self.reduce_first(value)) is not NotImplemented:
            return reduced
        if sys.version_info >= (3, 14) and inspect.isfunction(value):
            classes.settle_annotations(value)
        if is_handle(value):
            return self.reduce_handle(value)
        if type(value) is types.CodeType:  # cloudpickle would drop the file name that stacks need.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is CACHED and not _is_importable(value):
            return cache_anew, (value.__wrapped__, value.cache_parameters())
        return classes.keep_qualified_name(value, super().reducer_override(value))


def _dill_pickler() -> type:
    class Dill(_Handles, importlib.import_module("dill").Pickler):  # type: ignore[misc]
        """dill's pickler, except that it doesn't pickle classes and modules itself.

        dill gives a script's subclass of `gymnasium.Env` the wrong bases, and it overwrites a
        worker's modules with the trainer's.
        """

        def __init__(self, file: io.BytesIO, protocol: int, **more: object) -> None:
            # With `recurse`, a function takes along the globals that it uses.
            super().__init__(file, protocol, recurse=True, **more)

        def reducer_override(self, value: object) -> object:
            if self.reduce_first and (reduced := self.reduce_first(value)) is not NotImplemented:
                return reduced
            if is_handle(value):
                return self.reduce_handle(value)
            if isinstance(value, type | CACHED):
                return _Cloudpickler(io.BytesIO()).reducer_override(value)
            if inspect.ismodule(value) and sys.modules.get(value.__name__) is value:
                return importlib.import_module, (value.__name__,)
            return NotImplemented

    return Dill


def _is_named_in_module(kind: type) -> bool:
    """Whether the class can be found by its name in its module.

    The name alone doesn't tell, as a local class that has come by value has lost its "<locals>".
    """
    module, outermost = sys.modules.get(kind.__module__), kind.__qualname__.partition(".")[0]
    return "<" not in kind.__qualname__ and (module is None or hasattr(module, outermost))


@functools.cache
def picklers_for(name: str) -> tuple[type, type]:
    """Return this serializer's pickler classes: one for the trainer, and one for results."""
    base: Any = _dill_pickler() if name == "dill" else _Cloudpickler

    class ForResults(base):  # type: ignore[misc]
        """Pickles the user's classes by name, so that the trainer finds its own copies."""

        def reducer_override(self, value: Any) -> object:
            in_script = isinstance(value, type) and value.__module__ == "__main__"
            if in_script and "<" not in value.__qualname__:
                sent_as = classes.IDS.get(value)
                return _main_class, (value.__qualname__, sent_as)
            is_copy = isinstance(value, type) and value.__module__ in COPIED_MODULES
            if is_copy and _is_named_in_module(value):
                # The class may be another env's copy, which pickle would refuse to save by name.
                return pkgutil.resolve_name, (f"{value.__module__}:{value.__qualname__}",)
            return super().reducer_override(value)

    return base, ForResults


def dumps(pickler: type, value: object, met: set[int] | None = None) -> bytes:
    file = io.BytesIO()
    pickler = pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dump(value)
    if met is not None:
        met.update(pickler.memo.copy())
    return file.getvalue()


def skip_handle(pickler: _Handles, _value: object) -> object:
    """Leave a handle out of a trial pickle. Pickling it would keep a descriptor open in vain."""
    pickler.met_handle = True
    return object, ()
