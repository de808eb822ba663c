"""A worker process: wait for a request, serve it, reply."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from shmvec import _os
from shmvec._blocks import Block, Home, block_class
from shmvec._blocks.faults import Abandoned
from shmvec._blocks.generators import GlobalGenerators
from shmvec._memory.channel import (
    BACK_SOON,
    CHOSEN_COUNT,
    CLOSING,
    HAS_MESSAGE,
    HAS_NOTES,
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
from shmvec._memory.journal import READ, WRITTEN
from shmvec._memory.messages import Request
from shmvec._memory.ring import Ring
from shmvec._runners import context
from shmvec._runners.notes import Forwarder
from shmvec._runners.spin import Spinner

_SPIN_SECONDS = 400e-6
_NOT_A_PLAIN_STEP = PHASE_BITS | HAS_MESSAGE | SOME_ENVS | WITH_EXTRAS | RING_BELL


def main(semaphores: _os.Semaphores, files: list[_os.SharedFile], factories: Any) -> None:
    worker = _Worker(semaphores, files, factories)
    with contextlib.suppress(Abandoned):
        worker.serve()
    worker.close()


class _Worker:
    _block: Block | None = None
    _home: int | None = None

    def __init__(
        self,
        semaphores: _os.Semaphores,
        files: list[_os.SharedFile],
        factories: Sequence[Callable[[], Any]],
    ) -> None:
        channel, self._ring_file, self._stacks, *self._tape = files
        self._semaphores = semaphores
        self._channel = Channel(channel)
        self._factories = factories
        _os.prepare_worker(self._stacks, self._on_nudge)
        _os.start_deaf_thread(self._show_stacks)

    def serve(self) -> None:
        words, idle_since = self._channel.words, self._channel.idle_since
        notes = self._channel.journal.counts
        take_request, post_reply = self._semaphores.requests.acquire, self._semaphores.replies.post
        yield_core, spinner = _os.yield_core, Spinner()
        block: Any = None
        word, waits, awaited, end, patience = 0, 0, NUMBER, 0.0, 0.0
        while True:
            waits += 1
            try:
                if word & BACK_SOON and end > spinner.resumes_at:
                    if word & STAY_HOME and _os.current_core() != self._home:
                        self._at_home(yield_core)
                    while words[REQUEST] < awaited and monotonic() - end < patience:
                        yield_core()
                    if monotonic() - end > patience:
                        spinner.miss(end, waits)
                if word & STAY_HOME and words[REQUEST] < awaited:
                    self._at_home(take_request)
                else:
                    take_request()
            except _os.Interrupted:
                continue
            if words[REQUEST] < awaited:
                if words[CLOSING]:
                    return
                continue
            word, start = words[REQUEST], monotonic()
            reply = word & -NUMBER
            awaited = reply + NUMBER
            if word & _NOT_A_PLAIN_STEP:
                block = self._handle(word)
            else:
                block.step_all(word >> SLOT_SHIFT & SLOT_BITS)
            report = block.report
            if (
                word & PHASE_BITS
                or report.forms
                or report.spills
                or report.faults
                or report.notices
            ):
                self._channel.write(REPLY_BYTES, report.take())
                reply |= HAS_MESSAGE
            if notes[WRITTEN] != notes[READ]:
                reply |= HAS_NOTES
            idle_since[0] = end = monotonic()
            words[REPLY] = reply
            post_reply()
            if word & RING_BELL:
                self._ring.bell.ring()
            patience = _SPIN_SECONDS + (end - start if end - start < 0.01 else 0.01)

    def _at_home(self, wait: Callable[[], None]) -> None:
        """When every core has something that spins, as torch's threads do, the system is content
        to wake two workers on one core. So each waits on its own.

        Watching changes nothing: the pin lasts only while no env runs, so whatever an env starts
        gets the job's whole affinity. The trainer is never pinned.
        """
        if self._home is None:
            wait()
            return
        _os.set_affinity((self._home,))
        try:
            wait()
        finally:
            _os.set_affinity(self._cores)

    def _handle(self, word: int) -> Block:
        channel = self._channel
        request: Request = channel.read(REQUEST_BYTES) if word & HAS_MESSAGE else _NO_REQUEST
        block = self._block or self._settle_in(request)
        if request.builds:
            block.build(request.builds, only_if_packable=request.only_if_packable)
            channel.idle_since[0] = monotonic()
            _os.set_title(block.indices)
        if request.ring is not None:
            self._ring = Ring(request.ring, self._ring_file, create=False)
            block.attach(self._ring)
            self._cores = _os.affinity()
            self._home = request.home if self._cores == self._trainers_cores else None
        envs = channel.chosen[: channel.words[CHOSEN_COUNT]].tolist() if word & SOME_ENVS else None
        block.serve(word & PHASE_BITS, envs, request.orders, word >> SLOT_SHIFT & SLOT_BITS)
        if word & WITH_EXTRAS and not block.report.faults:
            block.store_extras()
        return block

    def _settle_in(self, request: Request) -> Block:
        assert request.welcome is not None
        trainer, start_method, spec, envs = request.welcome
        Forwarder(self._channel.journal, self._running_env).install(trainer.log_levels)
        context.adopt(trainer, start_method)
        self._trainers_cores = trainer.inheritance.cores
        tape = self._tape[0] if self._tape else None
        home = Home(self._channel, tape, self._factories, GlobalGenerators())
        self._block = block_class(spec)(spec, envs, home)
        return self._block

    def _running_env(self) -> int | None:
        activity = self._channel.activity()
        return self._block.indices.start + activity.k if self._block and activity else None

    def _show_stacks(self) -> None:
        """For the warning of a slow call. Short of a timeout an env gets no signal, which would
        make its native waits fail. This thread needs the GIL, so it can't always answer.
        """
        while True:
            self._semaphores.stack_requests.acquire()
            faulthandler.dump_traceback(self._stacks.fd, all_threads=True)

    def _on_nudge(self, *_: Any) -> None:
        if self._channel.words[CLOSING] and self._channel.activity():
            raise Abandoned

    def close(self) -> None:
        if self._block is not None:
            self._block.close()
        self._channel.idle_since[0] = monotonic()
        gc.collect()  # Files are flushed, and temporary folders removed, as their owners go.


_NO_REQUEST = Request()
