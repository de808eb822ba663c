"""How envs are placed in workers, and what a worker inherits."""

import functools
import os
import shutil
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest

import shmvec
from shmvec._os import usable_cores
from tests import envs
from tests.helpers import run_python, script, workers_left

CARTPOLE = functools.partial(gymnasium.make, "CartPole-v1")


def blocks(fns, **options):
    with shmvec.ShmVectorEnv(fns, **options) as env:
        env.reset()
        env.step(env.action_space.sample())
        return [worker["envs"] for worker in env.stats()["workers"]]


@pytest.mark.parametrize("context", [None, "fork", "spawn", "forkserver"])
def test_the_leak_check_sees_workers_however_they_were_started(context):
    with shmvec.ShmVectorEnv(envs.counters(2), context=context) as env:
        assert set(workers_left(psutil.Process())) == {process.pid for process in env.processes}


@pytest.mark.long
def test_workers_split_envs_as_evenly_as_they_can():
    assert blocks([CARTPOLE] * 5, workers=3) == [[0, 1], [2, 3], [4]]
    assert (
        blocks([CARTPOLE] * 2, workers=9) == blocks([CARTPOLE] * 2, workers="per_env") == [[0], [1]]
    )
    assert len(blocks(envs.counters(9), workers="cores")) == min(usable_cores(), 9)


