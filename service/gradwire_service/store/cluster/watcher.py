"""Reads the catalogue's generation for a worker's event loop, without ever blocking it.

A request waits for a reading that began after it came, and so sees every commit that had been
acknowledged by then. Requests that come during one reading share the next. Notifications only
hasten the background work, and prepare for an outage.
"""

import asyncio
import contextlib
import itertools
import json
import time

import psycopg
from psycopg import pq

from gradwire_service.logs import log
from gradwire_service.store.cluster.link import Link, reason
from gradwire_service.store.database import AWAY, Database

CHANNEL = "gradwire"
# For this long after it was refused, a worker takes it that nobody can have written. Writers make
# that true, by committing only on connections that are older.
REFUSAL_SECONDS = 0.25
_TICK_SECONDS = 0.1
_IDLE_TICKS, _SILENT_TICKS, _HOPELESS_TICKS = 5, 10, 50
_SET_UP = f"LISTEN {CHANNEL}; PREPARE generation AS SELECT generation FROM cluster"


class Watcher:
    def __init__(self, conninfo: str, database: Database) -> None:
        self._conninfo, self._database = conninfo, database
        self.generation, self.is_silent = AWAY, False
        self._reading: int | None = None
        self._changes = itertools.count(1)
        self._link: Link | None = None
        self._waiting: list[asyncio.Future[None]] = []  # For a reading that has yet to begin.
        self._served: list[asyncio.Future[None]] = []  # By the reading under way.
        self._answer: asyncio.Future[int] | None = None
        self._wanted = asyncio.Event()
        self._is_reading, self._ticks, self._refused_at = False, 0, -REFUSAL_SECONDS

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.create_task(self._keep_reading())
        self._wanted.set()
        self._tick()

    def caught_up(self) -> asyncio.Future[None] | None:
        if self.generation == AWAY and (
            self.is_silent or time.monotonic() - self._refused_at < REFUSAL_SECONDS
        ):
            return None
        self._waiting.append(waiter := self._loop.create_future())
        self._wanted.set()
        return waiter

    async def _keep_reading(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            self._served, self._waiting = self._waiting, []
            self._is_reading, self._ticks, began = True, 0, time.monotonic()
            try:
                self._note(await self._read())
                self.is_silent = False
            except Exception as error:  # Whatever it is, the watch must go on.
                self._drop(error)
                self._note(AWAY, reason(error))
                self._refused_at = began
                self.is_silent = self._ticks >= _SILENT_TICKS
                if self.is_silent:
                    self._wanted.set()
            self._is_reading, self._ticks = False, 0
            _release(self._served)

    async def _read(self) -> int:
        if self._link:
            with contextlib.suppress(psycopg.OperationalError):  # Perhaps only this link is bad.
                return await self._ask(self._link)
            self._drop(psycopg.OperationalError())
        self._link = link = await asyncio.to_thread(self._connect)
        self._socket = link.fileno()
        self._loop.add_reader(self._socket, self._receive, link.pgconn)
        return await self._ask(link)

    def _connect(self) -> Link:
        link = Link.to(self._conninfo, lambda: self._ticks >= _HOPELESS_TICKS)
        try:
            link.execute(_SET_UP)
        except psycopg.Error:
            link.close()
            raise
        return link

    def _ask(self, link: Link) -> asyncio.Future[int]:
        link.pgconn.send_query_prepared(b"generation", None)
        self._answer, self._found = self._loop.create_future(), AWAY
        return self._answer

    def _receive(self, server: pq.abc.PGconn) -> None:
        try:
            server.consume_input()
            while self._answer and not server.is_busy():
                if (result := server.get_result()) is None:
                    self._answer.set_result(self._found)
                    self._answer = None
                elif result.ntuples:
                    self._found = int(result.get_value(0, 0) or AWAY)
                else:
                    raise psycopg.OperationalError(result.get_error_message())
            while notice := server.notifies():
                if news := json.loads(notice.extra or "[]"):
                    self._database.on_news(*news)
                self._database.hint()
        except psycopg.Error as error:
            if not self._answer:  # It was ended while idle, so find out why.
                self._wanted.set()
            self._drop(error)

    def _drop(self, error: Exception) -> None:
        if self._link:
            self._loop.remove_reader(self._socket)
            self._link.close()
        if self._answer:
            self._answer.set_exception(error)
        self._link = self._answer = None

    def _tick(self) -> None:
        """Ticks are counted, not seconds: a pause of our own must not pass for the server's."""
        self._loop.call_later(_TICK_SECONDS, self._tick)
        self._ticks += 1
        if not self._is_reading:
            if self._ticks >= _IDLE_TICKS or self.generation == AWAY:
                self._wanted.set()
        elif self._ticks == _SILENT_TICKS:
            self.is_silent = True
            self._note(AWAY, "it does not answer")
            _release(self._served)
            _release(self._waiting)
        elif self._ticks == _HOPELESS_TICKS:
            self._drop(psycopg.OperationalError("it does not answer"))

    def _note(self, reading: int, why: str = "") -> None:
        """Our own count, so that nothing from during an outage passes for current after it."""
        if reading == self._reading:
            return
        if reading == AWAY:
            log.warning("the database is away, so only loaded versions are served: %s", why)
        elif self._reading == AWAY:
            log.info("the database answers again")
        self._reading, self.generation = reading, reading and next(self._changes)
        self._database.hint()


def _release(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
    waiters.clear()
