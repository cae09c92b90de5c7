"""The protocol's health checks, and its descriptions of the server and the models."""

from collections.abc import Mapping

from fastapi import APIRouter
from pydantic import BaseModel
from sqlalchemy import select

from gradwire.models.definition import Input, is_free
from gradwire_service import VERSION
from gradwire_service.api.about import ready
from gradwire_service.api.plumbing import Worker
from gradwire_service.api.v2.messages import datatype
from gradwire_service.store import schema, versions
from gradwire_service.wire.fields import Integer, Name

router = APIRouter(prefix="/v2")
_MOST_LISTED = 1000  # Of a model's versions. Online learning makes one a step.


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


@router.get("")
@router.get("/", include_in_schema=False)
async def server_metadata() -> ServerMetadata:
    """Name the server and the extensions that it has."""
    return ServerMetadata(name="gradwire", version=VERSION, extensions=["binary_tensor_data"])


@router.get("/health/live")
async def server_live() -> dict[str, bool]:
    """Tell that the server runs."""
    return {"live": True}


@router.get("/health/ready")
async def server_ready(runtime: Worker) -> dict[str, bool]:
    """Tell whether the server takes requests."""
    await ready(runtime)
    return {"live": True, "ready": True}


class ModelReady(BaseModel):
    name: str
    ready: bool


@router.get("/models/{name}/versions/{version}/ready")
def version_ready(runtime: Worker, name: Name, version: Name) -> ModelReady:
    """Tell that a version or an alias exists, and so can be served."""
    return ModelReady(name=runtime.models.find(name, version).name, ready=True)


@router.get("/models/{name}/ready")
def model_ready(runtime: Worker, name: Name) -> ModelReady:
    """Tell that a model has a default version."""
    return version_ready(runtime, name, versions.DEFAULT)


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[Integer]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


def _described(specs: Mapping[str, Input]) -> list[TensorMetadata]:
    return [
        TensorMetadata(
            name=name, datatype=datatype(dtype), shape=[-1 if is_free(n) else int(n) for n in shape]
        )
        for name, (shape, dtype) in specs.items()
    ]


@router.get("/models/{name}/versions/{version}")
def version_metadata(runtime: Worker, name: Name, version: Name) -> ModelMetadata:
    """Give the inputs and outputs of a version or an alias, and the model's newest versions."""
    table = schema.versions
    with runtime.storage.reading() as connection:
        found = versions.find(connection, name, version)
        definition = runtime.models.definition(connection, found.digest)
        query = select(table.c.number).where(table.c.model_id == found.model_id)
        numbers = connection.scalars(
            query.order_by(table.c.number.desc()).limit(_MOST_LISTED)
        ).all()
    return ModelMetadata(
        name=name,
        versions=[str(number) for number in reversed(numbers)],
        platform="gradwire_graph",
        inputs=_described(definition.inputs),
        outputs=_described(definition.outputs),
    )


@router.get("/models/{name}")
def model_metadata(runtime: Worker, name: Name) -> ModelMetadata:
    """Give the default version's inputs and outputs, and the model's newest versions."""
    return version_metadata(runtime, name, versions.DEFAULT)


class IndexEntry(BaseModel):
    name: str
    version: str
    state: str = "READY"
    reason: str = ""


@router.post("/repository/index")
def repository_index(runtime: Worker) -> list[IndexEntry]:
    """List every model that has a default version, with that version."""
    models, aliases = schema.models, schema.aliases
    query = (
        select(models.c.name, aliases.c.number)
        .where(aliases.c.model_id == models.c.id, aliases.c.name == versions.DEFAULT)
        .order_by(models.c.name)
    )
    with runtime.storage.reading() as connection:
        return [
            IndexEntry(name=name, version=str(number)) for name, number in connection.execute(query)
        ]
