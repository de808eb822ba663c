"""On a real Ray with two nodes. `make test-cluster` runs these in a loopback-only network."""

import contextlib
import functools
import os
import time

import gymnasium
import numpy as np
import psutil
import pytest
import ray
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

import shmvec
from benchmarks.local_ray import add_node, local_cluster
from shmvec.cluster import RayNodes
from tests import envs
from tests.faces.test_pool import assert_each_env_follows_its_own_trajectory
from tests.helpers import (
    ROOT,
    assert_same,
    is_gone,
    python_of,
    run_python,
    script,
    start_python,
    wait_until,
)

TWO = RayNodes(2, resources={"simulator": 1})


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as cluster:
        yield cluster


def processes_of(env):
    """Workers, their templates, and the actors above those."""
    workers = [psutil.Process(worker["pid"]) for worker in env.stats()["workers"]]
    return {process.pid for worker in workers for process in (worker, *worker.parents()[:2])}


def test_with_no_cluster_it_says_how_to_connect():
    code = "import shmvec; shmvec.make_vec('CartPole-v1', nodes=shmvec.cluster.RayNodes(1))"
    assert 'ray.init(address="auto")' in run_python("-c", code).stderr


@pytest.mark.parametrize("env_id", ["Hopper-v5", "minigrid:MiniGrid-Fetch-5x5-N2-v0"])
def test_trajectories_equal_those_on_one_machine(cluster, env_id):
    make = functools.partial(
        shmvec.make_vec, env_id, 5, autoreset_mode="SameStep", max_episode_steps=9
    )
    with make(nodes=TWO) as env, make() as reference:
        assert_same(env.reset(seed=0), reference.reset(seed=0))
        for _ in range(30):
            actions = reference.action_space.sample()
            assert_same(env.step(actions), reference.step(actions))
        options = {"reset_mask": np.arange(5) == 3}
        assert_same(env.reset(options=options), reference.reset(options=options))


def test_rollouts_and_evaluations_equal_those_on_one_machine(cluster):
    def run(**options):
        fns = envs.counters(fault=envs.segfault, at=8)
        with shmvec.ShmVectorEnv(fns, on_failure="restart", **options) as env:
            env.reset(seed=0), env.step([0] * 4)
            rollout = env.rollout(envs.by_rule, 10)
            after = env.step([0] * 4)[:4]
            returns = env.evaluate(envs.by_rule, [0]).lengths
        return rollout.obs, rollout.truncated, rollout.infos[0], after, returns

    assert_same(run(nodes=TWO), run())


def test_a_reset_ends_the_rest_of_a_failed_rollout(cluster):
    def policy(obs):
        if obs[0, 0] == 0:
            raise KeyError("no such sensor")
        time.sleep(0.01)
        return envs.by_rule(obs)

    with shmvec.ShmVectorEnv(envs.counters(), nodes=TWO) as env:
        env.reset()
        with pytest.raises(KeyError):
            env.rollout(policy, 2000)
        env.reset()
        assert max(x["steps"] for x in env.stats()["envs"]) < 2000


def test_attributes_rendering_stats_and_close(cluster):
    with shmvec.make_vec(
        "CartPole-v1", 3, nodes=TWO, render_mode="rgb_array", start_timeout=np.inf
    ) as env:
        env.reset(), env.set_attr("gravity", [1, 2, 3]), env.step([0] * 3)
        assert env.get_attr("gravity") == (1, 2, 3) and env.render()[2].shape == (400, 600, 3)
        with pytest.raises(AttributeError):
            env.get_attr("gravty")
        stats, pids = env.stats()["envs"], processes_of(env)
        assert [(x["env"], x["steps"]) for x in stats] == [(0, 1), (1, 1), (2, 1)]
        assert len({x["node"] for x in stats}) == 2
    assert wait_until(lambda: all(map(is_gone, pids)))


def test_the_pool_returns_the_first_that_are_ready(cluster, tmp_path):
    factory = functools.partial(gymnasium.make, "CartPole-v1")
    with shmvec.ShmEnvPool([factory] * 6, 2, nodes=TWO) as pool:
        assert_each_env_follows_its_own_trajectory(pool, factory, 100)
    stuck = envs.counters(fault=functools.partial(envs.wait_for, tmp_path / "never"))
    with shmvec.ShmEnvPool(stuck, 1, nodes=TWO) as pool:
        pool.async_reset()
        seen = []
        while seen.count(3) < 20:  # It shares its node with the stuck env.
            seen += pool.recv()[4]["env_id"].tolist()
            pool.send([0], seen[-1:])
        assert seen.count(2) <= 1


def test_no_node_starves_under_a_slow_policy(cluster):
    with shmvec.ShmEnvPool(envs.counters(2), 1, nodes=TWO) as pool:
        pool.async_reset()
        seen = []
        for _ in range(60):
            pool.stats()  # A node answers in order, so both results are waiting after this.
            seen += pool.recv()[4]["env_id"].tolist()
            pool.send([0], seen[-1:])
    assert np.count_nonzero(np.diff(seen)) >= 54, "they should take turns"


