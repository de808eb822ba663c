"""With real Julia in the workers. `make test-julia` installs it and runs these."""

import ctypes
import os
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import optuna
import pytest
from stable_baselines3 import SAC

import shmvec
from tests.helpers import run_python

JULIA = shutil.which("julia")
pytestmark = [
    pytest.mark.skipif(JULIA is None, reason="Julia is not installed; see `make test-julia`"),
    pytest.mark.parametrize("serializer", ["cloudpickle", "dill"]),
]


def factory(settles=True):
    class Kite(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        action_space = gymnasium.spaces.Box(-1, 1, (1,))

        def __init__(self):
            prefix = Path(os.path.realpath(JULIA)).parent.parent
            self.julia = julia = ctypes.PyDLL(str(prefix / "lib/libjulia.so"), ctypes.RTLD_GLOBAL)
            julia.jl_init_with_image_file(bytes(prefix / "bin"), bytes(prefix / "lib/julia/sys.so"))
            julia.jl_eval_string.restype = ctypes.c_void_p
            julia.jl_unbox_float64.restype = ctypes.c_double

        def run(self, code):
            return self.julia.jl_unbox_float64(
                ctypes.c_void_p(self.julia.jl_eval_string(code.encode()))
            )

        def reset(self, *, seed=None, options=None):
            retry = f"while !{str(settles).lower()} global tries = rand() end"
            height = self.run(f"{retry}; global t = 0.0; global height = 0.0")  # the retrying line
            return np.array([height, 0.0]), {}

        def step(self, action):
            obs = np.array([self.run(f"global height += {action[0]}"), self.run("global t += 1.0")])
            return obs, -abs(obs[0]), False, bool(obs[1] >= 10), {}

    return Kite


def test_sac_trains_over_several_trials_on_state_in_julia_globals(serializer):
    def objective(trial):
        with shmvec.ShmVecEnv([factory()] * 3, serializer=serializer) as env:
            rate = trial.suggest_float("rate", 1e-4, 1e-3)
            model = SAC("MlpPolicy", env, rate, 1000, learning_starts=30, batch_size=16).learn(90)
        clocks = model.replay_buffer.next_observations[:30, :, 1]
        np.testing.assert_array_equal(clocks.T, [np.arange(30) % 10 + 1] * 3)
        return model.num_timesteps

    study = optuna.create_study()
    study.optimize(objective, n_trials=3)
    assert [trial.value for trial in study.trials] == [90] * 3


def test_a_reset_that_retries_for_ever_in_julia_is_reported_with_its_line(serializer):
    fns = [factory(), factory(settles=False)]
    with shmvec.ShmVecEnv(fns, serializer=serializer, reset_timeout=4, warn_after=2) as env:
        with pytest.raises(shmvec.EnvTimeoutError, match=r"(?s)env 1 .*the retrying line"):
            env.reset()
        assert not env.processes[1].is_alive()


def test_envs_run_julia_after_the_trainer_has_started_it(serializer):
    code = f"""
import shmvec
from tests.failures.test_julia import factory

factory()().reset()
with shmvec.ShmVectorEnv([factory()] * 3, serializer={serializer!r}, step_timeout=60) as env:
    env.reset()
    print(env.step([[0.5]] * 3)[0].tolist(), env.report().origin)
"""
    result = run_python("-c", code)
    assert str([[0.5, 1.0]] * 3) in result.stdout and "Julia" in result.stdout, result.stderr
