"""Each default limit is met quickly, by a server whose memory is capped."""

import gzip
import io
import json
import re
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from gradwire_service.settings import usable_memory
from tests.servers import COMMAND, serving
from tests.service.networks import counter
from tests.service.test_pool import products

MEGABYTE = b" " * 2**20


def peak_bytes(process):
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10
    )


@pytest.fixture(scope="module")
def capped():
    with serving(command=["prlimit", "--data=1000000000", *COMMAND]) as server:
        server.put("models/m", **counter())
        yield server


def program(text, **inputs):
    return {"json": {"program": text, "inputs": inputs}}


def zip_that_declares(size):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", b"")
        archive.infolist()[0].file_size = size
    return file.getvalue()


CASES = {
    "a 200 MB body": lambda: ("POST", "compute", {"content": MEGABYTE * 200}, "max_body_bytes"),
    "a chunked one": lambda: (
        "POST",
        "compute",
        {"content": iter([MEGABYTE] * 200)},
        "max_body_bytes",
    ),
    "a compressed one": lambda: (
        "POST",
        "compute",
        {"content": gzip.compress(MEGABYTE * 200, 1), "headers": {"Content-Encoding": "gzip"}},
        "max_body_bytes",
    ),
    "a zip of 3 GB": lambda: (
        "PUT",
        "datasets/d",
        {"content": zip_that_declares(3 * 10**9)},
        "max_upload_bytes",
    ),
    "deep JSON": lambda: ("POST", "compute", {"content": b"[" * 10**6}, "max_json_depth"),
    "high rank": lambda: (
        "POST",
        "compute",
        program("x", x={"shape": [1] * 17, "data": [1]}),
        "max_rank",
    ),
    "long text": lambda: ("POST", "compute", program("x" + "+x" * 500_000), "max_program_bytes"),
    "a huge graph": lambda: (
        "POST",
        "compute",
        program("grad(" * 30 + "tanh" + ")" * 30 + "(1.0)"),
        "max_graph_nodes",
    ),
    "a huge result": lambda: (
        "POST",
        "compute",
        program("zeros([100000, 100000])"),
        "max_reply_bytes",
    ),
    "a huge Jacobian": lambda: (
        "POST",
        "compute",
        program("max(jacobian(cumsum)(zeros(100000)))"),
        "max_memory_bytes",
    ),
    "a huge gradcheck": lambda: (
        "POST",
        "gradcheck",
        {"json": {"program": "exp(x)", "inputs": {"x": [1] * 30_000}, "wrt": ["x"]}},
        "max_memory_bytes",
    ),
    "endless arithmetic": lambda: ("POST", "compute", program(products(11)), "max_flops"),
    "a huge prediction": lambda: (
        "POST",
        "models/m/predict",
        program("y[:, None] + zeros(100000)", x=[1] * 10_000),
        "max_reply_bytes",
    ),
    "a huge model": lambda: ("PUT", "models/big", {"json": counter(10**10)}, "max_memory_bytes"),
    "a huge step": lambda: (
        "POST",
        "models/m/train",
        {"json": {"data": {"x": [1]}, "loss": "sum(cumsum(exp(w + arange(10 ** 10))))"}},
        "max_memory_bytes",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_refusal_is_quick_and_takes_little_memory(capped, case):
    method, path, request, setting = CASES[case]()
    (worker,) = capped.workers()
    before = worker.cpu_times().user  # A virtual machine's page faults can swamp the system time.
    assert setting in capped.send(method, path, 413, **request)["detail"]
    assert worker.cpu_times().user - before < 4
    assert peak_bytes(worker) < 400e6


def test_a_huge_shape_takes_no_memory(capped):
    capped.send("POST", "compute", 422, **program("x", x={"shape": [2**31, 2**31], "data": [1]}))


def call(server, text):
    began = time.monotonic()
    reply = httpx.post(
        f"{server.url}/v1/compute", json={"program": text}, timeout=100, verify=False
    )
    return reply.status_code, time.monotonic() - began


def test_one_budget_holds_across_requests_and_workers():
    needs_160_megabytes = "a = exp(arange(10 ** 7, 'float32') * 0)\nmax(a * a[::-1] + cos(a))"
    flags = (
        "--workers",
        2,
        "--compile",
        "never",
        "--max-total-bytes",
        300 * 10**6,
        "--max-wait-seconds",
        60,
    )
    with serving(*flags) as server, ThreadPoolExecutor(8) as pool:
        idle = {worker: worker.memory_info().rss for worker in server.workers()}
        replies = [pool.submit(call, server, needs_160_megabytes) for _ in range(8)]
        most = 0
        while not all(reply.done() for reply in replies):
            most = max(most, sum(worker.memory_info().rss - rss for worker, rss in idle.items()))
            time.sleep(0.005)
        assert [reply.result()[0] for reply in replies] == [200] * 8
        assert 80e6 < most < 300e6  # All at once, they would take a gigabyte.
        refusal = server.compute(needs_160_megabytes.replace("10 ** 7", "3 * 10 ** 7"))
        assert (refusal.status_code, "max_total_bytes" in refusal.text) == (413, True)
        assert server.metrics()["gradwire_reserved_work_bytes",] == 0


def test_the_budget_follows_the_containers_limit(tmp_path):
    installed = usable_memory(tmp_path)
    for text, size in [("1000000\n", 10**6), ("max\n", installed)]:
        (tmp_path / "memory.max").write_text(text)
        assert usable_memory(tmp_path) == size


def test_under_overload_a_request_starts_soon_or_is_refused():
    with serving("--max-wait-seconds", 0.5) as server, ThreadPoolExecutor(60) as pool:
        server.compute(products(1))
        replies = list(pool.map(call, [server] * 60, [products(1)] * 60))
    statuses = [status for status, _ in replies]
    assert set(statuses) == {200, 429}
    assert statuses.count(200) < 30  # The others would each have waited behind all of them.


def test_connections_past_the_limit_are_refused():
    with serving("--max-connections", 1) as server:
        server.client.get("/healthz")
        reply = httpx.get(f"{server.url}/healthz", timeout=30, verify=False)
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert json.loads(reply.content)["code"] == "queue_full"


@pytest.mark.parametrize("text", ["2 * x", "x @ ones([3])", "take(x, [9999999])"])
def test_a_large_body_is_freed_once_it_is_answered(text):
    body = json.dumps({"program": text, "inputs": {"x": [0.1234567] * 400_000}})
    with serving() as server:
        (worker,), sizes = server.workers(), []
        for _ in range(30):
            assert server.client.post("/v1/compute", content=body).status_code in (200, 422)
            sizes.append(worker.memory_info().rss)
        assert sizes[-1] < sizes[9] + 8 * len(body)
