"""Starting a vector env: checking its arguments, building its envs, and sizing its ring."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._engine import slots
from shmvec._engine.ledger import Ledger
from shmvec._engine.runners.base import Backend, Settings, split_evenly
from shmvec._engine.runners.inline import InlineBackend
from shmvec._engine.runners.spares import local_backend
from shmvec._engine.scheduler import Scheduler
from shmvec._isolation import context, program, registry
from shmvec._isolation.origin import Needs
from shmvec._types import Factory
from shmvec._wire.layout import Keys, Leaf, mismatch
from shmvec._wire.logs import LogEntry
from shmvec._wire.messages import BlockSpec, Description, Hook
from shmvec._wire.ring import RECORD_BYTES, Record, RingSpec, roomy_record_bytes
from shmvec._wire.serial import Inherited, Parcel, Serializer
from shmvec._worker.building import check_fit
from shmvec._worker.orders import Start
from shmvec.errors import ShmVecError
from shmvec.options import _Options

_NEED_WORKERS = (
    "step_timeout",
    "reset_timeout",
    "start_timeout",
    "close_timeout",
    "warn_after",
    "max_worker_memory",
)


def prepare(
    env_fns: Iterable[Factory],
    keywords: Mapping[str, object],
    autoreset: AutoresetMode,
    hook: Hook,
    *,
    start_method: str | None = None,
    max_concurrency: int | None = None,
    batched: bool = False,
    actions_by_env: bool = False,
    cores: int | None = None,
) -> tuple[Settings, list[Factory]]:
    """Check what the user has given. Return the settings, and the factories."""
    options = _Options.parse(dict(keywords))
    factories = _listed(env_fns, batched=batched)
    count = len(factories)
    if options.spare_envs and autoreset is AutoresetMode.DISABLED:
        raise ValueError("spare_envs take over at automatic resets, which are disabled")
    block = BlockSpec(
        envs_on_machine=count,
        autoreset=autoreset,
        serializer=options.serializer,
        hook=hook,
        batched=batched,
        max_memory=None if options.workers == 0 else options.max_worker_memory,
        taped=options.failure_dir is not None,
        restarts=options.restarts,
        has_spares=bool(options.spare_envs),
        check_finite=options.check_finite,
        is_counted=options.workers != "auto",
    )
    if start_method is not None:
        multiprocessing.get_context(start_method)  # This raises for an unknown one.
    settings = Settings(options, block, start_method, count, _variables_of(options, count))
    settings.max_concurrency = max_concurrency
    settings.actions_by_env = actions_by_env
    settings.cores = cores
    return settings, factories


def ignored_options(keywords: Mapping[str, object]) -> list[str]:
    """Return the options that were given but can't apply, because there are no workers."""
    is_inline = keywords.get("workers") == 0
    return [name for name in _NEED_WORKERS if is_inline and keywords.get(name) is not None]


def new_backend(
    settings: Settings, factories: list[Factory], tell: Callable[[LogEntry], None]
) -> tuple[Backend, list[Parcel]]:
    """Return the backend, and the factories ready to be sent. Envs see the program as it is now."""
    options, serializer = settings.options, Serializer(settings.options.serializer)
    _os.plug_standard_descriptors()
    trainer = settings.trainer = context.capture()
    if options.failure_dir is not None:
        trainer.registry = registry.capture(serializer)  # A replay starts afresh.
    if options.workers == 0:
        settings.origin = "the envs run in the trainer"
        return InlineBackend(settings, tell), list(map(Parcel, factories))
    needs = Needs(factories)
    copy = _copy_trainer(settings, factories, needs)
    if not isinstance(copy, str):
        settings.origin = "copies of the trainer, as it was when the vector env was made"
        trainer.is_copied = True
        trainer.inherited_bytes = copy.inherited_bytes
        inherit = functools.partial(
            Inherited, serializer=serializer if options.failure_dir else None
        )
        return local_backend(settings, tell, copy), _parcels(factories, lambda x, _: inherit(x))
    settings.origin = f"started afresh, because {copy}"
    context.add_what_a_fork_would_have(trainer, serializer)
    if settings.start_method is None:
        has_script = options.nodes is None and program.has_main_guard()
        trainer.program = program.capture(needs.survey, serializer, has_script=has_script)
    parcels = _parcels(factories, lambda x, env: serializer.seal(x, "the factory", env, "start"))
    if options.nodes is not None:
        return options.nodes._backend(settings, tell), parcels
    return local_backend(settings, tell), parcels


