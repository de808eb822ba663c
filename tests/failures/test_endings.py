"""What envs leave behind, what watching them does, and what a job's scheduler sends."""

import ctypes
import functools
import os
import signal
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest

import shmvec
from shmvec import _os
from tests import envs
from tests.helpers import handling, parent_of, run_python, script, wait_until


@pytest.mark.linux
@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_files_are_flushed_folders_removed_and_threads_joined(tmp_path, start_method):
    shmvec.ShmVectorEnv([functools.partial(envs.Untidy, tmp_path)], context=start_method).close()
    assert sorted(os.listdir(tmp_path)) == ["log", "thread"]
    assert (tmp_path / "log").read_text() == "buffered"


@pytest.mark.linux
def test_shared_memory_is_the_trainers_to_keep_and_an_envs_goes_with_the_job(tmp_path):
    code = """
        import os, shmvec
        from multiprocessing.shared_memory import SharedMemory
        from tests import envs
        env = shmvec.ShmVectorEnv([envs.Counter])
        mine = SharedMemory(create=True, size=8)
        env.call("run", lambda env: SharedMemory(mine.name).close())
        print(*env.call("run", lambda env: SharedMemory(create=True, size=8).name))
        env.close()
        print(os.path.exists(f"/dev/shm/{mine.name}"))
        mine.unlink()
    """
    left, kept = run_python(script(tmp_path, code)).stdout.split()
    assert kept == "True" and wait_until(lambda: not os.path.exists(f"/dev/shm/{left}"))


def slow_to_close(seconds, log, count=3):
    fault = functools.partial(time.sleep, seconds)
    return [functools.partial(envs.Counter, i, 5, fault, "close", closed=log) for i in range(count)]


def test_close_timeout_is_for_each_env_and_close_overrides_it(face, tmp_path, caplog):
    driver = face(slow_to_close(0.4, tmp_path / "log"), workers=1, close_timeout=0.1)
    driver.env.close(timeout=1)
    assert not caplog.messages and len((tmp_path / "log").read_text().split()) == 3
    face(slow_to_close(9, tmp_path / "log", 1), close_timeout=0.1).env.close()
    # A large Python may itself take longer than this limit to end, which is logged too.
    messages = [x for x in caplog.messages if "finalizers" not in x]
    assert messages == ["env 0 was not closed in time, and was ended"]


@pytest.mark.parametrize("fault", [envs.hang_holding_the_gil, envs.segfault])
def test_envs_that_a_bad_close_takes_with_it_are_named(fault, caplog):
    fns = envs.counters(fault=fault, phase="close", packed=True)
    shmvec.ShmVectorEnv(fns, workers=1, close_timeout=0.2).close()
    assert [message[:5] for message in caplog.messages] == ["env 2", "env 3"]


@pytest.mark.long
@pytest.mark.linux
def test_a_slow_close_is_logged_and_ctrl_c_ends_the_wait(tmp_path, caplog):
    def interrupt():
        wait_until(lambda: caplog.messages)
        os.kill(os.getpid(), signal.SIGUSR1)

    env = shmvec.ShmVecEnv(slow_to_close(99, tmp_path / "log", 2), workers=1)
    with handling(signal.SIGUSR1, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        env.close()
    assert "env 0 has been in close()" in caplog.messages[0]
    assert [message[:20] for message in caplog.messages[1:]] == [
        f"env {env} was not closed" for env in (0, 1)
    ]


@pytest.mark.linux
def test_the_slow_call_warning_shows_a_native_wait_without_breaking_it(face, caplog):
    def sleep_natively(_env):
        return ctypes.CDLL(None).usleep(900_000)  # the sleeping line

    assert face([envs.Counter], warn_after=0.2).call("run", sleep_natively) == [0]
    assert "the sleeping line" in caplog.text


@pytest.mark.linux
@pytest.mark.skipif(len(_os.affinity()) < 2, reason="nothing is pinned")
@pytest.mark.parametrize("pause", [0, 0.001])
@pytest.mark.parametrize("per_core", [1, 2])
def test_what_an_env_starts_in_a_step_gets_every_core(per_core, pause):
    class Starter(envs.Counter):
        metadata = {"shmvec_packable": True}

        def step(self, action):
            cores = int(subprocess.check_output("nproc", env={})) if action else 0
            return self._obs, cores, False, False, {}

    cores = os.sched_getaffinity(0)
    with shmvec.ShmVectorEnv([Starter] * per_core * len(cores)) as env:
        env.reset()
        for action in [0] * 20 + [1]:
            time.sleep(pause)
            rewards = env.step(np.full(env.num_envs, action))[1]
        assert set(rewards) == {len(cores)} and os.sched_getaffinity(0) == cores


@pytest.mark.linux
def test_a_worker_that_keeps_its_core_for_steps_leaves_it_for_a_call():
    from tests import packing_envs  # It needs OpenCV.

    cores = os.sched_getaffinity(0)
    with shmvec.ShmVecEnv([packing_envs.Plain] * 2 * len(cores)) as env:
        env.reset(), env.set_attr("look", functools.partial(os.sched_getaffinity, 0))
        for _ in range(5):
            env.step(np.zeros(env.num_envs, int))
        assert env.env_method("look") == [cores] * env.num_envs


@pytest.mark.linux
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2"])
@pytest.mark.parametrize("start_method", [None, "fork"])
def test_a_job_that_handles_its_schedulers_warning_goes_on(name, start_method):
    number = signal.Signals[name]
    with handling(number, lambda *_: None), shmvec.ShmVecEnv(envs.counters(2), start_method) as env:
        env.reset()
        workers = [psutil.Process(process.pid) for process in env.processes]
        for process in {*workers, parent_of(workers[0])}:
            process.send_signal(number)
        for _ in range(3):
            obs = env.step([0, 0])[0]
        assert obs[:, 1].tolist() == [3, 3] and all(x.is_alive() for x in env.processes)


@pytest.mark.linux
def test_a_stopped_template_breaks_no_time_limit():
    fns = envs.counters(fault=envs.hang_in_python)
    with shmvec.ShmVectorEnv(fns, step_timeout=0.3, on_failure="restart", start_timeout=5) as env:
        env.reset()
        template = parent_of(env.processes[0])
        template.suspend()
        try:
            assert env.step([0] * 4)[3].tolist() == [False, False, True, False]
            processes = env.processes
            env.close()
            assert not any(process.is_alive() for process in processes)
        finally:
            if template.is_running():
                template.resume()


@pytest.mark.linux
def test_templates_that_no_env_uses_retire(tmp_path):
    code = """
        import os, psutil, shmvec
        for seed in range(3):
            os.environ["PYTHONHASHSEED"] = str(seed)
            env = shmvec.make_vec("CartPole-v1")
            env.close()
            print(len(psutil.Process().children()))
    """
    assert len(set(run_python(script(tmp_path, code)).stdout.split()[1:])) == 1
