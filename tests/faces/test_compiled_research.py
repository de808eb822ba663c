"""Compiled envs: their guards, fields, parameters, infos, masks, and the rest of the face."""

import dataclasses
import functools
import os
import pickle
import signal
import sys
import types

import gymnasium
import numba
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from numpy.random import rand
from sb3_contrib import MaskablePPO

import shmvec
from docs.examples import key_door
from docs.examples.key_door import KEY_DOOR
from shmvec import compiled
from shmvec.sb3 import PPO, as_vec_env
from tests.envs import KILL
from tests.faces.test_rollouts import assert_rollouts_equal_steps
from tests.helpers import assert_same, handling, run_python

PRIZE = 1.0


def _reset(state, obs, rng):
    obs[0] = state[0] = 0


def _count(state, action, obs, rng, params):
    obs[0] = state[0] = state[0] + 1
    return PRIZE, False, state[0] >= params.length


COUNT = compiled.Env(
    reset=_reset,
    step=_count,
    state_size=1,
    params={"length": 99},
    observation_space=spaces.Discrete(10**9),
    action_space=spaces.Discrete(2),
)


@numba.njit
def _poke(state, i):
    state[i] = 7.0  # the straying line


helpers = types.ModuleType("helpers")
helpers.poke = _poke


@pytest.mark.long
def test_a_stray_index_in_a_helper_names_the_lane_and_the_line():
    def step(state, action, obs, rng):
        state[0] += 1  # The lane's state from before the step has to be found again.
        helpers.poke(state, action * int(state[0] == 1))
        return 0.0, False

    _poke(np.zeros(2), 1)  # Compiled with no checks.
    for options in ({}, {"workers": 2}):
        with compiled.make_vec(dataclasses.replace(COUNT, step=step), 4, **options) as env:
            env.reset()
            with pytest.raises(IndexError, match=r"(?s)lane 2 .*the straying line"):
                env.step([0, 0, 1, 0])
            assert options or env.state[3] == 0
            env.reset()
            env.step([0] * 4)


def test_the_line_is_found_from_the_state_and_generator_of_a_late_lane():
    def reset(state, obs, rng):
        state[0] = rng[0] % np.uint64(1000)

    def step(state, action, obs, rng):
        is_own = state[0] == rng[0] % np.uint64(1000) and state[0] != 0
        state[0] = -compiled.uniform(rng)
        helpers.poke(state, 9 * action * is_own)
        return 0.0, False

    with compiled.make_vec(dataclasses.replace(COUNT, reset=reset, step=step), 200) as env:
        env.reset(seed=0)
        with pytest.raises(IndexError, match=r"(?s)lane 197 .*the straying line"):
            env.step(np.arange(200) == 197)


def test_a_global_generator_is_refused_under_any_name_at_any_depth():
    def inner():
        return rand()

    outer = numba.njit(lambda: inner())
    with pytest.raises(compiled.CompileError, match="inner uses a generator"):
        compiled.make_vec(dataclasses.replace(COUNT, step=lambda s, a, o, r: (outer(), False)))


@pytest.mark.parametrize("options", [{}, {"workers": 1}])
def test_a_changed_global_is_seen(options, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "PRIZE", 2.0)
    with compiled.make_vec(COUNT, **options) as env:
        env.reset()
        assert env.step([0])[1] == 2


def test_helpers_keep_their_signatures_and_arrays_are_read_once():
    whole, table = numba.njit("int64(float64)")(lambda x: x), np.full(200_000, 2.7)
    definition = dataclasses.replace(COUNT, step=lambda s, a, o, r: (whole(table[0]), False))
    env = compiled.make_vec(definition)
    table[0] = 5
    assert env.reset() and env.step([0])[1] == 2


def test_plain_python_can_be_the_first_to_call_a_method_that_numpy_imports_late():
    code = """if True:
        from gymnasium.spaces import Discrete
        from shmvec import compiled
        env = compiled.make(compiled.Env(
            reset=lambda state, obs, rng: None,
            step=lambda state, action, obs, rng: (state.sum() + 3, False),
            state_size=2, observation_space=Discrete(1), action_space=Discrete(1),
        ))
        env.reset()
        print(env.step(0)[1])
    """
    assert run_python("-c", code).stdout.strip() == "3.0"


