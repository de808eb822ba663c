"""One stage of a training, in one program.

A resumed stage starts as it did the first time: the envs are reset, and the callbacks'
`on_training_start` sees the untrained model. The changes are loaded just before the first rollout.
Saves come between an update and the next rollout, where nothing is half done.
"""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import secrets
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn

from shmvec._engine import warn
from shmvec._formats.migration import TrainingOfVersion1
from shmvec._isolation import generators
from shmvec._saving import contents
from shmvec._saving.tables import Chunks
from shmvec._types import Arguments, Function, Keywords, Namespace
from shmvec.sb3._lookahead import Lookahead, LooksAhead
from shmvec.sb3._on_policy import WorkerRollouts
from shmvec.sb3._resuming import facts, logs, state
from shmvec.sb3._resuming.file import Stage, TrainingFile
from shmvec.sb3._resuming.signals import Signals
from shmvec.sb3._resuming.state import UNFINISHED, Keepers, Moment
from shmvec.sb3._wrapped import chain

_SIGNALS_SPREAD = (
    0.2  # A simulator may get a scheduler's signal so many seconds before the trainer.
)


@dataclasses.dataclass
class Job:
    """The arguments of one call of `learn_or_resume`."""

    model: Any
    total: float
    file: TrainingFile
    every: float
    keywords: Keywords
    signals: Signals


@dataclasses.dataclass
class _Progress:
    """What this program has done with a model."""

    stages: dict[Path, list[Stage]] = dataclasses.field(default_factory=dict)
    """For each file, the stages that the model has been trained through or has loaded."""
    obstacle: str | None = None
    """Why the envs have to begin new episodes before training goes on."""
    notes: list[str] = dataclasses.field(default_factory=list)


_progress: weakref.WeakKeyDictionary[BaseAlgorithm, _Progress] = weakref.WeakKeyDictionary()


def catch_up(job: Job) -> Run | None:
    """Load the finished stages that the call covers. Return the run that is left, if any."""
    stages = job.file.read_stages(job.total)
    if (unfinished := vars(job.model).pop(UNFINISHED, None)) is not None:
        stages = unfinished.end_early(job.file, stages)
    passed = _passed(job, stages)
    for stage in stages[len(passed) :]:
        if _covers(passed, job.total):
            return None
        if job.total < min(stage.total, stage.steps):
            raise job.file.foreign(f"it is at step {stage.steps}, and has no save of {job.total}")
        run = Run(job, passed, stage)
        if not stage.is_over:
            return run
        run.load_end()
        passed = [*passed, stage]
    return None if _covers(passed, job.total) else Run(job, passed, None)


def _covers(passed: list[Stage], total: float) -> bool:
    return bool(passed) and total <= max(passed[-1].total, passed[-1].steps)


def _passed(job: Job, stages: list[Stage]) -> list[Stage]:
    """Return the stages behind the model. Loading those would undo the script's later work."""
    known = _progress.setdefault(job.model, _Progress()).stages.get(job.file.path, [])
    if known and [x.id for x in known] == [x.id for x in stages[: len(known)]]:
        return known
    prints = [x.fingerprint for x in stages]
    own = facts.fingerprint_of(job.model)
    return stages[: prints.index(own) + 1] if own in prints else []


class _Cut(Exception):
    """It leaves `learn` without `on_training_end`, which belongs to the run that finishes."""


