"""The embedded store's files. One is synced, then its folder, and only then may a commit name it.

Online learning writes a file and prunes one at each step. Writing over the pruned one's blocks is
several times as quick as freeing them and allocating more, so one such file is kept as a spare.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from gradwire_service.problems import Damaged
from gradwire_service.store.blobs import (
    Blobs,
    Chunk,
    id_of,
    older_than,
    open_checked,
    sync_folder,
    write,
)

_RESERVED_BYTES = 16 << 20
_LARGEST_SPARE_BYTES = 64 << 20


class LocalBlobs(Blobs):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder = folder / "blobs"
        self._folder.mkdir(exist_ok=True)
        self._spare = self._folder / "spare"
        sync_folder(folder)

    def path(self, blob: str) -> Path:
        return self._folder / id_of(blob)

    def put(self, chunks: Iterable[Chunk], blob_id: str | None = None) -> str:
        path = self._folder / (blob_id or uuid.uuid4().hex)
        try:
            with self._spare_as(path) or path.open("xb") as file:
                blob = write(file, chunks, path.name)
                if os.fstat(file.fileno()).st_size > file.tell():
                    file.truncate()
                self._check_room()
                os.fdatasync(file.fileno())
            sync_folder(self._folder)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return blob

    def _spare_as(self, path: Path) -> IO[bytes] | None:
        """It is not written over while a reader has it open, or a backup has a link to it."""
        try:
            self._spare.rename(path)
        except FileNotFoundError:
            return None
        with contextlib.ExitStack() as stack:
            stack.callback(path.unlink)
            with contextlib.suppress(BlockingIOError, PermissionError):
                file = stack.enter_context(path.open("r+b"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(file.fileno()).st_nlink == 1:
                    stack.pop_all()
                    return file
        return None

    def _check_room(self) -> None:
        """The last of the disk is the catalogue's, so that a delete can still be committed."""
        usage = shutil.disk_usage(self._folder)
        if usage.free < min(_RESERVED_BYTES, usage.total // 8):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open(self, blob: str) -> IO[bytes]:
        try:
            return open_checked(self.path(blob), blob)
        except Damaged:
            self.path(blob).stat()  # If it is gone, it was pruned and written over just now.
            raise

    def delete(self, blob: str) -> None:
        self.path(blob).unlink(missing_ok=True)

    def recycle(self, blob: str) -> bool:
        with contextlib.suppress(OSError):
            if (path := self.path(blob)).stat().st_size <= _LARGEST_SPARE_BYTES:
                path.rename(self._spare)
                return True
        return False

    def older_than(self, seconds: float) -> list[str]:
        return [one.name for one in older_than(self._folder.iterdir(), seconds) if one.is_file()]
