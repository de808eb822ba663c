"""An env sees the program as it was when its vector env was made, in a fork or a fresh worker."""

import sys
import textwrap

import pytest

from tests.helpers import run_python, script

MODULE = """
import dataclasses, threading
import gymnasium, numpy as np

@dataclasses.dataclass
class Physics:
    gravity: float = 9.8

CONFIG = {"x": 1}
PHYSICS = Physics()
ALIAS = CONFIG
PRICES = np.arange(5000.0)
LEVEL = 0
LOCK = threading.Lock()
SOURCE = None

def set_level(level):
    global LEVEL
    LEVEL = level

def bonus():
    return 0

class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)
    size = 3

    def __init__(self):
        self.map = np.random.random()

    def facts(self):
        return ALIAS["x"], PHYSICS.gravity, PRICES.sum(), LEVEL, self.size, bonus(), repr(SOURCE)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0, False, False, {}
"""
START = """
import gymnasium, numpy as np, my_envs, shmvec
"""
WAYS = [pytest.param("copies", marks=pytest.mark.linux), "afresh"]


def run(folder, code, way="afresh"):
    (folder / "my_envs.py").write_text(MODULE)
    variables = {"SHMVEC_FRESH_WORKERS": str(int(way == "afresh")), "SHMVEC_PORTABLE": "0"}
    result = run_python(script(folder, START + textwrap.dedent(code)), env=variables, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("way", WAYS)
def test_what_the_script_has_changed_reaches_envs_and_their_restarts(tmp_path, way):
    code = """
    my_envs.CONFIG["x"] = 3
    my_envs.PHYSICS.gravity = 1.6
    my_envs.PRICES[4000:] = 0
    my_envs.set_level(2)
    my_envs.Env.size = 4
    my_envs.bonus = lambda: 1
    expected = (my_envs.Env().facts(),) * 5
    with shmvec.ShmVectorEnv([my_envs.Env] * 5, on_failure="restart") as env:
        my_envs.set_level(7)
        env.reset()
        assert env.call("facts") == expected
        env.processes[0].kill(), env.processes[0].join()
        assert env.step([0] * 5)[3][0]
        assert env.call("facts") == expected
        print(env.report().origin)
    """
    assert way in run(tmp_path, code, way)


@pytest.mark.parametrize("way", WAYS)
def test_patches_of_libraries_reach_envs(tmp_path, way):
    code = """
    import functools
    from gymnasium.envs.classic_control import CartPoleEnv

    plain = CartPoleEnv.step
    CartPoleEnv.step = functools.wraps(plain)(lambda self, action: (plain(self, 0)[0], 7, 0, 0, {}))
    gymnasium.wrappers.TimeLimit.name = lambda self: "patched"
    with shmvec.make_vec("CartPole-v1", 3, disable_env_checker=True) as env:
        env.reset()
        print(env.step([0] * 3)[1].tolist(), set(env.call("name")))
    """
    assert run(tmp_path, code, way) == "[7.0, 7.0, 7.0] {'patched'}\n"


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
def test_a_seeded_script_repeats_with_other_numbers_for_each_env(tmp_path, way):
    code = """
    def maps(seed, **options):
        np.random.seed(seed)
        with shmvec.ShmVectorEnv([my_envs.Env] * 4, **options) as env:
            return env.get_attr("map")

    first = maps(0)
    assert first == maps(0, workers="per_env") and len({*first, *maps(1)}) == 8
    print(first)
    """
    assert run(tmp_path, code, way) == run(tmp_path, code, way)


def test_a_change_that_cannot_reach_a_fresh_worker_is_an_error(tmp_path):
    code = """
    my_envs.SOURCE = (x for x in range(3))
    try:
        shmvec.ShmVectorEnv([my_envs.Env])
    except shmvec.SerializationError as error:
        print(error)
    """
    output = run(tmp_path, code)
    assert "my_envs.SOURCE differs" in output and "Set it in the factory" in output


@pytest.mark.parametrize(("guard", "runs"), [("__name__ == '__main__'", 3), ("True", 1)])
def test_a_fresh_worker_imports_only_a_guarded_script(tmp_path, guard, runs):
    code = f"""
    with open("runs", "a") as file:
        file.write("x")
    if {guard}:
        shmvec.ShmVectorEnv([my_envs.Env] * 2, workers="per_env").close()
    """
    run(tmp_path, code)
    assert (tmp_path / "runs").read_text() == "x" * runs


@pytest.mark.linux
def test_a_copy_shares_the_trainers_shared_memory(tmp_path):
    code = """
    import multiprocessing
    my_envs.LEVEL = multiprocessing.Value("i", 1)
    class Reader(my_envs.Env):
        def level(self):
            return my_envs.LEVEL.value
    with shmvec.ShmVectorEnv([Reader] * 5) as env:
        my_envs.LEVEL.value = 2
        print(env.call("level"))
    """
    assert run(tmp_path, code, "copies") == "(2, 2, 2, 2, 2)\n"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every worker starts afresh")
@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)", "native"),
        ("import client; my_envs.Env.send = client.send", "holds a socket"),
    ],
)
def test_the_report_says_why_a_fork_was_not_safe(tmp_path, setup, reason):
    client = "import socket\nEND, OTHER = socket.socketpair()\ndef send(env): END.send(b'x')"
    (tmp_path / "client.py").write_text(client)
    code = f"""
    import ctypes
    libc = ctypes.CDLL(None)
    {setup}
    with shmvec.ShmVectorEnv([my_envs.Env]) as env:
        print(env.report().origin)
    """
    output = run(tmp_path, code, "copies")
    assert "afresh" in output and reason in output


@pytest.mark.long
def test_settings_reach_loaded_libraries_and_those_imported_later(tmp_path):
    code = """
    import decimal, sys
    import numpy as np
    import torch

    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    torch.set_deterministic_debug_mode("warn")
    decimal.getcontext().prec = 5
    np.seterr(over="raise")

    def settings(_=None):
        import torch

        return (
            (torch.ones(1) / 3).item(),
            torch.get_float32_matmul_precision(),
            torch.get_deterministic_debug_mode(),
            type(torch.__loader__).__name__,
            str(decimal.Decimal(1) / 3),
            np.geterr()["over"],
        )

    class Late(my_envs.Env):
        def __init__(self):
            assert not any(name.startswith("torch.") for name in sys.modules)

    with shmvec.ShmVectorEnv([Late]) as env:
        assert list(env.apply(settings)) == [settings()]
    """
    run(tmp_path, code)
