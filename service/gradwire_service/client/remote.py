"""Calls on a server, with every failure as one sentence."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx


class Failure(Exception):
    pass


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        # A server's own setting may list several keys, and any of them will do.
        key = (api_key or "").partition(",")[0].strip()
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._client = httpx.Client(
            headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
            timeout=httpx.Timeout(None, connect=10),  # The server keeps the deadline.
        )

    def call(self, method: str, *path: str, **request: Any) -> Any:
        # Dots are escaped too, or the name ".." would lead to another route.
        parts = (quote(part, safe="").replace(".", "%2E") for part in path)
        try:
            reply = self._client.request(method, "/".join([self._url, "v1", *parts]), **request)
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise Failure(
                f"no answer from {self._url}: {error}. Fix: start `gradwire serve`, or give --url."
            ) from None
        if "json" not in reply.headers.get("content-type", ""):
            raise Failure(f"{self._url} answered {reply.status_code}, and not as gradwire does.")
        if reply.status_code == 401:
            raise Failure("the server needs a valid key. Fix: set GRADWIRE_API_KEY.")
        if not reply.is_success:
            raise Failure(reply.json().get("detail", reply.text))
        return reply.json()

    def pages(self, *path: str) -> Iterator[Any]:
        """Give every item of a list."""
        after: dict[str, Any] | None = {}
        while after is not None:
            page = self.call("GET", *path, params=after)
            yield from page[path[-1]]
            after = page["next"] and {"after": page["next"]}
