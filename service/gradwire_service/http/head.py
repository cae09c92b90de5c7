"""A request's line and headers, parsed by httptools."""

import contextlib
from typing import NamedTuple
from urllib.parse import unquote

import httptools

from gradwire_service.problems import BadRequest

MOST_HEAD_BYTES = 32 << 10


class Head(NamedTuple):
    method: str
    path: str
    query: bytes
    headers: dict[bytes, bytes]  # Names are in lower case, and repeated values joined.
    length: int | None  # None for a chunked body.
    keeps_alive: bool


class _Collector:
    url, is_complete = b"", False

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.parser = httptools.HttpRequestParser(self)

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        name, value = name.lower(), value.strip()
        self.headers[name] = self.headers[name] + b", " + value if name in self.headers else value

    def on_headers_complete(self) -> None:
        self.is_complete = True
        self.keeps_alive = (
            self.parser.should_keep_alive() and self.parser.get_http_version() == "1.1"
        )


def parse_head(text: bytes) -> Head:
    found = _Collector()
    try:
        with contextlib.suppress(httptools.HttpParserUpgrade):  # An offer that we need not take up.
            found.parser.feed_data(text)
        url, method = httptools.parse_url(found.url), found.parser.get_method().decode()
    except httptools.HttpParserError:
        found.is_complete = False
    finally:
        del found.parser  # They refer to each other.
    headers, coding = found.headers, found.headers.get(b"transfer-encoding")
    if not found.is_complete or (coding is not None and coding.lower() != b"chunked"):
        raise BadRequest("the request is not valid HTTP/1.1", "check its line and headers")
    length = None if coding else int(headers.get(b"content-length", b"0").lstrip(b"0") or 0)
    return Head(
        method, unquote(url.path or b"/"), url.query or b"", headers, length, found.keeps_alive
    )
