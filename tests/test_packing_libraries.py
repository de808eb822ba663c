"""Envs on real libraries share a process, and give the results of a process each."""

import ctypes.util

import gymnasium
import numpy as np
import pytest

import shmvec
from shmvec._os import usable_cores
from tests import packing_envs
from tests.helpers import assert_same

CORES = usable_cores()


@pytest.mark.long
@pytest.mark.linux
@pytest.mark.parametrize("kind", ["own", "third-party"])
def test_real_envs_are_packed_exactly(kind):
    names = list(packing_envs.SAFE)
    for name in names[:6] if kind == "own" else names[6:]:
        fns = [lambda name=name: packing_envs.SAFE[name]()] * (CORES + 1)
        seen = []
        for workers in ("auto", "per_env"):
            with shmvec.ShmVectorEnv(fns, workers=workers) as env:
                assert workers == "per_env" or len(env.processes) == CORES, env.report().placement
                env.action_space.seed(0)
                first = env.reset(seed=0)[0]
                seen.append([first, [env.step(env.action_space.sample())[:4] for _ in range(30)]])
        assert_same(*seen, name)


@pytest.mark.long
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_packed_mujoco_envs_draw_their_own_frames_also_after_a_restart(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")

    def frames(workers):
        def make(name):
            return lambda: gymnasium.make(name, render_mode="rgb_array", width=48, height=48)

        fns = [make("HalfCheetah-v5"), make("Walker2d-v5"), make("HalfCheetah-v5")]
        with shmvec.ShmVectorEnv(fns, workers=workers, on_failure="restart") as env:
            env.reset(seed=0)
            first = env.render()
            env.step([np.zeros(6), np.full(6, "x"), np.zeros(6)])  # Env 1 raises, and is rebuilt.
            env.step(np.zeros((3, 6)))
            return first, env.render()

    assert_same(frames(1), frames("per_env"))
