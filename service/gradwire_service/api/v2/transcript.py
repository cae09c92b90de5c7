"""What is noted of the protocol's requests: raw tensors, and the id that a reply repeats."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import orjson

from gradwire.dtypes import BOOL, UINT8, Array
from gradwire_service.problems import Headers, Reply
from gradwire_service.replay.transcript import JsonTranscript, Transcript
from gradwire_service.runtime import Call, Run
from gradwire_service.wire.encode import LAID_OUT
from gradwire_service.wire.scanner import PADDING

LENGTH_HEADER = b"inference-header-content-length"
_PLAIN_ID = re.compile(rb'"id"\s*:\s*("[\w.:=/+-]{0,128}")')


def raw_headers(json_length: int) -> Headers:
    return (b"content-type", b"application/octet-stream"), (LENGTH_HEADER, b"%d" % json_length)


def without_id(text: bytes) -> tuple[bytes, bytes]:
    """Cut out what may be the request's id, with its quotes, since each request has another."""
    if text.count(b'"id"') == 1 and b"\\u" not in text and (found := _PLAIN_ID.search(text)):
        return text[: found.start(1)] + b'""' + text[found.end(1) :], found[1]
    return text, b""


class _Opening:
    """The start of a reply. An id is its first field, and the last of what was scanned."""

    def __init__(self, text: bytes, request_id: str | None, scanned: Any) -> None:
        quoted = b"" if request_id is None else orjson.dumps(request_id)
        if quoted != scanned[-1]:
            raise LookupError
        self._before = b'{"id":' if quoted else b""
        self._after = bytes(text[len(self._before + quoted) :])

    def __call__(self, scanned: Any) -> bytes:
        return b"".join((self._before, scanned[-1], self._after))


class TextTranscript(JsonTranscript):
    def __init__(self, run: Run, call: Call, content: dict[str, Any], scanned: Any) -> None:
        if content["raw"]:
            raise LookupError
        super().__init__(run, call, content, as_b64=False)
        self._opening = _Opening(self._pieces[0], content["id"], scanned)

    def write(self, results: Sequence[Array], scanned: Any) -> Reply:
        self._pieces[0] = self._opening(scanned)
        return super().write(results, scanned)


class RawTranscript(Transcript):
    """Every tensor, in and out, must be raw and the plan's own."""

    def __init__(self, run: Run, call: Call, content: dict[str, Any], scanned: Any) -> None:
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
        self._opening = _Opening(text, content["id"], scanned)
        self.size += 2 * len(text)

    def fill(self, body: bytes, scanned: Any, buffers: Sequence[Array]) -> bool:
        view = memoryview(body)
        for at, span in enumerate(self._spans):
            buffers[at].data[:] = view[span]
        return True

    def write(self, results: Sequence[Array], scanned: Any) -> Reply:
        pieces: list[Any] = [self._opening(scanned), *[results[at] for at in self._order]]
        return Reply(200, b"".join(pieces), raw_headers(len(pieces[0])))