def test_a_silent_node_is_reported_while_another_keeps_the_pool_going(cluster, monkeypatch):
    with shmvec.ShmEnvPool(envs.counters(2), 1, nodes=TWO) as pool:
        actor = psutil.Process(pool.stats()["envs"][1]["pid"]).parents()[1]
        pool.async_reset()
        monkeypatch.setattr("shmvec._cluster.remote._SILENCE", 2.0)
        actor.suspend()
        try:
            with pytest.raises(shmvec.WorkerDiedError, match="did not answer") as caught:
                wait_until(lambda: pool.send([0], pool.recv()[4]["env_id"]), 30)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                actor.kill()
        assert caught.value.env_index == 1


@pytest.mark.parametrize("fault", [envs.raise_key_error, envs.segfault, envs.hang_in_python])
def test_errors_keep_their_env_and_stack_and_add_the_node(cluster, fault, tmp_path):
    with shmvec.ShmVecEnv(
        envs.counters(fault=fault, once=tmp_path / "once"), nodes=TWO, step_timeout=1
    ) as env:
        env.reset()
        with pytest.raises((KeyError, shmvec.ShmVecError)) as caught:
            env.step([0] * 4)
        error = caught.value.__cause__ or caught.value
        assert (
            error.env_index == 2
            and fault.__name__ in error.stack
            and f"node {error.node}" in str(error)
        )
        env.reset()
        assert env.step([0] * 4)[0][:, 1].tolist() == [1] * 4


def test_a_worker_on_a_node_is_restarted(cluster, caplog):
    with shmvec.ShmVecEnv(
        envs.counters(fault=envs.segfault, at=2), nodes=TWO, on_failure="restart"
    ) as env:
        env.reset(), env.step([0] * 4)
        assert env.step([0] * 4)[2].tolist() == [False, False, True, False]
    assert "SIGSEGV" in caplog.text


def test_a_request_that_cannot_be_met_says_what_is_missing(cluster):
    with pytest.raises(shmvec.EnvTimeoutError, match=r"lacks 2 GPU \(0 free\)"):
        shmvec.ShmVecEnv(envs.counters(), nodes=RayNodes(2, gpus=1), start_timeout=1)


def test_a_lost_node_is_raised_and_reset_mends_it(cluster):
    with shmvec.ShmVecEnv(envs.counters(), nodes=TWO) as env:
        env.reset()
        cluster.remove_node(cluster.list_all_nodes()[1], allow_graceful=False)
        with pytest.raises(shmvec.WorkerDiedError, match=r"node .* was lost in step"):
            while True:  # An actor outlives its node by a moment.
                env.step([0] * 4)
        add_node(cluster)
        assert env.reset()[:, 0].tolist() == [0, 1, 2, 3]


def test_sb3_trains_on_while_a_node_is_removed(cluster):
    lost = []

    class Saboteur(BaseCallback):
        def _on_step(self):
            lost.extend(info for info in self.locals["infos"] if "failure" in info)
            if self.n_calls == 12:
                cluster.remove_node(cluster.list_all_nodes()[1], allow_graceful=False)
                assert wait_until(lambda: any(map(is_gone, before)))
            return True

    with shmvec.ShmVecEnv(envs.counters(), nodes=TWO, on_failure="restart") as env:
        before = processes_of(env)
        env.set_attr("gain", 3)
        assert (
            PPO("MlpPolicy", env, n_steps=32, n_epochs=1).learn(128, Saboteur()).num_timesteps
            == 128
        )
        assert env.get_attr("gain") == [3] * 4
    add_node(cluster)
    assert [(x["TimeLimit.truncated"], x["terminal_observation"][1]) for x in lost] == [
        (True, 2)
    ] * 2
    assert wait_until(lambda: all(map(is_gone, before)))


def test_the_trainers_death_leaves_no_actor_and_no_worker(cluster, tmp_path):
    code = f"""
        import psutil, ray, shmvec
        ray.init("{ray.get_runtime_context().gcs_address}", logging_level="ERROR")
        env = shmvec.make_vec("CartPole-v1", 2, nodes=shmvec.cluster.RayNodes(2))
        workers = [psutil.Process(worker["pid"]) for worker in env.stats()["workers"]]
        pids = [str(x.pid) for worker in workers for x in (worker, *worker.parents()[:2])]
        print(f"pids {{' '.join(pids)}}\\n", end="")
        input()
    """
    with start_python(script(tmp_path, code), env=dict(os.environ)) as trainer:
        # Ray tells every driver, on its stdout, of the nodes that earlier tests removed.
        line = next(line for line in trainer.stdout if line.startswith("pids"))
        pids = [int(pid) for pid in line.split()[1:]]
        trainer.kill()
    assert len(pids) == 6 and wait_until(lambda: all(map(is_gone, pids)), 60)


def test_the_docs_example_runs(cluster, tmp_path):
    address = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    result = run_python(script(tmp_path, python_of(ROOT / "docs/systems.md")), env=address)
    assert result.returncode == 0, result.stderr
