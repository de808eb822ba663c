"""The orders that save and restore an env: its state, what its next step is, and its rows.

Saving is `Save`, and then `Fetch` for the large arrays that the trainer hasn't got from another
env. Loading is `TryOut`, which changes nothing, and then `Restore`.
"""

from __future__ import annotations

import dataclasses
import pickle
import sys
from collections.abc import Callable
from typing import NamedTuple

from shmvec._formats.entries import EnvState, Generators, Row
from shmvec._isolation.scopes import Scope
from shmvec._saving import envs, pickling, settings
from shmvec._saving.inventory import Place
from shmvec._saving.tables import Chunks
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Order
from shmvec._wire.messages import Build, Call, History
from shmvec._wire.ring import ABSENT, TERMINATED, TRUNCATED
from shmvec._wire.serial import Parcel, Sealed
from shmvec._worker import rebuilding
from shmvec._worker.block import Block
from shmvec._worker.env import HostedEnv, State
from shmvec._worker.output import Output


class _Question(Order):
    phase = Phase.CALL
    has_answers = True

    def run_in(self, block: Block, env: HostedEnv) -> None:
        answer = self.answer(block, env)
        block.reply.answers[env.index] = block.serializer.dump_result(answer, "its state")

    def answer(self, block: Block, env: HostedEnv) -> object:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Save(_Question):
    """Each env answers with its part of a checkpoint."""

    is_whole: bool
    """Whether all envs are saved. If not, the generators of a rollout's policy are left out."""

    def answer(self, block: Block, env: HostedEnv) -> object:
        policy_scope = block.sharing.policy_scope
        is_apart = env.scope is not policy_scope
        for_policy = _generators(policy_scope) if self.is_whole or not is_apart else None
        own_generators = _generators(env.scope) if is_apart else None
        block.sharing.enter(env.index)
        saved, obstacle = envs.save_or_wrappers(env.own, is_playing=env.build is None)
        is_exact = env.build is None and obstacle is None
        env.checkpoint = saved.chunks or None
        draws_unsaved = saved.draws and env.scope is None and pickling.TRAINING.get(None) is None
        return EnvState(
            layers=envs.describe(env.own),
            data=saved.data if is_exact else None,
            wrappers=None if is_exact else saved.data,
            obstacle=obstacle,
            doubts=saved.doubts + [envs.SHARED_GENERATORS] * draws_unsaved,
            python=saved.python,
            has_own_stream=saved.has_own_stream,
            seed=env.build.seed if env.build else None,
            was_reset=env.build is None or env.build.ending is not None,
            reset_due=env.state is State.RESET_DUE,
            episode_length=block.counters.episode_length(env.k),
            block=block.indices,
            generators=for_policy,
            own_generators=own_generators,
        )


def _generators(scope: Scope | None) -> Generators | None:
    """This leaves the scope current."""
    if scope is None:
        return None
    scope.enter()
    return scope.seeding.get_state()


class Fetch(_Question):
    """`by_env` names the chunks that each env is to send. It lets go of all the others."""

    def answer(self, block: Block, env: HostedEnv) -> object:
        chunks, env.checkpoint = env.checkpoint or {}, None
        return {name: bytes(chunks[name]) for name in self.by_env[env.index] if name in chunks}


class Trial(NamedTuple):
    saved: EnvState
    chunks: Chunks
    may_change_globals: bool
    """This is False if the env shares its globals with other envs than the state's."""
    own_settings: list[Place]
    """The slots that are to keep the values which this program has given them."""


class _Tried(NamedTuple):
    """What `TryOut` leaves for `Restore`."""

    trial: Trial
    loading: envs.Loading
    put_back_settings: Callable[[], None] | None


class TryOut(_Question):
    """`by_env` has a `Trial`. The answer is None, an objection, or a list of missing chunks."""

    def answer(self, block: Block, env: HostedEnv) -> object:
        trial: Trial = self.by_env[env.index]
        saved, env.checkpoint = trial.saved, None
        if (objection := envs.other_layers(env.own, saved["layers"])) is not None:
            return objection
        if saved["python"] not in (None, sys.version_info[:2]):
            return "it holds a function, which runs only on Python {}.{}".format(*saved["python"])
        try:
            loading = envs.Loading(env.own, saved["data"] or saved["wrappers"], trial.chunks)
        except envs.MissingChunks as error:
            return error.args[0]
        except Exception as error:
            return f"its state can't be unpickled ({type(error).__name__}: {error})"
        if loading.changes_globals and not trial.may_change_globals:
            return (
                "it keeps state in globals or class attributes, which other envs would now share, "
                "or no longer share. Pass the same `workers`, and load all envs"
            )
        put_back = settings.hold(env.own, trial.own_settings) if trial.own_settings else None
        env.checkpoint = _Tried(trial, loading, put_back)
        return loading.objection()


