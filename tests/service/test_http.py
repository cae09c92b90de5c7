"""The protocol class, over raw sockets."""

import contextlib
import gzip
import json
import time
import zlib

import numpy as np
import pytest

from tests.servers import array, serving, wait_for
from tests.service.networks import DATA, counter, npz
from tests.service.raw_client import Wire


def body(x):
    return json.dumps({"program": "x * 2", "inputs": {"x": x}}).encode()


def post(content, *headers, sized=True):
    lines = [b"POST /v1/compute HTTP/1.1", b"Host: localhost", *headers]
    return b"\r\n".join([*lines, *[b"Content-Length: %d" % len(content)] * sized, b"", content])


@pytest.fixture
def wire(server):
    with contextlib.closing(Wire(server)) as connected:
        yield connected


def test_pipelined_requests_are_answered_in_order(wire):
    """They take every path: at once, on a thread, refused, and through FastAPI."""
    health = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    wire.send(
        b"".join(
            post(body([n] * (1 + n % 7))) + (post(b"{") + health) * (n % 10 == 0)
            for n in range(300)
        )
    )
    for n in range(300):
        assert wire.result() == [2 * n] * (1 + n % 7)
        if n % 10 == 0:
            assert [wire.reply()[0] for _ in range(2)] == [400, 200]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_request_may_come_a_byte_at_a_time(wire, chunked):
    text = body([1])
    chunks = b"5;note=1\r\n%b\r\n%X\r\n%b\r\n0\r\nTrailer: 1\r\n\r\n" % (
        text[:5],
        len(text) - 5,
        text[5:],
    )
    for byte in (
        post(chunks, b"Transfer-Encoding: chunked", sized=False) if chunked else post(text)
    ) * 2:
        wire.send(bytes([byte]))
        time.sleep(0.0005)
    assert [wire.result(), wire.result()] == [[2], [2]]


def test_a_client_that_expects_it_is_invited_to_go_on(wire):
    request = post(body([1]), b"Expect: 100-continue")
    wire.send(request.removesuffix(body([1])))
    assert wire.reply() == (100, b"")
    wire.send(body([1]))
    assert wire.result() == [2]


def test_an_offer_to_upgrade_is_passed_over(wire):
    wire.send(post(body([1]), b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c") * 2)
    assert [wire.result(), wire.result()] == [[2], [2]]


@pytest.mark.parametrize(
    "request_", [post(body([1]), b"Connection: close"), post(body([1])).replace(b"1.1", b"1.0")]
)
def test_a_connection_is_closed_when_asked(wire, request_):
    wire.send(request_)
    assert (wire.result(), wire.file.read()) == ([2], b"")


def test_head_has_no_body(wire):
    wire.send(b"HEAD /openapi.json HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
    assert wire.file.read().endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"hello\r\n\r\n", 400),
        (b"GET /healthz HTTP/1.1\n\n", 400),
        (post(body(1), b"Content-Length: 1"), 400),
        (post(b"0\r\n\r\n", b"Transfer-Encoding: chunked"), 400),
        (post(b"0\r\n\r\n", b"Transfer-Encoding: gzip, chunked", sized=False), 400),
        (post(b"-1\r\n", b"Transfer-Encoding: chunked", sized=False), 400),
        (post(b"1\r\nab\r\n", b"Transfer-Encoding: chunked", sized=False), 400),
        (post(b"", b"Cookie: " + b"a" * 40_000), 431),
        (post(body(1), b"Content-Encoding: br"), 415),
    ],
    ids=range(9),
)
def test_bad_framing_is_refused_and_ends_the_connection(wire, request_, status):
    wire.send(request_ + post(body([1])) * (status != 400))
    found, content = wire.reply()
    assert (found, json.loads(content)["status"], wire.file.read()) == (status, status, b"")


@pytest.mark.parametrize(
    ("coding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_bodies_and_uploads_may_be_compressed(server, coding, compress):
    headers, x = {"Content-Encoding": coding}, list(range(300_000))
    reply = server.send("POST", "compute", content=compress(body(x)), headers=headers)
    np.testing.assert_array_equal(array(reply["outputs"]["result"]), np.multiply(x, 2))
    assert (
        server.send("PUT", "datasets/packed", content=compress(npz(**DATA)), headers=headers)[
            "rows"
        ]
        == 50
    )
    for broken in (compress(body(1))[:-3], compress(body(1)) + b"more", body(1)):
        server.send("POST", "compute", 400, content=broken, headers=headers)


def test_a_client_that_does_not_read_is_not_buffered_for():
    request = post(json.dumps({"program": "ones(100000)", "encoding": "b64"}).encode())
    with serving("--compile", "always") as server, contextlib.closing(Wire(server)) as wire:
        wire.send(request)
        (worker,), size = server.workers(), len(wire.reply()[1])
        before = worker.memory_info().rss
        wire.send(request * 400)  # 200 MB of replies.
        time.sleep(1)
        assert worker.memory_info().rss - before < 30e6
        assert {len(wire.reply()[1]) for _ in range(400)} == {size}


def test_slow_and_idle_clients_time_out():
    with serving("--max-idle-seconds", 1, "--keep-alive-seconds", 1) as server:
        idle, in_head, in_body, in_upload, not_reading = wires = [Wire(server) for _ in range(5)]
        in_head.send(b"POST /v1/comp")
        in_body.send(post(b" " * 5000)[:-4000])
        in_upload.send(
            post(b" " * 5000).replace(b"POST /v1/compute", b"PUT /v1/datasets/d")[:-4000]
        )
        not_reading.send(post(b'{"program": "ones(10 ** 7)"}'))
        with contextlib.suppress(OSError):
            for _ in range(15):  # A trickle is not progress.
                in_body.send(b" ")
                time.sleep(0.1)
        assert idle.file.read() == b""
        assert [one.reply()[0] for one in (in_head, in_body, in_upload)] == [408] * 3
        wait_for(lambda: not server.workers()[0].net_connections("tcp"))
        assert server.metrics()["gradwire_reserved_body_bytes",] == 0
        assert not list(server.folder.glob("gradwire-data/scratch/*"))
        for one in wires:
            one.close()


def test_a_repeated_request_is_computed_afresh_whatever_its_numbers():
    """From the second time on, these take the path that skips the handler."""
    rng = np.random.default_rng(0)
    with serving("--compile", "always") as server:
        for round_ in range(60):
            x, picks, scale = rng.integers(-9, 9, (2, 3)), rng.integers(0, 2, 4), round_ // 20
            odd = {
                30: [[1, "NaN", 2], [0, 0, 0]],
                31: [[1, 2, 3], [4, 5]],
                32: [[1e39, 0, 0], [0, 0, 0]],
            }
            inputs = {
                "x": odd.get(round_, x.tolist()),
                "i": {"dtype": "int32", "data": (picks + 5 * (round_ == 33)).tolist()},
                "s": scale,
            }
            reply = server.compute("gather(x, i) * s", inputs=inputs)
            if round_ in (31, 32, 33):
                assert reply.status_code == 422
            else:
                expected = np.array(odd.get(round_, x), "float32")[picks] * scale
                np.testing.assert_array_equal(array(reply.json()["outputs"]["result"]), expected)
        for version in range(1, 4):
            server.put("models/m", **counter() | {"parameters": {"w": [version]}})
            for n in range(4):
                reply = server.post("models/m/predict", inputs={"x": [n]})
                assert (reply["version"], reply["outputs"]["y"]["data"]) == (version, [n + version])
