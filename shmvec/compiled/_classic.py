"""The classic control tasks, from their equations of motion, with Gymnasium's constants."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from math import cos, pi, sin
from typing import Protocol

import numpy as np
from gymnasium.spaces import Box, Discrete

from shmvec._types import Array, Function, Space
from shmvec.compiled._definition import Env
from shmvec.compiled._random import uniform
from shmvec.stored import stored


class _Params(Protocol):
    """Each task has some of these parameters."""

    low: float
    high: float
    sutton_barto_reward: bool
    g: float
    x_init: float
    y_init: float
    goal_velocity: float


def _clip(value: float, bound: float) -> float:
    return min(max(value, -bound), bound)


def _within(*bounds: float) -> Box:
    high = np.array(bounds, np.float32)
    return Box(-high, high)


# A pole on a cart. State: position, velocity, angle, angular velocity.
_TRACK, _TILT = 2.4, 12 * 2 * pi / 360


@stored
def _cart_pole_reset(state: Array, obs: Array, rng: Array, params: _Params) -> None:
    for i in range(4):
        obs[i] = state[i] = uniform(rng, params.low, params.high)


@stored
def _cart_pole_step(
    state: Array, action: int, obs: Array, rng: Array, params: _Params
) -> tuple[float, bool]:
    gravity, per_mass, pole, half, dt = 9.8, 1 / 1.1, 0.1, 0.5, 0.02
    x, v, angle, spin = state[0], state[1], state[2], state[3]
    s, c = sin(angle), cos(angle)
    push = (20.0 * action - 10.0 + pole * half * spin * spin * s) * per_mass
    turn = (gravity * s - c * push) / (half * (4 / 3 - pole * per_mass * c * c))
    x, angle = x + dt * v, angle + dt * spin
    obs[0] = state[0] = x
    obs[1] = state[1] = v + dt * (push - pole * half * per_mass * turn * c)
    obs[2] = state[2] = angle
    obs[3] = state[3] = spin + dt * turn
    fell = (abs(x) > _TRACK) | (abs(angle) > _TILT)
    return 0.0 - fell if params.sutton_barto_reward else 1.0, fell


# A rod on a motor. State: angle from upright, angular velocity.
@stored
def _pendulum_reset(state: Array, obs: Array, rng: Array, params: _Params) -> None:
    state[0] = uniform(rng, -params.x_init, params.x_init)
    state[1] = uniform(rng, -params.y_init, params.y_init)
    obs[0], obs[1], obs[2] = cos(state[0]), sin(state[0]), state[1]


@stored
def _pendulum_step(
    state: Array, action: Array, obs: Array, rng: Array, params: _Params
) -> tuple[float, bool]:
    angle, spin, torque, dt = state[0], state[1], _clip(action[0], 2.0), 0.05
    off = (angle + pi) % (2 * pi) - pi
    cost = off * off + 0.1 * spin * spin + 0.001 * torque * torque
    state[1] = spin = _clip(spin + (1.5 * params.g * sin(angle) + 3 * torque) * dt, 8.0)
    state[0] = angle = angle + spin * dt
    obs[0], obs[1], obs[2] = cos(angle), sin(angle), spin
    return -cost, False


# Two links of unit mass, length and inertia, with a motor between them. State: angles, then rates.
def _acrobot_accelerations(
    a: float, b: float, da: float, db: float, torque: float
) -> tuple[float, float]:
    inertia, coupling, swing = 3.5 + cos(b), 1.25 + 0.5 * cos(b), 0.5 * sin(b)
    lower = 4.9 * sin(a + b)
    upper = 14.7 * sin(a) + lower - swing * db * (db + 2 * da)
    ddb = (torque + coupling / inertia * upper - swing * da * da - lower) / (
        1.25 - coupling**2 / inertia
    )
    return -(coupling * ddb + upper) / inertia, ddb


def _acrobot_observe(state: Array, obs: Array) -> None:
    obs[0], obs[1], obs[2], obs[3] = cos(state[0]), sin(state[0]), cos(state[1]), sin(state[1])
    obs[4], obs[5] = state[2], state[3]


@stored
def _acrobot_reset(state: Array, obs: Array, rng: Array, params: _Params) -> None:
    for i in range(4):
        state[i] = uniform(rng, params.low, params.high)
    _acrobot_observe(state, obs)


@stored
def _acrobot_step(state: Array, action: int, obs: Array, rng: Array) -> tuple[float, bool]:
    a, b, da, db, dt = state[0], state[1], state[2], state[3], 0.2
    ka = kb = kda = kdb = 0.0
    for ahead, weight in ((0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6)):  # Runge-Kutta.
        h = ahead * dt
        at_a, at_b, ka, kb = a + h * ka, b + h * kb, da + h * kda, db + h * kdb
        kda, kdb = _acrobot_accelerations(at_a, at_b, ka, kb, action - 1.0)
        for i, slope in enumerate((ka, kb, kda, kdb)):
            state[i] += dt * weight * slope
    for i in range(2):
        state[i] = (state[i] + pi) % (2 * pi) - pi
    state[2], state[3] = _clip(state[2], 4 * pi), _clip(state[3], 9 * pi)
    _acrobot_observe(state, obs)
    high_enough = -cos(state[0]) - cos(state[0] + state[1]) > 1
    return 0.0 if high_enough else -1.0, high_enough


# A car in a valley. State: position, velocity.
@stored
def _car_reset(state: Array, obs: Array, rng: Array, params: _Params) -> None:
    obs[0] = state[0] = uniform(rng, params.low, params.high)
    obs[1] = state[1] = 0.0


def _drive(state: Array, obs: Array, push: float, goal: float, params: _Params) -> bool:
    v = _clip(state[1] + push - 0.0025 * cos(3 * state[0]), 0.07)
    obs[0] = state[0] = x = min(max(state[0] + v, -1.2), 0.6)
    obs[1] = state[1] = 0.0 if x == -1.2 and v < 0 else v
    return bool(x >= goal and v >= params.goal_velocity)


@stored
def _car_step(
    state: Array, action: int, obs: Array, rng: Array, params: _Params
) -> tuple[float, bool]:
    return -1.0, _drive(state, obs, (action - 1) * 0.001, 0.5, params)


@stored
def _continuous_car_step(
    state: Array, action: Array, obs: Array, rng: Array, params: _Params
) -> tuple[float, bool]:
    arrived = _drive(state, obs, _clip(action[0], 1.0) * 0.0015, 0.45, params)
    state[0], state[1] = obs[0], obs[1]  # Gymnasium keeps this task's state in float32.
    return 100.0 * arrived - 0.1 * action[0] ** 2, arrived


def _task(
    reset: Function,
    step: Function,
    size: int,
    observations: Box,
    actions: Space,
    limit: int,
    **params: float,
) -> Env:
    return Env(
        reset=reset,
        step=step,
        state_size=size,
        observation_space=observations,
        action_space=actions,
        max_episode_steps=limit,
        params=params,
    )


def _valley() -> Box:
    return Box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32))


_CAR = {"low": -0.6, "high": -0.4, "goal_velocity": 0.0}
CLASSIC: dict[str, Callable[[], Env]] = {
    "CartPole-v1": lambda: _task(
        _cart_pole_reset,
        _cart_pole_step,
        4,
        _within(2 * _TRACK, np.inf, 2 * _TILT, np.inf),
        Discrete(2),
        500,
        low=-0.05,
        high=0.05,
        sutton_barto_reward=False,
    ),
    "Pendulum-v1": lambda: _task(
        _pendulum_reset,
        _pendulum_step,
        2,
        _within(1, 1, 8),
        _within(2),
        200,
        g=10.0,
        x_init=pi,
        y_init=1.0,
    ),
    "Acrobot-v1": lambda: _task(
        _acrobot_reset,
        _acrobot_step,
        4,
        _within(1, 1, 1, 1, 4 * pi, 9 * pi),
        Discrete(3),
        500,
        low=-0.1,
        high=0.1,
    ),
    "MountainCar-v0": lambda: _task(_car_reset, _car_step, 2, _valley(), Discrete(3), 200, **_CAR),
    "MountainCarContinuous-v0": lambda: _task(
        _car_reset, _continuous_car_step, 2, _valley(), _within(1), 999, **_CAR
    ),
}


def definition_of(env: str | Env, max_episode_steps: int | None) -> Env:
    """Return the `Env` that the user has given or named, with their time limit if there is one."""
    if not isinstance(env, Env):
        if env not in CLASSIC:
            raise ValueError(
                f"there is no compiled {env!r}. Choose from {', '.join(CLASSIC)}, write a "
                "shmvec.compiled.Env, or step the Python env with shmvec.make_vec."
            )
        env = CLASSIC[env]()
    if max_episode_steps is None:
        return env
    return dataclasses.replace(env, max_episode_steps=max_episode_steps)
