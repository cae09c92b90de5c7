"""Starts a server on one core, checks its answers against NumPy, and loads it with wrk."""

import base64
import contextlib
import functools
import http.client
import itertools
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import msgpack
import numpy as np
import psutil

HERE = Path(__file__).resolve().parent
SERVERS = HERE / "servers"
HOME = Path(os.environ.get("PEERS_HOME") or Path.home() / ".cache/peers")
SERVER_CORE, LOAD_CORE = "0", "1"
JSON = {"Content-Type": "application/json"}

# ---------------------------------------------------------------- workloads

MODELS = {
    "tiny": (32, 64, 64, 1),
    "mlp": (784, 256, 10),
    "wide": (100, 1000, 1000, 3),
    "odd": (301, 450, 77, 5),
}
ENGINE = "ort"  # the faster of numpy and onnxruntime; PEER_ENGINE overrides


@dataclass(frozen=True)
class Workload:
    kind: str  # forward | grad | train
    model: str
    rows: int
    connections: int
    binary: bool = False


WORKLOADS = {
    "small": Workload("forward", "tiny", 1, 32),
    "small_c1": Workload("forward", "tiny", 1, 1),
    "medium": Workload("forward", "mlp", 32, 8),
    "large": Workload("forward", "mlp", 1024, 2),
    "binary": Workload("forward", "mlp", 32, 8, binary=True),
    "binary_v2": Workload("forward", "mlp", 32, 8, binary=True),
    "small_wide": Workload("forward", "wide", 1, 32),
    "medium_odd": Workload("forward", "odd", 50, 8),
    "binary_odd": Workload("forward", "odd", 50, 8, binary=True),
    "grad": Workload("grad", "mlp", 64, 4),
    "grad_binary": Workload("grad", "mlp", 64, 4, binary=True),
    "train": Workload("train", "mlp", 64, 1),
}


def weights(model):
    """[(w[in, out], b[out]), ...]: y = x @ w + b, relu between layers."""
    rng, dims = np.random.default_rng(0), MODELS[model]
    return [
        (
            rng.standard_normal((i, o), np.float32) * np.float32((2 / i) ** 0.5),
            rng.standard_normal(o, np.float32) * np.float32(0.1),
        )
        for i, o in itertools.pairwise(dims)
    ]


def model_files(model):
    """Write STEM.npz (w0, b0, w1, ...) and STEM.onnx (input x, output y); return STEM."""
    from onnx import TensorProto, helper, numpy_helper, save

    stem, ws = HOME / "models" / model, weights(model)
    stem.parent.mkdir(parents=True, exist_ok=True)
    named = {f"{k}{i}": a for i, layer in enumerate(ws) for k, a in zip("wb", layer, strict=True)}
    np.savez(f"{stem}.npz", **named)
    nodes, at = [], "x"
    for i in range(len(ws)):
        last = i == len(ws) - 1
        nodes.append(helper.make_node("Gemm", [at, f"w{i}", f"b{i}"], ["y" if last else f"z{i}"]))
        if not last:
            nodes.append(helper.make_node("Relu", [f"z{i}"], [at := f"h{i}"]))
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", MODELS[model][i]])
        for n, i in (("x", 0), ("y", -1))
    )
    graph = helper.make_graph(
        nodes, model, [x], [y], [numpy_helper.from_array(a, n) for n, a in named.items()]
    )
    save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]),
        f"{stem}.onnx",
    )
    return stem


def inputs(workload):
    """The request's arrays by name."""
    w, rng = WORKLOADS[workload], np.random.default_rng(1)
    if w.kind == "grad":
        return {
            n: rng.standard_normal(s, np.float32)
            for n, s in (("x", (64, 256)), ("w", (256, 128)), ("b", 128))
        }
    x = rng.standard_normal((w.rows, MODELS[w.model][0]), np.float32)
    return {"x": x, "labels": rng.integers(0, 10, w.rows)} if w.kind == "train" else {"x": x}


