"""The three questions of `shmvec.check`, and the likely cause of each "no".

Every run is compared with the first, in which each env has a process to itself.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import textwrap
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium

from shmvec._advice import advice
from shmvec._advice.costs import Costs
from shmvec._advice.runs import Difference, Run, Script, differences
from shmvec._isolation.survey import DECLARATION
from shmvec._types import Factory, GymEnv, Keywords, StateDict
from shmvec.errors import CheckpointError

_DEFAULTS = {"step_timeout": 20, "reset_timeout": 30, "start_timeout": 45, "close_timeout": 5}
_OPTIONS = {*_DEFAULTS, "serializer", "failure_dir", "check_finite"}
_SAVED_AFTER = 0.4  # Of the run.
_OWN_STATE = (
    "Give the env state_dict() and load_state_dict(state). Or pass allow_new_episodes=True to "
    "state_dict(), as learn_or_resume does, and it goes on with a new episode."
)


@dataclasses.dataclass(repr=False)
class Findings:
    """What `check` has found. Print it for the reasons, and for advice on speed.

    Attributes:
        repeats: With the same seeds and actions, a new program gets the same results.
        packs: The results are the same when envs share a process.
        resumes: After `state_dict` and `load_state_dict` in a new process, it goes on exactly.
    """

    repeats: bool
    packs: bool
    resumes: bool
    _paragraphs: list[tuple[str, str]]

    def __repr__(self) -> str:
        fill = textwrap.TextWrapper(100, subsequent_indent=" " * 9, break_long_words=False).fill
        return "\n".join(fill(f"{title:8} {text}") for title, text in self._paragraphs)


class _Answer(NamedTuple):
    is_yes: bool
    text: str


_UNKNOWN = _Answer(False, "unknown, since the env doesn't repeat.")


def check(env_fn: Factory, **options: object) -> Findings:
    """Run an env in several ways, for under a minute, and say what holds and what will be slow.

    It plays up to 600 random steps with two seeds, so it can't see what happens only later.
    An env that raises, crashes or hangs in a process of its own gets the usual error.

    Args:
        env_fn: A function that makes the env.
        **options: `serializer`, `failure_dir`, `check_finite`, or longer timeouts than the
            `step_timeout` of 20 s, `reset_timeout` of 30 s and `start_timeout` of 45 s.
    """
    if not callable(env_fn):
        raise TypeError(f"check takes a function that makes an env, not {env_fn!r}")
    for name in options.keys() - _OPTIONS:
        raise TypeError(f"check has no option {name!r}. It takes {', '.join(sorted(_OPTIONS))}.")
    trials = _Trials(env_fn, {**_DEFAULTS, **options})
    repeats = trials.repeats()
    packs = trials.packs() if trials.can_compare else _UNKNOWN
    resumes = trials.resumes() if trials.can_compare else _UNKNOWN
    paragraphs = [("Repeats", repeats.text), ("Packs", packs.text), ("Resumes", resumes.text)]
    paragraphs += advice.for_env(
        trials.costs, trials.pickled, trials.reason_to_stay_apart, packs=packs.is_yes
    )
    return Findings(repeats.is_yes, packs.is_yes, resumes.is_yes, paragraphs)


def _declared(factory: Factory) -> GymEnv:
    env: GymEnv = gymnasium.Wrapper(factory())
    env.metadata = {**env.metadata, DECLARATION: True}
    return env


class _Trials:
    def __init__(self, factory: Factory, options: Keywords) -> None:
        self._factory = factory
        self._options = options
        self._ignored: set[str] = set()  # Entries of infos that differ in every run.
        self._doubts: list[str] = []
        self._depends_on_hashes = False
        self.can_compare = True
        self.reason_to_stay_apart: str | None = None
        with self._run(workers="per_env") as run:
            before = Costs.of(run.engine)
            self._script = run.improvise()
            self.costs = Costs.of(run.engine).since(before)
            self.pickled = run.pickled_entries()
            self._expected = run.results
            self._unseeded = run.unseeded_generator(self._script)
        self._saved_at = max(int(len(self._script) * _SAVED_AFTER), 1)

    def _run(
        self,
        factory: Factory | None = None,
        *,
        cores: int | None = None,
        hash_seed: str = "1",
        **options: object,
    ) -> Run:
        """Each new program hashes text in its own way, unless the user has fixed the seed."""
        fixed = os.environ.get("PYTHONHASHSEED", "")
        variables = {"PYTHONHASHSEED": fixed if fixed.isdigit() else hash_seed}
        options = {**self._options, **options, "environ": lambda _: variables}
        return Run(factory or self._factory, options, cores=cores)

    def _first_difference(self, run: Run) -> Difference | None:
        return next(differences(self._expected, run.results, self._ignored), None)

    def _play_and_save(self, **options: Any) -> Run:
        with self._run(workers="per_env", **options) as run:
            run.play(self._script[: self._saved_at])
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    self._state: StateDict | CheckpointError = run.save()
                except CheckpointError as error:
                    self._state = error
            self._doubts = [str(warning.message) for warning in caught]
            run.play(self._script[self._saved_at :])
        return run

    def repeats(self) -> _Answer:
        run = self._play_and_save(hash_seed="2")
        if (first := self._first_difference(run)) is None and self._unseeded is not None:
            return _Answer(
                False,
                f"no. The same seed gives another episode the second time, as {self._unseeded} "
                "isn't seeded by reset(seed=...). Draw from self.np_random.",
            )
        if first is None:
            return _Answer(True, f"yes, over {len(self._script) - 1} steps with two seeds.")
        if self._differs_only_in_infos(run):
            return _Answer(
                False,
                f"no. {first} Observations and rewards do repeat, so only code that reads "
                f"{', '.join(sorted(self._ignored))} is affected. It is likely a clock or an id.",
            )
        again = self._play_and_save()
        if self._first_difference(again) is None or self._differs_only_in_infos(again):
            self._depends_on_hashes = True
            return _Answer(
                False,
                f"no. {first} It depends on how Python hashes text, so the env probably goes "
                "through a set. Sort that, or start Python with PYTHONHASHSEED=0.",
            )
        self.can_compare = False
        return _Answer(
            False,
            f"no. {first} The env likely draws from a generator that reset(seed=...) doesn't seed, "
            "or reads a clock. Call super().reset(seed=seed), and draw from self.np_random. No "
            "option of shmvec can mend this.",
        )

    def _differs_only_in_infos(self, run: Run) -> bool:
        """If so, later comparisons leave those entries out."""
        entries = set()
        for difference in differences(self._expected, run.results):
            if "info" not in difference.entry.partition("[")[0]:
                return False
            entries.add(difference.entry)
        self._ignored = entries
        return True

    def packs(self) -> _Answer:
        """Share as the default options do on one core. If they don't share, do it by force."""
        with self._run(cores=1) as run:
            apart = run.engine.session.ledger.apart.values()
            self.reason_to_stay_apart = next((x or "it says so" for x in apart), None)
            if self.reason_to_stay_apart is None:
                trouble = self._trouble_in(lambda: self._played(run, self._script))
        if self.reason_to_stay_apart is not None:
            trouble = self._trouble_in(self._packed_by_force)
        if trouble is None:
            return _Answer(True, "yes.")
        if self.reason_to_stay_apart is not None:
            return _Answer(
                False,
                f"no. {trouble} The likely cause: {self.reason_to_stay_apart}. The default options "
                f"give it a process of its own, so don't declare it {DECLARATION}.",
            )
        return _Answer(
            False,
            f"no. {trouble} The env likely keeps state inside a library that all envs of a process "
            'share. Pass workers="per_env", or set metadata["shmvec_packable"] = False.',
        )

    def _packed_by_force(self) -> Run:
        with self._run(functools.partial(_declared, self._factory), workers=1) as run:
            return self._played(run, self._script)

    def _played(self, run: Run, script: Script) -> Run:
        run.play(script)
        return run

    def _trouble_in(self, play: Callable[[], Run]) -> str | None:
        """The first run has worked, so a failure of this one is a finding."""
        try:
            difference = self._first_difference(play())
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            return f"It failed with {type(error).__name__}: {first_line}"
        return None if difference is None else str(difference)

    def resumes(self) -> _Answer:
        if self._depends_on_hashes:
            return _Answer(False, "no, for the same reason that it doesn't repeat.")
        if isinstance(self._state, CheckpointError):
            cause = self._state.cause or self._state
            return _Answer(False, f"no. It can't be saved: {cause}. {_OWN_STATE}")
        if (trouble := self._trouble_in(functools.partial(self._resumed, self._state))) is None:
            return _Answer(True, " ".join(["yes.", *self._doubts]))
        cause = " ".join(self._doubts) or (
            "It likely keeps state where shmvec doesn't look: in a library, a file or native code."
        )
        saved = f"It was saved after step {self._saved_at - 1}."
        return _Answer(False, f"no. {saved} {trouble} {cause} {_OWN_STATE}")

    def _resumed(self, state: StateDict) -> Run:
        with self._run(workers="per_env") as run, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Saving has given the same doubts.
            run.load(state, self._expected[: self._saved_at])
            return self._played(run, self._script[self._saved_at :])
