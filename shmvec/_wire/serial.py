"""Pickling of users' objects, with errors that name the part at fault."""

from __future__ import annotations

import contextlib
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
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from shmvec._wire import classes
from shmvec.errors import SerializationError

_HINT = 'Create it inside the env or its factory, leave it out, or try serializer="dill".'
_FUNCTION_STEPS = {classes.MAKE_FUNCTION: "make_function", classes.FILL_FUNCTION: "fill_function"}
FORK_HINT = "Only workers that are copies of the trainer get such things, through their factories."


COPIED_MODULES: set[str] = set()
"""The modules of which each env of this worker has its own copy. It is empty in the trainer."""
current_script: list[Callable[[], Any]] = []
"""In a worker, its one item returns the `Script` of the running env, if there is one."""


def _main_class(name: str, sent_as: str | None = None) -> Any:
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


class _Unpickler(pickle.Unpickler):
    """An unpickler that doesn't overwrite the attributes of a class that this process has.

    cloudpickle sends a script's class by value, and would set all its attributes again whenever
    it arrives. A call that merely names the class would then undo what the env has kept there.
    The script's functions get the env's own globals, unless they come with a policy.
    """

    def __init__(self, data: bytes, buffers: Any) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._known = set(classes.by_id().values())
        self._is_policy = buffers is not None

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == classes.FILL_CLASS and module.startswith("cloudpickle."):
            return functools.partial(_fill_class, found, self._known)
        script = current_script[0]() if current_script and not self._is_policy else None
        if script is not None and name in _FUNCTION_STEPS and module.startswith("cloudpickle."):
            return functools.partial(getattr(script, _FUNCTION_STEPS[name]), found)
        return found


def _fill_class(fill: Any, known: set[type], kind: type, state: Any) -> None:
    if kind not in known:
        fill(kind, state)


def is_handle(value: Any) -> bool:
    """Whether this is a pipe, socket or shared tensor, which a plain pickle would disconnect."""
    if isinstance(value, (*Connection.__bases__, socket.socket)):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and bool(value.is_shared())


class _Handles:
    """A mixin that pickles handles as multiprocessing does. The pickle can be loaded only once."""

    met_handle = False
    shares_tensors = True

    def reduce_handle(self, value: Any) -> Any:
        if not self.shares_tensors and hasattr(value, "is_shared"):
            return NotImplemented
        self.met_handle = True
        return pickle.loads, (bytes(ForkingPickler.dumps(value)),)


class _Plain(_Handles, pickle.Pickler):
    """The standard pickler, which is the fastest, with support for handles."""

    def reducer_override(self, value: Any) -> Any:
        return self.reduce_handle(value) if is_handle(value) else NotImplemented


_CACHED: Any = type(functools.cache(int))


def _is_importable(function: Any) -> bool:
    return function.__module__ != "__main__" and "<" not in function.__qualname__


def _cache_anew(function: Any, parameters: dict[str, Any]) -> Any:
    """Wrap a function of the script in `lru_cache` again. Its cache is empty, as after import."""
    return functools.lru_cache(**parameters)(function)


def _settle_annotations(function: Any) -> None:
    """cloudpickle evaluates annotations. Those that only a type checker knows become text."""
    try:
        _ = function.__annotations__
    except NameError:
        library = importlib.import_module("annotationlib")
        function.__annotations__ = library.get_annotations(function, format=library.Format.STRING)


