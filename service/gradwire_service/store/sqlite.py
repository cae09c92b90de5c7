"""The embedded catalogue: SQLite, in a folder that several processes on one machine may share."""

import contextlib
import fcntl
import mmap
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy import Connection, event

from gradwire_service.store.database import Database, is_current, migrate

CATALOGUE = "catalogue.db"
_LOOK_SECONDS, _LOOKS_PER_POLL = 0.1, 10


def _configure(connection: sqlite3.Connection, _: Any) -> None:
    connection.isolation_level = None  # Transactions are begun by hand, below.
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


class Sqlite(Database):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._locks, self._path = folder / "locks", folder / CATALOGUE
        self._locks.mkdir(exist_ok=True)
        url = sqlalchemy.URL.create("sqlite", database=str(self._path))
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
            with self.reading() as connection:
                is_ready = is_current(connection)
            if not is_ready:
                with self.writing() as connection:
                    migrate(connection)
        self._announce()

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            connection.exec_driver_sql(begin)
            yield connection

    def reading(self) -> contextlib.AbstractContextManager[Connection]:
        return self._transaction("BEGIN")

    def glancing(self) -> contextlib.AbstractContextManager[Connection]:
        return self.engine.connect()

    @contextlib.contextmanager
    def writing(self, quietly: bool = False) -> Iterator[Connection]:
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection
        if not quietly:
            self._announce()

    def _announce(self) -> None:
        self._generation[0] = int.from_bytes(os.urandom(8), signed=True) | 1

    def generation(self) -> int:
        """It is in shared memory, and any process changes it before it acknowledges a commit."""
        return self._generation[0]

    def watch(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        cursor, seen, data_version = sqlite3.connect(self._path).cursor(), None, None
        while True:
            with contextlib.suppress(sqlite3.Error):  # A writer may die before it announces.
                if (found := cursor.execute("PRAGMA data_version").fetchall()) != data_version:
                    data_version = found
                    self._announce()
            for _ in range(_LOOKS_PER_POLL):
                if (generation := self.generation()) != seen:
                    seen = generation
                    self.hint()
                time.sleep(_LOOK_SECONDS)

    @contextlib.contextmanager
    def try_lock(self, key: str) -> Iterator[bool]:
        with (self._locks / f"{zlib.crc32(key.encode()):08x}").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                held = False
            else:
                held = True
            yield held
