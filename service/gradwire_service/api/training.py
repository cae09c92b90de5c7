"""Routes that train and evaluate a stored model."""

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Header
from pydantic import BaseModel, Field

from gradwire import training
from gradwire.dtypes import Array
from gradwire.models import Model
from gradwire_service import metrics
from gradwire_service.api.models import read_for
from gradwire_service.api.routes import Routes
from gradwire_service.problems import Unavailable
from gradwire_service.runtime import Call
from gradwire_service.store import datasets, jobs, versions
from gradwire_service.store.datasets import Dataset
from gradwire_service.tables.records import encode_records
from gradwire_service.training import runs
from gradwire_service.training.requests import ScoredRequest, TrainRequest
from gradwire_service.wire.encode import spelled
from gradwire_service.wire.fields import Integer, Name, NumberOrName

routes = Routes()


class Epoch(BaseModel):
    epoch: Integer
    loss: NumberOrName
    metrics: dict[str, NumberOrName] = Field({})
    validation_loss: NumberOrName | None = None
    validation_metrics: dict[str, NumberOrName] = Field({})


class TrainReply(BaseModel):
    version: Integer
    promoted: bool
    steps: Integer
    loss: NumberOrName = Field(
        description="The mean over the last epoch's rows, before each update."
    )
    best_epoch: Integer | None = Field(None, description="With early stopping.")
    history: list[Epoch]


class JobReply(BaseModel):
    job: str


class EvaluateReply(BaseModel):
    version: Integer
    loss: NumberOrName | None = None
    metrics: dict[str, NumberOrName]


def _sources(
    request: ScoredRequest, model: Model, call: Call
) -> dict[str, Dataset | Mapping[str, Array]]:
    names = {"data": request.dataset, "validation": getattr(request, "validation", None)}
    sources: dict[str, Dataset | Mapping[str, Array]] = {}
    for role, name in names.items():
        if isinstance(name, str):
            with call.runtime.storage.glancing() as connection:
                sources[role] = datasets.find(connection, name)
    if request.data is not None:
        sources["data"] = read_for(model.definition, request.data, call)
    if request.records is not None:
        records = call.numbers.read_json(request.records)
        sources["data"] = encode_records(records, model.definition, call, with_target=True)
    return sources


def _train_now(request: TrainRequest, call: Call, name: str, key: str | None) -> dict[str, Any]:
    storage, models = call.runtime.storage, call.runtime.models
    base = models.load(name, request.version)
    result = runs.begin(
        storage, base.model, request, _sources(request, base.model, call), call
    ).finish()
    with models.drafting(result.model) as draft, storage.writing(draft.blob) as connection:
        call.check_stop()  # A caller who was told that it failed must not find it stored.
        if not storage.database.still_holds(connection, base.version.model_id):
            raise Unavailable("the run lost its turn, and stored nothing", "try again")
        if earlier := versions.earlier_reply(connection, base.version.model_id, key):
            return earlier
        reply = runs.commit(
            connection, draft, base.version.as_of(call.default_moves), request, result
        )
        versions.note_reply(connection, base.version.model_id, key, reply)
    metrics.count_run(call.runtime.board, result.steps)
    return reply


def _queue(request: TrainRequest, call: Call, name: str, key: str | None) -> dict[str, Any]:
    storage, base = call.runtime.storage, call.runtime.models.load(name, request.version)
    sources = _sources(request, base.model, call)
    total_steps = runs.begin(
        storage, base.model, request, sources, call
    ).total_steps  # Faults show now.
    saved = request.model_dump(exclude={"data", "records"}, exclude_none=True)
    saved |= {} if request.dataset else {"data": {}}
    with contextlib.ExitStack() as stack:
        files = {
            role: source
            if isinstance(source, Dataset)
            else Dataset(stack.enter_context(storage.adding(source)), None)
            for role, source in sources.items()
        }
        with storage.writing(*(file.blob for file in files.values())) as connection:
            reply = versions.earlier_reply(connection, base.version.model_id, key)
            if reply is None:
                reply = {
                    "job": jobs.add(
                        connection, base.version, saved, files, total_steps, call.default_moves
                    )
                }
                versions.note_reply(connection, base.version.model_id, key, reply)
    storage.release(file.blob for file in files.values())
    return reply


@routes.post(
    "/v1/models/{name}/train",
    TrainReply,
    responses={202: {"model": JobReply, "description": "A background job."}},
)
def train(
    request: TrainRequest,
    call: Call,
    name: Name,
    idempotency_key: Annotated[str | None, Header(max_length=255)] = None,
) -> dict[str, Any]:
    """Train from a version, and store the result durably as a new one."""
    is_named = request.version not in (None, versions.DEFAULT)
    if call.default_moves is None and is_named and request.promote:
        # A run from a named version would undo even a rollback made while it waited its turn.
        named = call.runtime.models.names.recall(name, request.version, call)
        call.default_moves = named.default_moves
    call.leave_loop(lane=None if request.background else name)
    storage = call.runtime.storage
    with storage.glancing() as connection:
        model_id = versions.find_model(connection, name).id
    with contextlib.nullcontext() if request.background else runs.turn(storage, model_id, call):
        reply = None
        if idempotency_key is not None:
            with storage.glancing() as connection:
                reply = versions.earlier_reply(connection, model_id, idempotency_key)
        reply = reply or (_queue if request.background else _train_now)(
            request, call, name, idempotency_key
        )
    call.status = 202 if "job" in reply else 200
    return reply


class EvaluateRequest(ScoredRequest):
    pass


@routes.post("/v1/models/{name}/evaluate", EvaluateReply)
def evaluate(request: EvaluateRequest, call: Call, name: Name) -> dict[str, Any]:
    """Give a version's loss and metrics on some data. Nothing is stored."""
    call.leave_loop()
    loaded = call.runtime.models.load(name, request.version)
    data = runs.opened(
        call.runtime.storage, _sources(request, loaded.model, call)["data"], loaded.model
    )
    scores = training.evaluate(loaded.model, data, request.loss, request.metrics, call)
    return {"version": loaded.version.number, "metrics": {}, **spelled(scores)}
