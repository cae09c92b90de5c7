"""Does a request of raw tensors again with new bytes, as Replay does one of JSON."""

import itertools
from typing import Any

from gradwire.dtypes import BOOL, UINT8
from gradwire_service.api.v2.messages import raw_headers
from gradwire_service.problems import Reply
from gradwire_service.runtime import Call
from gradwire_service.wire.encode import LAID_OUT
from gradwire_service.wire.scanner import PADDING


class RawReplay:
    def __init__(self, call: Call, content: dict[str, Any]) -> None:
        """Raises LookupError unless every tensor, in and out, is raw and the plan's own."""
        ((entry, arrays, weights, results),), (text, *in_json) = call.runs, content[LAID_OUT]
        given, native = content["given"], entry.plan.native
        if (
            native is None
            or in_json
            or not content["raw"]
            or call.numbers.arrays
            or set(map(id, given)) != set(map(id, arrays))
            or any(x.dtype == BOOL for x in given)
        ):
            raise LookupError
        self._native, self._arrays = native, [*arrays, *entry.plan.prepare(weights)]
        edges = itertools.accumulate(
            (x.nbytes for x in given), initial=-len(call.attached) - len(PADDING)
        )
        self._reads = [
            (x.reshape(-1).view(UINT8).data, slice(*span))
            for x, span in zip(given, itertools.pairwise(edges), strict=True)
        ]
        positions = {id(y): position for position, y in enumerate(results)}
        self._writes = [positions[id(y)] for y in content["raw"]]
        self._text, self._headers = bytes(text), raw_headers(len(text))
        self.size = len(call.attached) + 2 * len(text)

    def __call__(self, body: bytes) -> Reply | None:
        """Give None after a fault in the data, for the handler to explain."""
        view = memoryview(body)
        for target, span in self._reads:
            target[:] = view[span]
        results = self._native(*self._arrays)
        if type(results) is not tuple:
            return None
        return Reply(
            200, b"".join([self._text, *[results[at] for at in self._writes]]), self._headers
        )
