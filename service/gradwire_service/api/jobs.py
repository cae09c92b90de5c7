"""Routes that follow and cancel background jobs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any, Literal

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from sqlalchemy import Row, select

from gradwire_service.api.plumbing import PageSize, Worker, page
from gradwire_service.api.training import Epoch
from gradwire_service.problems import StoreAway
from gradwire_service.store import jobs, schema
from gradwire_service.wire.fields import Integer, Name, NumberOrName, ProblemDetails

router = APIRouter()
_POLL_SECONDS = 0.2
_QUIET_SECONDS = 15  # Proxies close a stream that says nothing.


class JobSummary(BaseModel):
    job: str
    model: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    steps: Integer
    total_steps: Integer
    progress: float = Field(description="From 0 to 1.")
    created_at: datetime
    version: Integer | None = None
    promoted: bool | None = None
    loss: NumberOrName | None = None
    best_epoch: Integer | None = None
    error: ProblemDetails | None = None


class Job(JobSummary):
    history: list[Epoch]


class JobList(BaseModel):
    jobs: list[JobSummary]
    next: str | None = None


def _summary(row: Row[Any]) -> dict[str, Any]:
    progress = 1 if row.state == "succeeded" else row.steps / row.total_steps
    return {**row._mapping, "job": row.id, "progress": progress, **(row.outcome or {})}


@router.get("/v1/jobs", response_model=JobList, response_model_exclude_unset=True)
def list_jobs(runtime: Worker, limit: PageSize = 100, after: Name | None = None) -> dict[str, Any]:
    """List the jobs, newest first."""
    table = schema.jobs
    query = select(*(column for column in table.c if column.name not in ("request", "checkpoint")))
    query = query if after is None else query.where(table.c.id < after)
    with runtime.storage.reading() as connection:
        rows = connection.execute(query.order_by(table.c.id.desc()).limit(limit + 1))
        return page("jobs", list(map(_summary, rows)), limit, lambda job: job["job"])


@router.get("/v1/jobs/{job}", response_model_exclude_unset=True)
def get_job(runtime: Worker, job: Name) -> Job:
    """Give a job's state, progress and history, and at the end its version or its error."""
    with runtime.storage.reading() as connection:
        return Job(**_summary(jobs.find(connection, job)), history=jobs.history_of(connection, job))  # type: ignore[arg-type]


@router.delete("/v1/jobs/{job}", response_model_exclude_unset=True)
def cancel_job(runtime: Worker, job: Name) -> Job:
    """Cancel a job, which then stores nothing. One that has ended stays as it is."""
    with runtime.storage.writing() as connection:
        unused = jobs.end(connection, job, "cancelled", {})
    runtime.storage.release(unused)
    return get_job(runtime, job)


_EVENT = {
    "type": "object",
    "title": "JobEvent",
    "properties": {"data": {"type": "string", "description": "The job, as JSON."}},
}


@router.get(
    "/v1/jobs/{job}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {"schema": _EVENT}}}},
)
def follow_job(runtime: Worker, job: Name) -> StreamingResponse:
    """Stream the job as server-sent events, one at each change, until it ends."""

    async def events(latest: Job) -> AsyncIterator[str]:
        told, quiet = None, 0.0
        while True:
            if latest != told or quiet > _QUIET_SECONDS:
                yield f"data: {latest.model_dump_json(exclude_unset=True)}\n\n"
                told, quiet = latest, 0.0
            if latest.state not in jobs.ACTIVE or runtime.is_draining:
                return
            quiet += await asyncio.sleep(_POLL_SECONDS, _POLL_SECONDS)
            with contextlib.suppress(StoreAway):  # The stream outlasts it.
                latest = await asyncio.to_thread(get_job, runtime, job)

    return StreamingResponse(
        events(get_job(runtime, job)),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-cache"},
    )
