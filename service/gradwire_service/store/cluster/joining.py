"""How a process joins a cluster: it waits for the stores, and checks that they belong together.

A catalogue's files are in a folder of the shelf that is named by its id, and nothing outside that
folder is ever touched. A copy of the database has the same id, so the folder also names its owner.
"""

import io
import time
import uuid

from sqlalchemy import Connection, exc, insert, select, text

from gradwire_service.logs import log
from gradwire_service.problems import StorageUnusable, StoreAway
from gradwire_service.settings import Settings
from gradwire_service.store import schema
from gradwire_service.store.cluster.cached_blobs import CachedBlobs
from gradwire_service.store.cluster.link import conninfo_for, is_accepting, reason
from gradwire_service.store.cluster.postgres import Postgres
from gradwire_service.store.cluster.shelves import Refused, Shelf, open_shelf
from gradwire_service.store.database import migrate
from gradwire_service.store.storage import Storage

_PATIENCE_SECONDS, _RETRY_SECONDS = 40, 0.5
_OWNER = "owner"
_IDENTITY = text(
    "SELECT concat_ws(' ', system_identifier, current_database(), current_schema())"
    " FROM pg_control_system()"
)


def _new_folder(connection: Connection, shelf: Shelf) -> str:
    """Of replicas that start together, the first to commit its folder wins."""
    folder = f"gradwire-{uuid.uuid4().hex}"
    shelf.make_folder(folder)
    shelf.put(f"{folder}/{_OWNER}", io.BytesIO(connection.scalars(_IDENTITY).one().encode()))
    return folder


def _check_owner(connection: Connection, shelf: Shelf, folder: str) -> None:
    identity, key = connection.scalars(_IDENTITY).one().encode(), f"{folder}/{_OWNER}"
    if next(shelf.listing(folder), None) is None:
        raise StorageUnusable(
            f"--storage-url has no folder {folder}, where this database keeps its files",
            "give every replica the same bucket or shared folder",
        )
    try:
        owner = b"".join(shelf.get(key))
    except FileNotFoundError:
        shelf.put(key, io.BytesIO(owner := identity))
    if owner != identity:
        raise StorageUnusable(
            "the files at --storage-url belong to another database, of which this one is a copy",
            f"if that one is gone for good, delete {key}; else use a copy of the files without it",
        )


def _pair(database: Postgres, shelf: Shelf) -> str:
    """Give the catalogue's folder. The shelf may be slow, so no transaction waits for it."""
    with database.setting_up() as connection:
        migrate(connection)
        folder: str | None = connection.scalar(select(schema.cluster.c.id))
    if folder is None:
        with database.glancing() as connection:
            offered = _new_folder(connection, shelf)
        with database.setting_up() as connection:
            if (folder := connection.scalar(select(schema.cluster.c.id))) is None:
                connection.execute(insert(schema.cluster), {"id": offered, "generation": 1})
                return offered
        shelf.delete(f"{offered}/{_OWNER}")
    with database.glancing() as connection:
        _check_owner(connection, shelf, folder)
    return folder


def _pair_patiently(database: Postgres, conninfo: str, shelf: Shelf) -> str:
    deadline, told = time.monotonic() + _PATIENCE_SECONDS, None
    while True:
        was_accepting = is_accepting(conninfo)
        try:
            return _pair(database, shelf)
        except exc.DBAPIError as error:
            raise StorageUnusable(f"the database says: {reason(error.orig or error)}") from None
        except StoreAway as error:
            is_denied = was_accepting and "connection failed" in error.cause
            if isinstance(error, Refused) or is_denied or time.monotonic() > deadline:
                raise StorageUnusable(error.cause, "check the URLs and credentials") from None
            if told != (told := str(error)):
                log.warning("waiting to start: %s", error.cause)
        time.sleep(_RETRY_SECONDS)


def join(settings: Settings) -> Storage:
    assert settings.database_url
    assert settings.storage_url
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    conninfo = conninfo_for(settings.database_url.get_secret_value())
    database, shelf = Postgres(conninfo), open_shelf(settings.storage_url)
    folder = _pair_patiently(database, conninfo, shelf)
    blobs = CachedBlobs(shelf, folder, settings.data_dir, settings.max_cached_file_bytes)
    return Storage(database, blobs)
