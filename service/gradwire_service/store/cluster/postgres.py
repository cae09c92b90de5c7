"""The catalogue that replicas share. Every writer first locks the one row of `cluster`."""

import contextlib
import json
import select
import time
import zlib
from collections.abc import Awaitable, Iterator
from typing import Any

import psycopg
import sqlalchemy
from sqlalchemy import Connection, event, exc

from gradwire_service.problems import DiskFull, StoreAway
from gradwire_service.store.cluster.leases import Leases
from gradwire_service.store.cluster.link import Link, reason
from gradwire_service.store.cluster.watcher import CHANNEL, REFUSAL_SECONDS, Watcher
from gradwire_service.store.database import NEWS, Database
from gradwire_service.store.storage import COPYING

_KEPT_CONNECTIONS, _MORE_CONNECTIONS = 3, 5
_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# The time, so that no number comes twice, even after a failover has lost some commits.
_WRITE = """BEGIN; UPDATE cluster
SET generation = greatest(generation + 1, (extract(epoch FROM now()) * 1e6)::bigint)"""
_QUIET = "BEGIN; SELECT FROM cluster FOR UPDATE"
_NOTIFY = sqlalchemy.text(f"SELECT pg_notify('{CHANNEL}', :news)")
_MOST_NEWS_BYTES = 8000
_SET_UP = f"BEGIN; SELECT pg_advisory_xact_lock({zlib.crc32(b'gradwire')})"
_SETBACKS = (
    psycopg.OperationalError,
    psycopg.InterfaceError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,
)


def _refuse_closed(link: Link, *_: Any) -> None:
    """A server that has something to say on an idle connection has ended it."""
    (poll := select.poll()).register(link.fileno(), select.POLLIN)
    if poll.poll(0):
        raise exc.DisconnectionError


class Postgres(Database):
    is_remote = True

    def __init__(self, conninfo: str) -> None:
        super().__init__()
        self._watcher = watcher = Watcher(conninfo, self)
        self.engine = sqlalchemy.create_engine(
            "postgresql+psycopg://",
            creator=lambda: Link.to(conninfo, lambda: watcher.is_silent),
            pool_size=_KEPT_CONNECTIONS,
            max_overflow=_MORE_CONNECTIONS,
            pool_timeout=15,
            pool_use_lifo=True,
            hide_parameters=True,
            use_native_hstore=False,
        )
        event.listen(self.engine, "checkout", _refuse_closed)
        self._leases = Leases(self.glancing)

    @contextlib.contextmanager
    def glancing(self) -> Iterator[Connection]:
        if self._watcher.is_silent:
            raise StoreAway("the database does not answer")
        try:
            with self.engine.begin() as connection:
                yield connection
        except exc.TimeoutError as error:
            raise StoreAway("every connection to the database is busy") from error
        except exc.DBAPIError as error:
            if isinstance(error.orig, psycopg.errors.DiskFull):
                raise DiskFull("the database's disk is full", "add space to it") from None
            if isinstance(error.orig, _SETBACKS):
                raise StoreAway("the database is away", cause=reason(error.orig)) from None
            raise

    @contextlib.contextmanager
    def _transaction(self, begin: str, least_age: float = 0) -> Iterator[Connection]:
        with self.glancing() as connection:
            if (early := least_age + connection.connection.made_at - time.monotonic()) > 0:
                time.sleep(early)
            connection.exec_driver_sql(begin)
            yield connection

    def reading(self) -> contextlib.AbstractContextManager[Connection]:
        return self._transaction(_READ)

    @contextlib.contextmanager
    def writing(self, quietly: bool = False) -> Iterator[Connection]:
        with self._transaction(_QUIET if quietly else _WRITE, REFUSAL_SECONDS) as connection:
            connection.info[NEWS] = []
            yield connection
            if not quietly:
                whole = json.dumps(news := connection.info[NEWS])
                short = whole if len(whole) < _MOST_NEWS_BYTES else json.dumps(news[:-1])
                connection.execute(_NOTIFY, {"news": short})

    def setting_up(self) -> contextlib.AbstractContextManager[Connection]:
        """Replicas that start together go one at a time, though there may be no table to lock."""
        return self._transaction(_SET_UP)

    def generation(self) -> int:
        return self._watcher.generation

    def caught_up(self) -> Awaitable[None] | None:
        return self._watcher.caught_up()

    def watch(self) -> None:
        self._watcher.start()

    def try_lock(self, key: str) -> contextlib.AbstractContextManager[bool]:
        return self._leases.holding(key)

    def still_holds(self, connection: Connection, key: str) -> bool:
        return self._leases.confirm(connection, key)

    def is_due(self, chore: str, seconds: float) -> bool:
        if is_due := self._leases.take(chore, seconds):
            self._leases.forget_old()
        return is_due

    def is_being_copied(self, connection: Connection) -> bool:
        return self._leases.is_held(connection, COPYING)
