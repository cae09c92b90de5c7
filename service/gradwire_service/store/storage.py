"""The catalogue and the files together: sync the file, then its folder, then commit."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sqlalchemy import bindparam, delete, select, union_all

from gradwire.dtypes import Array
from gradwire_service.store import schema
from gradwire_service.store.blobs import Blobs
from gradwire_service.store.database import Database
from gradwire_service.store.tensor_files import read_tensors, serialized

_LITTER_SECONDS = 3600  # No writer takes this long between its file and its commit.
REPLY_SECONDS = 7 * 24 * 3600
_USERS = union_all(*(select(one).where(one == bindparam("which")) for one in schema.BLOB_COLUMNS))


class Storage:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.database, self.blobs = Database(folder), Blobs(folder)
        self._remover = ThreadPoolExecutor(1)
        self.reading, self.writing = self.database.reading, self.database.writing

    @contextlib.contextmanager
    def adding(self, tensors: Mapping[str, Array]) -> Iterator[str]:
        """Write a file for the block to catalogue, and remove it if the block fails."""
        blob = self.blobs.put(serialized(tensors))
        try:
            yield blob
        except BaseException:
            self.release([blob])
            raise

    def read(self, blob: str, mapped: bool = False) -> dict[str, Array]:
        return read_tensors(self.blobs.local(blob), mapped)

    def release(self, blobs: Iterable[str]) -> None:
        """Remove those of these files that the catalogue no longer names."""
        for blob in blobs:
            with self.reading() as connection:
                is_named = connection.scalar(_USERS, {"which": blob}) is not None
            if not is_named:
                self.blobs.delete(blob)

    def release_soon(self, blobs: Sequence[str]) -> None:
        """Removing a large file takes as long as writing it, and no caller need wait for that."""
        if blobs:
            self._remover.submit(self.release, blobs)

    def tidy(self) -> None:
        with self.writing() as connection:
            expired = schema.replies.c.created_at < time.time() - REPLY_SECONDS
            connection.execute(delete(schema.replies).where(expired))
            named = list(connection.scalars(union_all(*map(select, schema.BLOB_COLUMNS))))
        if named:  # Beside an empty catalogue, the files may be all that is left of a lost one.
            self.blobs.sweep(named, _LITTER_SECONDS)
