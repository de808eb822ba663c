"""The report on where a vector env's time went and what to change, made from its counters."""

from __future__ import annotations

import dataclasses
import html
import os
from collections.abc import Sequence

from shmvec._advice.advice import SLOW_BATCH, for_run
from shmvec._engine import Engine, Usage, memory_of
from shmvec._types import Figures

_SLOWEST = 3  # The report names so many envs.
_TIMES = ("step_time", "reset_time")


@dataclasses.dataclass(repr=False)
class Report:
    """Where the time has gone since the first reset. Print it, or show it in a notebook.

    Attributes:
        seconds: The time since the first reset.
        steps: The steps of all envs together.
        steps_per_second: `steps` divided by `seconds`.
        shares: The fractions of the time that went to the "trainer", to "steps", to "resets", and
            to "waiting" for the slowest worker.
        slowest: The slowest envs, each as its index and its mean seconds for a step.
        workers: The counters of each worker, as in `stats()`.
        memory: The workers' resident bytes.
        restarts: The restarts of all envs together.
        placement: How many workers there are, and why.
        advice: The one change that is likely to help most.
        origin: Whether the workers are copies of the trainer or have started afresh, and why.
        training: Under an algorithm of `shmvec.sb3`, how it does its "collecting" and its
            "updates" and why, and whether it uses "overlap". Otherwise it is empty.
    """

    seconds: float
    steps: int
    steps_per_second: float
    shares: dict[str, float]
    slowest: list[tuple[int, float]]
    workers: list[Figures]
    memory: int
    restarts: int
    placement: str
    advice: str
    origin: str = ""
    training: dict[str, str] = dataclasses.field(default_factory=dict)

    def _rows(self) -> list[tuple[str, str]]:
        names = {"trainer": "in the trainer", "steps": "in steps", "resets": "in resets"}
        shares = (
            f"{x:.0%} {names.get(k, 'waiting for the slowest')}" for k, x in self.shares.items()
        )
        slowest = (f"env {env} ({seconds * 1e3:.3g} ms a step)" for env, seconds in self.slowest)
        speed = f"{self.steps_per_second:,.0f} steps/s ({self.steps:,} in {self.seconds:.1f} s)"
        return [
            ("Speed", speed),
            ("Time", ", ".join(shares)),
            ("Slowest", ", ".join(slowest) or "no env has been timed"),
            ("Memory", f"{self.memory / 1e6:,.0f} MB, counting shared pages in each process"),
            ("Restarts", str(self.restarts)),
            ("Placement", self.placement),
            *([("Origin", self.origin)] if self.origin else []),
            *((part.capitalize(), how) for part, how in self.training.items()),
            ("Advice", self.advice),
        ]

    def __repr__(self) -> str:
        return "\n".join(f"{name:10} {text}" for name, text in self._rows())

    def _repr_html_(self) -> str:
        rows = [(name, html.escape(text)) for name, text in self._rows()]
        for worker in self.workers:
            first, last = worker["envs"][0], worker["envs"][-1]
            name = f"Env {first}" if first == last else f"Envs {first} to {last}"
            rows.append((name, self._bar(worker)))
        cell = 'style="text-align:left;padding:2px 8px"'
        lines = (f"<tr><th {cell}>{name}</th><td {cell}>{text}</td></tr>" for name, text in rows)
        return f"<table>{''.join(lines)}</table>"

    def _bar(self, worker: Figures) -> str:
        steps, resets = (worker[x] / (self.seconds or 1) for x in ("step_time", "reset_time"))
        stops = f"#1f6fb5 {steps:.1%},#e69f00 0 {steps + resets:.1%},#8884 0"
        style = (
            f"display:inline-block;width:20em;height:1em;background:linear-gradient(90deg,{stops})"
        )
        return f'<span style="{style}"></span> {steps:.0%} in steps, {resets:.0%} in resets'


