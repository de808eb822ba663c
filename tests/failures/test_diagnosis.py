import functools
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import shmvec
from tests import envs
from tests.envs import counters
from tests.helpers import is_gone, parent_of, script, start_python, wait_until

LINUX = pytest.mark.linux


def provoke(face, phase, fault, **options):
    driver = face(counters(fault=fault, phase=phase), **options)
    driver.reset()
    driver.call("method") if phase == "call" else driver.step()


@pytest.mark.parametrize("phase", ["start", "reset", "step", "call"])
def test_an_exception_keeps_its_type_and_names_its_env(face, phase):
    with pytest.raises(KeyError, match="no such sensor") as caught:
        provoke(face, phase, envs.raise_key_error, workers=2)
    cause = caught.value.__cause__
    assert isinstance(cause, shmvec.EnvError)
    assert (cause.env_index, cause.phase) == (2, phase)
    assert "env 2" in str(cause) and 'raise KeyError("no such sensor")' in str(cause)
    assert vars(pickle.loads(pickle.dumps(cause))) == vars(cause)


def test_an_exception_that_does_not_pickle_keeps_its_type(face):
    with pytest.raises(envs.AwkwardError, match="code 7") as caught:
        provoke(face, "step", envs.raise_unpicklable)
    assert caught.value.code == 7


def test_sys_exit_in_an_env_does_not_end_the_trainer(face):
    with pytest.raises(shmvec.EnvError, match=r"env 2 .*SystemExit"):
        provoke(face, "step", sys.exit)


@pytest.mark.parametrize("workers", [1, "per_env"])
@pytest.mark.parametrize(
    ("fault", "name", "code", "text"),
    [
        (envs.segfault, envs.SEGFAULT, None, "the crashing line"),
        pytest.param(envs.sigkill, "SIGKILL", None, "out-of-memory killer", marks=LINUX),
        (envs.hard_exit, None, 3, "exited with code 3"),
        pytest.param(envs.exit_leaving_a_helper, None, 3, "os._exit", marks=LINUX),
    ],
)
def test_a_death_names_the_env_that_was_running(face, workers, fault, name, code, text):
    driver = face(counters(fault=fault, at=3), workers=workers)
    driver.reset(), driver.step(), driver.step()
    with pytest.raises(shmvec.WorkerDiedError, match=text) as caught:
        driver.step()
    error = caught.value
    assert (error.env_index, error.phase, error.signal, error.exit_code) == (2, "step", name, code)
    assert error.steps == 2 and "env 2" in str(error) and (envs.WINDOWS or error.memory > 1e6)


@pytest.mark.parametrize("phase", ["start", "reset", "call"])
def test_a_death_names_its_phase(face, phase):
    with pytest.raises(shmvec.WorkerDiedError) as caught:
        provoke(face, phase, envs.segfault, workers=1)
    assert (caught.value.env_index, caught.value.phase) == (2, phase)


def test_a_death_is_reported_while_another_env_is_still_stepping(face, tmp_path):
    slow = functools.partial(envs.Counter, fault=functools.partial(envs.wait_for, tmp_path / "go"))
    driver = face([slow, functools.partial(envs.Counter, fault=envs.sigkill)])
    driver.reset()
    with pytest.raises(shmvec.WorkerDiedError, match="env 1"):
        driver.step()
    (tmp_path / "go").touch()
    assert driver.reset()[:, 1].tolist() == [0, 0]


@pytest.mark.parametrize(
    "fault",
    [envs.hang_in_python, envs.hang_holding_the_gil, pytest.param(envs.sigstop, marks=LINUX)],
)
def test_a_timeout_shows_the_hung_line_and_reaps_the_worker(face, fault):
    with pytest.raises(TimeoutError, match=r"env 2 did not finish step\(\) within 0.3 s") as caught:
        provoke(face, "step", fault, workers=1, step_timeout=0.3)
    assert isinstance(caught.value, shmvec.EnvTimeoutError)
    assert "the hanging line" in caught.value.stack
    assert not psutil.pid_exists(caught.value.pid)


