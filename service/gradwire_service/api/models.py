"""Routes that store a model, and that serve one."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, PlainValidator, ValidationInfo

from gradwire import models
from gradwire.dtypes import DTYPES, Array
from gradwire.models.model import Initialiser
from gradwire_service.api.compute import ComputeReply, read_cotangents
from gradwire_service.api.plumbing import FILE, TAKES_FILE, Worker, with_upload
from gradwire_service.api.routes import Routes
from gradwire_service.problems import Forbidden, InvalidField
from gradwire_service.runtime import Call
from gradwire_service.store.blobs import Chunk
from gradwire_service.store.tensor_files import read_upload, serialized
from gradwire_service.store.versions import Version
from gradwire_service.tables import records
from gradwire_service.wire.fields import (
    DTypeName,
    Encoding,
    Integer,
    Name,
    Number,
    Prediction,
    RecordsField,
    Request,
    Tensor,
    TensorField,
    Text,
    VersionField,
    VersionQuery,
    tensor_field,
)
from gradwire_service.wire.tensors import WireTensor

routes, router = Routes(), APIRouter()


class Signature(Request):
    dtype: DTypeName = "float32"
    shape: list[Annotated[Integer, Field(ge=-1)] | Text] = Field(
        description="A free size is -1, or a name."
    )


class Initial(Request):
    shape: list[Annotated[Integer, Field(ge=0)]]
    init: Initialiser
    dtype: DTypeName = "float32"
    scale: Number = Field(1.0, description="Multiplies what `init` gives.")


def _parameter(value: Any, info: ValidationInfo) -> Initial | WireTensor:
    is_drawn = isinstance(value, dict) and value.get("data") is None and value.get("b64") is None
    return Initial.model_validate(value) if is_drawn else tensor_field(value, info)


Parameter: TypeAlias = Annotated[
    Initial | WireTensor, PlainValidator(_parameter, json_schema_input_type=Initial | Tensor)
]


class ModelRequest(Request):
    program: str
    base: str | None = Field(
        None, alias="from", description="`name` or `name@version`: a stored model to build on."
    )
    inputs: dict[Text, Signature] = Field({}, description="Besides those of the model built on.")
    parameters: dict[Text, Parameter] = Field({}, description="An initialiser or a tensor each.")
    constants: dict[Text, TensorField] = Field({}, description="Training never changes these.")
    outputs: list[Text] | None = Field(None, description="By default, what the last line assigns.")
    loss: str | None = Field(None, description="The default for training.")
    metrics: dict[Text, str] = Field({}, description="The default for training.")
    seed: Annotated[Integer, Field(ge=0)] = 0


class StoredModel(BaseModel):
    name: str
    version: Integer
    inputs: dict[str, Signature]
    outputs: dict[str, Signature]
    parameters: dict[str, Signature]
    identifiers: dict[str, str] = Field(description="How a program spells each name.")


def stored(version: Version, definition: models.Definition) -> dict[str, Any]:
    described = definition.to_json()
    tensors = {kind: described[kind] for kind in ("inputs", "outputs", "parameters")}
    return {
        "name": version.name,
        "version": version.number,
        **tensors,
        "identifiers": definition.identifiers,
    }


@routes.put("/v1/models/{name}", StoredModel, status_code=201)
def put_model(
    request: ModelRequest, call: Call, name: Name, promote: bool = True
) -> dict[str, Any]:
    """Store a new immutable version, and make it the default."""
    call.leave_loop()
    if not (request.base or "").isprintable():
        raise InvalidField('"from" is not the name of a model', "write NAME or NAME@VERSION")
    source, _, version = (request.base or "").partition("@")
    base = None if request.base is None else call.runtime.models.load(source, version or None).model
    model = models.create_model(
        request.program,
        {key: models.Input(tuple(x.shape), DTYPES[x.dtype]) for key, x in request.inputs.items()},
        {
            key: models.Initial(tuple(x.shape), x.init, DTYPES[x.dtype], x.scale)
            if isinstance(x, Initial)
            else call.read(key, x)
            for key, x in request.parameters.items()
        },
        {key: call.read(key, x) for key, x in request.constants.items()},
        request.outputs,
        request.loss,
        request.metrics,
        request.seed,
        call.limits,
        base,
    )
    return stored(
        call.runtime.models.publish(name, model, "created", promote, call), model.definition
    )


class PredictRequest(Request):
    inputs: dict[str, TensorField] = Field({})
    records: RecordsField | None = Field(None, description="Rows by column, for a table's model.")
    sensitivities: bool = Field(False, description="Give each record's slopes by column.")
    outputs: list[str] | None = Field(None, description="Any of the model's names.")
    program: str | None = Field(None, description="Further lines over the model's names.")
    wrt: list[str] = Field([], description="Inputs or parameters to differentiate by.")
    cotangents: dict[str, TensorField] | None = None
    jacobian: list[str] = Field([], description="Inputs to give each row's Jacobian by.")
    version: VersionField = None
    encoding: Encoding = "json"

    @functools.cached_property
    def question(self) -> models.Question:
        outputs = None if self.outputs is None else tuple(self.outputs)
        return models.Question(self.program, outputs, tuple(self.wrt), tuple(self.jacobian))


class PredictReply(ComputeReply):
    version: Integer
    jacobians: dict[str, dict[str, Tensor]] = Field({}, description="By output, then by input.")
    predictions: list[Prediction] = Field([], description="One for each record.")


def read_for(
    definition: models.Definition, tensors: Mapping[str, WireTensor], call: Call
) -> dict[str, Array]:
    """A tensor that names no dtype has the one in the model's signature."""
    declared = definition.inputs
    return {
        key: call.read(key, x, declared[key].dtype if key in declared else None)
        for key, x in tensors.items()
    }


