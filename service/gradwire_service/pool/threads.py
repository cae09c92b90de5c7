"""A worker's compute threads, behind a bounded queue."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from gradwire.planning.interpreter import StopFlag
from gradwire_service.problems import DeadlinePassed, QueueFull
from gradwire_service.settings import Settings

Result = TypeVar("Result")
_THREADS = 4  # They share a core; there are several so that a long request blocks no short one.


class Threads:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._executor = ThreadPoolExecutor(_THREADS, "compute")
        self._held: set[object] = set()

    async def run(self, work: Callable[[StopFlag], Result], abandoned: Awaitable[object]) -> Result:
        """Run `work` until it ends, the deadline passes or the caller has gone."""
        gone, stop = asyncio.ensure_future(abandoned), StopFlag(1)
        try:
            if len(self._held) >= self._settings.max_queue:
                raise QueueFull(
                    f"this worker already holds {self._settings.max_queue} long requests",
                    "try again shortly, or raise the setting max_queue",
                )
            job = self._executor.submit(work, stop)
            self._held.add(job)
            job.add_done_callback(self._held.discard)
            result = asyncio.wrap_future(job)
            either: list[asyncio.Future[Any]] = [result, gone]
            await asyncio.wait(
                either, timeout=self._settings.max_seconds, return_when="FIRST_COMPLETED"
            )
            if result.cancel():
                raise DeadlinePassed(
                    f"the request took longer than {self._settings.max_seconds:g} seconds",
                    "split the work, or raise the setting max_seconds",
                )
            return result.result()
        finally:
            stop[0] = 1
            gone.cancel()
