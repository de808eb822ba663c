"""The short path of an ordinary step: every worker gets one word, and answers with one."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from shmvec import _os
from shmvec._memory.channel import BACK_SOON, NUMBER, REPLY, REQUEST, STAY_HOME
from shmvec._os import yield_core
from shmvec._runners.base import LOOK_INTERVAL
from shmvec._runners.process import ProcessRunner
from shmvec._runners.spin import Spinner
from shmvec._runners.usage import Usage

_SOON = 150e-6  # Any policy in torch takes longer, and then its threads get the cores.
_LATE = 300e-6  # To see a reply this late, the trainer must have yielded to a busy process.
_SPIN_SECONDS = 10e-3  # Beyond this, a wake-up on the wrong core no longer matters.
_CROWDED_SPIN_SECONDS = 1e-3


class Lockstep:
    """It is made for the workers of one moment, and gives up on anything unusual.

    While the trainer is back soon, both sides spin. Under a policy, workers sleep, each on a core
    of its own. The trainer still spins, or one of torch's spinning threads would move onto its
    core. It wakes the worker on that core last, since that one takes the core from it.
    """

    def __init__(self, runners: Sequence[ProcessRunner], usage: Usage) -> None:
        self._usage = usage
        self.handles: list[Any] = [runner.handle for runner in runners]
        self._lines = [(x.words, x.semaphores.requests.post) for x in self.handles]
        self._replies = [(x.words, x.semaphores.replies.acquire, x) for x in self.handles]
        self._orders = {
            runner.home: [*self._lines[i + 1 :], *self._lines[: i + 1]]
            for i, runner in enumerate(runners)
            if runner.home is not None
        }
        self._home_flag = STAY_HOME if self._orders else 0
        self._is_crowded = len(runners) > _os.usable_cores()
        self._patience = _CROWDED_SPIN_SECONDS if self._is_crowded else _SPIN_SECONDS
        self._spinner = Spinner()
        self._spin_until = 0.0
        self._posted_at = 0.0
        self._returned_at = 0.0

    def post(self, word: int) -> None:
        self._posted_at = now = perf_counter()
        lines = self._lines
        if now < self._spinner.resumes_at:
            self._spin_until = 0.0
            self._spinner.last_rested = word // NUMBER
            word |= self._home_flag
        elif now - self._returned_at < _SOON:
            self._spin_until = now + self._patience
            word |= BACK_SOON | self._home_flag
        else:
            self._spin_until = 0.0 if self._is_crowded else now + self._patience
            word |= self._home_flag
            lines = self._orders.get(_os.current_core(), lines)
        for words, post in lines:
            words[REQUEST] = word
            post()

    def wait(self, number: int) -> bool:
        """Whether all replied soon, with nothing to report. If not, their replies are untouched."""
        spin_until = self._spin_until
        for words, take, handle in self._replies:
            while spin_until and words[REPLY] < number:
                yield_core()
                if words[REPLY] < number and perf_counter() > spin_until:
                    break
            try:
                if words[REPLY] == number:
                    take(0)
                    continue
            except _os.Busy:
                pass
            if not self._sleep_for(handle, number):
                self._usage.waited += perf_counter() - self._posted_at
                return False
        self._returned_at = now = perf_counter()
        self._usage.waited += now - self._posted_at
        if spin_until and now - self._posted_at > _CROWDED_SPIN_SECONDS:
            last_reply = max([handle.counters.idle_since[0] for handle in self.handles])
            if now > spin_until or now - last_reply > _LATE:
                self._spinner.miss(now, number // NUMBER)
        return True

    def _sleep_for(self, handle: Any, number: int) -> bool:
        replies, start = handle.semaphores.replies, perf_counter()
        while (
            handle.words[REPLY] <= number and (left := start + LOOK_INTERVAL - perf_counter()) > 0
        ):
            if replies.wait(left) and handle.words[REPLY] >= number:
                if handle.words[REPLY] == number:
                    return True
                replies.post()
        for earlier in self.handles[: self.handles.index(handle)]:
            earlier.semaphores.replies.post()
        if self._spin_until and handle.words[REPLY] < number:
            self._spinner.miss(perf_counter(), number // NUMBER)
        return False

    def note_return(self) -> None:
        """The step has ended by the long path."""
        self._returned_at = perf_counter()
