"""One connection: framing, keep-alive, pipelining, back-pressure and time-outs.

A request that is small and has all come is answered inside `data_received`, with no task.
"""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from http import HTTPStatus
from typing import Any, Protocol, TypeAlias

from gradwire_service.budget import Reservation
from gradwire_service.http.head import MOST_HEAD_BYTES, Head
from gradwire_service.http.inbox import Body, Inbox
from gradwire_service.problems import BadRequest, Headers, HeadTooLarge, Reply, TooSlow

_STATUS_LINES = {int(code): f"HTTP/1.1 {code} {code.phrase}\r\n".encode() for code in HTTPStatus}
_PROGRESS_BYTES = 64 << 10  # A client that moves less than this in a time-out is too slow.
_READ_AHEAD_BYTES = 1 << 20
_MOST_AT_ONCE = 32  # Pipelined requests, before other connections get their turn.
_LINGER_SECONDS = 5
_DRAIN_SECONDS = 1  # An idle connection's next request may already be on its way.


class Target(Protocol):
    """What the application makes of one head. It may serve many requests."""

    head: Head
    quick_length: int | None  # The body's, where the request may be answered at once.
    reply_headers: bytes

    def answer(self, body: memoryview) -> "Answer": ...

    async def serve(self, connection: "Connection", body: Body) -> Reply | None: ...

    def refusal(self, error: Exception) -> Reply: ...

    def note(self, status: int, seconds: float, request_id: bytes) -> None: ...


class Later(Protocol):
    def __call__(self, connection: "Connection") -> Awaitable[Reply]: ...


# A future is the cheaper way to answer later: it needs no task.
Answer: TypeAlias = Reply | asyncio.Future[Reply] | Later


class Application(Protocol):
    targets: dict[bytes, Any]
    idle_seconds: float
    keep_alive_seconds: float

    def admit(self, text: bytes) -> Target: ...

    def unreadable(self, error: Exception) -> Target: ...

    def request_id(self, head: Head) -> bytes: ...

    def reservation(self) -> Reservation: ...


