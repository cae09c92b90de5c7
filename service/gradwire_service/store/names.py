"""Remembers which version each name and reference means, so that a prediction needs no query."""

import contextlib
import time
from collections.abc import Container

from gradwire.programs.runner import Runner
from gradwire_service.problems import NotFound, StoreAway
from gradwire_service.store import versions
from gradwire_service.store.database import AWAY, Database
from gradwire_service.store.versions import Reference, Version

_MOST_NAMES = 10_000
_NOTICE_SECONDS = 0.2


class Names:
    """Each answer holds for one generation. While the database is away, the last one stands."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._found: dict[tuple[str, Reference], tuple[int, Version]] = {}

    def recall(self, name: str, reference: Reference | None, runner: Runner) -> Version:
        """As `find`, for a request that has caught up with the database."""
        known = self._found.get((name, versions.plain(reference)))
        if known and self._database.generation() in (known[0], AWAY):
            return known[1]
        if self._database.is_remote:
            runner.expect(float("inf"))
        return self.find(name, reference)

    def find(self, name: str, reference: Reference | None) -> Version:
        """Give what the reference means now, whichever process last moved it."""
        key = name, versions.plain(reference)
        with contextlib.suppress(StoreAway):
            return self._ask(*key)
        if self._database.generation() != AWAY:
            time.sleep(_NOTICE_SECONDS)  # Either it is about to be, or only that connection was.
        if self._database.generation() == AWAY and (known := self._found.get(key)):
            return known[1]
        return self._ask(*key)

    def _ask(self, name: str, reference: Reference) -> Version:
        generation = self._database.generation()
        try:
            with self._database.glancing() as connection:
                version = versions.find(connection, name, reference)
        except NotFound:
            self._found.pop((name, reference), None)
            raise
        if len(self._found) > _MOST_NAMES:
            self._found = {}
        self._found[name, reference] = self._found[name, version.number] = generation, version
        if generation != self._database.generation():
            self._database.hint()  # This may have overwritten a later answer.
        return version

    def refresh(self, loaded: Container[str]) -> None:
        """Bring the answers up to date, in case the database goes away before the next request."""
        generation, known = self._database.generation(), self._found.copy()
        if not known:
            return
        blobs = {version.blob for _, version in known.values() if version.blob in loaded}
        with self._database.glancing() as connection:
            found = versions.find_all(connection, {name for name, _ in known}, blobs)
        for key in known.keys() - found.keys():
            self._found.pop(key, None)
        self._found.update({key: (generation, version) for key, version in found.items()})
