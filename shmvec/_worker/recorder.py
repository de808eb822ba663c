"""Writes an env's current episode to its tape."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np

from shmvec._types import Arguments
from shmvec._wire import tape
from shmvec._wire.messages import Call
from shmvec._wire.serial import Serializer
from shmvec.errors import SerializationError


class Recorder:
    """Wraps an env's `reset` and `step` to record them. It is used only with `failure_dir`."""

    def __init__(
        self,
        env: Any,
        env_tape: tape.Tape,
        serializer: Serializer,
        kept: Callable[[], Iterable[Call]],
    ) -> None:
        """Every episode's tape begins with the calls that `kept` returns at that time."""
        self._env = env
        self._tape = env_tape
        self._serializer = serializer
        self._kept = kept
        self._rewind()

    def reset(self, **arguments: object) -> Arguments:
        generator = getattr(getattr(self._env, "unwrapped", None), "np_random", None)
        bits = getattr(generator, "bit_generator", None)
        name, key, *rest = np.random.get_state()
        numpy_state = (name, np.asarray(key).tobytes(), *rest)
        self._rewind()
        self._append(tape.RESET, arguments, bits and bits.state, numpy_state, random.getstate())
        result = self._env.reset(**arguments)
        self._tape.append((tape.OUTCOME, tape.fingerprint(result[0])))
        return cast("Arguments", result)

    def _rewind(self) -> None:
        self._tape.rewind()
        for call in self._kept():
            self.record_call(call)

    def begin_with(self, loading: Call) -> None:
        """Start the tape of an episode that continues from a checkpoint, which `loading` loads."""
        self._rewind()
        self.record_call(loading)

    def step(self, action: object) -> Arguments:
        # Each entry is written before its call is made, because that call may crash.
        if isinstance(action, np.ndarray | np.number) and action.dtype.kind in "biuf":
            shape = action.shape if isinstance(action, np.ndarray) else None
            self._tape.append((tape.ARRAY_STEP, action.dtype.str, shape, action.tobytes()))
        else:
            self._append(tape.STEP, action)
        result = self._env.step(action)
        self._tape.append((tape.OUTCOME, tape.fingerprint(result[:2])))
        return cast("Arguments", result)

    def record_call(self, call: Call) -> None:
        """Record a call that the trainer makes on the env, such as `set_attr`."""
        try:
            pickled = call.call.pickled(self._serializer)
        except SerializationError:
            self._tape.drop_the_rest()
            return
        self._tape.append((tape.CALL, pickled))

    def _append(self, kind: int, value: object, *plain: object) -> None:
        """Add an entry of a user's `value`, which may not be picklable, and of `plain` data."""
        try:
            pickled = self._serializer.dump(value, "the tape")
        except SerializationError:
            self._tape.drop_the_rest()
        else:
            self._tape.append((kind, pickled, *plain))
