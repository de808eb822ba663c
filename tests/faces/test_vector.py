import functools
import multiprocessing
import time

import gymnasium
import minigrid
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import shmvec
from shmvec import ShmVectorEnv
from tests import envs
from tests.helpers import assert_same

gymnasium.register_envs(minigrid)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "Hopper-v5", "Blackjack-v1", "MiniGrid-Fetch-5x5-N2-v0"]
)
def test_results_equal_syncs(env_id, mode):
    fns = [functools.partial(gymnasium.make, env_id, max_episode_steps=15)] * 5
    reference, chance = SyncVectorEnv(fns, autoreset_mode=mode), np.random.default_rng(0)
    with ShmVectorEnv(fns, autoreset_mode=mode, workers=2) as env:
        assert env.metadata == reference.metadata and env.action_space == reference.action_space
        assert_same(env.reset(seed=4), reference.reset(seed=4))
        for t in range(80):
            actions = reference.action_space.sample()
            assert_same(result := env.step(actions), reference.step(actions))
            mask = (chance.random(5) < 0.05) | (
                (result[2] | result[3]) & (mode is AutoresetMode.DISABLED)
            )
            if mask.any():
                options = {"reset_mask": mask}
                assert_same(
                    env.reset(seed=t, options=options),
                    reference.reset(seed=t, options=dict(options)),
                )
                assert "reset_mask" in options


def test_a_partial_reset_repeats_the_others_even_if_the_caller_edited_them():
    with ShmVectorEnv([envs.Image] * 2) as env:
        env.reset()
        env.step([0, 0])[0][:] = 9
        obs = env.reset(options={"reset_mask": np.array([True, False])})[0]
        assert obs.max(axis=(1, 2, 3)).tolist() == [0, 1]


def test_an_image_beside_a_mission_string_goes_through_shared_memory():
    def factory():
        return minigrid.wrappers.RGBImgObsWrapper(
            gymnasium.make("MiniGrid-Empty-8x8-v0"), tile_size=16
        )

    with ShmVectorEnv([factory] * 2) as env:
        obs = env.reset()[0]
        assert (
            obs["mission"] == ("get to the green goal square",) * 2
            and not obs["image"].flags.owndata
        )


def test_vector_wrappers_work():
    def run(env):
        env = wrappers.RecordEpisodeStatistics(
            wrappers.NormalizeObservation(wrappers.ClipReward(env, 0, 0.5))
        )
        env.reset(seed=0)
        results = [env.step(np.ones(3, int))[:4] for _ in range(30)]
        env.close()
        return results, list(env.return_queue)

    assert_same(
        run(shmvec.make_vec("CartPole-v1", 3)), run(gymnasium.make_vec("CartPole-v1", 3, "sync"))
    )


def test_make_vec_sorts_its_keywords_and_its_spec_makes_another():
    keywords = {"wrappers": [gymnasium.wrappers.ClipAction], "g": 3.0, "render_mode": "rgb_array"}
    with (
        shmvec.make_vec("Pendulum-v1", 3, workers=1, **keywords) as env,
        shmvec.make_vec(env.spec) as again,
    ):
        assert len(env.processes) == 1 and env.get_attr("g") == again.get_attr("g") == (3.0,) * 3
        again.reset(seed=[1, 2, 3])
        assert again.np_random_seed == (1, 2, 3) and again.render()[2].shape == (500, 500, 3)


def test_attributes_follow_gymnasiums_rules():
    with ShmVectorEnv([lambda: gymnasium.Wrapper(envs.Counter())] * 2) as env:
        env.reset()
        env.set_attr("gain", [2, 3])
        assert env.step([0, 0])[1].tolist() == [2, 3] and env.get_attr("method") == (0, 0)
        for misuse in (
            lambda: env.set_attr("gain", [1]),
            lambda: env.call("reset"),
            lambda: env.reset(seed=[1]),
        ):
            with pytest.raises(ValueError):
                misuse()
        with pytest.raises(TypeError):
            env.step(0)


@pytest.mark.parametrize(
    ("mask", "error"),
    [
        ([True, False], TypeError),
        (np.ones(3, bool), ValueError),
        (np.ones(2), TypeError),
        (np.zeros(2, bool), ValueError),
    ],
)
def test_a_bad_reset_mask_gets_gymnasiums_error(mask, error):
    with ShmVectorEnv(envs.counters(2)) as env, pytest.raises(error, match="reset_mask"):
        env.reset(options={"reset_mask": mask})


def test_misuse_of_the_async_pairs_gets_gymnasiums_errors():
    env = ShmVectorEnv(envs.counters(2))
    for name in ("reset", "step", "call"):
        with pytest.raises(NoAsyncCallError) as caught:
            getattr(env, f"{name}_wait")()
        assert caught.value.name == name
    env.reset_async()
    with pytest.raises(AlreadyPendingCallError) as caught:
        env.step_async([0, 0])
    assert caught.value.name == "reset"
    with pytest.warns(UserWarning, match="pending"):
        env.close(terminate=True)
    with pytest.raises(ClosedEnvironmentError):
        env.reset()


@pytest.mark.parametrize("wait_again", [False, True])
def test_a_wait_that_times_out_leaves_no_stale_reply(tmp_path, wait_again):
    with ShmVectorEnv(
        envs.counters(fault=functools.partial(envs.wait_for, tmp_path / "go"))
    ) as env:
        env.reset(), env.step_async([0] * 4)
        with pytest.raises(multiprocessing.TimeoutError):
            env.step_wait(0.05)
        (tmp_path / "go").touch()
        rewards = env.step_wait()[1] if wait_again else env.step([2] * 4)[1]
        assert rewards.tolist() == [1 if wait_again else 3] * 4


def test_observation_modes():
    fns = [functools.partial(envs.Scripted, spaces.Box(0, high, (1,))) for high in (1, 2)]
    with pytest.raises(RuntimeError, match="observation_space of env 1"):
        ShmVectorEnv(fns)
    with ShmVectorEnv(fns, observation_mode="different") as env:
        assert env.observation_space.high.tolist() == [[1], [2]]
    pair = spaces.Box(0, 5, (2, 1)), spaces.Box(0, 5, (1,))
    with ShmVectorEnv(fns, observation_mode=pair) as env:
        assert (env.observation_space, env.single_observation_space) == pair
    for bad in ({"observation_mode": "any"}, {"worker": print}, {"max_concurrency": 0}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            ShmVectorEnv(fns, **bad)


def test_max_concurrency_holds():
    def timed():
        start = time.monotonic()
        time.sleep(0.02)
        return {"info": {"start": start, "end": time.monotonic()}}

    with ShmVectorEnv([envs.Scripted] * 5, max_concurrency=2) as env:
        env.reset(), env.set_attr("script", timed)
        for _ in range(3):
            info = env.step(np.zeros(5, int))[4]
            assert max(((info["start"] <= t) & (t < info["end"])).sum() for t in info["start"]) <= 2


def test_make_vec_points_a_factory_to_the_class():
    with pytest.raises(TypeError, match=r"use ShmVectorEnv\(\[factory\]"):
        shmvec.make_vec(envs.Counter, 2)
