"""Playing one episode of an evaluation, where the env is."""

from __future__ import annotations

import sys
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec._blocks.env import Env
from shmvec._blocks.playing import by_row, decide, loading
from shmvec._memory.messages import Episode, Phase
from shmvec._memory.ring import Ring

if TYPE_CHECKING:
    from shmvec._blocks.block import Block


def play_episode(block: Block, env: Env, episode: Episode, ring: Ring) -> tuple[Any, ...]:
    """Return (return, length, last info, whether the cap ended it).

    Nothing of it may depend on where it is played, or after which others. So the policy is a new
    copy, sees this env alone, and has generators that the episode's seed has set.
    """
    seen, acted, began = ring.spec.observation, ring.spec.action, block.counters.began
    with loading(block, env.k):
        policy = episode.policy.open("the policy")
    if env.scope is not None and (torch := sys.modules.get("torch")):
        torch.manual_seed(episode.seed % 2**63)
    began[Phase.RESET][env.k] = perf_counter()
    obs, info = block.reset_env(env, {"seed": episode.seed})
    total: Any = 0.0
    for length in range(1, episode.max_steps + 1):
        parts = zip(seen.leaves, seen.split(obs, "observation"), strict=True)
        batch = seen.join([x.fit(y).astype(x.dtype)[None] if x.dtype else (y,) for x, y in parts])
        began[Phase.ROLLOUT][env.k] = perf_counter()
        action = by_row(decide(policy, batch, acted, 1), acted)[0]
        began[Phase.STEP][env.k] = start = perf_counter()
        obs, reward, terminated, truncated, info = env.player.step(action)
        block.counters.other_steps[env.k] += 1
        block.counters.busy_time[env.k] += perf_counter() - start
        total = total + np.asarray(reward, np.float64).squeeze()
        if terminated or truncated or block.home.is_closing():
            return total, length, info, False
    return total, episode.max_steps, info, True
