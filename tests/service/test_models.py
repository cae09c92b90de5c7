"""Storing, predicting, versions and aliases."""

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import softmax

from tests.servers import array, serving
from tests.service.networks import COUNT, DATA, NETWORK, WEIGHTS, counter, logits

X = DATA["x"][:5]


def differences(function, x, step=1e-6):
    """Give the Jacobian, shaped out + in."""
    units = np.eye(x.size).reshape(-1, *x.shape)
    columns = [(function(x + step * u) - function(x - step * u)) / (2 * step) for u in units]
    return np.stack(columns, -1).reshape(np.shape(columns[0]) + x.shape)


def test_storing_describes_the_model(server):
    reply = server.put("models/modèle-1.a", 201, **NETWORK)
    assert (reply["name"], reply["version"]) == ("modèle-1.a", 1)
    assert reply["outputs"] == {"logits": {"dtype": "float64", "shape": [-1, 3]}}
    assert reply["parameters"]["w1"] == {"dtype": "float64", "shape": [4, 5]}
    assert server.get("models/modèle-1.a")["program"] == NETWORK["program"]


def test_initialisers_have_their_spread_and_follow_the_seed(server):
    spreads = {
        "he_normal": 2 / 200,
        "glorot_uniform": 2 / 250,
        "lecun_uniform": 1 / 200,
        "zeros": 0,
    }
    parameters = {name: {"shape": [200, 50], "init": name} for name in spreads}
    for seed in (1, 1, 2):
        server.put(
            "models/drawn",
            program="x",
            inputs={"x": {"shape": []}},
            parameters=parameters,
            seed=seed,
        )
    first, same, other = (server.weights("drawn", version=n) for n in (1, 2, 3))
    assert {name: x.var() for name, x in first.items()} == pytest.approx(spreads, rel=0.05)
    assert (first["he_normal"] == same["he_normal"]).all()
    assert (first["he_normal"] != other["he_normal"]).any()


def test_every_batch_size_runs_on_the_plans_compiled_at_the_start(stores):
    with serving(**stores.environment) as server:
        server.put("models/m", **NETWORK)
        before = server.plans()
        for rows in [*range(1, 70), 255, 256, 257, 1000] * 2:
            x = np.random.default_rng(rows).normal(size=(rows, 4))
            reply = server.post("models/m/predict", inputs={"x": x.tolist()})
            np.testing.assert_allclose(
                array(reply["outputs"]["logits"]), logits(x), rtol=1e-12, atol=1e-14
            )
        assert server.plans() == before
        assert before["compiled"] == before["cached"] > 0


def test_no_rows_give_no_rows(server, model):
    reply = server.post(f"{model}/predict", inputs={"x": X[:0]})
    assert reply["outputs"]["logits"]["shape"] == [0, 3]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("logits - mean(logits, axis=0)", lambda z: z - z.mean(0)),
        ("cumsum(logits)", lambda z: z.cumsum(0)),
        ("logits[::-1]", lambda z: z[::-1]),
        ("logits * sum(ones_like(x))", lambda z: z * 20),
        ("reshape(transpose(logits), [-1, 3])", lambda z: z.T.reshape(-1, 3)),
        ("logits @ transpose(logits) @ logits", lambda z: z @ z.T @ z),
        ("gather(logits, argmax(x, axis=1))", lambda z: z[X.argmax(1)]),
        ("softmax(logits, axis=0)", lambda z: softmax(z, 0)),
    ],
)
def test_rows_that_meet_are_never_split_or_padded(server, model, program, expected):
    reply = server.post(f"{model}/predict", inputs={"x": X}, program=program)
    np.testing.assert_allclose(array(reply["outputs"]["result"]), expected(logits(X)))


