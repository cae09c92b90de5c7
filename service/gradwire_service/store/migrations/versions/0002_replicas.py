"""What replicas share, and PostgreSQL's columns made to behave as SQLite's do."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_SORTED = {"models": "name", "datasets": "name", "aliases": "name", "jobs": "id"}
_DOCUMENTS = {
    "datasets": ["description"],
    "definitions": ["body"],
    "job_epochs": ["record"],
    "job_files": ["description"],
    "jobs": ["request", "checkpoint", "outcome"],
    "replies": ["body"],
    "versions": ["optimizer", "training"],
}


def upgrade() -> None:
    op.create_table(
        "cluster",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("generation", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "leases",
        sa.Column("key", sa.String(), primary_key=True),
        sa.Column("holder", sa.String(), nullable=False),
        sa.Column("held_until", sa.DateTime(timezone=True), nullable=False),
        sa.Column("successor", sa.String()),
        sa.Column("awaited_until", sa.DateTime(timezone=True)),
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER TABLE leases SET UNLOGGED")
        for table, column in _SORTED.items():
            op.alter_column(table, column, type_=sa.String(collation="C"))
        for table, columns in _DOCUMENTS.items():
            for column in columns:
                op.alter_column(table, column, type_=sa.Text())
