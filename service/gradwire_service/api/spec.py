"""Gives FastAPI the routes that are served ahead of it, and finishes the OpenAPI spec."""

import inspect
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from gradwire_service.api.access import OPEN_PATHS
from gradwire_service.api.examples import EXAMPLES
from gradwire_service.api.routes import Route
from gradwire_service.wire.fields import NUMBER_OR_NAME, ProblemDetails

_PROBLEM = {
    "description": "An error.",
    "content": {
        "application/problem+json": {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}
    },
}
_TAGS = {"models": "models", "datasets": "datasets", "jobs": "jobs"}
_TAGS |= dict.fromkeys(("compute", "gradcheck", "analyze", "ops"), "compute")
# pydantic leaves its own names on bounds that follow a validator.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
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


def _simplify(schema: dict[str, Any], is_optional: bool = False) -> None:
    """Leave generators the least to invent: no titles, and no null where a caller may omit."""
    schema.pop("title", None)
    for name in sorted(schema.keys() & _BOUNDS):
        schema[_BOUNDS[name]] = schema.pop(name)
    if is_optional and {"type": "null"} in schema.get("anyOf", ()):
        schema["anyOf"].remove({"type": "null"})
    if schema.get("type") == "integer":
        schema["format"] = "int64"  # Or Go and Java get 32 bits.
        if schema.get("exclusiveMaximum") == 2**63:
            del schema["exclusiveMaximum"]
    # Java's generator fails on "one, or a list", and the list can say either.
    if lists := [one for one in schema.get("anyOf", ()) if one.get("type") == "array"]:
        schema["anyOf"] = lists + [one for one in schema["anyOf"] if one == {"type": "null"}]
    if schema.get("anyOf", [])[:2] == NUMBER_OR_NAME["anyOf"]:
        schema["anyOf"][:2] = [{"$ref": "#/components/schemas/Scalar"}]
    if len(schema.get("anyOf", ())) == 1:
        schema |= schema.pop("anyOf")[0]
        _simplify(schema)
    is_request = schema.get("additionalProperties") is False
    for name, field in schema.get("properties", {}).items():
        _simplify(field, is_request and name not in schema.get("required", ()))
    for part in (schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())):
        if isinstance(part, dict):
            _simplify(part)


def _finish(path: str, operation: dict[str, Any]) -> None:
    operation["tags"] = [_TAGS.get([*path.split("/"), ""][2], "server")]
    operation["responses"].pop("422", None)
    operation["responses"]["default"] = _ERROR if path.startswith("/v2") else _PROBLEM
    if path not in OPEN_PATHS:
        operation["security"] = [{"key": []}]
    for parameter in operation.get("parameters", ()):
        _simplify(parameter["schema"], is_optional=True)
    if example := EXAMPLES.get(operation["operationId"]):
        operation["requestBody"]["content"]["application/json"]["example"] = example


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
    for schema in schemas.values():
        _simplify(schema)
    schemas["Scalar"] = {**NUMBER_OR_NAME, "description": "JSON has no NaN, so that is a string."}
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            _finish(path, operation)
    return spec
