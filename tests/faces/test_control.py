"""`apply`, `environ`, `check_finite` and `report`."""

import functools
import os
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

import shmvec
from shmvec.sb3 import StatsCallback
from tests import envs
from tests.helpers import run_python


def meet(env, mine, other):
    mine.touch()
    envs.wait_for(other)
    return shmvec.env_index()


def test_apply_runs_in_parallel_on_chosen_envs(face, tmp_path):
    env, files = face(envs.counters(), workers="per_env").env, [tmp_path / "a", tmp_path / "b"]
    assert env.apply(meet, files, files[::-1], indices=[3, 0]) == [3, 0]
    assert env.apply(lambda _, x, y: x + y, [1, 2], [3, 4], indices=[1, 1]) == [4, 6]
    assert env.apply(id, indices=[]) == []
    with pytest.raises(ValueError, match="each of 4 envs, and has 1"):
        env.apply(print, [1])
    with pytest.raises(IndexError, match="no env 4"):
        env.apply(print, indices=4)


def note(env, word):
    env.notes = (*getattr(env, "notes", ()), word)


def test_a_kept_call_survives_a_restart_and_replaces_its_earlier_self(face):
    driver = face(envs.counters(1), on_failure="restart")
    driver.reset()
    for word, keep in [("a", True), ("b", "other"), ("c", True)]:
        driver.env.apply(note, [word], keep=keep)
    driver.env.processes[0].kill()
    assert driver.step().failure[0]
    assert driver.env.apply(lambda env: env.notes) == [("b", "c")]


def test_environ_is_set_before_the_envs_module_loads(tmp_path, monkeypatch):
    (tmp_path / "reads_at_import.py").write_text("import os\nGPU = os.environ['GPU']")
    monkeypatch.syspath_prepend(tmp_path)

    def look(_):
        return __import__("reads_at_import").GPU, os.getpid()

    options = {"workers": 1, "environ": lambda i: {"GPU": i // 2}, "on_failure": "restart"}
    with shmvec.ShmVectorEnv(envs.counters(packed=True), **options) as env:
        gpus, pids = zip(*env.apply(look), strict=True)
        assert gpus == ("0", "0", "1", "1") and pids[0] == pids[1] != pids[2] == pids[3]
        env.processes[1].kill()
        env.reset()
        assert env.apply(look)[3][0] == "1"
    assert "GPU" not in os.environ
    with pytest.raises(TypeError, match=r"environ\(0\)"):
        shmvec.ShmVectorEnv(envs.counters(), environ=lambda i: {"GPU": None})


class Diverging(gymnasium.Env):
    observation_space = spaces.Dict(x=spaces.Box(-np.inf, np.inf, (2,), np.float32))
    action_space = spaces.Discrete(1)

    def __init__(self, rate):
        self.rate = rate

    def reset(self, *, seed=None, options=None):
        self.x = np.array([0.0, 1.0])
        return {"x": self.x}, {}

    def step(self, action):
        self.x = self.x * abs(self.rate)
        return {"x": self.x}, 0.0 if self.rate > 0 else np.nan, False, False, {}


def test_check_finite_names_the_env_the_key_and_the_step(face):
    driver = face([functools.partial(Diverging, x) for x in (1, 1e15)], check_finite=True)
    driver.reset()
    driver.step(), driver.step()
    with pytest.raises(
        shmvec.NonFiniteError, match=r"env 1.*after 2 steps.*'x'\]\[1\] is inf"
    ) as caught:
        driver.step()
    replay = run_python("-m", "shmvec.replay", file := caught.value.replay_file)
    os.remove(file), os.remove(file.replace(".replay", ".txt"))
    assert replay.returncode == 1 and "raised at step 3" in replay.stdout


def test_a_nan_reward_is_a_failure_like_any_other(tmp_path):
    options = {"check_finite": True, "on_failure": "restart", "failure_dir": tmp_path}
    with shmvec.ShmVectorEnv([functools.partial(Diverging, -1)], **options) as env:
        env.reset()
        assert "reward is nan" in env.step([0])[4]["failure"][0]


def slow(index, phase):
    fault = functools.partial(time.sleep, 0.04)
    return envs.counters(4, index, fault=fault, phase=phase, at="always", length=3)


@pytest.mark.parametrize(
    ("phase", "advice"), [("step", "wait for the slowest"), ("reset", "spare_envs=1")]
)
def test_the_report_finds_what_is_slow(phase, advice):
    with shmvec.ShmVectorEnv(slow(2, phase), workers="per_env") as env:
        assert "first" in env.report().advice
        env.reset()
        for _ in range(16):
            env.step([0] * 4)
        report = env.report()
        assert repr(env) == "ShmVectorEnv(4 envs in 4 workers)"
    assert repr(env) == "ShmVectorEnv(closed)"
    assert advice in report.advice and report.steps == 48
    assert sum(report.shares.values()) == pytest.approx(1)
    assert phase == "reset" or "Slowest    env 2 " in str(report)
    assert report._repr_html_().count("linear-gradient") == 4


def test_the_report_says_why_envs_are_apart(face):
    driver = face([lambda: envs.Counter(fault=envs.hang_in_python)] * (2 * os.cpu_count()))
    assert "can't share" in driver.env.report().placement


def test_stats_callback_writes_to_the_logger(tmp_path):
    with make_vec_env("CartPole-v1", 2, vec_env_cls=shmvec.ShmVecEnv) as env:
        model = PPO("MlpPolicy", env, n_steps=32, n_epochs=1)
        model.set_logger(configure(str(tmp_path), ["csv"]))
        model.learn(64, StatsCallback())
    names, values = (x.split(",") for x in (tmp_path / "progress.csv").read_text().split())
    assert 0 < float(values[names.index("shmvec/share_trainer")]) < 1
