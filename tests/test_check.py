"""`shmvec.check`, and its command."""

import functools
import random
import time

import gymnasium
import numpy as np
import pytest

import shmvec
from tests import envs
from tests.helpers import run_python


class OwnGlobal(envs.Counter):
    steps = 0

    def step(self, action):
        OwnGlobal.steps += 1
        obs, _, *rest = super().step(action)
        return obs, OwnGlobal.steps, *rest


class InALibrary(envs.Counter):
    def step(self, action):
        holder = vars(functools)
        holder["steps"] = holder.get("steps", 0) + 1
        obs, _, *rest = super().step(action)
        return obs, holder["steps"], *rest


class GoesThroughASet(envs.Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, int("".join({*"123456789"})), *rest


class TellsTheTime(envs.Counter):
    def step(self, action):
        return *super().step(action)[:4], {"now": time.time(), "odd": {1, 2}}


@pytest.mark.long
@pytest.mark.parametrize(
    ("factory", "answers", "words"),
    [
        (functools.partial(gymnasium.make, "CartPole-v1"), (True, True, True), ["A step takes"]),
        (envs.Gated, (True, True, True), []),
        (OwnGlobal, (True, True, True), []),
        (envs.Unseedable, (False, False, False), ["At step 1, env 0's observation[2]"]),
        (
            InALibrary,
            (True, False, False),
            ["At step 1, env 1's reward was 2.0, not 1.0", "a process of its own"],
        ),
        (GoesThroughASet, (False, True, False), ["PYTHONHASHSEED"]),
        (TellsTheTime, (False, True, True), ["info['now']", "info['odd'] (set) is pickled"]),
        pytest.param(
            functools.partial(gymnasium.make, "LunarLander-v3"),
            (True, True, False),
            ["can't be saved", "allow_new_episodes"],
            marks=pytest.mark.linux,
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_finds_each_answer_and_says_why(factory, answers, words):
    before = random.getstate(), np.random.get_state()[1:3]
    found = shmvec.check(factory)
    text = " ".join(str(found).split())
    assert (found.repeats, found.packs, found.resumes) == answers, text
    assert [word for word in words if word not in text] == [], text
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before)


@pytest.mark.long
def test_an_env_that_waits_and_resets_slowly_gets_advice_on_both():
    class Remote(envs.Counter):
        def reset(self, **arguments):
            time.sleep(0.4)
            return super().reset(**arguments)

        def step(self, action):
            time.sleep(0.01)
            return super().step(action)

    text = " ".join(str(shmvec.check(functools.partial(Remote, length=200))).split())
    assert "spare_envs=1" in text and "stays apart" in text and "overlap=True" in text


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "error"),
    [(envs.hang_in_python, shmvec.EnvTimeoutError), (envs.segfault, shmvec.WorkerDiedError)],
)
def test_a_failure_gets_the_usual_report(fault, error):
    with pytest.raises(error, match=r"env [01].*step\(\)"):
        shmvec.check(functools.partial(envs.Counter, fault=fault, at=3), step_timeout=0.3)


@pytest.mark.long
def test_the_command_names_envs_as_the_benchmark_does_and_exits_by_the_answers():
    good = run_python("-m", "shmvec.check", "Pendulum-v1", "--env-kwargs", '{"g": 3}')
    assert (good.returncode, good.stdout.count("yes")) == (0, 3), good.stderr
    bad = run_python("-m", "shmvec.check", "tests.envs:Unseedable")
    assert bad.returncode == 1 and "Repeats  no." in bad.stdout
    unknown = run_python("-m", "shmvec.check", "NoSuchEnv-v0")
    assert unknown.returncode == 1 and "NoSuchEnv" in unknown.stderr


@pytest.mark.long
def test_the_function_still_works_once_the_commands_module_is_imported():
    code = "import shmvec.check, tests.envs; print(shmvec.check(tests.envs.Counter).repeats)"
    assert run_python("-c", code).stdout == "True\n"
