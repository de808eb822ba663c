"""A worker process: wait for a request, serve it, reply."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from shmvec import _os
from shmvec._blocks import identity
from shmvec._blocks.block import Block, Host
from shmvec._blocks.faults import Abandoned
from shmvec._blocks.orders import Step
from shmvec._blocks.serving import new_block, serve
from shmvec._memory.channel import (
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
from shmvec._memory.ring import Ring
from shmvec._packing.registry import adopt_registry
from shmvec._packing.scopes import Scopes
from shmvec._protocol.messages import Reply, Request
from shmvec._runners import context
from shmvec._runners.logs import Forwarder
from shmvec._runners.patches import PatchCheck
from shmvec._runners.preload import VariableCheck

WORKER_SPIN_SECONDS = 2e-3
_NOW_AND_THEN = 63 * NUMBER  # A worker that spins stays where it is, so one visit home lasts.
_NOT_A_PLAIN_STEP = PHASE_BITS | HAS_MESSAGE | SOME_ENVS | WITH_EXTRAS | RING_BELL


def main(semaphores: _os.Semaphores, files: list[_os.SharedFile], factories: Any) -> None:
    worker = _Worker(semaphores, files, factories)
    with contextlib.suppress(Abandoned):
        worker.serve()
    worker.close()


class _Worker:
    _block: Block | None = None
    _home: int | None = None
    _offered_home: int | None = None
    _variable_check: VariableCheck | None = None
    _patch_check: PatchCheck | None = None

    def __init__(
        self,
        semaphores: _os.Semaphores,
        files: list[_os.SharedFile],
        factories: Sequence[Callable[[], Any]],
    ) -> None:
        channel, self._ring_file, self._stacks, self._output_file, *self._tape = files
        self._semaphores = semaphores
        self._channel = Channel(channel)
        self._factories = factories
        self._reply = Reply()
        self._stacks_fd = _os.prepare_worker(self._stacks, self._on_nudge)
        _os.start_deaf_thread(self._show_stacks)

    def serve(self) -> None:
        words, idle_since = self._channel.words, self._channel.counters.idle_since
        take_request, post_reply = self._semaphores.requests.acquire, self._semaphores.replies.post
        news, yield_core = tuple(vars(self._reply).values()), _os.yield_core
        step_all: Any = None
        word, awaited, end = 0, NUMBER, 0.0
        placed_on, commutes = None, False
        while True:
            if word & BACK_SOON:
                while words[REQUEST] < awaited:
                    yield_core()
                    if words[REQUEST] < awaited and perf_counter() > end + WORKER_SPIN_SECONDS:
                        break
            try:
                if commutes and not (word & BACK_SOON and word & _NOW_AND_THEN):
                    self._on_core(self._waits_on, take_request)
                else:
                    take_request()
            except _os.Interrupted:
                continue
            if words[REQUEST] < awaited:
                if words[CLOSING]:
                    return
                continue
            word = words[REQUEST]
            reply = word & -NUMBER
            awaited = reply + NUMBER
            if (core := words[CORE] if word & STAY_HOME else None) != placed_on:
                placed_on = core
                commutes = self._place(core)
            if word & _NOT_A_PLAIN_STEP:
                step_all = self._handle(word).step_all
            else:
                step_all(word >> SLOT_SHIFT & SLOT_BITS)
            if word & PHASE_BITS or any(news):
                self._channel.write(REPLY_BYTES, self._reply)
                self._reply.clear()
                reply |= HAS_MESSAGE
            idle_since[0] = end = perf_counter()
            words[REPLY] = reply
            post_reply()
            if word & RING_BELL:
                self._ring.bell.ring()

    def _place(self, core: int | None) -> bool:
        """When every core has something that spins, as torch's threads do, the system is content
        to wake two workers on one core. So for ordinary steps, each keeps to the `core` that the
        trainer names.

        Watching changes nothing: whatever an env starts must get the job's whole affinity. So a
        worker stays pinned only if its envs were seen to start nothing. Any other is pinned just
        while it waits, and for that one this returns True. The trainer is never pinned.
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
        channel = self._channel
        if word & HAS_MESSAGE:
            request: Request = channel.read(REQUEST_BYTES)
        else:
            chosen = channel.chosen[: channel.words[CHOSEN_COUNT]]
            envs = chosen.tolist() if word & SOME_ENVS else None
            request = Request(Step(envs=envs, slot=word >> SLOT_SHIFT & SLOT_BITS))
        block = self._block or self._settle_in(request)
        ring = None
        if request.ring is not None:
            ring = self._ring = Ring(request.ring, self._ring_file, create=False)
            self._offered_home = request.home
            self._choose_home()
        if request.order.is_collective and self._home is not None:
            self._on_core(self._home, _os.yield_core)
        serve(block, request.order, request.builds, ring, word, self._after_building)
        if self._patch_check is not None:  # An env may import a module as late as in a reset.
            self._reply.notices.update(self._patch_check.notices())
        return block

    def _after_building(self) -> None:
        assert self._block is not None
        self._channel.counters.idle_since[0] = perf_counter()
        _os.set_title(self._block.indices)
        self._choose_home()
        if self._variable_check is not None:
            self._reply.notices.update(self._variable_check.notices())

    def _choose_home(self) -> None:
        """A worker whose factory has set an affinity of its own keeps that, and has no home."""
        self._cores = _os.affinity()
        self._home = self._offered_home if self._cores == self._trainers_cores else None

    def _settle_in(self, request: Request) -> Block:
        assert request.welcome is not None
        trainer, start_method, spec, envs, shift = request.welcome
        Forwarder(self._channel.journal, self._reply, self._running_env).install(trainer.log_levels)
        context.adopt(trainer, start_method)
        scopes = Scopes(ran_script=start_method is not None)
        adopt_registry(
            trainer.registry, lambda: scopes.current.specs, is_fork=start_method == "fork"
        )
        if start_method is None:
            self._variable_check = VariableCheck()
            self._patch_check = PatchCheck(trainer.script)
        self._trainers_cores = trainer.inheritance.cores
        tape = self._tape[0] if self._tape else None
        files = tape, self._output_file
        host = Host(
            self._channel.counters,
            *files,
            self._reply,
            self._factories,
            scopes,
            self._channel.should_stop,
            shift,
        )
        self._block = new_block(spec, envs, host)
        identity.in_worker[:] = [self._block.env_index]
        return self._block

    def _running_env(self) -> int | None:
        return self._block.running_env() if self._block else None

    def _show_stacks(self) -> None:
        """For the warning of a slow call. Short of a timeout an env gets no signal, which would
        make its native waits fail. This thread needs the GIL, so it can't always answer.
        """
        while True:
            self._semaphores.stack_requests.acquire()
            faulthandler.dump_traceback(self._stacks_fd, all_threads=True)

    def _on_nudge(self, *_: Any) -> None:
        if self._channel.words[CLOSING] and self._running_env() is not None:
            raise Abandoned

    def close(self) -> None:
        if self._block is not None:
            self._block.close()
        self._channel.counters.idle_since[0] = perf_counter()
        # In a cycle, the collector may close a file before it flushes the buffer above it.
        for thing in gc.get_objects():
            if issubclass(type(thing), io.IOBase):
                with contextlib.suppress(Exception):
                    thing.flush()
        thing = None
        gc.collect()  # Temporary folders and the like go with their owners.
