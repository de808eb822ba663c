"""One episode for each seed, which the envs play in turn."""

from __future__ import annotations

import collections
import dataclasses
import functools
import numbers
import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shmvec._engine.scheduler import Scheduler
from shmvec._engine.session import Session
from shmvec._rollout.background import break_off
from shmvec._rollout.episodes import HoldGenerators, PlayEpisode, PutGeneratorsBack
from shmvec._rollout.keywords import keywords_of
from shmvec._rollout.policies import DeepCopied, for_episodes
from shmvec._rollout.rollouts import check_request
from shmvec._types import Arguments, Array, Info, Keywords, Policy
from shmvec._wire.counters import Phase
from shmvec._wire.serial import Parcel, Serializer
from shmvec._worker.orders import Cancel
from shmvec.errors import ShmVecError

EpisodeOptions = Mapping[str, object] | Iterable[Mapping[str, object] | None] | None
_BAR_WIDTH = 30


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
    infos: list[Info]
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


def options_by_episode(options: EpisodeOptions, count: int) -> list[Mapping[str, object] | None]:
    if options is None or isinstance(options, Mapping):
        return [options] * count
    listed = list(options) if isinstance(options, Iterable) else [options]
    if not all(x is None or isinstance(x, Mapping) for x in listed):
        raise TypeError(f"options must be a dict, or a list of dicts, not {options!r:.60}")
    if len(listed) != count:
        raise ValueError(f"there are {count} seeds, but options for {len(listed)} episodes")
    return listed


def show_progress(done: int, count: int) -> None:
    bar = ("#" * (_BAR_WIDTH * done // count)).ljust(_BAR_WIDTH, "-")
    end = "\n" if done == count else ""
    print(f"\r[{bar}] {done} of {count} episodes", end=end, file=sys.stderr, flush=True)


def evaluate(
    session: Session,
    policy: Policy,
    seeds: Iterable[int],
    options: EpisodeOptions,
    max_steps: int,
    progress: bool,
) -> Episodes:
    seeds = check_episodes(policy, seeds, max_steps)
    all_options = _seal_options(session, options_by_episode(options, len(seeds)))
    parcel, scheduler = _seal(session, policy), session.scheduler
    envs = np.arange(len(seeds)) % session.num_envs
    common: Keywords = {"keywords": keywords_of(policy), "max_steps": int(max_steps)}
    episodes = [
        PlayEpisode(envs=[env], policy=parcel, seed=seed, options=own, **common)
        for env, seed, own in zip(envs.tolist(), seeds, all_options, strict=True)
    ]
    reason = ShmVecError("evaluate() has played episodes of its own")
    try:
        scheduler.submit(Cancel())
        scheduler.wait()
        session.ask(HoldGenerators())
        session.take_answers(range(session.num_envs))
        played = _play(scheduler, episodes, envs.tolist(), progress)
        session.ask(PutGeneratorsBack())
        session.take_answers(range(session.num_envs))
        scheduler.demand_reset(reason)
    except BaseException as error:
        scheduler.fail(reason)
        if getattr(error.__cause__, "phase", None) == Phase.ROLLOUT.label:
            break_off(session, reason)  # The policy has raised, so the envs can still be called.
        raise
    returns, lengths, infos, capped = zip(*played, strict=True)
    return Episodes(np.array(returns), np.array(lengths), list(infos), np.array(capped), envs)


def _seal_options(
    session: Session, options: list[Mapping[str, object] | None]
) -> list[Parcel | None]:
    """Each episode opens a copy of its own, since an env may change the dict that it gets."""
    sealed: dict[int, Parcel | None] = {id(None): None}
    for each in options:
        if id(each) not in sealed and session.options.workers == 0:
            sealed[id(each)] = DeepCopied(each)
        elif id(each) not in sealed:
            sealed[id(each)] = session.seal(each, "the options", None, "evaluate")
    return [sealed[id(each)] for each in options]


def _seal(session: Session, policy: Policy) -> Parcel:
    warn = functools.partial(session.notices.give, "unpicklable policy")
    return for_episodes(
        policy,
        session.serializer,
        meets_objects=session.results.ring.spec.observation.has_objects,
        tell=warn if session.options.workers == 0 else None,
    )


def _play(
    scheduler: Scheduler, episodes: list[PlayEpisode], envs: list[int], progress: bool
) -> list[Arguments]:
    """Each worker plays the episodes of its envs one at a time, in the order of the seeds."""
    queues: dict[int, collections.deque[int]] = {}  # By env. The envs of a worker share one.
    for block in scheduler.blocks:
        shared: collections.deque[int] = collections.deque()
        queues.update(dict.fromkeys(block, shared))
    for number, env in enumerate(envs):
        queues[env].append(number)
    free = [queues[block.start] for block in scheduler.blocks]
    played: dict[int, Arguments] = {}
    if progress:
        show_progress(0, len(episodes))
    while len(played) < len(episodes):
        for queue in filter(None, free):
            scheduler.submit(episodes[queue[0]], pooled=True)
        finished = scheduler.run_until(lambda: list(scheduler.ready)) or []
        free = [queues[env] for env in finished]
        for env, answer in zip(finished, scheduler.take_ready(finished), strict=True):
            number = queues[env].popleft()
            played[number] = Serializer.load(answer, f"env {env}: the last info", env)
        if progress:
            show_progress(len(played), len(episodes))
    return [played[number] for number in range(len(episodes))]
