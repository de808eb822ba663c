"""One episode for each seed, in whichever worker is free."""

from __future__ import annotations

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
from shmvec._memory.serial import Serializer
from shmvec._runners.base import LOOK_INTERVAL, Job
from shmvec.errors import ShmVecError


@dataclasses.dataclass
class Episodes:
    """The episodes that `evaluate` played, in the order of their seeds.

    Attributes:
        returns: The sum of each one's rewards.
        lengths: The steps that each took.
        infos: The info of each one's last step.
        capped: Which were cut off at `max_steps`.
    """

    returns: Array
    lengths: Array
    infos: list[Any]
    capped: Array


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
    parcel = engine.seal_policy(policy, copy=True)
    episodes = [Episode(parcel, seed, int(max_steps)) for seed in seeds]
    with engine.turn:
        scheduler = engine.parts.scheduler
        engine.awaited = None
        try:
            scheduler.submit(Job(Phase.START, mends=True))
            engine.wait()
            played = _play(engine, episodes, progress)
        except Exception as error:
            engine.raise_if_closed(error)
            raise
        finally:
            scheduler.fail(ShmVecError("evaluate() has played episodes of its own"))
    returns, lengths, infos, capped = zip(*played, strict=True)
    return Episodes(np.array(returns), np.array(lengths), list(infos), np.array(capped))


def _play(engine: Engine, episodes: list[Episode], progress: bool) -> list[Any]:
    scheduler, start = engine.parts.scheduler, perf_counter()
    free = [block.start for block in scheduler.blocks]  # A worker plays one episode at a time.
    unplayed = list(reversed(range(len(episodes))))
    playing: dict[int, int] = {}
    played: dict[int, Any] = {}
    while unplayed or playing:
        while free and unplayed:
            playing[env := free.pop()] = number = unplayed.pop()
            scheduler.submit(Job(Phase.EVALUATE, [env], {env: episodes[number]}, pooled=True))
        scheduler.serve(start)
        if not (free_again := list(scheduler.ready)):
            scheduler.sleep(scheduler.busy(), LOOK_INTERVAL)
            continue
        scheduler.take(free_again)
        for env in free_again:
            answer = (scheduler.answers or {}).pop(env)
            played[playing.pop(env)] = Serializer.load(answer, f"env {env}: the last info", env)
        free += free_again
        if progress:
            show_progress(len(played), len(episodes))
    return [played[number] for number in range(len(episodes))]
