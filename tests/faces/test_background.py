"""`rollout_async` and `rollout_wait`, and the `starts` and `masks` that a policy can ask for."""

import functools
import pickle
import signal
import time

import gymnasium
import numpy as np
import pytest

import shmvec
from tests import envs
from tests.helpers import assert_same, handling, is_gone, wait_until

FIELDS = "obs", "actions", "rewards", "terminated", "truncated", "extras"


def zeros(obs):
    return np.zeros(len(obs), np.int64)


def shows(obs, *, starts, masks):
    return masks.argmax(1), {"starts": starts, "masks": masks}


def shows_starts(obs, starts=None):
    return zeros(obs), {"starts": starts}


class Turning(envs.Counter):
    """It allows one action, which changes with each step."""

    def action_masks(self):
        self._maybe_fail("masks")
        return np.arange(3) == (self.index + self._obs[1]) % 3


def turning(**keywords):
    return [functools.partial(Turning, i, 3 + i, **(keywords if i == 1 else {})) for i in range(4)]


MAKERS = {
    "Gymnasium": lambda: shmvec.ShmVectorEnv(envs.counters()),
    "SB3": lambda: shmvec.ShmVecEnv(envs.counters()),
    "no workers": lambda: shmvec.ShmVectorEnv(envs.counters(), workers=0),
    "multi-agent": lambda: shmvec.multiagent.ShmMultiAgentEnv(
        [functools.partial(envs.Solo, x) for x in envs.counters()]
    ),
    "lanes": lambda: shmvec.compiled.make_vec("CartPole-v1", 3),
    "lanes in workers": lambda: shmvec.compiled.make_vec("CartPole-v1", 3, workers=2),
}


def seeded_reset(env):
    if hasattr(env, "seed"):
        env.seed(0)
        return env.reset()
    return env.reset(seed=0)[0]


@pytest.mark.parametrize("name", MAKERS)
def test_the_result_is_that_of_rollout_and_other_calls_are_refused_meanwhile(name):
    with MAKERS[name]() as env:
        seeded_reset(env)
        expected = env.rollout(shows_starts, 30)
        seeded_reset(env)
        with pytest.raises(shmvec.ShmVecError, match="no rollout_async"):
            env.rollout_wait()
        env.rollout_async(shows_starts, 30)
        step = functools.partial(env.step, np.zeros(env.num_envs, int))
        for call in (step, env.reset, env.state_dict, lambda: env.rollout_async(zeros, 1)):
            with pytest.raises(shmvec.ShmVecError, match="pending rollout"):
                call()
        env.report()
        found = env.rollout_wait()
        for field in FIELDS:
            assert_same(getattr(found, field), getattr(expected, field), field)
        assert_same(list(found.infos), list(expected.infos))
        lag = 1 if name == "SB3" else 2  # In the NextStep mode, the reset takes a step.
        ended = found.terminated | found.truncated
        assert ended.any() and found.extras["starts"][0].all()
        assert_same(found.extras["starts"][lag:], ended[:-lag])
        step()


def test_a_timeout_loses_nothing(tmp_path):
    slow = functools.partial(envs.wait_for, tmp_path / "go")
    with shmvec.ShmVectorEnv(envs.counters(fault=slow, at=2)) as env:
        env.reset(seed=0)
        env.rollout_async(zeros, 4)
        for timeout in (0, 0.05):
            with pytest.raises(TimeoutError):
                env.rollout_wait(timeout)
        with pytest.raises(shmvec.ShmVecError, match="pending rollout"):
            env.get_attr("index")
        (tmp_path / "go").touch()
        assert env.rollout_wait().obs[:, 2, 1].tolist() == [0, 1, 2, 3, 4]


def test_a_hung_env_is_ended_while_the_trainer_is_away_and_named_when_it_returns():
    with shmvec.ShmVectorEnv(envs.counters(fault=envs.hang_in_python), step_timeout=0.3) as env:
        env.reset()
        pid = env.stats()["envs"][2]["pid"]
        env.rollout_async(zeros, 4)
        assert wait_until(lambda: is_gone(pid))
        with pytest.raises(shmvec.EnvTimeoutError, match="env 2"):
            env.rollout_wait()
        env.reset()


def test_a_restart_happens_while_the_trainer_is_away(tmp_path):
    factories = envs.counters(fault=envs.sigkill, at=3, once=tmp_path / "once", length=99)
    with shmvec.ShmVectorEnv(factories, on_failure="restart", workers="per_env") as env:
        env.reset(seed=0)
        env.rollout_async(zeros, 9)
        assert wait_until(lambda: env.stats()["envs"][2]["steps"] >= 7)
        assert np.argwhere(env.rollout_wait().truncated).tolist() == [[2, 2]]


def test_time_that_the_trainer_spends_away_is_not_blamed_on_an_env():
    with shmvec.ShmVectorEnv(envs.counters(), step_timeout=0.5) as env:
        env.reset()
        env.rollout_async(zeros, 4)
        time.sleep(1.2)
        assert len(env.rollout_wait().rewards) == 4


