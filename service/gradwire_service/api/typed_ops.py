"""Routes for the three main ops. Each writes a one-line program and takes the same path."""

import functools
from typing import Any, Literal

from pydantic import BaseModel, Field

from gradwire.errors import GradwireError
from gradwire.ops.activations import ACTIVATIONS
from gradwire_service.api.compute import ComputeRequest, evaluate
from gradwire_service.api.routes import Routes
from gradwire_service.runtime import Call
from gradwire_service.wire.fields import Encoding, Integer, Request, Tensor, TensorField
from gradwire_service.wire.tensors import WireTensor

routes = Routes()


class OpRequest(Request):
    wrt: list[str] = Field([], description="The fields to differentiate by.")
    cotangent: TensorField | None = None
    encoding: Encoding = "json"

    def op_name(self) -> str:
        return type(self).__name__.removesuffix("Request").lower()

    @functools.cached_property
    def as_program(self) -> ComputeRequest:
        names = [
            name for name in type(self).model_fields if name not in (*OpRequest.model_fields, "op")
        ]
        fields = {name: getattr(self, name) for name in names}
        inputs = {name: x for name, x in fields.items() if isinstance(x, WireTensor)}
        arguments = (f"{name}={name if name in inputs else repr(x)}" for name, x in fields.items())
        return ComputeRequest.model_construct(
            program=f"output = {self.op_name()}({', '.join(arguments)})",
            inputs=inputs,
            wrt=self.wrt,
            cotangents=self.cotangent and {"output": self.cotangent},
        )


class MatmulRequest(OpRequest):
    a: TensorField
    b: TensorField
    transpose_a: bool = False
    transpose_b: bool = False


class DenseRequest(MatmulRequest):
    bias: TensorField | None = None
    activation: str = Field("linear", max_length=100, json_schema_extra={"enum": [*ACTIVATIONS]})


class ReduceRequest(OpRequest):
    x: TensorField
    op: Literal["sum", "prod", "max", "min", "mean", "any", "all"]
    axis: Integer | list[Integer] | None = Field(None, description="By default, every axis.")
    keepdims: bool = False

    def op_name(self) -> str:
        return self.op


class OpReply(BaseModel):
    output: Tensor
    gradients: dict[str, Tensor]


def _run(request: OpRequest, call: Call) -> dict[str, Any]:
    call.is_repeatable = True
    try:
        found = evaluate(request.as_program, call)
    except GradwireError as error:
        error.origin = error.origin._replace(line=None)  # The caller wrote no program.
        raise
    return {"output": found["outputs"]["output"], "gradients": found["gradients"]}


@routes.post("/v1/ops/matmul", OpReply)
def matmul(request: MatmulRequest, call: Call) -> dict[str, Any]:
    """Multiply matrices, broadcasting their leading axes."""
    return _run(request, call)


@routes.post("/v1/ops/dense", OpReply)
def dense(request: DenseRequest, call: Call) -> dict[str, Any]:
    """Compute `activation(matmul(a, b) + bias)`."""
    return _run(request, call)


@routes.post("/v1/ops/reduce", OpReply)
def reduce(request: ReduceRequest, call: Call) -> dict[str, Any]:
    """Reduce along some axes."""
    return _run(request, call)
