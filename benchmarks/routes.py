"""Times every route on one connection, small and large: `python -m benchmarks.routes [WORD]`."""

import base64
import io
import itertools
import json
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import httptools
import numpy as np
import orjson

from tests.servers import Server, array, serving


class Size(NamedTuple):
    rows: int
    inputs: int
    hidden: int
    table_rows: int
    listed: int


SIZES = {"small": Size(2, 24, 40, 100, 1), "large": Size(600, 700, 300, 50_000, 100)}
_SECONDS, _FEWEST, _MOST = 0.3, 5, 2000


class Case(NamedTuple):
    name: str
    method: str
    path: str | Callable[[int], str]  # A function is given the turn, and may prepare it untimed.
    body: Any = b""  # Bytes, what orjson writes, or a function of the turn that gives either.
    check: Callable[[bytes], None] | None = None
    header: str = ""
    turns: int = _MOST


class Client:
    """It adds some 10 µs to a call, where httpx adds 300."""

    def __init__(self, server: Server) -> None:
        self._socket = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self._is_complete = True

    def call(self, request: bytes) -> tuple[float, bytes]:
        parser, self._pieces, self._is_complete = httptools.HttpResponseParser(self), [], False
        began = time.perf_counter()
        self._socket.sendall(request)
        while not self._is_complete:
            data = self._socket.recv(1 << 16)
            assert data, "the server closed the connection"
            parser.feed_data(data)
        seconds, reply = time.perf_counter() - began, b"".join(self._pieces)
        assert parser.get_status_code() < 300, reply
        return seconds, reply


def _json(fields: Any) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)


def _request(case: Case, turn: int) -> bytes:
    path, body = (part(turn) if callable(part) else part for part in (case.path, case.body))
    body = body if isinstance(body, bytes) else _json(body)
    head = f"{case.method} {path} HTTP/1.1\r\nHost: localhost\r\n{case.header}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def _b64(x: np.ndarray) -> dict[str, Any]:
    return {"dtype": x.dtype.name, "shape": x.shape, "b64": base64.b64encode(x).decode()}


def _close_to(expected: np.ndarray, *keys: Any) -> Callable[[bytes], None]:
    """Check the tensor that `keys` lead to, or with none, the raw one that ends the reply."""

    def check(reply: bytes) -> None:
        found = json.loads(reply) if keys else {"raw": reply[-expected.size * 4 :]}
        for key in keys:
            found = found[key]
        raw = base64.b64decode(found["b64"]) if "b64" in found else found.get("raw")
        found = np.frombuffer(raw, "f") if raw else array({"dtype": "f", **found})
        np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=1e-3, atol=1e-3)

    return check


def _computing(x: np.ndarray, w: np.ndarray) -> Iterator[Case]:
    product, given = x @ w, {"x": x, "w": w}
    forms = {
        "nested JSON": lambda a: a,
        "flat JSON": lambda a: {"shape": a.shape, "data": a.ravel()},
        "base64": _b64,
    }
    result = _close_to(product, "outputs", "result")
    for form, spell in forms.items():
        fields = {"program": "x @ w", "inputs": {key: spell(a) for key, a in given.items()}}
        fields["encoding"] = "b64" if form == "base64" else "json"
        yield Case(f"compute, {form}", "POST", "/v1/compute", fields, result)
    inputs = {key: _b64(a) for key, a in given.items()}
    yield Case(
        "compute, a new program with gradients each time",
        "POST",
        "/v1/compute",
        lambda turn: {
            "program": f"x @ w * {turn + 1}",
            "inputs": inputs,
            "wrt": ["x", "w"],
            "encoding": "b64",
        },
        result,
    )
    output = _close_to(product, "output")
    yield Case("ops/matmul", "POST", "/v1/ops/matmul", {"a": x, "b": w}, output)
    yield Case("ops/dense", "POST", "/v1/ops/dense", {"a": x, "b": w}, output)
    fields = {"x": x, "op": "sum", "axis": 0}
    yield Case("ops/reduce", "POST", "/v1/ops/reduce", fields, _close_to(x.sum(0), "output"))
    fields = {"program": "x @ w", "inputs": {key: {"shape": a.shape} for key, a in given.items()}}
    yield Case("analyze", "POST", "/v1/analyze", fields | {"wrt": ["w"]})
    fields = {"program": "sum(tanh(x))", "inputs": {"x": x[0]}, "wrt": ["x"]}
    yield Case("gradcheck of a row", "POST", "/v1/gradcheck", fields)


