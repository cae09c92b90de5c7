"""How a request's tensors were read from its body, and how its results became the reply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire.dtypes import Array
from gradwire.lowering.schedule import aligned_copy
from gradwire_service.problems import JSON_HEADERS, Reply
from gradwire_service.runtime import Call, Run
from gradwire_service.wire.encode import layout, writer_for
from gradwire_service.wire.tensors import Span


class Transcript(ABC):
    """Making one raises LookupError if the handler did more than can be noted."""

    def __init__(self, run: Run) -> None:
        self.arrays = list(map(aligned_copy, run.arrays))  # The plan's inputs.
        self.buffers: list[Array] = []  # Views of those that a body fills, in the same order.
        self.size = sum(x.nbytes for x in run.arrays) + 5 * sum(y.nbytes for y in run.results)
        self._positions = {id(y): position for position, y in enumerate(run.results)}

    @abstractmethod
    def fill(self, body: bytes, scanned: Any, buffers: Sequence[Array]) -> bool:
        """Give False if the numbers are in any way unusual, for the handler to deal with."""

    @abstractmethod
    def write(self, results: Sequence[Array], scanned: Any) -> Reply: ...


class JsonTranscript(Transcript):
    def __init__(self, run: Run, call: Call, content: dict[str, Any], as_b64: bool) -> None:
        super().__init__(run)
        sources = {id(x): tensor for tensor, x in call.numbers.arrays.items()}
        if len(sources) != len(run.arrays):
            raise LookupError
        self._readers = []
        for x, own in zip(run.arrays, self.arrays, strict=True):
            if type((tensor := sources[id(x)]).content) is Span:
                read, buffer = call.numbers.reader(tensor, own)
                self._readers.append((len(self.buffers), read, tensor.content.number))
                self.buffers.append(buffer)
        self._pieces: list[Any] = layout(content, as_b64)
        self._writers = [
            (at, self._positions[id(y)], writer_for(y, as_b64, call.runtime.codec))
            for at, y in enumerate(self._pieces)
            if type(y) is np.ndarray
        ]

    def fill(self, body: bytes, scanned: Any, buffers: Sequence[Array]) -> bool:
        for at, read, number in self._readers:
            if not read(body, scanned[1], number, buffers[at]):
                return False
        return True

    def write(self, results: Sequence[Array], scanned: Any) -> Reply:
        pieces = self._pieces
        for at, position, write in self._writers:
            pieces[at] = write(results[position])
        return Reply(200, b"".join(pieces), JSON_HEADERS)
