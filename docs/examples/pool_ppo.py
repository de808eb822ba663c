"""PPO on the pool, in one file. The policy runs on one batch of envs while the other steps."""

import collections
import functools

import gymnasium
import numpy as np
import torch
from torch import nn

from shmvec import ShmEnvPool

ENVS, BATCH, RECVS_PER_UPDATE, GAMMA, LAMBDA = 16, 8, 64, 0.98, 0.8
Choice = collections.namedtuple("Choice", "obs action log_prob value")


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def collect():
    """Each env's steps since the last update, as (choice, reward, next value, done)."""
    steps = collections.defaultdict(list)
    for _ in range(RECVS_PER_UPDATE):
        obs, rewards, terminated, truncated, info = pool.recv()
        with torch.no_grad():
            policy = torch.distributions.Categorical(logits=actor(torch.from_numpy(obs)))
            actions, values = policy.sample(), critic(torch.from_numpy(obs))[:, 0].tolist()
        pool.send(actions.numpy(), info["env_id"])
        choices = map(Choice, obs, actions.tolist(), policy.log_prob(actions).tolist(), values)
        for row, (env, choice) in enumerate(zip(info["env_id"], choices, strict=True)):
            done = terminated[row] or truncated[row]
            if env in unanswered:
                ahead = 0.0 if terminated[row] else choice.value
                steps[env].append((unanswered.pop(env), rewards[row], ahead, done))
                scores[env] += rewards[row]
            if done:  # The action just sent is ignored: this env's next step is its reset.
                returns.append(scores[env])
                scores[env] = 0
            else:
                unanswered[env] = choice
    return steps.values()


def update(steps_by_env):
    rows = []
    for steps in steps_by_env:
        advantage = 0.0
        for choice, reward, ahead, done in reversed(steps):
            advantage = (
                reward + GAMMA * ahead - choice.value + GAMMA * LAMBDA * advantage * (not done)
            )
            rows.append((*choice, advantage))
    columns = (torch.tensor(np.array(x), dtype=torch.float32) for x in zip(*rows, strict=True))
    obs, actions, old_log_probs, values, advantages = columns
    targets = values + advantages
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(20):
        log_probs = torch.distributions.Categorical(logits=actor(obs)).log_prob(actions)
        ratio = (log_probs - old_log_probs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        optimiser.zero_grad()
        ((critic(obs)[:, 0] - targets).square().mean() - gain).backward()
        optimiser.step()


torch.manual_seed(0)
torch.set_num_threads(1)
actor, critic = network(2), network(1)
optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
unanswered, scores, returns = {}, np.zeros(ENVS), collections.deque([0], maxlen=20)

with ShmEnvPool([functools.partial(gymnasium.make, "CartPole-v1")] * ENVS, BATCH) as pool:
    pool.async_reset(seed=0)
    for _ in range(1000):
        update(collect())
        if np.mean(returns) > 475:
            break
print(f"mean return {np.mean(returns):.1f}")
