"""From factories to running envs: which share a worker, and what shape the ring has."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from shmvec import _os
from shmvec._blocks.build import check_fit
from shmvec._engine import slots
from shmvec._engine.ledger import Ledger
from shmvec._engine.scheduler import Scheduler
from shmvec._memory.layout import Leaf, mismatch
from shmvec._memory.messages import Description, Phase
from shmvec._memory.ring import RECORD_BYTES, Record, RingSpec
from shmvec._runners.base import Job, split_evenly
from shmvec.errors import ShmVecError
from shmvec.options import _Options


def listed(env_fns: Iterable[Callable[[], Any]], *, batched: bool) -> list[Callable[[], Any]]:
    if not isinstance(env_fns, Iterable) or isinstance(env_fns, str):
        raise TypeError(f"env_fns must be a list of functions that make envs, not {env_fns!r}")
    factories = list(env_fns)
    if not factories:
        raise ValueError("env_fns is empty: give one function for each env")
    if not batched:
        least = len(factories) * len(Record) * RECORD_BYTES
        check_fit(len(factories), least, _os.available_memory())
    for env, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(f"env {env}: expected a function that makes an env, found {factory!r}")
    return factories


def variables_of(options: _Options, num_envs: int) -> dict[int, dict[str, str]]:
    if options.environ is None:
        return {}
    return {i: _checked(i, options.environ(i)) for i in range(num_envs * (1 + options.spare_envs))}


def _checked(env: int, variables: Any) -> dict[str, str]:
    if not isinstance(variables, Mapping):
        raise TypeError(f"environ({env}) must return a dict, not {variables!r}")
    for name, value in variables.items():
        if not isinstance(name, str) or not isinstance(value, str | int | os.PathLike):
            raise TypeError(f"environ({env}) must give strings or ints, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"environ({env}) gave {name!r}: {value!r}, which no system accepts")
    return {name: str(value) for name, value in variables.items()}


def build_envs(scheduler: Scheduler, ledger: Ledger, workers: int | str) -> list[Description]:
    builds = {}
    for env, entry in ledger.entries.items():
        ledger.entries[env], builds[env] = entry.next_build()
    shares = scheduler.site.shares(len(builds))
    blocks = []
    for share, cores in shares:
        count = {"auto": cores, "cores": cores, "per_env": len(share), 0: 1}.get(workers, workers)
        blocks += split_evenly(share, int(count))
    if variables := scheduler.site.terms.variables:
        runs = (list(run) for x in blocks for _, run in itertools.groupby(x, variables.get))
        blocks = [range(run[0], run[-1] + 1) for run in runs]
    scheduler.site.check_room(len(blocks))
    on_evidence = workers == "auto" and len(blocks) < len(builds)
    scheduler.start(blocks, Job(Phase.START, builds=builds, only_if_packable=on_evidence))
    # A worker that met an env which can't be packed has kept that one alone.
    others = []
    for block, kept in zip(blocks, scheduler.blocks, strict=True):
        if kept.start > block.start:
            others.append(range(block.start, kept.start))
        others += [range(env, env + 1) for env in range(kept.stop, block.stop)]
    for env, apart in scheduler.apart.items():
        if apart.needs_new_process:
            others.append(range(env, env + 1))
            builds[env] = dataclasses.replace(builds[env], apart_because=apart.reason or None)
    if others:
        scheduler.site.check_room(len(others))
        scheduler.start(others, Job(Phase.START, builds=builds))
    return [scheduler.descriptions[env] for env in builds]


def check_memory_limit(scheduler: Scheduler, limit: int | None) -> None:
    if limit and (used := max(worker["memory"] for worker in scheduler.site.stats())) > limit:
        raise ValueError(
            f"max_worker_memory is {limit:,.0f} bytes, but a new worker holds {used:,}"
        )


def check_layouts(descriptions: list[Description]) -> None:
    first = descriptions[0].rows
    for env, description in enumerate(descriptions):
        own = description.rows
        if own == first:
            continue
        for name in ("observation", "action"):
            leaves = getattr(first, name).leaves, getattr(own, name).leaves
            for expected, found in itertools.zip_longest(*leaves):
                if expected != found:
                    path = (expected or found).path
                    raise _differs(
                        env, f"{name} space", path, _describe(expected), _describe(found)
                    )
        if own.width != first.width:
            raise _differs(env, "number of agents", (), str(first.width), str(own.width))


def _differs(env: int, what: str, path: Any, expected: str, found: str) -> ShmVecError:
    error = mismatch(f"env {env} differs from env 0 in its {what}", path, expected, found)
    error.env_index = env
    error.phase = "start"
    error.cause = str(error)
    error.hint = "Envs may differ in bounds, but must agree in keys, shapes and dtypes."
    error._append(error.hint)
    return error


def _describe(leaf: Leaf | None) -> str:
    if leaf is None:
        return "no such key"
    kind = f"{np.dtype(leaf.dtype)} of shape {leaf.shape}" if leaf.dtype else "an object"
    return f"{kind} at {list(leaf.path)}" if leaf.path else kind


def choose_ring(
    first: Description, num_envs: int, *, copy: bool
) -> tuple[RingSpec, type[slots.Copied]]:
    spec, room = RingSpec(**vars(first.rows), num_envs=num_envs), _os.available_memory()
    for policy in slots.policies(spec.slot_bytes, copy=copy):
        spec = dataclasses.replace(spec, slots=policy.count)
        if spec.size <= room:
            break
    check_fit(num_envs, spec.size, room)
    return spec, policy
