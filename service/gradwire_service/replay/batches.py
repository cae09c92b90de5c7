"""Runs requests of one outline as one stack of rows, so that the weights are read only once.

A batch takes the requests that the event loop has read in one turn, or that came while the batch
before it ran. It never waits for more.
"""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import DataError, LimitError
from gradwire.models.stacking import Stacker
from gradwire.planning.interpreter import StopFlag
from gradwire_service import metrics
from gradwire_service.problems import Reply
from gradwire_service.replay.transcript import Transcript
from gradwire_service.runtime import Call, NeedsThread, Runtime

_MOST_BYTES = 4 << 20
Outcome: TypeAlias = Sequence[Array] | Exception


class _Batch:
    def __init__(self, like: Sequence[Array], most: int) -> None:
        self.slots = [np.empty((most, *x.shape), x.dtype) for x in like]
        self.replies: dict[asyncio.Future[Reply], Any] = {}  # With what was scanned for each.


class Batches:
    def __init__(
        self, stacker: Stacker, transcript: Transcript, runtime: Runtime, most: int
    ) -> None:
        self._stacker, self._transcript, self._runtime = stacker, transcript, runtime
        self._most = most
        self._open: _Batch | None = None
        self._running: set[asyncio.Task[None]] = set()

    def join(self, body: bytes, scanned: Any) -> asyncio.Future[Reply] | None:
        loop, batch = asyncio.get_running_loop(), self._open
        if batch is None:
            batch = self._open = _Batch(self._transcript.buffers, self._most)
            if not self._running:
                loop.call_soon(self._close)
        count = len(batch.replies)
        if not self._transcript.fill(body, scanned, [slots[count] for slots in batch.slots]):
            return None
        batch.replies[reply := loop.create_future()] = scanned
        if count + 1 == self._most:
            self._close()
        return reply

    def _close(self) -> None:
        batch, self._open = self._open, None
        if not (batch and batch.replies):
            return
        try:
            self._settle(batch, self._outcomes(batch))
        except NeedsThread:
            task = asyncio.create_task(self._run_on_thread(batch))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            task.add_done_callback(lambda _: self._close())
        except Exception as error:
            self._fail(batch, error)

    async def _run_on_thread(self, batch: _Batch) -> None:
        work = functools.partial(self._outcomes, batch)
        try:
            self._settle(batch, await self._runtime.threads.run(work, requests=len(batch.replies)))
        except Exception as error:
            self._fail(batch, error)

    def _outcomes(self, batch: _Batch, stop: StopFlag | None = None) -> Sequence[Outcome]:
        call, count = Call(self._runtime, stop), len(batch.replies)

        def run(first: int, end: int) -> Sequence[Outcome]:
            stacks = [
                slots[first:end].reshape(-1).view(x.dtype).reshape(-1, *x.shape[1:])
                for slots, x in zip(batch.slots, self._transcript.arrays, strict=True)
            ]
            try:
                return self._stacker.run(stacks, call)
            except (DataError, LimitError) as error:  # Alone, each meets only its own.
                if end - first == 1:
                    return [error]
                return [one for n in range(first, end) for one in run(n, n + 1)]

        try:
            return run(0, count)
        finally:
            call.memory.release()

    def _settle(self, batch: _Batch, outcomes: Sequence[Outcome]) -> None:
        if len(outcomes) > 1:
            metrics.count(self._runtime.board, "batched_requests", len(outcomes))
        for (reply, scanned), outcome in zip(batch.replies.items(), outcomes, strict=True):
            if isinstance(outcome, Exception):
                reply.set_exception(outcome)
            else:
                reply.set_result(self._transcript.write(outcome, scanned))

    def _fail(self, batch: _Batch, error: Exception) -> None:
        for reply in batch.replies:
            if not reply.done():
                reply.set_exception(error)


def batches_for(stacker: Stacker, transcript: Transcript, runtime: Runtime) -> Batches | None:
    most = min(
        stacker.most_calls, _MOST_BYTES // max(transcript.size, 1), runtime.settings.max_queue
    )
    is_all_filled = len(transcript.buffers) == len(transcript.arrays)
    return Batches(stacker, transcript, runtime, most) if most > 1 and is_all_filled else None