@pytest.mark.long
def test_it_runs_with_the_jit_disabled():
    code = "import shmvec.compiled as c; e = c.make_vec('Acrobot-v1', 2); e.reset(seed=0); "
    code += "print(e.step([0, 1])[0].round(5))"
    results = [run_python("-c", code, env={"NUMBA_DISABLE_JIT": x}) for x in "01"]
    assert results[0].stdout == results[1].stdout != "" and not results[1].stderr


@pytest.mark.linux
@pytest.mark.timeout(120, method="thread")
def test_an_interrupt_leaves_a_step_taken_by_all_lanes_or_none():
    env, actions = compiled.make_vec(COUNT, 5000, length=10**8), np.zeros(5000, int)
    env.reset(), env.step(actions)
    with handling(signal.SIGALRM, signal.default_int_handler):
        for _ in range(100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while True:
                    env.step(actions)
            obs = env.reset(options={"reset_mask": np.arange(5000) == 0})[0]
            assert (obs[1:] == env.state[1, 0]).all()


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"workers": 2, "on_failure": "restart"}])
def test_parameters_differ_by_lane_change_and_survive_a_restart(options):
    with compiled.make_vec(COUNT, 3, length=[1, 2, 3], **options) as env:
        env.reset()
        assert env.step([0] * 3)[3].tolist() == [True, False, False]
        env.set_attr("length", [9, 2, 2])
        if options:
            os.kill(env.stats()["workers"][0]["pid"], KILL)
        obs, _, _, truncated, info = env.step([0] * 3)
        assert truncated.tolist() == [False, True, True] and obs[0] == 0  # It ends only once.
        assert not options or info["_failure"].tolist() == [False, True, False]
        assert env.get_attr("length") == (9, 2, 2)
        with pytest.raises(ValueError, match="int64"):
            env.set_attr("length", 1.5)
        with pytest.raises(AttributeError, match="length"):
            env.set_attr("lenght", 1)


@pytest.mark.long
def test_an_ending_is_not_repeated_after_a_masked_reset_and_a_death():
    with compiled.make_vec(COUNT, 2, workers=1, on_failure="restart", length=1) as env:
        env.reset(), env.step([0, 0])
        env.reset(options={"reset_mask": np.array([True, False])})
        os.kill(env.stats()["workers"][0]["pid"], KILL)
        assert env.step([0, 0])[3].tolist() == [True, False]


@pytest.mark.long
def test_a_masked_reset_after_a_death_truncates_the_other_lanes():
    with compiled.make_vec(COUNT, 2, workers=1, on_failure="restart") as env:
        env.reset(), env.step([0, 0])
        os.kill(env.stats()["workers"][0]["pid"], KILL)
        assert env.reset(options={"reset_mask": np.array([True, False])})[0].tolist() == [0, 1]
        obs, _, _, truncated, info = env.step([0, 0])
        assert (obs.tolist(), truncated.tolist()) == ([1, 1], [False, True]) and info["failure"][1]


@pytest.mark.parametrize(
    ("env_id", "keywords", "options"),
    [
        ("CartPole-v1", {"sutton_barto_reward": True}, {"low": 0.2, "high": 0.2}),
        ("Pendulum-v1", {"g": 3.7}, {"x_init": 0, "y_init": 0}),
        ("MountainCar-v0", {"goal_velocity": 0.002}, {"low": 0.5, "high": 0.5}),
    ],
)
def test_built_in_envs_take_gymnasiums_keywords_and_options(env_id, keywords, options):
    env, reference = compiled.make(env_id, **keywords), gymnasium.make(env_id, **keywords)
    np.testing.assert_allclose(env.reset(options=options)[0], reference.reset(options=options)[0])
    for _ in range(9):
        action = np.ones_like(env.action_space.sample())[()] * (1 + ("Car-" in env_id))
        found, expected = env.step(action), reference.step(action)
        np.testing.assert_allclose(np.hstack(found[:3]), np.hstack(expected[:3]), 1e-5, 1e-6)
        if expected[2]:
            break


