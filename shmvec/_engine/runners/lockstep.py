"""The short path of an ordinary step: each worker gets one word, and answers with one word."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter

from shmvec import _os
from shmvec._engine.runners.base import LOOK_INTERVAL
from shmvec._engine.runners.handle import WorkerHandle
from shmvec._engine.runners.process import ProcessRunner
from shmvec._os import yield_core
from shmvec._wire.channel import BACK_SOON, CORE, NUMBER, REPLY, REQUEST, STAY_HOME
from shmvec._wire.counters import Phase
from shmvec._worker.main import WORKER_SPIN_SECONDS

# A trainer that steps again within this many seconds can't have run a torch policy meanwhile.
_SOON = 150e-6
# A spinning process that sees a word this many seconds late has lost its core to a busy thread.
_LATE = 300e-6
_SPIN_SECONDS = 10e-3  # After a wait this long, the cost of sleeping and waking no longer matters.
_CROWDED_SPIN_SECONDS = 1e-3
_MOST_LOST = 5e-3  # Workers gather on one core once being apart has cost this many seconds.
_SHORTEST_REST, _LONGEST_REST = 0.05, 10.0
_MISSES = 4
_CLOSE_TOGETHER, _STRAIGHT_AFTER = 8, 128  # These count waits.


class Lockstep:
    """Steps a fixed set of workers together, and leaves anything unusual to the scheduler.

    Waking a core that has gone idle is slow, and its caches are cold. So the trainer spins while it
    waits for the workers, and the workers spin while a quick policy runs. The worker on the
    trainer's own core is the exception: it sleeps while the policy runs, and it is woken last,
    because it takes the core away from the trainer.
    """

    def __init__(
        self, runners: Sequence[ProcessRunner], usage: Usage, idle_threads: _os.IdleThreads
    ) -> None:
        self._idle_threads = idle_threads
        self._usage = usage
        self.handles = [runner.handle for runner in runners if runner.handle is not None]
        self._requests = [(x.words, x.semaphores.requests.post) for x in self.handles]
        self._replies = [(x.words, x.semaphores.replies.acquire, x) for x in self.handles]
        # For each core that the trainer may be on, an order that wakes that core's worker last.
        self._wake_orders = {
            runner.home: [*self._requests[i + 1 :], *self._requests[: i + 1]]
            for i, runner in enumerate(runners)
            if runner.home is not None
        }
        self._lost = 0.0
        if self._wake_orders:
            self._choose_cores(is_resting=False)
        self._is_crowded = len(runners) > _os.usable_cores()
        self._patience = _CROWDED_SPIN_SECONDS if self._is_crowded else _SPIN_SECONDS
        self._spinner = Spinner()
        self._workers_spinner = Spinner()
        self._spin_until = 0.0
        self._posted_at = 0.0
        self._returned_at = 0.0

    def post(self, word: int) -> None:
        """Send the request word to every worker, and decide who spins until the next word."""
        self._posted_at = now = perf_counter()
        policy_seconds = now - self._returned_at
        is_resting = now < self._spinner.resumes_at
        if is_resting:
            self._spinner.last_rested = word // NUMBER
        if self._wake_orders:
            word |= STAY_HOME
            if self._lost >= _MOST_LOST:
                self._choose_cores(is_resting=is_resting)
        if policy_seconds < _SOON and not is_resting:
            self._spin_until = now + self._patience
            _wake(self._requests, word | BACK_SOON, 0)
            return
        spins = not (is_resting or self._is_crowded)
        self._spin_until = now + self._patience if spins else 0.0
        requests = self._wake_orders.get(_os.current_core(), self._requests)
        is_quick = (
            spins and policy_seconds < WORKER_SPIN_SECONDS and self._idle_threads.cores_are_free
        )
        stay_awake = BACK_SOON if is_quick and now > self._workers_spinner.resumes_at else 0
        if not stay_awake:
            self._workers_spinner.last_rested = word // NUMBER
        self._idle_threads.park(now, _wake, requests, word, stay_awake)

    def _choose_cores(self, *, is_resting: bool) -> None:
        """Tell each worker which core to run on: its own, or the trainer's.

        When another program keeps a core busy, a worker that wakes there waits for a whole time
        slice. If steps have become slower than running the envs one after another, all workers move
        to the trainer's core and take turns on it. They return to their own cores when spinning
        resumes.
        """
        if not is_resting:
            self._lost = 0.0
        gathers = self._lost >= _MOST_LOST
        for (words, _), home in zip(self._requests, self._wake_orders, strict=True):
            words[CORE] = _os.current_core() if gathers else home

    def _count_lost_time(self, now: float) -> None:
        """Add how much longer this step took than the envs would have taken one after another."""
        if self._lost < _MOST_LOST:
            work = sum([x.counters.last_step_time(len(x.envs)) for x in self.handles])
            self._lost = max(self._lost + now - self._posted_at - work - _LATE, 0.0)

    def wait(self, number: int) -> bool:
        """Return True if every worker replied promptly and sent no message.

        Otherwise every reply is left unconsumed, so that the scheduler can poll for it.
        """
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
        elif not spin_until and self._wake_orders:
            self._count_lost_time(now)
        return True

    def _sleep_for(self, handle: WorkerHandle, number: int) -> bool:
        """Sleep until one worker replies. On a message or a delay, undo `wait` and return False."""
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
        """Record the end of a step that the scheduler had to finish, after `wait` gave up."""
        self._returned_at = perf_counter()


def _wake(
    requests: Sequence[tuple[memoryview, Callable[[], object]]],
    word: int,
    flag_for_all_but_the_last: int,
) -> None:
    """Write the request word to each worker's channel and post its semaphore, in order."""
    last = requests[-1][0]
    for words, post in requests:
        words[REQUEST] = word if words is last else word | flag_for_all_but_the_last
        post()


