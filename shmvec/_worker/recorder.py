"""Writing an env's episode to its tape. It stands between block and env only with `failure_dir`."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from shmvec._transport import tape
from shmvec._transport.serial import Serializer
from shmvec._worker.calls import Env
from shmvec.errors import SerializationError


class Recorder:
    def __init__(self, env: Env, track: tape.Tape, serializer: Serializer) -> None:
        self._env, self._tape, self._serializer = env, track, serializer

    def reset(self, **arguments: Any) -> Any:
        own = getattr(self._env.unwrapped.np_random, "bit_generator", None)
        name, key, *rest = np.random.get_state()
        shared = (name, np.asarray(key).tobytes(), *rest)
        self._tape.rewind()
        self._append(tape.RESET, arguments, own and own.state, shared, random.getstate())
        result = self._env.reset(**arguments)
        self._tape.append((tape.OUTCOME, tape.fingerprint(result[0])))
        return result

    def step(self, action: Any) -> Any:
        # Each entry goes down before its call, which may be the one that crashes.
        if isinstance(action, np.ndarray | np.number) and action.dtype.kind in "biuf":
            shape = action.shape if isinstance(action, np.ndarray) else None
            self._tape.append((tape.ARRAY_STEP, action.dtype.str, shape, action.tobytes()))
        else:
            self._append(tape.STEP, action)
        result = self._env.step(action)
        self._tape.append((tape.OUTCOME, tape.fingerprint(result[:2])))
        return result

    def note_call(self, call: bytes) -> None:
        self._tape.append((tape.CALL, call))

    def _append(self, kind: int, value: Any, *plain: Any) -> None:
        try:
            pickled = self._serializer.dump(value, "the tape")
        except SerializationError:
            self._tape.drop_the_rest()
        else:
            self._tape.append((kind, pickled, *plain))