def test_gradients_by_inputs_and_parameters(server, model):
    reply = server.post(
        f"{model}/predict", inputs={"x": X}, program="p = softmax(logits)[:, 1]", wrt=["x", "w1"]
    )
    for name, expected in {
        "x": differences(lambda x: softmax(logits(x), 1)[:, 1].sum(), X),
        "w1": differences(
            lambda w: softmax(logits(X, WEIGHTS | {"w1": w}), 1)[:, 1].sum(), WEIGHTS["w1"]
        ),
    }.items():
        np.testing.assert_allclose(array(reply["gradients"][name]), expected, atol=1e-8)


def test_a_wide_output_needs_cotangents(server, model):
    refusal = server.post(f"{model}/predict", 422, inputs={"x": X}, wrt=["x"])
    assert all(way in refusal["detail"] for way in ("cotangents", "jacobian", "program"))
    weights = np.arange(15.0).reshape(5, 3)
    reply = server.post(
        f"{model}/predict", inputs={"x": X}, wrt=["x"], cotangents={"logits": weights}
    )
    expected = differences(lambda x: (logits(x) * weights).sum(), X)
    np.testing.assert_allclose(array(reply["gradients"]["x"]), expected, atol=1e-7)


def test_jacobians_go_row_by_row(server, model):
    reply = server.post(
        f"{model}/predict", inputs={"x": X}, outputs=["logits", "h"], jacobian=["x"]
    )
    for name, function in {
        "logits": logits,
        "h": lambda x: np.tanh(x @ WEIGHTS["w1"] + WEIGHTS["b1"]),
    }.items():
        expected = [differences(function, row) for row in X]
        np.testing.assert_allclose(array(reply["jacobians"][name]["x"]), expected, atol=1e-8)
    mixed = server.post(
        f"{model}/predict", 422, inputs={"x": X}, program="cumsum(logits)", jacobian=["x"]
    )
    assert "row by row" in mixed["detail"]


def test_named_sizes_must_agree_and_integers_follow_the_signature(server):
    inputs = {
        "ids": {"dtype": "int64", "shape": ["batch", "length"]},
        "mask": {"shape": ["batch", "length"]},
    }
    server.put(
        "models/bag",
        program="sum(gather(table, ids) * mask, axis=1)",
        inputs=inputs,
        constants={"table": [1, 10, 100]},
    )
    for ids, mask, expected in [
        ([[0, 2]], [[1, 1]], [101]),
        ([[1], [2], [0]], [[1], [0], [2]], [10, 0, 2]),
    ]:
        reply = server.post("models/bag/predict", inputs={"ids": ids, "mask": mask})
        assert reply["outputs"]["result"]["data"] == expected
    assert (
        "'length'"
        in server.post("models/bag/predict", 422, inputs={"ids": [[0]], "mask": [[1, 1]]})["detail"]
    )
    assert (
        "index 7"
        in server.post("models/bag/predict", 422, inputs={"ids": [[7]], "mask": [[1]]})["detail"]
    )


@pytest.mark.parametrize(
    ("fields", "status", "mention"),
    [
        ({"inputs": {"x": [1, 2, 3, 4]}}, 422, "wrap a single row"),
        ({"inputs": {"x": [[1, 2]]}}, 422, "[-1, 4]"),
        ({"inputs": {"X": X}}, 422, "'x' is missing"),
        ({"inputs": {"x": X, "w1": X}}, 422, "no input 'w1'"),
        ({"inputs": {"x": X}, "outputs": ["logit"]}, 422, "'logits'"),
        ({"inputs": {"x": X}, "version": 9}, 404, "version 9"),
        ({"inputs": {"x": X}, "version": "canary"}, 404, "'canary'"),
    ],
)
def test_bad_predictions(server, model, fields, status, mention):
    assert mention in server.post(f"{model}/predict", status, **fields)["detail"]


