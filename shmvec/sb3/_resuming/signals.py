"""Noting the signals that ask a job to stop, so that it can save first."""

from __future__ import annotations

import contextlib
import signal
import threading

from shmvec._engine import not_in_forks, shield_workers, warn
from shmvec._types import Function

_SIGNALS = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGUSR1", "SIGINT")]


class Signals:
    """A handler that the program had for a signal is called at the end, when the save is done."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._before: dict[int, Function | int] = {}
        self._undo = contextlib.ExitStack()

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in self.received:
            self.received.clear()
            raise KeyboardInterrupt  # The user won't wait for the save.
        self.received.append(number)

    def __enter__(self) -> Signals:
        if threading.current_thread() is not threading.main_thread():
            message = (
                "only the main thread gets signals, so this training is saved only by the clock"
            )
            warn(message)
            return self
        with contextlib.ExitStack() as undo:
            undo.enter_context(not_in_forks(self._note, self._before))
            for number in _SIGNALS:
                before = signal.getsignal(number) or signal.SIG_DFL
                if not (number == signal.SIGINT and before == signal.SIG_IGN):
                    self._before[number] = before
                    undo.callback(signal.signal, number, before)
                    signal.signal(number, self._note)
            shield_workers()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._undo.close()
        for number, handler in self._before.items():
            if error is None and number in self.received and callable(handler):
                handler(number, None)
