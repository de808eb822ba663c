"""What a rebuilt env or a spare inherits: the user's calls and seeds, files and ports."""

import functools
import os
import socket
import subprocess
import sys
import warnings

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


def warned_of(caught):
    texts = [str(x.message) for x in caught]
    return sorted(text.split()[3] for text in texts if text.startswith("the call of"))


@pytest.mark.parametrize("options", [{"spare_envs": 1}, {"on_failure": "restart", "workers": 0}])
def test_calls_whose_change_is_lost_are_named_once_and_readers_are_not(options):
    changers = ["promote", "set_level", "set_mass"]
    with (
        warnings.catch_warnings(record=True) as caught,
        shmvec.ShmVectorEnv([Levels], **SAME_STEP, **options) as env,
    ):
        warnings.simplefilter("always")
        env.reset(seed=0)
        for _ in range(2):
            env.call("set_level", 1), env.call("promote"), env.apply(set_mass, [2])
            env.get_attr("note"), env.render(), env.call("get_setting", "level")
            env.apply(lambda env: len(env.bodies)), env.set_attr("note", None)
        if "spare_envs" not in options:
            assert warned_of(caught) == []
            env.step(RAISE), env.step(RAISE)
    assert warned_of(caught) == changers


@pytest.mark.long_cases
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


@pytest.mark.parametrize("length", [5, 9000])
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


@pytest.mark.long_cases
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


def test_lost_reset_options_are_named():
    with shmvec.ShmVectorEnv([Levels], workers=1, **RESTART) as env:
        env.reset(options={"level": 2})
        with pytest.warns(UserWarning, match=r"reset\(options=...\) was not repeated"):
            env.step(RAISE)


def test_a_lost_change_of_mujocos_model_is_named():
    def heavier(env):
        env.unwrapped.model.body_mass[:] *= 2
        return True

    def mass(env):
        return env.unwrapped.model.body_mass.sum()

    with shmvec.make_vec("Hopper-v5", 1, on_failure="restart") as env:
        env.reset(seed=0)
        env.apply(heavier), env.apply(mass)
        os.kill(env.stats()["envs"][0]["pid"], envs.KILL)
        with pytest.warns(UserWarning, match="was not repeated") as caught:
            env.step(env.action_space.sample())
    assert warned_of(caught) == ["heavier"]
