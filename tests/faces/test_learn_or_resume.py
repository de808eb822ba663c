"""`shmvec.sb3.learn_or_resume`."""

import functools
import os
import shutil
import signal
import warnings
import zipfile

import gymnasium
import numpy as np
import psutil
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

import shmvec.sb3
from shmvec import CheckpointError, ShmVecEnv
from shmvec.sb3 import learn_or_resume
from tests import envs, stored_trainings
from tests.helpers import ROOT, handling, parent_of, weights_of

pytestmark = pytest.mark.linux
PENDULUM = functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7)
ON = {"n_steps": 8, "batch_size": 16, "n_epochs": 2, "learning_rate": lambda left: 0.01 * left}
OFF = {
    "learning_starts": 40,
    "batch_size": 8,
    "buffer_size": 120,
    "learning_rate": ON["learning_rate"],
}
NOISE = {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))}
HER = {"replay_buffer_class": sb3.HerReplayBuffer, "buffer_size": 400}


def normalized(env):
    return VecNormalize(VecMonitor(env))


def stacked(env):
    return VecFrameStack(VecNormalize(env), 2)


CASES = {
    "SB3's PPO": (sb3.PPO, PENDULUM, stacked, ON | {"use_sde": True}),
    "PPO": (shmvec.sb3.PPO, PENDULUM, normalized, ON),
    "PPO with overlap": (shmvec.sb3.PPO, PENDULUM, normalized, ON | {"overlap": True}),
    "MaskablePPO": (shmvec.sb3.MaskablePPO, envs.Gated, VecMonitor, ON | {"overlap": True}),
    "SB3's SAC": (sb3.SAC, PENDULUM, normalized, OFF),
    "SAC": (shmvec.sb3.SAC, PENDULUM, normalized, OFF),
    "SAC with HER": (shmvec.sb3.SAC, envs.Goal, VecMonitor, OFF | HER),
    "TD3": (shmvec.sb3.TD3, PENDULUM, VecMonitor, OFF | NOISE),
    "DQN": (shmvec.sb3.DQN, "CartPole-v1", VecMonitor, OFF | {"target_update_interval": 24}),
}


@pytest.fixture
def build():
    """Each call stands for a new run of the script."""
    made = []

    def make(name="PPO", task=None, kind=ShmVecEnv, **changes):
        algorithm, env, wrap, settings = CASES[name]
        made.append(wrap(make_vec_env(task or env, 4, seed=0, vec_env_cls=kind)))
        policy = "MultiInputPolicy" if env is envs.Goal else "MlpPolicy"
        settings = {"seed": 0, "policy_kwargs": {"net_arch": [8]}, **settings, **changes}
        return algorithm(policy, made[-1], **settings)

    yield make
    for env in made:
        env.close()


class Preempts(BaseCallback):
    """It signals the trainer and all that it has started, as SLURM does, after `steps` steps."""

    def __init__(self, steps, number=signal.SIGTERM):
        super().__init__()
        self.steps, self.number = steps, number

    def _on_step(self):
        if self.num_timesteps == self.steps:
            workers = self.training_env.unwrapped.processes
            for process in (*workers, parent_of(workers[0]), psutil.Process()):
                os.kill(process.pid, self.number)
        return True


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_a_run_that_is_cut_twice_ends_with_the_weights_of_a_plain_learn(name, build, tmp_path):
    path = tmp_path / "runs" / "one.zip"
    unbroken = build(name).learn(192)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the training goes on|the envs begin")
        for cut in (Preempts(20), Preempts(132, signal.SIGUSR1)):
            assert learn_or_resume(model := build(name), 192, path, callback=cut) is False
            assert cut.steps <= model.num_timesteps < 192
        assert learn_or_resume(model := build(name), 192, path, every=0) is True
    assert weights_of(model) == weights_of(unbroken)
    assert (model.num_timesteps, model._n_updates) == (192, unbroken._n_updates)
    assert [x["r"] for x in model.ep_info_buffer] == [x["r"] for x in unbroken.ep_info_buffer]


