"""What was acknowledged stays: under concurrency, kills, and later releases."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.numpy
import sqlalchemy

from gradwire_service.store import schema
from gradwire_service.store.database import is_current, migrate, upgrade
from gradwire_service.store.opening import open_folder
from gradwire_service.store.tensor_files import serialized
from tests.servers import array, serving
from tests.service.networks import COUNT, DATA, WEIGHTS, counter, logits, served

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("data-*"))


def test_concurrent_steps_lose_no_update_and_predictions_match_their_versions(stores):
    with serving("--workers", 2, **stores.environment) as server, ThreadPoolExecutor(204) as pool:
        server.put("models/c", **counter())
        done = threading.Event()

        def post(path, fields):
            return (
                httpx.post(
                    f"{server.url}/v1/models/c/{path}", json=fields, timeout=60, verify=False
                )
                .raise_for_status()
                .json()
            )

        def step(_):
            version = post("train", COUNT | {"keep_versions": 1})["version"]
            assert post("predict", {"inputs": {"x": [0]}})["version"] >= version
            return version

        def watch():
            seen = set()
            while not done.is_set():
                reply = post("predict", {"inputs": {"x": [0]}})
                assert reply["outputs"]["y"]["data"] == [reply["version"] - 1]
                seen.add(reply["version"])
            return seen

        watchers = [pool.submit(watch) for _ in range(4)]
        try:
            assert sorted(pool.map(step, range(200))) == list(range(2, 202))
        finally:
            done.set()
        assert len(set().union(*(watcher.result() for watcher in watchers))) > 5
        assert server.weights("c")["w"].tolist() == [200]


def test_every_acknowledged_version_survives_kill_9(stores):
    draw, acknowledged = random.Random(0), {1}
    for attempt in range(stores.kills + 1):
        with serving("--compile", "never", **stores.environment) as server:
            if attempt == 0:
                server.put("models/c", **counter(50_000))
                server.put("models/pruned", **counter(60_000))
            version, count = served(server, "pruned")
            assert count == version - 1
            if attempt == stores.kills:
                stored = [
                    one["version"]
                    for one in server.get("models/c/versions", limit=1000)["versions"]
                ]
                assert acknowledged <= set(stored)
                assert len(acknowledged) > stores.kills
                for version in stored:
                    assert set(server.weights("c", version=version)["w"]) == {version - 1}
                return
            acknowledged.add(server.post("models/c/train", **COUNT)["version"])
            killer = threading.Timer(draw.uniform(0, 0.04), server.kill)
            killer.start()
            with contextlib.suppress(httpx.TransportError):
                while True:
                    acknowledged.add(server.post("models/c/train", **COUNT)["version"])
                    server.post("models/pruned/train", **COUNT, keep_versions=1)
            killer.join()


def test_memory_and_files_level_off_as_versions_are_replaced(stores):
    with serving("--max-cached-plans", 64, **stores.environment) as server:
        (worker,), marks = server.workers(), []
        for n in range(200):
            program = f"y = x + mean(w) + {n // 10}"  # Twenty programs, each stored ten times.
            server.put("models/c", **counter(250_000) | {"program": program})
            assert server.post("models/c/predict", inputs={"x": [0]})["outputs"]["y"]["data"] == [
                n // 10
            ]
            if n in (99, 199):
                marks.append((worker.memory_info().rss, worker.num_fds()))
        assert marks[1][0] - marks[0][0] < 20e6  # The weights alone would add 100 MB.
        assert marks[1][1] - marks[0][1] <= 6  # A pooled connection or two may have opened.


def test_a_damaged_file_is_caught(stores):
    with serving(**stores.environment) as server:
        server.put("models/c", **counter())
    (file,) = stores.files()
    stores.overwrite(file, lambda content: content[:-1] + b"\x40")
    with serving(**stores.environment) as server:
        assert server.post("models/c/predict", 500, inputs={"x": [0]})["code"] == "damaged_file"


def test_litter_is_swept_and_named_files_are_not(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES[0], tmp_path, dirs_exist_ok=True)
    storage, named = open_folder(tmp_path), set(tmp_path.glob("blobs/*"))
    storage.blobs.put([b"written, but never committed"])
    storage.tidy()
    assert len(set(tmp_path.glob("blobs/*")) - named) == 1
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    storage.tidy()
    assert set(tmp_path.glob("blobs/*")) == named


def test_a_pruned_file_is_written_over_only_when_nothing_else_has_it(tmp_path):
    storage = open_folder(tmp_path)
    blobs, draw = storage.blobs, np.random.default_rng(0)
    for holder in [None, "reader", "link"] * 10:
        before, after = ({"x": draw.normal(size=draw.integers(1, 5000))} for _ in range(2))
        old = blobs.put(serialized(before))
        mapped = holder == "reader" and storage.read(old, mapped=True)
        if holder == "link":
            (link := tmp_path / old).hardlink_to(blobs.path(old))
        with blobs.path(old).open("rb") as witness:
            assert blobs.recycle(old)
            new = blobs.put(serialized(after))
            assert (os.fstat(witness.fileno()).st_ino == blobs.path(new).stat().st_ino) != bool(
                holder
            )
        assert storage.read(new)["x"].tolist() == after["x"].tolist()
        with pytest.raises(FileNotFoundError):
            storage.read(old)
        if holder:
            kept = mapped or safetensors.numpy.load_file(link)
            assert kept["x"].tolist() == before["x"].tolist()


def described(connection):
    """The tables, as the database itself reports them."""
    found = sqlalchemy.inspect(connection)
    return {
        table: (
            [(c["name"], repr(c["type"]), c["nullable"]) for c in found.get_columns(table)],
            found.get_pk_constraint(table)["constrained_columns"],
            sorted(map(repr, found.get_foreign_keys(table))),
            sorted(map(repr, found.get_indexes(table))),
            sorted(map(repr, found.get_unique_constraints(table))),
        )
        for table in found.get_table_names()
    }


def check_migrations_make_what_a_new_catalogue_has(first_url, second_url):
    made = []
    for url, make in [(first_url, migrate), (second_url, upgrade)]:
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
            make(connection)
            assert is_current(connection)
            made.append(described(connection))
    assert made[0] == made[1]
    assert made[0].keys() > schema.metadata.tables.keys()


def test_the_migrations_make_the_schema():
    check_migrations_make_what_a_new_catalogue_has("sqlite://", "sqlite://")


def test_the_embedded_default_imports_nothing_that_it_does_not_need(tmp_path):
    script = f"""import pathlib, sys, gradwire_service.worker
