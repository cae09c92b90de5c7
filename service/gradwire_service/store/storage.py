"""The catalogue and the files together: a file is made durable, and then a commit names it."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import Connection, bindparam, delete, select, union, union_all

from gradwire.dtypes import Array
from gradwire_service.problems import StoreAway
from gradwire_service.store import schema
from gradwire_service.store.blobs import Blobs, id_of
from gradwire_service.store.database import Database
from gradwire_service.store.tensor_files import serialized, tensors_in

LITTER_SECONDS = 3600  # A file that has had no name for this long is swept away.
REPLY_SECONDS = 7 * 24 * 3600
COPYING = "copying"  # The lock that a copy holds.
NAMED = union(*map(select, schema.BLOB_COLUMNS))
_USERS = union_all(*(select(one).where(one == bindparam("which")) for one in schema.BLOB_COLUMNS))


class Storage:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self.database, self.blobs = database, blobs
        self._remover = ThreadPoolExecutor(1)
        self._begun: dict[str, float] = {}  # When each file that awaits its commit was begun.
        self.reading, self.glancing = database.reading, database.glancing

    @contextlib.contextmanager
    def adding(self, tensors: Mapping[str, Array]) -> Iterator[str]:
        """Write a file for the block to catalogue, and remove it if the block fails."""
        begun = time.time()
        blob = self.blobs.put(serialized(tensors))
        self._begun[blob] = begun
        try:
            yield blob
        except StoreAway:
            raise  # The commit may yet arrive, and then the file is needed.
        except BaseException:
            self.release([blob])
            raise
        finally:
            del self._begun[blob]

    @contextlib.contextmanager
    def writing(self, *naming: str, quietly: bool = False) -> Iterator[Connection]:
        """`naming` has the new files that the transaction names."""
        with self.database.writing(quietly) as connection:
            yield connection
            now = time.time()
            if any(now - self._begun.get(blob, now) > LITTER_SECONDS / 2 for blob in naming):
                raise StoreAway("storing took so long that the file may have been swept away")

    def read(self, blob: str, mapped: bool = False) -> dict[str, Array]:
        with self.blobs.open(blob) as file:
            return tensors_in(file, mapped)

    def release(self, blobs: Iterable[str]) -> None:
        """Remove those of these files that the catalogue no longer names."""
        with contextlib.suppress(StoreAway):  # They will be swept.
            for blob in blobs:
                with self.glancing() as connection:
                    is_named = connection.execute(_USERS, {"which": blob}).first() is not None
                    is_needed = is_named or self.database.is_being_copied(connection)
                if not is_needed:
                    self.blobs.delete(blob)

    def release_soon(self, blobs: Sequence[str]) -> None:
        """Removing a large file takes as long as writing it, and no caller need wait for that."""
        if blobs:
            self._remover.submit(self.release, blobs)

    def tidy(self) -> None:
        self.blobs.sweep_scratch(LITTER_SECONDS)
        if not self.database.is_due("tidying", LITTER_SECONDS * 0.9):
            return
        with self.writing() as connection:
            expired = schema.replies.c.created_at < time.time() - REPLY_SECONDS
            connection.execute(delete(schema.replies).where(expired))
        old = self.blobs.older_than(LITTER_SECONDS)  # First, so that none can be named later.
        with self.glancing() as connection:
            named = set(map(id_of, connection.scalars(NAMED)))
            is_being_copied = self.database.is_being_copied(connection)
        # Beside an empty catalogue, the files may be all that is left of a lost one.
        if named and not is_being_copied:
            for blob_id in set(old) - named:
                self.blobs.delete(blob_id)
