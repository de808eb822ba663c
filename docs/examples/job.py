"""A whole job: check the env, train through preemption, and score each task. Just run it again."""

import sys

import gymnasium
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import shmvec
from shmvec.sb3 import PPO, ShmVecEnv, learn_or_resume

NOISES = [0.01, 0.05, 0.1, 0.15]  # Each task starts the pole further from upright.
print(shmvec.check(lambda: gymnasium.make("InvertedPendulum-v5")))
env = VecNormalize(make_vec_env("InvertedPendulum-v5", 8, seed=0, vec_env_cls=ShmVecEnv))
model = PPO("MlpPolicy", env, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0)
if not learn_or_resume(model, 40_000, "run.zip", every=2):
    sys.exit(75)  # This code means "try again later".

tasks = [lambda x=x: gymnasium.make("InvertedPendulum-v5", reset_noise_scale=x) for x in NOISES]
with ShmVecEnv(tasks) as for_tasks:
    episodes = for_tasks.evaluate(model, seeds=range(20))
for task, noise in enumerate(NOISES):
    print(f"noise {noise}: mean return {episodes.returns[episodes.envs == task].mean():.0f}")
