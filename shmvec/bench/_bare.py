"""A yardstick: the least work that stepping envs together in worker processes can take in Python.

It has one worker per core, shared arrays, and two semaphores per worker. It has no checks, infos,
final observations or timeouts, and it takes only spaces that are one array.
"""

from __future__ import annotations

import itertools
import mmap
import multiprocessing
import signal
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmvec import _os
from shmvec._types import Array, Factory

_LINE = 16  # The words between two counters, so that they share no cache line.
_SPINS = 2000


def _shared(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size), dtype).reshape(shape)


class BareLoop:
    def __init__(self, factory: Factory, count: int, *, spin: bool) -> None:
        """With `spin`, workers stay awake between steps. That pays unless a policy needs cores."""
        probe = factory()
        seen, self.action_space = probe.observation_space, probe.action_space
        probe.close()
        if seen.shape is None or self.action_space.shape is None:
            raise TypeError("the bare loop takes only spaces that are one array")
        self.num_envs = count
        self._obs = _shared((count, *seen.shape), seen.dtype)
        self._actions = _shared((count, *self.action_space.shape), self.action_space.dtype)
        self._rewards = _shared((count,), np.float64)
        self._dones = _shared((count,), np.bool_)
        self._turn = 0
        context, cores = multiprocessing.get_context("fork"), _os.affinity()
        blocks = np.array_split(range(count), min(_os.usable_cores(), count))
        self._words = _shared((_LINE * (len(blocks) + 1),), np.int64).data
        self._lines = []
        self._processes = []
        for i, rows in enumerate(blocks):
            line = _LINE * (i + 1), context.Semaphore(0), context.Semaphore(0)
            home = cores[i : i + 1] if len(blocks) == len(cores) else []
            arguments = factory, slice(rows[0], rows[-1] + 1), home, _SPINS * spin, *line
            self._lines.append(line)
            self._processes.append(context.Process(target=self._work, args=arguments, daemon=True))
            self._processes[-1].start()

    def _work(
        self,
        factory: Factory,
        rows: slice,
        home: list[int],
        spins: int,
        word: int,
        *semaphores: Any,
    ) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _os.set_affinity(home)
        request, reply = semaphores
        obs, actions, words = self._obs[rows], self._actions[rows], self._words
        rewards, dones = self._rewards[rows].data, self._dones[rows].data
        envs = [factory() for _ in obs]
        for env in envs:
            env.reset()
        while True:
            for _ in itertools.repeat(None, spins):
                if words[0] != words[word]:
                    break
                _os.yield_core()
            request.acquire()
            batch = actions.copy()
            for k, env in enumerate(envs):
                seen, rewards[k], terminated, truncated, _ = env.step(batch[k])
                dones[k] = done = terminated or truncated
                obs[k] = env.reset()[0] if done else seen
            words[word] += 1
            reply.release()

    def step(self, actions: object) -> tuple[Any, ...]:
        self._actions[...] = actions
        self._words[0] = self._turn = turn = self._turn + 1
        here = _os.current_core() % len(self._lines)
        for _, request, _ in self._lines[here + 1 :] + self._lines[: here + 1]:
            request.release()
        for (word, _, reply), process in zip(self._lines, self._processes):  # noqa: B905
            for spins in itertools.count(1):
                if self._words[word] >= turn:
                    break
                if not spins % _SPINS and not process.is_alive():
                    raise RuntimeError("a worker of the bare loop has ended")
                _os.yield_core()
            reply.acquire()
        return self._obs.copy(), self._rewards.copy(), self._dones.copy()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
