"""What a policy can ask for beside the observations: `starts` and `masks`."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from shmvec._foreign.gymnasium import layers_of
from shmvec._isolation.code import parameters_of
from shmvec._types import Array, Policy
from shmvec._wire.counters import Phase
from shmvec._worker import calls, rebuilding
from shmvec._worker.block import Block
from shmvec._worker.env import HostedEnv
from shmvec._worker.orders import masks_call

NO_MASKS = (
    "the policy needs action masks, and this env has no action_masks(). To play a masked model "
    "without them, pass `lambda obs: model.predict(obs, deterministic=True)[0]`."
)


def keywords_of(policy: Policy) -> dict[str, bool]:
    """Return those of `starts` and `masks` that the policy names, and whether it needs each.

    A parameter that already has a value of the user's, as in `partial(policy, masks=table)`, is
    left alone.
    """
    if (declared := getattr(policy, "_shmvec_keywords", None)) is not None:
        return dict(declared)
    is_torch_module = hasattr(policy, "named_parameters")
    try:
        _, *parameters = parameters_of(
            getattr(policy, "forward", policy) if is_torch_module else policy
        ).values()
    except (ValueError, TypeError):  # A function in C may have no signature.
        return {}
    return {
        x.name: x.default is x.empty
        for x in parameters
        if x.name in ("starts", "masks")
        and x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
        and (x.default is x.empty or x.default is None or x.default is False)
    }


def has_masks(env: HostedEnv, wanted: dict[str, bool]) -> bool:
    """Whether the policy gets this env's masks. Raise if it needs them and the env has none."""
    if "masks" not in wanted:
        return False
    is_plain = not hasattr(env.own, "has_masks")
    found = calls.has(env.own, "action_masks") if is_plain else env.own.has_masks
    if wanted["masks"] and not found:
        raise ValueError(NO_MASKS)
    return bool(found)


class KeywordReader:
    """Reads the keywords for each step of one rollout from the envs of a block."""

    def __init__(self, block: Block, wanted: dict[str, bool]) -> None:
        self._block = block
        self._envs: Sequence[HostedEnv] = block.chosen(None)
        self._wants_starts = "starts" in wanted
        self._mask_owners = []
        for env in self._envs if "masks" in wanted else ():
            block.sharing.enter(env.index)
            if has_masks(env, wanted):
                layers = layers_of(env.own)
                self._mask_owners.append(next(x for x in layers if hasattr(x, "action_masks")))
        if 0 < len(self._mask_owners) < len(self._envs):
            raise ValueError("the policy takes action masks, and only some envs have them")

    def read(self) -> dict[str, Array] | None:
        """Return None if an env has failed, which the block's reply then says."""
        keywords = {}
        if self._wants_starts:
            keywords["starts"] = self._starts()
        if self._mask_owners:
            if (masks := self._masks()) is None:
                return None
            keywords["masks"] = masks
        return keywords

    def _starts(self) -> Array:
        if self._block.spec.batched:
            return np.concatenate([env.own.starts for env in self._envs])
        length_of = self._block.counters.episode_length
        return np.array([length_of(env.k) == 0 for env in self._envs])

    def _masks(self) -> Array | None:
        block, masks = self._block, []
        began, switches = block.counters.began[Phase.CALL], block.sharing.switches
        for env, owner in zip(self._envs, self._mask_owners, strict=True):
            began[env.k] = perf_counter()
            try:
                if switches:
                    env.scope.enter()  # type: ignore[union-attr]
                if env.build is not None and not env.has_episode:  # It has just been rebuilt.
                    rebuilding.begin_episode(env, block.reply.notices)
                if env.recorder is not None and not block.spec.batched:
                    env.recorder.record_call(masks_call())
                masks.append(owner.action_masks())
            except BaseException as error:
                block.fault(env.index, error, Phase.CALL)
                return None
        block.counters.began[Phase.ROLLOUT][0] = perf_counter()
        return np.concatenate(masks) if block.spec.batched else np.array(masks)
