"""Runs an ASGI application on one request."""

from typing import Any

from starlette.types import ASGIApp, Message

from gradwire_service.http.connection import Connection
from gradwire_service.http.head import Head
from gradwire_service.http.inbox import Body
from gradwire_service.problems import Reply


def scope_for(head: Head) -> dict[str, Any]:
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "http",
        "method": head.method,
        "root_path": "",
        "path": head.path,
        "query_string": head.query,
        "headers": list(head.headers.items()),
    }


async def run_asgi(
    app: ASGIApp, scope: dict[str, Any], head: Head, connection: Connection, body: Body
) -> Reply | None:
    """Give the reply, unless it has been streamed."""
    pieces, start = body.pieces(), dict[str, Any]()
    reply, received, is_streaming = None, "nothing", False

    async def receive() -> Message:
        nonlocal received
        if received == "all":
            await connection.gone.wait()
            return {"type": "http.disconnect"}
        if received == "nothing":
            connection.invite_body(head)
        piece = await anext(pieces, None)
        received = "all" if piece is None else "some"
        return {"type": "http.request", "body": piece or b"", "more_body": piece is not None}

    async def send(message: Message) -> None:
        nonlocal reply, is_streaming
        if message["type"] == "http.response.start":
            start.update(message)
            return
        headers = tuple(one for one in start.get("headers", ()) if one[0] != b"content-length")
        piece, is_last = bytes(message.get("body", b"")), not message.get("more_body")
        if is_last and not is_streaming:
            reply = Reply(start["status"], piece, headers)
        else:
            is_streaming = True
            await connection.stream(start["status"], headers, piece, is_last)

    await app(scope, receive, send)
    return reply
