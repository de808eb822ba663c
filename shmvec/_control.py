"""What every face that has an engine offers beside stepping."""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shmvec._engine import Engine, calls, checkpoints
from shmvec._report import Report, placement, report
from shmvec.errors import ShmVecError

Indices = int | Iterable[int] | None


def chosen(indices: Indices, count: int) -> Sequence[int]:
    if indices is None:
        return range(count)
    given: Any = [indices] if isinstance(indices, numbers.Integral) else indices
    envs = [operator.index(index) for index in given]
    for env in envs:
        if not -count <= env < count:
            raise IndexError(f"there is no env {env}: this vector env has {count}")
    return [env % count for env in envs]


class Control:
    _engine: Engine
    _kind = "gymnasium"

    def _turn(self) -> threading.RLock:
        """The lock itself: an interrupt could leave it held by a context manager in Python."""
        if self._engine.turn._is_owned():  # type: ignore[attr-defined]
            raise ShmVecError(
                "this env is in the middle of another call. In a signal handler, only set a flag."
            )
        return self._engine.turn

    def _before_call(self, method: str) -> None:
        if self._engine.awaited is not None:
            pending = self._engine.awaited.label
            raise ShmVecError(f"wait for the pending {pending} before {method}()")

    def apply(
        self,
        function: Callable[..., Any],
        *columns: Iterable[Any],
        indices: Indices = None,
        keep: bool | str = False,
        **shared: Any,
    ) -> list[Any]:
        """Run `function(env, *its items)` where the envs are, in parallel, and list the results.

        Args:
            function: It gets what the factory returned, so the outermost wrapper.
            *columns: Each has one item for each chosen env.
            indices: The envs; by default all.
            keep: Repeat the call after a restart, on spares, in a replay, and before a checkpoint's
                attributes are loaded. In those envs it replaces the call that was last kept of the
                same function, or under the same name if this is a string.
            **shared: Keyword arguments that `function` gets in every env.
        """
        if not callable(function):
            raise TypeError(f"apply takes a function of an env, not {function!r}")
        envs = chosen(indices, self._engine.num_envs)
        lists = [_column(column, len(envs)) for column in columns]
        bound = functools.partial(function, **shared) if shared else function
        orders = [
            (env, (calls.apply, bound, *items)) for env, *items in zip(envs, *lists, strict=True)
        ]
        name = f"apply {keep if isinstance(keep, str) else _name_of(function)}" if keep else None
        with self._turn():
            self._before_call("apply")
            return self._engine.call_each(orders, name)

    def state_dict(self, *, allow_new_episodes: bool = False) -> dict[str, Any]:
        """A picklable checkpoint of the envs, their wrappers, generators and kept calls.

        Args:
            allow_new_episodes: An env that can't be saved exactly is a `CheckpointError`. With
                this, its episode is instead truncated at the first step after loading.
        """
        with self._turn():
            self._before_call("state_dict")
            return checkpoints.save(
                self._engine, pooled=self._kind == "pool", allow_new_episodes=allow_new_episodes
            )

    def load_state_dict(self, state: dict[str, Any]) -> Any:
        """Go on from a `state_dict()`, in place of a `reset()`, and return the observations.

        The number of workers may differ. A state that is foreign, damaged, or from other envs is a
        `CheckpointError`, and changes nothing. Like any pickle it runs code, so it must be trusted.
        """
        with self._turn():
            self._before_call("load_state_dict")
            return checkpoints.load(self._engine, state, pooled=self._kind == "pool")

    def stats(self) -> dict[str, list[dict[str, Any]]]:
        """Counters under "envs" and "workers": steps, times, restarts, memory and process ids."""
        return self._engine.stats()

    def report(self) -> Report:
        """Where the time has gone since the first reset, and the change that would help most."""
        return report(self._engine, self._kind)

    @property
    def processes(self) -> list[Any]:
        """The workers, with `pid`, `is_alive`, `exitcode`, `join`, `terminate` and `kill`."""
        return self._engine.processes

    def __repr__(self) -> str:
        try:
            return f"{type(self).__name__}({placement(self._engine)})"
        except (ShmVecError, AttributeError):  # Its constructor may have failed.
            return f"{type(self).__name__}(closed)"


def _column(column: Any, count: int) -> list[Any]:
    if isinstance(column, str | bytes | dict) or not isinstance(column, Iterable):
        raise TypeError(
            f"apply takes a list with an item for each env, not {column!r:.60}. To give all envs "
            "one value, pass it by keyword."
        )
    if isinstance(column, itertools.repeat):
        column = itertools.islice(column, count)
    if len(items := list(column)) != count:
        raise ValueError(f"apply needs an item for each of {count} envs, and has {len(items)}")
    return items


def _name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    if not hasattr(function, "__qualname__"):
        raise TypeError(f'{function!r:.60} has no name to be kept under: pass keep="a name"')
    name = f"{getattr(function, '__module__', '')}.{function.__qualname__}"
    if function.__name__ != "<lambda>":
        return name
    code = function.__code__
    return f"{name}:{code.co_firstlineno}:{code.co_names}:{code.co_consts}"
