"""Making what a call has set in an env last, when the env is built again or a spare takes over.

Nothing says what a call has changed, so each one is kept, and is repeated on the new env. A
*snapshot* of the env takes the place of the calls before it. That keeps the list short, and keeps a
call that writes a file from writing it again. Snapshots go by counts and never by the clock, so a
seeded run repeats even with a restart.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

from shmvec._foreign.gymnasium import layers_of
from shmvec._saving import envs, layers
from shmvec._saving.layers import LayerState
from shmvec._types import Arguments, Function, Keywords
from shmvec._wire.messages import (
    MOST_CALLS,
    SNAPSHOT,
    WRAPPERS,
    BlockSpec,
    Call,
    Reply,
    keeping,
)
from shmvec._wire.serial import Parcel, Sealed
from shmvec._worker import calls

# By the contracts of Gymnasium and SB3, these set nothing that outlasts an episode.
_OF_AN_EPISODE = frozenset(
    ["action_masks", "close", "render", "reset", "step"]
    + [f"compute_{x}" for x in ("reward", "terminated", "truncated")]
)
_FIRST_CALLS = 8  # Each of these gets a snapshot at once, and so does a call after a long pause.
_LONG_PAUSE = 256  # This is in steps, as are the following.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 32, 4096
_MOST_BYTES = 4 << 20


class Lasting:
    """One env's kept calls. The trainer gets each in a reply, and keeps the same list."""

    def __init__(self, index: int, own: Any, spec: BlockSpec, reply: Reply) -> None:
        self.calls: tuple[Call, ...] = ()
        self._index = index
        self._own = own
        self._spec = spec
        self._reply = reply
        self._last_number = 0  # That of the latest call when a snapshot was last tried.
        self._last_steps = 0
        self._wrappers_due_at = _SHORTEST_INTERVAL

    def run(
        self, call: Call, function: Function, arguments: list[object], steps: int | None
    ) -> object:
        """Make a call that the user has not asked to keep. `steps` is None before any reset."""
        own, label = self._own, _label_of(function, arguments)
        if function is calls.call_or_get:
            name, args, kwargs = arguments
            if not callable(found := own.get_wrapper_attr(name)):
                return found
            function, arguments = _call, [found, args, kwargs]
        if label is None:
            return function(own, *arguments)
        # A spare would have to repeat the call and reset again, so it is worth a closer look.
        before = self._whole() if self._spec.has_spares else None
        result = function(own, *arguments)
        if before is None or before != self._whole():
            self._add(dataclasses.replace(call, label=label, after_reset=steps is not None))
            self._shorten(steps or 0)
        return result

    def note_kept(self, call: Call) -> None:
        """The trainer has kept this call itself."""
        self.calls = keeping(self.calls, call)
        if len(self.calls) == MOST_CALLS // 2:
            self.keep_snapshot()

    def note_reset(self, keywords: Parcel, options: list[object]) -> None:
        """Some envs keep the options of a reset for all later episodes, as highway-env does."""
        name = f"reset with {sorted(map(str, options))}"
        self._add(Call(Parcel((calls.reset_unplayed, keywords)), name, label="reset"))

    def is_due(self, steps: int) -> bool:
        return steps >= self._wrappers_due_at

    def note_steps(self, steps: int) -> None:
        """Save the wrappers' statistics for a restart."""
        interval = min(max(steps // 16, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        size = self._keep_wrappers(_has_statistics)
        self._wrappers_due_at = steps + max(interval, size // 64)

    def note_rebuild(self) -> None:
        """The state of a user's wrapper may have caused the failure, so it is used only once."""
        if any(x.keep_as == WRAPPERS for x in self.calls):
            self._keep_wrappers(lambda x: _has_statistics(x) and _is_gymnasiums(x))

    def _add(self, call: Call) -> None:
        number = self._latest_number() + 1
        self._keep(dataclasses.replace(call, number=number, keep_as=call.keep_as or f"#{number}"))

    def _latest_number(self) -> int:
        return max((x.number for x in self.calls), default=0)

    def _keep(self, call: Call) -> None:
        self.calls = keeping(self.calls, call)
        self._reply.kept.append((self._index, call))

    def _shorten(self, steps: int) -> None:
        number, spec = self._latest_number(), self._spec
        is_rare = number <= _FIRST_CALLS or steps - self._last_steps >= _LONG_PAUSE
        is_needed = spec.restarts or spec.taped or spec.max_memory is not None
        if (is_rare and is_needed) or number - self._last_number >= MOST_CALLS // 2:
            self._last_number, self._last_steps = number, steps
            self.keep_snapshot()

    def keep_snapshot(self) -> None:
        if (parcel := self._whole()) is not None:
            self._keep(Call(Sealed(parcel), SNAPSHOT, number=max(self._latest_number(), 1)))

    def _whole(self) -> bytes | None:
        """Return the pickled call that loads this env's state, if that is quick to get."""
        if any(map(layers.has_emulator, layers_of(self._own))):
            return None
        try:
            return _loading(envs.save(self._own, _state_of))
        except Exception:  # A layer's own `state_dict` may raise anything.
            return None

    def _keep_wrappers(self, is_wanted: Callable[[object], bool]) -> int:
        """Return the size of the snapshot."""
        has_earlier = any(x.keep_as == WRAPPERS for x in self.calls)
        if not (has_earlier or any(map(is_wanted, layers_of(self._own)[:-1]))):
            return 0
        if (parcel := _loading(envs.save_wrappers(self._own, is_wanted))) is None:
            return _MOST_BYTES
        self._keep(Call(Sealed(parcel), WRAPPERS, number=max(self._latest_number(), 1)))
        return len(parcel)


def _loading(saved: envs.Saved) -> bytes | None:
    if sum(map(len, [saved.data["pickle"], *saved.chunks.values()])) > _MOST_BYTES:
        return None
    chunks = {name: bytes(x) for name, x in saved.chunks.items()}
    return pickle.dumps((envs.load, saved.data, chunks))


def _call(_env: object, method: Function, args: Arguments, kwargs: Keywords) -> object:
    return method(*args, **kwargs)


def _label_of(function: Function, arguments: list[Any]) -> str | None:
    """Return the name of the user's method or function, or None if the call sets nothing."""
    if function is calls.apply:
        applied = getattr(arguments[0], "func", arguments[0])
        return str(getattr(applied, "__name__", type(applied).__name__))
    is_method = function in (calls.method, calls.call_or_get)
    return arguments[0] if is_method and arguments[0] not in _OF_AN_EPISODE else None


def _writer_of(layer: object) -> Any:
    """Return the class of a layer that writes files. A new env's is set up to go on with those."""
    return next((x for x in type(layer).__mro__ if x.__name__ in ("Monitor", "RecordVideo")), None)


def _state_of(layer: object, doubts: list[str]) -> LayerState:
    if (writer := _writer_of(layer)) is None:
        return layers.state_of(layer, doubts)
    its_own = writer.__init__.__code__.co_names
    added = {k: x for k, x in layers.attributes_to_save(layer).items() if k not in its_own}
    return {"attributes": added, "is_part": True}


def _is_gymnasiums(layer: object) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


def _has_statistics(layer: object) -> bool:
    is_bare = type(layer).__name__ in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")
    return not (is_bare or _writer_of(layer) or layers.hook_of(layer))
