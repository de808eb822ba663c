"""One episode for each seed, which the envs play in turn."""

from __future__ import annotations

import collections
import dataclasses
import numbers
import operator
import sys
from collections.abc import Iterable
from time import perf_counter
from typing import Any

import numpy as np

from shmvec._engine.engine import Engine
from shmvec._engine.rollouts import check_request
from shmvec._memory.layout import Array
from shmvec._memory.messages import Episode, Phase
from shmvec._memory.policies import Weighted
from shmvec._memory.serial import Parcel, Serializer
from shmvec._runners.base import LOOK_INTERVAL, Job
from shmvec.errors import SerializationError, ShmVecError


@dataclasses.dataclass
class Episodes:
    """The episodes that `evaluate` played, in the order of their seeds.

    Attributes:
        returns: The sum of each one's rewards. Under SB3's `Monitor`, it is the Monitor's sum.
        lengths: The steps that each took, also as a `Monitor` has counted them.
        infos: The info of each one's last step.
        capped: Which were cut off at `max_steps`.
        envs: The index of the env that played each.
    """

    returns: Array
    lengths: Array
    infos: list[Any]
    capped: Array
    envs: Array = dataclasses.field(default_factory=lambda: np.zeros(0, int))


def check_episodes(policy: Any, seeds: Iterable[int], max_steps: int) -> list[int]:
    check_request(policy, 1, 0)
    if not isinstance(max_steps, numbers.Integral) or max_steps < 1:
        raise ValueError(f"max_steps must be a positive int, not {max_steps!r}")
    if not isinstance(seeds, Iterable):
        raise TypeError(f"seeds must be a list of ints, one for each episode, not {seeds!r}")
    listed = list(map(operator.index, seeds))
    if not listed or min(listed) < 0:
        raise ValueError("seeds must be one or more ints of 0 or more")
    return listed


def show_progress(done: int, count: int) -> None:
    print(f"\r{done} of {count} episodes", end="\n" * (done == count), file=sys.stderr, flush=True)


def evaluate(
    engine: Engine, policy: Any, seeds: Iterable[int], max_steps: int, *, progress: bool
) -> Episodes:
    seeds = check_episodes(policy, seeds, max_steps)
    parcel = _seal(engine, policy)
    episodes = [Episode(parcel, seed, int(max_steps)) for seed in seeds]
    envs = np.arange(len(seeds)) % engine.num_envs
    reason = ShmVecError("evaluate() has played episodes of its own")
    with engine.turn:
        scheduler = engine.parts.scheduler
        engine.awaited = None
        try:
            scheduler.submit(Job(Phase.START, mends=True))
            engine.wait()
            played = _play(engine, episodes, envs.tolist(), progress)
            scheduler.demand_reset(reason)
        except BaseException as error:
            scheduler.fail(reason)
            engine.raise_if_closed(error)
            raise
    returns, lengths, infos, capped = zip(*played, strict=True)
    return Episodes(np.array(returns), np.array(lengths), list(infos), np.array(capped), envs)


def _seal(engine: Engine, policy: Any) -> Parcel:
    """Pickle the policy even for `workers=0`, since `deepcopy` doesn't copy a closure."""
    try:
        return Weighted.seal(policy, engine.serializer)
    except SerializationError as error:
        parcel = engine.seal_policy(policy, copy=True)  # With workers, this raises again.
        engine.notices.give(
            "unpicklable policy",
            "evaluate() can't pickle this policy, so what it keeps in closures and globals "
            f"carries over from one episode to the next: {error}",
        )
        return parcel


def _play(engine: Engine, episodes: list[Episode], envs: list[int], progress: bool) -> list[Any]:
    """Each worker plays the episodes of its envs one at a time, in the order of the seeds."""
    scheduler, start = engine.parts.scheduler, perf_counter()
    queues: dict[int, collections.deque[int]] = {}  # By env. The envs of a worker share one.
    for block in scheduler.blocks:
        shared: collections.deque[int] = collections.deque()
        queues.update(dict.fromkeys(block, shared))
    for number, env in enumerate(envs):
        queues[env].append(number)
    free = [queues[block.start] for block in scheduler.blocks]
    played: dict[int, Any] = {}
    while len(played) < len(episodes):
        for queue in filter(None, free):
            env = envs[queue[0]]
            scheduler.submit(Job(Phase.EVALUATE, [env], {env: episodes[queue[0]]}, pooled=True))
        scheduler.serve(start)
        finished = list(scheduler.ready)
        free = [queues[env] for env in finished]
        if not finished:
            scheduler.sleep(scheduler.busy(), LOOK_INTERVAL)
            continue
        scheduler.take(finished)
        for env in finished:
            answer = (scheduler.answers or {}).pop(env)
            number = queues[env].popleft()
            played[number] = Serializer.load(answer, f"env {env}: the last info", env)
        if progress:
            show_progress(len(played), len(episodes))
    return [played[number] for number in range(len(episodes))]