class Run:
    def __init__(self, job: Job, passed: list[Stage], stage: Stage | None) -> None:
        """`stage` is the record to load, if there is one."""
        self._job = job
        self._model = model = job.model
        self._passed = passed
        self._to_load = self._latest = stage
        self._facts = facts.facts_of(model)
        if stage is not None and (cause := facts.difference(self._facts, stage.facts)):
            raise job.file.foreign(cause)
        self._progress = _progress[model]
        self._callback = job.keywords.get("callback")
        self._log_name = job.keywords.get("tb_log_name")
        self._resets = not passed and job.keywords.get("reset_num_timesteps", True)
        self._steps_before = passed[-1].steps if passed else 0
        with job.file.loading() if stage else contextlib.nullcontext():
            self._keepers = Keepers(model, self._callback, stage.shared if stage else None)
        self._old = None
        if stage is not None and stage.version == 1:
            self._old = TrainingOfVersion1(model, self._callback, chain(model.env))
        self._ahead = Lookahead(must_hold=self._is_due)
        self._before_callbacks: Moment | None = None
        self._before_rollouts: Moment | None = None
        self._rollouts = 0
        self._due_at = 0.0  # The first save comes early, so that any trouble with it does too.
        self._is_training = False

    def __reduce__(self) -> tuple[object, ...]:
        """A model that was cut holds its run, but a copy of the model or its file doesn't."""
        return type(None), ()

    def load_end(self) -> None:
        """Leave the program as the finished stage did, without running any callback."""
        model, stage = self._model, self._to_load
        assert stage is not None
        with logs.going_on(model, stage.logger, self._log_name, writes=False):
            left = stage.total - self._steps_before
            model._setup_learn(left, None, reset_num_timesteps=self._resets)
            self._load(Moment(model, self._callback, self._keepers))
        self._progress.stages[self._job.file.path] = [*self._passed, stage]

    def train(self) -> bool:
        job, model = self._job, self._model
        record = next((x.logger for x in [self._to_load, *self._passed[-1:]] if x), None)
        keywords = {**job.keywords, "reset_num_timesteps": self._resets}
        try:
            with logs.going_on(model, record, self._log_name, writes=True), self._hooked():
                model.learn(job.total - self._steps_before, **keywords)
            self._save_end(job.total)
        except _Cut:
            return False
        except Exception as error:
            if not self._was_signalled():
                raise
            saved = f"from step {self._latest.steps}" if self._latest else "from the start"
            warn(
                f"the signal has also ended something that the training needs, so it could not be "
                f"saved ({error!r:.300}). The next run goes on {saved}."
            )
            return False
        finally:
            if self._is_training:
                vars(model)[UNFINISHED] = self
        return True

    def _was_signalled(self) -> bool:
        if self._is_training and not self._job.signals.received:
            time.sleep(_SIGNALS_SPREAD)
        return self._is_training and bool(self._job.signals.received)

    def end_early(self, file: TrainingFile, stages: list[Stage]) -> list[Stage]:
        """The script goes on with a model that was cut. Close its stage, and return the stages."""
        if file.path != self._job.file.path or (self._latest is not None and not stages):
            return stages
        if [x.id for x in stages] != [x.id for x in (*self._passed, self._latest) if x]:
            raise file.foreign("another job has written it since this model was cut short")
        self._save_end(self._steps(), has_failed=True)
        return self._progress.stages[file.path]

    # Inside `learn`.

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        model = self._model
        collect, init_callback = model.collect_rollouts, model._init_callback
        excluded = model._excluded_save_params
        hooks: Namespace = {
            "collect_rollouts": lambda *args, **kwargs: self._collect(collect, args, kwargs),
            "_init_callback": lambda *args, **kwargs: self._begin(init_callback, args, kwargs),
            "_excluded_save_params": lambda: [*excluded(), *hooks],
        }
        if isinstance(model, LooksAhead):
            hooks["_lookahead"] = self._ahead
        with _overriding(model, hooks), contextlib.ExitStack() as self._skipping:
            yield

    def _begin(self, init_callback: Function, args: Arguments, kwargs: Keywords) -> object:
        self._first_step = self._model.num_timesteps
        self._before_callbacks = Moment(self._model, self._callback, self._keepers)
        for keeper in self._keepers.values():
            keeper.note_changes()
        if self._to_load is not None:
            self._skipping.enter_context(logs.undoing_writes())
        self._whole_callback = init_callback(*args, **kwargs)
        return self._whole_callback

    def _collect(self, collect: Function, args: Arguments, kwargs: Keywords) -> object:
        model, is_off_policy = self._model, isinstance(self._model, OffPolicyAlgorithm)
        if self._before_rollouts is None:
            self._first_locals = set(self._whole_callback.locals)
            self._before_rollouts = Moment(
                model, self._callback, self._keepers, self._before_callbacks
            )
            if self._to_load is not None:
                nothing = dict.fromkeys(["train", "dump_logs"], lambda *_, **__: None)
                self._skipping.enter_context(_overriding(model, nothing))
        if self._to_load is not None and self._rollouts < self._to_load.rollouts:
            self._rollouts += 1  # `learn` counts its rounds in a local variable, and logs that.
            return True
        if not self._is_training:
            self._take_up()
            if self._steps() >= self._job.total:
                return RolloutReturn(0, 0, continue_training=False) if is_off_policy else False
        elif self._is_due() and not self._ahead.is_sent:
            self._save_midway()
        self._rollouts += not is_off_policy
        return collect(*args, **kwargs)

    def _take_up(self) -> None:
        self._skipping.close()
        progress = self._progress
        if (stage := self._to_load) is not None:
            assert self._before_rollouts is not None
            loaded = self._load(self._before_rollouts)
            self._ahead.plan = loaded["plan"]
            self._whole_callback.update_locals(loaded["locals"])
            self._model._num_timesteps_at_start = self._model.num_timesteps  # It is for the speed.
            logs.drop_later_events(stage.logger)
            for bar in self._progress_bars():
                bar.update(self._steps() - self._steps_before)
        if progress.obstacle is not None and (stage is not None or not self._resets):
            state.begin_new_episodes(self._model)
            if not isinstance(self._model, WorkerRollouts):  # Its plan is for the old episodes.
                self._ahead.plan = None
            progress.notes.append(
                f"the envs begin new episodes, as they could not be saved: {progress.obstacle}. "
                "Everything else goes on where it was."
            )
        progress.obstacle = None
        while progress.notes:
            warn(progress.notes.pop(0))
        self._is_training = True

    def _progress_bars(self) -> list[Any]:
        every = state.callbacks_in(self._whole_callback)
        return [x.pbar for x in every if isinstance(x, ProgressBarCallback)]

    def _load(self, moment: Moment) -> Namespace:
        stage, self._to_load = self._to_load, None
        assert stage is not None
        with self._job.file.loading() as read:
            if self._old is not None:
                loaded = self._old.load(
                    read, lambda own, saved: contents.write(own, contents.read(saved))
                )
            else:
                saved = pickle.loads(read(f"{stage.id}.pkl"))
                loaded = moment.load(saved, lambda name: read(f"tables/{name}"))
        generators.set_states(loaded["generators"])
        self._progress.obstacle, self._progress.notes = loaded["obstacle"], loaded["notes"]
        return loaded

    # Saving.

    def _steps(self) -> int:
        return int(self._steps_before + self._model.num_timesteps - self._first_step)

    def _is_due(self) -> bool:
        return bool(self._job.signals.received) or time.monotonic() >= self._due_at

    def _save_midway(self) -> None:
        assert self._before_rollouts is not None
        is_cut = bool(self._job.signals.received)
        variables = state.data_in_locals(self._whole_callback, self._first_locals)
        saved = self._before_rollouts.save({"plan": self._ahead.plan, "locals": variables})
        try:
            self._write(saved, self._job.total, is_over=False)
        except OSError as error:
            if is_cut:
                self._job.signals.received.clear()  # So this is not taken for the signal's doing.
                raise
            warn(
                f"the training goes on, but could not be saved to {self._job.file.path}: {error}. "
                "An earlier save there is still good."
            )
        self._due_at = time.monotonic() + self._job.every
        if is_cut:
            for bar in self._progress_bars():
                bar.close()
            raise _Cut

    def _save_end(self, total: float, *, has_failed: bool = False) -> None:
        assert self._before_callbacks is not None
        self._write(self._before_callbacks.save({}, has_failed=has_failed), total, is_over=True)
        assert self._latest is not None
        self._progress.stages[self._job.file.path] = [*self._passed, self._latest]
        self._is_training = False

    def _write(self, saved: tuple[object, Chunks], total: float, *, is_over: bool) -> None:
        stage = Stage(secrets.token_hex(8), float(total), self._steps(), is_over, [self._facts], [])
        stage.rollouts = self._rollouts
        stage.shared = list(self._keepers.shared)
        stage.fingerprint = facts.fingerprint_of(self._model) if is_over else ""
        stage.logger = logs.record_of(self._model, self._log_name)
        self._job.file.write(self._passed, stage, *saved)
        self._latest = stage


@contextlib.contextmanager
def _overriding(model: BaseAlgorithm, methods: Namespace) -> Iterator[None]:
    hidden = {name: vars(model)[name] for name in methods.keys() & vars(model).keys()}
    vars(model).update(methods)
    try:
        yield
    finally:
        for name in methods:
            vars(model).pop(name, None)
        vars(model).update(hidden)
