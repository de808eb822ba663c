"""What a rebuilt env or a spare inherits: the user's calls and seeds, files and ports."""

import functools
import os
import socket
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RecordVideo

import shmvec
from shmvec.multiagent import ShmMultiAgentEnv
from tests import envs
from tests.helpers import is_gone

SAME_STEP = {"autoreset_mode": "SameStep"}
RESTART = {"on_failure": "restart", **SAME_STEP}
GO, RAISE, CRASH = [0], [1], [2]


class Levels(gymnasium.Env):
    """Its episodes have one step. It observes its level, and a draw made at the reset."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Discrete(3)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    render_mode = "rgb_array"
    note = None

    def __init__(self, seed=None, scenarios=np.inf):
        self.settings, self.scenarios, self.bodies = {"level": 0}, scenarios, []
        super().reset(seed=seed)

    def reset(self, *, seed=None, options=None):
        if seed is not None and seed >= self.scenarios:
            raise IndexError(f"there is no scenario {seed}")
        super().reset(seed=seed)
        self.bodies = self.bodies or [{"mass": 1}]
        return np.array([self.settings["level"], self.np_random.random()]), {}

    def step(self, action):
        if action == RAISE[0]:
            raise ConnectionError
        if action == CRASH[0]:
            os.kill(os.getpid(), envs.KILL)
        return np.zeros(2), float(self.bodies[0]["mass"]), True, False, {}

    def render(self):
        self.frame = np.zeros((16, 16, 3), np.uint8)
        return self.frame

    def set_level(self, level):
        self.settings["level"] = level

    def promote(self):
        self.settings["level"] += 1
        return self.settings["level"]

    def get_setting(self, name):
        return self.settings[name]


def set_mass(env, mass):
    for body in env.bodies:
        body["mass"] = mass


class Connected(Levels):
    """It can't be saved, so calls have to be repeated."""

    def __init__(self):
        super().__init__()
        self.line = socket.socket()

    def close(self):
        self.line.close()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [Levels, Connected])
@pytest.mark.parametrize(
    ("options", "action"),
    [({"spare_envs": 1}, GO), ({"workers": 0, **RESTART}, RAISE), (RESTART, CRASH)],
)
def test_what_calls_have_set_lasts_whatever_their_names(kind, options, action):
    with shmvec.ShmVectorEnv([kind], **SAME_STEP | options) as env:
        env.reset(seed=0)
        env.call("set_level", 1), env.apply(set_mass, [2])
        for _ in range(20):
            env.call("promote"), env.render(), env.call("get_setting", "level")
        env.step(action), env.step(action)
        for _ in range(2):
            obs, rewards, *_ = env.step(GO)
            assert (obs[0, 0], rewards[0]) == (21, 2)


def test_a_long_curriculum_is_kept_in_a_few_calls_and_writes_nothing_twice(tmp_path):
    def report(env):
        with open(tmp_path / "report", "a") as file:
            print(env.settings["level"], file=file)

    with shmvec.ShmVectorEnv([Levels], **RESTART) as env:
        env.reset(seed=0)
        env.apply(report)
        for _ in range(1000):
            env.call("promote")
        assert len(env.state_dict()["payload"]) < 60_000
        assert env.step(CRASH)[0][0, 0] == 1000
    assert (tmp_path / "report").read_text() == "0\n"


def test_an_env_that_cannot_be_saved_keeps_its_rare_calls_and_says_what_it_has_lost():
    with shmvec.ShmVectorEnv([Connected], workers=0, **RESTART) as env:
        env.reset(seed=0)
        env.apply(set_mass, [2])
        for level in range(400):
            env.call("set_level", level)
        with pytest.warns(UserWarning, match="too many calls of set_level"):
            assert env.step(RAISE)[0][0, 0] == 399
        assert env.step(GO)[1][0] == 2


