"""The promises that rest on the operating system. These run on every one."""

import contextlib
import ctypes
import functools
import os
import stat
import subprocess
import sys

import gymnasium
import numpy as np
import psutil
import pytest

import shmvec
from tests import envs
from tests.helpers import assert_same, is_gone, run_python, script, start_python, wait_until


@pytest.mark.long
def test_trajectories_equal_syncs_in_steps_rollouts_and_the_pool():
    fns = [functools.partial(gymnasium.make, "CartPole-v1")] * 3
    sync = gymnasium.vector.SyncVectorEnv(fns)
    with shmvec.ShmVectorEnv(fns) as env, shmvec.ShmEnvPool(fns, workers=1) as pool:
        assert_same(env.reset(seed=0), sync.reset(seed=0))
        pool.reset(seed=0)
        rollout = env.rollout(envs.by_rule, 60)
        for actions, obs in zip(rollout.actions, rollout.obs[1:], strict=True):
            assert_same([obs, pool.step(actions)[0]], [sync.step(actions)[0]] * 2)
        assert_same(env.step(actions), sync.step(actions))


@pytest.mark.long
def test_a_crash_is_named_restarted_and_replayed(tmp_path):
    fns = envs.counters(2, 1, fault=envs.segfault, at=2, packed=True)
    with shmvec.ShmVectorEnv(fns, workers=1, on_failure="restart", failure_dir=tmp_path) as env:
        env.reset(), env.step([0, 0])
        failure = env.step([0, 0])[4]["failure"][1]
        assert env.step([0, 0])[0][:, 1].tolist() == [0, 0]
    assert all(x in failure for x in ("env 1", envs.SEGFAULT, "the crashing line"))
    replay = run_python("-m", "shmvec.replay", *tmp_path.glob("*.replay"))
    assert replay.returncode not in (0, 1, 2) and "at step 2" in replay.stdout


def test_an_exit_is_not_taken_for_a_crash_that_was_handled():
    def fault():
        if envs.WINDOWS:
            with pytest.raises(OSError, match="access violation"):
                ctypes.string_at(1)
        os._exit(-1)

    with shmvec.ShmVectorEnv(envs.counters(1, 0, fault=fault)) as env:
        env.reset()
        with pytest.raises(shmvec.WorkerDiedError, match="exited with code") as caught:
            env.step([0])
    assert caught.value.stack is None


def test_a_descriptors_number_from_the_trainer_names_nothing_of_shmvecs():
    def files(_=None):
        found = set()
        for fd in range(3, 200):
            with contextlib.suppress(OSError):
                found |= (
                    {(fd, os.fstat(fd).st_ino)} if stat.S_ISREG(os.fstat(fd).st_mode) else set()
                )
        return found

    trainers = files()
    with shmvec.ShmVectorEnv([envs.Counter]) as env:
        assert env.apply(files)[0] <= trainers


def test_a_hang_that_holds_the_gil_shows_its_line():
    fns = envs.counters(fault=envs.hang_holding_the_gil, packed=True)
    with shmvec.ShmVectorEnv(fns, workers=1, step_timeout=0.5) as env:
        env.reset()
        with pytest.raises(shmvec.EnvTimeoutError, match=r"(?s)env 2 .*the hanging line"):
            env.step([0] * 4)