class Spinner:
    """Decides when to stop spinning for a while, because other processes need the cores.

    Sleeping and waking cost tens of microseconds, so a short wait is better spent spinning. A
    spinning process yields on every turn, so it never keeps a core from a process that has work.
    But beside a busy process, each yield loses a whole time slice. Such a wait is a *miss*. A few
    misses close together start a rest from spinning, and the rest grows longer each time that the
    misses return straight after it. A wait that goes well never calls this class.
    """

    def __init__(self) -> None:
        self.resumes_at = 0.0
        """The time at which the current rest ends, and spinning is allowed again."""
        self.last_rested = 0
        """The number of the latest wait that didn't spin."""
        self._rest = _SHORTEST_REST
        self._misses = 0
        self._last_miss = 0

    def miss(self, now: float, wait: int) -> None:
        """Record that spinning didn't pay in the wait with the serial number `wait`."""
        self._misses = self._misses + 1 if wait - self._last_miss <= _CLOSE_TOGETHER else 1
        self._last_miss = wait
        if self._misses == _MISSES:
            came_straight_back = wait - self.last_rested <= _STRAIGHT_AFTER
            self._rest = (
                min(self._rest * 4, _LONGEST_REST) if came_straight_back else _SHORTEST_REST
            )
            self._misses = 0
            self.resumes_at = now + self._rest


class Usage:
    """How long the trainer has waited for its envs since their first reset."""

    __slots__ = ("began", "has_overlapped", "phases", "waited")

    def __init__(self) -> None:
        self.began: float | None = None
        self.waited = 0.0
        self.has_overlapped = False
        """Whether a rollout has run while the trainer did something else."""
        self.phases: set[Phase] = set()
        """The kinds of job that have been sent, apart from steps on the short path."""

    @property
    def seconds(self) -> float:
        return 0.0 if self.began is None else perf_counter() - self.began

    def note(self, phase: Phase) -> None:
        """Record that a job of this kind was sent. The first reset starts the clock."""
        self.phases.add(phase)
        if phase is Phase.RESET:
            self.begin()

    def begin(self) -> None:
        if self.began is None:
            self.waited = 0.0
            self.began = perf_counter()
