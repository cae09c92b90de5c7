"""The ASGI application. Routes with JSON bodies take a lean path; FastAPI serves the rest."""

import functools
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from gradwire.errors import LimitError, brief
from gradwire.planning.interpreter import StopFlag
from gradwire_service import VERSION
from gradwire_service.api import about, compute, spec, typed_ops
from gradwire_service.api.access import check_access
from gradwire_service.api.routes import Route
from gradwire_service.problems import NotFound, Reply, WrongMethod, problem_reply
from gradwire_service.runtime import Call, NeedsThread, Runtime
from gradwire_service.wire.encode import encode
from gradwire_service.wire.scanner import PADDING

ROUTES = (*compute.routes, *typed_ops.routes)
_LOOP_BODY_BYTES = 1 << 20


class _Exchange:
    """Answers one body. If it must move to a thread, what it has decoded goes with it."""

    def __init__(self, runtime: Runtime, route: Route, body: bytes) -> None:
        self._runtime, self._route, self._body = runtime, route, body
        self._call: Call | None = None

    def answer(self, stop: StopFlag | None = None) -> Reply:
        runtime = self._runtime
        if self._call is None:
            if stop is None and len(self._body) > _LOOP_BODY_BYTES:
                raise NeedsThread
            self._request, numbers = runtime.decoder.decode(self._route.request, self._body)
            self._call = Call(runtime, numbers)
        self._call.stop = stop
        reply = self._route.handler(self._request, self._call)
        as_b64 = getattr(self._request, "encoding", None) == "b64"
        return Reply(200, encode(reply, as_b64, runtime.codec))


class App:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._api = runtime, create_api()
        self._api.state.runtime = runtime
        self._routes = {route.path: route for route in ROUTES}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = dict(scope["headers"])
            check_access(self._runtime.settings, scope["path"], headers)
            route = self._routes.get(scope["path"]) if scope["method"] == "POST" else None
            if route is None:
                return await self._api(scope, receive, send)
            exchange = _Exchange(self._runtime, route, await self._read_body(headers, receive))
            try:
                reply = exchange.answer()
            except NeedsThread:
                reply = await self._runtime.threads.run(exchange.answer, receive())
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


async def _routing_problem(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    kind = WrongMethod if error.status_code == 405 else NotFound
    reply = problem_reply(
        kind(
            f"there is no route {request.method} {brief(request.url.path)}", "see GET /openapi.json"
        )
    )
    return Response(reply.body, reply.status, error.headers, "application/problem+json")


def create_api() -> FastAPI:
    api = FastAPI(
        title="gradwire",
        version=VERSION,
        description="Tensors in; results and gradients out.",
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={HTTPException: _routing_problem},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for route in ROUTES:
        spec.describe(api, route)
    api.include_router(about.routes)
    api.openapi = functools.cache(lambda: spec.openapi(api))  # type: ignore[method-assign]
    return api
