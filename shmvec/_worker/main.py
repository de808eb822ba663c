"""A worker process: wait for a request, serve it, reply."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
from collections.abc import Callable, Sequence
from time import perf_counter

from shmvec import _os
from shmvec._isolation import context
from shmvec._isolation.program import Catchup
from shmvec._isolation.scopes import Scopes
from shmvec._types import Factory
from shmvec._wire.channel import (
    BACK_SOON,
    CHOSEN_COUNT,
    CLOSING,
    CORE,
    HAS_MESSAGE,
    NUMBER,
    PHASE_BITS,
    REPLY,
    REPLY_BYTES,
    REQUEST,
    REQUEST_BYTES,
    RING_BELL,
    SLOT_BITS,
    SLOT_SHIFT,
    SOME_ENVS,
    STAY_HOME,
    WITH_EXTRAS,
    Channel,
)
from shmvec._wire.counters import Phase
from shmvec._wire.logs import Forwarder
from shmvec._wire.messages import Fault, Reply, Request
from shmvec._wire.ring import Ring
from shmvec._wire.serial import Serializer
from shmvec._worker import identity
from shmvec._worker.block import Block, Host
from shmvec._worker.faults import Abandoned, portable_error
from shmvec._worker.orders import AskForMasks, Step
from shmvec._worker.serving import new_block, serve

WORKER_SPIN_SECONDS = 2e-3
# A spinning worker rarely changes cores, so it goes back to its own core only every 64th step.
_REPIN_MASK = 63 * NUMBER
_NOT_A_PLAIN_STEP = PHASE_BITS | HAS_MESSAGE | SOME_ENVS | WITH_EXTRAS | RING_BELL


def main(
    semaphores: _os.Semaphores, files: list[_os.SharedFile], factories: Sequence[Factory]
) -> None:
    """Run a worker process until the trainer closes it."""
    worker = _Worker(semaphores, files, factories)
    with contextlib.suppress(Abandoned):
        worker.serve()
    worker.close()


class _Worker:
    _block: Block | None = None
    _home: int | None = None
    _offered_home: int | None = None

    def __init__(
        self,
        semaphores: _os.Semaphores,
        files: list[_os.SharedFile],
        factories: Sequence[Factory],
    ) -> None:
        channel, self._ring_file, self._stacks, self._output_file, *self._tape = files
        self._semaphores = semaphores
        self._channel = Channel(channel)
        self._factories = factories
        self._reply = Reply()
        self._stacks_fd = _os.prepare_worker(self._stacks, self._on_nudge)
        _os.start_deaf_thread(self._show_stacks)

    def serve(self) -> None:
        """Answer requests until the trainer asks to close. This hot loop is kept flat for speed."""
        words = self._channel.words
        idle_since = self._channel.counters.idle_since
        take_request = self._semaphores.requests.acquire
        post_reply = self._semaphores.replies.post
        reply_fields = tuple(vars(self._reply).values())
        yield_core = _os.yield_core
        step_all: Callable[[int], object] = int  # The first request is never a plain step.
        word = 0  # The latest request word.
        awaited = NUMBER  # A request word of at least this value is a new job.
        end = 0.0  # When the latest job ended.
        placed_on, pins_to_wait = None, False
        while True:
            if word & BACK_SOON:
                while words[REQUEST] < awaited:
                    yield_core()
                    if words[REQUEST] < awaited and perf_counter() > end + WORKER_SPIN_SECONDS:
                        break
            try:
                if pins_to_wait and not (word & BACK_SOON and word & _REPIN_MASK):
                    self._on_core(self._waits_on, take_request)
                else:
                    take_request()
            except _os.Interrupted:
                continue
            if words[REQUEST] < awaited:  # The semaphore was posted with no new job.
                if words[CLOSING]:
                    return
                continue
            word = words[REQUEST]
            reply = word & -NUMBER  # The job's number, without the flags.
            awaited = reply + NUMBER
            if (core := words[CORE] if word & STAY_HOME else None) != placed_on:
                placed_on = core
                pins_to_wait = self._place(core)
            if word & _NOT_A_PLAIN_STEP:
                step_all = self._handle(word).step_all
            else:
                step_all(word >> SLOT_SHIFT & SLOT_BITS)
            if (word & PHASE_BITS and word & HAS_MESSAGE) or any(reply_fields):
                self._channel.write(REPLY_BYTES, self._reply)
                self._reply.clear()
                reply |= HAS_MESSAGE
            idle_since[0] = end = perf_counter()
            words[REPLY] = reply
            post_reply()
            if word & RING_BELL:
                self._ring.bell.ring()

    def _place(self, core: int | None) -> bool:
        """Set this worker's affinity. Return True if it must pin itself anew for each wait.

        When something spins on every core, as torch's threads do, the system may wake two workers
        on the same core. So during ordinary steps, each worker keeps to the `core` that the trainer
        names.

        But a thread or process that an env starts inherits the affinity, and must get all the
        cores. So a worker stays pinned only if its envs were seen to start nothing. Any other
        worker is pinned only while it waits. The trainer is never pinned.
        """
        if self._home is None or self._block is None:
            return False
        self._waits_on = self._home if core is None else core
        stays = core is not None and self._block.sharing.starts_nothing
        _os.set_affinity((self._waits_on,) if stays else self._cores)
        return core is not None and not stays

    def _on_core(self, core: int, wait: Callable[[], None]) -> None:
        _os.set_affinity((core,))
        try:
            wait()
        finally:
            _os.set_affinity(self._cores)

    def _handle(self, word: int) -> Block:
        """Serve any request other than a plain step of all envs, and return the block."""
        channel = self._channel
        if word & HAS_MESSAGE:
            request: Request = channel.read(REQUEST_BYTES)
        else:
            chosen = channel.chosen[: channel.words[CHOSEN_COUNT]]
            envs = chosen.tolist() if word & SOME_ENVS else None
            kind = AskForMasks if word & PHASE_BITS else Step
            request = Request(kind(envs=envs, slot=word >> SLOT_SHIFT & SLOT_BITS))
        block = self._block or self._set_up(request)
        ring = None
        if request.ring is not None:
            ring = self._ring = Ring(request.ring, self._ring_file, create=False)
            self._offered_home = request.home
            self._choose_home()
        if request.order.is_collective and self._home is not None:
            self._on_core(self._home, _os.yield_core)
        serve(block, request.order, request.builds, ring, word, self._after_building)
        return block

    def _after_building(self) -> None:
        assert self._block is not None
        self._channel.counters.idle_since[0] = perf_counter()
        _os.set_title(self._block.indices)
        self._choose_home()

    def _choose_home(self) -> None:
        """Accept the core that the trainer offered, unless a factory has set its own affinity."""
        self._cores = _os.affinity()
        self._home = self._offered_home if self._cores == self._trainers_cores else None

    def _set_up(self, request: Request) -> Block:
        """Set this process up from its first request, and create its empty block."""
        assert request.welcome is not None
        trainer, own_environ, spec, envs, shift = request.welcome
        context.adopt(trainer)
        if trainer.program is not None:
            self._channel.counters.began[Phase.START][0] = perf_counter()
            try:
                Catchup(trainer.program, own_environ).run()
            except BaseException as error:
                portable = portable_error(error, Serializer(spec.serializer))
                self._reply.faults.append(Fault(envs.start, Phase.START, portable))
        Forwarder(self._channel.journal, self._reply, self._running_env).install(trainer.log_levels)
        scopes = Scopes(trainer.entropy, envs.start + shift)
        self._trainers_cores = trainer.inheritance.cores
        tape = self._tape[0] if self._tape else None
        host = Host(
            self._channel.counters,
            tape,
            self._output_file,
            self._reply,
            self._factories,
            scopes,
            self._channel.should_stop,
            shift,
            trainer.inherited_bytes,
        )
        self._block = new_block(spec, envs, host)
        identity.in_worker[:] = [self._block.env_index]
        return self._block

    def _running_env(self) -> int | None:
        return self._block.running_env() if self._block else None

    def _show_stacks(self) -> None:
        """Dump all stacks whenever the trainer asks, for its warning about a slow call.

        A thread does this because a signal could make the env's native system calls fail, which is
        acceptable only after a timeout. The thread needs the GIL, so it can't always answer.
        """
        while True:
            self._semaphores.stack_requests.acquire()
            faulthandler.dump_traceback(self._stacks_fd, all_threads=True)

    def _on_nudge(self, *_: object) -> None:
        """Break off an env's call, when the trainer signals that it is holding up `close()`."""
        if self._channel.words[CLOSING] and self._running_env() is not None:
            raise Abandoned

    def close(self) -> None:
        if self._block is not None:
            self._block.close()
        self._channel.counters.idle_since[0] = perf_counter()
        # Flush all files first. In a reference cycle, the garbage collector may close a raw file
        # before the buffer that wraps it, and the buffered data would be lost.
        for thing in (*gc.get_objects(), *_os.inherited_files()):
            if issubclass(type(thing), io.IOBase):
                with contextlib.suppress(Exception):
                    thing.flush()
        thing = None
        gc.collect()  # This runs the finalizers that remove temporary folders and the like.
