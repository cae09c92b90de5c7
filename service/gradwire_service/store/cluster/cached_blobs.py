"""Files on a shelf, with the ones last used kept in the replica's data directory."""

import contextlib
import io
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from gradwire_service.problems import Damaged
from gradwire_service.store.blobs import Blobs, Chunk, id_of, open_checked, write
from gradwire_service.store.cluster.shelves import Shelf

_MOST_FILES = 512  # Which keeps a look at them all quick.
_ID = re.compile("[0-9a-f]{32}")
_CLOCK = "clock"


class CachedBlobs(Blobs):
    """The processes of a replica share the cache. An open file outlives its removal."""

    def __init__(self, shelf: Shelf, shelf_folder: str, folder: Path, cache_bytes: int) -> None:
        super().__init__(folder)
        self._shelf, self._shelf_folder = shelf, shelf_folder
        self._cache, self._cache_bytes = folder / "cache", cache_bytes
        self._cache.mkdir(exist_ok=True)
        self._trim()

    def _key(self, blob: str) -> str:
        return f"{self._shelf_folder}/{id_of(blob)}"

    @contextlib.contextmanager
    def _caching(self, blob_id: str) -> Iterator[Path]:
        """It is never synced: after a power cut, its checksum tells whether it is whole."""
        draft = self._scratch / uuid.uuid4().hex
        try:
            yield draft
            draft.rename(self._cache / blob_id)
        finally:
            draft.unlink(missing_ok=True)
        self._trim()

    def _trim(self) -> None:
        files, room = [], self._cache_bytes
        for entry in os.scandir(self._cache):
            with contextlib.suppress(FileNotFoundError):
                if _ID.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        for count, (_, size, path) in enumerate(sorted(files, reverse=True)):
            if size <= room and count < _MOST_FILES:
                room -= size
            else:
                Path(path).unlink(missing_ok=True)

    def put(self, chunks: Iterable[Chunk], blob_id: str | None = None) -> str:
        blob_id = blob_id or uuid.uuid4().hex
        with self._caching(blob_id) as draft:
            with draft.open("xb") as file:
                blob = write(file, chunks, blob_id)
            with draft.open("rb") as written:
                self._shelf.put(self._key(blob), written)
        return blob

    def open(self, blob: str) -> IO[bytes]:
        with contextlib.suppress(FileNotFoundError, Damaged):
            os.utime(path := self._cache / id_of(blob))
            return open_checked(path, blob)
        with self._caching(id_of(blob)) as draft:
            with draft.open("xb") as file:
                file.writelines(self._shelf.get(self._key(blob)))
            return open_checked(draft, blob)

    def delete(self, blob: str) -> None:
        (self._cache / id_of(blob)).unlink(missing_ok=True)
        self._shelf.delete(self._key(blob))

    def older_than(self, seconds: float) -> list[str]:
        """By the shelf's clock, which a file written now shows."""
        self._shelf.put(self._key(_CLOCK), io.BytesIO(b"-"))
        written = dict(self._shelf.listing(self._shelf_folder))
        before = written.get(_CLOCK, 0) - seconds
        return [name for name, at in written.items() if at < before and _ID.fullmatch(name)]
