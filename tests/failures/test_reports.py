"""What docs/troubleshooting.md answers, as users meet it."""

import functools
import http.server
import json
import threading
import urllib.request

import numpy as np
import optuna
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import shmvec
from tests import envs
from tests.helpers import run_python


def learn(env):
    return PPO("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1).learn(32)


@pytest.mark.long
def test_a_study_whose_trials_close_their_shared_env_runs_unchanged():
    env = make_vec_env("CartPole-v1", 2, vec_env_cls=shmvec.ShmVecEnv)

    def objective(trial):
        try:
            return learn(VecNormalize(env)).num_timesteps
        finally:
            env.close()

    study = optuna.create_study()
    with pytest.warns(UserWarning, match=r"closed at .*test_reports.py:\d+") as caught:
        study.optimize(objective, n_trials=3)
    assert [trial.value for trial in study.trials] == [32] * 3
    assert sum("closed at" in str(warning.message) for warning in caught) == 1


@pytest.fixture
def simulator():
    """Its first answer lacks the state."""
    answers = iter([{"error": "warming up"}])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(next(answers, {"state": 1})).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_http_envs_exception_is_shown_and_the_next_trial_works(simulator):
    def ask():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return json.load(direct.open(simulator, timeout=20))["state"]

    errors = []

    def objective(trial):
        try:
            return learn(env).num_timesteps
        except KeyError as error:
            errors.append(error)
            raise

    with shmvec.ShmVecEnv(envs.counters(2, 1, fault=ask, phase="reset", at="always")) as env:
        study = optuna.create_study()
        study.optimize(objective, n_trials=2, catch=KeyError)
    assert [trial.value for trial in study.trials] == [None, 32]
    assert (
        "env 1 raised in reset()" in str(errors[0].__cause__)
        and '["state"]' in errors[0].__cause__.stack
    )


@pytest.mark.long
@pytest.mark.linux
def test_a_death_after_90_000_steps_becomes_a_reproduction(tmp_path):
    factory = functools.partial(envs.Counter, length=np.inf, fault=envs.segfault, at=90_001)
    with shmvec.ShmVecEnv([factory], failure_dir=tmp_path) as env:
        env.reset()
        with pytest.raises(shmvec.WorkerDiedError, match=r"SIGSEGV.*after 90,000 steps") as caught:
            while True:
                env.step(np.zeros(1, int))
    result = run_python("-m", "shmvec.replay", caught.value.replay_file)
    assert result.returncode == -11 and "at step 90001" in result.stdout


def test_a_reset_that_retries_for_ever_inside_autoreset_shows_its_line():
    fns = envs.counters(length=1, fault=envs.hang_in_python, phase="reset", at=2)
    with shmvec.ShmVecEnv(fns, reset_timeout=0.3) as env:
        env.reset()
        with pytest.raises(
            shmvec.EnvTimeoutError, match=r"(?s)env 2 .*reset\(\).*the hanging line"
        ):
            env.step([0] * 4)


def test_a_model_and_its_statistics_save_and_load_after_close(tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1", 2, vec_env_cls=shmvec.ShmVecEnv))
    model = learn(env)
    env.close()
    model.save(tmp_path / "model"), env.save(tmp_path / "statistics")
    with make_vec_env("Pendulum-v1", 2, vec_env_cls=shmvec.ShmVecEnv) as fresh:
        loaded = VecNormalize.load(tmp_path / "statistics", fresh)
        np.testing.assert_array_equal(loaded.obs_rms.mean, env.obs_rms.mean)
        assert (
            PPO.load(tmp_path / "model", loaded).learn(32, reset_num_timesteps=False).num_timesteps
            == 64
        )
