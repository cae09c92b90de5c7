"""Metrics, logs, and the dashboard that reads them."""

import json
import re
from pathlib import Path

import httpx

from tests.servers import serving, wait_for
from tests.service.networks import COUNT, counter

DASHBOARD = Path(__file__).parents[2] / "deploy/monitoring/dashboard.json"


def test_metrics_are_summed_over_processes_and_outlive_them():
    with serving("--workers", 2, "--compile", "always") as server:
        server.put("models/m", **counter())
        clients = [httpx.Client(base_url=server.url, verify=False) for _ in range(4)]
        for n, client in enumerate(clients * 5):
            client.post("/v1/compute", json={"program": "1"})
            client.get(f"/v1/models/name-{n}")
            client.get(f"/path-{n}")
        assert all(worker.net_connections("tcp") for worker in server.workers())
        server.post("models/m/train", **COUNT, epochs=3)
        server.finished(server.post("models/m/train", **COUNT, epochs=4, background=True)["job"])
        server.workers()[0].kill()
        wait_for(lambda: "replacing" in server.log())
        found = server.metrics()
    counted = {
        key[1:]: value for key, value in found.items() if key[0] == "gradwire_requests_total"
    }
    assert (counted["compute", "200"], counted["get_model", "404"], counted["other", "404"]) == (
        20,
        20,
        20,
    )
    assert found["gradwire_request_seconds_bucket", "+Inf", "compute"] == 20
    assert 0 < found["gradwire_request_seconds_sum", "compute"] < 60
    assert [
        found[f"gradwire_{name}_total",]
        for name in ("training_runs", "training_steps", "worker_restarts")
    ] == [2, 7, 1]
    assert found["gradwire_compilations_total",] >= 2
    assert not any(re.search(r"-\d", part) for key in found for part in key)
    assert set(re.findall(r"gradwire_\w+", DASHBOARD.read_text())) <= {key[0] for key in found}


def test_logs_are_json_with_request_ids_and_no_secrets():
    with serving("--log", "requests", GRADWIRE_API_KEY="hush") as server:
        server.client.headers["Authorization"] = "Bearer hush"
        made = server.compute("x", inputs={"x": [123456]}).headers["x-request-id"]
        server.client.headers["X-Request-Id"] = "mine-1"
        assert server.compute("x", inputs={"x": [654321, None]}).headers["x-request-id"] == "mine-1"
        server.client.get('/v1/models/a%0A"b')
        text = server.log()
    entries = {
        (one.get("request_id"), one.get("status")): one
        for one in map(json.loads, text.splitlines())
    }
    assert (
        entries[made, 200]["path"]
        == entries["mine-1", 422]["path"].replace('models/a\n"b', "compute")
        == "/v1/compute"
    )
    assert not re.search("hush|123456|654321", text)
