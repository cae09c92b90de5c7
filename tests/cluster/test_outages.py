"""A database or an object store that is stopped or hung, and replicas that come and go."""

import collections
import contextlib
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.cluster.services import ClusterStores, Nginx, free_port
from tests.servers import serving, serving_together, wait_for
from tests.service.networks import COUNT, counter, npz, served


def trains(server, name):
    reply = server.client.post(f"/v1/models/{name}/train", json=COUNT)
    assert reply.status_code in (200, 503), reply.text
    return reply.is_success and reply.json()["version"]


def seconds_for(call):
    began = time.monotonic()
    call()
    return time.monotonic() - began


@pytest.mark.parametrize("fault", ["stopped", "hung"])
@pytest.mark.parametrize("service", ["postgres", "seaweed"])
def test_loaded_versions_serve_through_an_outage(pair, request, service, fault):
    (writer, reader), name = pair, uuid.uuid4().hex
    writer.put(f"models/{name}", **counter())
    writer.post(f"models/{name}/train", **COUNT)
    assert [served(one, name) for one in pair] == [(2, 1)] * 2
    assert served(reader, name, version=1) == (1, 0)
    writer.put(f"models/{name}/aliases/default", version=1)  # No request tells the reader of it.
    time.sleep(0.05)
    with getattr(request.getfixturevalue(service), fault)(), ThreadPoolExecutor() as pool:
        write = pool.submit(writer.client.post, f"/v1/models/{name}/train", json=COUNT)
        for one in pair:
            assert seconds_for(lambda one=one: served(one, name)) < 3
            assert seconds_for(lambda one=one: [served(one, name) for _ in range(20)]) < 2
            assert (served(one, name), served(one, name, version=2)) == ((1, 0), (2, 1))
            for path in ("/readyz", "/v2/health/ready", f"/v2/models/{name}/ready"):
                assert one.client.get(path).status_code == 200
            assert one.compute("1 + 1").is_success
        assert (write.result().status_code, write.result().headers["retry-after"]) == (503, "1")
        if service == "postgres":
            reader.send("PUT", "datasets/lost", 503, content=npz(x=np.zeros(3)))
            reader.post("models/never-loaded/predict", 503, inputs={"x": [0]})
            reader.get("models", 503)
            wait_for(lambda: reader.metrics()["gradwire_database_away_seconds_total",])
    assert wait_for(lambda: trains(writer, name)) == 3
    assert served(reader, name) == (3, 1)


def test_a_job_and_its_stream_outlast_the_database(pair, postgres):
    name, steps = uuid.uuid4().hex, 100_000
    pair[0].put(f"models/{name}", **counter(300_000))
    options = COUNT | {"data": {"x": np.zeros(steps)}, "batch_size": 1, "background": True}
    job = pair[0].post(f"models/{name}/train", **options)["job"]
    wait_for(lambda: pair[0].get(f"jobs/{job}")["steps"])
    with pair[1].client.stream("GET", f"/v1/jobs/{job}/events") as stream:
        with postgres.stopped(signal.SIGQUIT):
            time.sleep(1)
        *earlier, last = stream.read().decode().split("\n\n")[:-1]
        assert '"state":"running"' in earlier[-1]
        assert '"state":"succeeded"' in last
    assert served(pair[1], name) == (2, steps)


def test_a_replica_waits_for_its_database_and_outlasts_its_shared_folder(
    postgres, seaweed, tmp_path
):
    stores = ClusterStores.new(postgres, seaweed, folder=(share := tmp_path / "a share"))
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        with postgres.stopped():
            starting = pool.submit(stack.enter_context, serving(**stores.environment))
            time.sleep(3)
        server = starting.result()
        server.put("models/c", **counter())
        assert served(server, "c") == (1, 0)
        share.rename(tmp_path / "unmounted")
        assert not trains(server, "c")
        assert served(server, "c") == (1, 0)
        (tmp_path / "unmounted").rename(share)
        assert trains(server, "c") == 2
        assert len(stores.files()) == 2


class Load:
    """Each version's weight is its number less one, unless a step was lost or made twice."""

    def __init__(self, url):
        self._url, self.done = url, threading.Event()
        self.acknowledged, self.counts = [1], collections.Counter()

    def _client(self):
        return httpx.Client(base_url=f"{self._url}/v1/models/c", timeout=60, trust_env=False)

    def predict(self, may_lag):
        with self._client() as client:
            while not self.done.wait(0.002):
                newest, lags = max(self.acknowledged), may_lag.is_set()
                reply = client.post("/predict", json={"inputs": {"x": [0]}})
                lags |= may_lag.is_set()
                found = reply.raise_for_status().json()
                assert found["outputs"]["y"]["data"] == [found["version"] - 1]
                assert found["version"] >= newest - lags  # A last notification may die with it.
                self.counts["lagging"] += found["version"] < newest
                self.counts["predictions"] += 1

    def train(self):
        with self._client() as client:
            while not self.done.is_set():
                headers = {"Idempotency-Key": uuid.uuid4().hex}
                while not (reply := client.post("/train", json=COUNT, headers=headers)).is_success:
                    assert reply.status_code in (502, 503), reply.text
                    self.counts["retried"] += 1
                    time.sleep(0.05)
                self.acknowledged.append(reply.json()["version"])


def test_three_replicas_behind_nginx_lose_nothing(stores, postgres):
    flags = [["--port", free_port()] for _ in range(3)]
    with contextlib.ExitStack() as stack:
        replicas = stack.enter_context(serving_together(*flags, **stores.environment))
        proxy = stack.enter_context(Nginx([port for _, port in flags]))
        replicas[0].put("models/c", **counter())
        load, pool = Load(proxy.url), stack.enter_context(ThreadPoolExecutor(6))
        database_is_away = threading.Event()
        callers = [pool.submit(load.predict, database_is_away) for _ in range(3)]
        callers += [pool.submit(load.train) for _ in range(3)]

        def some_steps():
            wanted = len(load.acknowledged) + 15
            wait_for(lambda: len(load.acknowledged) > wanted or any(c.done() for c in callers))

        def restart(position):
            replicas[position] = stack.enter_context(
                serving(*flags[position], **stores.environment)
            )
            some_steps()

        try:
            some_steps()
            replicas[0].kill()
            some_steps()
            restart(0)
            for how in (signal.SIGINT, signal.SIGQUIT):
                database_is_away.set()
                with postgres.stopped(how):
                    before = load.counts["retried"]
                    wait_for(lambda before=before: load.counts["retried"] > before + 10)
                some_steps()
                database_is_away.clear()
            for position in range(3):
                replicas[position].process.terminate()
                replicas[position].process.wait(60)
                restart(position)
        finally:
            load.done.set()
        for caller in callers:
            caller.result()
        last = len(load.acknowledged)
        print(dict(load.counts), f"versions: {last}")
        assert sorted(load.acknowledged) == list(range(1, last + 1))
        assert [served(one, "c") for one in replicas] == [(last, last - 1)] * 3
        for version in load.acknowledged:
            assert replicas[version % 3].weights("c", version=version)["w"] == version - 1
