"""Kill, stop and hang workers at random moments, and check every row that comes back.

Meanwhile the trainer is interrupted, forks, and is called from a second thread.

python -m benchmarks.soak [--faults 1000] [--seed 0] [--pool]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import gc
import logging
import os
import random
import signal
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import psutil
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

import shmvec

ENVS, WIDTH = 6, 4096  # Rows so wide that a kill can land in the middle of one.


def row(env: int, episode: int, t: int, action: int) -> np.ndarray:
    """Return an observation that begins with these arguments, and can be recomputed from them."""
    rest = np.full(WIDTH - 4, (episode * 31 + t * 7 + env + action) % 2**31)
    return np.concatenate([[env, episode, t, action], rest])


def length(episode: int) -> int:
    return 3 + episode % 20


class Checkable(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 2**62, (WIDTH,), np.int64)
    action_space = gymnasium.spaces.Discrete(2**30)

    def __init__(self, index: int) -> None:
        self.index = index
        signal.signal(signal.SIGUSR1, lambda *_: time.sleep(1e6))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(2**50)), 0
        return row(self.index, self.episode, 0, 0), {}

    def step(self, action: int) -> Any:
        self.t += 1
        info = {"t": self.t, **({"text": str(action)} if action % 5 == 0 else {})}
        obs = row(self.index, self.episode, self.t, action)
        return obs, float(action), self.t == length(self.episode), False, info


class Checker:
    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._last: dict[int, np.ndarray] = {}
        self._episodes: set[int] = set()

    def begin(self, env: int, obs: np.ndarray) -> None:
        episode = int(obs[1])
        assert episode not in self._episodes, "a stale row, or a repeated seed"
        assert (obs == row(env, episode, 0, 0)).all(), "a torn first row"
        self._episodes.add(episode)
        self._last[env] = obs.copy()

    def check(self, env: int, action: int, i: int, result: tuple[Any, ...]) -> None:
        obs, reward, terminated, truncated = (column[i] for column in result[:4])
        last, done = self._last[env], terminated or truncated
        reached = result[4]["final_obs"][i] if done else obs
        info = result[4]["final_info"] if done else result[4]
        failed = "failure" in info and info["_failure"][i]
        self.counts["rows"] += 1
        if truncated:
            self.counts["lost episodes"] += 1
            assert failed and reward == 0 and (reached == last).all(), "not the last good row"
        else:
            episode, t = int(last[1]), int(last[2]) + 1
            assert (reached == row(env, episode, t, action)).all(), "a torn or stale row"
            assert reward == action and terminated == (t == length(episode))
            assert failed or (info["t"][i] == t and (action % 5 or info["text"][i] == str(action)))
        if done:
            self.begin(env, obs)
        else:
            self._last[env] = obs.copy()


def sabotage(env: Any, chance: random.Random, stop: threading.Event) -> None:
    faults = [signal.SIGKILL] * 3 + [signal.SIGSEGV, signal.SIGSTOP, signal.SIGUSR1]
    while not stop.wait(chance.uniform(0, 0.15)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(chance.choice(env.stats()["workers"])["pid"], chance.choice(faults))


def call_and_interrupt(env: Any, checker: Checker, stop: threading.Event) -> None:
    main = threading.main_thread().ident
    while not stop.wait(random.uniform(0, 0.004)):
        signal.pthread_kill(main, signal.SIGUSR2)
        if random.random() < 0.1:
            with contextlib.suppress(AlreadyPendingCallError, shmvec.WorkerDiedError, TimeoutError):
                right = env.get_attr("index") == tuple(range(ENVS))
                checker.counts["calls" if right else "wrong calls"] += 1


class InterruptError(BaseException):
    pass


def interrupt(_number: int, frame: Any) -> None:
    """Raise KeyboardInterrupt within `insist`, except where Python would only print it."""
    stack = [frame.f_code for frame, _ in traceback.walk_stack(frame)]
    in_shmvec = any(code.co_filename.startswith(os.path.dirname(shmvec.__file__)) for code in stack)
    in_finalizer = any(code.co_name == "__del__" or "weakref" in code.co_filename for code in stack)
    if insist.__code__ in stack and in_shmvec and not in_finalizer:
        raise InterruptError


def insist(checker: Checker, call: Callable[[], Any]) -> Any:
    while True:
        try:
            return call()
        except InterruptError:
            checker.counts["interrupts"] += 1


def fork(env: Any, obs: np.ndarray, checker: Checker) -> None:
    """Fork, and check that the child can't step the env or change the parent's observations."""
    before = obs.copy()
    if not (child := os.fork()):
        try:
            obs[:] = -1
            env.step(np.zeros(ENVS, int))
        except shmvec.ShmVecError:
            env.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and (obs == before).all(), "a fork got through"
    checker.counts["forks"] += 1


def run(faults: int, seed: int, pool: bool) -> collections.Counter[str]:
    fns = [functools.partial(Checkable, i) for i in range(ENVS)]
    options: Any = {"workers": 3, "autoreset_mode": "SameStep", "on_failure": "restart"}
    options.update(max_restarts=10**9, step_timeout=0.15, reset_timeout=0.15, start_timeout=2)
    checker, chance, stop = Checker(), np.random.default_rng(seed), threading.Event()
    with (
        shmvec.ShmEnvPool(fns, 2, **options) if pool else shmvec.ShmVectorEnv(fns, **options) as env
    ):
        sent: dict[int, int] = {}
        if pool:
            env.async_reset(seed)
        else:
            for i, obs in enumerate(env.reset(seed=seed)[0]):
                checker.begin(i, obs)
        threads = [
            threading.Thread(target=sabotage, args=(env, random.Random(seed), stop)),
            threading.Thread(target=call_and_interrupt, args=(env, checker, stop)),
        ]
        handler = signal.signal(signal.SIGUSR2, interrupt)
        try:
            for thread in threads:
                thread.start()
            while checker.counts["faults"] < faults:
                assert all(thread.is_alive() for thread in threads), "a thread has failed"
                for _ in range(20):
                    obs = (_pool_turn if pool else _turn)(env, checker, chance, sent)
                if chance.random() < 0.3 or not checker.counts["forks"]:
                    fork(env, obs, checker)
                checker.counts["faults"] = sum(x["restarts"] for x in env.stats()["workers"])
        finally:
            stop.set()
            for thread in threads:
                thread.join()
            signal.signal(signal.SIGUSR2, handler)
    assert not checker.counts["wrong calls"]
    return checker.counts


def _turn(env: Any, checker: Checker, chance: np.random.Generator, _sent: Any) -> np.ndarray:
    actions = chance.integers(2**30, size=ENVS)

    def step() -> Any:
        # An interrupted attempt may already have sent the step.
        with contextlib.suppress(NoAsyncCallError):
            return env.step_wait()
        env.step_async(actions)
        return env.step_wait()

    result = insist(checker, step)
    for i, action in enumerate(actions.tolist()):
        checker.check(i, action, i, result)
    return result[0]


def _pool_turn(
    env: Any, checker: Checker, chance: np.random.Generator, sent: dict[int, int]
) -> np.ndarray:
    result, actions = insist(checker, env.recv), chance.integers(2**30, size=2)
    ids = result[4]["env_id"].tolist()
    try:
        insist(checker, lambda: env.send(actions, ids))
    except shmvec.ShmVecError as error:
        assert "twice" in str(error), error  # An interrupted attempt had already sent the action.
    for i, index in enumerate(ids):
        if index in sent:
            checker.check(index, sent[index], i, result)
        else:
            checker.begin(index, result[0][i])
        sent[index] = int(actions[i])
    return result[0]


def held() -> tuple[int, ...]:
    gc.collect()
    me = psutil.Process()
    mappings = sum("deleted" in x.path or "shm" in x.path for x in me.memory_maps(grouped=False))
    return me.num_fds(), mappings, len(me.children(recursive=True)), len(os.listdir("/dev/shm"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pool", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("shmvec").setLevel(logging.ERROR)
    run(1, arguments.seed, arguments.pool)
    before = held()
    print(dict(run(arguments.faults, arguments.seed, arguments.pool)))
    after = held()
    assert after == before, f"a leak: {before} became {after}"
    print("Every row was right, and nothing leaked.")
