"""Routes that take a program."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field

from gradwire.dtypes import DTYPES, FLOAT64, Array
from gradwire.errors import brief
from gradwire.graph import Spec
from gradwire.programs import analysis
from gradwire.programs.computation import Computation, InputValueNeeded, named, specs_of
from gradwire.programs.gradcheck import GradientCheck
from gradwire.programs.runner import Traceable
from gradwire_service.api.routes import Routes
from gradwire_service.runtime import Call
from gradwire_service.wire.encode import spelled
from gradwire_service.wire.fields import (
    DTypeName,
    Encoding,
    Integer,
    Number,
    NumberOrName,
    Request,
    Tensor,
    TensorField,
)
from gradwire_service.wire.tensors import WireTensor

routes = Routes()


class ProgramRequest(Request):
    program: str = Field(description="Lines of `name = expression`; a bare last one is `result`.")
    outputs: list[str] | None = Field(None, description="By default, what the last line assigns.")
    wrt: list[str] = Field([], description="The inputs to differentiate by.")


class ComputeRequest(ProgramRequest):
    inputs: dict[str, TensorField] = Field({})
    cotangents: dict[str, TensorField] | None = Field(
        None, description="Weights for the outputs in the gradient; by default ones for all."
    )
    encoding: Encoding = "json"


class ComputeReply(BaseModel):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]


def read_cotangents(cotangents: Mapping[str, WireTensor] | None, call: Call) -> dict[str, Array]:
    """Digits are kept until the graph casts them to the output's dtype."""
    return {
        name: call.read(name, x, None if x.is_b64 else FLOAT64)
        for name, x in (cotangents or {}).items()
    }


def evaluate(
    request: ComputeRequest, call: Call, key: Callable[[Computation], Traceable] = lambda x: x
) -> dict[str, Any]:
    inputs = {name: call.read(name, x) for name, x in request.inputs.items()}
    cotangents = read_cotangents(request.cotangents, call)
    computation = Computation(
        request.program,
        specs_of(inputs),
        None if request.outputs is None else tuple(request.outputs),
        tuple(request.wrt),
        None if request.cotangents is None else specs_of(cotangents),
    )
    while True:
        try:
            entry = call.entry(key(computation))
            results = call.run(entry, [*inputs.values(), *cotangents.values()])
            return named(entry.outputs, entry.gradients, results)
        except InputValueNeeded as needed:
            call.is_repeatable = False  # Its plan depends on a number.
            known = (*computation.values, (needed.name, int(inputs[needed.name])))
            computation = dataclasses.replace(computation, values=known)


@routes.post("/v1/compute", ComputeReply)
def compute(request: ComputeRequest, call: Call) -> dict[str, Any]:
    """Run a program, with gradients if asked."""
    call.is_repeatable = True
    return evaluate(request, call)


class GradcheckRequest(ComputeRequest):
    step: Number = Field(1e-3, gt=0)
    atol: Number = Field(1e-5, ge=0)
    rtol: Number = Field(1e-3, ge=0)


class GradcheckReply(BaseModel):
    max_error: dict[str, NumberOrName]
    ok: bool


@routes.post("/v1/gradcheck", GradcheckReply)
def gradcheck(request: GradcheckRequest, call: Call) -> dict[str, Any]:
    """Compare a program's Jacobians with central differences in float64."""
    found = evaluate(
        request, call, lambda asked: GradientCheck(asked, request.step, request.atol, request.rtol)
    )
    errors = {name: spelled(float(error)) for name, error in found["gradients"].items()}
    return {"max_error": errors, "ok": bool(found["outputs"]["ok"])}


class TensorSpec(Request):
    dtype: DTypeName = "float32"
    shape: list[Annotated[Integer, Field(ge=-1)]] = Field(description="-1 is the batch.")


class AnalyzeRequest(ProgramRequest):
    inputs: dict[str, TensorSpec] = Field({})


class AnalyzeReply(BaseModel):
    outputs: dict[str, TensorSpec]
    gradients: dict[str, TensorSpec]
    flops: Integer = Field(description="For one row, where there is a batch.")
    peak_bytes: Integer


@routes.post("/v1/analyze", AnalyzeReply)
def analyze(request: AnalyzeRequest, call: Call) -> dict[str, Any]:
    """Give a program's shapes, dtypes, flops and peak memory, without running it."""
    call.leave_loop()
    limits = call.runtime.settings.limits
    for name, x in request.inputs.items():
        limits.check("max_rank", f"the rank of {brief(name)} is", len(x.shape), "merge some axes")
    inputs = tuple(
        (name, Spec(tuple(x.shape), DTYPES[x.dtype])) for name, x in request.inputs.items()
    )
    outputs = None if request.outputs is None else tuple(request.outputs)
    found = analysis.analyze(
        Computation(request.program, inputs, outputs, tuple(request.wrt)), limits
    )

    def described(specs: Mapping[str, Spec]) -> dict[str, Any]:
        return {
            name: {"dtype": dtype.name, "shape": shape} for name, (shape, dtype) in specs.items()
        }

    return {
        "outputs": described(found.outputs),
        "gradients": described(found.gradients),
        "flops": min(found.cost.flops, 2**63 - 1),
        "peak_bytes": min(found.cost.peak_bytes, 2**63 - 1),
    }
