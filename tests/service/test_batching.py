"""Predictions that are waiting together run as one stack of rows, and stay each caller's own."""

import base64
import contextlib
import json

import numpy as np
import pytest

from tests.servers import array, serving, wait_for
from tests.service.raw_client import Wire

CALLERS, BATCHED = 12, ("gradwire_batched_requests_total",)
rng = np.random.default_rng(0)
TABLE = rng.normal(size=(10, 64)).astype("f")
PROGRAM = "h = dense(x + gather(table, id), w, None, 'tanh')\ny = dense(h, v)"


def b64(x):
    return {"dtype": x.dtype.name, "shape": x.shape, "b64": base64.b64encode(x).decode()}


class Network:
    """A wide one is too long for the event loop, even for one row."""

    def __init__(self, server, width, program=PROGRAM):
        self.server, self.name = server, f"m{rng.integers(1 << 30)}"
        self.w, self.v = (
            rng.standard_normal(shape, "f") / np.float32(shape[0] ** 0.5)
            for shape in [(64, width), (width, 64)]
        )
        self.program = program
        self.store()

    def store(self):
        self.version = self.server.put(
            f"models/{self.name}",
            program=self.program,
            inputs={"x": {"shape": [-1, 64]}, "id": {"dtype": "int64", "shape": [-1]}},
            parameters={"table": b64(TABLE), "w": b64(self.w), "v": b64(self.v)},
        )["version"]

    def h(self, x, ids):
        return np.tanh((x + TABLE[ids]) @ self.w)

    def request(self, x, ids, **fields):
        inputs = {"x": x.tolist() if isinstance(x, np.ndarray) else x, "id": list(map(int, ids))}
        return self.framed(f"v1/models/{self.name}/predict", {"inputs": inputs, **fields})

    def raw_request(self, x, ids):
        inputs = [
            {"name": name, "datatype": kind, "shape": a.shape}
            | {"parameters": {"binary_data_size": a.nbytes}}
            for name, kind, a in [("id", "INT64", ids), ("x", "FP32", x)]
        ]
        fields = {"inputs": inputs, "parameters": {"binary_data_output": True}}
        return self.framed(f"v2/models/{self.name}/infer", fields, ids.tobytes() + x.tobytes())

    def framed(self, path, fields, raw=b""):
        text = json.dumps(fields).encode()
        head = f"POST /{path} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Inference-Header-Content-Length: {len(text)}\r\n" * bool(raw)
        return f"{head}Content-Length: {len(text + raw)}\r\n\r\n".encode() + text + raw


@pytest.fixture(scope="module")
def server():
    with serving() as started:
        yield started


@pytest.fixture
def wires(server):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Wire(server))) for _ in range(CALLERS)]


def together(wires, requests):
    """The worker is paused while they are sent, so that it finds them all waiting."""
    (worker,) = wires[0].server.workers()
    worker.suspend()
    try:
        for wire, request in zip(wires, requests, strict=True):
            wire.send(request)
    finally:
        worker.resume()
    return [wire.reply() for wire in wires]


def until_batched(server, check):
    """Check every round, those before the request is noted too."""

    def is_batched():
        before = server.metrics()[BATCHED]
        for _ in range(3):
            check()
        return server.metrics()[BATCHED] - before >= CALLERS

    wait_for(is_batched, 90)


def rows(count):
    return [
        (rng.standard_normal((count, 64), "f"), rng.integers(0, 10, count)) for _ in range(CALLERS)
    ]


def assert_close(reply, name, expected):
    assert reply[0] == 200, reply
    outputs = json.loads(reply[1])["outputs"]
    assert list(outputs) == [name]
    np.testing.assert_allclose(array(outputs[name]), expected, atol=1e-4)


@pytest.mark.parametrize(("width", "count"), [(2048, 1), (2048, 3), (90_000, 1)])
def test_each_caller_gets_its_own_rows_and_its_own_error(server, wires, width, count):
    net = Network(server, width)

    def check():
        given = rows(count)
        requests = [net.request(*one) for one in given]
        requests[3] = net.request(given[3][0], [77] * count)
        requests[5] = net.request([["NaN"] * 64] * count, given[5][1])
        requests[7] = net.request([[1e99] * 64] * count, given[7][1])
        replies = together(wires, requests)
        assert replies[3][0] == 422
        assert b"77" in replies[3][1]
        assert set(json.loads(replies[5][1])["outputs"]["y"]["data"]) == {"NaN"}
        assert replies[7][0] == 422
        for n in set(range(CALLERS)) - {3, 5, 7}:
            assert_close(replies[n], "y", net.h(*given[n]) @ net.v)

    until_batched(server, check)


def test_callers_choose_their_own_outputs_and_get_a_new_version_at_once(server, wires):
    net = Network(server, 2048)

    def check():
        given = rows(1)
        replies = together(
            wires, [net.request(*one, outputs=["yh"[n % 2]]) for n, one in enumerate(given)]
        )
        for n, (one, reply) in enumerate(zip(given, replies, strict=True)):
            assert_close(reply, "yh"[n % 2], net.h(*one) if n % 2 else net.h(*one) @ net.v)
            assert json.loads(reply[1])["version"] == net.version

    until_batched(server, check)
    net.v = -net.v
    net.store()
    check()


def test_raw_tensors_are_batched(server, wires):
    net = Network(server, 2048)

    def check():
        given = rows(2)
        replies = together(wires, [net.raw_request(*one) for one in given])
        for one, (status, body) in zip(given, replies, strict=True):
            assert status == 200, body
            y = np.frombuffer(body[-2 * 64 * 4 :], "f").reshape(2, 64)
            np.testing.assert_allclose(y, net.h(*one) @ net.v, atol=1e-4)

    until_batched(server, check)


def test_a_model_that_mixes_rows_is_never_batched(server, wires):
    net = Network(server, 2048, PROGRAM + " - mean(x, axis=0)")
    before = server.metrics()[BATCHED]
    for _ in range(40):
        given = rows(2)
        for (x, ids), reply in zip(
            given, together(wires, [net.request(*one) for one in given]), strict=True
        ):
            assert_close(reply, "y", net.h(x, ids) @ net.v - x.mean(0))
    assert server.plans()["waiting"] == 0
    assert server.metrics()[BATCHED] == before
