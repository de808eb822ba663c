"""Sending a policy to the envs, for a whole rollout or for the episodes of an evaluation."""

from shmvec._rollout.evaluation import (
    EpisodeOptions,
    Episodes,
    check_episodes,
    evaluate,
    options_by_episode,
    show_progress,
)
from shmvec._rollout.keywords import NO_MASKS, keywords_of
from shmvec._rollout.playing import decide
from shmvec._rollout.result import Lazy, Rollout
from shmvec._rollout.rollouts import SentRollout, check_request

__all__ = [
    "NO_MASKS",
    "EpisodeOptions",
    "Episodes",
    "Lazy",
    "Rollout",
    "SentRollout",
    "check_episodes",
    "check_request",
    "decide",
    "evaluate",
    "keywords_of",
    "options_by_episode",
    "show_progress",
]
