"""A worker process: wait for a request, serve it, reply."""

from __future__ import annotations

import contextlib
import faulthandler
import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from time import monotonic
from typing import Any

from shmvec._transport import system
from shmvec._transport.actions import ActionReader
from shmvec._transport.channel import (
    BACK_SOON,
    CHOSEN_COUNT,
    CLOSING,
    HAS_MESSAGE,
    PHASE_BITS,
    REPLY,
    REPLY_BYTES,
    REQUEST,
    REQUEST_BYTES,
    RING_BELL,
    SEQUENCE,
    SLOT_BITS,
    SLOT_SHIFT,
    SOME_ENVS,
    STAY_HOME,
    WITH_MASKS,
    Channel,
    semaphore_names,
)
from shmvec._transport.messages import Phase, Request
from shmvec._transport.ring import Lane, Ring
from shmvec._transport.spin import Spinner
from shmvec._worker import context
from shmvec._worker.block import Block
from shmvec._worker.faults import Abandoned

_SPIN_SECONDS = 400e-6
_NOT_A_PLAIN_STEP = PHASE_BITS | HAS_MESSAGE | SOME_ENVS | WITH_MASKS


def run(token: str, channel_fd: int, ring_fd: int, log_fd: int, tape_fd: int | None = None) -> None:
    os.setpgid(0, 0)  # Out of reach of Ctrl-C, and one handle on all that the envs start.
    for fd in (channel_fd, ring_fd, log_fd, tape_fd):
        if fd is not None:
            os.set_inheritable(fd, False)
    server = _Server(token, Channel(channel_fd), ring_fd, tape_fd)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.signal(system.NUDGE, server.on_nudge)
    # Both write from C, so they work while an env holds the GIL. They must come before any env
    # does: changing them once Julia has started crashes it.
    faulthandler.enable(log_fd)
    faulthandler.register(system.NUDGE, log_fd, all_threads=False, chain=True)
    with contextlib.suppress(Abandoned):
        server.serve()
    server.close()
    system.kill_children()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def run_under_multiprocessing(token: str, *files: Any) -> None:
    multiprocessing.current_process().daemon = False  # Envs may start children.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    context.cap_loaded_thread_pools()
    run(token, *(file.detach() for file in files))


class _Server:
    _block: Block
    _home: int | None = None
    _at_home = False

    def __init__(self, token: str, channel: Channel, ring_fd: int, tape_fd: int | None) -> None:
        names = semaphore_names(token)
        self._requests, self._replies = (system.Semaphore(name, create=False) for name in names)
        for name in names:
            system.unlink_semaphore(name)
        self._channel, self._ring_fd, self._tape_fd = channel, ring_fd, tape_fd

    def serve(self) -> None:
        words, began = self._channel.words, self._channel.call_began
        take_request, post_reply = self._requests.block, self._replies.post
        spinner, spinning, served, deadline = Spinner(), False, 0, 0.0
        countdown: int | None = 1
        while True:
            if spinning:
                spinner.spin(words, REQUEST, served + SEQUENCE, deadline)
            take_request()
            word = words[REQUEST]
            if word < served + SEQUENCE:
                continue
            spinner.learn(start := monotonic(), deadline if spinning else math.inf)
            spinning = spinner.pays and word & BACK_SOON != 0
            if self._home is not None and self._at_home != (spinning or word & STAY_HOME != 0):
                self._stay_home(not self._at_home)
            served = word & -SEQUENCE
            if not word & _NOT_A_PLAIN_STEP:
                self._block.step(
                    self._all, self._actions.read_all(), word >> SLOT_SHIFT & SLOT_BITS
                )
            elif word & PHASE_BITS == Phase.CLOSE:
                return
            else:
                self._handle(word)
            if countdown is not None and not (countdown := countdown - 1):
                countdown = self._block.steps_until_endless()
            report = self._block.report
            has_news = word & PHASE_BITS or report.pickles or report.forms or report.faults
            reply = self._send_report(served) if has_news or report.endless else served
            began[-1] = end = monotonic()
            words[REPLY] = reply
            post_reply()
            if word & RING_BELL:
                self._ring.bell.ring()
            deadline = end + _SPIN_SECONDS + min(end - start, 0.01)  # Others may be slower.

    def _stay_home(self, stay: bool) -> None:
        """When every core has something that spins, the scheduler is as content with two workers
        on the same core as with one on each, so each takes its own.
        """
        self._at_home = stay
        system.set_affinity(self._cores[self._home :][:1] if stay else self._cores)

    def _send_report(self, served: int) -> int:
        self._channel.write(REPLY_BYTES, self._block.report)
        for part in vars(self._block.report).values():
            part.clear()
        return served | HAS_MESSAGE

    def _handle(self, word: int) -> None:
        channel, payload = self._channel, {}
        if word & HAS_MESSAGE:
            request: Request = channel.read(REQUEST_BYTES)
            self._prepare(request)
            payload = request.payload
        block, phase, slot = self._block, word & PHASE_BITS, word >> SLOT_SHIFT & SLOT_BITS
        if block.report.faults or phase == Phase.START:
            return
        ks: Sequence[int] = self._all
        if word & SOME_ENVS:
            ks = channel.chosen[: channel.words[CHOSEN_COUNT]].tolist()
        if phase == Phase.CALL:
            block.call(payload)
        elif phase == Phase.RESET:
            block.reset(ks, payload, slot)
        elif payload or (word & SOME_ENVS and not self._actions.has_one_dtype()):
            block.step_one_by_one(ks, self._actions, payload, slot)
        else:
            block.step(ks, self._actions.read_all(), slot)
        if word & WITH_MASKS:
            block.record_masks(ks, self._ring.schema_ids[Lane.MASK])

    def _prepare(self, request: Request) -> None:
        if request.setup is not None:
            context.adopt(request.setup.context)
            self._block = Block(request.setup, request.envs, self._channel, self._tape_fd)
        if request.builds:
            self._block.build(request.builds, request.only_if_packable)
            self._channel.call_began[-1] = monotonic()
        if request.ring is not None:
            self._ring = Ring(request.ring, self._ring_fd, create=False)
            self._block.attach(self._ring)
            self._actions = ActionReader(self._ring, self._block.indices)
            self._all = range(len(self._block.indices))
            self._home, self._cores = request.home, system.affinity()

    def on_nudge(self, *_: Any) -> None:
        if self._channel.words[CLOSING] and self._channel.activity():
            raise Abandoned

    def close(self) -> None:
        if hasattr(self, "_block"):
            self._block.close()
        self._channel.call_began[-1] = monotonic()