@dataclasses.dataclass(frozen=True)
class SavedEnv:
    rows: Parcel
    kept_calls: tuple[Call, ...]
    kept_options: Parcel | None
    seed: int | None
    builds: int
    new_seed: int
    """It is used if the env couldn't be saved, and has to start again."""
    shares_generators_with: int | None = None
    """The first of the envs that had one state of the global generators, if this was among them."""


class Restore(Order):
    """It takes the place of a reset. An env that has no `SavedEnv` in `by_env` is left alone."""

    phase = Phase.RESET

    def run_in(self, block: Block, env: HostedEnv) -> None:
        if env.index in self.by_env:
            _restore(block, env, self.by_env[env.index], self.slot)
        else:
            block.store_latest(env, self.slot)

    def remember(self, env: int, history: History) -> History:
        saved: SavedEnv = self.by_env[env]
        return history._replace(
            kept_calls=saved.kept_calls,
            kept_options=saved.kept_options,
            seed=saved.seed,
            builds=saved.builds,
            was_reset=True,
        )


def _restore(block: Block, env: HostedEnv, order: SavedEnv, slot: int) -> None:
    if not isinstance(env.checkpoint, _Tried):
        raise RuntimeError("this env was restarted in the middle of load_state_dict()")
    (trial, loading, put_back_settings), env.checkpoint = env.checkpoint, None
    saved, rows = trial.saved, order.rows.open("the saved observation")
    _repeat_calls(block, env, order, has_state=saved["data"] is not None)
    for doubt in loading.apply():
        block.reply.notices[doubt] = f"env {env.index} was loaded, but {doubt}."
    if put_back_settings is not None:
        put_back_settings()
    if put_back_settings is not None and order.kept_calls:  # They have the old settings.
        env.lasting.keep_snapshot()
    env.options = order.kept_options
    env.resets_plainly = env.has_episode = False
    env.build = None if saved["data"] is not None else _lost_episode(saved, order, rows)
    if env.recorder is not None and env.build is None:
        loading_call = envs.load, saved["data"], trial.chunks
        env.recorder.begin_with(Call(Sealed(pickle.dumps(loading_call))))
    _restore_generators(block, env, saved)
    first = order.shares_generators_with
    if first is not None and env.scope and (shared := block.envs[first].scope):
        env.scope.share_generators(shared)
    state = State.PLAYING if env.build is None else State.ENDING_DUE
    block.set_state(env, State.RESET_DUE if saved["reset_due"] else state)
    # A policy's `starts` comes from this count.
    block.counters.episode_began[env.k] = block.counters.steps(env.k) - saved["episode_length"]
    env.latest = [row["obs"] for row in rows] if block.spec.batched else rows[0]["obs"]
    for k, row in enumerate(rows, env.k * len(rows)):
        _store(block.out, k, row, slot)


def _repeat_calls(block: Block, env: HostedEnv, order: SavedEnv, *, has_state: bool) -> None:
    """A state has what calls have set. Only those that the user has kept are made all the same."""
    made = {x.keep_as for x in env.lasting.calls if x.label}
    due = [x for x in order.kept_calls if not x.number or not (has_state or x.keep_as in made)]
    if due and env.build is not None:  # They may expect an env in mid-episode.
        rebuilding.reset_with_derived_seed(env.own.reset, order.new_seed, block.reply.notices)
    for call in due:
        with rebuilding.tolerating(call, env.index, block.reply.notices):
            function, *arguments = call.call.open("a kept call")
            block.sharing.admit(arguments, env.own)
            function(env.own, *arguments)
    env.lasting.calls = order.kept_calls


def _restore_generators(block: Block, env: HostedEnv, saved: EnvState) -> None:
    """If the env and the policy have one scope now, it gets the state that the env was using."""
    states = {
        block.sharing.policy_scope: saved["generators"],
        env.scope: saved["own_generators"] or saved["generators"],
    }
    for scope, generators in states.items():
        if scope is not None and generators is not None:
            scope.enter()
            scope.seeding.set_state(generators)


def _lost_episode(saved: EnvState, order: SavedEnv, rows: list[Row]) -> Build:
    info = {"failure": "The checkpoint did not hold this episode."}
    ending = Parcel([(row["obs"], 0.0, False, True, info) for row in rows])
    seed = order.new_seed if saved["seed"] is None else saved["seed"]
    return Build(None, seed=None if saved["has_own_stream"] else seed, ending=ending)


def _store(out: Output, k: int, row: Row, slot: int) -> None:
    out.marks[k] = (
        TERMINATED * row["terminated"] | TRUNCATED * row["truncated"] | ABSENT * row["absent"]
    )
    out.writers[slot](k, row["obs"])
    out.odd_reward(k, row.get("reward", 0.0))
    out.info(k, row.get("info"))
    out.reset_info(k, row.get("reset_info"))
    if "final" in row:
        out.marks[k] |= out.final_observation(k, row["final"])
