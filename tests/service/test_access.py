import subprocess

import pytest

from gradwire_service.settings import usable_cores
from tests.servers import COMMAND, ENVIRONMENT, serving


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
        assert server.client.get("/healthz").status_code == 200
        assert server.client.get("/v1/info").status_code == 401
        for header, status in [("Bearer hus", 401), ("Basic hush", 401), ("Bearer hush", 200)]:
            server.client.headers["Authorization"] = header
            assert server.compute("1").status_code == status
        assert "hush" not in server.log() + server.client.get("/v1/info").text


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
