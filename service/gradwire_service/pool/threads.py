"""A worker's compute threads, behind a bounded queue."""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from gradwire.errors import StoppedError
from gradwire.planning.interpreter import StopFlag
from gradwire_service.board import QUEUED, Board
from gradwire_service.problems import DeadlinePassed, QueueFull
from gradwire_service.settings import Settings

Result = TypeVar("Result")
_GRACE_SECONDS = 0.5
_THREADS = 4  # They share a core; there are several so that a long request blocks no short one.


class Threads:
    def __init__(self, settings: Settings, board: Board) -> None:
        self._settings, self._gauges = settings, board.mine
        self._executor = ThreadPoolExecutor(_THREADS, "compute")
        self._held: dict[object, int] = {}  # How many requests each piece of work is for.
        self._lanes = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def _in_turn(
        self, work: Callable[[StopFlag], Result], stop: StopFlag, lane: str | None
    ) -> Result:
        async with (
            contextlib.nullcontext()
            if lane is None
            else self._lanes.setdefault(lane, asyncio.Lock())
        ):
            job = self._executor.submit(_unless_stopped, work, stop)
            result = asyncio.wrap_future(job)
            await asyncio.wait([result], timeout=self._settings.max_wait_seconds)
            if job.cancel():  # Only one that has not begun can be cancelled.
                raise QueueFull(
                    f"the request waited {self._settings.max_wait_seconds:g} seconds for a thread",
                    "try again shortly, or raise the setting max_wait_seconds",
                )
            return await result

    async def run(
        self,
        work: Callable[[StopFlag], Result],
        abandoned: Awaitable[object] | None = None,
        lane: str | None = None,
        requests: int = 1,
    ) -> Result:
        """Run `work` until it ends, the deadline passes or the caller has gone."""
        gone = asyncio.ensure_future(abandoned or asyncio.Future())
        stop, settings = StopFlag(1), self._settings
        try:
            if self._gauges[QUEUED] + requests > settings.max_queue:
                raise QueueFull(
                    f"this worker already holds {settings.max_queue} long requests",
                    "try again shortly, or raise the setting max_queue",
                )
            # It keeps its place in the queue until its thread has really let go.
            result = asyncio.ensure_future(self._in_turn(work, stop, lane))
            self._held[result] = requests
            self._gauges[QUEUED] += requests
            result.add_done_callback(self._forget)
            either: list[asyncio.Future[Any]] = [result, gone]
            await asyncio.wait(either, timeout=settings.max_seconds, return_when="FIRST_COMPLETED")
            if not result.done():
                stop[0] = 1
                await asyncio.wait([result], timeout=_GRACE_SECONDS)  # It may be past its commit.
            if not result.done() or isinstance(result.exception(), StoppedError):
                raise DeadlinePassed(
                    f"the request took over {settings.max_seconds:g} seconds, waiting included",
                    "split the work, train in the background, or raise the setting max_seconds",
                )
            return result.result()
        finally:
            stop[0] = 1
            gone.cancel()

    def _forget(self, result: asyncio.Future[Any]) -> None:
        self._gauges[QUEUED] -= self._held.pop(result)
        if not result.cancelled():
            result.exception()  # Nobody may be left to look at it.


def _unless_stopped(work: Callable[[StopFlag], Result], stop: StopFlag) -> Result:
    if stop[0]:
        raise StoppedError
    return work(stop)
