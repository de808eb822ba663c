"""`state_dict` and `load_state_dict`."""

import functools
import logging
import pickle
import socket
import zlib

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from mpe2 import simple_reference_v3

import shmvec
from tests import envs
from tests.helpers import ROOT, assert_same, examples, run_python, script


def normalized(name, **keywords):
    env = gymnasium.make(name, max_episode_steps=9, **keywords)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


class Aliased(envs.Counter):
    def __init__(self):
        super().__init__()
        self.clock = self._obs[1:2]

    def step(self, action):
        self.clock += 0.25
        return super().step(action)


class Connected(envs.Counter):
    def __init__(self):
        super().__init__()
        self.line = socket.socket()

    def close(self):
        self.line.close()


class Hooked(Connected):
    def state_dict(self):
        return {"obs": self._obs}

    def load_state_dict(self, state):
        self._obs[:] = state["obs"]


def cheetah_with_a_view():
    env = normalized("HalfCheetah-v5")
    env.unwrapped.joint = env.unwrapped.data.joint("rootx").qpos
    return wrappers.TransformReward(env, lambda _: float(env.unwrapped.joint[0]))


def steps(env, count, seed=0):
    env.action_space.seed(seed)
    return [env.step(env.action_space.sample()) for _ in range(count)]


def assert_resumes(make, before=11, after=25, workers=(2, 1)):
    with make(workers=workers[0]) as env, make(workers=workers[1]) as resumed:
        for each in (env, resumed):
            each.reset(seed=1)
            obs = steps(each, before)[-1][0]
        expected = steps(resumed, after, 1)
        state = pickle.loads(pickle.dumps(env.state_dict()))
        assert_same(steps(env, after, 1), expected, "after saving")
        assert_same(resumed.load_state_dict(state), obs)
        assert_same(steps(resumed, after, 1), expected, "after loading")


@pytest.mark.linux
@pytest.mark.parametrize(
    "factory",
    [
        functools.partial(normalized, "CartPole-v1"),
        functools.partial(normalized, "Ant-v5"),
        cheetah_with_a_view,
        Aliased,
        Hooked,
        envs.Image,
    ],
)
def test_envs_go_on_exactly(factory):
    assert_resumes(functools.partial(shmvec.ShmVectorEnv, [factory] * 3))


def test_envs_that_shared_a_global_generator_are_not_split():
    make = functools.partial(shmvec.ShmVectorEnv, [envs.DeclaredGlobal] * 2)
    with make(workers=1) as env, make(workers=2) as resumed:
        env.reset(seed=0), env.step([0, 0])
        with pytest.raises(shmvec.CheckpointError, match="same `workers`"):
            resumed.load_state_dict(env.state_dict())


def test_saving_leaves_views_alone_and_is_refused_within_a_step():
    with shmvec.ShmVecEnv([envs.Counter], copy=False) as env:
        env.reset()
        views = [env.step([0])[0] for _ in range(2)]
        env.state_dict()
        assert [view[0, 1] for view in views] == [1, 2]
    with shmvec.ShmVectorEnv([envs.Counter], workers=0) as env:
        env.reset()
        env.apply(lambda own: setattr(own, "_fault", env.state_dict))
        with pytest.raises(shmvec.ShmVecError, match="only set a flag"):
            env.step([0])


@pytest.mark.long
def test_global_generators_and_agents_go_on_exactly():
    make = functools.partial(shmvec.ShmVectorEnv, [envs.Global] * 2)
    assert_resumes(make, workers=("per_env", "auto"))
    factories = [simple_reference_v3.parallel_env] * 2
    assert_resumes(functools.partial(shmvec.multiagent.ShmMultiAgentEnv, factories), 20)


@pytest.mark.long
@settings(max_examples=examples(15))
@given(st.integers(1, 12), st.sampled_from(["NextStep", "SameStep"]))
def test_it_may_be_taken_at_any_step(before, mode):
    make = functools.partial(shmvec.ShmVectorEnv, envs.counters(3), autoreset_mode=mode)
    assert_resumes(make, before, 8, (0, 2))


