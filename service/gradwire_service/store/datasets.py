"""Named datasets: a file of tensors each, and what was found when it was read."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, insert, select

from gradwire.dtypes import Array
from gradwire.errors import brief
from gradwire_service.problems import Conflict, NotFound
from gradwire_service.store.schema import datasets
from gradwire_service.store.storage import Storage
from gradwire_service.tables.columns import Table


class Dataset(NamedTuple):
    blob: str
    description: dict[str, Any] | None

    @property
    def columns(self) -> list[dict[str, Any]]:
        """Only a table has any."""
        return list((self.description or {}).get("columns", ()))


def find(connection: Connection, name: str) -> Dataset:
    query = select(datasets.c.blob, datasets.c.description).where(datasets.c.name == name)
    if (row := connection.execute(query).first()) is None:
        raise NotFound(
            f"there is no dataset {brief(name)}", "upload it with PUT /v1/datasets/{name}"
        )
    return Dataset(*row)


def read(storage: Storage, dataset: Dataset) -> Table | dict[str, Array]:
    """The arrays are mapped from the file."""
    try:
        tensors = storage.read(dataset.blob, mapped=True)
    except FileNotFoundError:
        raise Conflict("the dataset was replaced or deleted just now", "try again") from None
    return Table.from_tensors(tensors, dataset.columns) if dataset.columns else tensors


def _remove(connection: Connection, name: str) -> list[str]:
    return list(
        connection.scalars(
            delete(datasets).where(datasets.c.name == name).returning(datasets.c.blob)
        )
    )


def put(
    storage: Storage, name: str, tensors: Mapping[str, Array], description: dict[str, Any]
) -> None:
    """Replace any dataset of that name. A job that uses the old one keeps its file."""
    with storage.adding(tensors) as blob, storage.writing(blob) as connection:
        replaced = _remove(connection, name)
        row = {"name": name, "blob": blob, "description": description, "created_at": time.time()}
        connection.execute(insert(datasets), row)
    storage.release(replaced)


def remove(storage: Storage, name: str) -> None:
    with storage.writing() as connection:
        find(connection, name)
        removed = _remove(connection, name)
    storage.release(removed)