from gradwire_service.store.database import is_current, migrate, upgrade
from gradwire_service.store.opening import open_folder
for _ in ("new", "current"): open_folder(pathlib.Path({str(tmp_path)!r}))
print(*sys.modules)"""
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "sqlite3" in imported
    assert not imported & {"alembic", "psycopg", "obstore"}


def check_holds_the_fixture(server, fixture):
    """See tests/fixtures/README.md for what it holds."""
    expected = json.loads((fixture / "expected.json").read_text())
    reply = server.post("models/network/predict", inputs={"x": DATA["x"]}, version="first")
    np.testing.assert_allclose(array(reply["outputs"]["logits"]), logits(DATA["x"], WEIGHTS))
    repeated = server.send(
        "POST",
        "models/network/train",
        json={"dataset": "rows"},
        headers={"Idempotency-Key": "k"},
    )
    assert repeated["version"] == 2
    server.post("models/network/train", dataset="rows")
    for name, x in server.weights("network").items():
        np.testing.assert_allclose(x, expected["after_one_more_step"][name], rtol=1e-9)
    assert server.finished(expected["job"])["version"] == 2
    assert server.weights("counter")["w"].tolist() == [3]


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_an_earlier_releases_data_opens_whole(fixture, tmp_path):
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    with serving("--data-dir", tmp_path) as server:
        check_holds_the_fixture(server, fixture)