class Normed(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = torch.nn.BatchNorm1d(self.features_dim)


@pytest.mark.long
def test_a_target_networks_batch_norms_still_follow_after_resuming(build, tmp_path):
    policy = {"net_arch": [8], "features_extractor_class": Normed}
    make = functools.partial(build, "SB3's SAC", policy_kwargs=policy)
    assert not learn_or_resume(make(), 96, tmp_path / "run", callback=Preempts(60))
    assert learn_or_resume(model := make(), 96, tmp_path / "run")
    assert weights_of(model) == weights_of(make().learn(96))


class Rate:
    value = 0.01

    def __call__(self, _):
        return self.value


class Tunes(BaseCallback):
    """It trains a network of its own, and shares a schedule and a list with the script."""

    def __init__(self, rate, log):
        super().__init__()
        self.rate, self.log, self.began = rate, log, 0
        self.net = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1)

    def _on_training_start(self):
        self.began = self.model.num_timesteps

    def _on_step(self):
        self.optimizer.zero_grad()
        self.net(torch.ones(1)).sum().backward()
        self.optimizer.step()
        self.rate.value *= 0.9
        self.log.append((self.net.bias.item(), self.num_timesteps - self.began))
        return True


@pytest.mark.long
def test_what_a_callback_shares_is_still_shared_after_resuming(build, tmp_path):
    def run(name, cut):
        model, log = build(learning_rate=(rate := Rate())), []
        learn_or_resume(model, 96, tmp_path / name, callback=[Tunes(rate, log), Preempts(cut)])
        return log, weights_of(model)

    run("cut", 20)
    assert run("cut", 20) == run("whole", 0)


def test_a_file_with_other_numbers_in_any_part_is_refused(build, tmp_path):
    make = functools.partial(build, kind=DummyVecEnv, policy_kwargs={"log_std_init": 0})
    learn_or_resume(make(), 32, tmp_path / "run")
    (clipped := make()).env.clip_obs = 5.0
    others = {
        "clip_range": make(clip_range=0.1),
        "n_epochs": make(n_epochs=np.int64(3)),
        "log_std_init": make(policy_kwargs={"log_std_init": -1}),
        "g=2": make(task=functools.partial(PENDULUM, g=2)),
        "clip_obs": clipped,
    }
    for cause, model in others.items():
        with pytest.raises(CheckpointError, match=cause):
            learn_or_resume(model, 32, tmp_path / "run")


def test_a_finished_run_is_only_loaded_and_can_be_extended(build, tmp_path):
    assert learn_or_resume(first := build(), 64, tmp_path / "run")
    assert learn_or_resume(second := build(), 64, tmp_path / "run")
    assert weights_of(second) == weights_of(first) and second.env.stats()["envs"][0]["steps"] == 0
    assert learn_or_resume(second, 96, tmp_path / "run") and second.num_timesteps == 96


@pytest.mark.long
def test_after_a_crash_it_goes_on_from_the_last_save_with_its_callbacks_counters(build, tmp_path):
    class Counts(BaseCallback):
        fails = True

        def _on_training_start(self):
            self.seen = 0

        def _on_step(self):
            self.seen += 1
            if Counts.fails and self.seen == 20:
                raise MemoryError
            return True

    with pytest.raises(MemoryError):
        callbacks = [Counts(), CheckpointCallback(3, tmp_path)]
        learn_or_resume(build(), 128, tmp_path / "run", every=0, callback=callbacks)
    Counts.fails = False
    learn_or_resume(model := build(), 128, tmp_path / "run", callback=[counts := Counts()])
    assert counts.seen == 32 and weights_of(model) == weights_of(build().learn(128))
    assert sb3.PPO.load(tmp_path / "rl_model_12_steps").num_timesteps == 12


def test_a_training_that_a_callback_has_ended_stays_finished(build, tmp_path):
    class Stops(BaseCallback):
        def _on_step(self):
            return self.num_timesteps < 40

    for callback in (Stops(), None):
        assert learn_or_resume(model := build(), 999, tmp_path / "run", callback=callback)
        assert model.num_timesteps == 40


def test_the_programs_own_handler_runs_after_the_save(build, tmp_path):
    saw_file = []
    with handling(signal.SIGTERM, lambda *_: saw_file.append((tmp_path / "run").exists())):
        assert not learn_or_resume(build(), 999, tmp_path / "run", callback=Preempts(4))
    assert saw_file == [True]


