"""Saving envs, and loading them into others. Loading is tried out in all before any is changed."""

from __future__ import annotations

import contextlib
import pickle
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from shmvec._checkpoint.orders import Fetch, Restore, Save, SavedEnv, Trial, TryOut
from shmvec._engine.batch import Batch
from shmvec._engine.session import Session
from shmvec._formats.checkpoint import pack, sources, unpack, unpickle
from shmvec._formats.entries import Entry, EnvState, KeptCall, Layers, Row
from shmvec._saving.atari import INCOMPLETE
from shmvec._saving.envs import SHARED_GENERATORS
from shmvec._saving.inventory import Place
from shmvec._types import Namespace, StateDict
from shmvec._wire.jobs import Order
from shmvec._wire.messages import Call, derived_seed
from shmvec._wire.ring import ABSENT, DONE, TERMINATED, TRUNCATED
from shmvec._wire.serial import Parcel
from shmvec._worker.orders import Cancel
from shmvec.errors import CheckpointError, EnvTimeoutError, SerializationError, WorkerDiedError

_CALL_FIELDS = "keep_as", "after_reset", "number", "label", "has_gaps"


def _facts(session: Session) -> dict[str, object]:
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


def _ask(session: Session, order: Order, envs: Sequence[int]) -> list[Any]:
    session.ask(order.replace(envs=list(dict.fromkeys(envs))))
    return session.take_results(envs)


def _refuse_in_flight(session: Session, envs: Sequence[int]) -> None:
    for env in envs:
        if env in session.scheduler.in_flight:
            raise CheckpointError(f"env {env} is in flight: recv() it first", env_index=env)


def save(
    session: Session, chosen: Sequence[int] | None, pooled: bool, allow_new_episodes: bool
) -> tuple[StateDict, str | None]:
    """Return the checkpoint, and the first reason why an env has to begin a new episode."""
    facts, scheduler = _facts(session), session.scheduler
    envs = range(session.num_envs) if chosen is None else chosen
    _refuse_in_flight(session, chosen or ())
    scheduler.wait()
    states, tables = _states(session, envs, is_whole=chosen is None)
    for env, state in zip(envs, states, strict=True):
        if not state["was_reset"]:
            raise CheckpointError(f"reset env {env} before state_dict()", env_index=env)
        if state["obstacle"] == INCOMPLETE and chosen is None and not allow_new_episodes:
            # No user could mend this, and a script may run every Atari game in turn.
            notice = f"env {env} will begin a new episode when it is loaded: {INCOMPLETE}."
            session.notices.give(INCOMPLETE, notice)
        elif state["obstacle"] is not None and not allow_new_episodes:
            hint = (
                "Give that layer state_dict() and load_state_dict(), or pass "
                "allow_new_episodes=True to have its episode start again."
            )
            message = f"env {env} can't be saved exactly: {state['obstacle']}. {hint}"
            raise CheckpointError(message, env_index=env, cause=state["obstacle"], hint=hint)
        _warn_of_doubts(session, env, state)
    slot = 0 if pooled else session.latest_observations()
    saved = [_entry(session, env, state, slot) for env, state in zip(envs, states, strict=True)]
    queues = {"in_flight": [*scheduler.in_flight], "ready": [*scheduler.ready]}
    checkpoint = pack(facts, envs=saved, tables=tables, is_whole=chosen is None, **queues)
    return checkpoint, next(filter(None, (x["obstacle"] for x in states)), None)


def _states(
    session: Session, envs: Sequence[int], *, is_whole: bool
) -> tuple[list[EnvState], dict[str, bytes]]:
    """Return each env's state, and their large arrays. What is alike in several is held once."""
    while True:
        try:
            states = _ask(session, Save(is_whole=is_whole), envs)
            if (tables := _tables(session, envs, states)) is not None:
                break
        except (WorkerDiedError, EnvTimeoutError):
            if not session.options.restarts or session.scheduler.failure is not None:
                raise  # Otherwise the envs have been restarted, and are saved as they are now.
    known: dict[bytes, bytes] = {}
    for data in map(_data_of, states):
        data["chunks"] = [known.setdefault(piece, piece) for piece in data["chunks"]]
    return states, tables


def _data_of(state: EnvState) -> Layers:
    data = state["data"] or state["wrappers"]
    assert data is not None
    return data


def _tables(
    session: Session, envs: Sequence[int], states: list[EnvState]
) -> dict[str, bytes] | None:
    """Fetch each chunk from one env that has it. Return None if that env has been restarted."""
    names = (_data_of(state)["tables"] for state in states)
    owners = {name: env for env, own in zip(envs, names, strict=True) for name in own}
    tables: dict[str, bytes] = {}
    if owners:
        wanted: dict[int, list[str]] = {env: [] for env in envs}
        for name, env in owners.items():
            wanted[env].append(name)
        for chunks in _ask(session, Fetch(by_env=wanted), list(wanted)):
            tables.update(chunks)
    return tables if len(tables) == len(owners) else None


