"""Routes that take a model as an ONNX file, and give one back."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from gradwire_service.api.models import StoredModel, stored
from gradwire_service.api.plumbing import FILE, TAKES_FILE, Worker, with_upload
from gradwire_service.runtime import Call
from gradwire_service.wire.fields import Name, VersionQuery

router = APIRouter()
_COPIES = 4  # Of a file while it is read: its bytes, parsed, as arrays, and packed.


@router.put(
    "/v1/models/{name}/onnx", response_model=StoredModel, status_code=201, openapi_extra=TAKES_FILE
)
async def put_onnx(
    request: Request, runtime: Worker, name: Name, promote: bool = True
) -> dict[str, Any]:
    """Store a new version from an .onnx file, or from a zip of one with its external data."""

    def store(path: Path, call: Call) -> dict[str, Any]:
        from gradwire.onnx import import_model

        call.reserve(min(_COPIES * path.stat().st_size, call.limits.max_memory_bytes))
        model = import_model(path, call.limits)
        return stored(runtime.models.publish(name, model, "onnx", promote, call), model.definition)

    return await with_upload(request, runtime, store)


@router.get("/v1/models/{name}/onnx", response_class=Response, responses={200: {"content": FILE}})
def get_onnx(runtime: Worker, name: Name, version: VersionQuery = None) -> Response:
    """Give a version as an ONNX file."""
    from gradwire.onnx import export_model

    content = export_model(runtime.models.load(name, version).model, runtime.settings.limits)
    return Response(content, media_type="application/octet-stream")
