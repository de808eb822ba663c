"""The trainer's handle on one worker process, with all that the two of them share."""

from __future__ import annotations

from shmvec import _os
from shmvec._memory.channel import (
    CHOSEN_COUNT,
    HAS_MESSAGE,
    REQUEST,
    REQUEST_BYTES,
    SOME_ENVS,
    Channel,
)
from shmvec._memory.counters import Activity
from shmvec._protocol.jobs import Job
from shmvec._protocol.messages import Request
from shmvec._replay.tape import make_tapes


class WorkerHandle:
    """It is made before the process, so there is no moment at which that has no owner."""

    def __init__(self, envs: range, *, taped: bool) -> None:
        _os.make_room_for_descriptors()
        self.envs = envs
        self.channel = Channel(_os.SharedFile(), len(envs))
        self.words = self.channel.words
        self.counters = self.channel.counters
        self.stacks = _os.SharedFile()
        self.output_file = _os.SharedFile()
        self.tape = make_tapes(len(envs)) if taped else None
        self.semaphores = _os.Semaphores()
        self.process = _os.Process(self.channel.file)
        self.oom_kills = _os.out_of_memory_kills()
        self.memory = 0
        """The most that was seen."""
        self.has_envs = False
        """Which a `close` has to account for."""
        self.failed_envs: set[int] = set()
        """Those that raised in the latest job."""

    def start(self, launcher: _os.Launcher, ring: _os.SharedFile, timeout: float | None) -> None:
        launcher.prepare(
            timeout
        )  # First, as a template removes the names if the trainer is killed.
        self.semaphores.open(create=True)
        files = [self.channel.file, ring, self.stacks, self.output_file, *filter(None, [self.tape])]
        self.process.start(launcher, self.semaphores.token, files, timeout)

    def write(self, job: Job, request: Request | None) -> None:
        flags = 0
        job.order.clear_output(self.output_file)
        if request is not None:
            self.channel.write(REQUEST_BYTES, request)
            flags = HAS_MESSAGE
        elif (envs := job.order.envs) is not None:
            for i, env in enumerate(envs):
                self.channel.chosen[i] = env
            self.words[CHOSEN_COUNT] = len(envs)
            flags = SOME_ENVS
        self.words[REQUEST] = job.number | job.word | flags

    def activity(self) -> Activity | None:
        return self.counters.activity(len(self.envs))

    def kill(self) -> None:
        """End the process and wait until it is gone, so that it can't write to the ring."""
        self.process.kill()
        self.process.join(10)
        self.semaphores.unlink()

    def release(self) -> None:
        for file in filter(None, [self.channel.file, self.stacks, self.output_file, self.tape]):
            file.close()
