"""`python -m shmvec.replay FILE`: run the episode that failed again, in this process.

A replay file holds pickles, so replaying one runs its code. Open only files that you trust.
"""

from __future__ import annotations

import argparse
import faulthandler
import pdb
import random
import sys
import sysconfig
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec._foreign.monitor import protect
from shmvec._formats.migration import unpickle
from shmvec._formats.replay import Replay
from shmvec._isolation.registry import adopt_registry
from shmvec._wire import tape
from shmvec._wire.serial import unpickle_each
from shmvec._worker.building import make_env
from shmvec._worker.finite import FiniteCheck
from shmvec._worker.sb3 import SB3Hook
from shmvec.errors import ShmVecError

__all__: list[str] = []

_HANG_SECONDS = 10


class _Replayer:
    """Builds the env of a replay file, and makes the recorded calls on it."""

    def __init__(self, replay: Replay, debug: bool) -> None:
        self._replay = replay
        self._debug = debug
        self.steps = 0
        self.diverged_at: str | None = None

    def play(self) -> None:
        replay = self._replay
        sys.path += [entry for entry in replay.path if entry not in sys.path]
        adopt_registry(replay.registry, unpickle)
        hook = SB3Hook() if replay.hook is None else unpickle(replay.hook)
        with protect(replay.memo or []):
            # The Monitor must not overwrite the files of the recorded run.
            self._env = make_env(unpickle(replay.factory), hook, None, batched=replay.batched)
        self._checked_env = self._env
        if replay.failure.startswith("NonFiniteError"):
            space = self._env.observation_space
            self._checked_env = FiniteCheck(self._env, space, batched=replay.batched)
        for call in replay.kept_calls:
            self._prepare(tape.CALL, [call])()
        entries = list(unpickle_each(replay.tape))
        result = None
        for position, (kind, *fields) in enumerate(entries, 1):
            if kind == tape.OUTCOME:
                self._compare(result, *fields)
            elif position == len(entries) and replay.complete:
                result = self._last_call(self._prepare(kind, fields))
            elif kind == tape.CALL:
                try:
                    self._prepare(kind, fields)()
                except Exception as error:  # The recorded episode went on after this call too.
                    print(f"A method call raised {error!r}; going on.")
            else:
                result = self._prepare(kind, fields)()
        self._env.close()

    def _prepare(self, kind: int, fields: list[Any]) -> Callable[[], object]:
        """Return a function that makes the call of one entry of the tape."""
        env = self._env
        if kind == tape.CALL:
            function, *arguments = unpickle(fields[0])
            return lambda: function(env, *arguments)
        if kind == tape.RESET:
            self._restore_generators(*fields[1:])
            return lambda: self._checked_env.reset(**unpickle(fields[0]))[0]
        self.steps += 1
        if kind == tape.STEP:
            action = unpickle(fields[0])
        else:
            dtype, shape, data = fields
            array = np.frombuffer(data, dtype)
            action = array[0] if shape is None else array.reshape(shape).copy()
        return lambda: self._checked_env.step(action)[:2]

    def _restore_generators(self, env_state: Any, numpy_state: Any, python_state: Any) -> None:
        """Restore the env's `np_random`, and the global generators of numpy and Python."""
        if env_state is not None:
            bits = getattr(np.random, env_state["bit_generator"])()
            bits.state = env_state
            self._env.unwrapped.np_random = np.random.Generator(bits)
        state: Any = numpy_state[0], np.frombuffer(numpy_state[1], np.uint32), *numpy_state[2:]
        np.random.set_state(state)
        random.setstate(python_state)

    def _compare(self, result: object, recorded: int) -> None:
        if self.diverged_at is None and tape.fingerprint(result) != recorded:
            self.diverged_at = f"step {self.steps}" if self.steps else "the reset"
            print(
                f"The env did not behave the same way twice: the result of {self.diverged_at} "
                "differs from the recorded one. It depends on earlier episodes, on a generator of "
                "its own, or on the world outside.",
                flush=True,
            )

    def _last_call(self, call: Callable[[], object]) -> object:
        """Make the call that failed, under the debugger or with a stack dump if it hangs."""
        print(f"Making the call that failed, at step {self.steps} of the episode.", flush=True)
        if self._debug and not self._replay.failure.startswith("EnvError"):
            return pdb.runcall(call)  # A crash or a hang leaves nothing to examine afterwards.
        faulthandler.dump_traceback_later(_HANG_SECONDS)
        try:
            return call()
        finally:
            faulthandler.cancel_dump_traceback_later()


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m shmvec.replay", description=__doc__)
    parser.add_argument("file", help="a .replay file from failure_dir")
    parser.add_argument("--pdb", action="store_true", help="debug the call that failed")
    arguments = parser.parse_args()
    try:
        replay = Replay.load(arguments.file)
    except ShmVecError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    print("Recorded failure:", replay.failure.partition("\n")[0], flush=True)
    if replay.python != sysconfig.get_python_version():
        print(
            f"It was recorded on Python {replay.python}; a factory from a script needs "
            "that version."
        )
    if not replay.complete:
        print(
            "The episode outgrew the tape, or had an action that can't be stored: only "
            "its start is here."
        )
    faulthandler.enable()
    replayer = _Replayer(replay, arguments.pdb)
    try:
        replayer.play()
    except Exception:
        traceback.print_exc()
        print(f"The replay raised at step {replayer.steps} of the episode.", flush=True)
        if arguments.pdb:
            pdb.post_mortem()
        return 1
    print(f"The failure did not happen again in {replayer.steps} steps.")
    if replay.failure.startswith(("SpaceMismatchError", "SerializationError")):
        print("It came from shmvec's checks of the last result, which a replay doesn't make.")
    elif replay.complete and replayer.diverged_at is None:
        print(
            "The env did not behave the same way twice, though every result up to then was equal."
        )
    return 0


if __name__ == "__main__":
    sys.exit(_main())
