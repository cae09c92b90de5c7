"""Joining, the cache, sweeping, leases, and copies in and out."""

import os
import shutil
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sqlalchemy

from gradwire_service.problems import StorageUnusable, StoreAway
from gradwire_service.settings import Settings
from gradwire_service.store import datasets, storage
from gradwire_service.store.database import upgrade
from gradwire_service.store.opening import open_storage
from tests.cluster.services import ClusterStores
from tests.servers import COMMAND, ENVIRONMENT, serving, wait_for
from tests.service.networks import COUNT, counter, served
from tests.service.test_durability import (
    FIXTURES,
    check_holds_the_fixture,
    check_migrations_make_what_a_new_catalogue_has,
)

TENSORS = {"x": np.arange(1000.0)}


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Opens stores in this process, as a replica would."""
    found = []
    for name in os.environ.keys() - ENVIRONMENT.keys():
        monkeypatch.delenv(name)

    def open_stores(stores, **settings):
        for name, value in stores.environment.items():
            monkeypatch.setenv(name, value)
        urls = {"database_url": stores.database_url, "storage_url": stores.storage_url}
        found.append(
            open_storage(Settings(data_dir=tmp_path / uuid.uuid4().hex, **urls | settings))
        )
        return found[-1]

    yield open_stores
    for one in found:
        one.database.engine.dispose()


@pytest.fixture(params=["bucket", "folder"])
def either(request, postgres, seaweed, tmp_path):
    return ClusterStores.new(postgres, seaweed, request.param == "folder" and tmp_path / "share")


def gradwire(*arguments, **environment):
    command = [COMMAND[0], *map(str, arguments)]
    return subprocess.run(
        command, env=ENVIRONMENT | environment, capture_output=True, text=True, timeout=100
    )


def read(replica, name="d"):
    with replica.reading() as connection:
        return datasets.read(replica, datasets.find(connection, name))["x"]


def test_the_migrations_make_the_schema(postgres):
    urls = (postgres.new_database().replace(":", "+psycopg:", 1) for _ in range(2))
    check_migrations_make_what_a_new_catalogue_has(*urls)


@pytest.mark.parametrize("revision", [None, "0001"])
def test_replicas_that_start_together_migrate_once(either, opened, revision):
    if revision:
        url = either.database_url.replace(":", "+psycopg:", 1)
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
            upgrade(connection, revision)
    with ThreadPoolExecutor(6) as pool:
        first, *others = pool.map(opened, [either] * 6)
    datasets.put(first, "d", TENSORS, {"nan": float("nan")})
    assert all((read(other) == TENSORS["x"]).all() for other in others)
    assert len(either.keys()) == 2  # The file, and the one owner's mark.


def test_stores_that_do_not_belong_together_are_refused(either, opened, postgres, seaweed):
    datasets.put(opened(either), "d", TENSORS, {})
    with pytest.raises(StorageUnusable, match="has no folder"):
        opened(either, storage_url=either.storage_url + "-mistyped")
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    either.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
    copy = postgres.new_database(template=either.database_url.rpartition("/")[2])
    with pytest.raises(StorageUnusable, match="belong to another database") as refusal:
        opened(either, database_url=copy)
    (mark,) = either.keys() - either.files()
    assert mark in str(refusal.value)
    either.store.delete(mark)
    assert len(read(opened(either, database_url=copy))) == 1000


@pytest.mark.parametrize(
    ("statement", "mention"),
    [
        ("CREATE TABLE jobs (n int)", "another program's table 'jobs'"),
        ("CREATE TABLE alembic_version AS SELECT '1a2b3c' AS version_num", "another program"),
        ("CREATE TABLE alembic_version AS SELECT '9999' AS version_num", "later release"),
    ],
)
def test_a_foreign_database_is_left_alone(stores, opened, statement, mention):
    stores.sql(statement)
    with pytest.raises(StorageUnusable, match=mention):
        opened(stores)
    assert stores.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(1,)]


@pytest.mark.parametrize(
    ("variable", "old", "new", "mention"),
    [
        ("GRADWIRE_DATABASE_URL", "pg-s3cret", "wrong-s3cret", "password authentication failed"),
        ("GRADWIRE_DATABASE_URL", "pg-s3cret", "a@s3cret", "must look like"),
        ("GRADWIRE_DATABASE_URL", "pg-s3cret", "%s3cret", "cannot be read"),
        ("GRADWIRE_STORAGE_URL", "s3://", "s3://key:s3cret@", "AWS_ variables"),
        ("AWS_SECRET_ACCESS_KEY", "s3-", "wrong-", "denies access"),
    ],
)
def test_bad_settings_are_named_and_secrets_are_not(stores, tmp_path, variable, old, new, mention):
    wrong = stores.environment | {variable: stores.environment[variable].replace(old, new)}
    done = gradwire("serve", "--port", 0, "--workers", 1, "--data-dir", tmp_path, **wrong)
    assert done.returncode
    assert mention in done.stderr
    assert "s3cret" not in done.stderr
    assert "traceback" not in done.stderr.lower()


def test_the_cache_is_bounded_and_mends_itself(either, opened, tmp_path):
    replica = opened(either, max_cached_file_bytes=30_000)
    for n in range(8):
        datasets.put(replica, f"d{n}", {"x": TENSORS["x"] + n}, {})
    datasets.put(replica, "large", {"x": np.ones(2_000_000)}, {})  # It goes up in parts.
    assert read(replica, "large").sum() == 2_000_000
    assert [read(replica, f"d{n}")[0] for n in range(8)] == list(range(8))
    cached = list(tmp_path.glob("*/cache/*"))
    assert (len(cached), list(tmp_path.glob("*/scratch/*"))) == (3, [])
    for path in cached:
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    assert [read(replica, f"d{n}")[-1] for n in (7, 6, 5)] == [1006, 1005, 1004]
    for key in either.files():
        either.store.delete(key)
    assert read(replica, "d7")[0] == 7


def test_sweeping_takes_only_this_catalogues_old_litter(either, opened, postgres, monkeypatch):
    ours, theirs = opened(either), opened(either, database_url=postgres.new_database())
    for replica in (ours, theirs):
        datasets.put(replica, "d", TENSORS, {})
    theirs.blobs.put([b"not ours to judge"])
    ((folder,),) = either.sql("SELECT id FROM cluster")
    for key in (uuid.uuid4().hex, f"{folder}/notes.txt", f"{folder}/more/{uuid.uuid4().hex}"):
        either.store.put(key, b"somebody else's")
    kept = either.files()
    ours.blobs.put([b"written, but never committed"])
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)  # A replica's clock does not count.
    ours.tidy()
    assert len(either.files() - kept) == 1
    monkeypatch.setattr(storage, "LITTER_SECONDS", -1)
    ours.tidy()  # It was done just now.
    assert len(either.files() - kept) == 1
    either.sql("DELETE FROM leases")
    ours.tidy()
    assert either.files() == kept


def test_a_file_that_may_have_been_swept_is_not_committed(stores, opened, monkeypatch):
    replica, later = opened(stores), time.time() + storage.LITTER_SECONDS
    with replica.adding(TENSORS) as blob:
        monkeypatch.setattr(time, "time", lambda: later)
        with pytest.raises(StoreAway, match="swept"), replica.writing(blob):
            pass


def test_a_commit_in_doubt_keeps_its_file(stores, opened):
    with pytest.raises(StoreAway), opened(stores).adding(TENSORS):
        raise StoreAway("the reply to COMMIT was lost")
    assert len(stores.files()) == 1


def test_a_lease_that_has_passed_on_is_fenced_off(stores, opened):
    first, second = opened(stores).database, opened(stores).database
    with first.try_lock("m") as held:
        with second.try_lock("m") as also:
            assert (held, also) == (True, False)
        stores.sql("UPDATE leases SET held_until = 'epoch'")
        with second.try_lock("m") as held, second.writing() as connection:
            assert (held, second.still_holds(connection, "m")) == (True, True)
        with first.writing() as connection:
            assert not first.still_holds(connection, "m")


def test_a_writer_that_stalls_is_cut_off(stores, opened):
    stalled, other = opened(stores), opened(stores)
    with pytest.raises(StoreAway), stalled.writing():
        datasets.put(other, "d", TENSORS, {})
    assert len(read(stalled)) == 1000


def test_a_data_directory_is_copied_in_whole(stores, tmp_path):
    shutil.copytree(FIXTURES[0], tmp_path, dirs_exist_ok=True)
    before = (tmp_path / "catalogue.db").read_bytes()
    command = ("copy-to-cluster", "--data-dir", tmp_path)
    assert "--database-url" in gradwire(*command).stderr
    assert "5 files" in gradwire(*command, **stores.environment).stdout
    assert "already holds" in gradwire(*command, **stores.environment).stderr
    assert (tmp_path / "catalogue.db").read_bytes() == before
    backup = ("backup", tmp_path / "copy", "--data-dir", tmp_path / "absent")
    assert "holds no data" in gradwire(*backup, **stores.environment).stderr
    with serving(**stores.environment) as server:
        check_holds_the_fixture(server, FIXTURES[0])


def test_a_backup_under_load_is_a_data_directory(stores, tmp_path):
    done = threading.Event()
    with serving(**stores.environment) as server, ThreadPoolExecutor() as pool:
        server.put("models/c", **counter(100_000))
        for n in range(20):  # Which delays the copy of the file that is about to be pruned.
            server.put(f"models/m{n}", **counter())

        def keep_training():
            while not done.is_set():
                server.post("models/c/train", **COUNT, keep_versions=1)

        trainer = pool.submit(keep_training)
        before = wait_for(lambda: (version := served(server, "c")[0]) > 3 and version)
        try:
            copied = gradwire("backup", tmp_path / "copy", **stores.environment)
        finally:
            done.set()
        trainer.result()
    assert "22 files" in copied.stdout, copied.stderr
    with serving("--data-dir", tmp_path / "copy") as server:
        version, weight = served(server, "c")
        assert weight == version - 1 >= before - 1
        assert len(server.get("models")["models"]) == 21
