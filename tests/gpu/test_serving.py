"""A server on the GPU backend: its start, its pool, and models that move between backends."""

import importlib.util
import subprocess

import numpy as np
import pytest

from tests.gpu.cards import gpu_environment, stand_in_environment
from tests.servers import COMMAND, ENVIRONMENT, has_ended, serving, wait_for
from tests.service.networks import COUNT, DATA, NETWORK, counter

pytestmark = pytest.mark.gpu


def refusal(folder, *flags, **environment):
    ended = subprocess.run(
        [*COMMAND, "--backend", "gpu", "--port", "0", *flags],
        env=ENVIRONMENT | environment,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    return line


def test_without_cupy_the_server_stops(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['cupy'] = None")
    path = ":".join([str(tmp_path), *filter(None, [ENVIRONMENT.get("PYTHONPATH")])])
    assert "needs CuPy" in refusal(tmp_path, PYTHONPATH=path)


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_without_a_card_the_server_stops(tmp_path):
    assert "no NVIDIA driver and card" in refusal(tmp_path, CUDA_VISIBLE_DEVICES="")


def test_every_device_must_be_there_and_have_a_worker(tmp_path):
    environment = stand_in_environment()
    assert refusal(tmp_path, "--devices", "0,7", **environment).startswith("gradwire: device 7: ")
    assert "a worker each" in refusal(tmp_path, "--devices", "0,1", "--workers", "1")


def test_a_worker_that_loses_its_context_is_replaced_on_the_same_device(tmp_path):
    def devices():
        return {one: one.environ()["CUDA_VISIBLE_DEVICES"] for one in server.workers()}

    failure = tmp_path / "failure"
    environment = {
        "STAND_IN_FAILURE": str(failure),
        "GRADWIRE_WORKERS": "",
        **stand_in_environment(),
    }
    flags = ("--backend", "gpu", "--devices", "1,0")
    with serving(*flags, CUDA_VISIBLE_DEVICES="1,0,5", **environment) as server:
        before, info = devices(), server.get("info")
        assert (info["backend"], info["workers"], sorted(before.values())) == ("gpu", 2, ["0", "1"])
        assert info["device"] in ("Stand-in 0, 8 GiB", "Stand-in 1, 8 GiB")
        request = {"program": "y = x * 2", "inputs": {"x": [1, 2]}}
        server.post("compute", **request)
        failure.touch()
        assert server.post("compute", 503, **request)["code"] == "device_unavailable"
        wait_for(lambda: any(map(has_ended, before)) and len(devices()) == 2)
        assert sorted(devices().values()) == ["0", "1"]
        assert server.post("compute", **request)["outputs"]["y"]["data"] == [2, 4]


def test_a_job_outlives_a_lost_context(tmp_path):
    failure = tmp_path / "failure"
    with serving(
        "--backend", "gpu", STAND_IN_FAILURE=str(failure), **stand_in_environment()
    ) as server:
        server.put("models/m", **counter())
        job = server.post("models/m/train", **COUNT, epochs=3000, background=True)["job"]
        wait_for(lambda: server.get(f"jobs/{job}")["steps"])
        failure.touch()
        assert server.finished(job)["state"] == "succeeded"
        assert server.weights("m")["w"].tolist() == [3000]
        assert "the GPU has failed" in server.log()


def test_a_model_serves_and_goes_on_training_on_the_other_backend(tmp_path):
    run = {"data": DATA, "optimizer": "adam", "epochs": 2, "batch_size": 25, "validation": 0.5}
    with serving() as server:
        server.put("models/m", **NETWORK)
        expected = []
        for _ in range(3):
            before = server.post("models/m/predict", inputs={"x": DATA["x"][:2]})
            history = server.post("models/m/train", **run)["history"]
            expected.append((before["outputs"]["logits"]["data"], history, server.weights("m")))
    for turn, (logits, history, weights) in enumerate(expected):
        with serving("--data-dir", tmp_path, **(gpu_environment() if turn == 1 else {})) as server:
            if not turn:
                server.put("models/m", **NETWORK)
            reply = server.post("models/m/predict", inputs={"x": DATA["x"][:2]})
            assert reply["outputs"]["logits"]["data"] == pytest.approx(logits, rel=1e-9)
            found = server.post("models/m/train", **run)["history"][-1]
            assert found["validation_loss"] == pytest.approx(
                history[-1]["validation_loss"], rel=1e-9
            )
            for name, x in server.weights("m").items():
                np.testing.assert_allclose(x, weights[name], rtol=1e-9)
