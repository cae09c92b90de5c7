"""Mixed traffic while workers are killed: `python -m tests.soak [SECONDS] [KILL_EVERY]`.

The younger of two workers is always the one killed, so the elder shows whether memory grows.
"""

import collections
import contextlib
import http.client
import itertools
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil

from tests.servers import array, plain, serving, wait_for
from tests.service.networks import COUNT, NETWORK, counter, logits

BAD = [
    ("{", 400),
    ('{"program": "x", "inputs": {"x": [[1], [2, 3]]}}', 422),
    ('{"program": "ones([99999, 99999, 99])"}', 413),
    ('{"program": "ones([2, 3]) @ ones([2, 3])"}', 422),
]


class Caller:
    """One connection at a time, which knows the worker that holds it."""

    def __init__(self, soak, seed):
        self.soak, self.rng, self.connection = soak, np.random.default_rng(seed), None

    def connect(self):
        self.worker, self.opened = None, time.monotonic()
        self.connection = http.client.HTTPConnection(self.soak.address, timeout=60)
        self.post("/v1/compute", {"program": "1"})
        port = self.connection.sock.getsockname()[1]
        for worker in self.soak.server.process.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                peers = (one.raddr for one in worker.net_connections("tcp"))
                self.worker = worker if ("127.0.0.1", port) in peers else self.worker

    def post(self, path, body, status=200):
        self.connection.request(
            "POST", path, body if isinstance(body, str) else json.dumps(plain(body))
        )
        reply = self.connection.getresponse()
        content = json.loads(reply.read())
        assert reply.status == status, (content, self.soak.server.log()[-3000:])
        return content

    def run(self, kind):
        while not self.soak.over.is_set():
            try:
                if not self.connection:
                    self.connect()
                kind(self)
                self.soak.counts[kind.__name__] += 1
            except (OSError, http.client.HTTPException):
                killed = self.soak.killed
                met_a_kill = not self.worker and killed and self.opened < max(killed.values()) + 1
                assert self.worker in killed or met_a_kill, (
                    f"a living worker dropped a request\n{self.soak.server.log()[-3000:]}"
                )
                self.soak.counts["dropped"] += 1
                self.connection = None
            if self.connection and self.rng.random() < 0.01:
                self.connection = self.connection.close()

    def prediction(self):
        x = self.rng.normal(size=(self.rng.integers(1, 300), 4))
        reply = self.post("/v1/models/net/predict", {"inputs": {"x": x}})
        np.testing.assert_allclose(array(reply["outputs"]["logits"]), logits(x), atol=1e-12)

    def new_program(self):
        scale, x = self.rng.normal(), self.rng.normal(size=(self.rng.integers(1, 40), 9))
        request = {"program": f"sum(tanh(x * {scale!r}))", "inputs": {"x": x}, "wrt": ["x"]}
        for _ in range(3):  # Often enough to be compiled.
            slope = array(self.post("/v1/compute", request)["gradients"]["x"])
            np.testing.assert_allclose(slope, scale / np.cosh(x * scale) ** 2, atol=1e-12)

    def bad_request(self):
        self.post("/v1/compute", *BAD[self.rng.integers(len(BAD))])

    def training_step(self):
        self.soak.versions.append(self.post("/v1/models/count/train", COUNT)["version"])
        time.sleep(0.1)


class Soak:
    def __init__(self, server):
        self.server, self.address = server, server.url.removeprefix("http://")
        self.over, self.counts = threading.Event(), collections.Counter()
        self.killed, self.versions, self.megabytes = {}, [], []

    def run(self, seconds, kill_every):
        self.server.put("models/net", **NETWORK)
        self.server.put("models/count", **counter())
        kinds = (Caller.prediction, Caller.new_program, Caller.bad_request, Caller.training_step)
        with ThreadPoolExecutor(8) as pool:
            callers = [pool.submit(Caller(self, n).run, kind) for n, kind in enumerate(kinds * 2)]
            try:
                self.kill_workers(int(seconds // kill_every), kill_every, callers)
            finally:
                self.over.set()
            for caller in callers:
                caller.result()
        self.check_versions()

    def kill_workers(self, times, every, callers):
        elder = self.server.workers()[0]
        for turn in itertools.islice(itertools.count(time.monotonic() + every, every), times):
            if wait(callers, max(0, turn - time.monotonic()), "FIRST_COMPLETED").done:
                return
            (victim,) = wait_for(lambda: set(self.server.workers()) - {elder, *self.killed})
            lasting = (elder, self.server.process)
            self.megabytes.append(sum(one.memory_info().rss for one in lasting) // 10**6)
            self.killed[victim] = time.monotonic()
            victim.kill()

    def check_versions(self):
        """Version n has taken n - 1 steps, unless an update was lost."""
        assert len(set(self.versions)) == len(self.versions)
        caller = Caller(self, 0)
        time.sleep(1)
        caller.connect()
        for version in self.versions:
            reply = caller.post(
                "/v1/models/count/predict", {"inputs": {"x": [0]}, "version": version}
            )
            assert reply["outputs"]["y"]["data"] == [version - 1]


def soak(seconds=600, kill_every=30):
    with serving("--workers", 2) as server:
        (found := Soak(server)).run(seconds, kill_every)
        return found


if __name__ == "__main__":
    result = soak(*map(float, sys.argv[1:]))
    print(f"{len(result.killed)} kills, {dict(result.counts)}")
    print("MB in the elder worker and the supervisor, at each kill:", *result.megabytes)
