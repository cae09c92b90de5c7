"""Background jobs in the catalogue. The caller owns the transaction.

A job runs while its process holds the model's turn. So a running job whose turn is free has lost
its process, and any other may claim it.
"""

import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from gradwire.errors import brief
from gradwire_service.problems import NotFound
from gradwire_service.store.datasets import Dataset
from gradwire_service.store.schema import job_epochs, job_files, jobs
from gradwire_service.store.versions import Version

ACTIVE = ("queued", "running")
_IS_ACTIVE = jobs.c.state.in_(ACTIVE)


def add(
    connection: Connection,
    version: Version,
    request: dict[str, Any],
    files: Mapping[str, Dataset],
    total_steps: int,
    default_moves: int | None,
) -> str:
    newest = connection.scalar(select(func.max(jobs.c.id))) or "0"  # Replicas' clocks may differ.
    job_id = f"{max(time.time_ns(), int(newest[:16], 16) + 1):016x}{uuid.uuid4().hex[:12]}"
    row = {"id": job_id, "model_id": version.model_id, "model": version.name, "request": request}
    counts = {"attempts": 0, "steps": 0, "total_steps": total_steps, "default_moves": default_moves}
    connection.execute(
        insert(jobs), {**row, **counts, "state": "queued", "created_at": time.time()}
    )
    for role, file in files.items():
        set_file(connection, job_id, role, file)
    return job_id


def find(connection: Connection, job_id: str) -> Row[Any]:
    if (row := connection.execute(select(jobs).where(jobs.c.id == job_id)).first()) is None:
        raise NotFound(f"there is no job {brief(job_id)}", "see GET /v1/jobs")
    return row


def next_in_line(connection: Connection) -> Sequence[Row[Any, Any]]:
    """The oldest unfinished job of each model."""
    oldest = select(func.min(jobs.c.id)).where(_IS_ACTIVE).group_by(jobs.c.model_id)
    query = select(jobs.c.id, jobs.c.model_id).where(jobs.c.id.in_(oldest)).order_by(jobs.c.id)
    return connection.execute(query).all()


def active_for(connection: Connection, model_id: str) -> Sequence[str]:
    return connection.scalars(
        select(jobs.c.id).where(_IS_ACTIVE, jobs.c.model_id == model_id)
    ).all()


def is_run_by(connection: Connection, job_id: str, owner: str) -> bool:
    query = select(jobs.c.id).where(jobs.c.id == job_id, _IS_ACTIVE, jobs.c.owner == owner)
    return connection.scalar(query) is not None


def change(connection: Connection, job_id: str, as_owner: str | None = None, **fields: Any) -> bool:
    """Tell whether the job was still unfinished, and still `as_owner`'s."""
    query = update(jobs).where(jobs.c.id == job_id, _IS_ACTIVE)
    return bool(
        connection.execute(
            query.where(jobs.c.owner == as_owner) if as_owner else query, fields
        ).rowcount
    )


def end(
    connection: Connection,
    job_id: str,
    state: str,
    outcome: dict[str, Any],
    as_owner: str | None = None,
) -> list[str]:
    """Give the files that it no longer needs."""
    if not change(connection, job_id, as_owner, state=state, outcome=outcome, checkpoint=None):
        return []
    return list(
        connection.scalars(delete(job_files).filter_by(job_id=job_id).returning(job_files.c.blob))
    )


def files_of(connection: Connection, job_id: str) -> dict[str, Dataset]:
    rows = connection.execute(select(job_files).filter_by(job_id=job_id))
    return {row.role: Dataset(row.blob, row.description) for row in rows}


def set_file(connection: Connection, job_id: str, role: str, file: Dataset) -> list[str]:
    """Give the file that had the role before."""
    key = {"job_id": job_id, "role": role}
    replaced = list(
        connection.scalars(delete(job_files).filter_by(**key).returning(job_files.c.blob))
    )
    connection.execute(insert(job_files), {**key, **file._asdict()})
    return replaced


def history_of(connection: Connection, job_id: str) -> list[dict[str, Any]]:
    query = select(job_epochs.c.record).filter_by(job_id=job_id).order_by(job_epochs.c.epoch)
    return list(connection.scalars(query))


def set_history(
    connection: Connection, job_id: str, known: int, records: Sequence[dict[str, Any]]
) -> None:
    """`records` follow the first `known` epochs."""
    connection.execute(
        delete(job_epochs).filter_by(job_id=job_id).where(job_epochs.c.epoch > known)
    )
    if records:
        connection.execute(
            insert(job_epochs),
            [{"job_id": job_id, "epoch": one["epoch"], "record": one} for one in records],
        )
