"""PPO that saves on SIGTERM, and goes on exactly where it was: python preemptible.py FILE"""

import io
import os
import pickle
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from shmvec import ShmVecEnv

file, total = Path(sys.argv[1]), 5120
told_to_end = threading.Event()
# Before the env is made, so that its workers survive the signal too.
signal.signal(signal.SIGTERM, lambda *_: told_to_end.set())
envs = make_vec_env("Pendulum-v1", 4, seed=0, vec_env_cls=ShmVecEnv)

if file.exists():
    saved = pickle.loads(file.read_bytes())
    envs.load_state_dict(saved["envs"])
    env = saved["normalizer"]
    env.set_venv(envs)
    env.returns = saved["returns"]
    model = PPO.load(io.BytesIO(saved["model"]), env, force_reset=False)
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
else:
    env = VecNormalize(envs)
    model = PPO("MlpPolicy", env, n_steps=128, n_epochs=4, seed=0)

while model.num_timesteps < total and not told_to_end.is_set():
    model.learn(1, reset_num_timesteps=False)  # One rollout and its update.
    print(model.num_timesteps, env.get_original_obs().sum(), flush=True)

model.save(weights := io.BytesIO())
saved = {
    "envs": envs.state_dict(),
    "normalizer": env,
    "returns": env.returns,
    "model": weights.getvalue(),
    "numpy": np.random.get_state(),
    "torch": torch.get_rng_state(),
}
part = file.with_suffix(".part")
part.write_bytes(pickle.dumps(saved))
os.replace(part, file)
env.close()
sys.exit(0 if model.num_timesteps >= total else 75)  # "Try again later."
