"""The supervisor, its workers and their queues, as real processes."""

import contextlib
import http.client
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.servers import has_ended, serving, wait_for


def products(doublings, size=2048):
    """A program of 2 ** doublings matrix products, which needs little memory and gives 1."""
    lines = [
        f"f0 = lambda a: a @ a / {size}",
        *(f"f{n + 1} = lambda a: f{n}(f{n}(a))" for n in range(doublings)),
    ]
    return "\n".join([*lines, f"max(f{doublings}(ones([{size}, {size}])))"])


ENDLESS = products(9)  # Half a minute, at the least.


def is_busy(worker):
    return worker.cpu_percent(0.3) > 15


def test_a_long_request_holds_up_no_other_and_stops_at_its_deadline():
    with serving("--max-seconds", 4) as server, ThreadPoolExecutor() as pool:
        long = pool.submit(server.compute, ENDLESS)
        (worker,) = server.workers()
        wait_for(lambda: server.plans()["compiled"] and is_busy(worker))
        assert server.client.get("/healthz").status_code == 200
        assert server.compute("2 * x", inputs={"x": 1}).status_code == 200
        assert not long.done()
        assert (long.result().status_code, "max_seconds" in long.result().text) == (504, True)
        wait_for(lambda: not is_busy(worker), 5)


def test_a_full_queue_refuses_and_frees_up_when_its_callers_go():
    with serving("--max-queue", 2) as server:
        with contextlib.ExitStack() as callers:
            for _ in range(2):
                caller = http.client.HTTPConnection(server.url.removeprefix("http://"))
                callers.callback(caller.close)
                caller.request("POST", "/v1/compute", json.dumps({"program": ENDLESS}))
            wait_for(lambda: server.plans()["compiled"])
            refusal = server.compute("1")
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        wait_for(lambda: server.compute("1").status_code == 200, 10)


def test_connections_are_spread_evenly():
    with serving("--workers", 2) as server, contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(httpx.Client(verify=False, trust_env=False)).get(
                server.url + "/healthz"
            )
        counts = [len(worker.net_connections("tcp")) for worker in server.workers()]
        assert sum(counts) == 20
        assert max(counts) <= 11


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_failed_worker_is_replaced(fault):
    with serving() as server:
        (worker,) = server.workers()
        worker.send_signal(fault)
        wait_for(lambda: "replacing" in server.log())
        assert server.compute("1").status_code == 200
        assert has_ended(worker)


def test_a_killed_compiler_is_replaced():
    with serving("--compile", "always") as server:
        server.compute("x + 1", inputs={"x": 1})
        (compiler,) = server.workers()[0].children()
        compiler.kill()
        wait_for(lambda: has_ended(compiler))
        time.sleep(0.2)
        assert server.compute("x + 2", inputs={"x": 1}).status_code == 200
        assert server.plans()["compiled"] == 2


def test_nothing_outlives_the_supervisor():
    with serving("--compile", "always") as server:
        server.compute("1")
        descendants = server.process.children(recursive=True)
        assert len(descendants) == 2
        server.process.kill()
        wait_for(lambda: all(map(has_ended, descendants)), 10)
        server.process.wait()


def test_sigterm_lets_a_request_finish():
    with serving() as server, ThreadPoolExecutor() as pool:
        long = pool.submit(server.compute, products(4))
        wait_for(lambda: server.plans()["compiled"])
        server.process.terminate()
        assert long.result().json()["outputs"]["result"]["data"] == [1]
        assert server.process.wait(30) == 0
        assert "traceback" not in server.log().lower()
