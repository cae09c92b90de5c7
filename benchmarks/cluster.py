"""What cluster mode costs: `python -m benchmarks.cluster [WORKLOAD ...]`.

It needs Linux, two cores, wrk, the `test` extra, PostgreSQL and SeaweedFS. The server has one core.
The load, the database and the object store share the other, and everything is on loopback.
"""

import argparse
import dataclasses
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.peers import harness
from benchmarks.serving import our_call, our_server
from gradwire import models
from gradwire.dtypes import FLOAT32
from gradwire.limits import Limits
from gradwire_service.settings import Settings
from gradwire_service.store import versions
from gradwire_service.store.opening import open_storage
from tests.cluster.services import ClusterStores, Filer, Postgres, Seaweed

WORKLOADS = ("small_c1", "small", "medium", "train")


def timed(workload: str, stores: ClusterStores | None) -> str:
    peer, call = our_server(workload), our_call(workload)
    peer = dataclasses.replace(peer, env=peer.env | (stores.environment if stores else {}))
    with harness.running(peer, workload) as server:
        harness.verify(server.url, call, workload)
        row = harness.measure(server, call, harness.WORKLOADS[workload].connections, seconds=2)
    assert row["non2xx"] == row["socket_errors"] == 0, row
    return f"{row['rps']:,.0f}, {row['p50_ms']:.2f} ms"


def lock_seconds(stores: ClusterStores, folder: Path) -> float:
    """How long a step's transaction takes, for which it keeps all other writers waiting."""
    urls = {"database_url": stores.database_url, "storage_url": stores.storage_url}
    storage, times = open_storage(Settings(data_dir=folder, **urls)), []
    inputs = {"x": models.Input((-1,), FLOAT32)}
    definition = models.create_model("x", inputs, {}, {}, None, None, {}, 0, Limits()).definition
    for number in range(500):
        began, fields = time.perf_counter(), {"optimizer": None, "origin": "", "prunable": True}
        with storage.writing() as connection:
            version = versions.add(connection, "m", definition, None, blob=str(number), **fields)
            storage.database.still_holds(connection, version.model_id)
            versions.point(connection, version, versions.DEFAULT)
            versions.prune(connection, version, 2)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    workloads = parser.parse_args().workloads
    os.sched_setaffinity(0, {int(harness.LOAD_CORE)})
    with (
        Postgres() as postgres,
        Filer() as filer,
        Seaweed(filer) as seaweed,
        tempfile.TemporaryDirectory() as folder,
    ):
        print("| workload | embedded | PostgreSQL and S3 | PostgreSQL and a folder |")
        print("| --- " * 4 + "|")
        for workload in workloads:
            shares = (None, Path(folder, workload))
            setups = [None, *(ClusterStores.new(postgres, seaweed, one) for one in shares)]
            print(
                "|",
                " | ".join([workload, *(timed(workload, one) for one in setups)]),
                "|",
                flush=True,
            )
        stores = ClusterStores.new(postgres, seaweed, Path(folder, "share"))
        print(f"\nA step's transaction: {lock_seconds(stores, Path(folder, 'data')) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
