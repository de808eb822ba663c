"""A compiled env as a Gymnasium vector env. Its lanes are in the trainer or in workers."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from shmvec import _checkpoint
from shmvec._advice.report import Report, counted
from shmvec._face import Closing, Indices, Seed, as_policy, some, split_reset_mask, spread_seed
from shmvec._rollout import EpisodeOptions, Episodes, Rollout, check_episodes, options_by_episode
from shmvec._types import (
    Array,
    Keywords,
    Policy,
    ResetResult,
    StateDict,
    Stats,
    StepResult,
    VectorEnv,
)
from shmvec.compiled import _params
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._classic import definition_of
from shmvec.compiled._definition import Env, lane_dtype
from shmvec.compiled._evaluation import Plan, evaluate_here
from shmvec.compiled._infos import batched_infos
from shmvec.compiled._kernels import frozen
from shmvec.compiled._lanes import Lanes
from shmvec.compiled._params import Columns
from shmvec.compiled._trainer import TrainerLanes
from shmvec.compiled._workers import WorkerLanes


def make_vec(
    env: str | Env,
    num_envs: int = 1,
    *,
    autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
    max_episode_steps: int | None = None,
    copy: bool = True,
    **options: object,
) -> CompiledVectorEnv:
    """Step `num_envs` copies of a compiled env, called lanes, as a Gymnasium vector env.

    Args:
        env: An `Env`, or the Gymnasium id of a built-in one.
        num_envs: How many lanes.
        autoreset_mode: "NextStep", "SameStep" or "Disabled", as in Gymnasium.
        max_episode_steps: Replaces the env's own time limit.
        copy: With False, observations from workers are valid only until the next step.
        **options: Values for the env's parameters, one for all lanes or one for each. With any of
            `ShmVectorEnv`'s options, such as `workers`, `start_method` or a timeout, the lanes run
            in workers.
    """
    definition = frozen(definition_of(env, max_episode_steps))
    if not isinstance(num_envs, numbers.Integral) or num_envs < 1:
        raise ValueError(f"num_envs must be a positive int, not {num_envs!r}")
    given = {name: options.pop(name) for name in options.keys() & (definition.params or {})}
    params = _params.columns(definition, given, int(num_envs), TypeError)
    engine_options = {**options, "copy": copy} if options else None
    made = CompiledVectorEnv(
        definition, int(num_envs), AutoresetMode(autoreset_mode), engine_options
    )
    for name, column in params.items():
        made._lanes.set_params(name, column)
    made.spec = EnvSpec(
        env if isinstance(env, str) else "Compiled-v0",
        reward_threshold=gymnasium.spec(env).reward_threshold if isinstance(env, str) else None,
        max_episode_steps=definition.max_episode_steps,
        kwargs=given,
    )
    return made


class CompiledVectorEnv(Closing, VectorEnv):
    """The vector env that `make_vec` returns. After an error, it needs a reset of all lanes."""

    def __init__(self, env: Env, count: int, mode: AutoresetMode, options: Keywords | None) -> None:
        self.num_envs = count
        self.autoreset_mode = mode
        self.metadata = {"autoreset_mode": mode, "render_modes": []}
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, count)
        self.action_space = batch_space(env.action_space, count)
        self._definition = env
        self._checked = ActionCheck(env.action_space, count).checked
        self._is_ready = False
        self._lanes: TrainerLanes | WorkerLanes
        if options is None:
            self._lanes = TrainerLanes(env, count, mode)
        else:
            self._lanes = WorkerLanes(env, count, mode, options)

    def reset(self, *, seed: Seed = None, options: Keywords | None = None) -> ResetResult:
        """Reset all lanes, or those in `options["reset_mask"]`, and return (obs, infos).

        Lane `i` gets `seed + i`. Other options replace parameters, for this reset alone.
        """
        count, given = self.num_envs, spread_seed(seed, self.num_envs)
        chosen, options = split_reset_mask(options, count)
        params = _params.columns(self._definition, options or {}, count, ValueError)
        lanes = np.zeros(count, bool)
        lanes[chosen] = True
        seeded = np.array([each is not None for each in given])
        seeds = np.array([(each or 0) % 2**64 for each in given], np.uint64)
        if not self._is_ready:
            self._lanes.check_open()
            if len(chosen) < count:
                raise ResetNeeded("reset all lanes before resetting some")
            fresh = np.random.SeedSequence().generate_state(count, np.uint64)
            seeds, seeded = np.where(seeded, seeds, fresh), lanes
        obs = self._lanes.reset(lanes, seeds, seeded & lanes, params)
        self._is_ready = True
        return obs, {}

    def step(self, actions: ArrayLike) -> StepResult:
        """Step every lane, and return (obs, rewards, terminated, truncated, infos)."""
        if not self._is_ready:  # This is tested here to save a call in each step.
            self._check_ready("step")
        step = self._lanes.step(self._checked(actions))
        return step[0], step[1], step[2], step[3], batched_infos(step)

    def rollout(self, policy: Policy, steps: int) -> Rollout:
        """Take `steps` steps with `policy(obs)`. Workers, if any, run it on their own lanes."""
        self._check_ready("rollout")
        return self._lanes.rollout(policy, steps)

    def rollout_async(self, policy: Policy, steps: int) -> None:
        """Start a `rollout`, whose result `rollout_wait` returns. Without workers, it runs now."""
        self._check_ready("rollout_async")
        self._lanes.rollout_async(policy, steps)

    def rollout_wait(self, timeout: float | None = None) -> Rollout:
        """Wait for `rollout_async`. After a `TimeoutError` it goes on, and you may wait again."""
        return self._lanes.rollout_wait(timeout)

    def _cancel_rollout(self) -> None:
        self._lanes._cancel_rollout()

    def evaluate(
        self,
        policy: Any,
        seeds: Iterable[int],
        options: EpisodeOptions = None,
        *,
        max_steps: int = 100_000,
        progress: bool = False,
    ) -> Episodes:
        """Play one episode for each seed, of `max_steps` at most, with a function or an SB3 model.

        The episodes are played in this process, on lanes of their own, so `step` can go on
        afterwards. Each has the result that it would have alone, with a new copy of the policy.
        Episode `j` has the parameters of lane `j % num_envs`. `options`, one dict or one for each
        seed, replace parameters for the reset alone, as in `reset`.
        """
        policy = as_policy(policy, self)
        given = np.array([x % 2**64 for x in check_episodes(policy, seeds, max_steps)], np.uint64)
        params = self._lanes.get_params(*self._definition.params or {})
        lanes = Lanes(self._definition, self.num_envs, self.autoreset_mode)
        for name, column in params.items():
            lanes.set_params(name, column)
        for_resets = [
            _params.columns(self._definition, each or {}, 1, ValueError)
            for each in options_by_episode(options, len(given))
        ]
        episodes = Plan(given, for_resets, int(max_steps), progress)
        return evaluate_here(lanes, self.single_action_space, policy, episodes)

    def set_attr(self, name: str, values: ArrayLike) -> None:
        """Change a parameter, to one value for all lanes or one for each. Nothing is recompiled."""
        column = _params.columns(self._definition, {name: values}, self.num_envs, AttributeError)
        self._lanes.set_params(name, column[name])

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return a parameter's value in each lane."""
        if name not in (self._definition.params or {}):
            raise AttributeError(f"this env has no parameter {name!r}")
        column = self._lanes.get_params(name)[name]
        return tuple(column) if len(column) > 1 else (column[0],) * self.num_envs

    @property
    def action_masks(self) -> Callable[[], Array]:
        """If the env has an `action_mask`, calling this gives a row of bools for each lane."""
        if self._definition.action_mask is None:
            raise AttributeError("this env has no action_mask")
        return self._lanes.action_masks

    @property
    def state(self) -> Any:
        """Every lane's state, as a writable array. It is an error if the lanes are in workers."""
        return self._lanes.state

    def _facts(self) -> dict[str, object]:
        """Return what must be equal in the env that saves a checkpoint and one that loads it."""
        env = self._definition
        return {
            "kind": "lanes",
            "number of envs": self.num_envs,
            "autoreset mode": self.autoreset_mode.value,
            "step function": env.step.__name__,
            "time limit": env.max_episode_steps,
            "lane": lane_dtype(env).descr,
        }

    def state_dict(self, indices: Indices = None, *, allow_new_episodes: bool = False) -> StateDict:
        """A picklable checkpoint of these lanes or of all, with their parameters."""
        self._check_ready("state_dict")
        lanes, tables = self._lanes.checkpoint()
        if (rows := some(indices, self.num_envs)) is not None:
            lanes = lanes[rows]
            tables = {name: x if len(x) == 1 else x[rows] for name, x in tables.items()}
        content = {"lanes": lanes.tobytes(), "tables": tables, "is_whole": rows is None}
        return _checkpoint.pack(self._facts(), **content)

    def load_state_dict(self, state: StateDict, indices: Indices = None) -> Any:
        """Load a `state_dict()` into these lanes, or all, and return every lane's observation.

        The state has as many lanes as are loaded, or one lane, which is then copied into each.
        """
        rows = some(indices, self.num_envs)
        content = _checkpoint.unpack(state, self._facts(), is_for_all=rows is None)
        dtype = lane_dtype(self._definition, with_tables=content["tables"] is None)
        snapshot, tables = np.frombuffer(content["lanes"], dtype), content["tables"] or {}
        names = self._definition.params or {}
        params = {x: tables[x] if x in tables else snapshot["params"][x] for x in names}
        if not content["is_whole"]:
            snapshot, params = self._among_the_others(snapshot, params, rows)
        obs = self._lanes.restore(snapshot, params)
        self._is_ready = True
        return obs

    def _among_the_others(
        self, saved: Array, params: Columns, rows: Sequence[int] | None
    ) -> tuple[Array, Columns]:
        """Return the records and the parameters of all lanes, with the saved ones in these rows."""
        count = self.num_envs
        sources = _checkpoint.sources(len(saved), rows or range(count))
        if len(sources) < count:
            self._check_ready("load_state_dict of some lanes")
        targets, chosen = list(sources), list(sources.values())
        lanes = self._lanes.checkpoint()[0] if len(sources) < count else np.resize(saved, count)
        lanes[targets] = saved[chosen]
        columns = self._lanes.get_params(*params)
        for name, own in columns.items():
            if len(own) > 1 or not np.array_equal(own, params[name]):
                columns[name] = np.resize(own, (count, *own.shape[1:]))
                columns[name][targets] = params[name][np.array(chosen) % len(params[name])]
        return lanes, columns

    def stats(self) -> Stats:
        """Return counters, in which a worker's lanes are one env. Without workers, it has none."""
        return self._lanes.stats()

    def report(self) -> Report:
        """Where the time has gone since the first step, and the change that would help most."""
        return self._lanes.report()

    def __repr__(self) -> str:
        return f"CompiledVectorEnv({counted(self.num_envs, 'lane')} in {self._lanes.place})"

    def close_extras(self, timeout: float | None = None, **_: object) -> None:
        """End the workers, if any. `close` calls this, and `timeout` overrides `close_timeout`."""
        self._is_ready = False
        self._lanes.close(timeout)

    def _check_ready(self, method: str) -> None:
        self._lanes.check_open()
        if not self._is_ready:
            raise ResetNeeded(f"call reset() before {method}()")
