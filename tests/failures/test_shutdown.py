import concurrent.futures
import gc
import multiprocessing
import os
import signal

import psutil
import pytest

import shmvec
from shmvec import _os
from tests import envs
from tests.envs import counters
from tests.helpers import (
    handling,
    is_gone,
    no_semaphore_stays,
    run_python,
    script,
    start_python,
    wait_until,
)


@pytest.mark.linux
def test_ctrl_c_is_one_interrupt_and_leaves_no_stale_reply(tmp_path):
    code = f"""
        import signal, shmvec
        from tests import envs
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        def fault():
            print("stepping")
            envs.wait_for("{tmp_path}/go")
        env = shmvec.ShmVectorEnv(envs.counters(fault=fault))
        env.reset()
        try:
            env.step([0] * 4)
        except KeyboardInterrupt:
            open("{tmp_path}/go", "w").close()
        print(env.step([2] * 4)[1][2])
    """
    with start_python(
        script(tmp_path, code), start_new_session=True, env={"PYTHONUNBUFFERED": "1"}
    ) as trainer:
        trainer.stdout.readline()
        for process in psutil.Process(trainer.pid).children(recursive=True):
            process.send_signal(signal.SIGINT)
        os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.communicate() == ("3.0\n", "")


@pytest.mark.long
@pytest.mark.linux
def test_interrupts_at_any_moment_leave_a_usable_env(tmp_path):
    code = """
        import random, signal, numpy as np, shmvec
        from tests import envs
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        env = shmvec.ShmVectorEnv(envs.counters(length=1e9), workers=2, step_timeout=20)
        env.reset()
        def busy(with_calls):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
            while True:
                env.step(np.zeros(4, int))
                if with_calls:
                    env.call("method")
        for i in range(300):
            try:
                busy(i % 2)
            except KeyboardInterrupt:
                assert env.step(np.full(4, 2))[1].tolist() == [3] * 4
        print("done")
    """
    result = run_python(script(tmp_path, code))
    assert (result.stdout, result.stderr) == ("done\n", "")


@pytest.mark.linux
def test_an_exception_from_a_signal_handler_gets_through_a_wait(face, tmp_path):
    def handler(*_):
        raise SystemExit(9)

    def fault(trainer=os.getpid()):  # noqa: B008
        os.kill(trainer, signal.SIGUSR1)
        envs.wait_for(tmp_path / "go")

    driver = face(counters(fault=fault))
    driver.reset()
    with handling(signal.SIGUSR1, handler), pytest.raises(SystemExit, match="9"):
        driver.step()
    (tmp_path / "go").touch()


@pytest.mark.linux
@pytest.mark.parametrize("context", [None, "spawn", "fork"])
@pytest.mark.parametrize("ending", ["killed", "group killed", "returns"])
def test_nothing_outlives_the_trainer(tmp_path, ending, context):
    code = f"""
        import shmvec
        from tests import envs
        if __name__ == "__main__":
            fns = envs.counters(3, fault=envs.hang_holding_the_gil)
            env = shmvec.ShmVectorEnv(fns, context={context!r})
            env.reset()
            children = env.call("run", envs.start_children)
            env.step_async([0] * 3)
            print(*(own for _, own in children))
            input()
    """
    with start_python(script(tmp_path, code), start_new_session=True) as trainer:
        detached = [int(pid) for pid in trainer.stdout.readline().split()]
        family = [process.pid for process in psutil.Process(trainer.pid).children(recursive=True)]
        assert len(family) >= 10
        if _os.PORTABLE or (context and ending == "returns"):
            for (
                pid
            ) in detached:  # These can't be found without /proc, or once their parent is gone.
                os.kill(pid, signal.SIGKILL)
        if ending != "returns":
            (os.kill if ending == "killed" else os.killpg)(trainer.pid, signal.SIGKILL)
        assert trainer.communicate("\n") == ("", "")
    assert wait_until(lambda: all(map(is_gone, family)), 2)
    assert no_semaphore_stays()


@pytest.mark.linux
@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="OpenMP keeps its file there")
@pytest.mark.parametrize("context", [None, "fork"])
@pytest.mark.parametrize("ending", ["env.close()", "os.kill(os.getpid(), 9)"])
def test_openmps_files_go_with_the_workers(tmp_path, ending, context):
    code = f"""
        import os, shmvec
        from tests import envs
        def register(_):  # As conda's torch does when it loads.
            path = f"/dev/shm/__KMP_REGISTERED_LIB_{{os.getpid()}}_{{os.getuid()}}"
            open(path, "a").close()
            return path
        env = shmvec.ShmVectorEnv(envs.counters(2), context={context!r})
        print(*env.call("run", register), flush=True)
        {ending}
    """
    paths = run_python(script(tmp_path, code)).stdout.split()
    assert len(paths) == 2 and wait_until(lambda: not any(map(os.path.exists, paths)), 2)


@pytest.mark.linux
def test_close_ends_the_envs_children(face):
    driver, _bystander = face(counters(2)), face(counters(1))
    children = [pid for pids in driver.call("run", envs.start_children) for pid in pids]
    if _os.PORTABLE:
        for pid in children[1::2]:
            os.kill(pid, signal.SIGKILL)
    everyone = children + driver.pids()
    driver.env.close()
    assert wait_until(lambda: all(map(is_gone, everyone)), 1)


