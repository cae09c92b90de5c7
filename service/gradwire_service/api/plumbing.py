"""What the routes that FastAPI serves have in common: the runtime, uploads and paging."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

from fastapi import Depends, Query, Request
from sqlalchemy import Executable, Table, select

from gradwire.errors import LimitError
from gradwire.planning.interpreter import StopFlag
from gradwire_service.runtime import Call, Runtime

Result = TypeVar("Result")
FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
TAKES_FILE = {"requestBody": {"required": True, "content": FILE}}


async def _runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


Worker: TypeAlias = Annotated[Runtime, Depends(_runtime)]
PageSize: TypeAlias = Annotated[int, Query(ge=1, le=1000)]


def page_by_name(table: Table, after: str | None, limit: int) -> Executable:
    """One row more than the page tells `page` that another follows."""
    return select(table).where(table.c.name > (after or "")).order_by(table.c.name).limit(limit + 1)


def page(
    field: str, items: Sequence[Any], limit: int, cursor: Callable[[Any], Any]
) -> dict[str, Any]:
    """`items` holds one more than `limit` where there is another page."""
    return {field: items[:limit], "next": cursor(items[limit - 1]) if len(items) > limit else None}


async def with_upload(
    request: Request, runtime: Runtime, work: Callable[[Path, Call], Result]
) -> Result:
    """Stream the body to a file, and work on it in a compute thread. Its folder is then removed."""
    limit, size = runtime.settings.max_upload_bytes, 0
    too_large = LimitError(
        f"the upload is past the limit of {limit:,} bytes", "raise the setting max_upload_bytes"
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    with runtime.storage.blobs.scratch() as folder:
        path = Path(folder) / "upload"
        with path.open("wb") as file:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > limit:
                    raise too_large
                await asyncio.to_thread(file.write, chunk)

        def on_thread(stop: StopFlag) -> Result:
            call = Call(runtime, stop)
            try:
                return work(path, call)
            finally:
                call.memory.release()

        return await runtime.threads.run(on_thread, request.receive())
