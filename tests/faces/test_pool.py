import collections
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from shmvec import ShmEnvPool, ShmVecError
from tests import envs
from tests.helpers import assert_same, wait_until


def assert_each_env_follows_its_own_trajectory(pool, factory, batches):
    references = [gymnasium.vector.SyncVectorEnv([factory]) for _ in range(pool.num_envs)]
    expected = [
        (env.reset(seed=7 + i)[0], [0], [False], [False]) for i, env in enumerate(references)
    ]
    pool.async_reset(seed=7)
    for _ in range(batches):
        *result, info = pool.recv()
        actions = np.array([pool.action_space.sample() for _ in info["env_id"]])
        pool.send(actions, info["env_id"])
        for row, env in enumerate(info["env_id"]):
            np.testing.assert_equal([x[row] for x in result], [x[0] for x in expected[env]])
            expected[env] = references[env].step(actions[[row]])[:4]


@pytest.mark.parametrize(("workers", "batch_size"), [(1, 2), (2, 3), (3, 7), ("per_env", 1)])
def test_each_env_follows_its_own_trajectory(workers, batch_size):
    factory = functools.partial(gymnasium.make, "CartPole-v1")
    with ShmEnvPool([factory] * 7, batch_size, workers=workers) as pool:
        assert_each_env_follows_its_own_trajectory(pool, factory, 200)


def test_no_env_starves():
    with ShmEnvPool(envs.counters(8), 2) as pool:
        pool.async_reset()
        served = collections.Counter()
        for t in range(40):
            resets_and_steps = 8 + 2 * t
            assert wait_until(
                lambda n=resets_and_steps: (
                    sum(x["steps"] + x["episodes"] for x in pool.stats()["envs"]) == n
                )
            )
            ids = pool.recv()[4]["env_id"]
            pool.send([0, 0], ids)
            served.update(ids.tolist())
        assert min(served[env] for env in range(8)) >= 8


@pytest.mark.parametrize("phase", ["step", "reset"])
def test_a_slow_env_holds_up_only_itself(tmp_path, phase):
    fault = functools.partial(envs.wait_for, tmp_path / "go")
    with ShmEnvPool(envs.counters(fault=fault, phase=phase), 2) as pool:
        pool.async_reset()
        seen = []
        for _ in range(50):
            seen += (ids := pool.recv()[4]["env_id"]).tolist()
            pool.send([0, 0], ids)
        assert seen.count(2) <= 1
        (tmp_path / "go").touch()
        while 2 not in (ids := pool.recv()[4]["env_id"]):
            pool.send([0, 0], ids)


def test_a_hang_is_found_even_if_recv_never_has_to_wait():
    with ShmEnvPool(envs.counters(fault=envs.hang_in_python), 1, step_timeout=0.3) as pool:
        pool.async_reset()
        with pytest.raises(TimeoutError, match="env 2"):
            while True:
                pool.send([0], pool.recv()[4]["env_id"])


def test_a_recv_that_times_out_loses_nothing(tmp_path):
    with ShmEnvPool(envs.counters(fault=functools.partial(envs.wait_for, tmp_path / "go"))) as pool:
        pool.reset(), pool.send([0, 1, 2, 0])
        for timeout in (0, 0.1):
            with pytest.raises(TimeoutError):
                pool.recv(timeout)
        (tmp_path / "go").touch()
        _, rewards, _, _, info = pool.recv()
        assert dict(zip(info["env_id"], rewards, strict=True)) == {0: 1, 1: 2, 2: 3, 3: 1}


def test_misuse_is_an_immediate_error():
    with ShmEnvPool(envs.counters(), 2) as pool:
        with pytest.raises(ShmVecError, match="has 0"):
            pool.recv()
        pool.async_reset(env_id=[0])
        with pytest.raises(ShmVecError, match="before send"):
            pool.send([0], [1])
        pool.async_reset()
        first, second = pool.recv()[4]["env_id"], pool.recv()[4]["env_id"]
        pool.send([0], first[:1])
        for ids, message in (
            (first, "twice"),
            (second[[0, 0]], "twice"),
            ([0, 4], "no env 4"),
            ([-1, 0], "no env -1"),
            ([0.5, 1], "ints"),
        ):
            with pytest.raises(ShmVecError, match=message):
                pool.send([0, 0], ids)
        with pytest.raises(ShmVecError, match="expected 2 actions"):
            pool.send([0], second)
        with pytest.raises(ShmVecError, match="has 1"):
            pool.recv()
        assert pool.step([0], first[1:])[0][:, 1].tolist() == [1, 1]
    with pytest.raises(ValueError, match="batch_size"):
        ShmEnvPool(envs.counters(), 5)


@pytest.mark.parametrize("keep", [False, True])
def test_seeds_and_options_are_per_env_and_can_be_kept(keep):
    with ShmEnvPool(envs.counters(2, length=1), workers=1) as pool:
        obs, info = pool.reset([5, 5], [{"level": 1}, {"level": 2}], keep_options=keep)
        assert obs[0, 2] == obs[1, 2] and info["level"].tolist() == [1, 2]
        pool.step([0, 0])
        assert list(pool.step([0, 0])[4].get("level", [])) == [1, 2] * keep
        pool.async_reset(4, {"level": 9}, env_id=[1]), pool.send([0], [0])
        again, *_, info = pool.recv()
        assert again[0, 2] == obs[1, 2] and info["level"].tolist() == [9, 0]


def test_batches_of_different_dtypes_can_be_in_flight_at_once():
    factory = functools.partial(envs.Scripted, None, spaces.Box(0, 1, (2,)))
    actions = [np.full((1, 2), 0.1, dtype) for dtype in (np.float16, np.float64, np.float32)]
    with ShmEnvPool([factory] * 3, workers=1) as pool:
        pool.reset()
        for env, action in enumerate(actions):
            pool.send(action, [env])
        assert_same(list(pool.get_attr("action")), [action[0] for action in actions])
        assert pool.recv()[4]["env_id"].tolist() == [0, 1, 2]