@pytest.mark.long
def test_an_unguarded_script_takes_one_interrupt_and_loads_no_torch(tmp_path):
    code = """
        import functools, os, signal, sys, threading, shmvec
        from tests import envs
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def fault():
            open("stepping", "w").close()
            envs.wait_for("go")
        def interrupt():
            envs.wait_for("stepping")
            signal.raise_signal(signal.SIGINT)
        print("top")
        env = shmvec.ShmVectorEnv(envs.counters(fault=fault, packed=True), workers=1)
        env.reset()
        try:
            threading.Thread(target=interrupt).start()
            env.step([0] * 4)
        except KeyboardInterrupt:
            open("go", "w").close()
        print(env.step([2] * 4)[1][2], env.apply(lambda _: "torch" in sys.modules)[0])
    """
    result = run_python(script(tmp_path, code), cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("top\n3.0 False\n", "")


def test_nothing_is_left_when_the_trainer_is_killed(tmp_path):
    code = """
        import os, subprocess, sys, time, shmvec
        from tests import envs
        def start_child(env):
            env.child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"])
            return env.child.pid
        env = shmvec.ShmVectorEnv(envs.counters(1, 0, fault=envs.hang_holding_the_gil))
        env.reset()
        children = env.apply(start_child)
        env.step_async([0])
        print(os.getpid(), env.processes[0].pid, *children)
        time.sleep(999)
    """
    (folder := tmp_path / "temporary").mkdir()
    settings = dict.fromkeys(("TMP", "TMPDIR"), str(folder))
    with start_python(script(tmp_path, code), env=settings) as trainer:
        own, *family = map(int, trainer.stdout.readline().split())
        psutil.Process(own).kill()
        assert wait_until(lambda: all(map(is_gone, family)) and not any(folder.iterdir()))


@pytest.mark.slow
def test_more_than_64_workers():
    with shmvec.ShmEnvPool([envs.Echo] * 66, workers="per_env") as pool:
        pool.reset()
        assert pool.step(np.arange(66) + 9)[0][:, 0].tolist() == list(range(9, 75))


def test_ppo_trains_through_make_vec_env_and_a_study_survives_a_key_error(tmp_path):
    import optuna
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def objective(trial):
        return PPO("MlpPolicy", env, n_steps=16, batch_size=32).learn(64).num_timesteps

    factory = functools.partial(envs.Counter, fault=envs.raise_key_error, once=tmp_path / "once")
    keywords = {
        "vec_env_kwargs": {"workers": 1, "on_failure": "raise"},
        "monitor_dir": str(tmp_path),
    }
    with make_vec_env(factory, 2, vec_env_cls=shmvec.ShmVecEnv, **keywords) as env:
        study = optuna.create_study()
        study.optimize(objective, n_trials=2, catch=KeyError)
    assert [trial.value for trial in study.trials] == [None, 64]


@pytest.mark.slow
def test_a_frozen_app_runs_its_main_once(tmp_path):
    pytest.importorskip("PyInstaller")
    code = """
        print("main", flush=True)
        import shmvec
        from gymnasium.envs.classic_control import CartPoleEnv
        with shmvec.ShmVectorEnv([CartPoleEnv] * 4) as env:
            env.reset(seed=0)
            print(env.step([0] * 4)[1])
    """
    unused = ("torch", "stable_baselines3", "numba", "ray", "matplotlib", "scipy", "cv2", "mujoco")
    options = [f"--exclude-module={name}" for name in (*unused, "moviepy", "pygame")]
    built = run_python("-m", "PyInstaller", script(tmp_path, code), *options, cwd=tmp_path)
    app = tmp_path / "dist/script" / f"script{'.exe' * (sys.platform == 'win32')}"
    assert app.exists(), built.stderr
    assert subprocess.check_output(app, text=True, timeout=60) == "main\n[1. 1. 1. 1.]\n"


@pytest.mark.long
def test_a_temporary_folder_outside_ascii_and_words_with_barriers(tmp_path):
    (folder := tmp_path / "Zoë 临时").mkdir()
    code = """
    import gymnasium, shmvec
    with shmvec.ShmVectorEnv([lambda: gymnasium.make("CartPole-v1")]) as env:
        env.reset()
        assert [env.step([0])[1][0] for _ in range(3)] == [1, 1, 1]
    """
    variables = {"SHMVEC_PORTABLE": "1", **dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(folder))}
    result = run_python(script(tmp_path, code), env=variables)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(envs.WINDOWS, reason="Windows has no such limit")
def test_a_low_soft_limit_on_descriptors_is_raised(tmp_path):
    code = """
    import resource, gymnasium, shmvec
    resource.setrlimit(resource.RLIMIT_NOFILE, (40, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with shmvec.make_vec("CartPole-v1", 14, workers="per_env") as env:
        assert len(env.reset()[0]) == 14
    """
    result = run_python(script(tmp_path, code))
    assert result.returncode == 0, result.stderr
