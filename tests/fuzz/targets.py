"""Each parser that we wrote, as a function of bytes that may raise nothing, with seed inputs."""

import asyncio
import contextlib
import functools
import gzip
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import safetensors.numpy

from gradwire.errors import GradwireError
from gradwire.limits import Limits
from gradwire.models import Input, create_model
from gradwire.onnx import import_model
from gradwire.programs.runner import Runner
from gradwire_service.api.front import Front
from gradwire_service.board import Board, create_file
from gradwire_service.http.connection import Connection
from gradwire_service.runtime import Call, Runtime
from gradwire_service.settings import Settings
from gradwire_service.store.npz import read_npz
from gradwire_service.store.tensor_files import read_upload, serialized
from gradwire_service.tables.upload import read_table
from gradwire_service.wire.decode import Decoder
from gradwire_service.wire.native import codec
from tests.core.test_programs import run
from tests.onnx.test_files import external, layer, parsed, zipped
from tests.service.networks import npz
from tests.service.test_wire import outcome

SMALL = {"max_graph_nodes": 2000, "max_memory_bytes": 1 << 20, "max_flops": 10**6}
TARGETS = {}
_folder = tempfile.TemporaryDirectory()


def target(seeds):
    def declare(function):
        TARGETS[function.__name__] = (function, seeds)
        return function

    return declare


def conformance_requests():
    for path in sorted((Path(__file__).parents[1] / "cases").glob("*.jsonl")):
        yield from map(
            json.loads, path.read_text().strip().split("\n")[:: 1 if path.stem == "wire" else 3]
        )


def programs():
    texts = (case.get("request", {}).get("program") for case in conformance_requests())
    return [
        f"a, b, y, w, t = x, transpose(x), x, v, x\n{text}".encode()
        for text in texts
        if text and len(str(text)) < 200
    ]


@target(programs)
def program(data):
    with contextlib.suppress(GradwireError):
        run(data.decode(errors="replace"), Limits(**SMALL), wrt=("x", "v"))


def bodies():
    texts = (case.get("body") or json.dumps(case.get("request")) for case in conformance_requests())
    return [text.encode() for text in texts if len(text) < 400]


@functools.cache
def _decoder():
    return Decoder(Settings(), codec())


@target(bodies)
def body(data):
    """The native decoder must agree with the plain one."""
    fast, slow = (outcome(way, data) for way in (_decoder().decode, _decoder().decode_plainly))
    assert fast == slow or (isinstance(fast, type) and isinstance(slow, type))


def uploads():
    tensors = {
        "x": np.ones((2, 3), "float32"),
        "y": np.arange(2),
        "z": np.asfortranarray(np.eye(2, dtype="int8")),
    }
    return [
        npz(**tensors),
        npz(np.savez_compressed, **tensors),
        safetensors.numpy.save({"x": tensors["x"], "y": tensors["y"]}),
    ]


@target(uploads)
def upload(data):
    with (
        tempfile.TemporaryDirectory(dir=_folder.name) as folder,
        contextlib.suppress(GradwireError),
    ):
        (path := Path(folder) / "upload").write_bytes(data)
        tensors = read_npz(path, 1 << 20) if data[:2] == b"PK" else read_upload(path)
        assert sum(map(len, serialized(tensors))) >= sum(x.nbytes for x in tensors.values())


def tables():
    return [
        b'Title\r\n\r\nName;"Price, net";Sold\r\n"a ""b""";1.234,5;TRUE\r\n;;\r\nc;(7) ;false\r\n',
        b",x,y,when\n0,7%,$1e3,2024-01-02\n1,NA,5-,2024-01-03\n2,0.5,12 kg,\n",
        "\ufeffé\tb\n1\u00a0000\t-\n2\t3\nTotal\t3".encode(),
    ]


@target(tables)
def table(data):
    with (
        tempfile.TemporaryDirectory(dir=_folder.name) as folder,
        contextlib.suppress(GradwireError),
    ):
        (path := Path(folder) / "upload").write_bytes(data)
        options = {"encoding": "utf-8-sig", "header": None, "decimal": None, "text": ()}
        found, description = read_table(path, False, Runner(Limits()), **options)
        assert all(len(one.values) == description["rows"] for one in found.columns.values())
        json.dumps(description, allow_nan=False)


