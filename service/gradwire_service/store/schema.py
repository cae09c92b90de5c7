"""The catalogue's tables, as the newest migration leaves them."""

import json
from typing import Any

from sqlalchemy import (
    DDL,
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
    event,
)

REVISION = "0002"
metadata = MetaData()


class _JsonText(TypeDecorator[Any]):
    """PostgreSQL's own JSON refuses NaN and the infinities."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str:
        return json.dumps(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return value and json.loads(value)


_DOCUMENT = JSON().with_variant(_JsonText(), "postgresql")
_SORTED = String().with_variant(String(collation="C"), "postgresql")  # In any locale, as SQLite.


def _owner(name: str, table: str, primary_key: bool) -> Column[str]:
    return Column(
        name,
        String,
        ForeignKey(f"{table}.id", ondelete="CASCADE"),
        nullable=False,
        primary_key=primary_key,
    )


models = Table(
    "models",
    metadata,
    Column("id", String, primary_key=True),  # Never reused, unlike a name.
    Column("name", _SORTED, nullable=False, unique=True),
    Column("last_version", BigInteger, nullable=False),
    Column(
        "default_moves", BigInteger, nullable=False
    ),  # A run promotes only if this is unchanged.
    Column("updated_at", Double, nullable=False, index=True),
)
definitions = Table(
    "definitions",
    metadata,
    Column("digest", String, primary_key=True),
    Column("body", _DOCUMENT, nullable=False),
)
versions = Table(
    "versions",
    metadata,
    _owner("model_id", "models", primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("digest", String, ForeignKey("definitions.digest"), nullable=False, index=True),
    Column("blob", String, nullable=False, index=True),
    Column("origin", String, nullable=False),
    Column("parent", BigInteger),
    Column("optimizer", _DOCUMENT),
    Column("training", _DOCUMENT),
    Column("prunable", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("ix_versions_prunable", "model_id", "prunable", "number"),
)
aliases = Table(
    "aliases",
    metadata,
    _owner("model_id", "models", primary_key=True),
    Column("name", _SORTED, primary_key=True),
    Column("number", BigInteger, nullable=False),
)
replies = Table(
    "replies",
    metadata,
    _owner("model_id", "models", primary_key=True),
    Column("key", String, primary_key=True),
    Column("body", _DOCUMENT, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
)
datasets = Table(
    "datasets",
    metadata,
    Column("name", _SORTED, primary_key=True),
    Column("blob", String, nullable=False, index=True),
    Column("description", _DOCUMENT, nullable=False),
    Column("created_at", Double, nullable=False),
)
jobs = Table(
    "jobs",
    metadata,
    Column("id", _SORTED, primary_key=True),  # They sort by age.
    Column("model_id", String, nullable=False),  # A job's record outlives its model.
    Column("model", String, nullable=False),
    Column("state", String, nullable=False, index=True),
    Column("request", _DOCUMENT, nullable=False),
    Column("owner", String),  # Only the process that claimed it last may write.
    Column("attempts", Integer, nullable=False),  # Since the last checkpoint.
    Column("base", BigInteger),
    Column("default_moves", BigInteger),
    Column("steps", BigInteger, nullable=False),
    Column("total_steps", BigInteger, nullable=False),
    Column("checkpoint", _DOCUMENT),
    Column("outcome", _DOCUMENT),
    Column("created_at", Double, nullable=False),
)
job_files = Table(
    "job_files",
    metadata,
    _owner("job_id", "jobs", primary_key=True),
    Column("role", String, primary_key=True),  # data, validation or checkpoint
    Column("blob", String, nullable=False, index=True),
    Column("description", _DOCUMENT),
)
job_epochs = Table(
    "job_epochs",
    metadata,
    _owner("job_id", "jobs", primary_key=True),
    Column("epoch", Integer, primary_key=True),
    Column("record", _DOCUMENT, nullable=False),
)
# The embedded catalogue leaves these two empty: it has shared memory and file locks.
cluster = Table(
    "cluster",
    metadata,
    Column("id", String, primary_key=True),  # Names the folder of its files.
    Column("generation", BigInteger, nullable=False),
)
leases = Table(
    "leases",
    metadata,
    Column("key", String, primary_key=True),
    Column("holder", String, nullable=False),
    Column("held_until", DateTime(timezone=True), nullable=False),
    Column("successor", String),
    Column("awaited_until", DateTime(timezone=True)),
)
# Taking one then waits for no disk. A crash empties the table, and each holder finds its own gone.
_UNLOGGED = DDL("ALTER TABLE leases SET UNLOGGED")  # type: ignore[no-untyped-call]
event.listen(leases, "after_create", _UNLOGGED.execute_if(dialect="postgresql"))

CONTENTS = [table for table in metadata.sorted_tables if table not in (cluster, leases)]
BLOB_COLUMNS = (versions.c.blob, datasets.c.blob, job_files.c.blob)
