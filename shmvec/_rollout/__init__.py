"""Sending a policy to the envs, for a whole rollout or for the episodes of an evaluation."""

from shmvec._rollout.evaluation import Episodes, check_episodes, evaluate, show_progress
from shmvec._rollout.playing import decide
from shmvec._rollout.rollouts import Frames, Lazy, Rollout, check_request, rollout

__all__ = [
    "Episodes",
    "Frames",
    "Lazy",
    "Rollout",
    "check_episodes",
    "check_request",
    "decide",
    "evaluate",
    "rollout",
    "show_progress",
]
