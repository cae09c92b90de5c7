"""Routes that describe the server."""

import functools
import platform
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from gradwire.ops.reference import describe_ops
from gradwire_service import VERSION
from gradwire_service.api.plumbing import Worker
from gradwire_service.metrics import CONTENT_TYPE
from gradwire_service.problems import Unavailable

routes = APIRouter()


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class OpDescription(BaseModel):
    name: str
    family: str
    signature: str
    description: str


class OpList(BaseModel):
    ops: list[OpDescription]


class Info(BaseModel):
    version: str
    backend: str
    device: str
    workers: int
    compile: str
    versions: dict[str, str] = Field(description="Of Python and the main libraries.")
    limits: dict[str, int | float]
    plans: dict[str, int] = Field(description="Counts for the worker that answered.")


@functools.cache
def _versions() -> dict[str, str]:
    libraries = ("numpy", "scipy", "llvmlite", "fastapi", "pydantic")
    return {"python": platform.python_version(), **{name: version(name) for name in libraries}}


@routes.get("/healthz")
async def health() -> Health:
    """Tell whether the server is alive."""
    return Health()


@routes.get("/readyz")
async def ready(runtime: Worker) -> Health:
    """Tell whether the server takes requests."""
    if runtime.is_draining:
        raise Unavailable("the server is shutting down")
    return Health()


@routes.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(request: Request) -> PlainTextResponse:
    """Give Prometheus metrics, summed over all processes."""
    return PlainTextResponse(request.app.state.metrics.text(), media_type=CONTENT_TYPE)


@routes.get("/v1/ops")
async def list_ops() -> OpList:
    """List every op with its signature and description."""
    return OpList(ops=[OpDescription(**one._asdict()) for one in describe_ops()])


@routes.get("/v1/info")
async def info(runtime: Worker) -> Info:
    """Give the backend, device, versions and limits."""
    settings = runtime.settings
    return Info(
        version=VERSION,
        backend=settings.backend,
        device=runtime.plans.backend.device,
        workers=settings.workers,
        compile=settings.compile,
        versions=_versions(),
        limits={name: value for name, value in settings if name.startswith("max_")},
        plans=runtime.plans.statistics(),
    )
