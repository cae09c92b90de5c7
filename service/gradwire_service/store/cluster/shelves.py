"""Where replicas keep their files: a bucket or a shared folder. A key is `folder/name`."""

import contextlib
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import IO, Protocol
from urllib.parse import unquote, urlsplit

import obstore
from obstore import exceptions
from obstore.store import S3Store

from gradwire_service.problems import StorageUnusable, StoreAway, is_disk_full
from gradwire_service.store.blobs import chunks_of, sync_folder

_PARTS_AT_ONCE = 4


class Shelf(Protocol):
    def put(self, key: str, file: IO[bytes]) -> None:
        """Store it whole and durably."""

    def get(self, key: str) -> Iterator[bytes]:
        """Raises FileNotFoundError if there is none."""

    def delete(self, key: str) -> None: ...

    def listing(self, folder: str) -> Iterator[tuple[str, float]]:
        """Give each name, and when it was written by the shelf's own clock."""

    def make_folder(self, folder: str) -> None: ...


class Refused(StoreAway):
    """The object store answers, but not to these credentials or for this bucket."""


class Bucket:
    """Credentials, the region and the endpoint come from the usual AWS_ variables."""

    def __init__(self, url: str) -> None:
        endpoints = (value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT"))
        self._store = S3Store.from_url(
            url,
            client_options={
                "allow_http": any(one.startswith("http://") for one in endpoints),
                "connect_timeout": timedelta(seconds=3),
                "read_timeout": timedelta(seconds=8),
                "timeout": timedelta(minutes=30),
            },
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=3)},
        )
        self._has_failed, self._trying = False, threading.Lock()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """After a failure one thread tries at a time, so that a hung store cannot hold them all."""
        is_trial = self._has_failed
        if is_trial and not self._trying.acquire(timeout=0.1):
            raise StoreAway("the object store is away")
        try:
            yield
            self._has_failed = False
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            raise Refused("the object store denies access", cause=_reason(error)) from None
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error):
                raise Refused("the bucket does not exist") from None
            self._has_failed = False
            raise
        except (exceptions.BaseError, OSError) as error:
            self._has_failed = True
            raise StoreAway("the object store is away", cause=_reason(error)) from None
        finally:
            if is_trial:
                self._trying.release()

    def put(self, key: str, file: IO[bytes]) -> None:
        try:
            with self._calling():
                obstore.put(self._store, key, file, max_concurrency=_PARTS_AT_ONCE)
        except FileNotFoundError as error:  # As from a proxy with nothing behind it.
            raise StoreAway("the object store is away", cause=_reason(error)) from None

    def get(self, key: str) -> Iterator[bytes]:
        with self._calling():
            yield from obstore.get(self._store, key).stream(1 << 20)

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._calling():
            obstore.delete(self._store, key)

    def listing(self, folder: str) -> Iterator[tuple[str, float]]:
        with self._calling():
            for page in obstore.list(self._store, folder, chunk_size=1000):
                for one in page:
                    yield one["path"].removeprefix(f"{folder}/"), one["last_modified"].timestamp()

    def make_folder(self, folder: str) -> None:
        """A bucket has none."""


def _reason(error: Exception) -> str:
    """The rest is the server's reply, which may quote a key."""
    return str(error).partition("\n")[0].partition("<")[0]


class SharedFolder:
    def __init__(self, root: Path) -> None:
        self._root = root

    @contextlib.contextmanager
    def _calling(self, key: str) -> Iterator[Path]:
        """A missing folder is a share that is not mounted, and says nothing of the file."""
        path = self._root / key
        try:
            yield path
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError) and os.path.isdir(path.parent)
            if is_missing or is_disk_full(error):
                raise
            raise StoreAway("the shared folder is away", cause=str(error)) from None

    def put(self, key: str, file: IO[bytes]) -> None:
        with self._calling(key) as path:
            draft = path.with_name(uuid.uuid4().hex)  # A blob's kind of name, so it can be swept.
            try:
                with draft.open("xb") as copy:
                    shutil.copyfileobj(file, copy, 1 << 20)
                    copy.flush()
                    os.fsync(copy.fileno())
                draft.rename(path)
            finally:
                draft.unlink(missing_ok=True)
            sync_folder(path.parent)

    def get(self, key: str) -> Iterator[bytes]:
        with self._calling(key) as path, path.open("rb") as file:
            yield from chunks_of(file)

    def delete(self, key: str) -> None:
        with self._calling(key) as path:
            path.unlink(missing_ok=True)

    def listing(self, folder: str) -> Iterator[tuple[str, float]]:
        with self._calling(folder) as path:
            for one in path.glob("*"):
                with contextlib.suppress(FileNotFoundError):
                    yield one.name, one.stat().st_mtime

    def make_folder(self, folder: str) -> None:
        (self._root / folder).mkdir(parents=True)
        sync_folder(self._root)


def open_shelf(url: str) -> Shelf:
    if (parts := urlsplit(url)).scheme == "file":
        return SharedFolder(Path(unquote(parts.path)))
    try:
        return Bucket(url)
    except (exceptions.BaseError, ValueError) as error:
        raise StorageUnusable(
            f"cannot use {url}: {_reason(error)}", "check it, and the AWS_ variables"
        ) from None