def _check_reveals_no_weights(definition: models.Definition, question: models.Question) -> None:
    hidden = set(question.outputs or ()) - definition.outputs.keys()
    if question.program is not None or hidden or set(question.wrt) - definition.inputs.keys():
        raise Forbidden(
            "this key gets only the model's outputs, and their gradients by its inputs",
            "leave out the program and the other names, or use a full key",
        )


def predicted(
    model: models.Model,
    inputs: Mapping[str, Array],
    question: models.Question,
    cotangents: Mapping[str, Array] | None,
    call: Call,
) -> dict[str, Any]:
    if call.only_predicts:
        _check_reveals_no_weights(model.definition, question)
    call.is_repeatable = not model.definition.sizing_inputs
    call.ask_stacker = functools.partial(models.stacker, model, inputs, question, cotangents)
    return models.predict(model, inputs, question, cotangents, call)


@routes.post("/v1/models/{name}/predict", PredictReply)
def predict(request: PredictRequest, call: Call, name: Name) -> dict[str, Any]:
    """Run a stored model, with gradients if asked."""
    loaded = call.runtime.models.serving(name, request.version, call)
    if request.records is not None or request.sensitivities:
        if request.records is None or request.inputs or request.cotangents or any(request.question):
            raise InvalidField(
                '"records" and "sensitivities" do not go with the fields for tensors',
                'give either "records" or "inputs"',
            )
        rows = call.numbers.read_json(request.records)
        found = records.predictions(loaded.model, rows, request.sensitivities, call)
        return {
            "version": loaded.version.number,
            "predictions": found,
            "outputs": {},
            "gradients": {},
        }
    inputs = read_for(loaded.model.definition, request.inputs, call)
    cotangents = None if request.cotangents is None else read_cotangents(request.cotangents, call)
    reply = predicted(loaded.model, inputs, request.question, cotangents, call)
    return {"version": loaded.version.number, **reply}


@router.get(
    "/v1/models/{name}/weights",
    response_class=StreamingResponse,
    responses={200: {"content": FILE}},
)
def get_weights(runtime: Worker, name: Name, version: VersionQuery = None) -> StreamingResponse:
    """Give the parameters as safetensors."""
    pieces: Iterator[Chunk] = serialized(runtime.models.load(name, version).model.parameters)
    return StreamingResponse(pieces, media_type="application/octet-stream")


@router.put(
    "/v1/models/{name}/weights",
    response_model=StoredModel,
    status_code=201,
    openapi_extra=TAKES_FILE,
)
async def put_weights(
    request: HttpRequest,
    runtime: Worker,
    name: Name,
    version: VersionQuery = None,
    promote: bool = True,
) -> dict[str, Any]:
    """Make a new version from an old one and a safetensors file of all its parameters."""

    def store(path: Path, call: Call) -> dict[str, Any]:
        base = runtime.models.load(name, version)
        model = base.model.with_parameters({key: x.copy() for key, x in read_upload(path).items()})
        new = runtime.models.publish(name, model, "weights", promote, call, base.version)
        return stored(new, model.definition)

    return await with_upload(request, runtime, store)