def expected(workload):
    """The float64 answers to successive requests: one, or three Adam steps for train."""
    w, a = WORKLOADS[workload], inputs(workload)
    x = a["x"].astype(float)
    if w.kind == "grad":
        y = np.maximum(x @ a["w"] + a["b"], 0)
        g = (y > 0).astype(float)
        return [{"y": y, "dx": g @ a["w"].T, "dw": x.T @ g, "db": g.sum(0)}]
    if w.kind == "forward":
        for wi, bi in weights(w.model):
            y = x @ wi + bi
            x = np.maximum(y, 0)
        return [{"y": y}]
    p = [t.astype(float) for layer in weights(w.model) for t in layer]
    m, v, hot, out = [0] * 4, [0] * 4, np.eye(10)[a["labels"]], []
    for step in (1, 2, 3):
        h = np.maximum(x @ p[0] + p[1], 0)
        e = np.exp(h @ p[2] + p[3])
        prob = e / e.sum(1, keepdims=True)
        out.append({"loss": -np.log((prob * hot).sum(1)).mean()})
        dz = (prob - hot) / len(x)
        dh = dz @ p[2].T * (h > 0)
        for i, g in enumerate((x.T @ dh, dh.sum(0), h.T @ dz, dz.sum(0))):
            m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g * g
            p[i] = p[i] - 1e-3 * m[i] / (1 - 0.9**step) / (np.sqrt(v[i] / (1 - 0.999**step)) + 1e-8)
    return out


# ---------------------------------------------------------------- wire formats
# A format takes a workload's name and returns a Call.


@dataclass
class Call:
    path: str
    body: bytes
    decode: (
        Callable | None
    )  # (response body, response headers) -> {name: array}; None skips the check
    headers: dict = field(default_factory=lambda: dict(JSON))


def numbers(a):
    """A flat JSON list, each float32 in its shortest decimal form."""
    return "[" + ",".join(map(str, a.ravel())) + "]"


def tensor(a):
    return f'{{"shape":{list(a.shape)},"data":{numbers(a)}}}'


def untensor(t):
    return np.reshape(t["data"], t["shape"])


def plain(workload, path=None):
    kind, a = WORKLOADS[workload].kind, inputs(workload)
    if kind == "forward":
        return Call(
            path or "/forward", tensor(a["x"]).encode(), lambda b, h: {"y": untensor(json.loads(b))}
        )
    if kind == "train":
        body = f'{{"x":{tensor(a["x"])},"labels":{numbers(a["labels"])}}}'
        return Call("/train", body.encode(), lambda b, h: json.loads(b))
    body = "{" + ",".join(f'"{n}":{tensor(t)}' for n, t in a.items()) + "}"
    return Call(
        "/grad", body.encode(), lambda b, h: {n: untensor(t) for n, t in json.loads(b).items()}
    )


def unchecked(workload):
    return Call("/forward", plain(workload).body, None)


def v2(workload):
    """The Open Inference Protocol, with its binary tensor extension."""
    x, path = inputs(workload)["x"], "/v2/models/m/infer"
    head = f'{{"inputs":[{{"name":"x","datatype":"FP32","shape":{list(x.shape)},'
    if not WORKLOADS[workload].binary:
        return Call(
            path,
            f'{head}"data":{numbers(x)}}}]}}'.encode(),
            lambda b, h: {"y": untensor(json.loads(b)["outputs"][0])},
        )
    head += f'"parameters":{{"binary_data_size":{x.nbytes}}}}}],'
    head += '"parameters":{"binary_data_output":true}}'

    def decode(b, h):
        n = int(h["Inference-Header-Content-Length"])
        return {
            "y": np.frombuffer(b[n:], np.float32).reshape(json.loads(b[:n])["outputs"][0]["shape"])
        }

    return Call(
        path,
        head.encode() + x.tobytes(),
        decode,
        {
            "Content-Type": "application/octet-stream",
            "Inference-Header-Content-Length": str(len(head)),
        },
    )


def packed(workload):
    def decode(b, h):
        t = msgpack.unpackb(b)
        return {"y": np.frombuffer(t["data"], np.float32).reshape(t["shape"])}

    x = inputs(workload)["x"]
    return Call(
        "/forward",
        msgpack.packb({"shape": x.shape, "data": x.tobytes()}),
        decode,
        {"Content-Type": "application/msgpack"},
    )


