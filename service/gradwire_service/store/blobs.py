"""Immutable files, named by a random id and their checksum."""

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


def _checksum(number: int) -> str:
    return f"{number:08x}"


def check(path: Path, blob: str) -> None:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_READ_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    if _checksum(checksum) != blob.partition(".")[2]:
        raise Damaged(
            f"the stored file {path.name} does not match its checksum",
            "restore it from a backup, or use another version",
        )


class Blobs:
    """A file counts once the catalogue names it. Until then it is only litter, if we die."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._scratch = folder / "blobs", folder / "scratch"
        for one in (self._folder, self._scratch):
            one.mkdir(exist_ok=True)
        sync_folder(folder)

    def path(self, blob: str) -> Path:
        return self._folder / blob.partition(".")[0]

    def put(self, chunks: Iterable[Chunk]) -> str:
        """Write durably, and give the blob's name."""
        path, checksum = self._folder / uuid.uuid4().hex, 0
        try:
            with path.open("xb") as file:
                for chunk in chunks:
                    file.write(chunk)
                    checksum = zlib.crc32(chunk, checksum)
                file.flush()
                self._check_room()
                os.fsync(file.fileno())
            sync_folder(self._folder)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return f"{path.name}.{_checksum(checksum)}"

    def _check_room(self) -> None:
        """The last of the disk is the catalogue's, so that a delete can still be committed."""
        usage = shutil.disk_usage(self._folder)
        if usage.free < min(_SPARE_BYTES, usage.total // 8):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def local(self, blob: str) -> Path:
        """Give a checked file to read. Raises FileNotFoundError if it has been removed."""
        check(self.path(blob), blob)
        return self.path(blob)

    def delete(self, blob: str) -> None:
        self.path(blob).unlink(missing_ok=True)

    def scratch(self) -> contextlib.AbstractContextManager[str]:
        """A folder for an upload, on the same disk and never in memory."""
        return tempfile.TemporaryDirectory(dir=self._scratch)

    def sweep(self, named: Iterable[str], seconds: float) -> None:
        """Remove what a dead process left: files this old that are not `named`."""
        kept, before = set(map(self.path, named)), time.time() - seconds
        for path in self._everything():
            with contextlib.suppress(OSError):
                if path not in kept and path.stat().st_ctime < before:
                    path.rmdir() if path.is_dir() else path.unlink()

    def _everything(self) -> Iterator[Path]:
        yield from self._folder.iterdir()
        yield from sorted(self._scratch.rglob("*"), reverse=True)
