import collections
import enum
import functools
import sys
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import shmvec
from tests import envs
from tests.helpers import assert_same, examples, run_python, script

Side = enum.Enum("Side", {"LEFT": "l", "RIGHT": (1, 2)})
Level = enum.IntEnum("Level", "LOW HIGH")
Rights = enum.Flag("Rights", "READ WRITE")
Point = collections.namedtuple("Point", "x y")
MEMBERS = st.sampled_from([*Side, *Level, Rights(0), Rights.READ, Rights(3)])
INTS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, np.float32, np.float64]
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, max_side=3)
SPACES = st.recursive(
    st.builds(
        spaces.Box, st.just(0), st.just(1), SHAPES, st.sampled_from([*INTS, *FLOATS, np.bool_])
    )
    | st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-3, 3))
    | st.builds(
        spaces.MultiDiscrete, st.sampled_from([[2, 3], [[2], [5]]]), st.sampled_from(INTS[:4])
    )
    | st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]]))
    | st.builds(spaces.Text, st.integers(1, 5))
    | st.builds(envs.Colour)
    | st.builds(lambda: spaces.Sequence(spaces.Discrete(3)))
    | st.builds(lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)))
    | st.builds(lambda: spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))])),
    lambda inner: (
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3))
        | st.builds(spaces.Dict, st.dictionaries(st.sampled_from("abc"), inner, min_size=1))
    ),
    max_leaves=6,
)
VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3))
    | st.sampled_from([*INTS, *FLOATS, np.bool_, np.complex64]).flatmap(
        lambda x: hnp.from_dtype(np.dtype(x)).map(x)
    )
    | hnp.arrays(
        hnp.scalar_dtypes().filter(lambda x: x.kind not in "mM"),
        hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
    | st.just(np.arange(5000.0))
    | MEMBERS
    | st.binary(max_size=3)
    | st.text("ab", max_size=3).map(np.str_)
    | st.frozensets(st.integers(), max_size=2)
    | st.builds(
        lambda kind, item, count: kind([item] * count),
        st.sampled_from([list, tuple]),
        st.sampled_from([1, 2**63, 0.5, True, np.float32(2), np.True_, np.int8(-1)]),
        st.sampled_from([0, 1, 2, 17, 600]),
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=2) | st.integers(0, 2) | MEMBERS, inner, max_size=3)
        | st.builds(Point, inner, inner)
        | st.dictionaries(st.text(max_size=2), inner, max_size=2).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


def scripted(count=2, observation=None, action=None, face=shmvec.ShmVectorEnv, **options):
    env = face([functools.partial(envs.Scripted, observation, action)] * count, **options)
    env.reset()
    return env


@pytest.mark.long
@settings(max_examples=examples(60))
@given(SPACES)
def test_any_space_makes_the_round_trip(space):
    reference = [envs.Scripted(space, space) for _ in range(3)]

    def batched(items):
        return concatenate(space, items, create_empty_array(space, 3))

    with scripted(3, space, space, workers=2, autoreset_mode="SameStep") as env:
        assert_same(
            env.reset(seed=0)[0], batched([x.reset(seed=i)[0] for i, x in enumerate(reference)])
        )
        actions = [x.action_space.sample() for x in reference]
        assert_same(env.step(batched(actions))[0], batched([x.step(0)[0] for x in reference]))
        assert_same(batched(env.get_attr("action")), batched(actions))
        env.set_attr("script", {"done": True})
        assert_same(
            list(env.step(batched(actions))[4]["final_obs"]), [x.step(0)[0] for x in reference]
        )


@pytest.mark.long
def test_any_info_arrives_as_it_was():
    with scripted(face=shmvec.ShmVecEnv, workers=1) as env:

        @settings(max_examples=examples(300))
        @given(
            st.lists(
                st.dictionaries(st.text(max_size=2), VALUES, max_size=4), min_size=2, max_size=2
            )
        )
        def check(infos):
            for i, info in enumerate(infos):
                env.set_attr("script", {"info": info}, i)
            assert_same(env.step([0, 0])[3], [{**x, "TimeLimit.truncated": False} for x in infos])

        check()
        for size in range(600):  # More forms than a worker will announce.
            env.set_attr("script", {"info": {f"key{size}": size}})
            assert env.step([0, 0])[3][1][f"key{size}"] == size


@pytest.mark.long
def test_info_columns_equal_gymnasiums():
    numbers = st.sampled_from([1, 1.0, True, np.float32(0), np.int8(1), np.True_])
    fields = {
        "a": numbers,
        "b": st.just(np.arange(2.0)),
        "member": MEMBERS,
        "c": st.fixed_dictionaries({}, optional={"d": numbers}),
    }
    reference = gymnasium.vector.SyncVectorEnv([envs.Scripted] * 3)
    reference.reset()
    with scripted(3, workers=2) as env:

        @settings(max_examples=examples(200))
        @given(
            st.lists(st.fixed_dictionaries({}, optional=fields), min_size=3, max_size=3),
            st.booleans(),
        )
        def check(infos, alike):
            for each in (env, reference):
                each.set_attr("script", [{"info": infos[0] if alike else x} for x in infos])
            assert_same(env.step([0] * 3)[4], reference.step([0] * 3)[4])

        check()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "HalfCheetah-v5", "FrozenLake-v1"])