@pytest.mark.long
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_lanes_equal_their_plain_python_form_in_the_trainer_and_in_workers(mode):
    keywords = {"slip": 0.2, "max_episode_steps": 7}
    make = functools.partial(compiled.make_vec, KEY_DOOR, 3, autoreset_mode=mode, **keywords)
    factories = [functools.partial(compiled.make, KEY_DOOR, **keywords)] * 3
    reference = gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=mode)
    with make() as here, make(workers=2) as there:
        expected = reference.reset(seed=0)
        assert_same([env.reset(seed=0) for env in (here, there)], [expected] * 2)
        for t in range(30):
            expected = reference.step(actions := reference.action_space.sample())
            for env in (here, there):
                assert_same(env.step(actions), expected)
                assert_same(env.action_masks(), np.stack(reference.call("action_masks")))
            if t == 13:
                states = [pickle.loads(pickle.dumps(env.state_dict())) for env in (there, here)]
                for env, state in zip((here, there), states, strict=True):
                    env.reset()
                    assert_same(env.load_state_dict(state), expected[0])
        with pytest.raises(shmvec.CheckpointError, match="step function"):
            compiled.make_vec(COUNT, 3, autoreset_mode=mode).load_state_dict(states[0])
        assert "lanes" in here.report().placement and there.report().steps == 90


@pytest.mark.long
def test_the_example_passes_check_env_and_equals_its_numpy_twin():
    env, twin = compiled.make(KEY_DOOR, render_mode="ansi"), key_door.NumpyKeyDoor()
    check_env(env, skip_render_check=True)
    total, shift = 0, key_door.VIEW
    for seed in range(40):
        env.reset(seed=seed), twin.reset(seed=seed), env.action_space.seed(seed)
        twin.grid[shift:-shift, shift:-shift] = env.state.grid
        twin.position, twin.facing = (shift + env.state.row, shift + 2), env.state.facing
        for _ in range(key_door.LIMIT):
            found = env.step(action := env.action_space.sample(env.action_masks().astype("i1")))
            np.testing.assert_equal(found, twin.step(action))
            total += found[1]
            if found[2]:
                break
    assert total > 5 and "#" in env.render()


def test_evaluate_plays_each_seed_alone_and_step_goes_on():
    def lean(obs):
        return (obs[:, 2] > 0).astype(int)

    env = compiled.make_vec("CartPole-v1", 2)
    episodes, one = env.evaluate(lean, range(9), max_steps=40), compiled.make("CartPole-v1")
    for seed, length in enumerate(episodes.lengths):
        obs, over, steps = one.reset(seed=seed)[0], False, 0
        while not over and steps < 40:
            obs, _, over, *_ = one.step(lean(obs[None])[0])
            steps += 1
        assert (length, episodes.returns[seed], episodes.capped[seed]) == (steps, steps, not over)


class _TakesKeywords:
    """Takes the last allowed action, and checks that only an episode's first step is a start."""

    def __call__(self, obs, *, starts, masks):
        assert starts.tolist() == (obs == 0).tolist()
        return masks[:, 1].astype(int)


@pytest.mark.long
def test_evaluate_gives_starts_and_masks_and_names_each_episodes_lane():
    def step(state, action, obs, rng, params):
        obs[0] = state[0] = state[0] + 1
        return 1.0 * action, state[0] >= params.length

    def every_other(state, mask):
        mask[1] = state[0] % 2 == 0

    definition = dataclasses.replace(COUNT, step=step, action_mask=every_other)
    episodes = compiled.make_vec(definition, 2, length=[2, 5]).evaluate(_TakesKeywords(), range(3))
    assert episodes.envs.tolist() == [0, 1, 0]
    assert (episodes.lengths.tolist(), episodes.returns.tolist()) == ([2, 5, 2], [1, 3, 1])


def test_evaluate_plays_a_masked_model_with_its_masks():
    env = compiled.make_vec(KEY_DOOR, 2, max_episode_steps=9, autoreset_mode="SameStep")
    model = MaskablePPO("MultiInputPolicy", as_vec_env(env), seed=0)
    one = compiled.make(KEY_DOOR, max_episode_steps=9)
    for seed, found in enumerate(env.evaluate(model, range(3)).returns):
        obs, total, over = one.reset(seed=seed)[0], 0.0, False
        while not over:
            action = model.predict(obs, action_masks=one.action_masks(), deterministic=True)[0]
            obs, reward, terminated, truncated, _ = one.step(action)
            total, over = total + reward, terminated or truncated
        assert found == total