def report(engine: Engine, kind: str, rows: Sequence[int] | None = None) -> Report:
    """Return the report of a vector env that has an engine.

    Args:
        engine: The vector env's engine.
        kind: "sb3", "pool", "lanes" or "gymnasium". The advice depends on it.
        rows: How many rows each env has without its padding. By default no env has padding.
    """
    stats, usage = engine.stats(), engine.session.usage
    envs, workers, seconds = stats["envs"], stats["workers"], usage.seconds
    whole = seconds or 1.0
    waited = min(usage.waited / whole, 1.0)
    steps, resets = (sum(x[key] for x in workers) / len(workers) / whole for key in _TIMES)
    # Envs may work while the trainer does. Their time counts only as far as the trainer waited.
    overlap = min(waited / (steps + resets), 1.0) if steps + resets else 0.0
    shares = {"trainer": 1 - waited, "steps": steps * overlap, "resets": resets * overlap}
    shares["waiting"] = max(1 - sum(shares.values()), 0.0)
    timed = [(x["env"], x["step_time"] / x["steps"]) for x in envs if x["steps"] > 0]
    total = sum(x["steps"] * (rows[x["env"]] if rows else engine.width) for x in envs)
    result = Report(
        seconds=seconds,
        steps=total,
        steps_per_second=total / whole,
        shares=shares,
        slowest=sorted(timed, key=lambda pair: -pair[1])[:_SLOWEST],
        workers=workers,
        memory=sum(x["memory"] for x in workers),
        restarts=sum(x["restarts"] for x in envs),
        placement=f"{placement(engine)}, {_reason(engine, kind)}",
        advice="Take some steps first.",
        origin=engine.session.settings.origin,
        training=dict(engine.training),
    )
    if timed:
        result.advice = for_run(engine, kind, shares)
    return result


def report_of_lanes(count: int, steps: int, usage: Usage, training: dict[str, str]) -> Report:
    """Return the report of `count` compiled lanes that have taken `steps` steps in the trainer."""
    seconds = usage.seconds or 1.0
    share = min(usage.waited / seconds, 1.0)
    advice = "Most of the time is the trainer's own. More lanes spread it over more steps."
    if share > 0.5:
        is_heavy = usage.waited > steps * SLOW_BATCH
        remedy = 'Pass workers="cores".' if is_heavy else "More lanes spread the cost of each call."
        advice = f"Most of the time is in steps. {remedy}"
    return Report(
        seconds=usage.seconds,
        steps=steps * count,
        steps_per_second=steps * count / seconds,
        shares={"trainer": 1 - share, "steps": share, "resets": 0.0, "waiting": 0.0},
        slowest=[],
        workers=[],
        memory=memory_of(os.getpid()),
        restarts=0,
        placement=f"{counted(count, 'lane')} in this process, as no option asks for workers",
        advice=advice if steps else "Take some steps first.",
        training=dict(training),
    )


def placement(engine: Engine) -> str:
    """Say how many envs there are and where they run, as in "8 envs in 2 workers"."""
    options, envs = engine.options, counted(engine.num_envs, "env")
    if options.workers == 0:
        return f"{envs} in this process"
    text = f"{envs} in {counted(len(engine.session.scheduler.blocks), 'worker')}"
    if options.spare_envs:
        text += f" with {counted(options.spare_envs, 'spare')} each"
    return f"{text} on {counted(options.nodes.count, 'node')}" if options.nodes else text


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _apart(engine: Engine) -> str | None:
    """Say why the first env that needs a process of its own does, if there is such an env."""
    for env, reason in sorted(engine.session.ledger.apart.items()):
        return f"env {env} can't share one: {reason or 'it says so'}"
    return None


def _reason(engine: Engine, kind: str) -> str:
    """Say why there are so many workers. The words continue those of `placement`."""
    options = engine.options
    if kind == "lanes":
        return f"each a block of up to {counted(engine.width, 'lane')}"
    if options.spare_envs:
        return "as each copy needs a process"
    apart = " (envs with different environ never share one)" * (options.environ is not None)
    if reason := _apart(engine):
        return f"because {reason}"
    if options.workers != "auto":
        return f"as workers={options.workers!r} asks{apart}"
    return f"up to one for each core{apart}"
