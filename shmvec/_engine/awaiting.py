"""The pool under asyncio.

Whatever may take long, such as a restart, runs in a thread, which serves the scheduler and takes
nothing. A batch is taken in the event loop, with no `await` between that and the return. So a
cancellation loses nothing.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from shmvec._engine.batch import Batch
from shmvec._engine.engine import Engine
from shmvec._engine.pooling import Pool
from shmvec._runners.base import LOOK_INTERVAL

_Result = TypeVar("_Result")


class AwaitablePool(Pool):
    def __init__(self, engine: Engine, size: int) -> None:
        super().__init__(engine, size)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "shmvec")
        self._serving: concurrent.futures.Future[None] | None = None

    @property
    def is_being_served(self) -> bool:
        return self._serving is not None and not self._serving.done()

    async def receive_async(
        self, least: int | None, present: Callable[[Batch], _Result]
    ) -> _Result:
        engine, start = self._engine, perf_counter()
        while True:
            if engine.turn.acquire(blocking=False):
                try:
                    self.catch_up(receiving=True)
                    if len(engine.parts.scheduler.ready) >= self._wanted(least):
                        return self._take(least, present, [])
                    if perf_counter() - start > (engine.options.step_timeout or math.inf):
                        self._check_enough_in_flight(least)
                finally:
                    engine.turn.release()
            if self._serving is None or self._serving.done():
                self._serving = self._thread.submit(self._serve_for_a_while, least, start)
            await asyncio.shield(asyncio.wrap_future(self._serving))

    def _serve_for_a_while(self, least: int | None, start: float) -> None:
        engine, deadline = self._engine, perf_counter() + LOOK_INTERVAL
        try:
            while (left := deadline - perf_counter()) > 0:
                with engine.turn:
                    if self._unheard:
                        return
                    self.catch_up(receiving=False)
                    scheduler = engine.parts.scheduler
                    scheduler.serve(start)
                    if len(scheduler.ready) >= self._wanted(least):
                        return
                    busy = scheduler.busy()
                scheduler.sleep(busy, left)
        except Exception as error:  # Whoever awaited this may have been cancelled.
            self._unheard.append(error)

    def close(self) -> None:
        self._thread.shutdown(wait=False)