@pytest.mark.parametrize(
    ("fault", "workers"),
    [
        (envs.hang_in_python, 1),
        (envs.hang_holding_the_gil, 4),
        (envs.raise_key_error, 1),
        (envs.segfault, 4),
    ],
)
def test_a_bad_close_does_not_keep_other_envs_from_closing(tmp_path, fault, workers):
    log = tmp_path / "closed"
    fns = counters(fault=fault, phase="close", closed=log)
    env = shmvec.ShmVectorEnv(fns, workers=workers, close_timeout=1)
    env.close(), env.close()
    assert sorted(log.read_text().split()) == ["0", "1", "2", "3"]


def test_close_interrupts_a_hung_step_and_closes_its_envs(tmp_path):
    env = shmvec.ShmVecEnv(
        counters(fault=envs.hang_in_python, closed=tmp_path / "closed"), workers=1
    )
    env.reset()
    env.step_async([0] * 4)
    env.close()
    assert (tmp_path / "closed").read_text().split() == ["0", "1", "2", "3"]


def test_close_returns_with_large_results_unread():
    env = shmvec.ShmVecEnv([envs.Scripted] * 2)
    env.reset()
    env.set_attr("script", lambda: {"info": {"text": "x" * 30_000_000}})
    env.step_async([0, 0])
    assert wait_until(lambda: all(x["steps"] for x in env.stats()["envs"]), 30)
    env.close()
    assert [process.exitcode for process in env.processes] == [0, 0]


@pytest.mark.linux
@pytest.mark.parametrize("context", [None, "fork"])
def test_threads_may_see_a_worker_end_at_the_same_time(context):
    def watch(process):
        while process.is_alive():
            os.sched_yield()
        return process.exitcode

    with (
        concurrent.futures.ThreadPoolExecutor(4) as threads,
        shmvec.ShmVectorEnv(counters(6), workers="per_env", context=context) as env,
    ):
        for process in env.processes:
            codes = threads.map(watch, [process] * 4, timeout=30)
            os.kill(process.pid, signal.SIGKILL)
            assert list(codes) == [-signal.SIGKILL] * 4


def test_use_after_close_names_the_line_of_the_close(face):
    driver = face(counters(1))
    driver.reset()
    driver.env.close()
    for use in (driver.step, driver.pids, lambda: driver.call("method")):
        with pytest.raises(shmvec.ClosedError, match=r"test_shutdown.py:\d+"):
            use()


def test_an_env_that_is_dropped_is_closed(tmp_path):
    shmvec.ShmVectorEnv(counters(1, closed=tmp_path / "closed")).reset()
    gc.collect()
    assert (tmp_path / "closed").read_text() == "0\n"


@pytest.mark.linux
@pytest.mark.parametrize("context", [None, "fork"])
def test_an_env_that_is_open_at_exit_is_closed(tmp_path, context):
    code = f"""
        import shmvec
        from tests import envs
        env = shmvec.ShmVectorEnv(envs.counters(1, closed="closed"), context={context!r})
    """
    assert not run_python(script(tmp_path, code), cwd=tmp_path).stderr
    assert (tmp_path / "closed").read_text() == "0\n"


@pytest.mark.long
@pytest.mark.linux
def test_hundreds_of_cycles_leave_nothing(tmp_path):
    code = """
        import gc, psutil, shmvec
        from tests import envs
        def cycle():
            with shmvec.ShmVectorEnv(envs.counters(1)) as env:
                env.reset()
        def held():
            gc.collect()
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            maps = [[x.path for x in p.memory_maps(grouped=False)] for p in family]
            shared = [sum("shm" in x or "deleted" in x for x in paths) for paths in maps]
            return [p.num_fds() for p in family], shared
        cycle()
        before = held()
        for _ in range(200):
            cycle()
        print(before == held() or (before, held()))
    """
    result = run_python("-X", "dev", script(tmp_path, code))
    assert (result.stdout, result.stderr) == ("True\n", "")


def _use_an_env():
    with shmvec.ShmVectorEnv(counters()) as env:
        return env.reset()[0][:, 0].tolist()


def test_envs_built_by_short_lived_threads_at_once_work(capfd):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        built = list(threads.map(lambda _: shmvec.ShmVectorEnv(counters()), range(4)))
    for env in built:
        with env:
            assert env.reset()[0][:, 0].tolist() == [0, 1, 2, 3]
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.long
@pytest.mark.linux
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_daemonic_process_can_build_one_beside_its_parents(method):
    with shmvec.ShmVectorEnv(counters()) as env:
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(_use_an_env) == [0, 1, 2, 3]
        assert env.reset()[0].shape == (4, 3)


@pytest.mark.long
@pytest.mark.linux
def test_a_close_from_a_signal_handler_ends_the_wait(face):
    def fault(trainer=os.getpid()):  # noqa: B008
        os.kill(trainer, signal.SIGUSR1)
        envs.hang_in_python()

    driver = face(counters(fault=fault))
    driver.reset()
    with handling(signal.SIGUSR1, lambda *_: driver.env.close()), pytest.raises(shmvec.ClosedError):
        driver.step()
