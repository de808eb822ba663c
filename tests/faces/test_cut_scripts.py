"""The specification of `learn_or_resume`.

A script that is cut at any moments and run again leaves what it leaves uncut, and uncut it leaves
what it would with `model.learn`. Each call of `run_script` stands for a new run of that script.
"""

import collections
import csv
import dataclasses
import functools
import itertools
import multiprocessing
import os
import pathlib
import queue
import signal
import subprocess
import tempfile
import threading
import time
import weakref

import gymnasium
import numpy as np
import optuna
import pytest
import stable_baselines3 as sb3
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import shmvec.sb3
from shmvec import CheckpointError, ShmVecEnv
from shmvec.sb3 import learn_or_resume
from tests import envs
from tests.helpers import examples, weights_of

pytestmark = pytest.mark.linux
ON = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}}
OFF = {"learning_starts": 8, "batch_size": 4, "buffer_size": 60, "policy_kwargs": {"net_arch": [4]}}
LSTM = ON | {"policy_kwargs": {"net_arch": [4], "lstm_hidden_size": 2}}
ALGORITHMS = {
    "PPO": functools.partial(sb3.PPO, "MlpPolicy", **ON),
    "fast PPO": functools.partial(shmvec.sb3.PPO, "MlpPolicy", **ON),
    "RecurrentPPO": functools.partial(shmvec.sb3.RecurrentPPO, "MlpLstmPolicy", **LSTM),
    "SAC": functools.partial(shmvec.sb3.SAC, "MlpPolicy", train_freq=4, **OFF),
}
STAGE = 48


class Killed(BaseException):
    """It stands for SIGKILL, as nothing is saved on the way out."""


class Cuts(BaseCallback):
    def __init__(self, at=None, how=signal.SIGTERM):
        super().__init__()
        self.at, self.how = at, how

    def _on_step(self):
        if self.n_calls == self.at and self.how is None:
            raise Killed
        if self.n_calls == self.at:
            signal.raise_signal(self.how)
        return True


class Adapts(BaseCallback):
    """It changes a little of everything that a callback can reach."""

    def __init__(self, rates, history, log):
        super().__init__()
        self.rates, self.history, self.writer = rates, history, csv.writer(log)
        self.generator, self.turns = np.random.default_rng(0), iter(range(999))
        self.net = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.clock, self.lock = time.perf_counter(), threading.Lock()

    def _on_training_start(self):
        self.began = self.num_timesteps

    def _on_rollout_start(self):
        self.rates["now"] *= 0.9 if self.logger.name_to_value.get("train/n_updates", 0) % 2 else 1
        self.training_env.env_method("set_wrapper_attr", "g", self.generator.uniform(2, 12))
        self.history["last rewards"].append(float(sum(self.locals.get("rewards", ()))))

    def _on_step(self):
        self.net(torch.ones(1)).sum().backward()
        self.optimizer.step()
        self.history["since start"].append(self.num_timesteps - self.began)
        self.writer.writerow([next(self.turns), self.net.bias.item()])
        self.clock = time.perf_counter()
        if self.n_calls == 10:
            next(x for k, x in self.model.policy.named_parameters() if "bias" in k).requires_grad_()
        return True


@dataclasses.dataclass(frozen=True)
class Script:
    algorithm: str = "PPO"
    vec_env: type = ShmVecEnv
    stages: int = 1
    has_one_file: bool = True


def run_script(script, folder, cut=(), every=None):
    """Return what the script leaves, or None if it was cut. Without `every`, it calls `learn`."""
    make = functools.partial(make_vec_env, "Pendulum-v1", env_kwargs={"max_episode_steps": 5})
    env = VecNormalize(make(2, 0, monitor_dir=folder, vec_env_cls=script.vec_env))
    held_out = VecNormalize(make(1, 9, vec_env_cls=script.vec_env), training=False)
    rates, history, best = {"now": 0.01}, collections.defaultdict(list), -np.inf
    model = ALGORITHMS[script.algorithm](env, lambda left: rates["now"] * left, seed=0)
    next(x for k, x in model.policy.named_parameters() if "bias" in k).requires_grad_(False)
    model.set_logger(configure(folder, ["csv"]))

    def note_best(variables, _):
        nonlocal best
        best = max(best, variables["rewards"][0])
        return True

    with open(f"{folder}/own.log", "w") as log:
        files = {"log_path": folder, "best_model_save_path": folder}
        scores = EvalCallback(held_out, None, None, 1, 10, deterministic=False, verbose=0, **files)
        function = sb3.common.callbacks.ConvertCallback(note_best)
        callbacks = [Adapts(rates, history, log), scores, function, Cuts(*cut)]
        try:
            for stage in range(script.stages):
                env.env_method("set_wrapper_attr", "m", 1 + stage)
                if not train(model, script, stage, folder, every, callbacks):
                    return None
                history["weights"].append(weights_of(model))
        except Killed:
            return None
        finally:
            env.close(), held_out.close(), model.logger.close()
    return {"history": history, "best": best, **files_in(pathlib.Path(folder))}