class _Cloudpickler(_Handles, cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if sys.version_info >= (3, 14) and inspect.isfunction(value):
            _settle_annotations(value)
        if is_handle(value):
            return self.reduce_handle(value)
        if type(value) is types.CodeType:  # cloudpickle would drop the file name that stacks need.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is _CACHED and not _is_importable(value):
            return _cache_anew, (value.__wrapped__, value.cache_parameters())
        return keep_qualified_name(value, super().reducer_override(value))


def keep_qualified_name(value: Any, reduced: Any) -> Any:
    """Add `__qualname__` to what cloudpickle has reduced a class to, as it would leave that out.

    A nested or local class would then be taken for a top-level one on its way back to the trainer.
    """
    if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
        attributes, _slots = reduced[2]
        attributes["__qualname__"] = value.__qualname__
    return reduced


def _dill_pickler() -> Any:
    class Dill(_Handles, importlib.import_module("dill").Pickler):  # type: ignore[misc]
        """dill's pickler, except that it doesn't pickle classes and modules itself.

        dill gives a script's subclass of `gymnasium.Env` the wrong bases, and it overwrites a
        worker's modules with the trainer's.
        """

        def __init__(self, file: io.BytesIO, protocol: int, **more: Any) -> None:
            # With `recurse`, a function takes along the globals that it uses.
            super().__init__(file, protocol, recurse=True, **more)

        def reducer_override(self, value: Any) -> Any:
            if is_handle(value):
                return self.reduce_handle(value)
            if isinstance(value, type | _CACHED):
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
def _picklers(name: str) -> tuple[Any, Any]:
    """Return this serializer's pickler classes: one for the trainer, and one for results."""
    base: Any = _dill_pickler() if name == "dill" else _Cloudpickler

    class ForResults(base):  # type: ignore[misc]
        """Pickles the user's classes by name, so that the trainer finds its own copies."""

        def reducer_override(self, value: Any) -> Any:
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


def _dumps(pickler: Any, value: Any, met: Any = None) -> bytes:
    file = io.BytesIO()
    pickler = pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dump(value)
    if met is not None:
        met.update(pickler.memo.copy())
    return file.getvalue()


class Parcel:
    """Wraps an object of the user's on its way to an env.

    A parcel is opened only when it reaches its env, so that an error can name that env. This base
    class holds the object itself.
    """

    def __init__(self, content: Any) -> None:
        self._content = content

    @property
    def size(self) -> int:
        """The bytes of its pickle, if it holds one."""
        return len(self._content) if type(self._content) is bytes else 0

    def open(self, what: str) -> Any:
        return self._content

    def pickled(self, serializer: Serializer) -> bytes:
        return serializer.dump(self._content, "an object")

    def discard(self) -> None:
        """Release what the parcel holds, in a worker that turns out not to need it."""


class Sealed(Parcel):
    """A parcel that holds a pickle, so each env gets a copy of the object as it was when sealed."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def open(self, what: str) -> Any:
        return Serializer.load(self._content, what)

    def pickled(self, serializer: Serializer) -> bytes:
        return bytes(self._content)


class Inherited(Parcel):
    """A parcel for a factory that a fork of the trainer has already. It is unpickled as None."""

    def __init__(self, content: Any, serializer: Serializer | None) -> None:
        """With a `serializer`, the factory is pickled now, in case a replay file needs it."""
        super().__init__(content)
        self._sealed = Parcel(content)
        if serializer is not None:
            with contextlib.suppress(SerializationError):
                self._sealed = serializer.seal(content, "the factory")

    def pickled(self, serializer: Serializer) -> bytes:
        return self._sealed.pickled(serializer)

    def __reduce__(self) -> tuple[Any, ...]:
        return _nothing, ()


def _nothing() -> None:
    return None


class _SealedAnew(Parcel):
    """A parcel whose object holds a handle, so it is pickled again each time that it is sent."""

    def __init__(self, content: Any, seal: Callable[[Any], bytes]) -> None:
        super().__init__(content)
        self._seal = seal

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _SealedHandles, (self._seal(self._content),)
        except SerializationError as error:  # The trainer has closed the handle meanwhile.
            return _Spoilt, (str(error),)


class _SealedHandles(Sealed):
    """What a `_SealedAnew` becomes in the worker."""

    def discard(self) -> None:
        """Fetch the handles and drop them. Until then, the trainer keeps a copy of each open."""
        with contextlib.suppress(SerializationError):
            self.open("a parcel")


class _Spoilt(Parcel):
    """Takes the place of a parcel that could not be pickled again, and raises when it is used."""

    def open(self, what: str) -> Any:
        raise SerializationError(self._content, hint=_HINT)

    def pickled(self, serializer: Serializer) -> bytes:
        raise SerializationError(self._content)


class Serializer:
    """Pickles with cloudpickle or dill, and turns a failure into a `SerializationError`."""

    def __init__(self, name: str) -> None:
        self._pickler, self._result_pickler = _picklers(name)

    def seal(self, value: Any, what: str, env: int | None = None, phase: str = "call") -> Parcel:
        """Wrap a value in a parcel, to be sent from the trainer to a worker."""
        file = io.BytesIO()
        pickler = self._pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.reduce_handle = functools.partial(_skip_handle, pickler)
        try:
            pickler.dump(value)
        except Exception as error:
            raise self._failure(value, what, env, phase, error) from error
        finally:
            del pickler.reduce_handle
        if pickler.met_handle:
            again = functools.partial(self.dump, what=what, env=env, phase=phase)
            return _SealedAnew(value, again)
        return Sealed(file.getvalue())

    def dump(self, value: Any, what: str, env: int | None = None, phase: str = "call") -> bytes:
        """Pickle a value for an env. `what`, `env` and `phase` describe it in an error."""
        try:
            return _dumps(self._pickler, value)
        except Exception as error:
            raise self._failure(value, what, env, phase, error) from error

    def dump_policy(self, policy: Any, take_array: Callable[[pickle.PickleBuffer], None]) -> bytes:
        """Pickle a policy, and give the memory of each numpy array to `take_array` instead.

        Weights are always copied, even if they are in shared memory or on a GPU.
        """
        file = io.BytesIO()
        pickler = self._pickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=take_array)
        pickler.shares_tensors = False
        try:
            pickler.dump(policy)
        except Exception as error:
            raise self._failure(policy, "the policy", None, "rollout", error) from error
        return file.getvalue()

    def _failure(
        self, value: Any, what: str, env: int | None, phase: str, error: Exception
    ) -> SerializationError:
        where = "" if env is None else f"env {env}: "
        failure = blame(functools.partial(_dumps, self._pickler), value, where + what, error)
        failure.env_index = env
        failure.phase = phase
        if phase == "start" or "through inheritance" in str(error):
            failure._append(FORK_HINT)
        return failure

    def dump_result(self, value: Any, what: str, met: set[int] | None = None) -> bytes:
        """Pickle a worker's result for the trainer. `met` receives the pickled objects' ids."""
        try:
            return _dumps(_Plain, value, met=met)
        except Exception:
            dumps = functools.partial(_dumps, self._result_pickler, met=met)
        try:
            return dumps(value)
        except Exception as error:
            raise blame(dumps, value, what, error) from error

    @staticmethod
    def load(data: Any, what: str, env: int | None = None, buffers: Any = None) -> Any:
        """`buffers` are given only for a policy, and have what `dump_policy` left out."""
        try:
            if b"cloudpickle" in (data := bytes(data)):
                return _Unpickler(data, buffers).load()
            return pickle.loads(data, buffers=buffers)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            hint = "Its class must be importable on both sides, and must survive pickling."
            if "__main__" in cause:
                hint += " A worker that starts afresh runs your script only if it has a main guard."
            message = f"{what} could not be unpickled ({cause}). {hint}"
            raise SerializationError(message, env_index=env, cause=cause, hint=hint) from error


def unpickle_each(data: bytes) -> Iterator[Any]:
    """Yield the entries of a log, which is a series of pickles with nothing between them."""
    file = io.BytesIO(data)
    while file.tell() < len(data):
        yield pickle.load(file)


def _skip_handle(pickler: _Handles, _value: Any) -> Any:
    """Leave a handle out of a trial pickle. Pickling it would keep a descriptor open in vain."""
    pickler.met_handle = True
    return object, ()


def _contents(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a value holds, each item with the text that names it in an error."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{i}]", item) for i, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif inspect.ismethod(value):
        yield ".__self__", value.__self__
    elif inspect.isfunction(value):
        try:
            used = inspect.getclosurevars(value)
        except ValueError:  # A cell that is still empty.
            return
        parameters = inspect.signature(value).parameters.values()
        variables = {**used.globals, **used.nonlocals, **{p.name: p.default for p in parameters}}
        yield from ((f" -> variable {name!r}", item) for name, item in variables.items())
    elif not inspect.ismodule(value):
        attributes = getattr(value, "__dict__", {}).items()
        hidden = ("__dict__", "__weakref__", "_abc_impl")
        yield from ((f".{name}", item) for name, item in attributes if name not in hidden)


def blame(
    dumps: Callable[[Any], Any], value: Any, what: str, error: Exception
) -> SerializationError:
    """Return an error that names the innermost part of `value` that can't be pickled."""

    def fails(part: Any) -> bool:
        try:
            dumps(part)
        except Exception:
            return True
        return False

    too_deep = isinstance(error, RecursionError) or "recursion" in str(error)
    key, seen = "", {id(value)}
    for _ in range(12):
        found = next(((n, x) for n, x in _contents(value) if id(x) not in seen and fails(x)), None)
        if found is None:
            break
        name, value = found
        key += name
        if too_deep and "variable" in name and not callable(value):
            break
        seen.add(id(value))
    cause = "it nests too deep" if too_deep else f"{type(error).__name__}: {error}"
    message = f"{what}{key} (a {type(value).__name__}) can't be serialised: {cause}. {_HINT}"
    return SerializationError(message, key=key or None, cause=cause, hint=_HINT)
