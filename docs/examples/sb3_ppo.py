"""Train SB3's PPO on CartPole through shared memory, to a mean return above 475."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from shmvec import ShmVecEnv

env = make_vec_env("CartPole-v1", 8, seed=0, vec_env_cls=ShmVecEnv)
model = PPO("MlpPolicy", env, 1e-3, n_steps=32, batch_size=256, gamma=0.98, gae_lambda=0.8, seed=0)
for _ in range(10):
    model.learn(15_000)
    mean, _ = evaluate_policy(model, env, n_eval_episodes=16)
    print(f"mean return {mean:.1f}")
    if mean > 475:
        break
env.close()