@pytest.mark.long
@pytest.mark.linux
def test_atari_keeps_its_sticky_action():
    keywords = {"frameskip": 1, "repeat_action_probability": 0.6}
    make = functools.partial(shmvec.make_vec, "ale_py:ALE/Breakout-v5", 6, **keywords)
    assert_resumes(make, 30, 8)


def test_every_face_resumes_with_its_kept_calls(face):
    first, second = (face(envs.counters(3), workers=n, on_failure="restart") for n in (1, 3))
    first.reset()
    first.env.apply(lambda env, x: setattr(env.unwrapped, "gain", x), [2, 3, 4], keep=True)
    first.step()
    second.env.load_state_dict(first.env.state_dict())
    for _ in range(6):
        assert_same(tuple(second.step()), tuple(first.step()))
    second.env.processes[1].kill()
    assert second.step().failure[1] and second.step().rewards.tolist() == [2, 3, 4]


def test_a_pool_keeps_what_is_in_flight():
    def drain(pool):
        return [pool.recv() for _ in range(2)]

    make = functools.partial(
        shmvec.ShmEnvPool, envs.counters(length=1), 2, autoreset_mode="SameStep"
    )
    with make() as pool, make(workers=1) as resumed:
        pool.async_reset(seed=0)
        drain(pool)
        pool.send(np.arange(4) % 3)
        resumed.load_state_dict(pool.state_dict())
        assert_same(drain(resumed), drain(pool))
        resumed.send([0], [3])


@pytest.mark.linux
@pytest.mark.parametrize(
    ("factory", "part"),
    [(Connected, "line"), (functools.partial(gymnasium.make, "LunarLander-v3"), "world")],
)
def test_what_cant_be_saved_is_named_or_starts_again(factory, part):
    with shmvec.ShmVectorEnv([factory]) as env, shmvec.ShmVectorEnv([factory]) as resumed:
        obs = env.reset(seed=0)[0]
        with pytest.raises(shmvec.CheckpointError, match=f"env 0 .*{part}"):
            env.state_dict()
        resumed.load_state_dict(env.state_dict(allow_new_episodes=True))
        cut, fresh, _ = steps(resumed, 3)
    assert_same(cut[0], obs)
    assert cut[3][0] and "checkpoint" in cut[4]["failure"][0]
    assert (fresh[0] != obs).any()


def test_a_state_that_doesnt_fit_changes_nothing():
    def state_of(factories, **options):
        with shmvec.ShmVectorEnv(factories, workers=0, **options) as env:
            env.reset()
            return env.state_dict()

    good = state_of([envs.Counter] * 2)
    cut = good["payload"][:-9]
    bad = {
        "not the state_dict": {"weights": 1},
        "upgrade": {**good, "version": 99},
        "damaged": {**good, "payload": cut},
        "unpickled": {**good, "payload": cut, "crc32": zlib.crc32(cut)},
        "number of envs": state_of([envs.Counter]),
        "autoreset": state_of([envs.Counter] * 2, autoreset_mode="SameStep"),
        "observation": state_of([envs.Echo] * 2),
        "env 1 .*Aliased": state_of([envs.Counter, Aliased]),
    }
    with shmvec.ShmVectorEnv([envs.Counter] * 2) as env:
        env.reset()
        for t, (words, state) in enumerate(bad.items(), 1):
            with pytest.raises(shmvec.ShmVecError, match=words):
                env.load_state_dict(state)
            assert env.step([0, 0])[0][:, 1].tolist() == [t % 6] * 2


def test_a_failure_after_loading_replays(tmp_path):
    factories = envs.counters(1, 0, fault=envs.raise_key_error, at=3)
    with shmvec.ShmVectorEnv(factories, failure_dir=tmp_path) as env:
        env.reset()
        env.step([0])
        env.load_state_dict(env.state_dict())
        with pytest.raises(KeyError) as caught:
            steps(env, 2)
    assert (
        "KeyError" in run_python("-m", "shmvec.replay", caught.value.__cause__.replay_file).stderr
    )