def test_an_ordinary_step_pickles_nothing_and_writes_to_no_file(env_id):
    from stable_baselines3.common.env_util import make_vec_env

    traffic = {"dumps", "dump", "loads", "load", "pwrite", "pread", "write", "send"}

    def watch(seen):
        sys.setprofile(lambda _, event, called: event == "c_call" and seen.append(called.__name__))

    class Spy(gymnasium.Wrapper):
        def step(self, action):
            self.left -= 1
            if self.left in (0, 100):
                watch(self.seen) if self.left else sys.setprofile(None)
            return self.env.step(action)

    keywords = {"env_kwargs": {"max_episode_steps": 10}, "wrapper_class": Spy}
    with make_vec_env(env_id, 2, vec_env_cls=shmvec.ShmVecEnv, **keywords) as env:
        env.set_attr("seen", []), env.set_attr("left", 200), env.reset()
        actions, seen = np.stack([env.action_space.sample()] * 2), []
        for t in range(200):  # The first episodes announce the forms of their infos.
            if t == 100:
                watch(seen)
            env.step(actions)
        sys.setprofile(None)
        for called in (seen, *env.get_attr("seen")):
            assert "release" in called and not traffic.intersection(called)


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (spaces.Discrete(3), np.array([1, 2])),
        (spaces.Discrete(3), [1, 2]),
        (spaces.Discrete(3), [1, np.int8(2)]),
        (spaces.MultiBinary(2), np.ones((2, 2), np.float32)),
        (spaces.Box(0, 1, (2,)), np.full((2, 2), 0.1)),
        (spaces.Box(0, 1, (2,)), [[0.1, 0.2], [0.3, 0.4]]),
        (spaces.Box(0, 1, ()), np.array([0.1, 0.2], np.float32)),
        (
            spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1, (1,))),
            [{"a": 1, "b": np.ones(1)}] * 2,
        ),
        (
            spaces.Tuple([spaces.Discrete(2), spaces.Text(3)]),
            [(np.int64(0), "a"), (np.int64(1), "bc")],
        ),
    ],
)
def test_actions_arrive_as_the_caller_gave_them(space, actions):
    with scripted(action=space, face=shmvec.ShmVecEnv) as env:
        for batch in (actions, [space.sample(), space.sample()], actions, actions):
            env.step(batch)
            assert_same(env.get_attr("action"), list(batch))


def test_an_env_may_keep_and_edit_its_action():
    class Hoarder(envs.Scripted):
        kept = ()

        def step(self, action):
            action += 1
            self.kept += (action,)
            return super().step(action)

    with shmvec.ShmVectorEnv([lambda: Hoarder(None, spaces.Box(0, 9, (1,)))] * 2, workers=1) as env:
        env.reset()
        env.step(np.array([[1.0], [2.0]])), env.step(np.array([[5.0], [6.0]]))
        assert np.ravel(env.get_attr("kept")).tolist() == [2, 6, 3, 7]


@pytest.mark.parametrize("kind", [shmvec.ShmVecEnv, shmvec.ShmVectorEnv])
@pytest.mark.parametrize(
    "actions", [np.ones((2, 2)), np.ones((3, 1)), np.ones(3), [[1, 1], [1, 1], [1]]]
)
def test_a_bad_batch_is_refused_before_anything_is_sent(kind, actions):
    with scripted(3, action=spaces.Box(0, 1, (2,)), face=kind) as env:
        env.step(np.zeros((3, 2)))
        with pytest.raises(shmvec.SpaceMismatchError, match="expected"):
            env.step(actions)
        env.step(np.zeros((3, 2)))
        assert [x["steps"] for x in env.stats()["envs"]] == [2] * 3


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (
            {"obs": {"x": np.zeros(4, np.uint8)}},
            r"\['x'\]: expected shape \(2, 2\), found shape \(4,\)",
        ),
        ({"obs": {"x": 1}}, r"found shape \(\)"),
        ({"obs": {"y": 1}}, r"\['x'\]: expected this key, found only the keys \['y'\]"),
        ({"obs": {"x": np.full((2, 2), 1.7)}}, "fit uint8, found float64 value 1.7"),
        ({"obs": {"x": np.full((2, 2), 300)}}, "value 300"),
        ({"obs": {"x": np.zeros(1)}, "done": True}, "expected shape"),
        ({"reward": np.zeros(2)}, "reward: expected one number"),
        ({"reward": None}, "reward: expected one number"),
    ],
)
def test_a_result_that_does_not_fit_is_never_cast_or_broadcast(result, message):
    space = spaces.Dict(x=spaces.Box(0, 255, (2, 2), np.uint8))
    with scripted(observation=space, face=shmvec.ShmVecEnv, on_failure="restart") as env:
        env.set_attr("script", result, 1)
        with pytest.raises(shmvec.SpaceMismatchError, match=f"env 1.*{message}") as caught:
            env.step([0, 0])
        assert caught.value.env_index == 1 and caught.value.expected and caught.value.found


