"""Inference. Derivatives travel as further inputs and outputs, under names with a prefix."""

import functools
import math
from typing import Annotated, Any, TypeAlias

from fastapi import Header

from gradwire import models
from gradwire.dtypes import Array
from gradwire.errors import brief
from gradwire.models.definition import is_free
from gradwire_service.api.models import predicted
from gradwire_service.api.routes import Routes
from gradwire_service.api.v2.messages import (
    BARE,
    InferReply,
    InferRequest,
    InferRoute,
    from_bytes,
    lay_out,
    read_inputs,
)
from gradwire_service.problems import InvalidField
from gradwire_service.runtime import Call
from gradwire_service.wire.fields import Name

GRADIENT, JACOBIAN, COTANGENT = "gradient/", "jacobian/", "cotangent/"
# The route reads these headers itself. Declaring them sets apart the requests that differ in them.
Optional: TypeAlias = Annotated[str | None, Header()]
Path: TypeAlias = tuple[str, ...]  # To a tensor in a prediction.


def _path(definition: models.Definition, name: str) -> Path:
    if name in definition.outputs:
        return "outputs", name
    if name.startswith(GRADIENT):
        return "gradients", name.removeprefix(GRADIENT)
    if name.startswith(JACOBIAN):
        for x in sorted(definition.inputs, key=len, reverse=True):
            if (both := name.removeprefix(JACOBIAN)).endswith(f"/{x}"):
                return "jacobians", both.removesuffix(f"/{x}"), x
        raise InvalidField(f"{brief(name)} names no input", f"write {JACOBIAN}OUTPUT/INPUT")
    return "outputs", name


@functools.lru_cache(256)
def _question(
    definition: models.Definition, names: Path, weighted: Path, program: str | None
) -> tuple[models.Question, dict[str, Path]]:
    paths = {name: _path(definition, name) for name in names}

    def asked(kind: str, position: int) -> list[str]:
        return [path[position] for path in paths.values() if path[0] == kind]

    outputs = tuple(dict.fromkeys([*asked("outputs", 1), *asked("jacobians", 1), *weighted]))
    by = tuple(dict.fromkeys(asked("jacobians", 2)))
    return models.Question(program, outputs or None, tuple(asked("gradients", 1)), by), paths


def _bare_input(definition: models.Definition, call: Call) -> dict[str, Array]:
    """Rows are taken as one if another size is free too."""
    (name, x), *others = definition.inputs.items() or [("", None)]
    if others or x is None or sum(map(is_free, x.shape[1:])) > 1:
        raise InvalidField(
            "a body with no JSON needs a model with one input, and one free size besides its rows",
            "put the JSON part first",
        )
    shape = [1 if is_free(size) else int(size) for size in x.shape]
    for axis in [axis for axis, size in enumerate(x.shape) if is_free(size)][-1:]:
        shape[axis] = len(call.attached) // max(math.prod(shape) * x.dtype.itemsize, 1)
    return {name: from_bytes(name, call.attached, shape, x.dtype, call)}


def _infer(request: InferRequest, call: Call, name: str, version: str | None) -> dict[str, Any]:
    loaded = call.runtime.models.serving(name, version, call)
    definition, program = loaded.model.definition, request.parameters.get("program")
    if not isinstance(program, str | None):
        raise InvalidField(f"the parameter 'program' is {brief(program)}", "give text")
    inputs = _bare_input(definition, call) if request is BARE else read_inputs(request, call)
    given = list(inputs.values())
    cotangents = {
        key.removeprefix(COTANGENT): inputs.pop(key)
        for key in list(inputs)
        if key.startswith(COTANGENT) and key not in definition.inputs
    }
    names = tuple(one.name for one in request.outputs)
    question, paths = _question(definition, names, tuple(cotangents), program)
    reply = predicted(loaded.model, inputs, question, cotangents or None, call)
    outputs: dict[str, Any] = {
        key: functools.reduce(lambda part, step: part[step], path, reply)
        for key, path in paths.items()
    }
    fields = {} if request.id is None else {"id": request.id}
    fields |= {"model_name": name, "model_version": str(loaded.version.number)}
    return lay_out(request, fields, outputs or reply["outputs"], call) | {"given": given}


def infer(
    request: InferRequest,
    call: Call,
    name: Name,
    inference_header_content_length: Optional = None,
    accept_encoding: Optional = None,
) -> dict[str, Any]:
    """Run the default version, by the Open Inference Protocol."""
    return _infer(request, call, name, None)


def infer_version(
    request: InferRequest,
    call: Call,
    name: Name,
    version: Name,
    inference_header_content_length: Optional = None,
    accept_encoding: Optional = None,
) -> dict[str, Any]:
    """Run a version or an alias, by the Open Inference Protocol."""
    return _infer(request, call, name, version)


routes = Routes(
    [
        InferRoute("POST", "/v2/models/{name}/infer", infer, InferReply, {}),
        InferRoute(
            "POST", "/v2/models/{name}/versions/{version}/infer", infer_version, InferReply, {}
        ),
    ]
)
