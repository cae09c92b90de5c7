"""A connection to PostgreSQL that gives up on a server that has stopped answering."""

import contextlib
import time
from collections.abc import Callable, Generator
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from gradwire_service.problems import StorageUnusable

_DEFAULTS = {
    "application_name": "gradwire",
    "client_encoding": "utf8",
    "connect_timeout": "3",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
    "target_session_attrs": "read-write",  # A standby lags, and so would serve the past.
}
# A replica that is paused inside a transaction loses it, and holds up the others only briefly.
_SESSION = """SET idle_in_transaction_session_timeout = '5s'; SET lock_timeout = '15s';
SET default_transaction_isolation = 'read committed'"""
_TICK_SECONDS, _MOST_TICKS = 0.1, 200


def conninfo_for(url: str) -> str:
    try:
        given: dict[str, Any] = conninfo_to_dict(url)
    except psycopg.Error:  # Its message would quote the password.
        raise StorageUnusable(
            "--database-url cannot be read", "percent-encode the password, and check the options"
        ) from None
    return make_conninfo(**_DEFAULTS | given)


def is_accepting(conninfo: str) -> bool:
    """Whether or not the password is right."""
    return pq.PGconn.ping(conninfo.encode()) in (pq.Ping.OK, pq.Ping.NO_ATTEMPT)


def reason(error: BaseException) -> str:
    return str(error).partition("\n")[0]


class Link(psycopg.Connection[Any]):
    made_at: float
    is_hopeless: Callable[[], bool]

    @classmethod
    def to(cls, conninfo: str, is_hopeless: Callable[[], bool] = lambda: False) -> "Link":
        link = cls.connect(conninfo, autocommit=True)  # Transactions are begun by hand.
        link.made_at, link.is_hopeless = time.monotonic(), is_hopeless
        link.execute(_SESSION)
        return link

    def wait(self, gen: Any, interval: float = _TICK_SECONDS, *args: Any, **options: Any) -> Any:
        return super().wait(self._impatient(gen), _TICK_SECONDS, *args, **options)

    def _impatient(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Silence is counted in wake-ups, so that time for which we were paused is not."""
        ready, ticks = None, 0
        while True:
            try:
                wanted = steps.send(ready)
            except StopIteration as end:
                return end.value
            ready = yield wanted
            ticks = 0 if ready else ticks + 1
            if ticks and (ticks > _MOST_TICKS or self.is_hopeless()):
                with contextlib.closing(self):
                    raise psycopg.OperationalError("the server does not answer")
