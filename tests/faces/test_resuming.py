"""A loaded env goes on exactly, or the user is told: simulators, identity, and stored files."""

import collections
import contextlib
import ctypes
import functools
import lzma
import pickle
import re
import zipfile
import zlib

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shmvec
from shmvec._formats import migration
from shmvec._saving import envs
from tests import stored_checkpoints
from tests.faces.test_checkpoints import assert_resumes, steps
from tests.helpers import assert_same, run_python, script

pytestmark = pytest.mark.filterwarnings("error:env . (may not resume|was loaded)")


def inline(*factories):
    return shmvec.ShmVectorEnv(factories, workers=0)


def assert_resumes_inline(factory):
    assert_resumes(functools.partial(shmvec.ShmVectorEnv, [factory]), workers=(0, 0))


def stored(file):
    return pickle.loads(lzma.decompress(file.read_bytes()))


@pytest.mark.linux
@pytest.mark.parametrize(
    "file",
    sorted(stored_checkpoints.DATA.glob("checkpoint-v*/*.xz")),
    ids=lambda file: f"{file.parent.name}-{file.stem}",
)
def test_a_stored_checkpoint_goes_on_as_its_release_did(file):
    state, expected = stored(file)
    # MPE's code can draw noise from np.random. Version 1 doesn't record such doubts.
    has_doubt = file.stem == "agents" and state["version"] > 1
    with stored_checkpoints.CASES[file.stem]() as env:
        with pytest.warns(match="draws from np.random") if has_doubt else contextlib.nullcontext():
            env.load_state_dict(state)
        found = stored_checkpoints.next_steps(file.stem, env)
    np.testing.assert_allclose(found, expected, 1e-9 if file.stem != "compiled" else 1e-5)


def test_new_files_name_no_private_module():
    contents = [
        lzma.decompress(x.read_bytes()) for x in stored_checkpoints.DATA.glob("checkpoint-v3/*")
    ]
    for file in stored_checkpoints.DATA.glob("training-v2/*"):
        with zipfile.ZipFile(file) as archive:
            contents += map(archive.read, archive.namelist())
    assert {x for data in contents for x in re.findall(rb"shmvec\.\w+", data)} == {b"shmvec.stored"}


@pytest.mark.linux
def test_every_stable_name_leads_to_what_is_pickled_by_it():
    for name in shmvec.stored._HOMES:
        assert name.encode() in pickle.dumps(getattr(shmvec.stored, name))


def test_every_layer_of_a_checkpoint_follows_moved_names(monkeypatch):
    """The payload, a kept call and the env's data each name a module, which is then renamed."""
    with inline(Plain) as env:
        env.reset()
        env.apply(stored_checkpoints.set_gain, [collections.OrderedDict(a=1)], keep=True)
        state = env.state_dict()
    content = pickle.loads(state["payload"])
    content["more"] = collections.OrderedDict()
    payload = pickle.dumps(content).replace(b"collections", b"lost_module")
    assert payload.count(b"lost_module") == 3
    state.update(payload=payload, crc32=zlib.crc32(payload))
    with inline(Plain) as env:
        with pytest.raises(shmvec.CheckpointError, match="lost_module"):
            env.load_state_dict(state)
        monkeypatch.setitem(migration.MOVED, "lost_module", "collections")
        env.load_state_dict(state)
        assert env.get_attr("gain") == (collections.OrderedDict(a=1),)


@pytest.mark.linux
@pytest.mark.parametrize(
    "name",
    [
        "Acrobot-v1",
        "Pendulum-v1",
        "MountainCar-v0",
        "Blackjack-v1",
        "Taxi-v4",
        "Reacher-v5",
        "ale_py:ALE/Pong-v5",
        "minigrid:MiniGrid-Dynamic-Obstacles-5x5-v0",
        "minigrid:MiniGrid-DoorKey-5x5-v0",
    ],
)
def test_real_simulators_go_on_exactly(name):
    assert_resumes_inline(functools.partial(gymnasium.make, name, max_episode_steps=14))


