"""The trainings whose files are kept in tests/data, each cut short by a signal.

The files name this module's classes, so those must stay. To record the files of a new version of
the format, run `python -m tests.stored_trainings`.
"""

import contextlib
import json
import pathlib
import signal
import tempfile
import zipfile

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from shmvec.sb3 import ShmVecEnv, learn_or_resume

DATA = pathlib.Path(__file__).parent / "data"
TOTAL = 96
CASES = "PPO", "TD3"


class Notes(BaseCallback):
    def __init__(self, rewards, cut_at=None):
        super().__init__()
        self.rewards, self.cut_at = rewards, cut_at

    def _on_step(self):
        self.rewards.append(float(self.locals["rewards"][0]))
        if self.num_timesteps == self.cut_at:
            signal.raise_signal(signal.SIGTERM)
        return True


@contextlib.contextmanager
def model_of(case):
    options = {"env_kwargs": {"max_episode_steps": 7}, "vec_env_cls": ShmVecEnv}
    small = {"seed": 0, "batch_size": 8, "policy_kwargs": {"net_arch": [4]}}
    with make_vec_env("Pendulum-v1", 2, seed=0, **options) as env:
        if case == "PPO":
            yield sb3.PPO("MlpPolicy", VecNormalize(env), n_steps=8, n_epochs=2, **small)
        else:
            noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
            more = {"buffer_size": 200, "learning_starts": 10, "action_noise": noise}
            yield sb3.TD3("MlpPolicy", VecNormalize(env), **more, **small)


def record(case):
    with model_of(case) as model, tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "run")
        learn_or_resume(model, TOTAL, path, callback=Notes([], cut_at=40))
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("header.json"))["version"]
        (DATA / f"training-v{version}").mkdir(exist_ok=True)
        (DATA / f"training-v{version}/{case}.zip").write_bytes(path.read_bytes())


if __name__ == "__main__":
    from tests import stored_trainings  # The files must name that module, and not `__main__`.

    for name in CASES:
        stored_trainings.record(name)