def test_float64_observations_and_one_element_rewards_are_accepted():
    with scripted(observation=spaces.Box(0, 1, (1,)), face=shmvec.ShmVecEnv) as env:
        env.set_attr("script", {"obs": np.array([0.1]), "reward": np.array([3])})
        assert_same(env.step([0, 0])[:2], (np.full((2, 1), 0.1, np.float32), np.full(2, 3.0)))
        env.set_attr("script", {"obs": np.array([0.1]), "done": True})
        assert_same(env.step([0, 0])[3][0]["terminal_observation"], np.array([0.1]))


def test_an_info_that_cannot_be_serialised_names_its_key():
    with scripted(face=shmvec.ShmVecEnv) as env:
        env.set_attr("script", lambda: {"info": {"a": 1, "b": {"guard": threading.Lock()}}}, 1)
        with pytest.raises(shmvec.SerializationError, match=r"env 1.*info\['b'\]\['guard'\]"):
            env.step([0, 0])


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1, ::2].T, torch.from_numpy, memoryview])
def test_returned_arrays_never_change(keep):
    with shmvec.ShmVectorEnv([envs.Image] * 2) as env:
        env.reset()
        kept = {}
        for t in range(1, 30):
            obs = env.step([0, 0])[0]
            assert obs.flags.writeable and (t > 1 or not obs.flags.owndata)
            if t % 3 == 0:
                kept[t] = keep(obs)
    assert all((np.asarray(view) == t).all() for t, view in kept.items())


def test_an_array_that_a_fork_inherits_never_changes(tmp_path):
    code = """
        import os, shmvec
        from tests import envs
        env = shmvec.ShmVectorEnv([envs.Image] * 2)
        obs, (read, write) = env.reset()[0], os.pipe()
        if os.fork() == 0:
            os.read(read, 1)
            print(obs.max())
        else:
            for _ in range(9):
                obs = env.step([0, 0])[0]
            os.write(write, b"x")
            os.wait()
            print(env.step([0, 0])[0].max())
    """
    assert run_python(script(tmp_path, code)).stdout == "0\n10\n"


def test_without_copies_a_result_lasts_through_the_next_step():
    with shmvec.ShmVectorEnv(envs.counters(), copy=False) as env:
        first, second = env.reset()[0], env.step([0] * 4)[0]
        assert (first[0, 1], second[0, 1]) == (0, 1)
        assert np.shares_memory(first, env.step([0] * 4)[0])


def test_an_env_whose_space_differs_is_named():
    def fns(*boxes):
        return [functools.partial(envs.Scripted, spaces.Box(*box)) for box in boxes]

    with shmvec.ShmVecEnv(fns((0, 1, (2,)), (5, 6, (2,)))) as env:
        assert env.reset()[1].min() >= 5
    with pytest.raises(shmvec.SpaceMismatchError, match=r"env 2 differs.*\(2,\).*\(3,\)"):
        shmvec.ShmVecEnv(fns((0, 1, (2,)), (0, 1, (2,)), (0, 1, (3,))))


def test_buffers_larger_than_memory_are_refused():
    with pytest.raises(MemoryError, match=r"need [\d,]+ bytes"):
        scripted(observation=spaces.MultiBinary([10**7, 10**6]))


@pytest.mark.long
def test_a_scripts_enum_and_namedtuple_come_home_from_steps_and_rollouts(tmp_path):
    code = """
        import collections, enum, gymnasium, numpy as np, shmvec
        Side = enum.Enum("Side", "LEFT RIGHT")
        Point = collections.namedtuple("Point", "x y")

        class Sided(gymnasium.Wrapper):
            def step(self, action):
                side = Side(action + 1)
                info = {"side": side, "at": Point(1, side), "large": np.ones(999 * action)}
                return *self.env.step(action)[:4], info

        def check(infos):
            assert [x["side"] for x in infos] == [Side.LEFT, Side.RIGHT]
            assert [type(x["at"]) for x in infos] == [Point, Point]
            assert [x["large"].sum() for x in infos] == [0, 999]

        with shmvec.ShmVecEnv([lambda: Sided(gymnasium.make("CartPole-v1"))] * 2, workers=1) as env:
            env.reset()
            for infos in env.rollout(lambda obs: np.arange(2), 3).infos:
                check(infos)
            check(env.step(np.arange(2))[3])
        print("checked")
    """
    result = run_python(script(tmp_path, code))
    assert result.stdout == "checked\n", result.stderr