@pytest.mark.parametrize("action", [RAISE, CRASH])
def test_wrappers_keep_their_statistics_but_not_what_they_share_with_the_old_env(action):
    class Peeks(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(gymnasium.wrappers.NormalizeObservation(Levels()))
            self.settings, self.steps = self.unwrapped.settings, 0

        def step(self, action):
            self.steps += 1
            return self.env.step(action)

    with shmvec.ShmVectorEnv([Peeks], **RESTART) as env:
        env.reset(seed=0)
        for _ in range(100):
            env.step(GO)
        env.step(action)
        assert 64 <= env.get_attr("steps")[0] <= 100 and env.get_attr("obs_rms")[0].count > 128
        assert env.apply(lambda env: env.settings is env.unwrapped.settings) == [True]


def test_closures_of_one_helper_are_all_kept():
    def setter(name, value):
        return lambda env: env.set_wrapper_attr(name, value)

    with shmvec.make_vec("Pendulum-v1", 1, on_failure="restart") as env:
        env.reset(seed=0)
        for name, value in [("g", 1.0), ("m", 2.0), ("g", 3.7)]:
            env.apply(setter(name, value), keep=True)
        env.processes[0].kill()
        assert env.step(env.action_space.sample())[3][0]
        assert env.get_attr("g") + env.get_attr("m") == (3.7, 2.0)


@pytest.mark.parametrize(
    ("options", "action"), [({"spare_envs": 1}, GO), ({"on_failure": "restart"}, CRASH)]
)
def test_an_env_may_refuse_a_derived_seed_but_not_the_users(options, action):
    factory = functools.partial(Levels, scenarios=10)
    with shmvec.ShmVectorEnv([factory], **SAME_STEP, **options) as env:
        with pytest.warns(UserWarning, match="refused the seed"):
            env.reset(seed=3), env.step(action)
        assert [env.step(GO)[1][0] for _ in range(3)] == [1] * 3
        if "spare_envs" in options:
            with pytest.raises(IndexError, match="scenario 10"):
                env.reset(seed=10)


@pytest.mark.long
def test_the_spares_of_an_env_that_its_factory_seeds_play_other_episodes_and_repeat():
    def draws():
        with shmvec.ShmVectorEnv([lambda: Levels(seed=5)], spare_envs=2, **SAME_STEP) as env:
            return [env.reset()[0][0, 1]] + [env.step(GO)[0][0, 1] for _ in range(5)]

    first = draws()
    assert len(set(first)) == 6 and first == draws()


def test_kept_calls_are_repeated_on_their_own_side_of_the_first_reset():
    def first_of_all(env):
        env.set_level(7 if not env.bodies else -1)

    with shmvec.ShmVectorEnv([Levels], workers=0, **RESTART) as env:
        env.apply(first_of_all, keep=True)
        env.reset(seed=0)
        env.apply(set_mass, [3], keep=True)
        assert env.step(RAISE)[0][0, 0] == 7
        assert env.step(GO)[1][0] == 3


def test_a_kept_attribute_whose_setter_needs_an_episode_is_set_again():
    class Heavy(Levels):
        mass = property(lambda _: 0, lambda self, mass: self.bodies[0].update(mass=mass))

    with shmvec.ShmVectorEnv([Heavy], workers=0, **RESTART) as env:
        env.reset(seed=0)
        env.set_attr("mass", 4)
        env.step(RAISE)
        assert env.step(GO)[1][0] == 4


def test_the_agents_of_a_lost_episode_stop_acting_even_after_a_call():
    with ShmMultiAgentEnv([lambda: envs.Solo(envs.Counter)], on_failure="restart") as env:
        env.reset(seed=0)
        env.processes[0].kill(), env.processes[0].join()
        env.get_attr("possible_agents")
        *_, truncated, info = env.step(GO)
        assert truncated.all() and not info["agent_mask"].any()
        assert env.step(GO)[4]["agent_mask"].all()


@pytest.mark.parametrize("length", [5, 90_000])
def test_a_crash_in_autoreset_keeps_the_ending_of_an_episode_of_text(length):
    class Quiz(gymnasium.Env):
        observation_space = gymnasium.spaces.Text(length)
        action_space = gymnasium.spaces.Discrete(2)
        won = False

        def reset(self, *, seed=None, options=None):
            if self.won:
                os.kill(os.getpid(), envs.KILL)
            return "ask", {}

        def step(self, action):
            self.won = True
            return "a" * length, 100.0, True, False, {}

    with shmvec.ShmVectorEnv([Quiz], **RESTART) as env:
        env.reset(seed=0)
        _, rewards, terminated, truncated, info = env.step(GO)
    assert (rewards[0], terminated[0], truncated[0]) == (100, True, False)
    assert info["final_obs"][0] == ("aaaaa" if length == 5 else "ask")
    assert ("stands in" in info["final_info"]["failure"][0]) == (length > 5)


@pytest.mark.long
def test_seeded_lanes_go_on_alike_after_a_restart():
    compiled = pytest.importorskip("shmvec.compiled")

    def after_a_kill(seed, state=None):
        options = {"workers": 1, "environ": lambda _: {"NUMBA_DISABLE_JIT": 1}, **RESTART}
        with compiled.make_vec("CartPole-v1", 2, **options) as env:
            env.reset(seed=seed) if state is None else env.load_state_dict(state)
            state = env.state_dict()
            os.kill(env.stats()["workers"][0]["pid"], envs.KILL)
            return env.step(np.zeros(2, int))[0].tolist(), state

    obs, state = after_a_kill(0)
    assert obs == after_a_kill(0)[0]
    assert after_a_kill(None, state)[0] == after_a_kill(None, state)[0]


@pytest.mark.parametrize(
    ("options", "actions", "names"),
    [
        ({"spare_envs": 1}, [GO, GO], ["v", "v-spare1"]),
        ({"on_failure": "restart", "workers": 0}, [RAISE] * 2, ["v", "v-restart1", "v-restart2"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Overwriting existing videos")
def test_no_copy_of_an_env_overwrites_the_videos_of_another(options, actions, names, tmp_path):
    pytest.importorskip("moviepy")

    def factory():
        return RecordVideo(Levels(), str(tmp_path), lambda episode: episode == 0, name_prefix="v")

    with shmvec.ShmVectorEnv([factory], **SAME_STEP, **options) as env:
        env.reset(seed=0)
        for action in actions:
            env.step(action)
    assert sorted(os.listdir(tmp_path)) == [f"{name}-episode-0.mp4" for name in names]


DAEMON = """
import os, socket, sys, time
if os.fork():
    os._exit(0)
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(os.getpid(), flush=True)
time.sleep(60)
"""


class Client(Levels):
    """Its server has another session and parent, and no environment variables."""

    def __init__(self, port):
        super().__init__()
        command = [sys.executable, "-S", "-c", DAEMON, str(port)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, env={}) as x:
            self.server = int(x.stdout.readline())


@pytest.mark.linux
@pytest.mark.skipif(os.environ.get("SHMVEC_PORTABLE") == "1", reason="needs Linux's own calls")
@pytest.mark.parametrize("start_method", [None, "fork"])
def test_a_dead_workers_daemon_is_gone_before_the_restart_and_no_other_is(start_method):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        fns = [functools.partial(Client, x.getsockname()[1]) for x in (a, b)]
    options = {"workers": "per_env", "max_restarts": 1, "context": start_method, **RESTART}
    with shmvec.ShmVectorEnv(fns, **options) as env:
        env.reset(seed=0)
        lost, other = env.get_attr("server")
        assert env.step(CRASH + GO)[3].tolist() == [True, False]
        assert is_gone(lost) and not is_gone(other)
        servers = env.get_attr("server")
    assert all(map(is_gone, servers))


@pytest.mark.parametrize(("options", "action"), [({"spare_envs": 1}, GO), (RESTART, RAISE)])
def test_options_that_an_env_keeps_from_a_reset_last(options, action):
    class Configured(Levels):
        def reset(self, *, seed=None, options=None):
            self.settings.update(options or {})
            return super().reset(seed=seed)

    with shmvec.ShmVectorEnv([Configured], **SAME_STEP | options) as env:
        env.reset(options={"level": 2})
        assert [env.step(action)[0][0, 0] for _ in range(3)] == [2] * 3


@pytest.mark.linux
def test_a_change_of_mujocos_model_lasts():
    def heavier(env):
        env.unwrapped.model.body_mass[:] *= 2

    def mass(env):
        return env.unwrapped.data.model.body_mass.sum()

    with shmvec.make_vec("Hopper-v5", 1, on_failure="restart") as env:
        env.reset(seed=0)
        (first,) = env.apply(mass)
        env.apply(heavier)
        os.kill(env.stats()["envs"][0]["pid"], envs.KILL)
        assert env.step(env.action_space.sample())[3][0]
        assert env.apply(mass) == [2 * first]
