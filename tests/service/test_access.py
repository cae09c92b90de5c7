import subprocess

import pytest

from gradwire.cores import usable_cores
from tests.servers import COMMAND, ENVIRONMENT, serving
from tests.service.networks import counter


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "set --api-key"),
        (["--compile", "sometimes"], "--compile: Input should be 'auto', 'always' or 'never'"),
        (["--workers", "0", "--api-key", "hush"], "--workers"),
    ],
)
def test_bad_settings_stop_the_start_with_one_line(flags, message):
    ended = subprocess.run(
        [*COMMAND, *flags], env=ENVIRONMENT, capture_output=True, text=True, timeout=60
    )
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert message in ended.stderr
    assert "hush" not in ended.stderr


def test_a_port_in_use_is_named(server):
    port = server.url.rpartition(":")[2]
    ended = subprocess.run(
        [*COMMAND, "--port", port], env=ENVIRONMENT, capture_output=True, text=True, timeout=60
    )
    assert f"cannot listen on 127.0.0.1 port {port}" in ended.stderr


def test_a_flag_outranks_the_environment():
    with serving("--compile", "never", GRADWIRE_COMPILE="always", GRADWIRE_MAX_QUEUE="7") as server:
        info = server.client.get("/v1/info").json()
    assert (info["compile"], info["limits"]["max_queue"]) == ("never", 7)


def test_a_key_guards_all_but_the_probes():
    with serving(GRADWIRE_API_KEY="hush") as server:
        for path in ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"):
            assert server.client.get(path).status_code == 200
        for path in ("/v1/info", "/v2", "/v2/models/m/ready"):
            assert server.client.get(path).status_code == 401
        for header, status in [("Bearer hus", 401), ("Basic hush", 401), ("Bearer hush", 200)]:
            server.client.headers["Authorization"] = header
            assert server.compute("1").status_code == status
        assert "hush" not in server.log() + server.client.get("/v1/info").text


def test_a_predict_only_key_cannot_change_or_read_the_weights():
    with serving(GRADWIRE_API_KEY="old, new", GRADWIRE_PREDICT_KEY="little") as server:
        asked = {"inputs": {"x": [1]}}
        for key in ("old", "new"):
            server.client.headers["Authorization"] = f"Bearer {key}"
            server.put("models/m", **counter())
            for _ in range(3):
                server.post("models/m/predict", **asked, outputs=["w"])
        server.client.headers["Authorization"] = "Bearer little"
        server.post("models/m/predict", **asked, wrt=["x"])
        assert server.client.get("/metrics").status_code == 200
        for fields in ({"outputs": ["w"]}, {"program": "w"}, {"wrt": ["w"]}):
            server.post("models/m/predict", 403, **asked, **fields)
        for method, path in [
            ("GET", "models/m/weights"),
            ("GET", "models"),
            ("DELETE", "models/m"),
            ("POST", "models/m/train"),
            ("POST", "compute"),
        ]:
            server.send(method, path, 403)


def test_cors_is_off_unless_configured(server):
    asking = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert (
        "access-control-allow-origin"
        not in server.client.options("/v1/compute", headers=asking).headers
    )
    with serving("--cors-origins", "https://app.example", "--api-key", "hush") as opened:
        for origin, allowed in [
            ("https://app.example", "https://app.example"),
            ("https://else.example", None),
        ]:
            preflight = opened.client.options("/v1/compute", headers=asking | {"Origin": origin})
            reply = opened.client.post(
                "/v1/compute",
                json={"program": "1"},
                headers={"Origin": origin, "Authorization": "Bearer hush"},
            )
            assert preflight.is_success == bool(allowed)
            assert [
                one.headers.get("access-control-allow-origin") for one in (preflight, reply)
            ] == [allowed] * 2


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "elsewhere.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
    ],
)
def test_a_keyless_server_refuses_other_origins(server, headers, status):
    reply = server.client.post("/v1/compute", json={"program": "1"}, headers=headers)
    assert reply.status_code == status


def test_workers_follow_the_containers_quota(tmp_path):
    unlimited = usable_cores(tmp_path)
    for text, cores in [("50000 100000\n", 1), ("max 100000\n", unlimited)]:
        (tmp_path / "cpu.max").write_text(text)
        assert usable_cores(tmp_path) == cores