def _warn_of_doubts(session: Session, env: int, state: EnvState) -> None:
    for doubt in state["doubts"]:
        session.notices.give(doubt, f"env {env} may not resume exactly: {doubt}.")


def _sharing(session: Session, env: int) -> range:
    """Return the envs that have the same globals as this one."""
    scheduler = session.scheduler
    if session.options.workers == 0:
        return range(session.num_envs)
    if session.ledger.descriptions[env].has_own_generators:
        return range(env, env + 1)
    return next(block for block in scheduler.blocks if env in block)


def _calls_of(session: Session, env: int) -> list[KeptCall]:
    calls = []
    for call in session.ledger.histories[env].kept_calls:
        # With workers=0, a call that was kept unasked may hold what can't be pickled.
        with contextlib.suppress(*[SerializationError] * bool(call.number)):
            fields = {name: getattr(call, name) for name in _CALL_FIELDS}
            calls.append((call.call.pickled(session.serializer), fields))
    return calls


def save_calls(session: Session) -> list[list[KeptCall]]:
    """Return only the kept calls, for envs that have no checkpoint at this time."""
    return [_calls_of(session, env) for env in range(session.num_envs)]


def load_calls(session: Session, saved: list[list[KeptCall]]) -> None:
    """Make those of the calls that the script hasn't made itself in this run."""
    for env, calls in zip(range(session.num_envs), saved, strict=False):
        made = {x.keep_as for x in session.ledger.histories[env].kept_calls if x.label}
        for data, fields in calls:
            if fields["keep_as"] not in made:
                name = None if fields["label"] else fields["keep_as"]
                session.call([(env, unpickle(data, "a kept call"))], name)


def _entry(session: Session, env: int, state: EnvState, slot: int) -> Entry:
    history, serializer = session.ledger.histories[env], session.serializer
    return {
        "state": state,
        "rows": _rows(session, env, slot),
        "kept_calls": _calls_of(session, env),
        "kept_options": history.kept_options.pickled(serializer) if history.kept_options else None,
        "seed": history.seed,
        "builds": history.builds,
        "sharing": _sharing(session, env),
    }


def _rows(session: Session, env: int, slot: int) -> list[Row]:
    """A result that the pool has yet to hand out is saved whole."""
    scheduler, results = session.scheduler, session.results
    ring, rows = results.ring, []
    for k in ring.spec.rows_of([env]):
        arrays = [array[k].copy() for array in ring.slots[slot]]
        mark = int(ring.marks[k])
        row: Row = {
            "obs": ring.spec.observation.merge(arrays, next(iter(results.objects([k])), [])),
            "terminated": bool(mark & TERMINATED),
            "truncated": bool(mark & TRUNCATED),
            "absent": bool(mark & ABSENT),
        }
        if env in scheduler.ready:
            batch = Batch(results, [k], None, ring.rewards, bytes([mark]))
            row["reward"] = results.reward(k)
            row["info"] = batch.info(0)
            row["reset_info"] = batch.reset_info(0)
            if mark & DONE and session.settings.block.same_step:
                row["final"] = batch.final_observation(0)
        rows.append(row)
    return rows


def load(
    session: Session,
    state: object,
    chosen: Sequence[int] | None,
    pooled: bool,
    own_settings: Mapping[int, list[Place]] | None = None,
) -> Any:
    """Return the observations of all envs. `own_settings` is by env, as in a `Trial`."""
    content = unpack(state, _facts(session), is_for_all=chosen is None)
    scheduler, is_whole = session.scheduler, content["is_whole"]
    envs = range(session.num_envs) if chosen is None else chosen
    entries = {env: content["envs"][n] for env, n in sources(len(content["envs"]), envs).items()}
    is_for_all = len(entries) == session.num_envs
    if is_whole and content["in_flight"] and not pooled:
        raise CheckpointError("the checkpoint has results in flight, which only a pool can take")
    if not is_whole:
        _check_copying(session, entries)
    first_of = {id(entry): env for env, entry in reversed(entries.items())}
    shared = {key: _order(session, env, entries[env]) for key, env in first_of.items()}
    failure = scheduler.failure if is_for_all else None
    if failure is not None:
        scheduler.submit(Cancel())
    try:
        _try_out(session, entries, content, own_settings or {})
    except CheckpointError:
        scheduler.fail(failure)
        raise
    try:
        if not is_for_all:
            scheduler.wait()
        restore = Restore(
            envs=list(entries) if pooled and not is_for_all else None,
            by_env={env: shared[id(entry)] for env, entry in entries.items()},
            slot=0 if pooled else session.slots.choose(),
            cancels_earlier=is_for_all,
        )
        obs = session.exchange(lambda _, x: scheduler.submit(x), restore, lambda x: x.obs, [])
        if is_whole:
            scheduler.put_back_ready(content["in_flight"], content["ready"])
    except KeyboardInterrupt:
        scheduler.fail(CheckpointError("load_state_dict() was interrupted"))
        raise
    for env, entry in entries.items():
        _warn_of_doubts(session, env, entry["state"])
    return obs


