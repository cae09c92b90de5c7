"""Processes that die or hang, a full disk, a drain, and a restore."""

import contextlib
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.servers import COMMAND, has_ended, serving, wait_for
from tests.service.networks import COUNT, counter, npz
from tests.soak import soak

each_fault = pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"]
)


@each_fault
def test_a_failed_worker_is_replaced_and_readiness_says_so(fault):
    with serving() as server:
        (worker,) = server.workers()
        worker.send_signal(fault)
        if fault == signal.SIGSTOP:
            time.sleep(1.5)
            assert server.client.get("/readyz").status_code == 503
        wait_for(lambda: "replacing" in server.log(), 15)
        wait_for(lambda: server.client.get("/readyz").is_success)
        assert server.compute("1").status_code == 200
        assert has_ended(worker)


@each_fault
def test_a_failed_compiler_is_replaced(fault):
    with serving("--compile", "always") as server:
        server.compute("x + 1", inputs={"x": 1})
        (compiler,) = server.workers()[0].children()
        compiler.send_signal(fault)
        assert server.compute("x + 2", inputs={"x": 1}).status_code == 200
        assert server.plans()["compiled"] == 2
        assert has_ended(compiler)


@each_fault
def test_a_failed_job_process_is_replaced_and_the_job_ends_once(fault):
    with serving() as server:
        server.put("models/c", **counter(300_000))
        job = server.post("models/c/train", **COUNT, epochs=6000, background=True)["job"]
        wait_for(lambda: server.get(f"jobs/{job}")["steps"])
        (trainer,) = set(server.process.children()) - set(server.workers())
        trainer.send_signal(fault)
        assert server.finished(job, 120)["version"] == 2
        assert has_ended(trainer)
        assert server.weights("c")["w"][0] == 6000
        assert len(server.get("models/c/versions")["versions"]) == 2


def test_nothing_outlives_the_supervisor():
    with serving("--compile", "always") as server:
        server.put("models/c", **counter())
        job = server.post("models/c/train", **COUNT, epochs=10**6, background=True)["job"]
        wait_for(lambda: server.get(f"jobs/{job}")["steps"])
        descendants = server.process.children(recursive=True)
        assert len(descendants) == 3
        server.process.kill()
        wait_for(lambda: all(map(has_ended, descendants)), 10)
        server.process.wait()


def test_sigterm_under_load_loses_no_request():
    """The only failure that a caller may see is a port that has closed."""
    with serving("--workers", 2) as server, ThreadPoolExecutor(6) as pool:
        server.put("models/c", **counter())

        def keep_calling(path, fields):
            answered = 0
            with (
                httpx.Client(base_url=server.url, timeout=60, verify=False) as client,
                contextlib.suppress(httpx.ConnectError),
            ):
                while True:
                    client.post(f"/v1/models/c/{path}", json=fields).raise_for_status()
                    answered += 1
            return answered

        calls = [("predict", {"inputs": {"x": [0]}})] * 4 + [("train", COUNT)] * 2
        callers = [pool.submit(keep_calling, *call) for call in calls]
        wait_for(lambda: server.get("models/c")["version"] > 20)
        server.process.terminate()
        assert all(caller.result() for caller in callers)
        assert server.process.wait(30) == 0


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_stores_nothing_partial_and_leaves_serving_alone(small_disk):
    def served():
        reply = server.post("models/c/predict", inputs={"x": [0]})
        return reply["version"], reply["outputs"]["y"]["data"][0]

    with serving("--data-dir", small_disk) as server:
        server.put("models/c", **counter(2**20))
        assert [
            server.client.post("/v1/models/c/train", json=COUNT).status_code for _ in range(4)
        ] == [200, 200, 507, 507]
        server.send("PUT", "datasets/d", 507, content=npz(x=np.zeros(2**21)))
        server.put("models/other", 507, **counter(2**20))
        job = server.post("models/c/train", **COUNT, background=True)["job"]
        assert server.finished(job)["error"]["status"] == 507
        with contextlib.suppress(OSError):  # Something else takes the very last byte.
            (small_disk / "filler").write_bytes(bytes(16 << 20))
        server.post("models/c/train", 507, **COUNT)
        assert served() == (3, 2)
        (small_disk / "filler").unlink()
        assert (len(list(small_disk.glob("blobs/*"))), list(small_disk.glob("scratch/*"))) == (
            3,
            [],
        )
        server.send("DELETE", "models/c/versions/1")
        server.post("models/c/train", **COUNT)
        assert served() == (4, 3)


def test_a_backup_taken_under_load_restores_whole(tmp_path):
    with serving("--data-dir", tmp_path / "live") as server, ThreadPoolExecutor() as pool:
        server.put("models/c", **counter(100_000))
        server.send("PUT", "datasets/d", content=npz(x=np.zeros(3)))
        done = threading.Event()

        def keep_training():
            while not done.is_set():
                server.post("models/c/train", **COUNT, keep_versions=1)

        trainer = pool.submit(keep_training)
        before = wait_for(lambda: (version := server.get("models/c")["version"]) > 5 and version)
        try:
            command = [COMMAND[0], "backup", tmp_path / "copy", "--data-dir", tmp_path / "live"]
            subprocess.run(command, check=True)
        finally:
            done.set()
        trainer.result()
    assert b"not empty" in subprocess.run(command, capture_output=True).stderr
    with serving("--data-dir", tmp_path / "copy") as server:
        stored = [one["version"] for one in server.get("models/c/versions")["versions"]]
        assert max(stored) >= before
        for version in stored:
            assert set(server.weights("c", version=version)["w"]) == {version - 1}
        assert server.post("models/c/train", dataset="d")["version"] == max(stored) + 1


def test_mixed_traffic_outlives_killed_workers():
    counts = soak(seconds=8, kill_every=4).counts
    assert set(counts) >= {"prediction", "new_program", "bad_request", "training_step", "dropped"}
