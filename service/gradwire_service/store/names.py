"""Remembers which version each name and reference means, so that a prediction needs no query."""

import contextlib
import threading
import time
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, TypeAlias

from gradwire.programs.runner import Runner
from gradwire_service.problems import NotFound, StoreAway
from gradwire_service.store import versions
from gradwire_service.store.database import AWAY, Database
from gradwire_service.store.versions import Reference, Version

_MOST_NAMES = 10_000
_NOTICE_SECONDS = 0.2
Key: TypeAlias = tuple[str, Reference]


class _Answer(NamedTuple):
    generation: int  # For which it is known to hold.
    as_of: float
    version: Version


class Names:
    """Each answer holds for one generation. While the database is away, the last one stands."""

    def __init__(self, database: Database) -> None:
        self._database, self._noting = database, threading.Lock()
        self._answers: dict[Key, _Answer] = {}
        database.on_news = self._hear

    def recall(self, name: str, reference: Reference | None, runner: Runner) -> Version:
        """As `find`, for a request that has caught up with the database."""
        known = self._answers.get((name, versions.plain(reference)))
        if known and self._database.generation() in (known.generation, AWAY):
            return known.version
        if self._database.is_remote:
            runner.expect(float("inf"))
        return self.find(name, reference)

    def find(self, name: str, reference: Reference | None) -> Version:
        """Give what the reference means now, whichever process last moved it."""
        key = name, versions.plain(reference)
        with contextlib.suppress(StoreAway):
            return self._ask(key)
        if self._database.generation() != AWAY:
            time.sleep(_NOTICE_SECONDS)  # Either it is about to be, or only that connection was.
        if self._database.generation() == AWAY and (known := self._answers.get(key)):
            return known.version
        return self._ask(key)

    def _ask(self, key: Key) -> Version:
        moment = self._database.generation(), time.monotonic()
        try:
            with self._database.glancing() as connection:
                version = versions.find(connection, *key)
        except NotFound:
            self._note(*moment, {key: None})
            raise
        self._note(*moment, dict.fromkeys([key, (version.name, version.number)], version))
        return version

    def _note(self, generation: int, as_of: float, found: Mapping[Key, Version | None]) -> None:
        with self._noting:
            if len(self._answers) > _MOST_NAMES:
                self._answers = {}
            for key, version in found.items():
                if (known := self._answers.get(key)) and known.as_of > as_of:
                    continue
                if version:
                    self._answers[key] = _Answer(generation, as_of, version)
                elif known:
                    del self._answers[key]

    def _hear(self, name: str, alias: str, fields: list[Any] | None = None) -> None:
        """An alias has moved. That is taken on trust only if the database then goes away."""
        if (name, alias) in self._answers:
            self._note(
                AWAY, time.monotonic(), {(name, alias): Version._make(fields) if fields else None}
            )

    def refresh(self, loaded: Container[str]) -> None:
        """Bring the answers up to date, in case the database goes away before the next request."""
        moment, known = (self._database.generation(), time.monotonic()), self._answers.copy()
        if known:
            blobs = {one.version.blob for one in known.values() if one.version.blob in loaded}
            with self._database.glancing() as connection:
                found = versions.find_all(connection, {name for name, _ in known}, blobs)
            self._note(*moment, {key: found.get(key) for key in known.keys() | found.keys()})
