"""The PettingZoo face: parallel envs as a Gymnasium vector env with one row for each agent."""

from __future__ import annotations

import functools
import importlib.util
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from shmvec._engine import ABSENT, Batch, Batched, Engine, Layout, Rows, calls
from shmvec._face import GymnasiumFace, Rollouts, Seed, split_reset_mask, spread_seed
from shmvec._infos import batch_infos
from shmvec._types import Array, Factory, Info, Keywords, ResetResult, Space, StepResult, VectorEnv
from shmvec._worker.batched import RowInfos
from shmvec._worker.sb3 import Monitors
from shmvec.errors import SpaceMismatchError, _missing_extra
from shmvec.options import _lists_options
from shmvec.stored import stored

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shmvec.options import _Keywords

if importlib.util.find_spec("pettingzoo") is None:
    raise _missing_extra("shmvec.multiagent", "pettingzoo", "pettingzoo")

__all__ = ["ShmMultiAgentEnv"]


@_lists_options
class ShmMultiAgentEnv(GymnasiumFace, Rollouts, VectorEnv):
    """PettingZoo parallel envs as one Gymnasium vector env, with a row for each agent.

    Row `i * len(possible_agents) + j` is agent `j` of env `i`, and `num_envs` counts rows.
    `info["agent_mask"]` is true for the rows whose next action counts. An env is reset when its
    last agent is done. Errors, calls and `stats()` count envs, not rows.

    Args:
        env_fns: One function for each parallel env, which makes it. They run where the envs do.
        autoreset_mode: "NextStep", "SameStep" or "Disabled", as in Gymnasium.
        start_method: A multiprocessing start method. With None shmvec chooses: on Linux,
            workers are forks of the trainer where that is safe.
    """

    def __init__(
        self,
        env_fns: Sequence[Factory],
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        start_method: str | None = None,
        copy: bool = True,
        **options: Unpack[_Keywords],
    ) -> None:
        mode = AutoresetMode(autoreset_mode)
        factories = [functools.partial(_Agents, fn) if callable(fn) else fn for fn in env_fns]
        self._engine = Engine(
            factories,
            {**options, "copy": copy},
            mode,
            Monitors(),
            start_method=start_method,
            batched=True,
        )
        first: Any = self._engine.facts[0]
        self.metadata = {**first.metadata, "autoreset_mode": mode}
        self.possible_agents: list[Any] = self.metadata.pop("shmvec_agents")
        self.render_mode, self._same_step = first.render_mode, mode is AutoresetMode.SAME_STEP
        self._width = len(self.possible_agents)
        self.num_envs = self._engine.num_envs * self._width
        self.single_observation_space = first.observation_space
        self.single_action_space = first.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Seed = None, options: Keywords | None = None) -> ResetResult:
        """Reset all envs, or those in `options["reset_mask"]`, and return (obs, infos).

        There is one seed for each env. The mask is by row, and must select whole envs.
        """
        seeds = spread_seed(seed, self._engine.num_envs)
        rows, options = split_reset_mask(options, self.num_envs)
        envs = dict.fromkeys(row // self._width for row in rows)
        if len(rows) != len(envs) * self._width:
            raise ValueError("reset_mask must select all the agents of an env, or none")
        arguments = {env: {"seed": seeds[env], "options": options} for env in envs}
        return self._engine.reset(arguments, self._reset_result)

    def _reset_result(self, batch: Batch) -> ResetResult:
        return batch.obs, self._infos(batch)

    def step(self, actions: Any) -> StepResult:
        """Step with an action for each row; return (obs, rewards, terminated, truncated, infos)."""
        return self._engine.step(actions, self._step_result)

    def _step_result(self, batch: Batch) -> StepResult:
        return batch.obs, batch.rewards, *batch.flags(), self._infos(batch)

    def _infos(self, batch: Batch) -> Info:
        infos = batch_infos(batch, same_step=self._same_step)
        infos["agent_mask"] = np.frombuffer(batch.marks, np.uint8) & ABSENT == 0
        infos["_agent_mask"] = np.ones(self.num_envs, bool)
        return infos

    def _has_masks(self) -> bool:
        return all(self._ask_agents(operator.attrgetter("has_masks")))

    def _action_masks(self) -> Array:
        """Return a mask for each row, for `as_vec_env`."""
        return np.concatenate(self._ask_agents(operator.methodcaller("action_masks")))

    def _ask_agents(self, function: Callable[[_Agents], object]) -> list[Any]:
        return self._engine.call("call", [(k, (function,)) for k in range(self._engine.num_envs)])

    def close_extras(self, timeout: float | None = None, **_: object) -> None:
        """Close the envs and end the workers. `close` calls this, with its keywords.

        Args:
            timeout: Seconds for one env's `close()`, in place of `close_timeout`.
        """
        self._engine.close(timeout)


@stored
class _Agents(Batched):
    """In a worker: a parallel env, with a row for each agent that it may have."""

    def __init__(self, factory: Factory) -> None:
        self.parallel_env = env = factory()
        if hasattr(env, "agent_iter") and not env.metadata.get("is_parallelizable"):
            raise TypeError(
                f"{env} is a turn-based game, and ShmMultiAgentEnv needs agents that act at once. "
                "Wrap it as a Gymnasium env that plays one side, and use ShmVectorEnv or ShmVecEnv."
            )
        if hasattr(env, "agent_iter") or not getattr(env, "possible_agents", None):
            raise TypeError(
                "expected a PettingZoo parallel env with possible_agents, found "
                f"{type(env).__name__}. "
                "Use its module's parallel_env(), or pettingzoo.utils.aec_to_parallel."
            )
        self._agents = agents = list(env.possible_agents)
        self.width = len(agents)
        self.observation_space = _agents_space(env.observation_space, agents, "observation")
        self.action_space = _agents_space(env.action_space, agents, "action")
        self.metadata = {**getattr(env, "metadata", {}), "shmvec_agents": agents}
        self.render_mode = getattr(env, "render_mode", None)
        self.absent = np.ones(self.width, bool)
        self.starts = np.zeros(self.width, bool)
        self._masks: dict[Hashable, Array] = {}
        layout = Layout.of(self.observation_space)
        self._nothing = layout.join([x.dtype and np.zeros(x.shape, x.dtype) for x in layout.leaves])

    @property
    def subject(self) -> object:
        return self.parallel_env

    def reset(
        self, *, seed: int | None = None, options: Keywords | None = None
    ) -> tuple[object, RowInfos]:
        arguments = calls.reset_arguments(self.parallel_env, {"seed": seed, "options": options})
        observations, infos = self.parallel_env.reset(**arguments)
        self.absent = np.ones(self.width, bool)
        self._note_masks(observations, infos)
        return self._observations(observations), self._infos(infos)

    def step(self, actions: Any) -> Rows:
        env, agents = self.parallel_env, self._agents
        acting = set(env.agents)
        chosen = {x: action for x, action in zip(agents, actions, strict=True) if x in acting}
        observations, rewards, *flags, infos = env.step(chosen)
        terminated, truncated = (np.array([bool(x.get(agent)) for agent in agents]) for x in flags)
        over = not env.agents
        if over:  # Every row ends with its env, so that no value is bootstrapped across episodes.
            terminated |= ~truncated
        numbers = np.array([np.asarray(rewards.get(x, 0)).item() for x in agents], np.float64)
        self._note_masks(observations, infos)
        obs = self._observations(observations)
        return Rows(obs, numbers, terminated, truncated, self._infos(infos), over)

    def _observations(self, observations: Mapping[Hashable, object]) -> list[object]:
        agents, acting = self._agents, set(self.parallel_env.agents)
        if missing := acting.difference(agents) or acting.difference(observations):
            raise SpaceMismatchError(
                f"agents {missing} have no observation, or aren't in possible_agents"
            )
        absent = np.array([agent not in acting for agent in agents])
        self.starts = self.absent & ~absent
        self.absent = absent
        return [observations.get(agent, self._nothing) for agent in agents]

    def _note_masks(
        self, observations: Mapping[Hashable, object], infos: Mapping[Hashable, object]
    ) -> None:
        """PettingZoo's convention is an "action_mask" in an agent's observation or info."""
        for by_agent in (infos, observations):
            for agent, given in by_agent.items():
                if isinstance(given, dict) and "action_mask" in given:
                    self._masks[agent] = given["action_mask"]

    @property
    def has_masks(self) -> bool:  # type: ignore[override]
        return bool(self._masks)

    def action_masks(self) -> Array:
        """An agent that is absent, or has given no mask, may do anything."""
        anything = np.ones(np.shape(next(iter(self._masks.values()))), bool)
        pairs = zip(self._agents, self.absent, strict=True)  # type: ignore[arg-type]
        masks = [anything if is_absent else self._masks.get(x, anything) for x, is_absent in pairs]
        return np.array(masks, bool)

    def _infos(self, infos: Mapping[Hashable, Info]) -> RowInfos:
        return {row: infos[agent] for row, agent in enumerate(self._agents) if infos.get(agent)}

    def get_wrapper_attr(self, name: str) -> object:
        env = self.parallel_env
        inner = getattr(env, "unwrapped", env)
        return getattr(inner if hasattr(inner, name) and not hasattr(env, name) else env, name)

    def set_wrapper_attr(self, name: str, value: object) -> None:
        env = self.parallel_env
        inner = getattr(env, "unwrapped", env)
        setattr(inner if hasattr(inner, name) else env, name, value)

    def close(self) -> None:
        self.parallel_env.close()


def _agents_space(
    space_of: Callable[[Hashable], Space], agents: list[Hashable], name: str
) -> Space:
    first, *others = [space_of(agent) for agent in agents]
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
    return first
