"""The noted requests of one worker. Only its event loop uses them, so each keeps its buffers."""

from asyncio import Future
from collections.abc import Callable, Hashable
from typing import Any

from gradwire_service.board import CONNECTIONS
from gradwire_service.problems import Reply
from gradwire_service.replay.batches import batches_for
from gradwire_service.replay.transcript import Transcript
from gradwire_service.runtime import LOOP_SECONDS, Call, Run, Runtime

_MOST_BYTES, _MOST_REPLAYS = 32 << 20, 512


class Replay:
    def __init__(self, run: Run, call: Call, transcribe: Callable[[Run], Transcript]) -> None:
        """Raises LookupError unless the call can be done again."""
        plan, self._gauges = run.entry.plan, call.runtime.board.mine
        self._is_long = call.stop is not None
        if plan.native is None or (self._is_long and plan.seconds <= LOOP_SECONDS):
            raise LookupError  # What took it to a thread may not last.
        stacker = call.stacker()
        if self._is_long and not stacker:
            raise LookupError
        self._native, self._transcript = plan.native, transcribe(run)
        self._batches = batches_for(stacker, self._transcript, call.runtime) if stacker else None
        self._arrays = [*self._transcript.arrays, *plan.prepare(run.weights)]
        self.size = self._transcript.size

    def __call__(self, body: bytes, scanned: Any) -> Reply | Future[Reply] | None:
        """Give None to leave the request to its handler."""
        if self._is_long or (self._batches and self._gauges[CONNECTIONS] > 1):
            return self._batches.join(body, scanned) if self._batches else None
        transcript = self._transcript
        if not transcript.fill(body, scanned, transcript.buffers):
            return None
        results = self._native(*self._arrays)
        return transcript.write(results, scanned) if type(results) is tuple else None


class Replays:
    def __init__(self, runtime: Runtime) -> None:
        self._generation = runtime.storage.database.generation
        self.seen, self._size = self._generation(), 0
        self._noted: dict[Hashable, Replay] = {}

    def find(self, outline: Hashable) -> Replay | None:
        if (generation := self._generation()) != self.seen:  # A name may now mean another version.
            self.seen = generation
            self._forget()
        return self._noted.get(outline)

    def note(self, outline: Hashable, replay: Replay, seen: int) -> None:
        """`seen` is from before the handler began."""
        if seen == self.seen:
            if self._size > _MOST_BYTES or len(self._noted) >= _MOST_REPLAYS:
                self._forget()
            self._noted[outline], self._size = replay, self._size + replay.size

    def _forget(self) -> None:
        self._noted, self._size = {}, 0