class Connection(asyncio.Protocol):
    def __init__(self, application: Application, server_state: Any) -> None:
        self._application, self._state = application, server_state
        self._task: asyncio.Future[Any] | None = None
        self._wanted = 1  # Bytes that must have come before it is worth looking at them.
        self._moved, self._quiet_seconds, self._unsent = 0, 0.0, 0
        self._is_draining = self._is_lingering = False
        self._writable = asyncio.Event()
        self._writable.set()
        self._is_blocked = False
        self._streaming: str | None = None  # "open" or "done", for a reply sent in pieces.
        self.gone = asyncio.Event()
        self.memory = application.reservation()  # Held until the reply has left.

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._inbox = Inbox(transport)
        self._state.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._state.connections.discard(self)
        self._inbox.is_closed = True
        for event in (self.gone, self._writable, self._inbox.changed):
            event.set()
        if not self._task:
            self.memory.release()

    def pause_writing(self) -> None:
        self._is_blocked = True
        self._writable.clear()

    def resume_writing(self) -> None:
        self._is_blocked = False
        self._writable.set()
        asyncio.get_running_loop().call_soon(self._go_on)

    def shutdown(self) -> None:
        """uvicorn calls this at SIGTERM. Replies from now on close the connection."""
        self._is_draining, self._quiet_seconds = True, 0.0

    def tick(self, seconds: float) -> None:
        """Close the connection if the client has been too slow for too long."""
        unsent, inbox = self._transport.get_write_buffer_size(), self._inbox
        waits_for_us = self._task and not (inbox.is_awaited or unsent)
        if waits_for_us or (
            not self._is_lingering and (self._moved >= _PROGRESS_BYTES or unsent < self._unsent)
        ):
            self._moved, self._quiet_seconds = 0, 0.0
        self._unsent, self._quiet_seconds = unsent, self._quiet_seconds + seconds
        is_idle = not (self._task or inbox.size or unsent)
        idle_limit = _DRAIN_SECONDS if self._is_draining else self._application.keep_alive_seconds
        idle_limit = _LINGER_SECONDS if self._is_lingering else idle_limit
        if self._quiet_seconds > (idle_limit if is_idle else self._application.idle_seconds):
            if not (is_idle or unsent):
                self._refuse(
                    TooSlow("the request came too slowly", "raise the setting max_idle_seconds")
                )
            self._transport.abort() if unsent else self._transport.close()

    def data_received(self, data: bytes) -> None:
        if self._is_lingering:
            return
        inbox = self._inbox
        if not inbox.size and not self._task:
            self._quiet_seconds = 0.0
        inbox.chunks.append(data)
        inbox.size += len(data)
        self._moved += len(data)
        if self._task or self._is_blocked:
            inbox.changed.set()
            if inbox.size > _READ_AHEAD_BYTES:
                self._transport.pause_reading()
        elif inbox.size >= self._wanted:
            self._advance()

    def _go_on(self) -> None:
        if not (self._task or self._is_blocked):
            self.memory.release()
            if not self._transport.is_closing():
                self._transport.resume_reading()
                if self._inbox.size >= self._wanted:
                    self._advance()

    def _advance(self) -> None:
        data, start, self._wanted = self._inbox.take_all(), 0, 1
        application = self._application
        for _ in range(_MOST_AT_ONCE):
            began, end = (
                time.perf_counter(),
                data.find(b"\r\n\r\n", start, start + MOST_HEAD_BYTES) + 4,
            )
            if end == 3:
                return self._await_head(data[start:])
            text = data[start:end]
            target: Target = application.targets.get(text) or application.admit(text)
            if target.quick_length is None:
                return self._start(target, began, data[end:], None)
            stop = end + target.quick_length
            if stop > len(data):
                return self._await_body(target, data[start:], stop - start)
            reply = target.answer(memoryview(data)[end:stop])
            if type(reply) is not Reply:
                if callable(reply):
                    return self._start(target, began, data[stop:], reply)
                return self._await_reply(target, began, data[stop:], reply)  # type: ignore[arg-type]
            if not self._send(target, reply, began):
                return self._transport.close()
            if self.memory.size and not self._is_blocked:
                self.memory.release()
            if stop == len(data):
                return None
            start = stop
            if self._is_blocked:
                break
        self._inbox.put_back(data[start:])
        self._transport.pause_reading()
        asyncio.get_running_loop().call_soon(self._go_on)
        return None

    def _await_head(self, data: bytes) -> None:
        if len(data) >= MOST_HEAD_BYTES:
            self._refuse(
                HeadTooLarge(f"the headers are past {MOST_HEAD_BYTES:,} bytes", "send fewer")
            )
        elif b"\n\n" in data:
            self._refuse(
                BadRequest("the request is not valid HTTP/1.1", "end its lines with CR LF")
            )
        else:
            self._inbox.put_back(data)

    def _await_body(self, target: Target, data: bytes, size: int) -> None:
        try:
            self.memory.grow(size)
        except Exception as error:
            self._send(target, target.refusal(error), time.perf_counter(), closes=True)
            return self._linger()
        self._inbox.put_back(data)
        self._wanted = size
        return None

    def _refuse(self, error: Exception) -> None:
        target = self._application.unreadable(error)
        self._send(target, target.refusal(error), time.perf_counter(), closes=True)
        self._linger()

    def _linger(self) -> None:
        """Drop what is still coming: closing now could reset the connection under the reply."""
        self._is_lingering, self._quiet_seconds = True, 0.0
        self._inbox.take_all()
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._transport.write_eof()

    def _await_reply(
        self, target: Target, began: float, rest: bytes, promised: asyncio.Future[Reply]
    ) -> None:
        def send(_: object) -> None:
            error = promised.exception()
            reply = target.refusal(error) if isinstance(error, Exception) else promised.result()
            if not self._send(target, reply, began):
                self._transport.close()
            self._finish()

        self._inbox.put_back(rest)
        self._task = promised
        promised.add_done_callback(send)

    def _start(self, target: Target, began: float, rest: bytes, later: Later | None) -> None:
        self._inbox.put_back(rest)
        self._task = task = asyncio.create_task(self._serve(target, began, later))
        self._state.tasks.add(task)
        task.add_done_callback(self._state.tasks.discard)

    async def _serve(self, target: Target, began: float, later: Later | None) -> None:
        body, self._streaming = Body(self._inbox, target.head), None
        body.is_read |= later is not None
        self._current = target, began
        try:
            reply = await (later(self) if later else target.serve(self, body))
        except Exception as error:
            reply = target.refusal(error)
        goes_on = self._streaming == "done"
        if reply and self._streaming is None and not self._is_lingering:
            goes_on = self._send(target, reply, began, closes=not body.is_read)
        if not body.is_read:
            self._linger()
        elif not goes_on:
            self._transport.close()
        self._finish()

    def _finish(self) -> None:
        self._task = None
        if self.gone.is_set():
            self.memory.release()
        self._go_on()

    def invite_body(self, head: Head) -> None:
        if head.headers.get(b"expect", b"").lower() == b"100-continue":
            self._write([b"HTTP/1.1 100 Continue\r\n\r\n"])

    def _write(self, pieces: Sequence[bytes]) -> None:
        if not (self._is_lingering or self._transport.is_closing()):
            self._transport.writelines(pieces)

    def _opening(
        self, target: Target, status: int, headers: Headers, framing: bytes, began: float
    ) -> bytes:
        request_id = self._application.request_id(target.head)
        target.note(status, time.perf_counter() - began, request_id)
        lines = b"".join(
            [b"%b: %b\r\n" % header for header in (*self._state.default_headers, *headers)]
        )
        return b"%b%b%bx-request-id: %b\r\n%b\r\n" % (
            _STATUS_LINES[status],
            lines,
            target.reply_headers,
            request_id,
            framing,
        )

    def _send(self, target: Target, reply: Reply, began: float, closes: bool = False) -> bool:
        """Tell whether the connection can take another request."""
        status, body, headers = reply
        goes_on = target.head.keeps_alive and not (closes or self._is_draining)
        framing = b"content-length: %d\r\n" % len(body) if status != 204 else b""
        opening = self._opening(
            target,
            status,
            headers,
            framing if goes_on else framing + b"connection: close\r\n",
            began,
        )
        self._write((opening,) if target.head.method == "HEAD" else (opening, body))
        self._quiet_seconds = 0.0
        return goes_on

    async def stream(self, status: int, headers: Headers, piece: bytes, is_last: bool) -> None:
        """Send a reply in pieces, in place of returning it from `Target.serve`."""
        (target, began), pieces = self._current, []
        in_chunks = target.head.keeps_alive
        if self._streaming is None:
            framing = b"transfer-encoding: chunked\r\n" if in_chunks else b"connection: close\r\n"
            pieces.append(self._opening(target, status, headers, framing, began))
        if piece:
            pieces += [b"%x\r\n" % len(piece), piece, b"\r\n"] if in_chunks else [piece]
        self._streaming = "done" if is_last and in_chunks else "open"
        self._write([*pieces, b"0\r\n\r\n"] if is_last and in_chunks else pieces)
        await self._writable.wait()
