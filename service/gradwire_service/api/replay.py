"""Does a request again with new numbers, without its handler.

Callers send the same request over and over. Where a handler did nothing but read tensors, run one
native plan on them and reply with its results, those steps are noted under the request's envelope
and shapes. Every number is still read, computed and written afresh.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gradwire.errors import GradwireError
from gradwire_service.runtime import Call, Runtime
from gradwire_service.wire.decode import Numbers
from gradwire_service.wire.encode import layout, writer_for
from gradwire_service.wire.tensors import Span

_MOST_BYTES, _MOST_REPLAYS = 32 << 20, 512


class Replay:
    def __init__(self, call: Call, reply: dict[str, Any], as_b64: bool) -> None:
        """Raises LookupError if the handler did more than can be noted."""
        runtime, ((entry, arrays, weights, results),) = call.runtime, call.runs
        native = entry.plan.native
        sources = {id(x): tensor for tensor, x in call.numbers.arrays.items()}
        if native is None or len(sources) != len(arrays):
            raise LookupError
        self._native = native
        self._arrays, self._direct, self._general = list(arrays), [], []
        for position, x in enumerate(arrays):
            if direct := call.numbers.direct_read(sources[id(x)]):
                self._direct.append(direct)  # `x` is a view of what it fills.
            elif type(sources[id(x)].content) is Span:
                self._general.append(
                    (position, sources[id(x)], call.numbers.defaults[sources[id(x)]])
                )
        self._numbers = functools.partial(Numbers, runtime.decoder)
        self._arrays += entry.plan.prepare(weights)
        positions = {id(y): position for position, y in enumerate(results)}
        self._pieces: list[Any] = layout(reply, as_b64)
        self._writes = [
            (at, positions[id(y)], writer_for(y, as_b64, runtime.codec))
            for at, y in enumerate(self._pieces)
            if type(y) is np.ndarray
        ]
        self.size = sum(x.nbytes for x in arrays) + 5 * sum(y.nbytes for y in results)

    def __call__(self, body: bytes, spans: bytes, shapes: bytes) -> bytes | None:
        """Give None if the numbers are in any way unusual, for the handler to deal with."""
        for read, number, array in self._direct:
            if not read(body, spans, number, array):
                return None
        if self._general:
            numbers = self._numbers(body, spans, shapes)
            try:
                for position, tensor, default in self._general:
                    self._arrays[position] = numbers.read("", tensor, default)
            except GradwireError:
                return None
        results, pieces = self._native(*self._arrays), self._pieces
        if type(results) is not tuple:
            return None
        for at, position, write in self._writes:
            pieces[at] = write(results[position])
        return b"".join(pieces)


class Replays:
    """Only the event loop uses them, so each may keep its buffers."""

    def __init__(self, runtime: Runtime) -> None:
        self._generation = runtime.storage.database.generation
        self._seen, self._size = self._generation(), 0
        self._noted: dict[Hashable, Replay] = {}

    def find(self, key: Hashable) -> Any:
        if (generation := self._generation()) != self._seen:  # A name may now mean another version.
            self._seen = generation
            self._forget()
        return self._noted.get(key)

    def note(self, key: Hashable, call: Call, make: Callable[[], Any]) -> None:
        if call.is_repeatable and len(call.runs) == 1:
            try:
                replay = make()
            except LookupError:
                return
            if self._size > _MOST_BYTES or len(self._noted) >= _MOST_REPLAYS:
                self._forget()
            self._noted[key], self._size = replay, self._size + replay.size

    def _forget(self) -> None:
        self._noted, self._size = {}, 0
