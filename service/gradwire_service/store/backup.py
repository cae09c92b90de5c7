"""Copies everything stored, as it stands at one moment, while servers go on using it."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

from sqlalchemy import Connection, Table, insert, select

from gradwire_service.problems import Conflict, Damaged, NotFound
from gradwire_service.settings import Settings
from gradwire_service.store import schema
from gradwire_service.store.blobs import Blobs, chunks_of, id_of, sync_folder
from gradwire_service.store.local_blobs import LocalBlobs
from gradwire_service.store.opening import open_folder, open_storage
from gradwire_service.store.sqlite import CATALOGUE, Sqlite
from gradwire_service.store.storage import COPYING, NAMED, Storage

_FILES_AT_ONCE, _ROWS_AT_ONCE = 4, 1000
Rows: TypeAlias = dict[Table, Sequence[Any]]


@contextlib.contextmanager
def _frozen(source: Path) -> Iterator[Storage]:
    """Give a copy of a data directory. Its files are links, which outlast their removal."""
    if not (source / CATALOGUE).exists():
        raise NotFound(f"{source} holds no data", "name the server's --data-dir")
    files = LocalBlobs(source)
    with files.scratch() as scratch:
        links = LocalBlobs(folder := Path(scratch))
        with (
            contextlib.closing(sqlite3.connect(source / CATALOGUE, timeout=30)) as lock,
            contextlib.closing(sqlite3.connect(source / CATALOGUE)) as live,
            contextlib.closing(sqlite3.connect(folder / CATALOGUE)) as copy,
        ):
            lock.execute("BEGIN IMMEDIATE")  # Writers wait only until the links are made.
            live.backup(copy)
            for (blob,) in copy.execute(str(NAMED)):
                os.link(files.path(blob), links.path(blob))
        yield open_folder(folder)


@contextlib.contextmanager
def _held(cluster: Storage) -> Iterator[Storage]:
    """Meanwhile no replica removes a file."""
    with cluster.database.try_lock(COPYING) as held:
        if not held:
            raise Conflict("another copy of this cluster is under way", "wait for it")
        yield cluster


def _rows_of(source: Storage) -> Rows:
    """All at once, since PostgreSQL ends a transaction that is left waiting."""
    with source.reading() as connection:
        return {table: connection.execute(select(table)).all() for table in schema.CONTENTS}


def _insert(rows: Rows, target: Connection) -> None:
    for table, its_rows in rows.items():
        for start in range(0, len(its_rows), _ROWS_AT_ONCE):
            some = its_rows[start : start + _ROWS_AT_ONCE]
            target.execute(insert(table), [row._asdict() for row in some])


def _copy_files(rows: Rows, source: Blobs, target: Blobs) -> int:
    def copy(blob: str) -> None:
        try:
            with source.open(blob) as file:
                target.put(chunks_of(file), id_of(blob))
        except FileNotFoundError:
            raise Damaged(f"the stored file {id_of(blob)} is missing", "restore it") from None

    blobs = {row.blob for column in schema.BLOB_COLUMNS for row in rows[column.table]}
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return len(list(pool.map(copy, blobs)))


@contextlib.contextmanager
def _cluster(settings: Settings, beside: Path) -> Iterator[Storage]:
    """With a cache of its own, which keeps nothing."""
    with tempfile.TemporaryDirectory(dir=beside) as cache:
        own = {"data_dir": Path(cache), "max_cached_file_bytes": 0}
        with _held(open_storage(settings.model_copy(update=own))) as cluster:
            yield cluster


def back_up(settings: Settings, destination: Path) -> int:
    """Give the number of files copied. The catalogue comes last, and marks it as whole."""
    if destination.exists() and any(destination.iterdir()):
        raise Conflict(f"{destination} is not empty", "name a new folder")
    destination.mkdir(mode=0o700, parents=True, exist_ok=True)
    is_cluster = settings.database_url is not None
    opened = _cluster(settings, destination) if is_cluster else _frozen(settings.data_dir)
    with opened as source, tempfile.TemporaryDirectory(dir=destination) as folder:
        rows, draft = _rows_of(source), Sqlite(Path(folder))
        with draft.writing() as connection:
            _insert(rows, connection)
        draft.engine.dispose()  # Which folds its log into the one file.
        count = _copy_files(rows, source.blobs, LocalBlobs(destination))
        Path(folder, CATALOGUE).rename(destination / CATALOGUE)
    sync_folder(destination)
    return count


def _check_empty(connection: Connection) -> None:
    if any(connection.execute(select(table).limit(1)).first() for table in schema.CONTENTS):
        raise Conflict("the cluster already holds models, datasets or jobs", "use a new database")


def copy_to_cluster(settings: Settings) -> int:
    """Give the number of files copied. The rows come last, all in one transaction."""
    with (
        _frozen(settings.data_dir) as source,
        source.blobs.scratch() as scratch,
        _cluster(settings, Path(scratch)) as cluster,
    ):
        with cluster.reading() as connection:
            _check_empty(connection)
        count = _copy_files(rows := _rows_of(source), source.blobs, cluster.blobs)
        with cluster.writing() as connection:
            _check_empty(connection)
            _insert(rows, connection)
    return count
