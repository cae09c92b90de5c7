"""Immutable files, named by a random id and their checksum."""

import abc
import contextlib
import errno
import os
import shutil
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from gradwire_service.problems import Damaged

Chunk = bytes | memoryview
_READ_BYTES = 1 << 20
_SPARE_BYTES = 16 << 20


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def id_of(blob: str) -> str:
    return blob.partition(".")[0]


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_READ_BYTES), b"")


def write(file: IO[bytes], chunks: Iterable[Chunk], blob_id: str) -> str:
    """Give the blob's name."""
    checksum = 0
    for chunk in chunks:
        file.write(chunk)
        checksum = zlib.crc32(chunk, checksum)
    file.flush()
    return f"{blob_id}.{checksum:08x}"


def open_checked(path: Path, blob: str) -> IO[bytes]:
    with contextlib.ExitStack() as stack:
        file, checksum = stack.enter_context(path.open("rb")), 0
        for chunk in chunks_of(file):
            checksum = zlib.crc32(chunk, checksum)
        if f"{id_of(blob)}.{checksum:08x}" != blob:
            raise Damaged(
                f"the stored file {id_of(blob)} does not match its checksum",
                "restore it from a backup, or use another version",
            )
        file.seek(0)
        stack.pop_all()
        return file


def _older_than(paths: Iterable[Path], seconds: float) -> Iterator[Path]:
    before = time.time() - seconds
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_ctime < before:
                yield path


class Blobs(abc.ABC):
    """A file counts once the catalogue names it. Until then it is only litter, if we die."""

    def __init__(self, folder: Path) -> None:
        self._scratch = folder / "scratch"
        self._scratch.mkdir(exist_ok=True)

    @abc.abstractmethod
    def put(self, chunks: Iterable[Chunk], blob_id: str | None = None) -> str:
        """Write durably, and give the blob's name."""

    @abc.abstractmethod
    def open(self, blob: str) -> IO[bytes]:
        """Give a checked file to read. Raises FileNotFoundError if it has been removed."""

    @abc.abstractmethod
    def delete(self, blob: str) -> None: ...

    @abc.abstractmethod
    def older_than(self, seconds: float) -> list[str]:
        """Give the ids of the files that are this old."""

    def scratch(self) -> contextlib.AbstractContextManager[str]:
        """A folder for an upload, on the data directory's disk and never in memory."""
        return tempfile.TemporaryDirectory(dir=self._scratch)

    def sweep_scratch(self, seconds: float) -> None:
        with contextlib.suppress(FileNotFoundError):  # An upload ended meanwhile.
            for path in _older_than(sorted(self._scratch.rglob("*"), reverse=True), seconds):
                with contextlib.suppress(OSError):
                    path.rmdir() if path.is_dir() else path.unlink()


class LocalBlobs(Blobs):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder = folder / "blobs"
        self._folder.mkdir(exist_ok=True)
        sync_folder(folder)

    def path(self, blob: str) -> Path:
        return self._folder / id_of(blob)

    def put(self, chunks: Iterable[Chunk], blob_id: str | None = None) -> str:
        path = self._folder / (blob_id or uuid.uuid4().hex)
        try:
            with path.open("xb") as file:
                blob = write(file, chunks, path.name)
                self._check_room()
                os.fsync(file.fileno())
            sync_folder(self._folder)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return blob

    def _check_room(self) -> None:
        """The last of the disk is the catalogue's, so that a delete can still be committed."""
        usage = shutil.disk_usage(self._folder)
        if usage.free < min(_SPARE_BYTES, usage.total // 8):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open(self, blob: str) -> IO[bytes]:
        return open_checked(self.path(blob), blob)

    def delete(self, blob: str) -> None:
        self.path(blob).unlink(missing_ok=True)

    def older_than(self, seconds: float) -> list[str]:
        return [one.name for one in _older_than(self._folder.iterdir(), seconds) if one.is_file()]