def train(model, script, stage, folder, every, callbacks):
    keywords = {"callback": callbacks, "log_interval": 2}
    if every is None:
        return model.learn(
            STAGE, reset_num_timesteps=not (stage and script.has_one_file), **keywords
        )
    if script.has_one_file:
        return learn_or_resume(model, STAGE * (1 + stage), f"{folder}/run", every, **keywords)
    return learn_or_resume(model, STAGE, f"{folder}/run{stage}", every, **keywords)


def files_in(folder):
    def rows(file, header):
        table = csv.DictReader(file.read_text().splitlines()[header:])
        return [{k: x for k, x in row.items() if k not in TIMES} for row in table]

    return {
        "episodes": [rows(file, 1) for file in sorted(folder.glob("*.monitor.csv"))],
        "progress": rows(folder / "progress.csv", 0),
        "own log": (folder / "own.log").read_text(),
        "evaluations": np.load(folder / "evaluations.npz")["results"].tolist(),
        "best model": sb3.common.save_util.load_from_zip_file(folder / "best_model")[0][
            "num_timesteps"
        ],
    }


TIMES = "t", "time/fps", "time/time_elapsed"
SCRIPTS = st.builds(
    Script,
    st.sampled_from(list(ALGORITHMS)),
    st.sampled_from([ShmVecEnv, DummyVecEnv]),
    st.integers(1, 2),
    st.booleans(),
)
CUTS = st.lists(
    st.tuples(st.integers(1, STAGE), st.sampled_from([signal.SIGTERM, None])), max_size=3
)


@functools.cache
def with_learn(script):
    with tempfile.TemporaryDirectory() as folder:
        return run_script(script, folder)


@pytest.mark.long
@pytest.mark.filterwarnings("error:the (training goes on|envs begin)")
@settings(max_examples=examples(10), phases=[Phase.explicit, Phase.generate])
@given(SCRIPTS, CUTS, st.sampled_from([0, 600]))
@example(Script("SAC", DummyVecEnv), [(9, None)], 0)
@example(Script(stages=2), [(12, signal.SIGTERM), (21, None), (35, signal.SIGTERM)], 600)
def test_a_script_leaves_the_same_however_it_is_cut(script, cuts, every):
    with tempfile.TemporaryDirectory() as folder:
        for cut in cuts:
            run_script(script, folder, cut, every)
        assert run_script(script, folder, every=every) == with_learn(script)
        files = {x: x.read_bytes() for x in pathlib.Path(folder).iterdir()}
        assert run_script(script, folder, every=every) == with_learn(script)
        assert {x: x.read_bytes() for x in pathlib.Path(folder).iterdir()} == files


class Paid(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay=1.0, bonuses=(0,), level=0):
        self.settings, self.bonuses = {"pay": pay, "episodes": 0}, np.array(bonuses)
        self.level, self.made_at, self.place = (
            level,
            time.time(),
            int.from_bytes(os.urandom(1), "big"),
        )

    def reset(self, *, seed=None, options=None):
        self.settings["episodes"] += 1
        self.level += 1
        self.place = -1
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), self.settings["pay"] + self.bonuses.sum(), True, False, {}


@pytest.fixture
def job(tmp_path):
    def run(total, *callbacks, env=Paid, vec_env=ShmVecEnv, options=None, seed=0, **keywords):
        made = make_vec_env(
            env, 2, seed, env_kwargs=keywords, vec_env_cls=vec_env, vec_env_kwargs=options
        )
        try:
            model = ALGORITHMS["PPO"](made, seed=seed)
            model.is_finished = learn_or_resume(
                model, total, tmp_path / "run", callback=list(callbacks)
            )
            return model
        finally:
            made.close()

    return run


@pytest.mark.parametrize("vec_env", [ShmVecEnv, DummyVecEnv])
def test_an_envs_new_settings_are_used(job, vec_env):
    job(64, Cuts(10), vec_env=vec_env)
    with pytest.warns(UserWarning, match=r"this run's Paid\.bonuses"):
        model = job(64, vec_env=vec_env, pay=2.0, bonuses=(1, 2))
    assert model.rollout_buffer.rewards.min() == 5