def onnx_files():
    graphs = [
        "(float[N,1,4,4] x) => (float[N,2] y) <float[2,1,2,2] w = {1,2,3,4,5,6,7,8}> {"
        "c = Conv<pads=[1,1,0,0], strides=[1,2]>(x, w) p = MaxPool<kernel_shape=[2,2]>(c)"
        "g = GlobalAveragePool(p) f = Flatten(g) y = Softmax<axis=1>(f) }",
        "(float[N,4] x) => (float[N,2] y) <int64[2] s = {-1,2}, int64[1] i = {1}> {"
        "a, b = Split<axis=1>(x) r = Reshape(a, s) t = Transpose<perm=[1,0]>(b) m = Gemm(t, r)"
        "g = Gather<axis=1>(r, i) k = Cast<to=1>(i) c = Concat<axis=1>(g, g) d = MatMul(c, m)"
        "y = Mul(d, k) }",
    ]
    plain = [model.SerializeToString() for model in (layer(), *map(parsed, graphs))]
    return [*plain, zipped(m_onnx=external("m.data"), m_data=bytes(8))]


@target(onnx_files)
def onnx_file(data):
    with contextlib.suppress(GradwireError):
        import_model(data, Limits(**SMALL))


def inferences():
    x = {"name": "x", "datatype": "FP32", "shape": [1, 2]}
    outputs = [{"name": "y", "parameters": {"binary_data": True}}, {"name": "gradient/x"}]
    as_json = {"id": "1", "inputs": [x | {"data": [[1, 2]]}], "outputs": outputs}
    raw = {"inputs": [x | {"parameters": {"binary_data_size": 8}}], "parameters": {"program": "y"}}
    return [json.dumps(as_json).encode(), json.dumps(raw).encode() + b"\n" + bytes(8), b"\n" * 9]


@target(inferences)
def inference(data):
    """A line end stands where the JSON gives way to raw tensors."""
    text, is_split, raw = data.partition(b"\n")
    head = b"POST /v2/models/m/infer HTTP/1.1\r\nContent-Length: %d\r\n" % len(text + raw)
    head += b"Inference-Header-Content-Length: %d\r\n" % len(text) if is_split else b""
    http(head + b"\r\n" + text + raw, patient=True)


def requests():
    text = b'{"program":"x+1","inputs":{"x":[1,2]}}'
    post = b"POST /v1/compute HTTP/1.1\r\nHost: localhost\r\n%b\r\n\r\n%b"
    packed = gzip.compress(text, mtime=0)
    return [
        post % (b"Content-Length: %d" % len(text), text) * 2,
        post
        % (b"Transfer-Encoding: chunked", b"%x;a=b\r\n%b\r\n0\r\nA: b\r\n\r\n" % (len(text), text)),
        post
        % (
            b"Expect: 100-continue\r\nContent-Encoding: gzip\r\nContent-Length: %d" % len(packed),
            packed,
        ),
        b"GET /v1/models/a%20b/versions?limit=1 HTTP/1.0\r\nX-Request-Id: 1\r\n\r\n",
        b"HEAD /healthz HTTP/1.1\r\nOrigin: http://localhost\r\n"
        b"Connection: upgrade\r\nUpgrade: h2c\r\n\r\n",
    ]


class _Transport:
    def __init__(self):
        self.written, self.closed = [], False

    def writelines(self, pieces):
        self.written += pieces

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def pause_reading(self):
        pass

    resume_reading = write_eof = pause_reading


@functools.cache
def _server():
    settings = Settings(data_dir=Path(_folder.name) / "data", compile="never", **SMALL)
    runtime = Runtime(settings, Board(create_file(1)))
    model = create_model("y = 2 * x", {"x": Input((-1, 2), np.dtype("float32"))}, {})
    runtime.models.publish("m", model, "created", True, Call(runtime, bytearray(1)))
    return asyncio.new_event_loop(), Front(runtime)


@target(requests)
def http(data, patient=False):
    loop, front = _server()
    state, transport = (
        SimpleNamespace(connections=set(), tasks=set(), default_headers=[]),
        _Transport(),
    )

    async def converse():
        connection, size = Connection(front, state), 1 + len(data) % 97
        connection.connection_made(transport)
        for start in range(0, len(data), size):
            if not transport.closed:
                connection.data_received(data[start : start + size])
                await asyncio.sleep(0)
        if patient:
            await asyncio.gather(*state.tasks)
        transport.close()
        connection.connection_lost(None)
        await asyncio.gather(*state.tasks)

    loop.run_until_complete(converse())
    assert not any(piece.startswith(b"HTTP/1.1 500") for piece in transport.written)