@pytest.mark.linux
def test_box2d_is_refused_with_the_attribute():
    with shmvec.make_vec("BipedalWalker-v3", 1, workers=0) as env:
        env.reset(seed=0)
        with pytest.raises(shmvec.CheckpointError, match=r"BipedalWalker\.world"):
            env.state_dict()


@pytest.mark.linux
def test_saving_leaves_a_game_alone_that_ale_cant_restore():
    make = functools.partial(shmvec.make_vec, "ale_py:ALE/Pitfall2-v5", 1, workers=0)
    with make(render_mode="rgb_array") as env, make(render_mode="rgb_array") as control:
        for each in (env, control):
            each.reset(seed=1)
            steps(each, 40)
        with pytest.raises(shmvec.CheckpointError, match="lacks a part"):
            env.state_dict(0)
        with pytest.warns(UserWarning, match="will begin a new episode"):
            state = env.state_dict()
        assert_same(env.render(), control.render())
        assert_same(steps(env, 20), steps(control, 20))
        env.load_state_dict(state)
        assert env.step([0])[3].all()


@pytest.mark.linux
def test_ales_sound_is_refused():
    with shmvec.make_vec("ale_py:ALE/Pong-v5", 1, workers=0, sound_obs=True) as env:
        env.reset(seed=0)
        with pytest.raises(shmvec.CheckpointError, match="sound"):
            env.state_dict()


class Lives(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("ale_py:ALE/Breakout-v5"))
        self.ale = self.unwrapped.ale

    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, self.ale.getFrameNumber(), *rest


