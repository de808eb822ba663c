"""Saving all envs, and going on from there in another program.

A checkpoint is a dict of "format", "version", "crc32" and "payload". The payload is a pickle of a
dict with "facts" that must match, "envs", and the pool's "in_flight" and "ready". Loading is tried
out in every env before any is changed.

Version 2 added each env's "own_generators", "doubts", "sharing" and "unkept_calls". Its "data"
was the pickle of its layers, and became a dict that also holds its globals.
"""

from __future__ import annotations

import pickle
import zlib
from typing import Any

from shmvec._blocks.orders import Cancel
from shmvec._checkpoint import saving
from shmvec._checkpoint.orders import Restore, Save, SavedEnv
from shmvec._checkpoint.saving import stored_calls
from shmvec._engine.batch import Batch
from shmvec._engine.session import Session
from shmvec._memory.ring import ABSENT, DONE, TERMINATED, TRUNCATED
from shmvec._memory.serial import Serializer
from shmvec._protocol.messages import Call, derived_seed
from shmvec.errors import CheckpointError

_FORMAT, _VERSION = "shmvec-checkpoint", 2


def pack(facts: dict[str, Any], **content: Any) -> dict[str, Any]:
    payload = Serializer("cloudpickle").dump_result({"facts": facts, **content}, "the checkpoint")
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "crc32": zlib.crc32(payload),
        "payload": payload,
    }


def unpack(state: Any, facts: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise CheckpointError(f"this is not the state_dict() of a shmvec env: {state!r:.60}")
    if state.get("version") not in (1, _VERSION):
        version = state.get("version")
        raise CheckpointError(f"the checkpoint has version {version!r}; upgrade shmvec to load it")
    payload = state.get("payload")
    if not isinstance(payload, bytes) or zlib.crc32(payload) != state.get("crc32"):
        raise CheckpointError("the checkpoint is damaged: its checksum doesn't match")
    content: dict[str, Any] = _unpickle(payload, "the checkpoint")
    for name, own in facts.items():
        if (saved := content["facts"].get(name)) != own:
            raise CheckpointError(f"the checkpoint's {name} is {saved}, but this env's is {own}")
    return content


def _unpickle(data: bytes, what: str) -> Any:
    try:
        return stored_calls.StoredCallUnpickler(data).load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"{what} could not be unpickled ({cause})", cause=cause) from error


def _facts(session: Session) -> dict[str, Any]:
    if session.options.spare_envs:
        raise CheckpointError("checkpoints can't hold spare_envs")
    spec = session.results.ring.spec
    return {
        "kind": "envs",
        "number of envs": session.num_envs,
        "number of rows": spec.rows,
        "autoreset mode": session.settings.block.autoreset.value,
        "observation": [(x.path, x.shape, x.dtype) for x in spec.observation.leaves],
        "action": [(x.path, x.shape, x.dtype) for x in spec.action.leaves],
    }


def save(session: Session, pooled: bool, allow_new_episodes: bool) -> dict[str, Any]:
    facts, scheduler = _facts(session), session.scheduler
    scheduler.wait()
    envs = range(session.num_envs)
    slot = 0 if pooled else session.latest_observations()
    session.ask(Save())
    states = session.take_results(envs)
    for env, state in enumerate(states):
        if not state["was_reset"]:
            raise CheckpointError(f"reset env {env} before state_dict()", env_index=env)
        if state["obstacle"] is not None and not allow_new_episodes:
            hint = (
                "Give that layer state_dict() and load_state_dict(), or pass "
                "allow_new_episodes=True to have its episode start again."
            )
            message = f"env {env} can't be saved exactly: {state['obstacle']}. {hint}"
            raise CheckpointError(message, env_index=env, cause=state["obstacle"], hint=hint)
    _warn_of_doubts(session, states)
    _share_chunks(states)
    saved = [
        {"state": states[x], "rows": _rows(session, x, slot), **_entry(session, x)} for x in envs
    ]
    return pack(facts, envs=saved, in_flight=[*scheduler.in_flight], ready=[*scheduler.ready])


def _warn_of_doubts(session: Session, states: list[dict[str, Any]]) -> None:
    for env, state in enumerate(states):
        for doubt in state.get("doubts", ()):
            session.notices.give(doubt, f"env {env} may not resume exactly: {doubt}.")


def _share_chunks(states: list[dict[str, Any]]) -> None:
    """Make equal chunks one object, which the pickle then holds only once."""
    known: dict[bytes, bytes] = {}
    for data in filter(None, (state["data"] for state in states)):
        data["chunks"] = [known.setdefault(chunk, chunk) for chunk in data["chunks"]]


def _sharing(session: Session, env: int) -> range:
    """Return the envs that have the same globals as this one."""
    scheduler = session.scheduler
    if session.options.workers == 0:
        return range(session.num_envs)
    if session.ledger.descriptions[env].has_own_generators:
        return range(env, env + 1)
    return next(block for block in scheduler.blocks if env in block)


def _entry(session: Session, env: int) -> dict[str, Any]:
    history, serializer = session.ledger.histories[env], session.serializer
    return {
        "kept_calls": [(x.keep_as, x.call.pickled(serializer)) for x in history.kept_calls],
        "unkept_calls": history.unkept_calls,
        "kept_options": history.kept_options and history.kept_options.pickled(serializer),
        "seed": history.seed,
        "builds": history.builds,
        "sharing": _sharing(session, env),
    }


