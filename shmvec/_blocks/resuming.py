"""A block's part in a checkpoint: each env's state, what its next step is, and its rows."""

from __future__ import annotations

import dataclasses
import pickle
from typing import TYPE_CHECKING, Any

from shmvec._blocks import saving
from shmvec._blocks.env import Env, State
from shmvec._memory.messages import Build, Call, Restore
from shmvec._memory.ring import ABSENT, TERMINATED, TRUNCATED
from shmvec._memory.serial import Parcel, Sealed
from shmvec.errors import SerializationError

if TYPE_CHECKING:
    from shmvec._blocks.block import Block
    from shmvec._packing.scopes import Scope


def save(block: Block, env: Env) -> dict[str, Any]:
    """An env with no "data" can only start again."""
    saved = {
        "layers": saving.describe(env.own),
        "python": None,
        "data": None,
        "obstacle": None,
        "doubts": [],
        "reset_due": env.state is State.RESET_DUE,
        "was_reset": env.build is None or env.build.ending is not None,
        "block": block.indices,
        "seed": env.build and env.build.seed,
        "generators": _generators(block.policy_scope),
        "own_generators": None if env.scope is block.policy_scope else _generators(env.scope),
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


def restore(block: Block, env: Env, order: Restore, slot: int) -> None:
    saved, rows = order.saved, order.rows.open("the saved observation")
    if order.kept_calls and env.build is not None:  # They may expect an env in mid-episode.
        env.own.reset(seed=order.new_seed)
    for call in order.kept_calls:
        block.note_users_code()
        function, *arguments = call.call.open("a kept call")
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
            block.report.notices[doubt] = f"env {env.index} was loaded, but {doubt}."
        if env.recorder is not None:
            loading = Call(Sealed(pickle.dumps((saving.load, saved["data"]))))
            env.recorder.begin_with(order.kept_calls, loading)
    # If the env and the policy have one scope now, it gets the state that the env was using.
    states = saved["generators"], saved.get("own_generators") or saved["generators"]
    for scope, generators in zip((block.policy_scope, env.scope), states, strict=True):
        if scope is not None and generators is not None:
            scope.enter()
            scope.seeding.set_state(generators)
    block.enter(env, state)
    env.latest = [row["obs"] for row in rows] if block.is_batched else rows[0]["obs"]
    for k, row in enumerate(rows, env.k * len(rows)):
        _store(block.out, k, row, slot)


def _lost_episode(order: Restore, rows: list[dict[str, Any]]) -> Build:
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