@pytest.mark.parametrize(
    ("phase", "option"), [("start", "start"), ("reset", "reset"), ("call", "step")]
)
def test_each_phase_has_its_timeout(face, phase, option):
    limit = 2 + 10 * envs.WINDOWS if phase == "start" else 0.3
    with pytest.raises(shmvec.EnvTimeoutError, match=f"Raise {option}_timeout") as caught:
        provoke(face, phase, envs.hang_in_python, workers=2, **{f"{option}_timeout": limit})
    assert (caught.value.env_index, caught.value.phase) == (2, phase)


@pytest.mark.linux
def test_a_worker_stopped_while_idle_times_out(face):
    driver = face(counters(), step_timeout=0.3, workers="per_env")
    driver.reset()
    os.kill(driver.pids()[1], signal.SIGSTOP)
    with pytest.raises(shmvec.EnvTimeoutError, match=r"(?s)env 1 .*SIGSTOP"):
        driver.step()


def test_the_limit_is_for_one_call_not_for_a_workers_block():
    slow = functools.partial(envs.Counter, fault=functools.partial(time.sleep, 0.25))
    with shmvec.ShmVectorEnv([slow] * 6, workers=1, step_timeout=1) as env:
        env.reset()
        assert env.step([0] * 6)[0][:, 1].tolist() == [1] * 6


def test_a_trainer_that_is_slow_to_collect_gets_no_timeout():
    with shmvec.ShmVectorEnv(counters(), step_timeout=0.2) as env:
        env.reset()
        env.step_async([0] * 4)
        time.sleep(0.6)
        assert env.step_wait()[0][:, 1].tolist() == [1] * 4


@pytest.mark.long
@pytest.mark.linux
@pytest.mark.parametrize("before_waiting", ["pass", "input()"])
def test_a_suspended_job_gets_no_timeout(tmp_path, before_waiting):
    code = f"""
        import functools, shmvec
        from tests import envs
        fault = functools.partial(envs.wait_for, "{tmp_path}/go")
        env = shmvec.ShmVectorEnv(envs.counters(fault=fault), step_timeout=2)
        env.reset()
        env.step_async([0] * 4)
        print("stepping")
        {before_waiting}
        print(env.step_wait()[0][:, 1])
    """
    with start_python(script(tmp_path, code)) as trainer:
        trainer.stdout.readline()
        job = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(recursive=True)]
        for process in job:
            process.suspend()
        time.sleep(2.5)
        for process in job:
            process.resume()
        print(file=trainer.stdin, flush=True)
        time.sleep(0.4)  # The call is still running when the trainer next looks.
        (tmp_path / "go").touch()
        assert trainer.communicate() == ("[1. 1. 1. 1.]\n", "")


def test_a_slow_call_is_reported_once_and_goes_on(face, tmp_path, caplog):
    def release():
        wait_until(lambda: caplog.records)
        time.sleep(0.3)
        (tmp_path / "go").touch()

    driver = face(counters(fault=functools.partial(envs.wait_for, tmp_path / "go")), warn_after=0.5)
    driver.reset()
    caplog.clear()
    threading.Thread(target=release).start()
    assert driver.step().obs[:, 1].tolist() == [1] * 4
    [message] = caplog.messages
    assert "env 2 has been in step()" in message and "in wait_for" in message


@pytest.mark.parametrize("fault", [envs.raise_key_error, envs.segfault, envs.hang_in_python])
def test_reset_gives_a_working_env_after_any_failure(face, fault, tmp_path):
    driver = face(counters(fault=fault, once=tmp_path / "once"), workers=2, step_timeout=0.5)
    first = driver.reset().copy()
    driver.set_attr("gain", 5)
    with pytest.raises((KeyError, shmvec.ShmVecError)):
        driver.step()
    with pytest.raises(shmvec.ShmVecError, match=r"needs a reset\(\).*env 2"):
        driver.step()
    np.testing.assert_array_equal(driver.reset(), first)
    step = driver.step()
    assert step.obs[:, 1].tolist() == [1] * 4 and step.rewards.tolist() == [5] * 4


