"""The supervisor, its workers and their queues, as real processes."""

import contextlib
import http.client
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from gradwire.cores import usable_cores
from tests.servers import serving, wait_for


def products(doublings, size=2048):
    """A program of 2 ** doublings matrix products, which needs little memory and gives 1."""
    lines = [
        f"f0 = lambda a: a @ a / {size}",
        *(f"f{n + 1} = lambda a: f{n}(f{n}(a))" for n in range(doublings)),
    ]
    return "\n".join([*lines, f"max(f{doublings}(ones([{size}, {size}])))"])


ENDLESS = products(6, 4096)  # Half a minute, at the least.


def is_busy(worker):
    return worker.cpu_percent(0.3) > 15


def test_a_long_request_holds_up_no_other_and_stops_at_its_deadline():
    with serving("--max-seconds", 8) as server, ThreadPoolExecutor() as pool:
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


def shares_of_time(worker, work):
    """Give each thread's part of the processor time that the worker spends on `work`."""

    def spent():
        return Counter({one.id: one.user_time for one in worker.threads()})

    before = spent()
    work()
    used = spent() - before
    return sorted((seconds / used.total() for seconds in used.values()), reverse=True)


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize(("workers", "other_is_busy"), [(1, False), (2, False), (2, True)])
def test_a_large_call_uses_only_the_cores_of_idle_workers(workers, other_is_busy):
    with serving("--workers", workers) as server, contextlib.ExitStack() as stack:
        assert server.compute(products(2)).status_code == 200
        worker = next(one for one in server.workers() if one.net_connections("tcp"))
        if other_is_busy:
            (other,) = set(server.workers()) - {worker}
            caller = http.client.HTTPConnection(server.url.removeprefix("http://"))
            stack.callback(caller.close)
            caller.request("POST", "/v1/compute", json.dumps({"program": ENDLESS}))
            wait_for(lambda: is_busy(other))
        shares = shares_of_time(worker, lambda: server.compute(products(2)).raise_for_status())
        assert (shares[0] < 0.9) == (workers == 2 and not other_is_busy)


def test_sigterm_lets_a_request_finish():
    with serving() as server, ThreadPoolExecutor() as pool:
        long = pool.submit(server.compute, products(4))
        wait_for(lambda: server.plans()["compiled"])
        server.process.terminate()
        assert long.result().json()["outputs"]["result"]["data"] == [1]
        assert server.process.wait(30) == 0
        assert "traceback" not in server.log().lower()
