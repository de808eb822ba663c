"""The algorithms of sb3-contrib. They have a module of their own, because it is optional."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch

from shmvec.sb3._networks import NotPlain, check_stock
from shmvec.sb3._on_policy import WorkerRollouts
from shmvec.sb3._stand_in import StandIn
from shmvec.sb3._stock import is_stock_function

try:
    import sb3_contrib
except ModuleNotFoundError as error:
    message = "shmvec.sb3's MaskablePPO and RecurrentPPO need sb3-contrib: pip install sb3-contrib"
    raise ModuleNotFoundError(message, name="sb3_contrib") from error


class MaskablePPO(WorkerRollouts, sb3_contrib.MaskablePPO):  # type: ignore[misc,unused-ignore]
    """sb3-contrib's MaskablePPO, with the same run up to rounding, and several times as fast.

    With `overlap=True`, the next rollout is collected during each update.
    """


class RecurrentPPO(WorkerRollouts, sb3_contrib.RecurrentPPO):  # type: ignore[misc,unused-ignore]
    """sb3-contrib's RecurrentPPO, with the same run up to rounding, and a faster update.

    It calls each LSTM once for a batch of sequences, and not once for each of their steps. It
    collects in lock-step, so `overlap` has no effect.
    """

    def _choose_update(self, own_train: MethodType) -> Callable[[], None]:
        try:
            _check_recurrent(self, own_train)
        except NotPlain as reason:
            self._tell("updates", f"in torch, a step at a time, because {reason}")
            return own_train
        self._tell("updates", "in torch, with one call of each LSTM for a batch")
        buffer = self.rollout_buffer
        batches = StandIn(buffer, get=functools.partial(_batches, buffer))
        return functools.partial(own_train.__func__, StandIn(self, rollout_buffer=batches))


def _check_recurrent(model: sb3_contrib.RecurrentPPO, own_train: MethodType) -> None:
    if not is_stock_function(own_train):
        raise NotPlain("the algorithm has a train() of its own")
    policy = model.policy
    lstms = [x for x in (policy.lstm_actor, policy.lstm_critic) if x is not None]
    check_stock([policy, model.rollout_buffer, *lstms])
    if any(type(x) is not torch.nn.LSTM or x.dropout or x.bidirectional for x in lstms):
        raise NotPlain("an LSTM has dropout, or is of another kind")


def _batches(buffer: Any, size: int | None) -> Iterator[object]:
    """Yield the buffer's batches in a form for which the policy makes one call of each LSTM.

    The policy loops over time if any episode starts within the batch, to clear the state there. But
    the buffer cuts its sequences at those starts, so clearing the first states does the same.
    """
    for batch in buffer.get(size):
        count = batch.lstm_states.pi[0].shape[1]
        starts = batch.episode_starts.reshape(count, -1)
        if starts[:, 1:].any():  # sb3-contrib's own buffer never does this.
            yield batch
            continue
        keep = (1 - starts[:, 0]).view(1, count, 1)
        states = batch.lstm_states._make(tuple(keep * x for x in y) for y in batch.lstm_states)
        no_starts = torch.zeros_like(batch.episode_starts)
        yield batch._replace(lstm_states=states, episode_starts=no_starts)
