"""What a worker does between requests: warm what others have published, see jobs, tidy up."""

import threading
import time
from collections.abc import Callable

from sqlalchemy import select

from gradwire.planning.cache import Cache
from gradwire.planning.interpreter import StopFlag
from gradwire_service import metrics
from gradwire_service.logs import log
from gradwire_service.problems import StoreAway
from gradwire_service.runtime import Call, Runtime
from gradwire_service.store import jobs
from gradwire_service.store.database import AWAY
from gradwire_service.store.schema import aliases, models, versions
from gradwire_service.store.versions import DEFAULT

_LOOK_SECONDS = 0.1
_FETCH_SECONDS = 1.0  # A replica fetches ahead no more often, however fast versions come.
_TIDY_SECONDS = 3600
_MODELS_WARMED = 8  # The most recently changed. Any other is warmed by its first request.
_RECENT = (
    select(models.c.name, versions.c.digest, versions.c.blob)
    .join_from(models, aliases)
    .join(versions, (versions.c.model_id == models.c.id) & (versions.c.number == aliases.c.number))
    .where(aliases.c.name == DEFAULT)
    .order_by(models.c.updated_at.desc())
    .limit(_MODELS_WARMED)
)


class Housekeeping:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._database = runtime, runtime.storage.database
        self._warmed = Cache[bool](1024)
        self.models_with_jobs = 0

    def start(self) -> None:
        """Call it on the event loop. Each chore has a thread, since one may take seconds."""
        role, is_remote = self._runtime.settings.role, self._database.is_remote
        self._database.watch()
        self._repeat(self._runtime.storage.tidy, _TIDY_SECONDS, on_change=False)
        if role != "serve":
            self._repeat(self._look_for_jobs, _LOOK_SECONDS)
        if role != "train":
            self._repeat(self._warm, _FETCH_SECONDS if is_remote else _LOOK_SECONDS)
        if is_remote:
            self._repeat(self._runtime.models.refresh, _LOOK_SECONDS)
            self._repeat(self._count_absence, 0, on_change=False)

    def _repeat(self, chore: Callable[[], None], pause: float, on_change: bool = True) -> None:
        def repeat() -> None:
            seen = None
            while True:
                hint = self._database.next_hint(seen) if on_change else None
                try:
                    chore()
                    seen = hint
                except StoreAway:
                    pass  # It is tried again after the pause.
                except Exception:
                    log.exception("housekeeping failed")
                    time.sleep(5)
                time.sleep(pause)

        threading.Thread(target=repeat, daemon=True).start()

    def _look_for_jobs(self) -> None:
        with self._database.glancing() as connection:
            self.models_with_jobs = len(jobs.next_in_line(connection))

    def _warm(self) -> None:
        """A local file is quick to load, so there only a new program is worth doing ahead."""
        with self._database.glancing() as connection:
            recent = connection.execute(_RECENT).all()
        for name, digest, blob in recent:
            if (key := blob if self._database.is_remote else digest) not in self._warmed:
                try:
                    self._runtime.models.find(name, None)
                    self._runtime.models.serving(name, None, Call(self._runtime, stop=StopFlag(1)))
                except StoreAway:
                    raise
                except Exception:  # A request for it will say what is wrong.
                    pass
                self._warmed.put(key, True)

    def _count_absence(self) -> None:
        time.sleep(1)
        if self._database.generation() == AWAY:
            metrics.count(self._runtime.board, "database_away_seconds")