def _predicting(x: np.ndarray, w: np.ndarray, v: np.ndarray) -> Iterator[Case]:
    y, path = np.maximum(x @ w, 0) @ v, "/v1/models/m/predict"
    check = _close_to(y, "outputs", "y")
    yield Case("predict, JSON", "POST", path, {"inputs": {"x": x}}, check)
    binary = {"inputs": {"x": _b64(x)}, "encoding": "b64"}
    yield Case("predict, base64", "POST", path, binary, check)
    yield Case(
        "predict, base64, the number of rows changing",
        "POST",
        path,
        lambda turn: binary | {"inputs": {"x": _b64(np.vstack([x, x[:1].repeat(turn % 23, 0)]))}},
        check,
    )
    slopes = _close_to((x @ w > 0) * v[:, 0] @ w.T, "gradients", "x")
    fields = binary | {"program": "y[:, 0]", "wrt": ["x"]}
    yield Case("predict, base64, with a gradient", "POST", path, fields, slopes)
    tensor, path = {"name": "x", "datatype": "FP32", "shape": x.shape}, "/v2/models/m/infer"
    fields, check = {"inputs": [tensor | {"data": x.ravel()}]}, _close_to(y, "outputs", 0)
    yield Case("/v2, JSON", "POST", path, fields, check)
    yield Case("/v2, JSON, with ids", "POST", path, lambda turn: fields | {"id": str(turn)}, check)
    tensor |= {"parameters": {"binary_data_size": x.nbytes}}
    text = _json({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    header = f"Inference-Header-Content-Length: {len(text)}\r\n"
    yield Case("/v2, raw", "POST", path, text + x.tobytes(), _close_to(y), header)


def _storing(server: Server, size: Size, model: dict[str, Any], x: np.ndarray) -> Iterator[Case]:
    def stored(path: str, **request: Any) -> str:
        server.send("PUT", path, **request)
        return f"/v1/{path}"

    data = {"x": x, "labels": np.arange(len(x)) % 10}
    fields = {"data": {key: _b64(a) for key, a in data.items()}}
    yield Case("evaluate", "POST", "/v1/models/m/evaluate", fields)
    yield Case("train", "POST", "/v1/models/m/train", fields | {"keep_versions": 2})
    yield Case("store a model", "PUT", "/v1/models/other", model, turns=10)
    yield Case("move an alias", "PUT", "/v1/models/m/aliases/blue", {"version": 1})
    for kind in ("weights", "onnx"):
        yield Case(f"download {kind}", "GET", path := f"/v1/models/other/{kind}")
        yield Case(f"upload {kind}", "PUT", path, server.client.get(path).content, turns=10)
    np.savez(file := io.BytesIO(), **data)
    yield Case("upload NPZ", "PUT", "/v1/datasets/arrays", file.getvalue(), turns=10)
    deletions = {
        "model": lambda _: stored("models/gone", json=model),
        "version": lambda turn: f"/v1/models/other/versions/{turn + 1}",
        "dataset": lambda _: stored("datasets/gone", content=file.getvalue()),
    }
    for kind, path in deletions.items():
        yield Case(f"delete a {kind}", "DELETE", path, turns=_FEWEST)
    for number in range(size.listed):
        server.put(f"models/n{number}", program="x", inputs={"x": {"shape": [-1]}})
        server.post("models/m/train", **fields)
    yield Case("queue a job", "POST", "/v1/models/m/train", fields | {"background": True}, turns=5)
    job = server.finished(server.get("jobs")["jobs"][0]["job"])["job"]
    yield Case("GET /v1/jobs/{id}", "GET", f"/v1/jobs/{job}")
    for path in ("models", "models/m", "models/m/versions", "datasets", "jobs", "ops", "info"):
        yield Case(f"GET /v1/{path}", "GET", f"/v1/{path}")
    for path in ("v2/models/m", "v2/models/m/ready", "readyz", "metrics", "openapi.json"):
        yield Case(f"GET /{path}", "GET", f"/{path}")


def _tabular(size: Size, rng: np.random.Generator) -> Iterator[Case]:
    names = [*(f"x{n}" for n in range(20)), "kind", "y"]
    rows = [
        [*row, f"kind {n % 7}", row[0] > 0]
        for n, row in enumerate(rng.normal(size=(size.table_rows, 20)).round(4).tolist())
    ]
    csv = "\n".join(",".join(map(str, row)) for row in [names, *rows]).encode()
    yield Case("upload CSV", "PUT", "/v1/datasets/table", csv, turns=_FEWEST)
    fields = {"dataset": "table", "target": "y"}
    yield Case("make a table's model", "PUT", "/v1/models/t/table", fields, turns=_FEWEST)
    records = [dict(zip(names[:-1], row, strict=False)) for row in rows[: size.rows]]
    yield Case("predict, records", "POST", "/v1/models/t/predict", {"records": records})


def _cases(server: Server, size: Size) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    x, w, v = (
        rng.standard_normal(shape, "f") / 8
        for shape in itertools.pairwise([size.rows, size.inputs, size.hidden, 10])
    )
    model = {
        "program": "y = dense(dense(x, w, None, 'relu'), v)",
        "inputs": {"x": {"shape": [-1, size.inputs]}},
        "parameters": {"w": _b64(w), "v": _b64(v)},
        "loss": "mean(softmax_cross_entropy(y, labels))",
    }
    yield from _computing(x, w)
    server.put("models/m", **model)
    yield from _predicting(x, w, v)
    yield from _tabular(size, rng)
    yield from _storing(server, size, model, x)


def measure(client: Client, server: Server, case: Case) -> tuple[float, float]:
    """Give the first call's seconds, and the median once nothing is left to compile."""
    first, reply = client.call(request := _request(case, 0))
    if case.check:
        case.check(reply)
    varies, turns = callable(case.path) or callable(case.body), iter(range(1, case.turns))
    for is_warming in (True, True, False) if case.turns == _MOST else (False,):
        times, deadline = [], time.monotonic() + _SECONDS / (3 if is_warming else 1)
        for turn in itertools.islice(turns, _MOST // 4):
            times.append(client.call(_request(case, turn) if varies else request)[0])
            if len(times) >= _FEWEST and time.monotonic() > deadline:
                break
        while server.plans()["waiting"]:
            time.sleep(0.02)
    return first, statistics.median(times)


def main() -> None:
    server_core, client_core = sorted(os.sched_getaffinity(0))[:2]
    lines: dict[str, str] = {}
    for size in SIZES.values():
        os.sched_setaffinity(0, {server_core})
        with serving() as server:
            os.sched_setaffinity(0, {client_core})
            client = Client(server)
            for case in _cases(server, size):
                is_wanted = all(word in case.name for word in sys.argv[1:])
                if is_wanted or case.method != "GET":  # Later cases need what these store.
                    times = measure(client, server, case if is_wanted else case._replace(turns=2))
                if is_wanted:
                    cells = "".join(f" {float(f'{t * 1e3:.2g}'):g} |" for t in times)
                    lines[case.name] = lines.get(case.name, f"| {case.name} |") + cells
    print("| route | small, first | small | large, first | large |\n" + "| --- " * 5 + "|")
    print(*lines.values(), sep="\n")


if __name__ == "__main__":
    main()
