"""Takes each request from its head to its reply: access, routing, limits, metrics and logs."""

import contextlib
import functools
import itertools
import logging
import os
import re
from collections.abc import Awaitable, Hashable
from typing import Any

from gradwire.errors import LimitError
from gradwire.planning.interpreter import StopFlag
from gradwire_service.api import access
from gradwire_service.api.app import ROUTES, create_api, operation_names
from gradwire_service.api.routes import Route
from gradwire_service.board import BUSY
from gradwire_service.budget import Reservation
from gradwire_service.http.asgi import run_asgi, scope_for
from gradwire_service.http.connection import Answer, Connection
from gradwire_service.http.head import Head, parse_head
from gradwire_service.http.inbox import Body
from gradwire_service.logs import log
from gradwire_service.metrics import Metrics
from gradwire_service.problems import Problem, Reply, problem_reply
from gradwire_service.replay.replays import Replay, Replays
from gradwire_service.runtime import Call, NeedsThread, Runtime
from gradwire_service.wire.decode import Numbers
from gradwire_service.wire.scanner import PADDING

_QUICK_BODY_BYTES = 1 << 20
_MOST_TARGETS, _LONGEST_KEPT_HEAD = 1024, 2048
_CALLERS_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_NO_HEAD = Head("", "", b"", {}, None, False)
_OTHER = "other"


@functools.lru_cache(1024)
def _match(method: str, path: str, query: bytes) -> tuple[Route, dict[str, Any]] | None:
    for route in ROUTES:
        if route.method == method and (found := route.pattern.match(path)):
            return route, route.arguments(found.groupdict(), query)
    return None


async def _settled(answer: Answer, connection: Connection) -> Reply:
    if isinstance(answer, Reply):
        return answer
    return await (answer(connection) if callable(answer) else answer)


class Front:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.api = runtime, create_api()
        self.metrics = Metrics(runtime.board, [*operation_names(), _OTHER])
        self.api.state.runtime, self.api.state.metrics = runtime, self.metrics
        self.replays, self.gauges = Replays(runtime), runtime.board.mine
        self.idle_seconds = runtime.settings.max_idle_seconds
        self.keep_alive_seconds = runtime.settings.keep_alive_seconds
        self.logs_requests = log.isEnabledFor(logging.DEBUG)
        # Callers repeat their heads byte for byte, so each is judged once.
        self.targets: dict[bytes, _Target] = {}
        self._id_form, self._ids = os.urandom(6).hex().encode() + b"-%x", itertools.count()

    def admit(self, text: bytes) -> "_Target":
        try:
            target = _Target(self, parse_head(text))
        except Problem as error:
            return self.unreadable(error)
        if target.route and len(text) <= _LONGEST_KEPT_HEAD:
            if len(self.targets) >= _MOST_TARGETS:
                self.targets.clear()
            self.targets[text] = target
        return target

    def unreadable(self, error: Exception) -> "_Target":
        return _Target(self, _NO_HEAD, error)

    def request_id(self, head: Head) -> bytes:
        given = head.headers.get(b"x-request-id")
        return given if given and _CALLERS_ID.fullmatch(given) else self._id_form % next(self._ids)

    def reservation(self) -> Reservation:
        return Reservation.for_bodies(self.runtime.board, self.runtime.settings)