class RandomGravity(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Hopper-v5", max_episode_steps=3))
        self.gravity = self.unwrapped.model.opt.gravity
        self.physics = self.unwrapped.data.model.opt

    def reset(self, **keywords):
        result = self.env.reset(**keywords)
        self.gravity[2] = -self.np_random.uniform(5, 15)
        self.physics.density = self.np_random.uniform(0, 500)
        return result


@pytest.mark.linux
@pytest.mark.parametrize("factory", [Lives, RandomGravity])
def test_a_wrapper_stays_tied_to_its_simulator(factory):
    assert_resumes_inline(factory)


@pytest.mark.linux
def test_a_model_is_stored_once():
    def size(count):
        with shmvec.make_vec("Hopper-v5", count, workers=0) as env:
            env.reset(seed=0)
            return len(env.state_dict()["payload"]), len(pickle.dumps(env.get_attr("model")[0]))

    (one, model), (two, _) = size(1), size(2)
    assert two - one < model / 2


@pytest.mark.linux
@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_an_env_that_has_drawn_draws_again(name):
    make = functools.partial(shmvec.make_vec, name, 1, workers=0, render_mode="rgb_array")
    with make() as env, make() as resumed:
        env.reset(seed=0)
        frames = env.render()
        resumed.load_state_dict(env.state_dict())
        assert_same(resumed.render(), frames)


class Plain(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.reward(), False, False, {}

    def reward(self):
        return 0.0


class Tile:
    pass


WALL, TILES, NOTHING = Tile(), {"floor": [Tile()]}, object()
NOISE, HISTORY, TOTAL = np.random.default_rng(0), [], 0
NUMBERS = (n for n in range(9))


class Constants(Plain):
    DOOR = Tile()

    def __init__(self):
        self.cells = [WALL, TILES["floor"][0], NOTHING, self.DOOR]

    def reward(self):
        return float(self.cells == [WALL, TILES["floor"][0], NOTHING, Constants.DOOR])


class Globals(Plain):
    count = 0

    def reward(self):
        global TOTAL
        TOTAL += 1
        Globals.count += 2
        HISTORY.append(Tile())
        HISTORY[-1].noise = NOISE.random()
        return TOTAL + Globals.count + sum(x.noise for x in HISTORY)


def scaled(*scales):
    def wrap(env, scale):
        class Shaper:
            def __call__(self, reward):
                return scale * reward + 1

        return gymnasium.wrappers.TransformReward(env, Shaper())

    return functools.reduce(wrap, scales, Constants())


@pytest.mark.parametrize(
    ("factories", "workers"),
    [
        ([Constants] * 2, 0),
        ([functools.partial(scaled, n, n + 1) for n in (2, 5)], 0),
        ([Globals] * 2, 0),
        ([Globals] * 3, "auto"),
    ],
)
def test_constants_local_classes_and_globals_go_on_exactly(factories, workers):
    make = functools.partial(shmvec.ShmVectorEnv, factories, workers=workers)
    with make() as env, make() as resumed:
        env.reset(seed=0)
        steps(env, 3)
        state = env.state_dict()
        expected = steps(env, 3)
        resumed.load_state_dict(state)
        assert_same(steps(resumed, 3), expected)
        assert expected[0][1].all()


def test_envs_that_shared_their_globals_are_not_split():
    with inline(Globals, Globals) as env, shmvec.ShmVectorEnv([Globals] * 2) as resumed:
        env.reset(seed=0)
        steps(env, 1)
        with pytest.raises(shmvec.CheckpointError, match=r"globals.*same `workers`"):
            resumed.load_state_dict(env.state_dict())


MEMBERS = st.integers(-99, 999) | st.tuples(st.integers(0, 9), st.floats(0, 1)) | st.text("ab")
EDITS = st.lists(
    st.tuples(st.sampled_from(["add", "add", "discard", "pop"]), MEMBERS), max_size=300
)


def edit(env, edits):
    seen = []
    for method, member in edits:
        if method != "pop":
            getattr(env.cells, method)(member)
        elif env.cells:
            seen.append(env.cells.pop())
    return seen, list(env.cells), list(env.frozen)


@given(st.integers(0, 200), EDITS, EDITS)
def test_a_set_keeps_its_order_and_its_future_order(size, before, after):
    saved, loaded = Plain(), Plain()
    saved.cells, saved.frozen = set(range(0, 8 * size, 8)), frozenset(x for _, x in before)
    edit(saved, before)
    envs.load(loaded, envs.save(saved).data)
    assert edit(loaded, after) == edit(saved, after)


class WithGenerator(Plain):
    def reward(self):
        return next(NUMBERS)


class Drawing(Plain):
    def reward(self):
        return np.random.normal()


def test_draws_from_the_trainers_generators_are_warned_of():
    with inline(Drawing) as env:
        env.reset()
        with pytest.warns(UserWarning, match="workers=0"):
            env.state_dict()


class Native(Plain):
    def reward(self):
        return ctypes.CDLL(None).rand()


class Lent(Plain):
    def __init__(self):
        self.memory = bytearray(8)
        self.view = np.frombuffer(self.memory)


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        (Native, "Native.reward uses ctypes"),
        (Lent, "view of a bytearray"),
        (WithGenerator, "NUMBERS"),
    ],
)
def test_state_outside_python_is_refused(factory, words):
    with inline(factory) as env:
        env.reset()
        with pytest.raises(shmvec.CheckpointError, match=words):
            env.state_dict()


def test_a_kept_call_gives_the_scripts_own_enum_after_a_restart(tmp_path):
    code = """
        import enum, pathlib, pickle, gymnasium, shmvec
        class Level(enum.Enum):
            EASY, HARD = 0, 1
        class Game(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(2)
            level = Level.EASY
            def reset(self, seed=None, options=None):
                return 0, {}
            def step(self, action):
                return 0, float(self.level is Level.HARD), False, False, {}
        env, file = shmvec.ShmVectorEnv([Game], on_failure="restart"), pathlib.Path("state")
        if file.exists():
            env.load_state_dict(pickle.loads(file.read_bytes()))
            print(env.step([0])[1])
            env.processes[0].kill()
            print([env.step([0])[1] for _ in range(4)][-1])
        else:
            env.reset()
            env.set_attr("level", Level.HARD)
            file.write_bytes(pickle.dumps(env.state_dict()))
    """
    results = [run_python(script(tmp_path, code), cwd=tmp_path) for _ in range(2)]
    assert results[1].stdout == "[1.]\n" * 2, results