def _copy_trainer(settings: Settings, factories: list[Factory], needs: Needs) -> _os.Template | str:
    """Return the template that is a copy of the trainer, or the reason why there is none."""
    options, method = settings.options, settings.start_method
    program.note_place_in_script()
    if options.nodes is not None:
        return "they run on other machines"
    if method not in (None, "fork"):
        return f"the start method is {method!r}"
    if method is None and options.environ is not None:
        return "the environ option has to precede the envs' imports"
    if method is None and (reason := needs.why_not_copy()):
        return reason
    kept = needs.descriptors() if method is None else None
    prepare = functools.partial(context.cap_threads, settings.trainer.environ)
    return _os.copy_trainer(factories, kept, prepare, options.start_timeout)


def _parcels(factories: list[Factory], seal: Callable[[Factory, int], Parcel]) -> list[Parcel]:
    parcels: dict[int, Parcel] = {}  # By id, so that a repeated factory is pickled once.
    for env, factory in enumerate(factories):
        if id(factory) not in parcels:
            parcels[id(factory)] = seal(factory, env)
    return [parcels[id(factory)] for factory in factories]


def _listed(env_fns: Iterable[Factory], *, batched: bool) -> list[Factory]:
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


def _variables_of(options: _Options, num_envs: int) -> dict[int, dict[str, str]]:
    if options.environ is None:
        return {}
    return {i: _checked(i, options.environ(i)) for i in range(num_envs * (1 + options.spare_envs))}


def _checked(env: int, variables: object) -> dict[str, str]:
    if not isinstance(variables, Mapping):
        raise TypeError(f"environ({env}) must return a dict, not {variables!r}")
    for name, value in variables.items():
        if not isinstance(name, str) or not isinstance(value, str | int | os.PathLike):
            raise TypeError(f"environ({env}) must give strings or ints, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"environ({env}) gave {name!r}: {value!r}, which no system accepts")
    return {name: str(value) for name, value in variables.items()}


def build_envs(scheduler: Scheduler, backend: Backend, ledger: Ledger) -> list[Description]:
    """Start the workers, have them build the envs, and return each env's description."""
    builds = ledger.first_builds()
    blocks = _plan_blocks(backend)
    backend.check_room(len(blocks))
    scheduler.start(blocks, Start(only_if_packable=True), builds)
    # A worker that met an env which can't share a process has given up the rest of its envs.
    given_up = (range(kept.stop, x.stop) for x, kept in zip(blocks, scheduler.blocks, strict=True))
    others = [range(env, env + 1) for rest in given_up for env in rest]
    for env, reason in ledger.apart.items():
        builds[env] = dataclasses.replace(builds[env], apart_because=reason or None)
    if others:
        backend.check_room(len(others))
        scheduler.start(others, Start(), builds)
    _check_memory_limit(backend)
    descriptions = [ledger.descriptions[env] for env in builds]
    _check_layouts(descriptions)
    return descriptions


def _plan_blocks(backend: Backend) -> list[range]:
    """Divide the envs among workers. Envs with different `environ` never share one."""
    settings, blocks = backend.settings, []
    workers = settings.options.workers
    for share, cores in backend.shares(settings.num_envs):
        count = {"auto": cores, "cores": cores, "per_env": len(share), 0: 1}.get(workers, workers)
        blocks += split_evenly(share, int(count))
    runs = (list(run) for x in blocks for _, run in itertools.groupby(x, settings.variables.get))
    return [range(run[0], run[-1] + 1) for run in runs]


def _check_memory_limit(backend: Backend) -> None:
    limit = backend.settings.block.max_memory
    if limit and (used := max(worker["memory"] for worker in backend.stats())) > limit:
        raise ValueError(
            f"max_worker_memory is {limit:,.0f} bytes, but a new worker holds {used:,}"
        )


def _check_layouts(descriptions: list[Description]) -> None:
    """Raise if an env differs from env 0 in its spaces' keys, shapes or dtypes, or its agents."""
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


def _differs(env: int, what: str, path: Keys, expected: str, found: str) -> ShmVecError:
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
    """Return the ring's spec and the fastest slot policy that fits in memory."""
    spec, room = RingSpec(**vars(first.rows), num_envs=num_envs), _os.available_memory()
    if spec.record_bytes == RECORD_BYTES:
        spec = dataclasses.replace(spec, record_bytes=roomy_record_bytes(spec.rows))
    for policy in slots.policies(spec.slot_bytes, copy=copy):
        spec = dataclasses.replace(spec, slots=policy.count)
        if spec.size <= room:
            break
    check_fit(num_envs, spec.size, room)
    return spec, policy
