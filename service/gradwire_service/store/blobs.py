"""Immutable files, named by a random id and their checksum."""

import abc
import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from zlib_ng.zlib_ng import crc32

from gradwire_service.problems import Damaged

Chunk = bytes | memoryview
_READ_BYTES = 1 << 20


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
        checksum = crc32(chunk, checksum)
    file.flush()
    return f"{blob_id}.{checksum:08x}"


def open_checked(path: Path, blob: str) -> IO[bytes]:
    with contextlib.ExitStack() as stack:
        file, checksum = stack.enter_context(path.open("rb")), 0
        fcntl.flock(file, fcntl.LOCK_SH)  # Nothing writes over it until it is closed and unmapped.
        for chunk in chunks_of(file):
            checksum = crc32(chunk, checksum)
        if f"{id_of(blob)}.{checksum:08x}" != blob:
            raise Damaged(
                f"the stored file {id_of(blob)} does not match its checksum",
                "restore it from a backup, or use another version",
            )
        file.seek(0)
        stack.pop_all()
        return file


def older_than(paths: Iterable[Path], seconds: float) -> Iterator[Path]:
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

    def recycle(self, blob: str) -> bool:
        """Tell whether this has taken a file that is no longer named, to write the next over it."""
        return False

    def scratch(self) -> contextlib.AbstractContextManager[str]:
        """A folder for an upload, on the data directory's disk and never in memory."""
        return tempfile.TemporaryDirectory(dir=self._scratch)

    def sweep_scratch(self, seconds: float) -> None:
        with contextlib.suppress(FileNotFoundError):  # An upload ended meanwhile.
            for path in older_than(sorted(self._scratch.rglob("*"), reverse=True), seconds):
                with contextlib.suppress(OSError):
                    path.rmdir() if path.is_dir() else path.unlink()
