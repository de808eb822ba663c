"""One process, one caller: threads take turns, and forks are refused."""

import concurrent.futures
import contextlib
import functools
import queue
import sys
import threading

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError

import shmvec
from tests import envs
from tests.engine.test_scheduler import COUNT
from tests.envs import Echo
from tests.helpers import run_python, script, wait_until


@pytest.fixture
def threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        yield executor
    sys.setswitchinterval(before)


@pytest.mark.parametrize("workers", [0, 2])
def test_steps_and_calls_from_several_threads_take_turns(face, threads, workers):
    driver = face(envs.counters(length=10**9), workers=workers)
    driver.reset()
    steppers = [threads.submit(lambda: [driver.step().obs for _ in range(150)]) for _ in range(2)]
    caller = threads.submit(lambda: [driver.call("method") for _ in range(150)])
    assert caller.result() == [[0, 1, 2, 3]] * 150
    counts = sorted(obs[:, 1].tolist() for stepper in steppers for obs in stepper.result())
    assert counts == [[t] * 4 for t in range(1, 301)]


@pytest.mark.parametrize("batch_size", [1, 2, COUNT])
def test_one_thread_sends_while_another_waits_in_recv(threads, batch_size):
    def send():
        for t in range(10, 210):
            ids = idle.get(timeout=20)
            sent.update(dict.fromkeys(ids, t))
            pool.send([t] * len(ids), ids)

    idle, sent = queue.Queue(), dict.fromkeys(range(COUNT), 0)
    with shmvec.ShmEnvPool([Echo] * COUNT, batch_size, workers=2) as pool:
        pool.async_reset()
        sender = threads.submit(send)
        for _ in range(200):
            obs, *_, info = pool.recv(20)
            assert obs[:, 0].tolist() == [sent[env] for env in info["env_id"]]
            idle.put(info["env_id"].tolist())
        sender.result()


def test_a_close_from_another_thread_ends_a_wait(face, tmp_path):
    def fault():
        (tmp_path / "stepping").touch()
        envs.hang_in_python()

    driver = face(envs.counters(fault=fault))
    driver.reset()
    closer = threading.Thread(
        target=lambda: wait_until((tmp_path / "stepping").exists) and driver.env.close()
    )
    closer.start()
    with pytest.raises(shmvec.ClosedError):
        driver.step()
    closer.join()


@pytest.mark.long
@pytest.mark.linux
@pytest.mark.parametrize("start_method", [None, "fork"])
def test_a_forked_child_is_refused_and_cannot_end_the_workers(tmp_path, start_method):
    code = f"""
        import os, sys, shmvec
        from tests import drivers, envs
        faces = [face(envs.counters(2)) for face in drivers.FACES]
        faces.append(drivers.Gymnasium(envs.counters(2), context={start_method!r}))
        for face in faces:
            face.reset()
        if not (child := os.fork()):
            for face in faces:
                for call in (face.step, face.reset, face.pids, lambda: face.call("method")):
                    try:
                        call()
                    except shmvec.ShmVecError as error:
                        print("forked child" in str(error), end=" ")
                face.env.close()
            sys.exit()
        os.waitpid(child, 0)
        print(*(face.step().obs[0, 1] for face in faces))
    """
    result = run_python(script(tmp_path, code))
    assert result.stdout.split() == ["True"] * 20 + ["1.0"] * 5, result.stderr


@pytest.mark.linux
@pytest.mark.parametrize("setting", ["copy=True", "copy=False"])
@pytest.mark.parametrize("first", ["pass", "env.close()"])
def test_a_forked_childs_edits_stay_its_own(tmp_path, setting, first):
    code = f"""
        import os, shmvec
        from tests import envs
        env = shmvec.ShmVectorEnv([envs.Image] * 2, {setting})
        env.reset()
        obs = env.step([0, 0])[0]
        {first}
        if not (child := os.fork()):
            obs += 5
            os._exit(obs.min())
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), obs.max())
    """
    assert run_python(script(tmp_path, code)).stdout == "6 1\n"


@pytest.mark.long
def test_compiled_lanes_take_turns_too(threads):
    def play(env):
        return [env.step(np.ones(2, int))[3].all() for _ in range(100)]

    make = functools.partial(shmvec.compiled.make_vec, "MountainCar-v0", 2, max_episode_steps=9)
    for env in (make(), make(workers=1)):
        with env:
            env.reset()
            assert sum(map(sum, threads.map(play, [env, env]))) == 20


def test_no_other_thread_takes_a_result_that_is_being_waited_for(threads):
    def play(base):
        for action in range(base, base + 500):
            with contextlib.suppress(AlreadyPendingCallError):
                env.step_async(np.full(2, action))
                assert env.step_wait()[0][0, 0] == action

    with shmvec.ShmVectorEnv([Echo] * 2) as env:
        env.reset()
        list(threads.map(play, [1000, 2000]))
