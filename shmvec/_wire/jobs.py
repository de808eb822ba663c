"""Orders, the jobs that carry them to a worker, and the outcomes that come back.

An `Order` says what some envs are to do, and runs itself where they are. Each kind of work is a
subclass. The scheduler, the runners and the blocks use only the methods of the base class, so a new
kind needs no change in them.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from shmvec._os import SharedFile
from shmvec._types import Array
from shmvec._wire.channel import SLOT_SHIFT
from shmvec._wire.counters import Counters, Phase
from shmvec._wire.messages import Build, History, Reply
from shmvec.errors import ShmVecError

if TYPE_CHECKING:
    from typing_extensions import Self

    from shmvec._worker.block import Block
    from shmvec._worker.env import HostedEnv

Answers = dict[Any, Any]
"""What the workers have answered to an order. Most orders have a pickle for each env."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order:
    phase: ClassVar[Phase]
    """It decides which timeout applies, and what a failure report calls the work."""
    has_answers: ClassVar[bool] = False
    """Its result is the answers in the workers' replies, rather than the rows of the ring."""
    is_collective: ClassVar[bool] = False
    """The envs of a worker take many steps together, and none finishes unless all do."""

    envs: Sequence[int] | None = None
    """None stands for all the envs of whoever gets the order."""
    by_env: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The arguments that differ from env to env."""
    slot: int = 0
    """The slot of the ring that observations are written to."""
    cancels_earlier: bool = False
    """It starts all envs afresh, so earlier jobs and their failures no longer matter."""

    # Where the envs are.

    def run(self, block: Block) -> None:
        for env in block.chosen(self.envs):
            with block.calling(env.index, self.phase):
                self.run_in(block, env)

    def run_in(self, block: Block, env: HostedEnv) -> None:
        """Do one env's part. An exception counts as a failure of that env."""
        raise NotImplementedError

    # In the trainer.

    @property
    def fits_in_a_word(self) -> bool:
        """Whether the request word says it all, so that nothing has to be pickled."""
        return False

    @property
    def writes_rows(self) -> bool:
        """Whether a cluster's node has to send the envs' rows of the ring back afterwards."""
        return self.phase in (Phase.STEP, Phase.RESET, Phase.ROLLOUT)

    def read_output(self, file: SharedFile) -> object:
        """Return what `run` has written to the block's output file, which outlives a crash."""
        return None

    def clear_output(self, file: SharedFile) -> None:
        """Called before the order runs, and again after its output has been read."""

    def answers(self, block: range, outcome: Outcome) -> Answers:
        """Return what one worker's outcome adds to the order's answers."""
        return outcome.reply.answers if outcome.reply else {}

    def remember(self, env: int, history: History) -> History:
        """Return what a rebuilt env needs to know, now that an env in `by_env` has succeeded."""
        return history

    def last_rows(self, outcome: Outcome) -> tuple[list[Array], bytes | None] | None:
        """Return the block's last good step, if the ring may no longer hold it.

        That is its marks and observation arrays, and a pickle of the observations' other leaves.
        """
        return None

    def rest(self, envs: list[int], outcome: Outcome) -> Self:
        """Return what is left to do after a restart, for the envs that didn't finish."""
        return self.only_for(envs)

    def in_first_slot(self) -> Self:
        """Return the order for a cluster's node, whose ring has only one slot."""
        return self.replace(slot=0)

    def envs_in(self, block: range) -> Sequence[int]:
        return block if self.envs is None else self.envs

    def only_for(self, envs: Sequence[int], *, are_all: bool = False) -> Self:
        """Return the part for `envs`. With `are_all`, they are all that the receiver has."""
        by_env = self.by_env and {env: self.by_env[env] for env in envs if env in self.by_env}
        return self.replace(envs=None if are_all else envs, by_env=by_env)

    def replace(self, **changes: object) -> Self:
        """Like `dataclasses.replace`, which is too slow for each step of a pool."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed


class Job(NamedTuple):
    """An order on its way to one runner."""

    order: Order
    flags: int = 0
    """For the request word."""
    pooled: bool = False
    """Its envs become ready one by one, instead of being collected together."""
    builds: dict[int, Build] = {}
    """The envs to make before the order runs."""
    fresh: bool = False
    """It takes a new process, and has builds for the whole block."""
    is_cancelled: bool = False
    """A later order has made its result and its failures irrelevant."""
    number: int = 0
    """Given by the scheduler. Each job of a runner has a greater one than the job before."""

    @property
    def word(self) -> int:
        return self.order.phase | self.flags | self.order.slot << SLOT_SHIFT

    @property
    def should_stop(self) -> bool:
        """Whether the worker should break the job off, instead of finishing it for nobody."""
        return self.is_cancelled and self.order.is_collective


class Cause(enum.Enum):
    RAISED = enum.auto()
    OUTGROWN = enum.auto()
    """Nothing went wrong, but the worker is past `max_worker_memory`."""
    DIED = enum.auto()
    HUNG = enum.auto()
    SLOW = enum.auto()
    """The call is still running. This leads only to a warning."""
    NODE_LOST = enum.auto()
    GONE = enum.auto()
    """The runner had no envs to begin with, after a failure that has been reported."""
    INTERRUPTED = enum.auto()
    """With `workers=0`, an interrupt left the job half done."""


@dataclasses.dataclass
class Failure:
    """What is known of a failure. A fact that doesn't apply, or couldn't be learnt, is None."""

    cause: Cause
    env: int
    phase: Phase
    block: range
    in_call: bool = False
    pid: int | None = None
    node: str | None = None
    episode: int | None = None
    steps: int | None = None
    episode_steps: int | None = None
    error: ShmVecError | None = None
    stack: str | None = None
    seconds: float | None = None
    exit_code: int | None = None
    memory: int | None = None
    was_stopped: bool = False
    was_orphaned: bool = False
    out_of_memory: bool = False
    text: str | None = None
    tape: tuple[bytes, bool] | None = None


def failure_of(
    cause: Cause, counters: Counters, block: range, k: int, phase: Phase, **facts: Any
) -> Failure:
    """Describe a failure of the block's env number `k`, with its place in its episodes."""
    is_resetting = phase is Phase.RESET
    return Failure(
        cause,
        block[k],
        phase,
        block,
        episode=counters.episodes[k] + is_resetting,
        steps=counters.steps(k),
        episode_steps=0 if is_resetting else counters.episode_length(k),
        **facts,
    )


class Outcome(NamedTuple):
    """How one job has ended."""

    reply: Reply | None = None
    failures: Sequence[Failure] = ()
    lost: bool = False
    """No reply came, and the process is gone."""
    output: Any = None
    """What the order's `read_output` returned."""

    @property
    def needs_new_process(self) -> bool:
        """Whether all the runner's envs have to be built again, in a new process."""
        return self.lost or any(
            x.phase is Phase.START or x.cause is Cause.OUTGROWN for x in self.failures
        )

    def unfinished(self, envs: Sequence[int]) -> list[int]:
        """Return those of the job's envs that have not done their part."""
        if self.lost or any(x.phase is Phase.START for x in self.failures):
            return list(envs)
        return list(dict.fromkeys(failure.env for failure in self.failures))


SUCCESS = Outcome()
