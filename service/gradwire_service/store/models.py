"""Saves and loads whole models, and keeps the ones in use in memory."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import NoResultFound

from gradwire.dtypes import Array
from gradwire.models import Definition, Model
from gradwire.models.model import OptimizerState
from gradwire.models.prediction import warm
from gradwire.planning.cache import Cache
from gradwire.programs.runner import Runner
from gradwire_service.problems import Damaged
from gradwire_service.store import versions
from gradwire_service.store.names import Names
from gradwire_service.store.storage import Storage
from gradwire_service.store.versions import Reference, Version

_WEIGHTS = "weights"
_VERSIONS_PER_MODEL = 4  # Online learning would otherwise fill the cache with the past.
_LEAST_BYTES = 64 << 10


def _to_file(model: Model) -> dict[str, Array]:
    groups = {_WEIGHTS: model.tensors, **(model.optimizer.slots if model.optimizer else {})}
    return {
        f"{group}/{name}": x for group, tensors in groups.items() for name, x in tensors.items()
    }


def _from_file(tensors: dict[str, Array], definition: Definition, optimizer: Any) -> Model:
    groups: dict[str, dict[str, Array]] = {}
    for key, x in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = x
    weights = groups.pop(_WEIGHTS, {})
    return Model(definition, weights, optimizer and OptimizerState(**optimizer, slots=groups))


@dataclass
class Loaded:
    version: Version
    model: Model
    is_warm: bool = False


@dataclass
class Draft:
    """A model whose file is written, and which a transaction can now make a version."""

    model: Model
    blob: str
    loaded: Loaded | None = None
    removed: list[str] = field(default_factory=list)  # Files to release once that has committed.
    pruned: list[str] = field(default_factory=list)  # The same, but nothing else can name these.

    def add(
        self, connection: Connection, name: str, base: Version | None, **fields: Any
    ) -> Version:
        state = self.model.optimizer
        optimizer = state and {"options": state.options, "steps": state.steps}
        version = versions.add(
            connection,
            name,
            self.model.definition,
            base,
            blob=self.blob,
            optimizer=optimizer,
            **fields,
        )
        self.loaded = Loaded(version, self.model)
        return version


class Models:
    """Files are never changed or named twice, so only which one a name means can go stale."""

    def __init__(self, storage: Storage, cache_bytes: int) -> None:
        self._storage = storage
        self._loaded = Cache[Loaded](cache_bytes)
        self._recent = Cache[list[str]](10_000)  # The files last loaded for each name.
        self._definitions = Cache[Definition](256)
        self.names = Names(storage.database)
        self.find = self.names.find
        self._keeping = threading.Lock()
        self._reading = weakref.WeakValueDictionary[str, threading.Lock]()

    def refresh(self) -> None:
        self.names.refresh(self._loaded)

    def definition(self, connection: Connection, digest: str) -> Definition:
        known = self._definitions.get(digest)
        return known or self._definitions.put(digest, versions.definition_of(connection, digest))

    def load(self, name: str, reference: Reference | None) -> Loaded:
        """Give the version as it stands in the catalogue now, with its model."""

        def find() -> Version:
            with self._storage.glancing() as connection:
                return versions.find(connection, name, reference)

        return self._load(find(), find)

    def _load(self, version: Version, find_again: Callable[[], Version]) -> Loaded:
        while True:
            with contextlib.suppress(FileNotFoundError, NoResultFound):
                return self._read(version)
            missing, version = version, find_again()
            if version.blob == missing.blob:  # Else it was pruned, and another has its place.
                raise Damaged(
                    f"the file of version {version.number} is missing", "restore it from a backup"
                )

    def _read(self, version: Version) -> Loaded:
        """Of the requests that want a new version at once, only one reads it."""
        with self._keeping:
            reading = self._reading.setdefault(version.blob, threading.Lock())
        with reading:
            if loaded := self._loaded.get(version.blob):
                return Loaded(version, loaded.model, loaded.is_warm)
            if (definition := self._definitions.get(version.digest)) is None:
                with self._storage.glancing() as connection:
                    definition = self.definition(connection, version.digest)
            tensors = self._storage.read(version.blob)
            return self._keep(Loaded(version, _from_file(tensors, definition, version.optimizer)))

    def serving(self, name: str, reference: Reference | None, runner: Runner) -> Loaded:
        """Give a version that is compiled and packed."""
        version = self.names.recall(name, reference, runner)
        loaded = self._loaded.get(version.blob)
        if loaded is None or not loaded.is_warm:
            runner.expect(float("inf"))
            loaded = self._load(version, lambda: self.find(name, reference))
            warm(loaded.model, runner)
            loaded = self._keep(loaded)
            loaded.is_warm = True
        return loaded

    def _keep(self, loaded: Loaded) -> Loaded:
        version = loaded.version
        size = 2 * sum(x.nbytes for x in _to_file(loaded.model).values())  # With the packed copies.
        with self._keeping:
            recent = self._recent.put(version.name, [])
            recent[:] = [*(blob for blob in recent if blob != version.blob), version.blob]
            if len(recent) > _VERSIONS_PER_MODEL:
                self._loaded.discard(self._loaded.least_recent(recent))
                recent[:] = [
                    blob for blob in recent if blob == version.blob or blob in self._loaded
                ]
            return self._loaded.put(version.blob, loaded, max(size, _LEAST_BYTES))

    @contextlib.contextmanager
    def drafting(self, model: Model) -> Iterator[Draft]:
        with self._storage.adding(_to_file(model)) as blob:
            yield (draft := Draft(model, blob))
        if draft.loaded:
            self._keep(draft.loaded)
        if draft.pruned and self._storage.blobs.recycle(draft.pruned[-1]):
            draft.pruned.pop()
        self._storage.release_soon(draft.removed + draft.pruned if draft.loaded else [blob])

    def publish(
        self,
        name: str,
        model: Model,
        origin: str,
        promote: bool,
        runner: Runner,
        base: Version | None = None,
    ) -> Version:
        """Store a model as the next version. It is compiled first, so that it starts warm."""
        warm(model, runner)
        runner.check_stop()
        with self.drafting(model) as draft, self._storage.writing(draft.blob) as connection:
            version = draft.add(connection, name, base, origin=origin)
            if promote:
                versions.point(connection, version, versions.DEFAULT)
        return version
