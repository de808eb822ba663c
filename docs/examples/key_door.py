"""A key-and-door gridworld, as a compiled env and in plain numpy, and PPO on the former.

A wall with a locked door divides the room. The agent has to pick up the key, open the door and
reach the goal, seeing only the 5 x 5 cells ahead of it. With chance `slip` an action is ignored.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

from shmvec import compiled

SIZE, VIEW, LIMIT = 7, 5, 60
FLOOR, WALL, KEY, DOOR, GOAL = range(5)
LEFT, RIGHT, FORWARD, USE = range(4)
AHEAD = ((-1, 0), (0, 1), (1, 0), (0, -1))
OBSERVATIONS = spaces.Dict(
    cells=spaces.Box(0, 1, (VIEW, VIEW, 4), np.int8), has_key=spaces.Discrete(2)
)


def observe(state, obs):
    down, across = AHEAD[state.facing]
    for far in range(VIEW):
        for side in range(VIEW):
            row = state.row + far * down + (side - VIEW // 2) * across
            column = state.column + far * across - (side - VIEW // 2) * down
            inside = 0 <= row < SIZE and 0 <= column < SIZE
            cell = state.grid[row, column] if inside else WALL
            if cell != FLOOR:
                obs.cells[far, side, cell - 1] = 1
    obs.has_key = state.has_key


def reset(state, obs, rng):
    state.grid[:] = WALL
    state.grid[1:-1, 1:-1] = FLOOR
    state.grid[:, 3] = WALL
    state.grid[compiled.integers(rng, 1, SIZE - 1), 3] = DOOR
    state.grid[compiled.integers(rng, 1, SIZE - 1), 1] = KEY
    state.grid[SIZE - 2, SIZE - 2] = GOAL
    state.row, state.column = compiled.integers(rng, 1, SIZE - 1), 2
    state.facing, state.has_key = compiled.integers(rng, 0, 4), False
    observe(state, obs)


def ahead(state):
    down, across = AHEAD[state.facing]
    return state.row + down, state.column + across


def step(state, action, obs, rng, params, info):
    row, column = ahead(state)
    cell, reward = state.grid[row, column], 0.0
    if compiled.uniform(rng) < params.slip:
        pass
    elif action in (LEFT, RIGHT):
        state.facing = (state.facing + 2 * action + 3) % 4
    elif action == FORWARD and cell in (FLOOR, GOAL):
        state.row, state.column = row, column
        info.is_success = cell == GOAL
    elif action == USE and (cell == KEY or (cell == DOOR and state.has_key)):
        state.grid[row, column], state.has_key, reward = FLOOR, True, 0.25
    observe(state, obs)
    return reward + info.is_success, info.is_success


def action_mask(state, mask):
    cell = state.grid[ahead(state)]
    mask[FORWARD] = cell in (FLOOR, GOAL)
    mask[USE] = cell == KEY or (cell == DOOR and state.has_key)


def render(state):
    cells = np.array(list(".#kDG"))[state.grid]
    cells[state.row, state.column] = "^>v<"[state.facing]
    return "\n".join(map("".join, cells))


KEY_DOOR = compiled.Env(
    reset=reset,
    step=step,
    action_mask=action_mask,
    render=render,
    state={"grid": ("i1", (SIZE, SIZE)), "row": int, "column": int, "facing": int, "has_key": bool},
    params={"slip": 0.0},
    infos={"is_success": bool},
    observation_space=OBSERVATIONS,
    action_space=spaces.Discrete(4),
    max_episode_steps=LIMIT,
)


class NumpyKeyDoor(gymnasium.Env):
    """The same rules, as one would write them without shmvec."""

    observation_space, action_space = OBSERVATIONS, spaces.Discrete(4)

    def __init__(self, slip=0.0):
        self.slip = slip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        door, key, row = self.np_random.integers(1, SIZE - 1, 3)
        grid = np.pad(np.full((SIZE - 2, SIZE - 2), FLOOR), 1, constant_values=WALL)
        grid[:, 3] = WALL
        grid[door, 3], grid[key, 1], grid[-2, -2] = DOOR, KEY, GOAL
        self.grid = np.pad(grid, VIEW, constant_values=WALL)  # So that a view never leaves it.
        self.position, self.facing = (VIEW + row, VIEW + 2), self.np_random.integers(4)
        self.has_key, self.steps = False, 0
        return self._observe(), {}

    def step(self, action):
        target = tuple(x + y for x, y in zip(self.position, AHEAD[self.facing], strict=True))
        cell, reward, success = self.grid[target], 0.0, False
        if self.np_random.random() < self.slip:
            pass
        elif action in (LEFT, RIGHT):
            self.facing = (self.facing + 2 * action + 3) % 4
        elif action == FORWARD and cell in (FLOOR, GOAL):
            self.position, success = target, bool(cell == GOAL)
        elif action == USE and (cell == KEY or (cell == DOOR and self.has_key)):
            self.grid[target], self.has_key, reward = FLOOR, True, 0.25
        self.steps += 1
        info = {"is_success": success}
        return self._observe(), reward + success, success, self.steps >= LIMIT, info

    def _observe(self):
        (row, column), reach = self.position, VIEW - 1
        around = self.grid[row - reach : row + VIEW, column - reach : column + VIEW]
        view = np.rot90(around, self.facing)[reach::-1, VIEW // 2 : VIEW // 2 + VIEW]
        one_hot = view[..., None] == (WALL, KEY, DOOR, GOAL)
        return {"cells": one_hot.astype(np.int8), "has_key": int(self.has_key)}


if __name__ == "__main__":
    from shmvec.sb3 import PPO, as_vec_env

    env = compiled.make_vec(KEY_DOOR, 128, autoreset_mode="SameStep", slip=0.1)
    settings = {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "learning_rate": 3e-3}
    model = PPO("MultiInputPolicy", as_vec_env(env), ent_coef=0.01, gamma=0.95, seed=0, **settings)
    model.learn(150_000)
    episodes = env.evaluate(model, seeds=range(200))
    print("success rate:", np.mean([info["is_success"] for info in episodes.infos]))
