"""The state of a set of lanes in one process, and the calls of the loops that change it."""

from __future__ import annotations

import copy
import math
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from shmvec._engine import needs_reset
from shmvec._rollout import NO_MASKS
from shmvec._types import Array, Function, Space
from shmvec.compiled._definition import Env, info_dtype, lane_dtype, mask_size, tables_of
from shmvec.compiled._division import DIVISION_FILES
from shmvec.compiled._kernels import entry_point, loops_for
from shmvec.compiled._loops import BACKUP_LANES, LOST, RESET_DUE, Loops
from shmvec.compiled._params import Columns, Params
from shmvec.compiled._python import python_loops
from shmvec.compiled._random import scramble
from shmvec.errors import EnvError

_FIELDS = ("state", "rng", "age", "obs")


class LaneResults(NamedTuple):
    """What one step gave. Each array has a row for each lane."""

    obs: Any
    rewards: Array
    terminated: Array
    truncated: Array
    final: Any
    """The last observations of the lanes that were reset within the step, or None if none was.

    The rows of all other lanes hold nothing meaningful.
    """
    infos: Array | None
    """A record for each lane, if the env has infos."""
    failures: list[tuple[int, str]]
    """The lanes whose episodes were lost, and why."""


class Lanes:
    """Copies of one env, whose states lie side by side in arrays.

    A step is one call of compiled code, so after an interrupt all lanes have taken it or none has.
    """

    _is_twin = False
    """A twin is a copy of one lane in plain Python, which repeats a call that has failed."""

    def __init__(
        self, env: Env, count: int, mode: AutoresetMode, loops: Loops | None = None
    ) -> None:
        self._env = env
        self._names = set(env.params or {})
        self._mode = mode
        self._loops = loops or loops_for(env, mode)
        self._is_compiled = hasattr(self._loops.step, "py_func")
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._limit = int(env.max_episode_steps or 2**62)
        self._error: EnvError | None = None
        self._step: Function | None = None
        self._why_lost: str | None = None
        self.has_masks = env.action_mask is not None
        self.first_lane = 0
        """The number that the first of these lanes has in the vector env, for error messages."""
        self.present = _presenter(env.observation_space)
        lanes = np.zeros(count, lane_dtype(env, with_tables=False))
        params = Params(env, count, self._loops.shared_tables)
        self._allocate({name: lanes[name].copy() for name in _FIELDS}, params)

    def _allocate(self, fields: dict[str, Array], params: Params) -> None:
        self._fields = fields
        self.state, self._rng, self._ages, self.obs = fields.values()
        state_words = self.state.itemsize * math.prod(self.state.shape[1:]) // 8
        self._backup = np.zeros(1 + BACKUP_LANES * (2 + state_words), np.uint64)
        self._final = np.zeros_like(self.obs)
        self._infos = np.zeros(len(self.obs), info_dtype(self._env))
        self.params = params
        self._common = (
            *(self._backup, self.state, self._rng, self._for_loops(params), self._ages, self.obs),
            *(self._limit, self._infos, self._final),
        )

    def _for_loops(self, params: Params) -> Array | Params:
        return params.records if self._is_compiled else params

    def copy_of(self, lanes: Array) -> Lanes:
        """Return independent copies of the lanes with these numbers."""
        other = copy.copy(self)
        fields = {name: array[lanes] for name, array in self._fields.items()}
        other._allocate(fields, self.params.copy_of(lanes))
        return other

    def snapshot(self, with_tables: bool = False) -> Array:
        """Return a record for each lane, from which `restore` goes on exactly."""
        self.check()
        lanes = np.zeros(len(self.obs), lane_dtype(self._env, with_tables=with_tables))
        for name, array in self._fields.items():
            lanes[name] = array
        for name in self._names.intersection(lanes["params"].dtype.names or ()):
            lanes["params"][name] = self.params.get(name)
        return lanes

    def restore(self, snapshot: Array) -> object:
        """Load a snapshot, and return the observations. Tables that it lacks stay as they are."""
        for name, array in self._fields.items():
            array[...] = snapshot[name]
        for name in self._names.intersection(snapshot.dtype["params"].names or ()):
            self.params.set(name, snapshot["params"][name])
        self._error = None
        return self.present(self.obs)

    @property
    def are_due(self) -> object:
        """A mask of the lanes whose episode has ended, and whose next step resets them."""
        return self._ages == RESET_DUE

    @property
    def starts(self) -> Array:
        """For each lane, whether its observation is the first of an episode."""
        return cast("Array", self._ages == 0)

    def keywords(self, wanted: dict[str, bool]) -> dict[str, Array]:
        """Return the `starts` and `masks` for a policy, as far as `keywords_of` found it to ask."""
        keywords = {"starts": self.starts} if "starts" in wanted else {}
        if "masks" in wanted and self.has_masks:
            keywords["masks"] = self.action_masks()
        elif wanted.get("masks"):
            raise ValueError(NO_MASKS)
        return keywords

    def set_params(self, name: str, column: Array) -> None:
        self.params.set(name, column)

    def get_params(self, *names: str) -> Columns:
        return {name: self.params.get(name) for name in names}

    def checkpoint(self) -> tuple[Array, Columns]:
        """Return a snapshot without the tables, and the tables as columns."""
        return self.snapshot(), self.get_params(*tables_of(self._env))

    def check(self) -> None:
        """Raise if a call has failed, and no reset of all lanes has followed."""
        if self._error is not None:
            raise needs_reset(self._error)

    def reset(
        self, lanes: Array, seeds: Array, seeded: Array, options: Columns | None = None
    ) -> object:
        """Reset the lanes in the mask `lanes`, and return all observations.

        Lanes in the mask `seeded` use their item of `seeds`. `options` has columns that replace
        parameters during this reset, so the env gets a copy of the parameters.
        """
        if not lanes.all():
            self.check()
        self._error = None
        self._rng[seeded, 0] = scramble(seeds[seeded])
        params = self.params.copy_of(np.arange(len(self.obs)))
        for name, column in (options or {}).items():
            params.set(name, column)
        given = self._for_loops(params)
        arguments = self._backup, self.state, self._rng, given, self._ages, self.obs
        try:
            self._loops.reset(*arguments, np.flatnonzero(lanes))
        except Exception as error:
            self._fail(error, "reset", params, lambda lane: lane.reset(*_ONE_UNSEEDED))
        return self.present(self.obs)

    def lose(self, obs: Any, ended: Sequence[bool], why: str | None) -> None:
        """Take over from the lanes of a lost worker, whose last observations were `obs`.

        The next step truncates their episodes and gives `why` as the failure. In NextStep mode, it
        resets the lanes whose episodes had already `ended`.
        """
        for row, own in enumerate(obs):
            self.obs[row] = (
                tuple(own[x] for x in self.obs.dtype.names) if self.obs.dtype.names else own
            )
        is_due = np.logical_and(ended, self._mode is AutoresetMode.NEXT_STEP)
        self._ages[:] = np.where(is_due, RESET_DUE, LOST)
        self._why_lost = why

    def step(self, actions: Array) -> LaneResults:
        if self._error is not None:
            raise needs_reset(self._error)
        count, failures = len(actions), []
        if self._why_lost is not None:
            failures = [(x, self._why_lost) for x in np.flatnonzero(self._ages == LOST).tolist()]
            self._why_lost = None
        rewards, terminated, truncated = np.empty(count), np.empty(count, "?"), np.empty(count, "?")
        arguments = *self._common, actions, rewards, terminated, truncated
        if self._step is None:
            self._step = entry_point(self._loops.step, arguments)
        try:
            ended = self._step(*arguments)
        except Exception as error:
            own = actions[int(self._backup[0]) :][:1]
            self._fail(error, "step", self.params, lambda lane: lane.step(own))
        final = self.present(self._final) if ended and self._same_step else None
        infos = self._infos.copy() if self._env.infos else None
        obs = self.present(self.obs)
        return LaneResults(obs, rewards, terminated, truncated, final, infos, failures)

    def action_masks(self) -> Array:
        self.check()
        masks = np.ones((len(self.obs), mask_size(self._env.action_space)), bool)
        params = self._for_loops(self.params)
        try:
            self._loops.mask(self._backup, self.state, self._rng, params, masks)
        except Exception as error:
            self._fail(error, "action_mask", self.params, Lanes.action_masks)
        return masks

    def _fail(self, error: Exception, call: str, params: Params, again: Function) -> NoReturn:
        """Raise the env's error with its lane and line. `again(twin)` repeats the failed call."""
        lane = int(self._backup[0])
        if self._is_compiled:
            try:
                again(self._twin(lane, params))
            except type(error) as with_frames:
                error = with_frames
            except Exception:  # Python differs from numba here, so the line stays unknown.
                pass
        if self._is_twin:
            raise error
        stack = _env_line(error)
        cause, lane = f"{type(error).__name__}: {error}", self.first_lane + lane
        message = f"lane {lane} raised in {call}(): {cause}\n{stack}"
        self._error = EnvError(message, env_index=lane, phase=call, cause=cause, stack=stack)
        if isinstance(error, IndexError | ZeroDivisionError):
            error.args = (f"{error}, in lane {lane} at\n{stack}",)
        raise error from self._error

    def _twin(self, lane: int, params: Params) -> Lanes:
        """Return a twin that has the state and generator which `lane` had before its call."""
        twin = Lanes(self._env, 1, self._mode, python_loops(self._env, self._mode))
        twin._is_twin = True
        twin._allocate(twin._fields, params.copy_of([lane]))
        twin._ages[0] = self._ages[lane]
        place = lane % BACKUP_LANES
        twin._rng[0] = self._backup[1 + place]
        state = twin.state.reshape(-1).view(np.uint8)
        state[:] = self._backup[1 + BACKUP_LANES :].view(np.uint8)[place * len(state) :][
            : len(state)
        ]
        return twin


_ONE_UNSEEDED = np.ones(1, bool), np.zeros(1, np.uint64), np.zeros(1, bool)


def _env_line(error: Exception) -> str:
    """Return the innermost frame of the traceback, leaving out the helpers that do a division."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename not in DIVISION_FILES]
    return traceback.format_list(own[-1:])[0].rstrip()


def _presenter(space: Space) -> Function:
    """Return a function that copies the lanes' observations into a batch of the space."""
    if isinstance(space, spaces.Dict):
        return lambda obs: {key: obs[key].copy() for key in space}
    return np.ndarray.copy if space.shape else np.ndarray.flatten