@pytest.mark.long
def test_auto_packs_all_but_the_envs_that_must_stay_apart():
    class Custom(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(CARTPOLE())

    class Declared(envs.Counter):
        metadata = {"shmvec_packable": True}

    class Apart(Custom):
        metadata = {"shmvec_packable": False}

    gymnasium.vector.utils.batch_space(CARTPOLE().action_space)  # This fills a library's cache.
    for factory in (CARTPOLE, Custom, Declared):
        assert len(blocks([factory] * 6)) == min(usable_cores(), 6)
    assert len(blocks([Apart] * 5)) == 5
    assert [2] in blocks([CARTPOLE] * 2 + [Apart] + [CARTPOLE] * 5)


@pytest.mark.parametrize("context", [None, "fork", "spawn", "forkserver"])
def test_a_worker_sees_the_trainer_as_it_is_at_construction(tmp_path, monkeypatch, context):
    blocks([CARTPOLE], context=context)  # So the template or fork server predates the changes.
    (tmp_path / "late_module.py").write_text("from tests.envs import Counter as Late")
    monkeypatch.syspath_prepend(tmp_path), monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE", "yes"), monkeypatch.setattr(sys, "argv", ["train", "--late"])
    spec = gymnasium.envs.registration.EnvSpec("Late-v0", "late_module:Late", kwargs={"index": 8})
    monkeypatch.setitem(gymnasium.registry, "Late-v0", spec)

    def look(env):
        return env.index, os.getcwd(), os.environ["LATE"], sys.argv, np.random.random()

    with shmvec.ShmVectorEnv([lambda: gymnasium.make("Late-v0")] * 2, context=context) as env:
        first, second = env.call("run", look)
    assert first[:4] == (8, str(tmp_path), "yes", ["train", "--late"]) and first[4] != second[4]


@pytest.mark.parametrize(
    ("context", "wanted"), [(None, None), ("fork", None), ("spawn", None), ("spawn", 2)]
)
def test_threads_are_capped_unless_the_user_set_them(monkeypatch, context, wanted):
    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    if wanted:
        monkeypatch.setenv("OMP_NUM_THREADS", str(wanted))

    def threads(env):
        import threadpoolctl

        return os.environ["OMP_NUM_THREADS"], {
            x["num_threads"] for x in threadpoolctl.threadpool_info()
        }

    with shmvec.ShmVectorEnv([envs.Counter], context=context) as env:
        assert env.call("run", threads) == ((str(wanted or 1), {min(wanted or 1, usable_cores())}),)


@pytest.mark.long
def test_an_unguarded_script_runs_once_and_loads_no_more_than_it_needs(tmp_path):
    code = """
        import dataclasses, sys, gymnasium, shmvec
        from tests import envs
        print("top", {"torch", "numba", "ray", "pettingzoo"} & sys.modules.keys())

        @dataclasses.dataclass
        class Note:
            def scale(self):
                return SCALE

        class Unused(envs.Counter):
            def __init_subclass__(cls): ...

        gymnasium.register("Broken-v0", "no_such_module:Env")
        SCALE = 1
        with shmvec.ShmVecEnv([envs.Counter] * 2) as env:
            from stable_baselines3.common.monitor import Monitor
            env.env_is_wrapped(Monitor)
            note = env.env_method("run", lambda env: Note())[0]
        SCALE = 2
        print(type(note) is Note, note.scale())
    """
    assert run_python(script(tmp_path, code)).stdout == "top set()\nTrue 2\n"


@pytest.mark.linux
def test_an_unguarded_script_is_named_as_the_cause_under_spawn(tmp_path):
    code = """
        import shmvec
        try:
            shmvec.make_vec("CartPole-v1", 1, start_method="spawn")
        except shmvec.WorkerDiedError as error:
            print(error)
    """
    assert 'needs `if __name__ == "__main__":`' in run_python(script(tmp_path, code)).stdout


def test_idle_workers_use_no_cpu():
    with shmvec.make_vec("CartPole-v1", 4) as env:
        env.reset()
        for _ in range(100):
            env.step(env.action_space.sample())
        workers = [psutil.Process(process.pid) for process in env.processes]
        time.sleep(0.2)
        before = [worker.num_ctx_switches() for worker in workers]
        time.sleep(0.5)
        assert [worker.num_ctx_switches() for worker in workers] == before
        assert {worker.status() for worker in workers} == {psutil.STATUS_SLEEPING}


@pytest.mark.parametrize(
    ("fns", "options", "message"),
    [
        ([CARTPOLE], {"step_timeot": 1}, "Did you mean 'step_timeout'"),
        ([CARTPOLE], {"workers": -1}, "workers must be"),
        ([CARTPOLE], {"step_timeout": float("nan")}, "step_timeout must be"),
        ([CARTPOLE], {"on_failure": "retry"}, "on_failure must be"),
        ([CARTPOLE], {"failure_dir": "/dev/null/x"}, "can't be written to"),
        ([CARTPOLE], {"context": "frok"}, "frok"),
        ([], {}, "empty"),
        (CARTPOLE, {}, "list of functions"),
        ([envs.Counter()], {}, "env 0: expected a function"),
        ([dict], {}, "returned a dict, not a gymnasium.Env"),
    ],
)
def test_bad_arguments_say_what_is_wrong(fns, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shmvec.ShmVectorEnv(fns, **options)


@pytest.mark.parametrize(
    ("package", "name", "extra"),
    [
        ("stable_baselines3", "ShmVecEnv", "sb3"),
        ("numba", "compiled", "numba"),
        ("ray", "cluster", "ray"),
        ("pettingzoo", "multiagent", "pettingzoo"),
    ],
)
def test_a_missing_extra_says_what_to_install(package, name, extra):
    result = run_python(
        "-c", f"import sys; sys.modules['{package}'] = None; from shmvec import {name}"
    )
    assert f"with its [{extra}] extra" in result.stderr


@pytest.mark.long
def test_workers_can_be_fresh_interpreters_as_on_macos(tmp_path):
    code = """
        import os, psutil, shmvec
        from tests import envs
        fns = envs.counters(fault=envs.segfault, packed=True)
        with shmvec.ShmVectorEnv(fns, workers=2, on_failure="restart") as env:
            env.reset()
            print("the crashing line" in env.step([0] * 4)[4]["failure"][2])
            print(len(set(env.apply(lambda _: hash("a string")))))
    """
    settings = {"SHMVEC_FRESH_WORKERS": "1", "SHMVEC_PORTABLE": "1", "PYTHONHASHSEED": "random"}
    assert run_python(script(tmp_path, code), env=settings).stdout == "True\n2\n"


USE = """
import shmvec
from tests import envs
with shmvec.ShmVectorEnv([envs.Image] * {count}, workers={workers!r}) as env:
    env.reset()
    print(env.step([0] * {count})[0].min(), len(env.processes))
"""


def can_mount():
    return (
        shutil.which("unshare")
        and not subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode
    )


@pytest.mark.skipif(not can_mount(), reason="needs a private mount namespace")
@pytest.mark.parametrize(
    ("mount", "expected"),
    [("size=1m", "1 2"), ("size=4k", "raise --shm-size"), ("ro", "writable /dev/shm")],
)
def test_a_small_dev_shm_works_or_says_what_to_change(mount, expected):
    under = [
        "unshare",
        "-m",
        "sh",
        "-c",
        f'mount -t tmpfs -o {mount} tmpfs /dev/shm && exec "$@"',
        "sh",
    ]
    result = run_python("-c", USE.format(count=64, workers=2), under=under)
    assert expected in result.stdout + result.stderr


@pytest.mark.parametrize("limit", [40, 41, 42, 43])
def test_a_low_descriptor_limit_says_what_to_change(limit):
    under = ["sh", "-c", f'ulimit -n {limit} && exec "$@"', "sh"]
    assert (
        "ulimit -n" in run_python("-c", USE.format(count=32, workers="per_env"), under=under).stderr
    )


def test_one_cpu_gets_one_worker():
    under = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    code = USE.format(count=4, workers="cores")
    assert run_python("-c", code, under=under, env={"SHMVEC_PORTABLE": "0"}).stdout == "1 1\n"


@pytest.mark.skipif(usable_cores() < 2, reason="one core is every worker's home")
@pytest.mark.parametrize(("per_worker", "seconds"), [(1, 0), (2, 0.03)])
def test_lone_or_slow_envs_may_use_every_core_under_a_policy(per_worker, seconds):
    cores = os.sched_getaffinity(0)

    class Probe(envs.Counter):
        def step(self, action):
            time.sleep(seconds)
            return self._obs, len(os.sched_getaffinity(0)), False, False, {}

    with shmvec.ShmVectorEnv([Probe] * per_worker * len(cores), workers=len(cores)) as env:
        env.reset()
        for _ in range(20):
            time.sleep(0.002)
            rewards = env.step(env.action_space.sample())[1]
        assert set(rewards) == {len(cores)}


def test_a_trainer_may_hold_many_descriptors():
    hoard = "import os; [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]"
    under = ["sh", "-c", 'ulimit -n 2048 && exec "$@"', "sh"]
    assert run_python("-c", hoard + USE.format(count=2, workers=2), under=under).stdout == "1 2\n"