@pytest.mark.linux
def test_ctrl_c_and_close_do_not_wait_for_the_rollout():
    def interrupt(*_):
        raise KeyboardInterrupt

    slow = functools.partial(time.sleep, 0.01)
    with shmvec.ShmVecEnv(envs.counters(fault=slow, at="always")) as env:
        env.reset()
        env.rollout_async(zeros, 100_000)
        with handling(signal.SIGALRM, interrupt), pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            env.rollout_wait()
        assert env.reset()[:, 1].tolist() == [0] * 4
        env.rollout_async(zeros, 100_000)
        processes = env.processes
    assert [process.exitcode for process in processes] == [0] * len(processes)


@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_starts_and_masks_are_those_of_each_step_also_after_loading(mode, workers):
    with shmvec.ShmVectorEnv(turning(), autoreset_mode=mode, workers=workers) as env:
        env.reset(seed=0)
        env.rollout(zeros, 4)
        state = pickle.dumps(env.state_dict())
    with shmvec.ShmVectorEnv(turning(), autoreset_mode=mode, workers=workers) as env:
        env.load_state_dict(pickle.loads(state))
        found = env.rollout(shows, 12)
        index, age = found.obs[:-1, :, 0], found.obs[:-1, :, 1]
        assert_same(found.extras["starts"], age == 0)
        assert_same(found.actions, ((index + age) % 3).astype(np.int64))
        episodes = env.evaluate(shows, range(4))
        assert episodes.returns.tolist() == [6, 8, 10, 12]


@pytest.mark.parametrize("fault", [envs.raise_key_error, envs.sigkill])
def test_a_failure_in_action_masks_restarts_that_env_and_costs_no_other_a_step(fault, tmp_path):
    factories = turning(fault=fault, phase="masks", at=3, once=tmp_path / "once")
    workers = 1 if fault is envs.raise_key_error else "per_env"
    with shmvec.ShmVecEnv(factories, on_failure="restart", workers=workers) as env:
        env.reset()
        found = env.rollout(shows, 5)
    assert found.obs[:, 3, 1].tolist() == [0, 1, 2, 3, 4, 5]
    assert found.obs[:, 1, 1].tolist() == [0, 1, 2, 0, 1, 2]
    assert "failure" in found.infos[2][1]


@pytest.mark.long
def test_a_masked_rollout_is_the_same_while_episodes_are_recorded(tmp_path):
    def play(**options):
        with shmvec.ShmVecEnv(turning(), **options) as env:
            env.reset()
            return env.rollout(shows, 5).actions

    assert_same(play(failure_dir=tmp_path), play())


def test_a_policy_that_needs_masks_is_refused_by_an_env_without_them():
    with shmvec.ShmVectorEnv(envs.counters()) as env:
        env.reset()
        with pytest.raises(ValueError, match="no action_masks"):
            env.rollout(shows, 1)


def test_a_parameter_that_has_a_value_of_the_users_keeps_it():
    table = np.eye(3, dtype=bool)[[2, 2, 2, 2]]
    with shmvec.ShmVectorEnv(turning(), workers=0) as env:
        env.reset()
        assert (env.rollout(functools.partial(shows, masks=table), 3).actions == 2).all()


class Tasks(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.level = options.pop("level") if options else 0
        return 0, {}

    def step(self, action):
        return 0, self.level, True, False, {"task": shmvec.env_index()}


@pytest.mark.parametrize("workers", [0, 2])
def test_evaluate_gives_each_episode_its_options_and_says_who_played(workers, capsys):
    with shmvec.ShmVectorEnv([Tasks] * 3, workers=workers) as env:
        assert env.evaluate(zeros, range(4), {"level": 7}).returns.tolist() == [7] * 4
        options = [{"level": 5}, None, {"level": 2}] * 2
        episodes = env.evaluate(zeros, range(6), options=options, progress=True)
        assert episodes.returns.tolist() == [5, 0, 2] * 2
        assert [info["task"] for info in episodes.infos] == episodes.envs.tolist() == [0, 1, 2] * 2
        assert capsys.readouterr().err.endswith(f"[{'#' * 30}] 6 of 6 episodes\n")
        with pytest.raises(ValueError, match="6 seeds, but options for 2"):
            env.evaluate(zeros, range(6), [{}, {}])


def test_compiled_lanes_take_options_for_each_episode():
    upright, tilted = {"low": 0.0, "high": 0.0}, {"low": 0.2, "high": 0.2}
    with shmvec.compiled.make_vec("CartPole-v1", 2) as env:
        alone = [env.evaluate(zeros, [0], x).lengths[0] for x in (upright, tilted, None)]
        assert env.evaluate(zeros, [0] * 3, [upright, tilted, None]).lengths.tolist() == alone
        assert alone[0] > alone[1]
