"""The loops over lanes, with autoreset and time limits.

They are written once, and either compiled by `_kernels.py` or run as they are by `_python.py`.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple, cast

from gymnasium.vector import AutoresetMode

from shmvec._isolation.code import parameters_of
from shmvec._types import Array, Function
from shmvec.compiled._definition import Env, info_dtype, lane_dtype
from shmvec.compiled._params import Params

RESET_DUE, LOST = -1, -2
"""Special values of a lane's age, which otherwise counts the steps of its episode.

A lane is LOST if its worker was replaced. Its next step only reports the old episode as truncated.
"""

BACKUP_LANES = 64
"""A step backs up so many lanes at a time. One by one, or all at once, is a tenth slower."""

ARGUMENTS = {
    "reset": (("state", "obs", "rng"), ("params",)),
    "step": (("state", "action", "obs", "rng"), ("params", "info")),
    "action_mask": (("state", "mask"), ("params",)),
    "render": (("state",), ("params",)),
}
"""For each of an env's functions: the arguments that it must take, and those that it may add."""


class Loops(NamedTuple):
    reset: Function
    step: Function
    mask: Function
    shared_tables: tuple[str, ...]
    """The parameters that these loops expect outside the lanes' records. See `Params`."""


def arguments_of(function: Function, name: str) -> tuple[str, ...]:
    """Return the arguments that `function` takes, in its role as the env's function `name`."""
    fixed, optional = ARGUMENTS[name]
    further = list(parameters_of(function))[len(fixed) :]
    return (*fixed, *(x for x in further if x in optional))


def taking_all(function: Function, name: str) -> Function:
    """Return a wrapper that takes every possible argument, and passes on those that are wanted."""
    offered = ", ".join(sum(ARGUMENTS[name], ()))
    taken = ", ".join(arguments_of(getattr(function, "py_func", function), name))
    return cast("Function", eval(f"lambda {offered}: function({taken})", {"function": function}))


def make_loops(
    env: Env, mode: AutoresetMode, functions: dict[str, Function], tools: SimpleNamespace
) -> tuple[Function, Function, Function]:
    """Return the loops for reset, step and action_mask. `tools` has their operations on memory.

    An error in compiled code has no traceback. So each loop backs up a lane's generator and state
    before it calls the env, and `Lanes` repeats a failed call in Python to find the line.

    `backup` holds the current lane's number, then BACKUP_LANES generators, then as many states.
    Lane `i` uses the places `i % BACKUP_LANES`.
    """
    reset, step, mask = (functions.get(name) for name in ("reset", "step", "action_mask"))
    assert reset is not None and step is not None
    same_step, next_step = mode is AutoresetMode.SAME_STEP, mode is AutoresetMode.NEXT_STEP
    state_bytes, obs_bytes = (lane_dtype(env)[name].itemsize for name in ("state", "obs"))
    state_shape, obs_shape = (lane_dtype(env)[name].shape for name in ("state", "obs"))
    info_bytes, has_infos = info_dtype(env).itemsize, bool(env.infos)
    rows, raw, clear, move = tools.rows, tools.raw, tools.clear, tools.move
    param_rows = tools.param_rows

    @tools.inline  # type: ignore[untyped-decorator]
    def back_up(backup: Array, state: Array, rng: Array, first: int, count: int) -> None:
        place, states_start = first % BACKUP_LANES, 8 * (1 + BACKUP_LANES)
        backup[0] = first
        move(raw(backup), 8 * (1 + place), raw(rng), 8 * first, 8 * count)
        to, size = states_start + place * state_bytes, count * state_bytes
        move(raw(backup), to, raw(state), first * state_bytes, size)

    def reset_lanes(
        backup: Array,
        state: Array,
        rng: Array,
        params: Array | Params,
        ages: Array,
        obs: Array,
        chosen: Array,
    ) -> None:
        raw_obs, states, seen, given = raw(obs), rows(state), rows(obs), param_rows(params)
        for i in chosen:
            back_up(backup, state, rng, i, 1)
            clear(raw_obs, i * obs_bytes, obs_bytes)
            reset(states[i], seen[i], rng[i], given[i])
            ages[i] = 0

    def step_lanes(
        backup: Array, state: Array, rng: Array, params: Array | Params, ages: Array, obs: Array,
        limit: int, infos: Array, final: Array, actions: Array,
        rewards: Array, terminated: Array, truncated: Array,
    ) -> int:  # fmt: skip
        """Return how many episodes ended."""
        raw_obs, raw_infos, raw_final = raw(obs), raw(infos), raw(final)
        states, seen, given, info_rows = rows(state), rows(obs), param_rows(params), rows(infos)
        backup, rng, actions = rows(backup), rows(rng), rows(actions)
        # These tell the compiler the shapes, so that it can drop the checks of constant indices.
        assert state.shape[1:] == state_shape
        assert obs.shape[1:] == obs_shape
        assert rng.shape[1] == 1
        ended = 0
        for i in range(len(ages)):
            if i % BACKUP_LANES == 0:
                back_up(backup, state, rng, i, min(BACKUP_LANES, len(ages) - i))
            backup[0] = i
            if has_infos:
                clear(raw_infos, i * info_bytes, info_bytes)
            age, over, cut = ages[i], False, False
            if age >= 0:
                clear(raw_obs, i * obs_bytes, obs_bytes)
                result = step(states[i], actions[i], seen[i], rng[i], given[i], info_rows[i])
                age += 1
                rewards[i] = result[0]
                over = bool(result[1])
                cut = age >= limit or (len(result) == 3 and bool(result[-1]))
                if has_infos:
                    info_rows[i]._stepped = True
                if not (over or cut):  # Most steps end nothing, and leave early for speed.
                    terminated[i] = truncated[i] = False
                    ages[i] = age
                    continue
            else:
                rewards[i] = 0.0
                if age == LOST:
                    age, cut = 0, True
            terminated[i] = over
            truncated[i] = cut
            ended += over or cut
            if same_step and (over or cut):
                move(raw_final, i * obs_bytes, raw_obs, i * obs_bytes, obs_bytes)
                age = RESET_DUE
            if age == RESET_DUE:
                clear(raw_obs, i * obs_bytes, obs_bytes)
                reset(states[i], seen[i], rng[i], given[i])
                age = 0
            ages[i] = RESET_DUE if next_step and (over or cut) else age
        return ended

    def mask_lanes(
        backup: Array, state: Array, rng: Array, params: Array | Params, masks: Array
    ) -> None:
        states, given = rows(state), param_rows(params)
        for i in range(len(masks)):
            back_up(backup, state, rng, i, 1)
            mask(states[i], masks[i], given[i])  # type: ignore[misc]

    return reset_lanes, step_lanes, mask_lanes
