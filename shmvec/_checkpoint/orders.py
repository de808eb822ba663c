"""The orders that save and restore an env: its state, what its next step is, and its rows."""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any

from shmvec._blocks import rebuilding
from shmvec._blocks.block import Block
from shmvec._blocks.env import HostedEnv, State
from shmvec._checkpoint import saving
from shmvec._isolation.scopes import Scope
from shmvec._memory.counters import Phase
from shmvec._memory.ring import ABSENT, TERMINATED, TRUNCATED
from shmvec._memory.serial import Parcel, Sealed
from shmvec._protocol.jobs import Order
from shmvec._protocol.messages import Build, Call, History
from shmvec._rollout.playing import Roller
from shmvec.errors import SerializationError


class Save(Order):
    """Each env answers with its part of a checkpoint."""

    phase = Phase.CALL
    has_answers = True

    def run_in(self, block: Block, env: HostedEnv) -> None:
        if env.k == 0:
            Roller.of(block).note_checkpoint()
            block.sharing.enter(env.index)
        saved = _save(block, env)
        block.reply.answers[env.index] = block.serializer.dump_result(saved, "its state")


@dataclasses.dataclass(frozen=True)
class SavedEnv:
    saved: dict[str, Any]
    rows: Parcel
    kept_calls: tuple[Call, ...]
    unkept_calls: tuple[str, ...]
    kept_options: Parcel | None
    seed: int | None
    builds: int
    new_seed: int
    """It is used if the env couldn't be saved, and has to start again."""
    shares_generators_with: int | None = None
    """The first of the envs that had one state of the global generators, if this was among them."""


class Restore(Order):
    """It takes the place of a reset. `by_env` has a `SavedEnv` for each env."""

    phase = Phase.RESET

    def run_in(self, block: Block, env: HostedEnv) -> None:
        _restore(block, env, self.by_env[env.index], self.slot)

    def remember(self, env: int, history: History) -> History:
        saved: SavedEnv = self.by_env[env]
        return history._replace(
            kept_calls=tuple(dataclasses.replace(x, after_reset=True) for x in saved.kept_calls),
            unkept_calls=tuple(dict.fromkeys([*history.unkept_calls, *saved.unkept_calls])),
            kept_options=saved.kept_options,
            seed=saved.seed,
            builds=saved.builds,
            was_reset=True,
        )


def _save(block: Block, env: HostedEnv) -> dict[str, Any]:
    """An env with no "data" can only start again."""
    saved = {
        "layers": saving.describe(env.own),
        "python": None,
        "data": None,
        "obstacle": None,
        "doubts": [],
        "reset_due": env.state is State.RESET_DUE,
        "episode_length": block.counters.episode_length(env.k),
        "was_reset": env.build is None or env.build.ending is not None,
        "block": block.indices,
        "seed": env.build and env.build.seed,
        "generators": _generators(block.sharing.policy_scope),
        "own_generators": None
        if env.scope is block.sharing.policy_scope
        else _generators(env.scope),
    }
    if env.build is not None:
        return saved
    try:
        return saved | saving.save(env.own, has_generators=saved["generators"] is not None)
    except SerializationError as error:
        return saved | {"obstacle": str(error).partition(". Create it")[0]}


def _generators(scope: Scope | None) -> dict[str, Any] | None:
    """This leaves the scope current."""
    if scope is None:
        return None
    scope.enter()
    return scope.seeding.get_state()


def _restore(block: Block, env: HostedEnv, order: SavedEnv, slot: int) -> None:
    saved, rows = order.saved, order.rows.open("the saved observation")
    if order.kept_calls and env.build is not None:  # They may expect an env in mid-episode.
        rebuilding.reset_with_derived_seed(env.own.reset, order.new_seed, block.reply.notices)
    for call in order.kept_calls:
        function, *arguments = call.call.open("a kept call")
        block.sharing.admit(arguments, env.own)
        function(env.own, *arguments)
    env.options = order.kept_options
    env.resets_plainly = env.has_episode = False
    env.build = None
    state = State.RESET_DUE if saved["reset_due"] else State.PLAYING
    if saved["data"] is None:
        env.build = _lost_episode(order, rows)
        state = state if saved["reset_due"] else State.ENDING_DUE
    else:
        for doubt in saving.load(env.own, saved["data"]):
            block.reply.notices[doubt] = f"env {env.index} was loaded, but {doubt}."
        if env.recorder is not None:
            loading = Call(Sealed(pickle.dumps((saving.load, saved["data"]))))
            env.recorder.begin_with(order.kept_calls, loading)
    # If the env and the policy have one scope now, it gets the state that the env was using.
    states = saved["generators"], saved.get("own_generators") or saved["generators"]
    for scope, generators in zip((block.sharing.policy_scope, env.scope), states, strict=True):
        if scope is not None and generators is not None:
            scope.enter()
            scope.seeding.set_state(generators)
    if order.shares_generators_with is not None and env.scope is not None:
        env.scope.share_generators(block.envs[order.shares_generators_with].scope)
    block.set_state(env, state)
    # A policy's `starts` comes from this count. Version 1 lacks it, and counts as mid-episode.
    length = saved.get("episode_length", 1)
    block.counters.episode_began[env.k] = block.counters.steps(env.k) - length
    env.latest = [row["obs"] for row in rows] if block.spec.batched else rows[0]["obs"]
    for k, row in enumerate(rows, env.k * len(rows)):
        _store(block.out, k, row, slot)


def _lost_episode(order: SavedEnv, rows: list[dict[str, Any]]) -> Build:
    info = {"failure": "The checkpoint did not hold this episode."}
    ending = Parcel([(row["obs"], 0.0, False, True, info) for row in rows])
    build = Build(None, seed=order.saved["seed"], ending=ending)
    return build if build.seed is not None else dataclasses.replace(build, seed=order.new_seed)


def _store(out: Any, k: int, row: dict[str, Any], slot: int) -> None:
    flags = {TERMINATED: "terminated", TRUNCATED: "truncated", ABSENT: "absent"}
    out.marks[k] = sum(mark for mark, name in flags.items() if row[name])
    out.writers[slot](k, row["obs"])
    out.odd_reward(k, row.get("reward", 0.0))
    out.info(k, row.get("info"))
    out.reset_info(k, row.get("reset_info"))
    if "final" in row:
        out.marks[k] |= out.final_observation(k, row["final"])
