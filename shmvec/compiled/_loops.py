"""The loops over lanes, with autoreset and time limits. They run compiled, or as they are."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode

from shmvec.compiled._definition import Env, info_dtype, lane_dtype

RESET_DUE, LOST = -1, -2
"""In place of an age. A lost lane's next step is the truncation of an episode that it never had."""

NOTED = 64
"""How many lanes a step notes at a time. One by one, or all at once, it is a tenth slower."""

ARGUMENTS = {
    "reset": (("state", "obs", "rng"), ("params",)),
    "step": (("state", "action", "obs", "rng"), ("params", "info")),
    "action_mask": (("state", "mask"), ("params",)),
    "render": (("state",), ("params",)),
}
"""Those that each function takes by position, and those that it may ask for by name."""


class Loops(NamedTuple):
    reset: Callable[..., Any]
    step: Callable[..., Any]
    mask: Callable[..., Any]


def arguments_of(function: Any, name: str) -> tuple[str, ...]:
    fixed, optional = ARGUMENTS[name]
    further = list(inspect.signature(function).parameters)[len(fixed) :]
    return (*fixed, *(x for x in further if x in optional))


def taking_all(function: Any, name: str) -> Any:
    """The function, to be called with every argument that it might ask for."""
    offered = ", ".join(sum(ARGUMENTS[name], ()))
    taken = ", ".join(arguments_of(getattr(function, "py_func", function), name))
    return eval(f"lambda {offered}: function({taken})", {"function": function})


def make_loops(env: Env, mode: AutoresetMode, functions: dict[str, Any], tools: Any) -> Loops:
    """Each loop notes the lane that it is in, and that lane's generator and state before the call.
    So after an error the call can be made again in Python, which tells the line.

    `before` has the lane's number, NOTED generators, and NOTED states. Lane i's are at i % NOTED.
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
    def note(before: Any, state: Any, rng: Any, first: int, count: int) -> None:
        place, states_start = first % NOTED, 8 * (1 + NOTED)
        before[0] = first
        move(raw(before), 8 * (1 + place), raw(rng), 8 * first, 8 * count)
        to, size = states_start + place * state_bytes, count * state_bytes
        move(raw(before), to, raw(state), first * state_bytes, size)

    def reset_lanes(
        before: Any, state: Any, rng: Any, params: Any, ages: Any, obs: Any, chosen: Any
    ) -> None:
        raw_obs, states, seen, given = raw(obs), rows(state), rows(obs), param_rows(params)
        for i in chosen:
            note(before, state, rng, i, 1)
            clear(raw_obs, i * obs_bytes, obs_bytes)
            reset(states[i], seen[i], rng[i], given[i])
            ages[i] = 0

    def step_lanes(
        before: Any, state: Any, rng: Any, params: Any, ages: Any, obs: Any, limit: int,
        infos: Any, final: Any, actions: Any, rewards: Any, terminated: Any, truncated: Any,
    ) -> int:  # fmt: skip
        """Return how many episodes ended."""
        raw_obs, raw_infos, raw_final = raw(obs), raw(infos), raw(final)
        states, seen, given, told = rows(state), rows(obs), param_rows(params), rows(infos)
        before, rng, actions = rows(before), rows(rng), rows(actions)
        # Knowing the shapes, the compiler drops the checks of constant indices.
        assert state.shape[1:] == state_shape
        assert obs.shape[1:] == obs_shape
        assert rng.shape[1] == 1
        ended = 0
        for i in range(len(ages)):
            if i % NOTED == 0:
                note(before, state, rng, i, min(NOTED, len(ages) - i))
            before[0] = i
            if has_infos:
                clear(raw_infos, i * info_bytes, info_bytes)
            age, over, cut = ages[i], False, False
            if age >= 0:
                clear(raw_obs, i * obs_bytes, obs_bytes)
                result = step(states[i], actions[i], seen[i], rng[i], given[i], told[i])
                age += 1
                rewards[i] = result[0]
                over = bool(result[1])
                cut = age >= limit or (len(result) == 3 and bool(result[-1]))
                if has_infos:
                    told[i]._stepped = True
                if not (over or cut):  # The usual case.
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

    def mask_lanes(before: Any, state: Any, rng: Any, params: Any, masks: Any) -> None:
        states, given = rows(state), param_rows(params)
        for i in range(len(masks)):
            note(before, state, rng, i, 1)
            mask(states[i], masks[i], given[i])  # type: ignore[misc]

    return Loops(reset_lanes, step_lanes, mask_lanes)