@pytest.mark.long
def test_padding_is_neither_counted_nor_shown_to_a_policy():
    def policy(obs):
        return np.zeros(len(obs), int), {"rows": np.full(len(obs), len(obs))}

    with compiled.make_vec(COUNT, 5, workers=2) as env:
        env.reset()
        env.step([0] * 5)
        assert env.rollout(policy, 2).extras["rows"].tolist() == [[3, 3, 3, 2, 2]] * 2
        assert env.report().steps == 15
        assert [block["steps"] for block in env.stats()["envs"]] == [3, 3]


@pytest.mark.long
@pytest.mark.linux
def test_start_method_is_taken():
    with compiled.make_vec(COUNT, 2, start_method="spawn") as env:
        env.reset()
        assert env.step([0, 0])[0].tolist() == [1, 1]
        # By default, a worker's parent is the template process.
        assert psutil.Process(env.stats()["workers"][0]["pid"]).ppid() == os.getpid()
    with pytest.raises(ValueError, match="spoon"):
        compiled.make_vec(COUNT, start_method="spoon")


@pytest.mark.long
@pytest.mark.linux
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("options", [{}, {"workers": 1}])
def test_a_call_within_a_call_is_refused_and_so_is_one_after_close(options):
    def slow(state, action, obs, rng):
        for _ in range(50_000_000 * action):
            state[0] += compiled.uniform(rng)
        obs[0] = action
        return 0.0, False

    def handler(*_):
        for call in calls:
            with pytest.raises(shmvec.ShmVecError, match="middle of another call"):
                call()
            refused.append(call)

    with compiled.make_vec(dataclasses.replace(COUNT, step=slow), **options) as env:
        env.reset(), env.step([0])
        refused = []
        calls = [
            env.reset,
            env.state_dict,
            functools.partial(env.step, [0]),
            functools.partial(env.load_state_dict, env.state_dict()),
            functools.partial(env.set_attr, "length", 1),
            functools.partial(env.rollout, np.zeros_like, 1),
            functools.partial(env.evaluate, np.zeros_like, [0]),
        ]
        with handling(signal.SIGALRM, handler):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            assert env.step([1])[0] == 1
        assert refused == calls
    for call in calls:
        with pytest.raises(shmvec.ClosedError, match=r"test_compiled_research.py:\d+"):
            call()


def test_a_policy_in_the_trainer_may_read_masks_but_not_step():
    env = compiled.make_vec(KEY_DOOR, 3, max_episode_steps=7, autoreset_mode="SameStep")
    env.reset(seed=0)
    first = env.action_masks().argmax(axis=1)
    assert_same(env.rollout(lambda _: env.action_masks().argmax(axis=1), 2).actions[0], first)
    with pytest.raises(shmvec.ShmVecError, match="middle of another call"):
        env.rollout(lambda _: env.step(first), 1)


@pytest.mark.long
def test_rollouts_of_dict_observations_equal_steps(monkeypatch):
    monkeypatch.setattr("tests.faces.test_rollouts.by_rule", _by_cells)
    make = functools.partial(
        compiled.make_vec, KEY_DOOR, 3, max_episode_steps=7, autoreset_mode="SameStep"
    )
    for options in ({}, {"workers": 2}):
        assert_rollouts_equal_steps(make(**options), make())


def _by_cells(obs):
    return obs["cells"].sum(axis=(1, 2, 3)) % 4


def test_sb3_and_gymnasiums_wrappers_take_it(recwarn):
    make = functools.partial(
        compiled.make_vec, KEY_DOOR, 8, max_episode_steps=9, autoreset_mode="SameStep"
    )
    for algorithm in (MaskablePPO, PPO):
        env = as_vec_env(make())
        env.set_attr("slip", 0.5, 1)
        model = algorithm("MultiInputPolicy", env, n_steps=32, n_epochs=1).learn(256)
        assert [x["l"] for x in model.ep_info_buffer] == [9] * 24 and len(
            model.ep_success_buffer
        ) == 24
        assert env.get_attr("slip")[:3] == [0, 0.5, 0]
    assert not [x for x in recwarn if "own loop" in str(x.message)]
    wrapped = gymnasium.wrappers.vector.NormalizeObservation(compiled.make_vec("CartPole-v1", 2))
    assert wrapped.reset()[0].shape == (2, 4) and wrapped.spec.max_episode_steps == 500
