"""The trainer's handle on one worker process, with all that the two of them share."""

from __future__ import annotations

from shmvec import _os
from shmvec._wire.channel import (
    CHOSEN_COUNT,
    HAS_MESSAGE,
    REQUEST,
    REQUEST_BYTES,
    SOME_ENVS,
    Channel,
)
from shmvec._wire.counters import Activity
from shmvec._wire.jobs import Job
from shmvec._wire.messages import Request
from shmvec._wire.tape import make_tapes


class WorkerHandle:
    """Owns a worker process, and the files and semaphores that it shares with the trainer.

    The handle exists before the process starts, so an interrupt can't leave a process unowned.
    """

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
        """The highest memory use that was seen, in bytes."""
        self.has_envs = False
        """Whether the worker has built its envs, so that a shutdown must close them or warn."""
        self.failed_envs: set[int] = set()
        """The envs that raised an exception in the latest job."""

    def start(self, launcher: _os.Launcher, ring: _os.SharedFile, timeout: float | None) -> None:
        # Start the template first, since it removes the semaphores' names if the trainer is killed.
        launcher.prepare(timeout)
        self.semaphores.open(create=True)
        files = [self.channel.file, ring, self.stacks, self.output_file, *filter(None, [self.tape])]
        self.process.start(launcher, self.semaphores.token, files, timeout)

    def write(self, job: Job, request: Request | None) -> None:
        """Put a job in the channel. The caller then posts the semaphore to wake the worker."""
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