@pytest.mark.long
def test_a_scripts_own_classes_resume_in_a_new_program(tmp_path):
    code = """
        import enum, pathlib, pickle, gymnasium, shmvec
        class Mood(enum.Enum):
            CALM, WILD = 0, 1
        class Own(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(2)
            def reset(self, seed=None, options=None):
                self.mood = Mood.WILD
                return 0, {}
            def step(self, action):
                return int(self.mood is Mood.WILD), 0, False, False, {}
        env, file = shmvec.ShmVectorEnv([Own]), pathlib.Path("state")
        env.load_state_dict(pickle.loads(file.read_bytes())) if file.exists() else env.reset()
        file.write_bytes(pickle.dumps(env.state_dict()))
        print(env.step([0])[0])
    """
    results = [run_python(script(tmp_path, code), cwd=tmp_path) for _ in range(2)]
    assert [x.stdout for x in results] == ["[1]\n"] * 2, results


@pytest.mark.skipif(np.__version__ < "2", reason="the files hold pickles of numpy 2")
@pytest.mark.parametrize("name", ["envs", "lanes"])
def test_a_stored_checkpoint_of_every_version_still_loads(name):
    """Each file also holds the next observations, as the release that wrote it gave them."""
    make = shmvec.make_vec if name == "envs" else shmvec.compiled.make_vec
    files = sorted(ROOT.glob(f"tests/data/checkpoint-v*/{name}.pickle"))
    assert files
    for file in files:
        state, expected = pickle.loads(file.read_bytes())
        with make("CartPole-v1", 2) as env:
            env.load_state_dict(state)
            np.testing.assert_allclose([env.step([0, 1])[0] for _ in expected], expected, 1e-5)


LOGGER = logging.getLogger(__name__)


def tally():
    tally.calls += 1
    return tally.calls


tally.calls = 0


class Logging(gymnasium.Wrapper):
    def step(self, action):
        LOGGER.debug("a step")
        obs, _, terminated, truncated, _ = self.env.step(action)
        return obs, float(tally()), terminated, truncated, {"parts": {"bonus": 1.0}, "speed": 2.0}


def test_a_new_env_resumes_one_with_a_logger_and_a_functions_attribute():
    factories = [lambda: Logging(gymnasium.make("CartPole-v1"))]
    with shmvec.ShmVectorEnv(factories) as env, shmvec.ShmVectorEnv(factories) as resumed:
        env.reset(seed=0)
        steps(env, 5)
        resumed.load_state_dict(env.state_dict())
        assert_same(steps(resumed, 5), steps(env, 5))


@functools.cache
def drawn_once(level):
    return np.random.random()


@functools.lru_cache(4, typed=True)
def progress(name, *, start):
    return {"level": start}


class Cached(gymnasium.RewardWrapper):
    def reward(self, _):
        progress("main", start=1)["level"] += 1
        return (
            drawn_once(progress("main", start=1)["level"] % 3) + progress("main", start=1)["level"]
        )


def test_state_behind_a_cache_goes_on_exactly():
    factories = [lambda: Cached(gymnasium.make("CartPole-v1"))]
    with shmvec.ShmVectorEnv(factories) as env, shmvec.ShmVectorEnv(factories) as resumed:
        env.reset(seed=0)
        steps(env, 2)
        resumed.load_state_dict(env.state_dict())
        assert_same(steps(resumed, 5), steps(env, 5))


@pytest.mark.linux
def test_atari_with_other_settings_is_refused():
    make = functools.partial(shmvec.make_vec, "ale_py:ALE/Breakout-v5", 1)
    with make(repeat_action_probability=0.0) as env, make() as other:
        env.reset(seed=0)
        with pytest.raises(shmvec.CheckpointError, match="repeat_action_probability was 0"):
            other.load_state_dict(env.state_dict())