@pytest.mark.long
def test_a_file_that_does_not_fit_is_refused_and_left_alone(build, tmp_path):
    path = tmp_path / "run"
    learn_or_resume(build(), 32, path)
    good = path.read_bytes()
    middle = len(good) // 2
    flipped = good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]
    for data in (b"", good[:middle], flipped):
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match="damaged"):
            learn_or_resume(build(), 64, path)
        assert path.read_bytes() == data
    path.write_bytes(good)
    wrapped = functools.partial(lambda: gymnasium.wrappers.ClipReward(PENDULUM(), -1, 1))
    others = {
        "algorithm is PPO": build("SAC"),
        "seed is 0": build(seed=1),
        "env is .*Pendulum": build(task="MountainCarContinuous-v0"),
        "ClipReward": build(task=wrapped),
    }
    for text, model in others.items():
        before = weights_of(model)
        with pytest.raises(CheckpointError, match=text):
            learn_or_resume(model, 64, path)
        assert path.read_bytes() == good
        assert (weights_of(model), model.num_timesteps) == (before, 0)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.json", '{"format": "shmvec-training", "version": 3}')
    with pytest.raises(CheckpointError, match="upgrade shmvec"):
        learn_or_resume(build(), 64, path)


@pytest.mark.long
def test_a_full_disk_leaves_the_last_good_file(build, tmp_path):
    class FillsTheDisk(BaseCallback):
        def _on_step(self):
            if not os.path.lexists(part := tmp_path / "run.part"):
                part.symlink_to("/dev/full")
            return True

    learn_or_resume(build(), 32, tmp_path / "run")
    good = (tmp_path / "run").read_bytes()
    with pytest.warns(UserWarning, match="No space"), pytest.raises(OSError, match="No space"):
        learn_or_resume(build(), 96, tmp_path / "run", every=0, callback=FillsTheDisk())
    assert os.listdir(tmp_path) == ["run"] and (tmp_path / "run").read_bytes() == good


@pytest.mark.parametrize(
    ("task", "kind", "reason"),
    [
        ("LunarLanderContinuous-v3", ShmVecEnv, "Box2D|world"),
        (PENDULUM, functools.partial(SubprocVecEnv, start_method="spawn"), "SubprocVecEnv"),
    ],
)
def test_envs_that_cannot_be_saved_are_reset_with_one_warning(task, kind, reason, build, tmp_path):
    learn_or_resume(first := build("SB3's SAC", task, kind), 32, tmp_path / "run")
    model = build("SB3's SAC", task, kind)
    with pytest.warns(UserWarning, match=f"new episodes.*({reason})") as caught:
        assert learn_or_resume(model, 64, tmp_path / "run")
    assert len(caught) == 1 and model.replay_buffer.pos == 16
    assert model.replay_buffer.dones[7].all() and model.replay_buffer.timeouts[7].all()
    seen = model.replay_buffer.observations
    assert (seen[:8] == first.replay_buffer.observations[:8]).all() and (seen[8] != seen[0]).any()


def test_a_file_of_version_1_goes_on(build, tmp_path):
    """It was written by this test's model, cut after 20 steps, on two workers."""
    shutil.copy(ROOT / "tests/data/training-v1.zip", tmp_path / "run")
    model = build("PPO with overlap")
    assert learn_or_resume(model, 192, tmp_path / "run")
    assert model.env.stats()["envs"][0]["steps"] == (192 - 32) // 4 and model._n_updates == 12


@pytest.mark.long
@pytest.mark.parametrize("file", sorted(ROOT.glob("tests/data/training-v*/*.zip")))
def test_a_stored_file_goes_on_as_if_it_had_not_been_cut(file, tmp_path):
    shutil.copy(file, tmp_path / "run")
    results = []
    for name in ("run", "run", "uncut"):
        with stored_trainings.model_of(file.stem) as model:
            notes = stored_trainings.Notes(rewards := [])
            assert learn_or_resume(model, stored_trainings.TOTAL, tmp_path / name, callback=notes)
        results.append([*rewards, *model.policy.parameters_to_vector()])
    np.testing.assert_allclose(results[0], results[2], atol=1e-3)  # Machines round differently.
    assert results[1] == results[0]
