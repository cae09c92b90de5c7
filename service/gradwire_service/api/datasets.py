"""Routes for datasets."""

import contextlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from gradwire.archives import ZIP_FAULTS
from gradwire.dtypes import Array
from gradwire.errors import brief
from gradwire.limits import Limits
from gradwire.training.objective import count_rows
from gradwire_service.api.models import Signature
from gradwire_service.api.plumbing import (
    TAKES_FILE,
    PageSize,
    Worker,
    page,
    page_by_name,
    with_upload,
)
from gradwire_service.problems import InvalidFile
from gradwire_service.runtime import Call
from gradwire_service.store import datasets, schema
from gradwire_service.store.npz import read_npz
from gradwire_service.store.tensor_files import read_upload, usable_dtype
from gradwire_service.tables.columns import ColumnType, DecimalMark
from gradwire_service.wire.fields import Integer, Name, is_text

router = APIRouter()


class ColumnDetails(BaseModel):
    name: str
    type: ColumnType
    blanks: Integer
    distinct: Integer
    examples: list[Any] = Field(description="The first few distinct values, in order.")
    id_like: bool


class DatasetDetails(BaseModel):
    name: str
    format: str
    rows: Integer
    tensors: dict[str, Signature] = Field({}, description="Of NPZ or safetensors.")
    columns: list[ColumnDetails] = Field([], description="Of CSV or Parquet.")
    notes: list[str] = Field([], description="What deserves a look before training.")


class DatasetList(BaseModel):
    datasets: list[DatasetDetails]
    next: str | None


def _format_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with contextlib.suppress(*ZIP_FAULTS), zipfile.ZipFile(path) as archive:
            if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
                raise InvalidFile("the body is a spreadsheet's workbook", "save the sheet as CSV")
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return "npz"
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    return "safetensors" if start[4:] == b"\0\0\0\0{" else "csv"


def _described(tensors: Mapping[str, Array], limits: Limits) -> dict[str, Any]:
    for key, x in tensors.items():
        if not is_text(key):
            raise InvalidFile(f"a tensor is named {brief(key)}", "give it a short, plain name")
        limits.check("max_rank", f"the rank of {brief(key)} is", x.ndim, "merge some axes")
    signatures = {
        key: {"dtype": usable_dtype(key, x.dtype).name, "shape": list(x.shape)}
        for key, x in tensors.items()
    }
    return {"rows": count_rows(tensors), "tensors": signatures}


@router.put(
    "/v1/datasets/{name}",
    response_model=DatasetDetails,
    response_model_exclude_unset=True,
    status_code=201,
    openapi_extra=TAKES_FILE,
)
async def put_dataset(
    request: Request,
    runtime: Worker,
    name: Name,
    encoding: Annotated[Name | None, Query(description="Of a CSV; by default UTF-8.")] = None,
    header: Annotated[int | None, Query(ge=1, description="A CSV's header row, from 1.")] = None,
    decimal: Annotated[DecimalMark | None, Query(description="A CSV's decimal mark.")] = None,
    text: Annotated[list[str] | None, Query(description="Columns to read as text.")] = None,
) -> dict[str, Any]:
    """Store a CSV or Parquet table, or NPZ or safetensors tensors with equally many rows."""

    def store(path: Path, call: Call) -> dict[str, Any]:
        kind, most_bytes = _format_of(path), runtime.settings.max_upload_bytes
        if kind in ("csv", "parquet"):
            from gradwire_service.tables.upload import read_table  # DuckDB is large.

            table, description = read_table(
                path,
                kind == "parquet",
                call,
                encoding=encoding or "utf-8-sig",
                header=header,
                decimal=decimal,
                text=text or (),
            )
            tensors = table.to_tensors()
        else:
            tensors = read_npz(path, most_bytes) if kind == "npz" else read_upload(path)
            description = _described(tensors, call.limits)
        call.check_stop()  # A caller who was told that it failed must not find it stored.
        datasets.put(runtime.storage, name, tensors, {"format": kind, **description})
        return {"name": name, "format": kind, **description}

    return await with_upload(request, runtime, store)


@router.get("/v1/datasets", response_model=DatasetList, response_model_exclude_unset=True)
def list_datasets(
    runtime: Worker, limit: PageSize = 100, after: Name | None = None
) -> dict[str, Any]:
    """List the datasets, by name."""
    query = page_by_name(schema.datasets, after, limit)
    with runtime.storage.reading() as connection:
        found = [{"name": row.name, **row.description} for row in connection.execute(query)]
    return page("datasets", found, limit, lambda dataset: dataset["name"])


@router.get("/v1/datasets/{name}", response_model=DatasetDetails, response_model_exclude_unset=True)
def get_dataset(runtime: Worker, name: Name) -> dict[str, Any]:
    """Describe what was read."""
    with runtime.storage.reading() as connection:
        return {"name": name, **(datasets.find(connection, name).description or {})}


@router.delete("/v1/datasets/{name}", status_code=204)
def delete_dataset(runtime: Worker, name: Name) -> None:
    """Remove a dataset. Jobs that use it go on."""
    datasets.remove(runtime.storage, name)
