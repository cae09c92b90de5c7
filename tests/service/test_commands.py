"""`gradwire push`, `train`, `predict` and `models`, against a server that has a key."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.servers import COMMAND, ENVIRONMENT, serving, wait_for

CHURN = Path(__file__).parents[2] / "examples/churn.csv"
RECORD = {"Contract": "Monthly", "Tenure": 2, "Monthly Charges": 99, "Paperless": True}


@pytest.fixture(scope="module")
def server():
    with serving("--api-key", "a-key") as running:
        running.client.headers["Authorization"] = "Bearer a-key"
        yield running


def started(server, *arguments):
    variables = ENVIRONMENT | {"GRADWIRE_URL": server.url, "GRADWIRE_API_KEY": "a-key"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
    command = ["env", "--default-signal=INT", COMMAND[0], *map(str, arguments)]
    return subprocess.Popen(command, env=variables, text=True, **pipes)


def gradwire(server, *arguments, status=0, stdin=""):
    process = started(server, *arguments)
    out, err = process.communicate(stdin, 100)
    assert process.returncode == status and "Traceback" not in err, err
    return out, err


def test_from_a_csv_to_a_prediction(server):
    out, _ = gradwire(server, "push", CHURN, "--target", "Churn")
    assert "400 rows" in out and "'customerID' looks like an id" in out
    out, bar = gradwire(server, "train", "churn", "--validation", 0.2, "--learning-rate", 0.01)
    assert "200/200" in bar and "version 2" in out and "accuracy" in out
    out, _ = gradwire(
        server, "predict", "churn", "-", "--sensitivities", stdin=json.dumps([RECORD])
    )
    assert json.loads(out) == server.post(
        "models/churn/predict", records=[RECORD], sensitivities=True
    )
    assert json.loads(out)["predictions"][0]["value"] == "Yes"
    assert gradwire(server, "models", "churn")[0].split("\n")[1].split()[:2] == ["2", "default"]
    assert json.loads(gradwire(server, "models", "--json")[0])["models"][0]["name"] == "churn"


def test_a_model_and_tensors_are_pushed_and_ctrl_c_cancels(server, tmp_path):
    model = {"program": "f = w * x", "inputs": {"x": {"shape": [-1]}}, "parameters": {"w": 2}}
    (tmp_path / "my line.json").write_text(json.dumps(model))
    np.savez(tmp_path / "points.npz", x=np.ones(9999), y=np.ones(9999))
    gradwire(server, "push", tmp_path / "my line.json")
    gradwire(server, "push", tmp_path / "points.npz", "--name", "my-line")
    out, _ = gradwire(server, "predict", "my-line", '{"inputs": {"x": [3]}}')
    assert json.loads(out)["outputs"]["f"]["data"] == [6]
    assert (
        "diverged" in gradwire(server, "train", "my-line", "--loss", "mean(log(-f))", status=1)[1]
    )
    endless = ("--loss", "mean(square(f - y))", "--epochs", 10**6, "--batch-size", 1)
    process = started(server, "train", "my-line", *endless)
    wait_for(lambda: server.get("jobs")["jobs"][0]["steps"])
    process.send_signal(signal.SIGINT)
    assert "cancelled" in process.communicate(timeout=30)[1]
    assert server.get("jobs")["jobs"][0]["state"] == "cancelled"


def test_an_onnx_file_is_pushed_with_its_external_data(server, tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 19]> g (float[n, 2] x) => (float[n, 1] y)'
        "{ y = MatMul(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([[2], [3]]), "w"))
    onnx.save(model, tmp_path / "whole.onnx")
    (tmp_path / "data").mkdir()
    apart = {"save_as_external_data": True, "location": "data/w.bin", "size_threshold": 0}
    onnx.save(model, tmp_path / "apart.onnx", **apart)
    for name in ("whole", "apart"):
        gradwire(server, "push", tmp_path / f"{name}.onnx")
        reply = server.post(f"models/{name}/predict", inputs={"x": [[1, 10]]})
        assert reply["outputs"]["y"]["data"] == [32]
    stray = (tmp_path / "apart.onnx").read_bytes().replace(b"data/w.bin", b"../xxw.bin")
    (tmp_path / "stray.onnx").write_bytes(stray)
    assert "outside its folder" in gradwire(server, "push", tmp_path / "stray.onnx", status=1)[1]


def test_failures_are_one_line(server, tmp_path):
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        for arguments, mention in [
            (("models", "--url", f"127.0.0.1:{unlistened.getsockname()[1]}"), "gradwire serve"),
            (("models", "--api-key", "wrong"), "GRADWIRE_API_KEY"),
            (("push", CHURN, "--api-key", "wrong"), "GRADWIRE_API_KEY"),
            (("push", tmp_path / "none.csv"), "No such file"),
            (("push", CHURN, "--name", ".."), "cannot be a name"),
            (("predict", "none", "[{"), "not JSON"),
        ]:
            (line,) = gradwire(server, *arguments, status=1)[1].splitlines()
            assert mention in line


def test_the_supervisor_imports_nothing_large():
    script = "import sys, gradwire_service.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "httpx", "tqdm", "duckdb"} & set(loaded)