def _rows(session: Session, env: int, slot: int) -> list[dict[str, Any]]:
    """A result that the pool has yet to hand out is saved whole."""
    scheduler, results = session.scheduler, session.results
    ring, rows = results.ring, []
    for k in ring.spec.rows_of([env]):
        arrays = [array[k].copy() for array in ring.slots[slot]]
        mark = int(ring.marks[k])
        row = {
            "obs": ring.spec.observation.merge(arrays, next(iter(results.objects([k])), [])),
            "terminated": bool(mark & TERMINATED),
            "truncated": bool(mark & TRUNCATED),
            "absent": bool(mark & ABSENT),
        }
        if env in scheduler.ready:
            batch = Batch(results, [k], None, ring.rewards, bytes([mark]))
            row.update(reward=results.reward(k), info=batch.info(0), reset_info=batch.reset_info(0))
            if mark & DONE and session.settings.block.same_step:
                row["final"] = batch.final_observation(0)
        rows.append(row)
    return rows


def load(session: Session, state: Any, pooled: bool) -> Any:
    """Return the observations."""
    content, scheduler = unpack(state, _facts(session)), session.scheduler
    if content["in_flight"] and not pooled:
        raise CheckpointError("the checkpoint has results in flight, which only a pool can take")
    orders = {env: _order(session, env, saved) for env, saved in enumerate(content["envs"])}
    if (failure := scheduler.failure) is not None:
        scheduler.submit(Cancel())
    try:
        _try_out(session, content["envs"])
    except CheckpointError:
        scheduler.fail(failure)
        raise
    try:
        slot = 0 if pooled else session.slots.choose()
        restore = Restore(by_env=orders, slot=slot, cancels_earlier=True)
        obs = session.exchange(lambda _, x: scheduler.submit(x), restore, lambda x: x.obs, [])
        scheduler.put_back_ready(content["in_flight"], content["ready"])
    except KeyboardInterrupt:
        scheduler.fail(CheckpointError("load_state_dict() was interrupted"))
        raise
    _warn_of_doubts(session, [order.saved for order in orders.values()])
    return obs


def _order(session: Session, env: int, saved: dict[str, Any]) -> SavedEnv:
    def renew(data: bytes, what: str) -> Any:
        """The new pickle names this program's modules and classes."""
        return session.seal(_unpickle(data, what), what, env, "reset")

    options = saved["kept_options"]
    return SavedEnv(
        saved=saved["state"],
        rows=session.seal(saved["rows"], "the saved observation", env, "reset"),
        kept_calls=tuple(Call(renew(x, "a kept call"), name) for name, x in saved["kept_calls"]),
        unkept_calls=saved.get("unkept_calls", ()),
        kept_options=options and renew(options, "the kept reset options"),
        seed=saved["seed"],
        builds=saved["builds"],
        shares_generators_with=_first_sharer(saved["state"]),
        new_seed=derived_seed(
            saved["seed"], saved["builds"], zlib.crc32(pickle.dumps(saved["state"]))
        ),
    )


def _first_sharer(state: dict[str, Any]) -> int | None:
    """Envs that drew from one stream go on doing so, even where each has a scope now."""
    shared = state["generators"]
    is_shared = shared and shared["in_use"] and state.get("own_generators") is None
    return state["block"][0] if is_shared and len(state["block"]) > 1 else None


def _try_out(session: Session, entries: list[dict[str, Any]]) -> None:
    trials = []
    for env, saved in enumerate(entries):
        if (envs := _must_share(session, env, saved["state"])) is not None:
            raise CheckpointError(
                f"env {env} or a policy beside it drew from np.random or random, so exactly envs "
                f"{envs[0]} to {envs[-1]} must share those again. Pass the same `workers`.",
                env_index=env,
            )
        # An env that has globals of its own now loses nothing by taking those that it shared.
        now = _sharing(session, env)
        is_regrouped = saved.get("sharing") != now and not _was_packed_by_count(session, env, saved)
        trials.append((env, (saving.objection, saved["state"], is_regrouped)))
    for env, objection in enumerate(session.call(trials)):
        if objection is not None:
            raise CheckpointError(f"env {env} can't be loaded: {objection}", env_index=env)


def _was_packed_by_count(session: Session, env: int, saved: dict[str, Any]) -> bool:
    block = next(x for x in session.scheduler.blocks if env in x)
    return session.settings.block.is_counted and saved.get("sharing") == block


def _must_share(session: Session, env: int, saved: dict[str, Any]) -> range | None:
    """Return the envs that shared this one's global generators, if that matters and has changed."""
    scheduler, alone = session.scheduler, range(env, env + 1)
    block = None if session.options.workers == 0 else next(x for x in scheduler.blocks if env in x)
    now = session.ledger.descriptions[env]
    own, shared = saved.get("own_generators"), saved["generators"]
    if own and own["in_use"] and not now.has_own_generators and block != alone:
        return alone
    if not (shared and shared["in_use"]):
        return None
    if saved["block"] == alone and now.has_own_generators:
        return None
    return saved["block"] if saved["block"] != block else None
