"""What an env costs, what about it will be slow, and which way to run it suits."""

from __future__ import annotations

from typing import Any, NamedTuple

from shmvec._check.runs import Run
from shmvec._engine import cpu_time_of
from shmvec._memory.constants import ConstantWriter
from shmvec._memory.forms import has_pickled_part

_CHEAP_STEP = 30e-6  # Below this, a step costs less than SB3's work for it in the trainer.
_WAITING_STEP = 500e-6  # CPU time is counted too coarsely to judge a shorter step.
_SLOW_RESET = 5e-3


class Costs(NamedTuple):
    """Times are in seconds, for one call."""

    step: float
    reset: float
    reset_share: float
    """The part of the env's time that went into resets."""
    waits: bool
    """The env spends most of its time without using a core."""
    pickled: list[str]
    """The entries of its infos that have to be pickled."""


class Meter:
    """Measures a run from now until `read`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._cpu_before = self._cpu_time()

    def _cpu_time(self) -> float:
        return sum(cpu_time_of(process.pid) for process in self._run.engine.processes)

    def read(self) -> Costs:
        envs = self._run.engine.stats()["envs"]
        steps, resets, step_time, reset_time = (
            sum(env[key] for env in envs)
            for key in ("steps", "episodes", "step_time", "reset_time")
        )
        step, whole = step_time / max(steps, 1), step_time + reset_time
        waits = step > _WAITING_STEP and self._cpu_time() - self._cpu_before < whole / 3
        return Costs(step, reset_time / resets, reset_time / whole, waits, self._pickled_entries())

    def _pickled_entries(self) -> list[str]:
        found: dict[Any, str] = {}
        constants = ConstantWriter(self._run.engine.session.serializer, [], rows=1)
        for results in self._run.results[1:]:
            for key, value in results[0]["info"].items():
                if key not in found and has_pickled_part(value, constants):
                    found[key] = f"info[{key!r}] ({type(value).__name__})"
        return list(found.values())


def advice(costs: Costs, reason_to_stay_apart: str | None, *, packs: bool) -> list[tuple[str, str]]:
    """Return paragraphs, each with its title."""
    times = f"A step takes {costs.step * 1e3:.3g} ms, and a reset {costs.reset * 1e3:.3g} ms."
    slow = []
    if costs.pickled:
        slow.append(
            f"{', '.join(costs.pickled)} is pickled. Numbers, Enums, short text, small arrays, and "
            "dicts and lists of those travel faster."
        )
    if costs.reset > _SLOW_RESET and costs.reset > 20 * costs.step:
        slow.append(
            f"The slow reset took {costs.reset_share:.0%} of the env's time, and in lock-step all "
            "envs wait for it. If episodes are short, pass spare_envs=1."
        )
    if reason_to_stay_apart is not None:
        remedy = ' As sharing changed nothing, you can declare metadata["shmvec_packable"] = True.'
        slow.append(
            f"Each env stays apart in a process of its own: {reason_to_stay_apart}."
            + (remedy if packs and not costs.waits else "")
        )
    return [("Speed", times), *(("Slow", text) for text in slow), ("Use", _way_to_run(costs))]


def _way_to_run(costs: Costs) -> str:
    if costs.waits:
        return (
            'The env mostly waits, so run more envs than cores, with workers="per_env". Train with '
            "shmvec.sb3.PPO(overlap=True) or shmvec.sb3.SAC, whose envs step during the updates."
        )
    if costs.step < _CHEAP_STEP:
        return (
            "The env is so cheap that lock-step gains little on DummyVecEnv. Train with "
            "shmvec.sb3.PPO, or run your own policy in the workers with rollout()."
        )
    return (
        "ShmVecEnv or ShmVectorEnv, which step it on every core. With a small policy, "
        "shmvec.sb3.PPO or rollout() is faster still."
    )
