"""Routes that list, label and remove what is stored."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field
from sqlalchemy import select

from gradwire_service.api.models import Signature, StoredModel, stored
from gradwire_service.api.plumbing import PageSize, Worker, page, page_by_name
from gradwire_service.api.routes import Routes
from gradwire_service.problems import InvalidField
from gradwire_service.runtime import Call
from gradwire_service.store import jobs, schema, versions
from gradwire_service.wire.fields import Integer, Name, Request, VersionQuery

routes, router = Routes(), APIRouter()
_NEXT = Field(description="Pass it as `after` for the next page; null on the last.")


class ModelSummary(BaseModel):
    name: str
    aliases: dict[str, Integer]
    last_version: Integer
    updated_at: datetime


class ModelList(BaseModel):
    models: list[ModelSummary]
    next: str | None = _NEXT


@router.get("/v1/models", response_model=ModelList)
def list_models(
    runtime: Worker, limit: PageSize = 100, after: Name | None = None
) -> dict[str, Any]:
    """List the models, by name."""
    query = page_by_name(schema.models, after, limit)
    with runtime.storage.reading() as connection:
        rows = connection.execute(query).all()
        aliases = versions.aliases_by_model(connection, [row.id for row in rows])
    found = [{**row._mapping, "aliases": aliases[row.id]} for row in rows]
    return page("models", found, limit, lambda model: model["name"])


class ModelDetails(StoredModel):
    aliases: dict[str, Integer]
    program: str
    constants: dict[str, Signature]
    loss: str | None
    metrics: dict[str, str]


@router.get("/v1/models/{name}", response_model=ModelDetails)
def get_model(runtime: Worker, name: Name, version: VersionQuery = None) -> dict[str, Any]:
    """Describe a version: the default, or the newest where there is no default."""
    with runtime.storage.reading() as connection:
        model = versions.find_model(connection, name)
        aliases = versions.aliases_of(connection, model.id)
        found = versions.find(
            connection, name, version or aliases.get(versions.DEFAULT, model.last_version)
        )
        definition = runtime.models.definition(connection, found.digest)
    return {**definition.to_json(), **stored(found, definition), "aliases": aliases}


class VersionSummary(BaseModel):
    version: Integer
    aliases: list[str]
    origin: str = Field(description="How it was made: created, trained, weights and so on.")
    parent: Integer | None
    training: dict[str, Any] | None = Field(description="The steps, loss and metrics of its run.")
    created_at: datetime


class VersionList(BaseModel):
    versions: list[VersionSummary]
    next: Integer | None = _NEXT


@router.get("/v1/models/{name}/versions", response_model=VersionList)
def list_versions(
    runtime: Worker,
    name: Name,
    limit: PageSize = 100,
    after: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
) -> dict[str, Any]:
    """List a model's versions, newest first."""
    table = schema.versions
    with runtime.storage.reading() as connection:
        model = versions.find_model(connection, name)
        aliases = versions.aliases_of(connection, model.id)
        older = table.c.number < (model.last_version + 1 if after is None else after)
        query = select(table).where(table.c.model_id == model.id, older)
        rows = connection.execute(query.order_by(table.c.number.desc()).limit(limit + 1)).all()
    found = [
        {
            **row._mapping,
            "version": row.number,
            "aliases": [one for one in aliases if aliases[one] == row.number],
        }
        for row in rows
    ]
    return page("versions", found, limit, lambda version: version["version"])


class AliasRequest(Request):
    version: Integer | Name


class AliasReply(BaseModel):
    name: str
    alias: str
    version: Integer


@routes.put("/v1/models/{name}/aliases/{alias}", AliasReply)
def put_alias(request: AliasRequest, call: Call, name: Name, alias: Name) -> dict[str, Any]:
    """Point an alias at a version. `default` is what serves, so this is also rollback."""
    if alias.isdecimal():
        raise InvalidField("an alias of digits would be taken for a version", "put a letter in it")
    call.leave_loop()
    number = call.runtime.models.serving(name, request.version, call).version.number
    with call.runtime.storage.writing() as connection:
        versions.point(connection, versions.find(connection, name, number), alias)
    return {"name": name, "alias": alias, "version": number}


@router.delete("/v1/models/{name}/aliases/{alias}", status_code=204)
def delete_alias(runtime: Worker, name: Name, alias: Name) -> None:
    """Remove an alias other than `default`."""
    with runtime.storage.writing() as connection:
        versions.remove_alias(connection, name, alias)


@router.delete("/v1/models/{name}/versions/{version}", status_code=204)
def delete_version(
    runtime: Worker, name: Name, version: Annotated[int, Path(ge=0, lt=2**63)]
) -> None:
    """Remove a version that has no alias."""
    with runtime.storage.writing() as connection:
        removed = versions.remove_version(connection, name, version)
    runtime.storage.release(removed)


@router.delete("/v1/models/{name}", status_code=204)
def delete_model(runtime: Worker, name: Name) -> None:
    """Remove a model with all its versions, and cancel its jobs."""
    with runtime.storage.writing() as connection:
        model_id = versions.find_model(connection, name).id
        removed = versions.remove_model(connection, model_id)
        for job_id in jobs.active_for(connection, model_id):
            removed += jobs.end(connection, job_id, "cancelled", {})
    runtime.storage.release(removed)
