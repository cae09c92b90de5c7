"""Gives FastAPI the routes that are served ahead of it, and finishes the OpenAPI spec."""

import inspect
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from gradwire_service.api.access import OPEN_PATHS
from gradwire_service.api.routes import Route
from gradwire_service.wire.fields import ProblemDetails

_PROBLEM = {
    "description": "An error.",
    "content": {
        "application/problem+json": {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}
    },
}
_MESSAGE = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_ERROR = {"description": "An error.", "content": {"application/json": {"schema": _MESSAGE}}}


def describe(api: FastAPI, route: Route) -> None:
    """FastAPI reads the schemas from a signature. It never gets the route's requests."""

    def endpoint() -> None: ...

    endpoint.__signature__ = inspect.Signature(route.parameters)  # type: ignore[attr-defined]
    api.add_api_route(
        route.path,
        endpoint,
        methods=[route.method],
        response_model=route.reply,
        name=route.handler.__name__,
        description=route.handler.__doc__,
        **route.spec,
    )


def openapi(api: FastAPI) -> dict[str, Any]:
    spec = get_openapi(
        title=api.title,
        version=api.version,
        description=api.description,
        routes=api.routes,
        separate_input_output_schemas=False,  # Such pairs make client generators drop routes.
    )
    schemas = spec["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    schemas["ProblemDetails"] = ProblemDetails.model_json_schema()
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = _ERROR if path.startswith("/v2") else _PROBLEM
            if path not in OPEN_PATHS:
                operation["security"] = [{"key": []}]
    return spec