@pytest.mark.parametrize("make", [shmvec.ShmVectorEnv, shmvec.ShmEnvPool])
@pytest.mark.parametrize(("phase", "at", "steps"), [("step", 2, 2), ("reset", 2, 6)])
@pytest.mark.parametrize("fault", [envs.raise_key_error, envs.segfault, envs.hang_in_python])
def test_so_it_is_in_the_default_autoreset_mode(make, phase, at, steps, fault, tmp_path):
    fns = counters(fault=fault, phase=phase, at=at, once=tmp_path / "once")
    with make(fns, workers=1, step_timeout=0.5, reset_timeout=0.5) as env:
        env.reset()
        for _ in range(steps - 1):
            env.step([0] * 4)
        with pytest.raises((KeyError, shmvec.ShmVecError)) as caught:
            env.step([0] * 4)
        error = caught.value.__cause__ or caught.value
        assert (error.env_index, error.phase) == (2, phase)
        env.reset()
        assert env.step([0] * 4)[0][:, 1].tolist() == [1] * 4


def test_a_bad_call_fails_alone(face):
    driver = face(counters(), workers=2)
    driver.reset()
    with pytest.raises(AttributeError, match="mehtod"):
        driver.call("mehtod")
    with pytest.raises(shmvec.SerializationError, match="lock"):
        driver.set_attr("gain", threading.Lock())
    with pytest.raises(shmvec.SerializationError, match=r"env 0.*\['guard'\]"):
        driver.call("run", lambda env: {"fine": 1, "guard": threading.Lock()})
    assert driver.step().obs[:, 1].tolist() == [1] * 4


def test_a_factory_that_cannot_be_serialised_names_its_variable(face, monkeypatch):
    monkeypatch.setenv("SHMVEC_FRESH_WORKERS", "1")
    guard, nest = threading.Lock(), []
    for _ in range(100_000):
        nest = [nest]
    with pytest.raises(shmvec.SerializationError, match=r"env 1: .*variable 'guard'"):
        face([envs.Counter, lambda: guard and envs.Counter()])
    with pytest.raises(shmvec.SerializationError, match=r"env 0: .*variable 'nest'.*too deep"):
        face([lambda: nest and envs.Counter()])


@pytest.mark.long
def test_dill_carries_what_cloudpickle_cannot(face, monkeypatch):
    monkeypatch.setenv("SHMVEC_FRESH_WORKERS", "1")
    guard = threading.Lock()
    driver = face([lambda: guard and envs.Counter(7)], serializer="dill")
    assert driver.reset()[0, 0] == 7
    assert driver.call("run", lambda env: lambda: 3)[0]() == 3


@pytest.mark.linux
@pytest.mark.parametrize("options", [{}, {"environ": lambda _: {}}], ids=["copies", "fresh"])
def test_workers_are_rebuilt_after_their_template_is_killed(options):
    with shmvec.ShmVectorEnv(counters(), **options) as env:
        env.reset()
        template = parent_of(env.processes[0])
        template.kill()
        assert wait_until(lambda: is_gone(template.pid))
        with pytest.raises(shmvec.WorkerDiedError, match="template"):
            for _ in range(100_000):  # Workers that outlive it are found out at the next look.
                env.step([0] * 4)
                for process in env.processes:
                    process.is_alive()
        if "copies" in env.report().origin:  # The program as it was is gone with the template.
            with pytest.raises(shmvec.WorkerDiedError, match=r"as it was"):
                env.reset()
            return
        assert env.reset()[0][:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.long
def test_an_episode_that_may_never_end_is_noticed_once():
    with shmvec.ShmVectorEnv([functools.partial(envs.Counter, length=np.inf)]) as env:
        env.reset()
        with pytest.warns(UserWarning, match="env 0 has no time limit .* 100,000 steps") as caught:
            for _ in range(100_010):
                env.step(np.zeros(1, int))
    assert len(caught) == 1
