"""What to change, for an env that `check` has tried and for a run that `report()` describes."""

from __future__ import annotations

from shmvec._advice.costs import Costs
from shmvec._engine import Engine, Phase, cpu_time_of, usable_cores

SLOW_BATCH = 300e-6  # If a batch's step takes fewer seconds, a pool costs more than it saves.
_CHEAP_BATCH = 60e-6  # If all envs together take fewer, workers cost more than they save.
_SPARES = "In lock-step, every env waits for each reset. Pass spare_envs=1, and leave workers out."
_DECLARE = 'If these envs can share, declare metadata["shmvec_packable"] = True.'


def for_env(
    costs: Costs, pickled: list[str], reason_to_stay_apart: str | None, *, packs: bool
) -> list[tuple[str, str]]:
    """Return paragraphs, each with its title. `pickled` names the slow entries of the infos."""
    times = f"A step takes {costs.step * 1e3:.3g} ms, and a reset {costs.reset * 1e3:.3g} ms."
    slow = []
    if pickled:
        slow.append(
            f"{', '.join(pickled)} is pickled. Numbers, Enums, short text, small arrays, and "
            "dicts and lists of those travel faster."
        )
    if costs.has_slow_resets:
        slow.append(f"The slow reset took {costs.reset_share:.0%} of the env's time. {_SPARES}")
    if reason_to_stay_apart is not None:
        remedy = f" Sharing has changed nothing here. {_DECLARE}" * (packs and not costs.waits)
        slow.append(
            f"Each env stays apart in a process of its own: {reason_to_stay_apart}.{remedy}"
        )
    return [("Speed", times), *(("Slow", text) for text in slow), ("Use", _way_to_run(costs))]


def _way_to_run(costs: Costs) -> str:
    if costs.waits:
        return (
            'The env mostly waits, so run more envs than cores, with workers="per_env". Train with '
            "shmvec.sb3.PPO(overlap=True) or shmvec.sb3.SAC, whose envs step during the updates."
        )
    if costs.is_cheap:
        return (
            "The env is so cheap that lock-step gains little on DummyVecEnv. Train with "
            "shmvec.sb3.PPO, or run your own policy in the workers with rollout()."
        )
    return (
        "ShmVecEnv or ShmVectorEnv, which step it on every core. With a small policy, "
        "shmvec.sb3.PPO or rollout() is faster still."
    )


def _could_overlap(engine: Engine, shares: dict[str, float]) -> bool:
    """Whether both halves of the training take a while, and collecting leaves a core unused."""
    usage, options = engine.session.usage, engine.options
    if usage.has_overlapped or options.workers == 0 or not 0.15 < shares["trainer"] < 0.85:
        return False
    cores_in_use = sum(cpu_time_of(x.pid) for x in engine.processes) / usage.waited
    return cores_in_use < usable_cores() - 0.9


def for_run(engine: Engine, kind: str, shares: dict[str, float]) -> str:
    """Return the one change that is likely to help most. `shares` is as in a `Report`."""
    options, usage, costs, count = (
        engine.options,
        engine.session.usage,
        Costs.of(engine),
        engine.num_envs,
    )
    has_rolled = Phase.ROLLOUT in usage.phases
    in_lock_step = kind != "pool" and not has_rolled
    waits = usage.seconds * (1 - shares["trainer"])
    slow_resets = (
        costs.has_slow_resets and costs.resets > 2 * count and costs.reset_time > waits / 3
    )
    step_wait, serial_step = waits * count / costs.steps, costs.step * count
    if kind == "lanes" and step_wait < SLOW_BATCH:
        return "These steps are too short to gain from workers. Pass no option."
    if in_lock_step and slow_resets and not options.spare_envs:
        return _SPARES
    if engine.notices.has_given("packing"):
        return f"There are more workers than cores. {_DECLARE}"
    if options.workers == 0 and serial_step > 4 * _CHEAP_BATCH and count > 1:
        return "The envs step one after another. Leave out workers=0."
    may_overlap = engine.training.get("overlap") == "off" if engine.training else has_rolled
    if may_overlap and _could_overlap(engine, shares):
        remedy = "Pass overlap=True" if engine.training else "Use rollout_async()"
        return f"Workers idle during updates, and a core is free while they collect. {remedy}."
    could_switch = in_lock_step and not engine.training  # No class of shmvec.sb3 is in use yet.
    if could_switch and shares["waiting"] > 0.3 and step_wait > SLOW_BATCH:
        remedy = (
            "shmvec.sb3.PPO"
            if kind == "sb3"
            else "rollout()" + ", or ShmEnvPool" * (engine.width == 1)
        )
        return f"Most steps wait for the slowest worker. Use {remedy}, where none does."
    if could_switch and shares["trainer"] > 0.3 and options.workers != 0:
        if kind != "sb3":
            return "Workers idle while the trainer runs. If that is the policy, use rollout()."
        return (
            "Workers idle while the trainer runs. Use shmvec.sb3.PPO, or the class there that "
            "has your algorithm's name."
        )
    if options.workers != 0 and serial_step < _CHEAP_BATCH and shares["waiting"] > 0.3:
        return "These envs are too cheap to gain from processes. workers=0 drops the timeouts too."
    if could_switch and shares["waiting"] > 0.3:
        return "Steps are so short that waking workers weighs. Use more envs, or rollout()."
    in_envs = shares["steps"] + shares["resets"]
    if shares["waiting"] > max(in_envs, shares["trainer"]):
        return "Workers are often idle. Give each call more to do: more envs or more steps."
    if shares["trainer"] > in_envs:
        return "The largest share is the trainer's own, which no setting of shmvec shortens."
    return "The largest share is the envs' own. Only more cores or a faster env will help."
