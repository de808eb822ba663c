"""Envs share a process only on evidence."""

import ctypes.util
import os
import time
import warnings

import gymnasium
import numpy as np
import pytest

import shmvec
from shmvec._blocks.packing import Packing
from shmvec._os import usable_cores
from tests import packing_envs
from tests.helpers import assert_same, run_python, script
from tests.packing_envs import SAFE, UNSAFE

COUNT = 2 * usable_cores()


def by_name(name):
    """So that workers take the factory from its module, with the globals that envs would share."""
    return lambda: packing_envs.SAFE[name]()


def trajectory(fns, **options):
    with shmvec.ShmVectorEnv(fns, **options) as env:
        env.action_space.seed(0)
        first = env.reset(seed=0)[0]
        steps = [env.step(env.action_space.sample())[:4] for _ in range(40)]
        return len(env.processes), [first, steps]


@pytest.mark.parametrize("name", SAFE)
def test_what_keeps_to_itself_is_packed_and_changes_no_result(name):
    workers, packed = trajectory([by_name(name)] * COUNT)
    assert workers == usable_cores()
    assert_same(packed, trajectory([by_name(name)] * COUNT, workers="per_env")[1])


@pytest.mark.parametrize("name", UNSAFE)
def test_what_may_not_is_kept_apart_with_its_reason(name, monkeypatch):
    factory, text = UNSAFE[name]
    monkeypatch.chdir(os.getcwd()), monkeypatch.setenv("PORT", "0")
    packing = Packing()
    reasons = [packing.try_out(factory, factory)[1] for _ in range(2)]
    assert text in (reasons[0] or reasons[1] or "packed")


@pytest.mark.parametrize("name", ["np.random", "a global that is held", "a factory that counts"])
def test_such_envs_get_a_process_each(name):
    assert trajectory([lambda: packing_envs.UNSAFE[name][0]()] * COUNT)[0] == COUNT


def test_a_scripts_own_classes_are_judged_alike(tmp_path):
    code = f"""
        import shmvec
        {open(packing_envs.__file__).read().replace(chr(10), chr(10) + " " * 8)}
        for factory in (Elaborate, cleanrl_control, ClassList, UNSAFE["a mutable global"][0]):
            with shmvec.ShmVectorEnv([factory] * {COUNT}) as env:
                print(len(env.processes))
    """  # noqa: SIM115
    result = run_python(script(tmp_path, code))
    assert result.stdout.split() == [str(x) for x in [usable_cores()] * 2 + [COUNT] * 2], result


def notices(fns, **options):
    with warnings.catch_warnings(record=True) as caught, shmvec.ShmVectorEnv(fns, **options) as env:
        warnings.simplefilter("always")
        env.reset()
        for _ in range(220):
            env.step(np.zeros(len(fns), int))
    return [str(warning.message) for warning in caught]


def test_envs_that_compute_in_a_process_each_get_one_notice():
    [notice] = notices([packing_envs.ClassList] * COUNT)
    assert "ClassList.seen" in notice and 'workers="cores"' in notice


def test_there_is_no_notice_if_they_wait_or_the_user_has_chosen():
    assert not notices([packing_envs.rewarded(lambda self: time.sleep(1e-4) or 0)] * COUNT)
    assert not notices([packing_envs.Refusing] * COUNT)
    assert not notices([packing_envs.ClassList] * COUNT, workers="per_env")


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