def _check_copying(session: Session, entries: dict[int, Entry]) -> None:
    """Refuse to load some of the envs, or to move a state, if that would reach other envs."""
    _refuse_in_flight(session, list(entries))
    if len(entries) < session.num_envs and not session.scheduler.has_started():
        raise CheckpointError("reset the envs before you load only some of them")
    copies: dict[tuple[int, bool], Entry] = {}
    for env, entry in entries.items():
        state = entry["state"]
        generators = state["own_generators"] or state["generators"]
        draws = SHARED_GENERATORS in state["doubts"] or (generators and generators["in_use"])
        is_shared = len(_sharing(session, env)) > 1
        if draws and (is_shared or not generators or session.options.workers == 0):
            raise CheckpointError(
                f"env {env} can't be loaded by itself: it draws from np.random or random, which it "
                'shares with others. Pass workers="per_env".',
                env_index=env,
            )
        # Nothing may reach the generators of a rollout's policy, or those of other envs.
        own: EnvState = {
            **state,
            "block": None,
            "generators": None,
            "own_generators": None if is_shared else generators,
        }
        entries[env] = copies.setdefault((id(entry), is_shared), {**entry, "state": own})


def _order(session: Session, env: int, saved: Entry) -> SavedEnv:
    def renew(data: bytes, what: str) -> Parcel:
        """The new pickle names this program's modules and classes."""
        return session.seal(unpickle(data, what), what, env, "reset")

    options, state = saved["kept_options"], saved["state"]
    calls = (Call(renew(x, "a kept call"), **fields) for x, fields in saved["kept_calls"])
    moment = zlib.crc32(pickle.dumps(saved["rows"])), state["episode_length"]
    return SavedEnv(
        rows=session.seal(saved["rows"], "the saved observation", env, "reset"),
        kept_calls=tuple(calls),
        kept_options=renew(options, "the kept reset options") if options else None,
        seed=saved["seed"],
        builds=saved["builds"],
        shares_generators_with=_first_sharer(state),
        new_seed=derived_seed(saved["seed"], saved["builds"], *map(abs, moment)),
    )


def _first_sharer(state: EnvState) -> int | None:
    """Envs that drew from one stream go on doing so, even where each has a scope now."""
    shared, block = state["generators"], state["block"]
    is_shared = shared and shared["in_use"] and state["own_generators"] is None
    return block[0] if is_shared and block and len(block) > 1 else None


def _try_out(
    session: Session,
    entries: dict[int, Entry],
    content: Namespace,
    own_settings: Mapping[int, list[Place]],
) -> None:
    trials = {}
    for env, saved in entries.items():
        if content["is_whole"] and (envs := _must_share(session, env, saved["state"])) is not None:
            raise CheckpointError(
                f"env {env} or a policy beside it drew from np.random or random, so exactly envs "
                f"{envs[0]} to {envs[-1]} must share those again. Pass the same `workers`.",
                env_index=env,
            )
        now = _sharing(session, env)
        if content["is_whole"]:
            may_change = saved["sharing"] == now or _was_packed_by_count(session, env, saved)
        else:
            may_change = len(now) == 1 and session.options.workers != 0
        trials[env] = Trial(saved["state"], {}, may_change, own_settings.get(env, []))
    while trials:
        answers = zip(
            trials.items(), _ask(session, TryOut(by_env=trials), list(trials)), strict=True
        )
        trials = {}
        for (env, trial), answer in answers:
            if isinstance(answer, str):
                raise CheckpointError(f"env {env} can't be loaded: {answer}", env_index=env)
            if answer is not None:
                missing = {name: content["tables"][name] for name in answer}
                trials[env] = trial._replace(chunks=trial.chunks | missing)


def _was_packed_by_count(session: Session, env: int, saved: Entry) -> bool:
    """An env that has globals of its own now loses nothing by taking those that it shared."""
    block = next(x for x in session.scheduler.blocks if env in x)
    return session.settings.block.is_counted and saved["sharing"] == block


def _must_share(session: Session, env: int, saved: EnvState) -> range | None:
    """Return the envs that shared this one's global generators, if that matters and has changed."""
    scheduler, alone = session.scheduler, range(env, env + 1)
    block = None if session.options.workers == 0 else next(x for x in scheduler.blocks if env in x)
    now = session.ledger.descriptions[env]
    own, shared = saved["own_generators"], saved["generators"]
    if own and own["in_use"] and not now.has_own_generators and block != alone:
        return alone
    if not (shared and shared["in_use"]):
        return None
    if saved["block"] == alone and now.has_own_generators:
        return None
    return saved["block"] if saved["block"] != block else None
