"""What a script sets at its top reaches default workers, or a warning says that it doesn't."""

import textwrap

import pytest

from tests.helpers import run_python, script

MODULE = """
import dataclasses, os, time, types
import gymnasium
from gymnasium import registry

@dataclasses.dataclass
class Physics:
    gravity: float = 9.8

CONFIG = {"x": 1, "root": __file__}
PHYSICS = Physics()
LEVEL = 0
SPEED = 1
OVERRIDES = {}
STARTED = time.time()
FOLDER = f"runs/{STARTED}-{os.getpid()}"
NAMES = list({"a", "b", "c", "d", "e"})
MADE = 0
HISTORY = []
TABLE = None
MODE = "plain"
_cache = {}

def set_level(level):
    global LEVEL
    LEVEL = level

def override(**values):
    OVERRIDES.update(values)

def load():
    global TABLE
    TABLE = [1, 2]

def bonus():
    return 0

class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)
    size = 3
    steps = 0

    def __init__(self):
        global MADE
        MADE += 1
        self.x, self.size = CONFIG["x"], self.size

    def reset(self, *, seed=None, options=None):
        load()
        _cache[seed] = 1
        return 0, {}

    def step(self, action):
        Env.steps += 1
        HISTORY.append(action)
        return 0, bonus(), False, False, {}

def make():
    global MODE
    MODE = "made"
    return Env()
"""
START = """
import warnings
import gymnasium, my_envs, shmvec

def warnings_of(factory, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with shmvec.ShmVectorEnv([factory] * 3, **options) as env:
            env.reset()
    return [str(x.message) for x in caught]
"""


def run(folder, code):
    (folder / "my_envs.py").write_text(MODULE)
    result = run_python(script(folder, START + textwrap.dedent(code)))
    assert result.returncode == 0, result.stderr


def test_a_configured_module_is_named_once(tmp_path):
    code = """
    my_envs.CONFIG["x"] = 3
    my_envs.PHYSICS.gravity = 1.6
    my_envs.set_level(2)
    my_envs.override(wind=1)
    my_envs.Env.size = 4
    [text] = warnings_of(my_envs.Env)
    for name in ("CONFIG", "PHYSICS", "LEVEL", "OVERRIDES", "Env.size"):
        assert f"my_envs.{name}" in text, text
    assert 'start_method="fork"' in text and " more" not in text, text
    assert not warnings_of(lambda: gymnasium.make("CartPole-v1"))
    assert not any("has changed" in x for x in warnings_of(my_envs.Env, context="fork"))
    """
    run(tmp_path, code)


def test_patches_are_named(tmp_path):
    code = """
    import functools
    from gymnasium.envs.classic_control import CartPoleEnv

    my_envs.bonus = lambda: 1
    for name, value in {"speed": 2}.items():
        setattr(my_envs, name.upper(), value)
    [text] = warnings_of(my_envs.Env)
    assert "my_envs.bonus" in text and "my_envs.SPEED" in text, text

    plain = CartPoleEnv.step
    CartPoleEnv.step = functools.wraps(plain)(lambda self, action: plain(self, 0))
    gymnasium.wrappers.TimeLimit.step = lambda self, action: self.env.step(action)
    [text] = warnings_of(lambda: gymnasium.make("CartPole-v1"))
    assert "CartPoleEnv.step" in text and "TimeLimit.step" in text, text
    """
    run(tmp_path, code)


def test_state_that_the_script_didnt_set_is_no_cause_for_a_warning(tmp_path):
    code = """
    assert not (found := warnings_of(my_envs.make)), found
    for env in (my_envs.make(), my_envs.make()):
        env.reset(seed=1), env.step(0)
    print(my_envs.MADE, my_envs.HISTORY, my_envs.FOLDER, len(my_envs.registry))
    assert not (found := warnings_of(my_envs.make)), found
    """
    run(tmp_path, code)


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
