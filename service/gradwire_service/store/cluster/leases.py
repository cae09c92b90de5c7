"""Locks that run out unless they are renewed. Only the database's clock is read."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from sqlalchemy import Connection, text

from gradwire_service.problems import StoreAway

LEASE_SECONDS = 5
_RENEW_SECONDS = 1
_UNTIL = "now() + :seconds * interval '1 second'"
# One that waits goes next. Otherwise a busy replica would take turn after turn.
_IS_NEXT = "(coalesce(leases.successor, :holder) = :holder OR leases.awaited_until < now())"
_TAKE = text(f"""
INSERT INTO leases (key, holder, held_until) VALUES (:key, :holder, {_UNTIL})
ON CONFLICT (key) DO UPDATE SET holder = :holder, held_until = {_UNTIL}, successor = NULL
WHERE leases.held_until < now() AND {_IS_NEXT} RETURNING 1""")
_WAIT = text(f"""
UPDATE leases SET successor = :holder, awaited_until = now() + interval '0.3 seconds'
WHERE key = :key AND {_IS_NEXT}""")
_MINE = "key = :key AND holder = :holder"
_EXTEND = text(f"UPDATE leases SET held_until = {_UNTIL} WHERE {_MINE} AND held_until > 'epoch'")
_RELEASE = text(f"UPDATE leases SET held_until = 'epoch' WHERE {_MINE}")
_CONFIRM = text(f"SELECT 1 FROM leases WHERE {_MINE} FOR SHARE")
_IS_HELD = text("SELECT 1 FROM leases WHERE key = :key AND held_until > now()")
_FORGET = text("DELETE FROM leases WHERE held_until < now() - interval '1 day'")


class Leases:
    def __init__(self, glancing: Callable[[], AbstractContextManager[Connection]]) -> None:
        self._glancing, self._process = glancing, uuid.uuid4().hex
        self._held: set[tuple[str, str]] = set()
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def _mine(self, key: str) -> dict[str, str]:
        return {"key": key, "holder": f"{self._process}-{threading.get_ident()}"}

    def take(self, key: str, seconds: float, waits: bool = False) -> bool:
        with self._glancing() as connection:
            is_taken = bool(connection.scalar(_TAKE, {**self._mine(key), "seconds": seconds}))
            if waits and not is_taken:
                connection.execute(_WAIT, self._mine(key))
        return is_taken

    @contextlib.contextmanager
    def holding(self, key: str) -> Iterator[bool]:
        if not self.take(key, LEASE_SECONDS, waits=True):
            yield False
            return
        self._held.add(lease := (key, self._mine(key)["holder"]))
        try:
            yield True
        finally:
            self._held.discard(lease)
            with contextlib.suppress(StoreAway), self._glancing() as connection:
                connection.execute(_RELEASE, self._mine(key))

    def confirm(self, connection: Connection, key: str) -> bool:
        """One that ran out is as good as ever, if nobody has taken it since."""
        return bool(connection.scalar(_CONFIRM, self._mine(key)))

    def is_held(self, connection: Connection, key: str) -> bool:
        return bool(connection.scalar(_IS_HELD, {"key": key}))

    def forget_old(self) -> None:
        with self._glancing() as connection:
            connection.execute(_FORGET)

    def _keep_renewing(self) -> None:
        while True:
            time.sleep(_RENEW_SECONDS)
            for key, holder in list(self._held):
                with contextlib.suppress(StoreAway), self._glancing() as connection:
                    lease = {"key": key, "holder": holder, "seconds": LEASE_SECONDS}
                    connection.execute(_EXTEND, lease)
