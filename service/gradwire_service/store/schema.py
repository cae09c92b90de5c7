"""The catalogue's tables, as the newest migration leaves them."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
)

REVISION = "0001"
metadata = MetaData()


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
    Column("name", String, nullable=False, unique=True),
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
    Column("body", JSON, nullable=False),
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
    Column("optimizer", JSON),
    Column("training", JSON),
    Column("prunable", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("ix_versions_prunable", "model_id", "prunable", "number"),
)
aliases = Table(
    "aliases",
    metadata,
    _owner("model_id", "models", primary_key=True),
    Column("name", String, primary_key=True),
    Column("number", BigInteger, nullable=False),
)
replies = Table(
    "replies",
    metadata,
    _owner("model_id", "models", primary_key=True),
    Column("key", String, primary_key=True),
    Column("body", JSON, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
)
datasets = Table(
    "datasets",
    metadata,
    Column("name", String, primary_key=True),
    Column("blob", String, nullable=False, index=True),
    Column("description", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
)
jobs = Table(
    "jobs",
    metadata,
    Column("id", String, primary_key=True),  # They sort by age.
    Column("model_id", String, nullable=False),  # A job's record outlives its model.
    Column("model", String, nullable=False),
    Column("state", String, nullable=False, index=True),
    Column("request", JSON, nullable=False),
    Column("owner", String),  # Only the process that claimed it last may write.
    Column("attempts", Integer, nullable=False),  # Since the last checkpoint.
    Column("base", BigInteger),
    Column("default_moves", BigInteger),
    Column("steps", BigInteger, nullable=False),
    Column("total_steps", BigInteger, nullable=False),
    Column("checkpoint", JSON),
    Column("outcome", JSON),
    Column("created_at", Double, nullable=False),
)
job_files = Table(
    "job_files",
    metadata,
    _owner("job_id", "jobs", primary_key=True),
    Column("role", String, primary_key=True),  # data, validation or checkpoint
    Column("blob", String, nullable=False, index=True),
    Column("description", JSON),
)
job_epochs = Table(
    "job_epochs",
    metadata,
    _owner("job_id", "jobs", primary_key=True),
    Column("epoch", Integer, primary_key=True),
    Column("record", JSON, nullable=False),
)
BLOB_COLUMNS = (versions.c.blob, datasets.c.blob, job_files.c.blob)
