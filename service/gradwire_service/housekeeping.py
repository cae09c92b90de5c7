"""What a worker does between requests: warm what others have published, see jobs, tidy up."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable

from sqlalchemy import select

from gradwire.errors import GradwireError
from gradwire.planning.cache import Cache
from gradwire.planning.interpreter import StopFlag
from gradwire_service.logs import log
from gradwire_service.runtime import Call, Runtime
from gradwire_service.store import jobs
from gradwire_service.store.schema import aliases, models, versions
from gradwire_service.store.versions import DEFAULT

_LOOK_SECONDS, _POLL_SECONDS = 0.1, 1.0
_TIDY_SECONDS = 3600
_MODELS_WARMED = 8  # The most recently changed. Any other is warmed by its first request.
_RECENT = (
    select(models.c.name, versions.c.digest)
    .join_from(models, aliases)
    .join(versions, (versions.c.model_id == models.c.id) & (versions.c.number == aliases.c.number))
    .where(aliases.c.name == DEFAULT)
    .order_by(models.c.updated_at.desc())
    .limit(_MODELS_WARMED)
)


class Housekeeping:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._storage = runtime, runtime.storage
        self._warmed = Cache[bool](1024)
        self._tidied_at = -float("inf")
        self.models_with_jobs = 0
        threading.Thread(target=self._poll, daemon=True).start()
        for chore in (self._look_for_jobs, self._warm):  # Warming may take seconds.
            threading.Thread(target=self._on_change, args=(chore,), daemon=True).start()

    def _poll(self) -> None:
        while True:
            with contextlib.suppress(sqlite3.Error):
                self._storage.database.poll()
            time.sleep(_POLL_SECONDS)

    def _on_change(self, chore: Callable[[], None]) -> None:
        seen = None
        while True:
            try:
                if (generation := self._storage.database.generation()) != seen:
                    chore()
                    seen = generation
            except Exception:
                log.exception("housekeeping failed")
                time.sleep(5)
            time.sleep(_LOOK_SECONDS)

    def _look_for_jobs(self) -> None:
        with self._storage.reading() as connection:
            self.models_with_jobs = len(jobs.next_in_line(connection))

    def _warm(self) -> None:
        with self._storage.reading() as connection:
            recent = connection.execute(_RECENT).all()
        for name, digest in recent:
            if digest not in self._warmed:
                self._warmed.put(digest, True)
                with contextlib.suppress(GradwireError):  # A request for it will say what is wrong.
                    self._runtime.models.serving(name, None, Call(self._runtime, stop=StopFlag(1)))
        if time.monotonic() - self._tidied_at > _TIDY_SECONDS:
            self._tidied_at = time.monotonic()
            self._storage.tidy()
