"""Copies a data directory as it stands at one moment, while a server goes on using it."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

from sqlalchemy import select, union

from gradwire_service.problems import Conflict, NotFound
from gradwire_service.store import schema
from gradwire_service.store.blobs import Blobs, check, sync_folder
from gradwire_service.store.database import CATALOGUE
from gradwire_service.store.storage import Storage


def back_up(source: Path, destination: Path) -> int:
    """Give the number of files copied. The catalogue comes last, and marks it as whole."""
    if not (source / CATALOGUE).exists():
        raise NotFound(f"{source} holds no data", "name the server's --data-dir")
    if destination.exists() and any(destination.iterdir()):
        raise Conflict(f"{destination} is not empty", "name a new folder")
    storage, draft = Storage(source), destination / "unfinished.db"
    destination.mkdir(mode=0o700, parents=True, exist_ok=True)
    copies = Blobs(destination)
    with storage.blobs.scratch() as held:
        # Writers wait only for links to be made, which keep the files that they may then remove.
        with (
            storage.writing() as connection,
            contextlib.closing(sqlite3.connect(source / CATALOGUE)) as live,
            contextlib.closing(sqlite3.connect(draft)) as copy,
        ):
            live.backup(copy)
            blobs = connection.scalars(union(*map(select, schema.BLOB_COLUMNS))).all()
            for blob in blobs:
                os.link(storage.blobs.path(blob), Path(held, blob))
        for blob in blobs:
            shutil.copyfile(Path(held, blob), copies.path(blob))
            check(copies.path(blob), blob)
    os.sync()
    draft.rename(destination / CATALOGUE)
    sync_folder(destination)
    return len(blobs)
