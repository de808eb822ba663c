"""The machine's speed limit: the same envs, stepped by loops that never communicate."""

from __future__ import annotations

import itertools
import multiprocessing
import pickle
import signal
import time
from multiprocessing.connection import Connection

import cloudpickle

from shmvec import _os
from shmvec._types import Factory


class Limit:
    """Runs one loop per core, or one loop per env if the envs mostly wait."""

    def __init__(self, factory: Factory, num_envs: int) -> None:
        self._factory, self._num_envs = cloudpickle.dumps(factory), num_envs
        self._start(min(_os.usable_cores(), num_envs))
        busy = max(cpu for _, cpu in self._run(0.2))
        if busy < 0.5 and num_envs > len(self._lines):
            self.close()
            self._start(num_envs)

    def _start(self, loops: int) -> None:
        context, cores = multiprocessing.get_context("spawn"), _os.affinity()
        self._lines: list[Connection] = []
        self._processes = []
        for i in range(loops):
            ours, theirs = context.Pipe()
            count = len(range(i, self._num_envs, loops))
            core = cores[i : i + 1] if loops == len(cores) else []
            process = context.Process(target=_loop, args=(theirs, self._factory, count, core))
            process.start()
            theirs.close()
            self._lines.append(ours)
            self._processes.append(process)
        self._run(0.01)

    def _run(self, seconds: float) -> list[tuple[float, float]]:
        """Run all loops. Return each one's steps per second, and its use of a core (0 to 1)."""
        for line in self._lines:
            line.send(seconds)
        return [line.recv() for line in self._lines]

    def rate(self, seconds: float) -> float:
        return sum(rate for rate, _ in self._run(seconds))

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def _loop(line: Connection, factory: bytes, count: int, core: list[int]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _os.set_affinity(core)
    envs = [pickle.loads(factory)() for _ in range(count)]
    for env in envs:
        env.reset()
    batches = itertools.cycle(
        [[(env, env.action_space.sample()) for env in envs] for _ in range(64)]
    )
    while True:
        try:
            seconds = line.recv()
        except (EOFError, OSError):
            return
        start, cpu = time.perf_counter(), time.process_time()
        for rounds, batch in enumerate(batches, 1):
            for env, action in batch:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
            if (elapsed := time.perf_counter() - start) >= seconds:
                line.send((rounds * count / elapsed, (time.process_time() - cpu) / elapsed))
                break
