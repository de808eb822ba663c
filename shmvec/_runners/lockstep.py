"""The short path of an ordinary step: every worker gets one word, and answers with one."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from shmvec import _os
from shmvec._memory.channel import BACK_SOON, CORE, NUMBER, REPLY, REQUEST, STAY_HOME
from shmvec._memory.counters import Phase
from shmvec._os import yield_core
from shmvec._runners.base import LOOK_INTERVAL
from shmvec._runners.process import ProcessRunner
from shmvec._runners.worker import WORKER_SPIN_SECONDS

_SOON = 150e-6  # A trainer that is back this soon has run no policy in torch.
_LATE = 300e-6  # Whoever sees a word this late must have yielded to a busy thread.
_SPIN_SECONDS = 10e-3  # Beyond this, a wake-up on the wrong core no longer matters.
_CROWDED_SPIN_SECONDS = 1e-3
_SLOW_STEPS = 3
_SHORTEST_REST, _LONGEST_REST = 0.05, 10.0
_MISSES = 4


class Lockstep:
    """It is made for the workers of one moment, and gives up on anything unusual.

    Waking a core that has gone idle is slow, and leaves it with cold caches. So the trainer spins
    while it waits, and workers spin while a quick policy runs. The exception is the worker on the
    trainer's own core, which sleeps meanwhile. It is woken last, as it takes that core.
    """

    def __init__(
        self, runners: Sequence[ProcessRunner], usage: Usage, idle_threads: _os.IdleThreads
    ) -> None:
        self._idle_threads = idle_threads
        self._usage = usage
        self.handles: list[Any] = [runner.handle for runner in runners]
        self._lines = [(x.words, x.semaphores.requests.post) for x in self.handles]
        self._replies = [(x.words, x.semaphores.replies.acquire, x) for x in self.handles]
        self._orders = {
            runner.home: [*self._lines[i + 1 :], *self._lines[: i + 1]]
            for i, runner in enumerate(runners)
            if runner.home is not None
        }
        self._slow_steps = 0
        if self._orders:
            self._choose_cores(is_resting=False)
        self._is_crowded = len(runners) > _os.usable_cores()
        self._patience = _CROWDED_SPIN_SECONDS if self._is_crowded else _SPIN_SECONDS
        self._spinner = Spinner()
        self._workers_spinner = Spinner()
        self._spin_until = 0.0
        self._posted_at = 0.0
        self._returned_at = 0.0

    def post(self, word: int) -> None:
        self._posted_at = now = perf_counter()
        away = now - self._returned_at
        is_resting = now < self._spinner.resumes_at
        if is_resting:
            self._spinner.last_rested = word // NUMBER
        if self._orders:
            word |= STAY_HOME
            if self._slow_steps:
                self._choose_cores(is_resting=is_resting)
        if away < _SOON and not is_resting:
            self._spin_until = now + self._patience
            _wake(self._lines, word | BACK_SOON, 0)
            return
        spins = not (is_resting or self._is_crowded)
        self._spin_until = now + self._patience if spins else 0.0
        lines = self._orders.get(_os.current_core(), self._lines)
        is_quick = spins and away < WORKER_SPIN_SECONDS and self._idle_threads.cores_are_free
        stay_awake = BACK_SOON if is_quick and now > self._workers_spinner.resumes_at else 0
        if not stay_awake:
            self._workers_spinner.last_rested = word // NUMBER
        self._idle_threads.park(now, _wake, lines, word, stay_awake)

    def _choose_cores(self, *, is_resting: bool) -> None:
        """Beside another job, whoever is woken on a busy core waits there for a whole time slice.

        If that has made steps take longer than the envs would take one after another, all workers
        follow the trainer to its core, which then passes from one to the next without a gap. They
        go back to their own cores when spinning is next tried.
        """
        if not is_resting:
            self._slow_steps = 0
        gathers = self._slow_steps >= _SLOW_STEPS
        for (words, _), home in zip(self._lines, self._orders, strict=True):
            words[CORE] = _os.current_core() if gathers else home

    def _note_delay(self, now: float) -> None:
        work = sum([handle.counters.last_step_time(len(handle.envs)) for handle in self.handles])
        if now - self._posted_at > work + _LATE:
            self._slow_steps += 1
        elif self._slow_steps < _SLOW_STEPS:
            self._slow_steps //= 2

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
            if max([x.counters.last_step_began() for x in self.handles]) > self._posted_at + _LATE:
                self._workers_spinner.miss(now, number // NUMBER)
        elif not spin_until and self._orders:
            self._note_delay(now)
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


def _wake(lines: Sequence[Any], word: int, flag_for_all_but_the_last: int) -> None:
    last = lines[-1][0]
    for words, post in lines:
        words[REQUEST] = word if words is last else word | flag_for_all_but_the_last
        post()


class Spinner:
    """A sleep and a wake-up cost tens of microseconds, so short waits are better spent awake.

    Whoever spins yields on every turn, and so never keeps a core from a process that has work. But
    beside a busy process each yield loses a whole time slice. So a few misses close together end
    the spinning for a while, which is longer each time that they come straight back. A wait that
    goes well costs nothing here.
    """

    def __init__(self) -> None:
        self.resumes_at = 0.0
        """Spinning pays if this time has passed."""
        self.last_rested = 0
        """The latest wait that didn't spin."""
        self._rest = _SHORTEST_REST
        self._misses = 0
        self._last_miss = 0

    def miss(self, now: float, wait: int) -> None:
        """`wait` is the number of this one among all."""
        self._misses = self._misses + 1 if wait - self._last_miss <= _MISSES else 1
        self._last_miss = wait
        if self._misses == _MISSES:
            came_straight_back = wait - self.last_rested <= _MISSES * _MISSES
            self._rest = (
                min(self._rest * 4, _LONGEST_REST) if came_straight_back else _SHORTEST_REST
            )
            self._misses = 0
            self.resumes_at = now + self._rest


class Usage:
    """How long the trainer has waited for its envs since their first reset."""

    __slots__ = ("began", "phases", "waited")

    def __init__(self) -> None:
        self.began: float | None = None
        self.waited = 0.0
        self.phases: set[Phase] = set()
        """The kinds of job that have been sent, apart from steps on the short path."""

    @property
    def seconds(self) -> float:
        return 0.0 if self.began is None else perf_counter() - self.began

    def note(self, phase: Phase) -> None:
        self.phases.add(phase)
        if phase is Phase.RESET:
            self.begin()

    def begin(self) -> None:
        if self.began is None:
            self.waited = 0.0
            self.began = perf_counter()
