"""The trainer's handle on one worker: its block of envs, its process, and the job in flight."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import secrets
from time import monotonic

from shmvec._engine.job import Job
from shmvec._engine.launch import Launcher, Process
from shmvec._transport import system
from shmvec._transport.channel import (
    CHOSEN_COUNT,
    CLOSING,
    HAS_MESSAGE,
    REPLY,
    REPLY_BYTES,
    REQUEST,
    REQUEST_BYTES,
    SEQUENCE,
    SOME_ENVS,
    Channel,
    semaphore_names,
)
from shmvec._transport.messages import Phase, Report, Request
from shmvec._transport.tape import TAPE_BYTES

_CLOSE_PATIENCE = 3.0  # For a worker's first slow call. Later ones get _CLOSE_HASTE.
_CLOSE_HASTE = 0.4
_CLOSE_LIMIT = 6.0


class Worker:
    """It outlasts its processes: a restart launches the same Worker again."""

    channel: Channel
    process: Process

    def __init__(self, envs: range) -> None:
        self.envs = envs
        self.job: Job | None = None
        self.queue: collections.deque[Job] = collections.deque()
        self.running = False
        self.launches = 0
        self.sequence = 0
        self.tape_fd: int | None = None
        self.memory = 0  # The most that was seen.
        self._resources = contextlib.ExitStack()

    def launch(self, launcher: Launcher, ring_fd: int, *, with_tape: bool) -> None:
        self._resources.close()
        token, self.memory = secrets.token_hex(5), 0
        channel = Channel(self._own_file(), len(self.envs))
        if self.launches:
            channel.take_over_counters(self.channel)
        self.channel, self.words = channel, channel.words
        self._resources.callback(setattr, channel, "fd", -1)  # Its number may go to another file.
        self.log_fd = self._own_file()
        files = [ring_fd, self.log_fd]
        if with_tape:
            self.tape_fd = self._own_file()
            os.ftruncate(self.tape_fd, TAPE_BYTES * len(self.envs))
            files.append(self.tape_fd)
        for name in semaphore_names(token):  # The worker unlinks them as it starts, if it starts.
            self._resources.callback(system.unlink_semaphore, name)
        self.requests, self.replies = (
            system.Semaphore(x, create=True) for x in semaphore_names(token)
        )
        self.oom_kills = system.out_of_memory_kills()
        self.process = launcher.launch(token, channel, files)
        self.running = True
        self.launches += 1

    def _own_file(self) -> int:
        fd = system.anonymous_file()
        self._resources.callback(os.close, fd)
        return fd

    def post(self, job: Job, flags: int = 0) -> None:
        """Send a job that is for the whole block and has no payload."""
        self.sequence = sequence = self.sequence + SEQUENCE
        self.job = job
        self.words[REQUEST] = sequence | job.word | flags
        self.requests.post()

    def send(self, job: Job, request: Request | None = None, flags: int = 0) -> None:
        self.sequence += SEQUENCE
        self.job = job
        if job.envs is not None:
            for i, env in enumerate(job.envs):
                self.channel.chosen[i] = env - self.envs.start
            self.words[CHOSEN_COUNT] = len(job.envs)
            flags |= SOME_ENVS
        if request or job.payload:
            self.channel.write(
                REQUEST_BYTES, dataclasses.replace(request or Request(), payload=job.payload)
            )
            flags |= HAS_MESSAGE
        self.words[REQUEST] = self.sequence | job.word | flags
        self.requests.post()

    @property
    def was_posted(self) -> bool:
        """False if a Ctrl-C came between noting a job and sending it."""
        return bool(self.words[REQUEST] >= self.sequence)

    @property
    def has_replied(self) -> bool:
        return bool(self.words[REPLY] >= self.sequence)

    def report(self) -> Report:
        report: Report = self.channel.read(REPLY_BYTES)
        return report

    def kill(self) -> None:
        """End the process and wait until it is gone, so that it can't write to the ring."""
        if self.running:
            self.process.kill()
            self.process.join(10)
            self.running = False

    def release(self) -> None:
        self._resources.close()


def stop(workers: list[Worker], limit: float | None = None) -> list[int]:
    """Have workers close their envs and end. Return the envs whose `close()` didn't finish."""
    workers = [worker for worker in workers if worker.running]
    start = monotonic()
    try:
        watched = [_Closing(worker, start) for worker in workers]
        limit = _CLOSE_LIMIT if limit is None else limit
        if not system.poll(lambda: all([closing.advance() for closing in watched]), limit):
            for worker in workers:
                worker.process.terminate()
            system.poll(lambda: not any(worker.process.is_alive() for worker in workers), 0.2)
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.kill()
    return [env for closing in watched for env in sorted(closing.cut_short)]


class _Closing:
    """One worker's way out. A slow call is nudged, so the envs after it still get closed."""

    def __init__(self, worker: Worker, start: float) -> None:
        self._worker, self._start = worker, start
        self._nudged: tuple[float, float] | None = None  # Which call, and when.
        self.cut_short: set[int] = set()
        worker.words[CLOSING] = 1
        worker.post(Job(Phase.CLOSE))

    def advance(self) -> bool:
        worker, now = self._worker, monotonic()
        if not worker.process.is_alive():
            return True
        k, phase, since = worker.channel.activity() or (0, None, self._start)
        if self._nudged is not None and self._nudged[0] == since:
            if now - self._nudged[1] > _CLOSE_HASTE:  # Stuck in C, or stopped.
                worker.process.kill()
                self.cut_short.update(worker.envs[k if phase is Phase.CLOSE else 0 :])
        elif now - max(since, self._start) > self._patience(phase):
            self._nudged = since, now
            worker.process.signal(system.NUDGE)
            if phase is Phase.CLOSE:
                self.cut_short.add(worker.envs[k])
        return False

    def _patience(self, phase: Phase | None) -> float:
        if self.cut_short or phase is Phase.START:
            return _CLOSE_HASTE
        return _CLOSE_PATIENCE if phase in (Phase.CLOSE, None) else 1.0
