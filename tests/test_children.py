"""Workers behave as children of `multiprocessing` do, and their logs reach the trainer."""

import functools
import logging
import multiprocessing
import os
import random
import resource
import threading
import warnings

import gymnasium
import numpy as np
import psutil
import pytest
import torch

import shmvec
from tests import envs
from tests.envs import Global
from tests.helpers import assert_same, run_python, script


def holding(thing, **keywords):
    def factory():
        env = envs.Counter(**keywords)
        env.thing = thing
        return env

    return factory


@pytest.mark.long
def test_a_pipe_works_in_a_factory_after_a_restart_and_through_a_call(face):
    mine, theirs = multiprocessing.Pipe()
    driver = face([holding(theirs, fault=envs.segfault)] * 2, on_failure="restart")
    driver.reset()
    for use in (lambda env: env.thing.send("x"), lambda env: theirs.send("x")):
        driver.call("run", use)
        assert [mine.poll(5) and mine.recv() for _ in range(2)] == ["x", "x"]
        driver.step()
        driver.call("run", lambda env: None)
        while mine.poll():  # The new envs have repeated the calls.
            assert mine.recv() == "x"
    driver.call("run", lambda env: env.thing)[0].send("back")
    assert mine.poll(5) and mine.recv() == "back"


def test_proxies_and_shared_tensors_work():
    shared, own = torch.zeros(1).share_memory_(), torch.zeros(1)
    with multiprocessing.get_context("spawn").Manager() as manager:
        things = manager.Queue(), shared, own
        with shmvec.ShmVecEnv([holding(things)]) as env:
            env.env_method("run", lambda env: [x.add_(1).item() for x in env.thing[1:]])
            env.env_method("run", lambda env: env.thing[0].put(shared.add_(1).item()))
        assert (things[0].get(timeout=5), shared.item(), own.item()) == (2, 2, 0)


def test_a_copys_factories_are_not_pickled_and_otherwise_the_error_says_so():
    queue, lock = multiprocessing.get_context("fork").Queue(), threading.Lock()
    fns = [holding((queue, lock), fault=envs.segfault)]
    with shmvec.ShmVecEnv(fns, on_failure="restart") as env:
        env.reset(), env.step([0])
        env.env_method("run", lambda env: env.thing[0].put(env.thing[1].locked()))
        assert queue.get(timeout=5) is False
    with pytest.raises(shmvec.SerializationError, match="copies of the trainer"):
        shmvec.ShmVecEnv(fns, "spawn")


def test_closed_standard_streams_do_not_become_the_ring(tmp_path):
    code = """
        import os, shmvec
        from tests import envs
        out = os.dup(1)
        for fd in (0, 1, 2):
            os.close(fd)
        shout = lambda: [os.write(fd, b"x" * 9999) for fd in (1, 2)]
        with shmvec.ShmVectorEnv(envs.counters(fault=shout, at="always")) as env:
            env.reset(), shout()
            os.write(out, str([env.step([0] * 4)[0][:, 1].tolist() for _ in "ab"]).encode())
    """
    assert run_python(script(tmp_path, code)).stdout == str([[1.0] * 4, [2.0] * 4])


@pytest.mark.long
@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_workers_have_names_titles_and_the_trainers_current_limits(start_method):
    def look(_env):
        process = multiprocessing.current_process()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return process.name, multiprocessing.parent_process().is_alive(), limit, os.umask(0o27)

    shmvec.ShmVectorEnv([envs.Counter]).close()
    limits, mask = resource.getrlimit(resource.RLIMIT_NOFILE), os.umask(0o27)
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, limits[1]))
    try:
        with shmvec.ShmVectorEnv([envs.Declared] * 3, workers=2, context=start_method) as env:
            titles = [" ".join(psutil.Process(x.pid).cmdline()).strip() for x in env.processes]
            first, _, second = env.call("run", look)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits), os.umask(mask)
    assert titles == ["shmvec envs 0-1", "shmvec env 2"]
    assert first[0] != second[0] and first[1:] == second[1:] == (True, 777, 0o27)


