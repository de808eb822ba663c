"""What the suite and the basket share: running their cases, and writing figures into docs/."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shmvec.bench import _output
from shmvec.bench._contenders import built
from shmvec.bench._method import Rounds, race

DOCS = Path(__file__).parent.parent / "docs"
Makers = dict[str, Callable[[], Any]]


@dataclasses.dataclass
class Case:
    table: str
    title: str
    subject: str
    makers: Callable[[], Makers]
    seconds: float = 0.15
    repeats: int = 1
    """Times the usual rounds, to show a small difference."""


def best_settings(timings: Rounds) -> Rounds:
    """Keep only each peer's fastest setting, among the contenders named `peer #setting`."""
    return Rounds(
        {x.partition(" #")[0]: timings.rates[x] for x in sorted(timings.rates, key=timings.rate)}
    )


def measure(case: Case, rounds: int) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        if case.table == "cluster":
            from benchmarks.local_ray import local_cluster

            stack.enter_context(local_cluster())
        timings = best_settings(
            race(stack.enter_context(built(case.makers())), rounds * case.repeats, case.seconds)
        )
    print(f"\n{case.title}\n{timings.table(case.subject)}", flush=True)
    return _output.describe(case.title, case.subject, timings, table=case.table)


def rounded(number: float) -> str:
    """Format a number to two significant digits, because further digits are noise."""
    return f"{float(f'{number:.2g}'):,.0f}" if number >= 9.95 else f"{number:#.2g}"


def fill_docs(name: str, table: str) -> None:
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    for page in DOCS.glob("*.md"):
        page.write_text(re.sub(f"(?s){start}.*{end}", f"{start}{table}\n{end}", page.read_text()))


def command_line(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*", help="run only the tables or titles that match one")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--docs", action="store_true")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    return parser


def run_cases(
    module: str, cases: list[Case], arguments: argparse.Namespace
) -> list[dict[str, Any]]:
    """Measure the chosen cases, and return their results.

    Each runs in a program of its own, so that no case leaves threads or a heap to the next. That
    program is `module` again, with `--one NUMBER FILE`, and it exits here.
    """
    if arguments.one:
        number, path = arguments.one
        _output.write_json(Path(path), [measure(cases[int(number)], arguments.rounds)])
        sys.exit()
    runs = []
    for number, case in enumerate(cases):
        if any(re.search(word, f"{case.table} {case.title}") for word in arguments.words or [""]):
            with tempfile.NamedTemporaryFile() as file:
                command = [sys.executable, "-m", module, "--one", str(number), file.name]
                subprocess.run([*command, *sys.argv[1:]], check=True)
                runs += json.load(file)["runs"]
    if not runs:
        sys.exit(f"no table or title matches {' or '.join(arguments.words)}")
    if arguments.json:
        _output.write_json(arguments.json, runs)
    return runs
