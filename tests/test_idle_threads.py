"""torch's idle threads sleep while the envs step, and nothing else about torch changes."""

import pytest

from shmvec._os import PORTABLE, usable_cores
from tests.helpers import run_python, script

pytestmark = [
    pytest.mark.linux,
    pytest.mark.skipif(PORTABLE or usable_cores() < 2, reason="there is nothing to park"),
]

PRELUDE = """
    import os, signal, threading, time
    import numpy as np, torch
    import shmvec
    from shmvec._os.posix import openmp

    torch.manual_seed(0)
    matrix = torch.randn(300, 300)

    def compute():
        return (matrix @ matrix).sum().item()

    def is_parking(env):
        return env._engine.session.scheduler._idle_threads._runtime is not None

    def train(env, seconds):
        results, end = set(), time.monotonic() + seconds
        while time.monotonic() < end and not is_parking(env):
            results.add(compute())
            env.step(np.zeros(env.num_envs, int))
        return results

    def make():
        env = shmvec.make_vec("CartPole-v1", 4)
        env.reset(seed=0)
        return env
"""


def run(tmp_path, code, **environ):
    result = run_python(script(tmp_path, PRELUDE + code), env=environ)
    assert result.returncode == 0, result.stderr


@pytest.mark.long
def test_parking_changes_no_number_and_survives_handlers_threads_and_forks(tmp_path):
    code = """
    expected, threads = compute(), torch.get_num_threads()
    env, actions = make(), np.zeros(4, int)
    assert train(env, 60) <= {expected} and is_parking(env)
    seen = set()
    signal.signal(signal.SIGALRM, lambda *_: seen.add(compute()))
    other = threading.Thread(target=lambda: seen.update(compute() for _ in range(50)))
    other.start()
    for step in range(100):
        signal.setitimer(signal.ITIMER_REAL, (step + 1) * 1e-5)
        env.step_async(actions)
        seen.add(compute())
        env.step_wait()
    other.join()
    env.step_async(actions)
    assert seen == {expected} and torch.get_num_threads() == threads
    assert openmp._find_runtime(os.getpid()).spins[0] == 300_000
    if not os.fork():
        os._exit(openmp._find_runtime(os.getpid()) is not None)
    assert os.wait()[1] == 0
    """
    run(tmp_path, code)


@pytest.mark.long
def test_a_spin_count_of_the_users_is_left_alone(tmp_path):
    code = """
    env = make()
    train(env, 0.3)
    assert not is_parking(env)
    """
    run(tmp_path, code, GOMP_SPINCOUNT="400000")


@pytest.mark.long
def test_threads_spin_briefly_only_while_a_rollout_runs_in_the_background(tmp_path):
    code = """
    from tests.helpers import wait_until
    expected, env = compute(), make()
    spins = openmp._find_runtime(os.getpid()).spins
    usual = spins[0]
    env.rollout_async(lambda obs: (time.sleep(0.01), np.zeros(len(obs), int))[1], 100_000)
    wait_until(lambda: spins[0] < usual)
    assert spins[0] < usual and compute() == expected
    env.close()
    wait_until(lambda: spins[0] == usual)
    assert spins[0] == usual
    """
    run(tmp_path, code)


@pytest.mark.long
def test_threads_of_another_kind_start_none_of_torchs(tmp_path):
    code = """
    import hashlib
    hashing = lambda: [hashlib.sha256(bytes(1 << 24)) for _ in iter(int, 1)]
    threading.Thread(target=hashing, daemon=True).start()
    env = make()
    before = set(os.listdir("/proc/self/task"))
    for _ in range(100):
        time.sleep(0.003)
        env.step(np.zeros(4, int))
    assert openmp._find_runtime.cache_info().misses == 1 and not is_parking(env)
    time.sleep(0.1)
    assert set(os.listdir("/proc/self/task")) == before
    """
    run(tmp_path, code)
