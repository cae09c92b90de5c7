"""Routes for datasets."""

import zipfile
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel
from sqlalchemy import select

from gradwire.errors import brief
from gradwire.training.objective import count_rows
from gradwire_service.api.models import Signature
from gradwire_service.api.plumbing import TAKES_FILE, PageSize, Worker, page, with_upload
from gradwire_service.problems import InvalidFile
from gradwire_service.runtime import Call
from gradwire_service.store import datasets, schema
from gradwire_service.store.npz import read_npz
from gradwire_service.store.tensor_files import read_upload, usable_dtype
from gradwire_service.wire.fields import Integer, Name, is_text

router = APIRouter()


class DatasetDetails(BaseModel):
    name: str
    format: str
    rows: Integer
    tensors: dict[str, Signature]


class DatasetList(BaseModel):
    datasets: list[DatasetDetails]
    next: str | None


@router.put(
    "/v1/datasets/{name}", response_model=DatasetDetails, status_code=201, openapi_extra=TAKES_FILE
)
async def put_dataset(request: Request, runtime: Worker, name: Name) -> dict[str, Any]:
    """Store an NPZ or safetensors file whose tensors have equally many rows."""

    def store(path: Path, call: Call) -> dict[str, Any]:
        with path.open("rb") as file:
            is_npz = file.read(2) == b"PK" and zipfile.is_zipfile(file)
        tensors = read_npz(path, runtime.settings.max_upload_bytes) if is_npz else read_upload(path)
        for key, x in tensors.items():
            if not is_text(key):
                raise InvalidFile(f"a tensor is named {brief(key)}", "give it a short, plain name")
            call.limits.check("max_rank", f"the rank of {brief(key)} is", x.ndim, "merge some axes")
        described = {
            key: {"dtype": usable_dtype(key, x.dtype).name, "shape": list(x.shape)}
            for key, x in tensors.items()
        }
        description = {
            "format": "npz" if is_npz else "safetensors",
            "rows": count_rows(tensors),
            "tensors": described,
        }
        datasets.put(runtime.storage, name, tensors, description)
        return {"name": name, **description}

    return await with_upload(request, runtime, store)


@router.get("/v1/datasets", response_model=DatasetList)
def list_datasets(
    runtime: Worker, limit: PageSize = 100, after: Name | None = None
) -> dict[str, Any]:
    """List the datasets, by name."""
    table = schema.datasets
    query = (
        select(table).where(table.c.name > (after or "")).order_by(table.c.name).limit(limit + 1)
    )
    with runtime.storage.reading() as connection:
        found = [{"name": row.name, **row.description} for row in connection.execute(query)]
    return page("datasets", found, limit, lambda dataset: dataset["name"])


@router.get("/v1/datasets/{name}", response_model=DatasetDetails)
def get_dataset(runtime: Worker, name: Name) -> dict[str, Any]:
    """Describe what was read."""
    with runtime.storage.reading() as connection:
        return {"name": name, **(datasets.find(connection, name).description or {})}


@router.delete("/v1/datasets/{name}", status_code=204)
def delete_dataset(runtime: Worker, name: Name) -> None:
    """Remove a dataset. Jobs that use it go on."""
    datasets.remove(runtime.storage, name)