def tesseract(workload):
    """Tesseract's JSON arrays are nested lists; its binary form is base64 inside JSON."""
    binary = WORKLOADS[workload].binary

    def put(a):
        if binary:
            data = f'"encoding":"base64","buffer":"{base64.b64encode(a.tobytes()).decode()}"'
        else:
            data = '"encoding":"json","buffer":' + (
                numbers(a) if a.ndim == 1 else f"[{','.join(map(numbers, a))}]"
            )
        return (
            f'{{"object_type":"array","dtype":"float32","shape":{list(a.shape)},"data":{{{data}}}}}'
        )

    def get(t):
        data = t["data"]["buffer"]
        return np.reshape(
            np.frombuffer(base64.b64decode(data), np.float32) if binary else data, t["shape"]
        )

    body = '{"inputs":{' + ",".join(f'"{n}":{put(a)}' for n, a in inputs(workload).items()) + "}}"
    return Call(
        "/apply",
        body.encode(),
        lambda b, h: {n: get(t) for n, t in json.loads(b).items()},
        {**JSON, "Accept": "application/json+base64" if binary else "application/json"},
    )


# ---------------------------------------------------------------- contenders


@dataclass
class Peer:
    venv: str | Path  # a name under PEERS_HOME, or a full path
    argv: list  # Run from the venv. {port}, {model} and {servers} are filled in, in env too.
    format: Callable
    workloads: tuple
    env: dict = field(default_factory=dict)
    prepare: Callable | None = None  # (url, model): gives a server that starts empty its model.


def script(name, *args):
    return ["python", f"{{servers}}/srv_{name}.py", *args]


SMALL = ("small", "small_c1", "small_wide")
FORWARD = (*SMALL, "medium", "large", "medium_odd")
BINARY = ("binary", "binary_v2", "binary_odd")
BATCH = {"PEER_BATCH": "32"}
PEERS = {
    "floor_asgi": Peer("floor", script("floor", "asgi"), unchecked, SMALL),
    "floor_fastapi": Peer("floor", script("floor", "fastapi"), unchecked, SMALL),
    "triton": Peer("triton", script("triton"), v2, (*FORWARD, *BINARY)),
    "triton_batch": Peer(
        "triton", script("triton"), v2, (*SMALL, "medium", *BINARY), {**BATCH, "PEER_THREADS": "8"}
    ),
    "mosec": Peer("mosec", script("mosec"), plain, FORWARD),
    "mosec_batch": Peer("mosec", script("mosec"), plain, (*SMALL, "medium"), BATCH),
    "mosec_msgpack": Peer("mosec", script("mosec"), packed, BINARY, {"PEER_BINARY": "1"}),
    "mosec_msgpack_batch": Peer(
        "mosec", script("mosec"), packed, BINARY, {"PEER_BINARY": "1", "PEER_BATCH": "8"}
    ),
    "mlserver": Peer("mlserver", script("mlserver"), v2, FORWARD),
    "mlserver_batch": Peer("mlserver", script("mlserver"), v2, ("small",), BATCH),
    "litserve": Peer("litserve", script("litserve"), plain, FORWARD),
    "litserve_batch": Peer("litserve", script("litserve"), plain, ("small",), BATCH),
    "bentoml": Peer(
        "bentoml",
        ["bentoml", "serve", "srv_bentoml:Model", "--host", "127.0.0.1", "--port", "{port}"],
        plain,
        FORWARD,
        {"BENTOML_HOME": "bentoml_home"},
    ),
    "kserve": Peer("kserve", script("kserve"), v2, (*FORWARD, *BINARY)),
    "kserve_v1": Peer(
        "kserve", script("kserve"), functools.partial(plain, path="/v1/models/m:predict"), FORWARD
    ),
    "hand_ort": Peer("hand_ort", script("hand_ort"), plain, FORWARD),
    "hand_torch": Peer("hand_torch", script("hand_torch"), plain, (*FORWARD, "grad", "train")),
    "hand_torch_durable": Peer(
        "hand_torch", script("hand_torch"), plain, ("medium", "train"), {"PEER_DURABLE": "1"}
    ),
    "tesseract": Peer(
        "tesseract",
        ["tesseract-runtime", "serve", "--host", "127.0.0.1", "--port", "{port}"],
        tesseract,
        ("grad", "grad_binary"),
        {"TESSERACT_API_PATH": "{servers}/srv_tesseract.py"},
    ),
}

# ---------------------------------------------------------------- servers

