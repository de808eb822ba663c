"""Writing benchmark results as JSON, and drawing them as a chart."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import platform
from pathlib import Path

from shmvec._os import usable_cores
from shmvec._types import Keywords
from shmvec.bench._method import BARE, LIMIT, Rounds

_PACKAGES = (
    "shmvec",
    "numpy",
    "gymnasium",
    "stable_baselines3",
    "numba",
    "envpool",
    "pufferlib",
    "ray",
)


def describe(title: str, subject: str, timings: Rounds, **facts: object) -> Keywords:
    results = {
        name: {
            "steps_per_second": timings.rate(name),
            "of_limit": timings.ratio(name, LIMIT) if LIMIT in timings.rates else None,
            "speedup": timings.ratio(subject, name),
            "rounds": rates,
        }
        for name, rates in timings.rates.items()
    }
    return {"title": title, "subject": subject, **facts, "results": results}


def write_json(path: Path, runs: list[Keywords], **extra: object) -> None:
    installed = (name for name in _PACKAGES if any(importlib.metadata.distributions(name=name)))
    machine = {
        "cores": usable_cores(),
        "processor": platform.machine(),
        "python": platform.python_version(),
    }
    document = {
        "format": "shmvec-bench",
        "version": 1,
        "machine": machine,
        "packages": {name: importlib.metadata.version(name) for name in installed},
        "runs": runs,
        **extra,
    }
    path.write_text(json.dumps(document, indent=1) + "\n")


def _colour(name: str) -> str:
    """Return blue for shmvec, light grey for the yardsticks, and grey for other libraries."""
    if name.lower().startswith("shm"):
        return "#1f6fb5"
    return "#e3e3e3" if name in (LIMIT, BARE) else "#9a9a9a"


def plot(path: Path, runs: list[Keywords]) -> None:
    from matplotlib.figure import Figure

    columns = min(len(runs), 2)
    rows, tallest = -(-len(runs) // columns), max(len(run["results"]) for run in runs)
    figure = Figure((11 if columns > 1 else 9, rows * (0.8 + 0.24 * tallest)), layout="constrained")
    for position, run in enumerate(runs, 1):
        axes = figure.add_subplot(rows, columns, position)
        speeds = {name: 1 / x["speedup"] for name, x in run["results"].items()}
        names = sorted(speeds, key=speeds.__getitem__)
        rates = [speeds[name] for name in names]
        colours = [_colour(name) for name in names]
        axes.bar_label(
            axes.barh(names, rates, color=colours), [f"{x:.2f}" for x in rates], padding=3
        )
        axes.set(xticks=[], xlim=(0, max(rates) * 1.2))
        axes.set_title(f"{run['title']} ({run['subject']} = 1)", loc="left", size=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Relative speed", size=11)
    figure.savefig(path, dpi=90)
