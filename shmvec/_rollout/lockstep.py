"""A rollout whose policy runs in the trainer, where it is simply the user's own object."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence

import numpy as np

from shmvec._engine.batch import ENDED, Batch, InfosOf
from shmvec._engine.session import Session
from shmvec._rollout.keywords import KeywordReader, keywords_of
from shmvec._rollout.log import PolicyOutput
from shmvec._rollout.playing import by_row, decide_for_real_rows
from shmvec._rollout.result import Played, Rollout
from shmvec._types import Array, Info, Policy
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Order
from shmvec._worker.block import Block


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadKeywords(Order):
    """The first env of each block answers with the block's keywords and its rows of padding."""

    phase = Phase.CALL
    has_answers = True

    wanted: dict[str, bool]

    def run(self, block: Block) -> None:
        with block.calling(block.indices.start, self.phase):
            answer = KeywordReader(block, self.wanted).read(), block.padding
            pickled = block.serializer.dump_result(answer, "the masks")
            block.reply.answers[block.indices.start] = pickled


def _ask(session: Session, wanted: dict[str, bool]) -> tuple[dict[str, Array], int]:
    session.ask(ReadKeywords(wanted=wanted))
    answers = session.take_answers(range(session.num_envs))
    firsts = [block.start for block in session.scheduler.blocks]
    parts, paddings = zip(
        *(session.serializer.load(answers[x], "masks") for x in firsts), strict=True
    )
    if any(part.keys() != parts[0].keys() for part in parts):
        raise ValueError("the policy takes action masks, and only some envs have them")
    return {name: np.concatenate([x[name] for x in parts]) for name in parts[0]}, sum(paddings)


def play(
    session: Session, policy: Policy, steps: int, first_obs: object, infos_of: InfosOf
) -> Played:
    spec, wanted = session.results.ring.spec, keywords_of(policy)
    decisions: list[PolicyOutput] = []
    seen, results, infos = [first_obs], [], []
    reset_infos: dict[int, Info] = {}

    def take(batch: Batch) -> None:
        # The batch may be a view of the ring, and its infos are there only until the next step.
        leaves = spec.observation.split(batch.obs, "observation")
        seen.append(spec.observation.join([copy.copy(x) for x in leaves]))
        results.append((batch.rewards, *batch.flags()))
        infos.append(infos_of(batch))
        reset_infos.update({row: batch.reset_info(row) for row in batch.pick(ENDED)})

    for step in range(steps):
        if wanted or step == 0:
            keywords, padding = _ask(session, wanted)
        obs = copy.deepcopy(seen[-1])  # The policy may write to it.
        decision = decide_for_real_rows(padding, policy, obs, spec.action, spec.rows, **keywords)
        decision.check_like(decisions[0] if decisions else decision)
        decisions.append(decision)
        actions = spec.action.join(decision.arrays[: len(spec.action.leaves)])
        is_by_row = session.settings.actions_by_env
        session.exchange(
            Session.send_step, by_row(decision, spec.action) if is_by_row else actions, take, []
        )
    columns = zip(*(spec.observation.split(x, "observation") for x in seen), strict=True)
    obs = [
        np.stack(x) if leaf.dtype else x
        for leaf, x in zip(spec.observation.leaves, columns, strict=True)
    ]
    arrays = list(map(np.stack, zip(*(x.arrays for x in decisions), strict=True)))
    rewards, terminated, truncated = zip(*results, strict=True)
    rollout = Rollout(
        obs=spec.observation.join(obs),
        actions=spec.action.join(arrays[: len(spec.action.leaves)]),
        rewards=_stacked(rewards),
        terminated=np.stack(terminated),
        truncated=np.stack(truncated),
        infos=infos,
        extras=dict(zip(decisions[0].names, arrays[len(spec.action.leaves) :], strict=True)),
    )
    return Played(rollout, lambda: reset_infos)


def _stacked(rewards: Sequence[Array]) -> Array:
    """Until an env's first reward that isn't 0, it isn't known whether its rewards are vectors."""
    last = rewards[-1]
    return np.stack([x if x.shape == last.shape else np.zeros_like(last) for x in rewards])