def test_the_trainers_registry_survives_a_packages_import(tmp_path, monkeypatch):
    code = "import gymnasium; from tests.envs import Counter; "
    (tmp_path / "registers.py").write_text(
        code + "gymnasium.register('Own-v0', 'registers:Counter')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", "registers:Counter", kwargs={"index": 8})
    monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
    with shmvec.ShmVectorEnv([lambda: gymnasium.make("Own-v0")] * 2, workers=1) as env:
        assert env.get_attr("index") == (8, 8)


@pytest.mark.parametrize("phase", ["start", "reset", "step", "close"])
def test_a_log_record_reaches_the_trainers_handlers_with_its_env(face, phase, caplog):
    def fault():
        logging.getLogger("sim").debug("too quiet")
        logging.getLogger("sim").info("hit %s", threading.Lock, extra={"force": 3})

    with caplog.at_level(logging.INFO, "sim"):
        driver = face(envs.counters(fault=fault, phase=phase), workers=2)
        driver.reset(), driver.step(), driver.env.close()
    [record] = caplog.records
    assert (record.name, record.env_index, record.force) == ("sim", 2, 3)
    assert record.getMessage().startswith("hit <") and record.getMessage().endswith("(env 2)")


@pytest.mark.parametrize("start_method", [None, "fork"])
def test_the_last_words_before_a_crash_arrive_once(start_method, tmp_path):
    def fault():
        logging.warning("about to crash")
        envs.segfault()

    handler = logging.FileHandler(tmp_path / "log")
    logging.root.addHandler(handler)
    try:
        with shmvec.ShmVecEnv(envs.counters(fault=fault), start_method) as env:
            env.reset()
            with pytest.raises(shmvec.WorkerDiedError):
                env.step([0] * 4)
    finally:
        logging.root.removeHandler(handler), handler.close()
    assert (tmp_path / "log").read_text() == "about to crash (env 2)\n"


def test_a_factory_may_still_set_up_its_own_logging(tmp_path):
    def factory():
        logging.basicConfig(filename=tmp_path / "log", level=logging.INFO)
        logging.info("mine")
        return envs.Counter()

    shmvec.ShmVectorEnv([factory]).close()
    assert "mine" in (tmp_path / "log").read_text()


@pytest.mark.long
def test_a_warning_meets_the_trainers_filters(face):
    fault = functools.partial(warnings.warn, "old", DeprecationWarning)
    driver = face(envs.counters(fault=fault, at="always"))
    driver.reset()
    with pytest.warns(DeprecationWarning, match=r"old \(env 2\)"):
        driver.step()
    driver = face(envs.counters(fault=fault))
    driver.reset()
    with warnings.catch_warnings(), pytest.raises(DeprecationWarning):
        warnings.filterwarnings("error", "old", module="tests.envs")
        driver.step()


@pytest.mark.long
def test_a_breakpoint_is_skipped_and_points_to_workers_0(face):
    driver = face(envs.counters(fault=breakpoint))
    driver.reset()
    with pytest.warns(UserWarning, match="workers=0"):
        assert driver.step().obs[:, 1].tolist() == [1] * 4


@pytest.mark.long
def test_a_seeded_reset_repeats_the_global_generators_with_a_stream_for_each_env(face):
    def run(driver, seed):
        driver.reset(seed)
        return driver.step().obs[:, :2]

    driver = face([Global] * 3)
    first = run(driver, 1)
    assert len(set(first.ravel())) == 6 and (run(driver, 7) != first).all()
    assert_same(run(driver, 1), first), assert_same(run(face([Global] * 3), 1), first)


def test_an_env_that_seeds_them_itself_keeps_its_trajectory(face):
    driver = face([functools.partial(Global, 5)])
    driver.reset(1)
    expected = [np.random.RandomState(5).random_sample(), random.Random(5).random(), 0]
    assert driver.step().obs.tolist() == [expected]
