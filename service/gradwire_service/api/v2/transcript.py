"""What is noted of a request whose tensors are raw bytes."""

import itertools
from collections.abc import Sequence
from typing import Any

from gradwire.dtypes import BOOL, UINT8, Array
from gradwire_service.problems import Reply
from gradwire_service.replay.transcript import Transcript
from gradwire_service.runtime import Call, Run
from gradwire_service.wire.encode import LAID_OUT
from gradwire_service.wire.scanner import PADDING


class RawTranscript(Transcript):
    """Every tensor, in and out, must be raw and the plan's own."""

    def __init__(self, run: Run, call: Call, content: dict[str, Any], reply: Reply) -> None:
        super().__init__(run)
        given, (text, *in_json) = content["given"], content[LAID_OUT]
        if (
            in_json
            or not content["raw"]
            or call.numbers.arrays
            or len(given) != len(run.arrays)
            or any(x.dtype == BOOL for x in given)
        ):
            raise LookupError
        edges = itertools.accumulate(
            (x.nbytes for x in given), initial=-len(call.attached) - len(PADDING)
        )
        spans = dict(zip(map(id, given), itertools.pairwise(edges), strict=True))
        self._spans = [slice(*spans[id(x)]) for x in run.arrays]
        self.buffers = [x.reshape(-1).view(UINT8) for x in self.arrays]
        self._order = [self._positions[id(y)] for y in content["raw"]]
        self._text, self._headers = bytes(text), reply.headers
        self.size += 2 * len(text)

    def fill(self, body: bytes, scanned: Any, buffers: Sequence[Array]) -> bool:
        view = memoryview(body)
        for at, span in enumerate(self._spans):
            buffers[at].data[:] = view[span]
        return True

    def write(self, results: Sequence[Array]) -> Reply:
        pieces: list[Any] = [results[at] for at in self._order]
        return Reply(200, b"".join([self._text, *pieces]), self._headers)
