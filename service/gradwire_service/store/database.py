"""The SQL connection, its migrations, and the locks by which processes take turns."""

import contextlib
import fcntl
import mmap
import os
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy import Connection, event

from gradwire_service.problems import StorageUnusable
from gradwire_service.store import schema

CATALOGUE = "catalogue.db"


def _configure(connection: sqlite3.Connection, _: Any) -> None:
    connection.isolation_level = None  # Transactions are begun by hand, below.
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


class Database:
    """SQLite, in a folder that several processes on one machine may share."""

    def __init__(self, folder: Path) -> None:
        self._locks, path = folder / "locks", folder / CATALOGUE
        self._locks.mkdir(exist_ok=True)
        url = sqlalchemy.URL.create("sqlite", database=str(path))
        self.engine = sqlalchemy.create_engine(
            url, connect_args={"timeout": 30}, max_overflow=-1, hide_parameters=True
        )
        event.listen(self.engine, "connect", _configure)
        with (self._locks / "migration").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with (self._locks / "generation").open("a+b") as file:
                file.write(bytes(8 - file.tell()))
                file.flush()
                self._generation = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
            self._migrate()
        self._watcher = sqlite3.connect(path, check_same_thread=False).cursor()
        self._data_version = None

    def _migrate(self) -> None:
        with self.writing() as connection:
            if sqlalchemy.inspect(connection).has_table("alembic_version"):
                query = sqlalchemy.text("SELECT version_num FROM alembic_version")
                found = connection.scalar(query)
                if found == schema.REVISION:
                    return
                if found > schema.REVISION:
                    raise StorageUnusable(
                        "the data was stored by a later release", "run that release"
                    )
            from alembic import command, config  # It is slow to import, and seldom needed.

            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", "gradwire_service.store:migrations")
            command.upgrade(settings, "head")

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            connection.exec_driver_sql(begin)
            yield connection

    def reading(self) -> contextlib.AbstractContextManager[Connection]:
        """All the reads see one moment."""
        return self._transaction("BEGIN")

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """Writers go one at a time, so what one has read stays true until it commits."""
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection
        self._announce()

    def _announce(self) -> None:
        self._generation[0] = int.from_bytes(os.urandom(8), signed=True)

    def generation(self) -> int:
        """A number in shared memory, which any process changes before it acknowledges a commit."""
        return self._generation[0]

    def poll(self) -> None:
        """Announce a commit whose writer died before it could. Only one thread may call this."""
        (version,) = self._watcher.execute("PRAGMA data_version").fetchall()
        if version != self._data_version:
            self._data_version = version
            self._announce()

    @contextlib.contextmanager
    def try_lock(self, key: str) -> Iterator[bool]:
        """Tell whether this block holds the lock. A process that dies lets go of it."""
        with (self._locks / f"{zlib.crc32(key.encode()):08x}").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                held = False
            else:
                held = True
            yield held
