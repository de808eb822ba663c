"""Wrapping users' objects in parcels for the envs, and pickling their results for the trainer."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shmvec._wire import picklers
from shmvec._wire.blame import HINT, blame
from shmvec.errors import SerializationError
from shmvec.stored import stored

FORK_HINT = "Only workers that are copies of the trainer get such things, through their factories."


@stored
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


@stored
class Sealed(Parcel):
    """A parcel that holds a pickle, so each env gets a copy of the object as it was when sealed."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def open(self, what: str) -> object:
        return Serializer.load(self._content, what)

    def pickled(self, serializer: Serializer) -> bytes:
        return bytes(self._content)


class Inherited(Parcel):
    """A parcel for a factory that a fork of the trainer has already. It is unpickled as None."""

    def __init__(self, content: object, serializer: Serializer | None) -> None:
        """With a `serializer`, the factory is pickled now, in case a replay file needs it."""
        super().__init__(content)
        self._sealed = Parcel(content)
        if serializer is not None:
            with contextlib.suppress(SerializationError):
                self._sealed = serializer.seal(content, "the factory")

    def pickled(self, serializer: Serializer) -> bytes:
        return self._sealed.pickled(serializer)

    def __reduce__(self) -> tuple[object, ...]:
        return _nothing, ()


def _nothing() -> None:
    return None


class _SealedAnew(Parcel):
    """A parcel whose object holds a handle, so it is pickled again each time that it is sent."""

    def __init__(self, content: object, seal: Callable[[object], bytes]) -> None:
        super().__init__(content)
        self._seal = seal

    def __reduce__(self) -> tuple[object, ...]:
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
        raise SerializationError(self._content, hint=HINT)

    def pickled(self, serializer: Serializer) -> bytes:
        raise SerializationError(self._content)


class Serializer:
    """Pickles with cloudpickle or dill, and turns a failure into a `SerializationError`."""

    def __init__(self, name: str) -> None:
        self._pickler, self._result_pickler = picklers.picklers_for(name)

    def seal(self, value: object, what: str, env: int | None = None, phase: str = "call") -> Parcel:
        """Wrap a value in a parcel, to be sent from the trainer to a worker."""
        file = io.BytesIO()
        pickler = self._pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.reduce_handle = functools.partial(picklers.skip_handle, pickler)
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

    def dump(self, value: object, what: str, env: int | None = None, phase: str = "call") -> bytes:
        """Pickle a value for an env. `what`, `env` and `phase` describe it in an error."""
        try:
            return picklers.dumps(self._pickler, value)
        except Exception as error:
            raise self._failure(value, what, env, phase, error) from error

    def dump_policy(
        self,
        policy: object,
        take_array: Callable[[pickle.PickleBuffer], None],
        reduce: Callable[[object], object],
    ) -> bytes:
        """Pickle a policy, and give the memory of each numpy array to `take_array` instead.

        Weights are always copied, even if they are in shared memory or on a GPU. `reduce` is asked
        first for each object, as a `reducer_override` is.
        """
        file = io.BytesIO()
        pickler = self._pickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=take_array)
        pickler.shares_tensors = False
        pickler.reduce_first = reduce
        try:
            pickler.dump(policy)
        except Exception as error:
            raise self._failure(policy, "the policy", None, "rollout", error) from error
        return file.getvalue()

    def _failure(
        self, value: object, what: str, env: int | None, phase: str, error: Exception
    ) -> SerializationError:
        where = "" if env is None else f"env {env}: "
        failure = blame(
            functools.partial(picklers.dumps, self._pickler), value, where + what, error
        )
        failure.env_index = env
        failure.phase = phase
        if phase == "start" or "through inheritance" in str(error):
            failure._append(FORK_HINT)
        return failure

    def dump_result(self, value: object, what: str, met: set[int] | None = None) -> bytes:
        """Pickle a worker's result for the trainer. `met` receives the pickled objects' ids."""
        try:
            return picklers.dumps(picklers.Plain, value, met=met)
        except Exception:
            dumps = functools.partial(picklers.dumps, self._result_pickler, met=met)
        try:
            return dumps(value)
        except Exception as error:
            raise blame(dumps, value, what, error) from error

    @staticmethod
    def load(
        data: bytes | memoryview,
        what: str,
        env: int | None = None,
        buffers: Iterable[bytearray] | None = None,
    ) -> Any:
        """`buffers` are given only for a policy, and have what `dump_policy` left out."""
        try:
            if b"cloudpickle" in (data := bytes(data)):
                return picklers.Unpickler(data, buffers).load()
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
