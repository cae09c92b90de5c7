"""Every route. FastAPI describes them all, and serves those that have no JSON body."""

import functools

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gradwire.errors import GradwireError, brief
from gradwire_service import VERSION, console
from gradwire_service.api import (
    about,
    catalogue,
    compute,
    datasets,
    jobs,
    models,
    onnx,
    spec,
    tables,
    training,
    typed_ops,
    v2,
)
from gradwire_service.problems import InvalidField, NotFound, WrongMethod, problem_reply
from gradwire_service.wire.decode import field_problem

ROUTES = (
    *compute.routes,
    *typed_ops.routes,
    *models.routes,
    *training.routes,
    *catalogue.routes,
    *tables.routes,
    *v2.routes,
)
ROUTERS = (
    models.router,
    catalogue.router,
    datasets.router,
    jobs.router,
    about.routes,
    onnx.router,
    v2.router,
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
    reply = problem_reply(error, request.scope["path"])
    response = Response(reply.body, reply.status, headers)
    response.raw_headers += reply.headers
    return response


def create_api() -> FastAPI:
    api = FastAPI(
        title="gradwire",
        version=VERSION,
        description="Tensors in; results and gradients out.",
        docs_url=None,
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
    api.include_router(console.router)
    api.openapi = functools.cache(lambda: spec.openapi(api))  # type: ignore[method-assign]
    return api


def operation_names() -> list[str]:
    """They label the metrics."""
    named = (route for router in ROUTERS for route in router.routes)
    return [*(route.handler.__name__ for route in ROUTES), *(route.name for route in named)]  # type: ignore[attr-defined]
