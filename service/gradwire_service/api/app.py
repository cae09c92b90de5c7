"""The ASGI application. Routes with JSON bodies take a lean path; FastAPI serves the rest."""

import functools
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gradwire.errors import GradwireError, LimitError, brief
from gradwire.planning.interpreter import StopFlag
from gradwire_service import VERSION
from gradwire_service.api import (
    about,
    catalogue,
    compute,
    datasets,
    jobs,
    models,
    spec,
    training,
    typed_ops,
)
from gradwire_service.api.access import check_access
from gradwire_service.api.routes import Route
from gradwire_service.problems import InvalidField, NotFound, Reply, WrongMethod, problem_reply
from gradwire_service.runtime import Call, NeedsThread, Runtime
from gradwire_service.wire.decode import field_problem
from gradwire_service.wire.encode import encode
from gradwire_service.wire.scanner import PADDING

ROUTES = (*compute.routes, *typed_ops.routes, *models.routes, *training.routes, *catalogue.routes)
ROUTERS = (models.router, catalogue.router, datasets.router, jobs.router, about.routes)
_LOOP_BODY_BYTES = 1 << 20


@functools.lru_cache(4096)
def _match(method: str, path: str) -> tuple[Route, dict[str, str]] | None:
    for route in ROUTES:
        if route.method == method and (found := route.pattern.match(path)):
            return route, found.groupdict()
    return None


class _Exchange:
    """Answers one body. If it must move to a thread, what it has decoded goes with it."""

    def __init__(
        self, runtime: Runtime, route: Route, arguments: dict[str, Any], body: bytes
    ) -> None:
        self._runtime, self._route, self._arguments, self._body = runtime, route, arguments, body
        self._call: Call | None = None

    def answer(self, stop: StopFlag | None = None) -> Reply:
        runtime = self._runtime
        if self._call is None:
            if stop is None and len(self._body) > _LOOP_BODY_BYTES:
                raise NeedsThread
            self._request, numbers = runtime.decoder.decode(self._route.request, self._body)
            self._call = Call(runtime, numbers)
        self._call.stop = stop
        reply = self._route.handler(self._request, self._call, **self._arguments)
        as_b64 = getattr(self._request, "encoding", None) == "b64"
        return Reply(self._call.status or self._route.status, encode(reply, as_b64, runtime.codec))


class App:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._api = runtime, create_api()
        self._api.state.runtime = runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = dict(scope["headers"])
            check_access(self._runtime.settings, scope["path"], headers)
            matched = _match(scope["method"], scope["path"])
            if matched is None:
                return await self._api(scope, receive, send)
            route, in_path = matched
            arguments = route.arguments(in_path, scope["query_string"], headers)
            exchange = _Exchange(
                self._runtime, route, arguments, await self._read_body(headers, receive)
            )
            try:
                reply = exchange.answer()
            except NeedsThread as need:
                reply = await self._runtime.threads.run(exchange.answer, receive(), need.lane)
        except Exception as error:
            reply = problem_reply(error)
        length = (b"content-length", b"%d" % len(reply.body))
        await send(
            {
                "type": "http.response.start",
                "status": reply.status,
                "headers": (*reply.headers, length),
            }
        )
        return await send({"type": "http.response.body", "body": reply.body})

    async def _read_body(self, headers: Mapping[bytes, bytes], receive: Receive) -> bytes:
        limit = self._runtime.settings.max_body_bytes
        chunks, size, promised = [], 0, int(headers.get(b"content-length", 0))
        while max(size, promised) <= limit:
            message = await receive()
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if not message.get("more_body") and size <= limit:
                return b"".join([*chunks, PADDING])
        raise LimitError(
            f"the body is past the limit of {limit:,} bytes",
            'split the batch or send "b64" tensors, or raise the setting max_body_bytes',
        )


_EXPECTED = (
    HTTPException,
    RequestValidationError,
    ClientDisconnect,
    GradwireError,
    OSError,
    DBAPIError,
)


async def _problem(request: Request, error: Exception) -> Response:
    headers = getattr(error, "headers", None) if isinstance(error, HTTPException) else None
    if isinstance(error, HTTPException):
        kind = WrongMethod if error.status_code == 405 else NotFound
        error = kind(
            f"there is no route {request.method} {brief(request.scope['path'])}",
            "see GET /openapi.json",
        )
    elif isinstance(error, RequestValidationError):
        error = field_problem(error.errors()[0])
    elif isinstance(error, ClientDisconnect):
        error = InvalidField("the body was cut short")
    reply = problem_reply(error)
    response = Response(reply.body, reply.status, headers)
    response.raw_headers += reply.headers
    return response


def create_api() -> FastAPI:
    api = FastAPI(
        title="gradwire",
        version=VERSION,
        description="Tensors in; results and gradients out.",
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(_EXPECTED, _problem),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for route in ROUTES:
        spec.describe(api, route)
    for router in ROUTERS:
        api.include_router(router)
    api.openapi = functools.cache(lambda: spec.openapi(api))  # type: ignore[method-assign]
    return api
