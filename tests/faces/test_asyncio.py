"""The pool's partial batches, and `recv_async`."""

import asyncio
import functools

import numpy as np
import pytest

import shmvec
from tests import envs


def gated(path, **keywords):
    return envs.counters(fault=functools.partial(envs.wait_for, path), **keywords)


def test_min_size_drains_the_tail_and_a_call_waits_for_its_env_alone(tmp_path):
    with shmvec.ShmEnvPool(gated(tmp_path / "go"), workers="per_env") as pool:
        pool.reset()
        pool.send([], [])
        pool.send([0, 0, 0], [0, 2, 3])
        assert pool.apply(lambda env: env._obs[1], indices=[0, 1]) == [1, 0]
        assert sorted(pool.recv(min_size=2)[4]["env_id"]) == [0, 3]
        with pytest.raises(ValueError, match="min_size=1"):
            pool.recv(min_size=2)
        with pytest.raises(ValueError, match="from 1 to 4"):
            pool.recv(min_size=5)
        (tmp_path / "go").touch()
        assert pool.recv(min_size=1)[4]["env_id"].tolist() == [2]


@pytest.mark.parametrize("workers", [0, 2, "per_env"])
def test_cancelling_loses_nothing(workers):
    async def play(pool):
        sent, before, rng = np.zeros(4, int), np.zeros(4, int), np.random.default_rng(0)
        pool.async_reset()
        while sent.min() < 1000:
            try:
                wait = rng.uniform(0, 1e-3)
                task = asyncio.create_task(pool.recv_async(min_size=1))
                asyncio.get_running_loop().call_later(wait, task.cancel)
                obs, *_, info = await task
            except asyncio.CancelledError:
                continue
            ids = info["env_id"]
            assert obs.tolist() == np.stack([sent[ids], before[ids]], 1).tolist()
            before[ids] = sent[ids]
            sent[ids] += 10
            pool.send(sent[ids], ids)

    with shmvec.ShmEnvPool([envs.Echo] * 4, workers=workers) as pool:
        asyncio.run(play(pool))


def test_the_loop_runs_and_sends_during_a_restart(tmp_path):
    """The old worker's close() holds the restart up until the loop lets it go."""

    class Lingering(envs.Leaky):
        def close(self):
            if shmvec.env_index() == 0:
                (tmp_path / "closing").touch()
                envs.wait_for(tmp_path / "go")

    async def grow(pool):
        while not (tmp_path / "go").exists():
            pool.send([0], [0])
            if 1 in (await pool.recv_async(min_size=1))[4]["env_id"]:
                return None
        return await pool.recv_async(min_size=1)

    async def play(pool):
        growing = asyncio.create_task(grow(pool))
        while not (tmp_path / "closing").exists():
            await asyncio.sleep(0.005)
        pool.send([2], [1])
        (tmp_path / "go").touch()
        await growing

    options = {"workers": 2, "max_worker_memory": 150e6, "autoreset_mode": "SameStep"}
    with shmvec.ShmEnvPool([Lingering] * 2, **options) as pool:
        pool.reset()
        asyncio.run(play(pool))
        assert pool.apply(lambda env: env._obs[1], indices=1) == [1]


def test_a_failure_outlasts_a_cancelled_wait(tmp_path):
    def fault():
        envs.wait_for(tmp_path / "go")
        envs.raise_key_error()

    async def play(pool):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pool.recv_async(), 0.01)
        (tmp_path / "go").touch()
        await asyncio.sleep(0.05)
        with pytest.raises(KeyError):
            await pool.recv_async()

    with shmvec.ShmEnvPool(envs.counters(fault=fault)) as pool:
        pool.reset()
        pool.send([0] * 4)
        asyncio.run(play(pool))
