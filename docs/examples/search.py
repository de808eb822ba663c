"""A search that tries each action in copies of the env, and so plays better than its policy."""

import numpy as np

import shmvec

FIRST_ACTIONS = np.array([0, 1])  # Each env tries one of the two actions.


def policy(obs):
    return (obs[:, 2] > 0).astype(int)  # Push towards the side that the pole leans to.


def search(env, obs):
    state = env.state_dict(0)
    env.load_state_dict(state)  # Both envs are now copies of env 0.
    actions, is_up, scores = FIRST_ACTIONS, np.ones(2, bool), np.zeros(2)
    for _ in range(10):
        obs, _, terminated, _, _ = env.step(actions)
        is_up &= ~terminated
        scores += is_up * (1 - np.abs(obs[:, 2]) - 0.1 * np.abs(obs[:, 3]))
        actions = policy(obs)
    env.load_state_dict(state, 0)
    return np.full(2, FIRST_ACTIONS[scores.argmax()])


with shmvec.make_vec("CartPole-v1", 2, max_episode_steps=200) as env:
    for name, act in [("policy", policy), ("search", lambda obs: search(env, obs))]:
        obs, _ = env.reset(seed=0)
        steps, is_over = 0, False
        while not is_over:
            obs, _, terminated, truncated, _ = env.step(act(obs))
            steps, is_over = steps + 1, terminated[0] or truncated[0]
        print(f"steps of the {name}: {steps}")