class Decays(BaseCallback):
    def __init__(self, rate=0.5, milestones=(1, 2, 3)):
        super().__init__()
        self.rate, self.milestones = rate, list(milestones)

    def _on_step(self):
        self.rate *= 0.99
        self.milestones = self.milestones[1:] if self.n_calls == 3 else self.milestones
        self.milestones.reverse()
        return True


@pytest.mark.long
def test_a_setting_that_training_has_changed_is_refused_by_name(job):
    job(64, Cuts(10), Decays())
    others = {
        r"Decays\.rate began at 0\.5": {"callbacks": [Decays(0.7)]},
        r"Decays\.milestones": {"callbacks": [Decays(milestones=(4, 5))]},
        "1 of Decays": {"callbacks": [Decays(), Decays()]},
        r"Paid\.level began at 0": {"callbacks": [], "level": 7},
    }
    for words, keywords in others.items():
        with pytest.raises(CheckpointError, match=words):
            job(64, *keywords.pop("callbacks"), **keywords)
    with pytest.raises(CheckpointError, match="has no save of 16"):
        job(16)


def test_a_model_without_a_seed_gets_its_own_weights_back(job):
    first = job(32, seed=None)
    assert weights_of(job(32, seed=None)) == weights_of(first)


def test_a_loaded_model_is_trained_for_as_long_as_learn_would(tmp_path):
    env = make_vec_env("CartPole-v1", 2, 0)
    ALGORITHMS["PPO"](env, seed=0).learn(64).save(tmp_path / "base")
    for keywords, steps in [({}, 32), ({"reset_num_timesteps": False}, 96)]:
        model, path = sb3.PPO.load(tmp_path / "base", env), tmp_path / f"run{steps}"
        assert learn_or_resume(model, 32, path, **keywords)
        assert (model.num_timesteps, model._n_updates) == (steps, 6)


def test_a_model_that_was_cut_goes_on_in_the_same_program_and_in_the_next(tmp_path):
    def model():
        return ALGORITHMS["PPO"](make_vec_env("CartPole-v1", 2, 0), seed=0)

    with pytest.raises(KeyboardInterrupt):
        learn_or_resume(first := model(), 96, tmp_path / "run", callback=Cuts(9, signal.SIGINT))
    first.save(tmp_path / "model")
    assert not learn_or_resume(first, 96, tmp_path / "run", callback=Cuts(9))
    assert learn_or_resume(second := model(), 96, tmp_path / "run")
    assert weights_of(second) == weights_of(model().learn(96))
    assert sb3.PPO.load(tmp_path / "model").num_timesteps == 32


@pytest.mark.parametrize("make", [lambda: (x for x in range(999)), lambda: None])
def test_what_has_changed_and_cannot_be_saved_is_an_error_after_the_first_rollout(job, make):
    class Draws(BaseCallback):
        def _on_step(self):
            self.numbers = self.numbers or (x for x in itertools.count())
            return next(self.numbers) < 999

    (callback := Draws()).numbers = make()
    with pytest.raises(CheckpointError, match=r"Draws\.numbers"):
        job(9999, callback)
    assert callback.n_calls == 8


@pytest.mark.long
def test_clients_stay_the_new_programs_and_a_log_that_was_opened_late_goes_on(job, tmp_path):
    class Reports(BaseCallback):
        log = None

        def __init__(self, trial):
            super().__init__()
            self.trial = trial

        def _on_step(self):
            self.log = self.log or open(tmp_path / "late.log", "w")  # noqa: SIM115
            self.thread = threading.Thread()
            print(self.n_calls, file=self.log, flush=True)
            self.trial.report(0, self.n_calls)
            return True

    study = optuna.create_study()
    for cut in (10, None):
        job(64, Reports(study.ask()), Cuts(cut))
    assert list(study.trials[1].intermediate_values) == list(range(17, 33))
    assert (tmp_path / "late.log").read_text().split() == list(map(str, range(1, 33)))


@pytest.mark.long
def test_box2d_begins_new_episodes_but_keeps_its_statistics_and_its_curriculum(job):
    class Curriculum(BaseCallback):
        def _on_step(self):
            if self.n_calls == 3:
                self.training_env.env_method("set_wrapper_attr", "gravity", -5.0)
            self.seen = self.training_env.get_attr("gravity"), self.training_env.get_attr("obs_rms")
            return True

    def lander():
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("LunarLander-v3"))

    pytest.importorskip("Box2D")
    job(96, Curriculum(), Cuts(30), env=lander)
    with pytest.warns(UserWarning, match="new episodes"):
        job(96, callback := Curriculum(), env=lander)
    assert callback.seen[0] == [-5, -5] and callback.seen[1][0].count > 48


