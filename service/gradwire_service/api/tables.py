"""The route that makes a model from a dataset's columns."""

from typing import Annotated, Any

from pydantic import Field

from gradwire.errors import brief
from gradwire_service.api.models import StoredModel, stored
from gradwire_service.api.routes import Routes
from gradwire_service.runtime import Call
from gradwire_service.store import datasets
from gradwire_service.tables import network
from gradwire_service.tables.columns import InvalidTable, Table
from gradwire_service.tables.encoding import Task
from gradwire_service.training.requests import Count
from gradwire_service.wire.fields import Integer, Name, Request

routes = Routes()


class TableRequest(Request):
    dataset: Name = Field(description="One that was uploaded as CSV or Parquet.")
    target: str = Field(description="The column to predict.")
    ignore: list[str] = Field([], description="Columns to leave out.")
    categorical: list[str] = Field([], description="Columns to use as categories in any case.")
    hidden: list[Count] = Field([64], max_length=32, description="The hidden layers' widths.")
    task: Task | None = Field(None, description="By default, what the target's values suggest.")
    seed: Annotated[Integer, Field(ge=0)] = 0


class TableReply(StoredModel):
    task: Task
    classes: list[str]
    numbers: list[str] = Field(description="The columns of the input `numbers`, in order.")
    categories: dict[str, list[str]] = Field(description="Those of `categories`, with labels.")
    unused: list[str]
    notes: list[str]


@routes.put("/v1/models/{name}/table", TableReply, status_code=201)
def put_table(
    request: TableRequest, call: Call, name: Name, promote: bool = True
) -> dict[str, Any]:
    """Store an untrained model that predicts one column of a dataset from the others."""
    call.leave_loop()
    storage = call.runtime.storage
    with storage.reading() as connection:
        dataset = datasets.find(connection, request.dataset)
    table = datasets.read(storage, dataset)
    if not isinstance(table, Table):
        raise InvalidTable(
            f"the dataset {brief(request.dataset)} holds tensors, not columns",
            "upload it as CSV or Parquet",
        )
    ids = {column["name"] for column in dataset.columns if column["id_like"]}
    encoding, notes = network.choose_encoding(
        request.dataset,
        table,
        request.target,
        request.task,
        request.ignore,
        request.categorical,
        ids,
    )
    model = network.create_network(encoding, table, request.hidden, request.seed, call.limits)
    version = call.runtime.models.publish(name, model, "table", promote, call)
    shown = ("task", "classes", "numbers", "categories", "unused")
    return {
        **stored(version, model.definition),
        **{field: getattr(encoding, field) for field in shown},
        "notes": notes,
    }
