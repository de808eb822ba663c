"""Reading the counters that workers keep. It needs no request, so it works while they are busy."""

from __future__ import annotations

from typing import Any

from shmvec._engine.crew import Plan
from shmvec._engine.worker import Worker
from shmvec._transport import system


def worker_stats(plan: Plan, workers: list[Worker]) -> dict[str, list[dict[str, Any]]]:
    stats: dict[str, list[dict[str, Any]]] = {"envs": [], "workers": []}
    for worker in workers:
        channel, pid = worker.channel, worker.process.pid
        memory = system.memory_of(pid) if worker.process.is_alive() else 0
        shared = {"pid": pid, "node": plan.node, "memory": memory}
        envs: list[dict[str, Any]] = [
            {
                "env": plan.first_env + env,
                "steps": channel.steps[k],
                "episodes": channel.episodes[k],
                "episode_length": channel.steps[k] - channel.episode_began[k],
                "step_time": channel.step_time[k],
                "reset_time": channel.reset_time[k],
                "restarts": plan.histories[env].restarts,
                **shared,
            }
            for k, env in enumerate(worker.envs)
        ]
        sums = {key: sum(env[key] for env in envs) for key in ("steps", "step_time", "reset_time")}
        own = {"envs": [env["env"] for env in envs], "restarts": worker.launches - 1}
        stats["envs"] += envs
        stats["workers"].append({**own, **sums, **shared})
    return stats
