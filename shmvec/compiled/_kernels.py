"""Compiling a user's two functions into loops over lanes, with autoreset and time limits."""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from gymnasium.vector import AutoresetMode
from numba import types
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from shmvec.compiled._definition import CompileError
from shmvec.compiled._random import jit


@intrinsic  # type: ignore[untyped-decorator]
def _borrow(_: Any, array: Any) -> Any:
    """The array without its owner, so that taking a row of it counts no references."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.meminfo, view.parent = view.meminfo.type(None), view.parent.type(None)
        return view._getvalue()

    return array(array), emit


def _compile(function: Any, name: str, signature: tuple[Any, ...]) -> Any:
    function = getattr(function, "py_func", function)
    if not inspect.isfunction(function):
        raise CompileError(f"{name} must be a plain function, not {function!r}")
    file, line = function.__code__.co_filename, function.__code__.co_firstlineno
    for offset, instruction in ((x.offset, x) for x in dis.get_instructions(function)):
        if instruction.argval == "random" and instruction.opname.startswith(
            ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_METHOD")
        ):
            line = max(
                n or 0 for start, n in dis.findlinestarts(function.__code__) if start <= offset
            )
            raise CompileError(
                f'{name} uses a generator that all lanes share (File "{file}", line '
                f"{line}), so results "
                "would depend on the number of workers. Draw from `rng` with uniform, "
                "normal or integers."
            )
    # With bounds checks, since a stray index would write into another lane's state.
    compiled: Any = jit(function, boundscheck=True, forceinline=True)
    try:
        compiled.compile(signature)
    except Exception as error:
        if not isinstance(error, NumbaError | TypeError) and "numba" not in type(error).__module__:
            raise
        text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
        found = re.findall(r'File ".*", line \d+', text) or [f'File "{file}", line {line}']
        takes = "state, obs, rng" if name == "reset" else "state, action, obs, rng"
        hint = "Use numbers, arrays and math; decorate helper functions with numba.njit."
        message = f"numba can't compile {name}({takes}) at {found[0]}. {hint}\n{text}"
        raise CompileError(message, cause=text, hint=hint) from None
    returned = compiled.overloads[signature].signature.return_type
    if name == "step" and not (isinstance(returned, types.BaseTuple) and len(returned) == 2):
        raise CompileError(
            f'step must return (reward, terminated), not {returned} (File "{file}", line {line})'
        )
    return compiled


def _row_type(dtype: Any, ndim: int) -> Any:
    scalar = numba.from_dtype(dtype)
    return types.Array(scalar, ndim, "C") if ndim else scalar


@functools.lru_cache(maxsize=64)
def kernels(
    user_reset: Any,
    user_step: Any,
    observation: tuple[Any, int],
    action: tuple[Any, int],
    mode: AutoresetMode,
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The two loops. `observation` and `action` are (dtype, ndim) of one lane's."""
    state_type, rng_type = _row_type(np.float64, 1), _row_type(np.uint64, 1)
    obs_type = _row_type(*observation)
    reset = _compile(user_reset, "reset", (state_type, obs_type, rng_type))
    step = _compile(user_step, "step", (state_type, _row_type(*action), obs_type, rng_type))
    same_step, next_step = mode is AutoresetMode.SAME_STEP, mode is AutoresetMode.NEXT_STEP

    def reset_lanes(state: Any, rng: Any, ages: Any, lanes: Any, obs: Any) -> None:
        for i in lanes:
            obs[i] = 0
            reset(state[i], obs[i], rng[i])
            ages[i] = 0

    def step_lanes(
        state: Any, rng: Any, ages: Any, limit: int, actions: Any,
        obs: Any, final: Any, rewards: Any, terminated: Any, truncated: Any,
    ) -> int:  # fmt: skip
        """An age of -1 marks a lane that is due for its reset. Returns how many episodes ended."""
        state, rng, actions, obs = _borrow(state), _borrow(rng), _borrow(actions), _borrow(obs)
        ended = 0
        for i in range(len(ages)):
            if next_step and ages[i] < 0:
                reset(state[i], obs[i], rng[i])
                rewards[i], terminated[i], truncated[i], ages[i] = 0.0, False, False, 0
                continue
            reward, over = step(state[i], actions[i], obs[i], rng[i])
            age = ages[i] + 1
            rewards[i], terminated[i], truncated[i] = reward, over, age >= limit
            if over or age >= limit:
                ended += 1
                if next_step:
                    age = -1
                elif same_step:
                    mine, kept = obs[i].reshape(-1), final[i].reshape(-1)
                    for j in range(len(mine)):
                        kept[j], mine[j] = mine[j], 0
                    reset(state[i], obs[i], rng[i])
                    age = 0
            ages[i] = age
        return ended

    return jit(reset_lanes), jit(step_lanes)


@jit
def first_outside(actions: Any, low: Any, high: Any) -> int:
    """The first lane whose discrete action is not in [low, high), or -1."""
    flat, width = actions.reshape(-1), len(low)
    if width == 1:  # In a form that the compiler vectorises.
        outside = 0
        for i in range(len(flat)):
            outside += (flat[i] < low[0]) | (flat[i] >= high[0])
        if not outside:
            return -1
    for lane in range(len(actions)):
        for j in range(width):
            if not low[j] <= flat[lane * width + j] < high[j]:
                return lane
    return -1