@pytest.mark.parametrize(
    ("path", "fields", "status", "mention"),
    [
        ("bad", {"program": "x @ w2"}, 422, "line 1, matmul"),
        ("bad", {"parameters": {"w1": {"shape": [2], "init": "xavier"}}}, 422, "glorot_uniform"),
        (
            "bad",
            {"parameters": {"w1": {"shape": [10**6, 10**6], "init": "zeros"}}},
            413,
            "max_memory",
        ),
        ("bad", {"constants": {"x": 1}}, 422, "twice"),
        ("bad", {"loss": "mean("}, 422, "line 1"),
        ("bad?promote=perhaps", {}, 422, "promote"),
        (".bad", {}, 422, "cannot be a name"),
        ("..%2Fbad", {}, 404, "no route"),
    ],
)
def test_a_bad_model_is_not_stored(server, path, fields, status, mention):
    assert mention in server.put(f"models/{path}", status, **NETWORK | fields)["detail"]
    server.get("models/bad", 404)


def test_aliases_rollback_and_removal(server):
    def served(**fields):
        reply = server.post("models/c/predict", inputs={"x": [0]}, **fields)
        return reply["version"], reply["outputs"]["y"]["data"][0]

    server.put("models/c", **counter())
    server.post("models/c/train", **COUNT)
    server.put("models/c?promote=false", **counter())
    assert (served(), served(version=3), served(version="1")) == ((2, 1), (3, 0), (1, 0))
    server.put("models/c/aliases/good", version=2)
    server.put("models/c/aliases/default", version=1)
    assert (served(), served(version="good")) == ((1, 0), (2, 1))
    server.send("DELETE", "models/c/versions/2", 409)
    server.send("DELETE", "models/c/aliases/good")
    server.send("DELETE", "models/c/versions/2")
    server.post("models/c/predict", 404, inputs={"x": [0]}, version=2)
    server.send("DELETE", "models/c/versions/3")
    assert server.get("models/c")["version"] == 1
    assert server.post("models/c/train", **COUNT)["version"] == 4
    server.send("DELETE", "models/c")
    server.post("models/c/predict", 404, inputs={"x": [0]})
    server.put("models/c", **counter() | {"program": "y = x + 7"})
    assert served() == (1, 7)


def test_lists_are_paged_and_show_lineage(server, model):
    for _ in range(4):
        server.post(f"{model}/train", data=DATA)
    first = server.get(f"{model}/versions", limit=3)
    second = server.get(f"{model}/versions", limit=3, after=first["next"])
    found = [
        (one["version"], one["parent"], one["aliases"])
        for one in first["versions"] + second["versions"]
    ]
    assert found == [(5, 4, ["default"]), (4, 3, []), (3, 2, []), (2, 1, []), (1, None, [])]
    assert second["next"] is None
    assert first["versions"][0]["training"]["loss"] < second["versions"][0]["training"]["loss"]
    for name in ("zz", "Zz", "_z"):
        server.put(f"models/{name}", **NETWORK)
    head = server.get("models", limit=1)
    names = [
        one["name"]
        for one in head["models"] + server.get("models", after=head["next"], limit=1000)["models"]
    ]
    assert names == sorted(set(names))
    assert {"zz", model.removeprefix("models/")} <= set(names)


def test_weights_go_out_and_come_back(server, model):
    name = model.removeprefix("models/")
    doubled = {key: x * 2 for key, x in server.weights(name).items()}
    assert (
        server.send("PUT", f"{model}/weights", 201, content=safetensors.numpy.save(doubled))[
            "version"
        ]
        == 2
    )
    reply = server.post(f"{model}/predict", inputs={"x": X})
    np.testing.assert_allclose(
        array(reply["outputs"]["logits"]), logits(X, {k: x * 2 for k, x in WEIGHTS.items()})
    )
    for content, mention in [
        (safetensors.numpy.save(doubled | {"w1": doubled["w1"].T.copy()}), "[5, 4]"),
        (safetensors.numpy.save({"w1": doubled["w1"]}), "missing"),
        (safetensors.numpy.save(doubled)[:-1], "not a safetensors file"),
    ]:
        assert mention in server.send("PUT", f"{model}/weights", 422, content=content)["detail"]