def test_a_second_job_on_the_file_is_refused_and_a_link_is_written_through(job, tmp_path):
    def second(refusals):
        try:
            job(32, vec_env=DummyVecEnv)
        except CheckpointError as error:
            refusals.put(str(error))

    class StartsAnother(BaseCallback):
        def _on_training_start(self):
            context = multiprocessing.get_context("fork")
            context.Process(target=second, args=[refusals := context.Queue()]).start()
            assert "another job" in refusals.get(timeout=60)

        def _on_step(self):
            return True

    (tmp_path / "disk").mkdir()
    (tmp_path / "run").symlink_to(tmp_path / "disk/real")
    job(32, StartsAnother())
    assert (tmp_path / "run").is_symlink() and os.listdir(tmp_path / "disk") == ["real"]


def end_a_child():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start(), child.terminate(), child.join(20)
    assert child.exitcode == -signal.SIGTERM
    return True


@pytest.mark.long
def test_children_of_the_trainer_and_of_envs_can_be_terminated(job):
    class Forks(BaseCallback):
        def _on_step(self):
            return end_a_child() and all(self.training_env.apply(lambda _: end_a_child()))

    assert job(16, Forks()).num_timesteps == 16


class Simulated(Paid):
    def __init__(self):
        super().__init__()
        pipe = subprocess.PIPE
        self.simulator = subprocess.Popen(["cat"], stdin=pipe, stdout=pipe, bufsize=0)

    def step(self, action):
        self.simulator.stdin.write(b"1\n")
        float(self.simulator.stdout.readline())
        return super().step(action)


def test_a_signal_that_ends_a_simulator_leaves_the_last_good_save(job):
    class Scheduler(Cuts):
        def _on_step(self):
            if self.n_calls == self.at:
                self.training_env.apply(lambda env: env.unwrapped.simulator.terminate())
            return super()._on_step()

    with pytest.warns(UserWarning, match="could not be saved.*from step 16"):
        assert not job(96, Scheduler(20), env=Simulated).is_finished


@pytest.mark.long
def test_a_workers_death_in_a_save_follows_on_failure(job, tmp_path):
    class Dies(Paid):
        def state_dict(self):
            if not (marker := tmp_path / "died").exists():
                marker.touch()
                os.kill(os.getpid(), envs.KILL)
            return {}

        def load_state_dict(self, state):
            pass

    assert job(48, env=Dies, options={"on_failure": "restart"}).is_finished
    (tmp_path / "died").unlink(), (tmp_path / "run").unlink()
    with pytest.raises(shmvec.WorkerDiedError):
        job(48, env=Dies)


class Counts(gymnasium.Wrapper):
    def __init__(self, env, visits, noise):
        super().__init__(env)
        self.visits, self.noise = visits, noise

    def reset(self, **keywords):
        self.visits["resets"] += 1
        return self.env.reset(**keywords)

    def step(self, action):
        self.visits["steps"] += 1
        obs, reward, *rest = self.env.step(action)
        return obs, reward + self.noise.random(), *rest


class SavesAtStart(Cuts):
    def _on_training_start(self):
        pathlib.Path(self.best).write_text("untrained")
        self.queue = queue.Queue()
        self.model.policy.optimizer.owner = weakref.ref(self.model.policy)

    def _on_rollout_end(self):
        self.queue.put(self.num_timesteps)
        if self.num_timesteps == 16:
            pathlib.Path(self.best).write_text("best")
            self.model.policy.action_net.bias.register_hook(lambda gradient: -gradient)


@pytest.mark.parametrize("vec_env", [DummyVecEnv, functools.partial(ShmVecEnv, workers=0)])
def test_what_envs_share_with_the_script_stays_shared(vec_env, tmp_path):
    def run(name, cut_at=None):
        visits, noise = collections.Counter(), np.random.default_rng(0)
        env = vec_env([lambda: Counts(gymnasium.make("Pendulum-v1"), visits, noise)] * 2)
        model, callback = ALGORITHMS["PPO"](env, seed=0), SavesAtStart(cut_at)
        callback.best = tmp_path / f"{name}.txt"
        learn_or_resume(model, STAGE, tmp_path / name, callback=callback)
        env.close()
        kept = callback.best.read_text(), list(callback.queue.queue)
        return visits, noise.random(), kept, np.asarray(weights_of(model)).tolist()

    expected = run("uncut")
    assert expected[0]["steps"] == STAGE and expected[2] == ("best", [16, 32, 48])
    assert run("cut", 12) != expected
    assert run("cut") == expected
    assert run("cut") == expected  # The job has finished, and is only loaded.
