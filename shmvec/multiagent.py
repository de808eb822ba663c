"""The PettingZoo face: parallel envs as a Gymnasium vector env with one row for each agent."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from shmvec._conventions import Attributes, Closing, Seed, flag_space, split_reset_mask, spread_seed
from shmvec._engine import DONE, TRUNCATED, Batch, Engine, Layout, merge_infos
from shmvec.errors import SpaceMismatchError, _missing_extra

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shmvec.options import _Keywords

if importlib.util.find_spec("pettingzoo") is None:
    raise _missing_extra("shmvec.multiagent", "pettingzoo", "pettingzoo")

__all__ = ["ShmMultiAgentEnv"]

_COLUMNS = ("reward", "terminated", "truncated", "acting")


class ShmMultiAgentEnv(Attributes, Closing, VectorEnv[Any, Any, Any]):
    """Row `i * len(possible_agents) + j` is agent `j` of env `i`, and `num_envs` counts rows.

    `info["agent_mask"]` is true for the rows whose next action counts. An env is reset when its
    last agent is done. Errors, calls and `stats()` count envs, not rows.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        start_method: str | None = None,
        copy: bool = True,
        **options: Unpack[_Keywords],
    ) -> None:
        mode = AutoresetMode(autoreset_mode)
        factories = [functools.partial(_AsOneEnv, fn) if callable(fn) else fn for fn in env_fns]
        self._engine = Engine(
            factories,
            {**options, "copy": copy},
            mode,
            start_method=start_method,
            partial_resets=True,
        )
        first: Any = self._engine.facts[0]
        self.metadata = {**first.metadata, "autoreset_mode": mode}
        self.possible_agents: list[Any] = self.metadata.pop("shmvec_agents")
        self.render_mode, self._same_step = first.render_mode, mode is AutoresetMode.SAME_STEP
        self._width = len(self.possible_agents)
        self.num_envs = self._engine.num_envs * self._width
        self.single_observation_space = first.observation_space["agents"][0]
        self.single_action_space = first.action_space[0]
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._observation = Layout.of(self.single_observation_space)
        self._action = Layout.of(self.single_action_space)

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """There is one seed for each env. A `reset_mask` is by row, and must select whole envs."""
        seeds = spread_seed(seed, self._engine.num_envs)
        rows, options = split_reset_mask(options, self.num_envs)
        envs = dict.fromkeys(row // self._width for row in rows)
        if len(rows) != len(envs) * self._width:
            raise ValueError("reset_mask must select all the agents of an env, or none")
        self._engine.send_reset({env: {"seed": seeds[env], "options": options} for env in envs})
        batch = self._engine.collect()
        infos = [x for env in batch.rows() for x in self._by_row(env, batch.info(env))]
        return self._observations(batch), self._batched(infos, batch.obs["acting"])

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        width, leaves = self._width, self._action.split(actions, "actions")
        for leaf in leaves:
            if len(leaf) != self.num_envs:
                raise SpaceMismatchError(
                    f"expected {self.num_envs} actions, one per row, found {len(leaf)}"
                )
        by_agent = (self._action.join([leaf[j::width] for leaf in leaves]) for j in range(width))
        self._engine.send_step(tuple(by_agent))
        batch = self._engine.collect()
        columns = {name: batch.obs[name].copy() for name in _COLUMNS}
        infos = []
        for env, mark in enumerate(batch.marks):
            infos += self._read_env(batch, env, mark, columns)
        rewards, terminated, truncated = (columns[name].reshape(-1) for name in _COLUMNS[:3])
        return (
            self._observations(batch),
            rewards,
            terminated,
            truncated,
            self._batched(infos, columns["acting"]),
        )

    def _read_env(self, batch: Batch, env: int, mark: int, columns: dict[str, Any]) -> list[Any]:
        """Put the env's ending into `columns`, and return its infos by row."""
        rewards, terminated, truncated, acting = (columns[name][env] for name in _COLUMNS)
        infos = self._by_row(env, batch.info(env))
        final = batch.final_observation(env) if self._same_step and mark & DONE else None
        if final is not None:
            rewards[:], terminated[:], truncated[:] = (final[name] for name in _COLUMNS[:3])
        if mark & TRUNCATED:  # Only a restart does this. What is there is the last step's.
            rewards[:], terminated[:], truncated[:] = 0, False, True
            acting &= self._same_step
        if not self._same_step:
            return infos
        by_row = dict(infos)
        for j in np.flatnonzero(terminated | truncated).tolist():
            row = env * self._width + j
            last = final["agents"][j] if final else self._one(batch.obs["agents"][j], env)
            by_row[row] = {"final_obs": last, "final_info": by_row.get(row, {})}
        return [*by_row.items(), *self._by_row(env, batch.reset_info(env))]

    def _one(self, agent: Any, env: int) -> Any:
        leaves = (leaf[env] for leaf in self._observation.split(agent, "observation"))
        return self._observation.join(
            [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]
        )

    def _by_row(self, env: int, info: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
        shared = {"failure": info["failure"]} if "failure" in info else {}
        infos = (
            (env * self._width + j, {**info.get(str(j), {}), **shared}) for j in range(self._width)
        )
        return [(row, own) for row, own in infos if own] if info else []

    def _batched(self, infos: list[Any], acting: Any) -> dict[str, Any]:
        mask = {"agent_mask": acting.flatten(), "_agent_mask": np.ones(self.num_envs, bool)}
        return {**merge_infos(infos, self.num_envs), **mask}

    def _observations(self, batch: Batch) -> Any:
        agents = [self._observation.split(agent, "observation") for agent in batch.obs["agents"]]
        rows = [
            np.stack(leaf, 1).reshape(self.num_envs, *leaf[0].shape[1:])
            if isinstance(leaf[0], np.ndarray)
            else tuple(item for env in zip(*leaf, strict=True) for item in env)
            for leaf in zip(*agents, strict=True)
        ]
        return self._observation.join(rows)

    def close_extras(self, **_: Any) -> None:
        self._engine.close()


class _AsOneEnv(gymnasium.Env[Any, Any]):
    """In a worker: a parallel env as one env, whose observation carries all its agents' results."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._env = env = factory()
        if hasattr(env, "agent_iter") or not getattr(env, "possible_agents", None):
            raise TypeError(
                "expected a PettingZoo parallel env with possible_agents, found "
                f"{type(env).__name__}. "
                "Use its module's parallel_env(), or pettingzoo.utils.aec_to_parallel."
            )
        self._agents = agents = list(env.possible_agents)
        observations = _agents_spaces(env.observation_space, agents, "observation")
        parts: dict[str, Any] = dict.fromkeys(_COLUMNS, flag_space(len(agents)))
        parts["reward"] = spaces.Box(-np.inf, np.inf, (len(agents),), np.float64)
        self.observation_space = spaces.Dict({"agents": observations, **parts})
        self.action_space = _agents_spaces(env.action_space, agents, "action")
        layout = Layout.of(observations[0])
        self._absent = layout.join([x.dtype and np.zeros(x.shape, x.dtype) for x in layout.leaves])
        self.metadata = {
            "shmvec_packable": False,
            **getattr(env, "metadata", {}),
            "shmvec_agents": agents,
        }
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self._env.reset(seed=seed, options=options)
        return self._pack(observations, {}, {}, {}), self._pack_infos(infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acting = set(self._env.agents)
        chosen = {
            agent: own for agent, own in zip(self._agents, action, strict=True) if agent in acting
        }
        *results, infos = self._env.step(chosen)
        packed, over = self._pack(*results), not self._env.agents
        if over:  # Every row ends with its env, so that no value is bootstrapped across episodes.
            packed["terminated"] |= ~packed["truncated"]
        return packed, 0.0, over, False, self._pack_infos(infos)

    def _pack(
        self, observations: Any, rewards: Any, terminated: Any, truncated: Any
    ) -> dict[str, Any]:
        agents, acting = self._agents, set(self._env.agents)
        if missing := acting.difference(agents) or acting.difference(observations):
            raise SpaceMismatchError(
                f"agents {missing} have no observation, or aren't in possible_agents"
            )
        return {
            "agents": tuple([observations.get(agent, self._absent) for agent in agents]),
            "reward": np.array(
                [np.asarray(rewards.get(agent, 0)).item() for agent in agents], np.float64
            ),
            "terminated": np.array([bool(terminated.get(agent)) for agent in agents]),
            "truncated": np.array([bool(truncated.get(agent)) for agent in agents]),
            "acting": np.array([agent in acting for agent in agents]),
        }

    def _pack_infos(self, infos: Any) -> dict[str, Any]:
        return {str(j): infos[agent] for j, agent in enumerate(self._agents) if infos.get(agent)}

    def _owner(self, name: str) -> Any:
        inner = getattr(self._env, "unwrapped", self._env)
        return inner if hasattr(inner, name) and not hasattr(self._env, name) else self._env

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._owner(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        inner = getattr(self._env, "unwrapped", self._env)
        setattr(inner if hasattr(inner, name) else self._env, name, value)
        return True

    def close(self) -> None:
        self._env.close()


def _agents_spaces(space_of: Callable[[Any], Any], agents: list[Any], name: str) -> Any:
    first, *others = each = [space_of(agent) for agent in agents]
    for agent, own in zip(agents[1:], others, strict=True):
        # A shared policy samples from one action space, so those must be equal outright.
        if Layout.of(own) != Layout.of(first) or (name == "action" and own != first):
            hint = (
                "Pad them to one space (SuperSuit does), or use one vector env for each kind "
                "of agent."
            )
            message = f"agents can't share a batch: the {name} space of {agent!r} is {own}, "
            message += f"but {agents[0]!r} has {first}. {hint}"
            raise SpaceMismatchError(
                message, key=str(agent), expected=str(first), found=str(own), hint=hint
            )
    return spaces.Tuple(each)
