"""Small ways in which envs and scripts differ, which the classes that shmvec replaces allow."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_reference_v3

import shmvec
from tests import envs
from tests.helpers import run_python, script


class Phases(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, seed=None):
        self.step = self.bid
        return 0, {}

    def bid(self, action):
        self.step = self.play
        return 0, 0.0, False, False, {}

    def play(self, action):
        return 1, 1.0, True, False, {}


@pytest.mark.parametrize("make", [shmvec.ShmVectorEnv, shmvec.ShmEnvPool])
def test_an_env_may_rebind_its_step_and_take_no_options(make):
    with make([Phases], autoreset_mode="SameStep", workers=0) as env:
        env.reset(seed=0)
        assert [env.step([0])[1].item() for _ in range(4)] == [0, 1, 0, 1]
        env.set_attr("step", lambda action: (0, 7.0, False, False, {}))
        assert env.step([0])[1].item() == 7
        with pytest.raises(TypeError, match="options"):
            env.reset(options={"level": 1})


def test_a_call_that_draws_on_the_last_observation_does_not_change_its_repeat():
    class Screen(gymnasium.Env):
        observation_space = action_space = spaces.Box(0, 9, (2,))

        def reset(self, *, seed=None, options=None):
            self.frame = np.ones(2, np.float32)
            return self.frame, {}

        def render(self):
            self.frame[0] = 9

    with shmvec.ShmVectorEnv([Screen] * 2, workers=0) as env:
        env.reset(), env.render()
        assert (env.reset(options={"reset_mask": np.array([True, False])})[0] == 1).all()


def test_an_async_step_is_refused_also_under_gymnasiums_wrappers():
    class Tool(envs.Counter):
        async def step(self, action):
            pass

    with pytest.raises(TypeError, match=r"Tool\.step is `async def`"):
        shmvec.ShmEnvPool([lambda: gymnasium.wrappers.TimeLimit(Tool(), 5)], workers=0)


def test_only_a_game_that_can_be_converted_is_told_to_convert():
    def turn_based():
        env = simple_reference_v3.env()
        env.metadata = {"name": "turns"}
        return env

    with pytest.raises(TypeError, match="turn-based"):
        shmvec.multiagent.ShmMultiAgentEnv([turn_based], workers=0)
    with pytest.raises(TypeError, match="aec_to_parallel"):
        shmvec.multiagent.ShmMultiAgentEnv([simple_reference_v3.env], workers=0)


def test_check_finite_looks_into_graphs(tmp_path):
    class Net(gymnasium.Env):
        observation_space = spaces.Graph(spaces.Box(0, 1, (1,)), None)
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return spaces.GraphInstance(np.array([[0.0], [np.inf]]), None, None), {}

    env = shmvec.ShmVectorEnv([Net], workers=0, check_finite=True, failure_dir=tmp_path)
    with env, pytest.raises(shmvec.NonFiniteError, match=r"observation\[0\]\[1, 0\] is inf"):
        env.reset()


def test_a_pool_is_async_if_its_batch_is_smaller():
    for size in (2, 1):
        with shmvec.ShmEnvPool(envs.counters(2), size, workers=0) as pool:
            assert pool.is_async is (size == 1)


def test_make_vec_takes_a_start_method():
    with shmvec.make_vec("CartPole-v1", 1, start_method="spawn", workers=0) as env:
        assert env.context == "spawn"


def test_apply_gives_one_value_to_all_envs():
    def scaled(env, factor, *, shift=0):
        return env.index * factor + shift

    with shmvec.ShmVectorEnv(envs.counters(2), workers=1) as env:
        assert env.apply(scaled, itertools.repeat(2), shift=1, keep=True) == [1, 3]
        assert env.apply(functools.partial(scaled, shift=5), factor=3) == [5, 8]
        with pytest.raises(TypeError, match="by keyword"):
            env.apply(scaled, 2)


def test_a_cached_function_of_the_script_reaches_the_envs(tmp_path):
    code = """
        import functools, shmvec

        @functools.lru_cache(maxsize=7)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        for serializer in ("cloudpickle", "dill"):
            with shmvec.make_vec("CartPole-v1", serializer=serializer) as env:
                print(*env.apply(lambda _: (fibonacci(60), fibonacci.cache_info().maxsize))[0])
    """
    result = run_python(script(tmp_path, code))
    assert result.stdout.split() == ["1548008755920", "7"] * 2, result.stderr
