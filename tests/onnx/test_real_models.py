"""What PyTorch, scikit-learn and Hugging Face really export, beside ONNX Runtime."""

# ruff: noqa: E402  (the skip must come before the imports)

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from gradwire.models import Input, Question, create_model, predict
from gradwire.onnx import export_model, import_model
from tests.servers import array

real = pytest.importorskip("benchmarks.real_models", reason="needs the reference extra")
skl2onnx = pytest.importorskip("skl2onnx")

import torch
from sklearn import (
    datasets,
    decomposition,
    impute,
    linear_model,
    neural_network,
    pipeline,
    preprocessing,
)
from torch import nn


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * abs(expected).max())


def cnn():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, groups=8, padding=1, padding_mode="reflect"), nn.GELU()),
        *(nn.Conv2d(8, 6, 3, stride=2), nn.AvgPool2d(2, padding=1), nn.Flatten()),
        *(nn.Linear(24, 10), nn.BatchNorm1d(10), nn.LayerNorm(10), nn.LogSoftmax(1)),
    )


def zipped(folder):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in folder.iterdir():
            archive.write(path, f"export/{path.name}")
        archive.writestr("__MACOSX/export/._model.onnx", "")
    return content.getvalue()


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(("make", "shape"), [(real.mlp, (784,)), (cnn, (1, 14, 14))])
def test_pytorch_exports_are_served_trained_and_exported(server, tmp_path, make, shape, dynamo):
    module = make()
    path = real.exported(module, shape, tmp_path / "model.onnx", dynamo)
    if dynamo and make is real.mlp:
        refusal = server.send("PUT", "models/net/onnx", 422, content=path.read_bytes())
        assert "model.onnx.data" in refusal["detail"] and "zip" in refusal["detail"]
    stored = server.send("PUT", "models/net/onnx", 201, content=zipped(tmp_path))
    assert not any("running" in name for name in stored["parameters"])
    x, weights = real.images(5, *shape)["x"], real.images(5, 10)["x"]
    x[0] = 1  # A flat picture: every pooling window is a tie.
    reply = server.post("models/net/predict", inputs={"x": x}, wrt=["x"], cotangents={"y": weights})
    close(array(reply["outputs"]["y"]), real.session(path).run(None, {"x": x})[0])
    module(tensor := torch.tensor(x, requires_grad=True)).backward(torch.tensor(weights))
    close(array(reply["gradients"]["x"]), tensor.grad.numpy())

    data, loss = {"x": x, "labels": np.arange(5)}, "mean(softmax_cross_entropy(y, labels))"
    history = server.post("models/net/train", data=data, loss=loss, epochs=5)["history"]
    assert history[-1]["loss"] < history[0]["loss"]
    trained = real.session(server.client.get("/v1/models/net/onnx").content)
    served = server.post("models/net/predict", inputs={"x": x})["outputs"]["y"]
    close(array(served), trained.run(None, {"x": x})[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("steps", "classes"),
    [
        ([preprocessing.StandardScaler(), linear_model.LogisticRegression()], 3),
        ([preprocessing.MinMaxScaler(), linear_model.LogisticRegression()], 2),
        ([impute.SimpleImputer(), preprocessing.RobustScaler(), linear_model.Ridge()], 3),
        ([decomposition.PCA(3), preprocessing.Normalizer(), linear_model.LogisticRegression()], 2),
        (
            [
                preprocessing.StandardScaler(),
                linear_model.SGDClassifier("log_loss", random_state=0),
            ],
            3,
        ),
        ([preprocessing.StandardScaler(), neural_network.MLPClassifier(8, random_state=0)], 3),
        ([preprocessing.StandardScaler(), neural_network.MLPRegressor(hidden_layer_sizes=8)], 3),
    ],
)
def test_scikit_learn_pipelines(steps, classes):
    x, y = datasets.load_iris(return_X_y=True)
    x = x.astype("float32")
    fitted = pipeline.make_pipeline(*steps).fit(x, y % classes * 5)
    content = skl2onnx.to_onnx(fitted, x[:1]).SerializeToString()
    model = import_model(content)
    assert model.parameters and not any("Scaler" in name for name in model.parameters)
    ours = predict(model, {"X": x})["outputs"].values()
    for source in (content, export_model(model)):
        for actual, expected in zip(ours, real.session(source).run(None, {"X": x}), strict=True):
            is_maps = isinstance(expected, list)
            close(
                actual, np.array([list(row.values()) for row in expected]) if is_maps else expected
            )


def test_resnet18(tmp_path):
    path = real.exported(real.resnet18(), (3, 224, 224), tmp_path / "model.onnx")
    inputs = real.images(2, 3, 224, 224)
    close(
        predict(import_model(path), inputs)["outputs"]["y"], real.session(path).run(None, inputs)[0]
    )


def test_minilm_at_several_sizes(server):
    stored = server.send("PUT", "models/minilm/onnx", 201, content=real.minilm().read_bytes())
    assert stored["outputs"]["last_hidden_state"]["shape"] == ["batch_size", "sequence_length", 384]
    assert stored["identifiers"]["embeddings.LayerNorm.bias"] == "embeddings_LayerNorm_bias"
    server.put(
        "models/pooled",
        **{"from": "minilm@1"},
        program="pooled = mean(last_hidden_state, 1) @ w",
        parameters={"w": {"shape": [384, 2], "init": "normal"}},
    )
    peer, head = real.session(real.minilm()), server.weights("pooled")["w"]
    pooled = real.session(server.client.get("/v1/models/pooled/onnx").content)
    for sizes in ((1, 1), (3, 17), (2, 128)):
        (expected,) = peer.run(None, inputs := real.tokens(*sizes))
        close(
            array(
                server.post("models/minilm/predict", inputs=inputs)["outputs"]["last_hidden_state"]
            ),
            expected,
        )
        close(pooled.run(None, inputs)[0], expected.mean(1) @ head)


def test_the_example_trains_a_head_on_minilm(server):
    pytest.importorskip("tokenizers")
    example = Path(__file__).parents[2] / "examples/minilm_head.py"
    printed = subprocess.check_output([sys.executable, example, server.url], text=True)
    assert [line.split()[0] for line in printed.splitlines()[-3:]] == [
        "billing",
        "delivery",
        "login",
    ]


@pytest.mark.parametrize("seed", range(12))
def test_image_ops_match_pytorch_on_random_options(seed):
    rng = np.random.default_rng(seed)
    rank, group = int(rng.integers(1, 4)), int(rng.integers(1, 3))
    kernel, strides, gaps = (rng.integers(1, top, rank).tolist() for top in (5, 4, 3))
    pads, ceil = [int(rng.integers(0, n // 2 + 1)) for n in kernel], bool(seed % 2)
    x = rng.standard_normal((2, 2 * group, *rng.integers(7, 12, rank)))
    w, functions = rng.standard_normal((4, 2, *kernel)), nn.functional
    window = f"{strides}, {pads * 2}"
    peers = {
        f"conv(x, w, None, {window}, {gaps}, {group})": lambda x: getattr(
            functions, f"conv{rank}d"
        )(x, torch.tensor(w), None, strides, pads, gaps, group),
        f"max_pool(x, {kernel}, {window}, ceil_mode={ceil})": lambda x: getattr(
            functions, f"max_pool{rank}d"
        )(x, kernel, strides, pads, 1, ceil),
        f"avg_pool(x, {kernel}, {window}, ceil_mode={ceil})": lambda x: getattr(
            functions, f"avg_pool{rank}d"
        )(x, kernel, strides, pads, ceil, False),
    }
    for program, peer in peers.items():
        y = peer(tensor := torch.tensor(x, requires_grad=True))
        y.backward(y)
        model = create_model(program, {"x": Input(x.shape, x.dtype)}, {"w": w})
        reply = predict(model, {"x": x}, Question(wrt=("x",)), {"result": y.detach().numpy()})
        close(reply["outputs"]["result"], y.detach().numpy())
        close(reply["gradients"]["x"], tensor.grad.numpy())
