"""`learn_or_resume`: SB3's `learn`, saved from time to time and taken up again by the same script.

A training is saved and loaded only between an update and the next `collect_rollouts`, where
nothing is half done. A resumed run starts as any other does, and at the first such point
everything is replaced by what was saved.
"""

from __future__ import annotations

import contextlib
import numbers
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn

from shmvec._engine import caller, shield_workers
from shmvec.sb3._lookahead import Lookahead, LooksAhead
from shmvec.sb3._training_file import TrainingFile
from shmvec.sb3._training_state import TrainingState

_SIGNALS = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGUSR1")]


def learn_or_resume(
    model: BaseAlgorithm,
    total_timesteps: int,
    path: str | os.PathLike[str],
    every: float = 600,
    **learn_keywords: Any,
) -> bool:
    """Train as `model.learn` does, or go on from the file at `path` if there is one.

    A run that was cut ends with the same weights as one that wasn't. On SIGTERM or SIGUSR1 it
    finishes the current update, saves, and returns. Like any pickle, the file must be trusted.

    Args:
        model: An SB3 model with its env, made in the same way in every run.
        total_timesteps: The steps of all runs together. A later run may ask for more.
        path: The file. It is replaced only by a whole new one.
        every: Seconds between two saves.
        **learn_keywords: Further arguments of `learn`, such as `callback`.

    Returns:
        True if the training has finished, and False if a signal has cut it short.

    Raises:
        CheckpointError: The file is damaged, or is from another model or env. It is left as it is.
    """
    _check_arguments(model, total_timesteps, every, learn_keywords)
    file = TrainingFile(Path(path))
    state = TrainingState(model, learn_keywords.get("callback"))
    run = _Run(model, state, file, every)
    with _noting_signals(run.signals):
        return run.train(total_timesteps, learn_keywords)


def _check_arguments(model: Any, total: Any, every: Any, keywords: dict[str, Any]) -> None:
    if not isinstance(model, BaseAlgorithm) or not hasattr(model, "collect_rollouts"):
        raise TypeError(f"expected an on-policy or off-policy SB3 model, not {model!r:.80}")
    if type(model.policy).__module__.startswith("sbx."):
        raise TypeError("learn_or_resume saves torch's state, and SBX keeps its state in JAX")
    if model.env is None:
        raise ValueError("the model has no env to learn from")
    if not isinstance(total, numbers.Real) or not float(total) > 0:
        raise ValueError(f"total_timesteps must be a positive number, not {total!r}")
    if not isinstance(every, numbers.Real) or not float(every) >= 0:
        raise ValueError(f"every must be a number of seconds, not {every!r}")
    if "reset_num_timesteps" in keywords:
        raise TypeError("learn_or_resume counts the steps itself, so it has no reset_num_timesteps")


class _Run:
    """One program's share of a training."""

    def __init__(self, model: Any, state: TrainingState, file: TrainingFile, every: float) -> None:
        self.signals: list[int] = []
        self._model = model
        self._state = state
        self._file = file
        self._every = every
        self._due_at = time.monotonic() + every
        self._ahead = Lookahead(must_hold=self._is_due)
        self._must_load = False
        self._was_cut = False
        self._was_stopped = False  # A callback has ended the training.

    def train(self, total: int, keywords: dict[str, Any]) -> bool:
        model, steps_before = self._model, self._model.num_timesteps
        if (header := self._file.read_header()) is not None:
            self._state.check(header["facts"], self._file.path)
            if header["steps"] >= total or header["stopped_short_of"] == total:
                self._state.load(self._file, goes_on=False)
                return True
            self._must_load = True
            model.num_timesteps = header["steps"]
        self._file.check_writable()
        try:
            with self._hooked():
                left = total - model.num_timesteps
                model.learn(left, reset_num_timesteps=not model.num_timesteps, **keywords)
        finally:
            if self._must_load:  # It never came to that, or loading has failed.
                model.num_timesteps = steps_before
        if not self._was_cut:
            self._save(stopped_short_of=total if self._was_stopped else None)
        return not self._was_cut

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        """Put `_collect` before the model's `collect_rollouts`, out of sight of `model.save`."""
        model = self._model
        collect = model.collect_rollouts
        hooks: dict[str, Any] = {
            "collect_rollouts": lambda *args, **kwargs: self._collect(collect, args, kwargs),
            "_excluded_save_params": lambda own=model._excluded_save_params: [*own(), *hooks],
        }
        if isinstance(model, LooksAhead):
            hooks["_lookahead"] = self._ahead
        hidden = {name: vars(model)[name] for name in hooks.keys() & vars(model).keys()}
        vars(model).update(hooks)
        try:
            yield
        finally:
            for name in hooks:
                vars(model).pop(name, None)
            vars(model).update(hidden)

    def _collect(self, collect: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._must_load:
            self._ahead.plan = self._state.load(self._file, goes_on=True)
            self._must_load = False
        elif self._is_due() and not self._ahead.is_sent:
            self._was_cut = bool(self.signals)
            self._save_midway()
        if self._was_cut:
            is_off_policy = isinstance(self._model, OffPolicyAlgorithm)
            return RolloutReturn(0, 0, continue_training=False) if is_off_policy else False
        result = collect(*args, **kwargs)
        self._was_stopped = not getattr(result, "continue_training", result)
        return result

    def _is_due(self) -> bool:
        return bool(self.signals) or time.monotonic() >= self._due_at

    def _save_midway(self) -> None:
        try:
            self._save()
        except OSError as error:
            if self._was_cut:
                raise
            warnings.warn(
                f"the training goes on, but could not be saved to {self._file.path}: {error}. "
                "An earlier save there is still good.",
                stacklevel=caller()[1],
            )
        self._due_at = time.monotonic() + self._every

    def _save(self, stopped_short_of: int | None = None) -> None:
        header = {
            "facts": self._state.facts(),
            "steps": self._model.num_timesteps,
            "stopped_short_of": stopped_short_of,
        }
        with self._file.replacing(header) as archive:
            self._state.save(archive, self._ahead.plan, is_midstep=self._was_stopped)


@contextlib.contextmanager
def _noting_signals(received: list[int]) -> Iterator[None]:
    """A handler that the program had for a signal is called afterwards, when the save is done."""
    if threading.current_thread() is not threading.main_thread():
        message = "only the main thread gets signals, so this training is saved only by the clock"
        warnings.warn(message, stacklevel=caller()[1])
        yield
        return
    before = {x: signal.signal(x, lambda number, _: received.append(number)) for x in _SIGNALS}
    try:
        shield_workers()
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    for number, handler in before.items():
        if number in received and callable(handler):
            handler(number, None)