SERVER_ENV = {
    "ORT_DISABLE_TELEMETRY": "1",
    "BENTOML_DO_NOT_TRACK": "true",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PYTHONPATH": str(SERVERS),
}


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    folder: Path  # its working directory, with its output in `log`
    ready_s: float = 0.0

    def __post_init__(self):
        self.seen = {psutil.Process(self.process.pid)}

    def tree(self):
        """Its live processes: every descendant seen so far, so that orphans count too."""
        found = []
        for p in list(self.seen):
            with contextlib.suppress(psutil.Error):
                self.seen.update(p.children(recursive=True))
        for p in self.seen:
            with contextlib.suppress(psutil.Error):
                if p.is_running() and p.status() != psutil.STATUS_ZOMBIE:
                    found.append(p)
        return sorted(found, key=lambda p: p.pid)

    def total(self, read):
        n = 0
        for p in self.tree():
            with contextlib.suppress(psutil.Error):
                n += read(p)
        return n

    def cpu_s(self):
        return self.total(lambda p: sum(p.cpu_times()[:2]))

    def memory_mb(self):
        """Resident memory of the tree, each shared page split among its users (PSS)."""
        return round(self.total(lambda p: p.memory_full_info().pss) / 2**20)

    def settle(self):
        """Wait, 3 s at most, for requests left over from the last run to drain."""
        for _ in range(30):
            before = self.cpu_s()
            time.sleep(0.1)
            if self.cpu_s() - before < 0.035:
                return


def local(url):
    parts = urlsplit(url)
    if parts.hostname not in ("127.0.0.1", "localhost", "::1"):
        raise ValueError(f"load goes to this machine's loopback only, not {url}")
    return parts


def post(url, body, headers=JSON, timeout=30, method="POST"):
    """Return (status, body, headers)."""
    u = local(url)
    with contextlib.closing(http.client.HTTPConnection(u.hostname, u.port, timeout=timeout)) as c:
        with contextlib.suppress(
            BrokenPipeError, ConnectionResetError
        ):  # a refusal may come before the body is sent
            c.request(method, u.path + (f"?{u.query}" if u.query else ""), body, headers)
        r = c.getresponse()
        return r.status, r.read(), r.headers


def free_port():
    with socket.socket() as s:
        s.bind(("127.0.0.1", 0))
        return s.getsockname()[1]


def start(peer, workload, timeout=30):
    """Start a Peer on the server core, and wait until it answers a real request."""
    model, port = WORKLOADS[workload].model, free_port()
    stem = model_files(model)
    probe = peer.format(next(w for w in (*peer.workloads, workload) if WORKLOADS[w].model == model))

    def fill(text):
        return text.format(port=port, model=stem, servers=SERVERS)

    bin_dir, folder = HOME / peer.venv / "bin", Path(tempfile.mkdtemp(prefix="run-", dir=HOME))
    env = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    env.setdefault("PEER_ENGINE", ENGINE)
    env.update(
        SERVER_ENV,
        PEER_PORT=str(port),
        PEER_PORT2=str(free_port()),
        PEER_MODEL=str(stem),
        PATH=f"{bin_dir}:{env['PATH']}",
    )
    env.update({k: fill(v) for k, v in peer.env.items()})
    argv = ["taskset", "-c", SERVER_CORE, str(bin_dir / peer.argv[0]), *map(fill, peer.argv[1:])]
    began = time.perf_counter()
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            argv,
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    server, last = Server(process, f"http://127.0.0.1:{port}", folder), None
    try:
        while True:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if peer.prepare:
                    peer.prepare(server.url, model)
                last = post(server.url + probe.path, probe.body, probe.headers, timeout)
                if last[0] == 200:
                    break
            if process.poll() is not None or time.perf_counter() - began > timeout:
                raise RuntimeError(
                    f"not ready: {last and last[:2]}\n{(folder / 'log').read_text()[-2500:]}"
                )
            time.sleep(0.01)
        server.ready_s = time.perf_counter() - began
        for p in server.tree():
            for c in p.net_connections():
                if c.status == psutil.CONN_LISTEN and c.laddr.ip not in (
                    "127.0.0.1",
                    "::1",
                    "::ffff:127.0.0.1",
                ):
                    raise RuntimeError(f"listens beyond loopback: {c.laddr}")
            if any(os.sched_getaffinity(t.id) != {int(SERVER_CORE)} for t in p.threads()):
                raise RuntimeError(f"a thread of {p.pid} left the server core")
    except BaseException:
        stop(server)
        raise
    return server