class _Target:
    def __init__(self, front: Front, head: Head, error: Exception | None = None) -> None:
        self.front, self.head, self._error = front, head, error
        self.route: Route | None = None
        self._scope: dict[str, Any] = {}
        self._meter, settings = front.metrics.meters[_OTHER], front.runtime.settings
        self.reply_headers = access.cors_headers(settings, head)
        self._is_preflight = head.method == "OPTIONS" and b"allow-origin" in self.reply_headers
        try:
            if not (error or self._is_preflight):
                self._find_route()
        except (Problem, LimitError) as refusal:
            self._error, self.route = refusal, None
        is_plain = not head.headers.keys() & {b"expect", b"content-encoding"}
        is_quick = is_plain and head.length is not None and head.length <= _QUICK_BODY_BYTES
        self.quick_length = head.length if is_quick and (self.route or self._error) else None

    def _find_route(self) -> None:
        head, settings = self.head, self.front.runtime.settings
        self.only_predicts = access.only_predicts(settings, head)
        if matched := _match(head.method, head.path, head.query):
            self.route, arguments = matched
            self._meter = self.front.metrics.meters[self.route.handler.__name__]
            self.arguments = arguments | self.route.header_arguments(head.headers)
            self._key = repr((head.path, head.query, self.arguments, self.only_predicts))
            self._outline = self.route.outliner(self.front.runtime, head.headers)
            self._check_size(head.length or 0)
            database = self.front.runtime.storage.database
            self._caught_up = database.is_remote and "name" in arguments and database.caught_up

    def _check_size(self, size: int) -> None:
        if size > (limit := self.front.runtime.settings.max_body_bytes):
            raise LimitError(
                f"the body is past the limit of {limit:,} bytes",
                'split the batch or send "b64" tensors, or raise the setting max_body_bytes',
            )

    def answer(self, body: memoryview) -> Answer:
        if self._error:
            return self.refusal(self._error)
        if self._caught_up and (reading := self._caught_up()):
            return functools.partial(self._answer_after, reading, b"".join((body, PADDING)))
        return self._answer(b"".join((body, PADDING)))

    async def _answer_after(
        self, reading: Awaitable[None], body: bytes, connection: Connection
    ) -> Reply:
        """Another replica may have changed what the model's name means."""
        await reading
        return await _settled(self._answer(body), connection)

    def _answer(self, body: bytes) -> Answer:
        self.front.gauges[BUSY] = 1
        try:
            outline, scanned = self._outline(body)
            replay = self.front.replays.find(key := (self._key, outline))
            if replay and (reply := replay(body, scanned)):
                return reply
            exchange = _Exchange(self, body, scanned, key if outline else None)
            try:
                return exchange.answer_on_loop()
            except NeedsThread as need:
                return functools.partial(exchange.answer_on_thread, lane=need.lane)
        except Exception as error:
            return self.refusal(error)

    async def serve(self, connection: Connection, body: Body) -> Reply | None:
        if self._error:
            return self.refusal(self._error)
        if self._is_preflight:
            return Reply(204, b"", ())
        if self.route is None:
            self._scope = scope_for(self.head)
            return await run_asgi(self.front.api, self._scope, self.head, connection, body)
        connection.memory.grow(2 * (self.head.length or 0))  # The pieces, and then the whole.
        connection.invite_body(self.head)
        pieces, size = [], 0
        async for piece in body.pieces():
            self._check_size(size := size + len(piece))
            connection.memory.grow(2 * size)
            pieces.append(piece)
        whole, pieces = b"".join([*pieces, PADDING]), []
        if self._caught_up and (reading := self._caught_up()):
            await reading
        if size > _QUICK_BODY_BYTES:
            self.front.gauges[BUSY] = 1
            return await _Exchange(self, whole).answer_on_thread(connection)
        return await _settled(self._answer(whole), connection)

    def refusal(self, error: Exception) -> Reply:
        reply = problem_reply(error, self.head.path)
        # Its frames hold the body, in a cycle that the collector would be slow to notice.
        error.__traceback__ = error.__context__ = None
        return reply

    def note(self, status: int, seconds: float, request_id: bytes) -> None:
        meter = self._meter
        if self._scope:
            meter = self.front.metrics.meters.get(
                getattr(self._scope.get("route"), "name", ""), meter
            )
        meter.note(status, seconds)
        if status >= 500 or self.front.logs_requests:
            fields: dict[str, Any] = {
                "request_id": request_id.decode(),
                "method": self.head.method,
                "path": self.head.path[:300],
            }
            fields |= {"status": status, "seconds": round(seconds, 6)}
            log.log(
                logging.WARNING if status >= 500 else logging.DEBUG,
                "request",
                extra={"fields": fields},
            )


class _Exchange:
    """Answers one body. If it must move to a thread, what it has decoded goes with it."""

    def __init__(
        self, target: _Target, body: bytes, scanned: Any = None, outline: Hashable = None
    ) -> None:
        self._target, self._body, self._scanned, self._outline = target, body, scanned, outline
        self._call, self._seen = Call(target.front.runtime), target.front.replays.seen
        self._call.only_predicts = target.only_predicts
        self._decoded: tuple[Any, Numbers] | None = None

    def _answer(self, stop: StopFlag | None = None) -> tuple[Reply, Replay | None]:
        target, call, route = self._target, self._call, self._target.route
        assert route
        call.stop, call.runs, headers = stop, 0, target.head.headers
        try:
            self._decoded = self._decoded or route.decode(call, self._body, self._scanned, headers)
            request, call.numbers = self._decoded
            content = route.handler(request, call, **target.arguments)
            reply = route.encode(content, request, call, headers)
            if self._outline and call.is_repeatable and call.runs == 1 and call.last_run:
                transcribe = functools.partial(
                    route.transcript, content, request, call, self._scanned
                )
                with contextlib.suppress(LookupError, NeedsThread):
                    return reply, Replay(call.last_run, call, transcribe)
            return reply, None
        finally:
            call.memory.release()
            call.numbers = call.runtime.no_numbers  # They refer to the call, and hold the body.

    def _noted(self, reply: Reply, replay: Replay | None) -> Reply:
        if replay:
            self._target.front.replays.note(self._outline, replay, self._seen)
        return reply

    def answer_on_loop(self) -> Reply:
        return self._noted(*self._answer())

    async def answer_on_thread(self, connection: Connection, lane: str | None = None) -> Reply:
        connection.memory.grow(len(self._body))
        threads = self._target.front.runtime.threads
        reply = self._noted(*await threads.run(self._answer, connection.gone.wait(), lane))
        connection.memory.hold(len(reply.body))
        return reply
