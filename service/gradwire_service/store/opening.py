"""Opens the storage that the settings name."""

from pathlib import Path

from gradwire_service.problems import StorageUnusable
from gradwire_service.settings import Settings
from gradwire_service.store.local_blobs import LocalBlobs
from gradwire_service.store.sqlite import Sqlite
from gradwire_service.store.storage import Storage


def open_folder(folder: Path) -> Storage:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Storage(Sqlite(folder), LocalBlobs(folder))


def open_storage(settings: Settings) -> Storage:
    if settings.database_url is None:
        return open_folder(settings.data_dir)
    try:
        from gradwire_service.store.cluster.joining import join
    except ImportError as error:
        raise StorageUnusable(
            f"cluster mode needs the package {error.name}", "pip install 'gradwire[cluster]'"
        ) from None
    return join(settings)