def stop(server):
    """End the server's own processes, by pid."""
    server.tree()
    server.process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.process.wait(5)
    for p in server.tree():
        with contextlib.suppress(psutil.Error):
            p.send_signal(signal.SIGKILL)
    server.process.wait()
    shutil.rmtree(server.folder, ignore_errors=True)


@contextlib.contextmanager
def running(peer, workload):
    server = start(peer, workload)
    try:
        yield server
    finally:
        stop(server)


# ---------------------------------------------------------------- measuring


def verify(url, call, workload):
    """Check the answer against numpy. For train, the model must not have been trained yet."""
    for want in expected(workload):
        status, body, headers = post(url + call.path, call.body, call.headers)
        if status != 200:
            raise RuntimeError(f"{workload}: {status} {body[:300]}")
        if call.decode:
            got = call.decode(body, headers)
            for name, a in want.items():
                assert np.shape(got[name]) == np.shape(a), name
                np.testing.assert_allclose(got[name], a, rtol=1e-3, atol=1e-4, err_msg=name)


def run_wrk(url, body, headers=JSON, connections=1, seconds=3, cores=(LOAD_CORE,)):
    """One wrk run on the load core, POSTing body to a loopback URL."""
    local(url)
    with tempfile.NamedTemporaryFile() as f:
        f.write(body)
        f.flush()
        flags = [x for k, v in headers.items() for x in ("-H", f"{k}: {v}")]
        out = subprocess.run(
            [
                "taskset",
                "-c",
                ",".join(map(str, cores)),
                "wrk",
                "-t1",
                f"-c{connections}",
                f"-d{seconds}s",
                "--timeout",
                "10s",
                "-s",
                HERE / "post.lua",
                *flags,
                url,
                "--",
                f.name,
            ],
            capture_output=True,
            text=True,
            check=True,
            timeout=seconds + 20,
        ).stdout
    r = json.loads(out.splitlines()[-1])
    return {**r, "rps": r["requests"] / r["seconds"]}


def measure(server, call, connections, runs=3, seconds=3):
    """Warm up for 1 s, then take medians. other_cpu is the most cores that strangers used."""

    def others():
        t = psutil.cpu_times()
        return (
            t.user + t.nice + t.system + t.softirq + t.steal - server.cpu_s() - sum(os.times()[:4])
        )

    url, results = server.url + call.path, []
    run_wrk(url, call.body, call.headers, connections, 1)
    for _ in range(runs):
        server.settle()
        before = others()
        r = run_wrk(url, call.body, call.headers, connections, seconds)
        results.append({**r, "other_cpu": (others() - before) / r["seconds"]})
    server.settle()
    return {
        **{
            k: round(statistics.median(r[k] for r in results), 3)
            for k in ("rps", "p50_ms", "p99_ms")
        },
        **{k: sum(r[k] for r in results) for k in ("non2xx", "socket_errors")},
        "runs_rps": [round(r["rps"], 1) for r in results],
        "other_cpu": round(max(r["other_cpu"] for r in results), 2),
    }


def venv_mb(peer):
    return int(subprocess.check_output(["du", "-sml", HOME / peer.venv]).split()[0])


def bench(name, workloads=None, runs=3, seconds=3):
    """Yield a result a workload, with a fresh server a model. runs=0 only verifies."""
    peer = PEERS[name]
    for model in MODELS:
        todo = [
            w
            for w in peer.workloads
            if WORKLOADS[w].model == model and (not workloads or w in workloads)
        ]
        if not todo:
            continue
        with running(peer, todo[0]) as server:
            about = {
                "ready_s": round(server.ready_s, 2),
                "idle_mb": server.memory_mb(),
                "venv_mb": venv_mb(peer),
            }
            for w in todo:
                call = peer.format(w)
                verify(server.url, call, w)
                timed = (
                    measure(server, call, WORKLOADS[w].connections, runs, seconds) if runs else {}
                )
                yield {
                    "peer": name,
                    "workload": w,
                    **timed,
                    **about,
                    "loaded_mb": server.memory_mb(),
                    "body_bytes": len(call.body),
                }
