"""Triton's own client, unmodified, against a real server."""

import numpy as np
import pytest

from tests.servers import serving

triton = pytest.importorskip("tritonclient.http")
Refused = triton.InferenceServerException

RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((3, 2), np.float32), RNG.standard_normal((4, 3), np.float32)
Y = np.tanh(X @ W)
LAYER = {
    "program": "y = tanh(x @ w)\ntotal = sum(y, 1)",
    "inputs": {"x": {"shape": ["batch", 3]}},
    "outputs": ["y", "total"],
}


@pytest.fixture(scope="module")
def client(server):
    server.put("models/layer", **LAYER, parameters={"w": -W})
    server.put("models/layer", **LAYER, parameters={"w": W})
    server.put("models/layer/aliases/old", version=1)
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def infer(client, inputs, outputs=(), binary=True, model="layer", **options):
    given = [
        triton.InferInput(name, x.shape, triton.np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, binary
        )
        for name, x in inputs.items()
    ]
    wanted = [triton.InferRequestedOutput(name, binary) for name in outputs]
    return client.infer(model, given, outputs=wanted or None, **options)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_health_metadata_and_the_index(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("layer") and client.is_model_ready("layer", "old")
    assert not client.is_model_ready("layer", "3") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("layer")
    assert metadata["versions"] == ["1", "2"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert [one["shape"] for one in metadata["outputs"]] == [[-1, 2], [-1]]
    entry = {"name": "layer", "version": "2", "state": "READY", "reason": ""}
    assert entry in client.get_model_repository_index()


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
def test_each_repeat_is_computed_afresh(client, binary, coding):
    codings = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    for x in (X, -X, 2 * X, 3 * X, X[:3], X[:0], np.tile(X, (200, 1))):
        result = infer(client, {"x": x}, ["y"], binary, **codings)
        assert ("data" in result.get_output("y")) != binary
        np.testing.assert_allclose(result.as_numpy("y"), np.tanh(x @ W), atol=1e-6)


@pytest.mark.parametrize("binary", [True, False])
def test_each_repeat_gets_its_own_id(client, binary):
    for n, name in enumerate(["a1", "b2", "", "c3", "longer", 'q"', "é", "id", "d4", ""] * 2):
        result = infer(client, {"x": n * X}, ["y"], binary, request_id=name)
        assert result.get_response().get("id", "") == name
        np.testing.assert_allclose(result.as_numpy("y"), np.tanh(n * X @ W), atol=1e-5)


def test_an_id_among_the_parameters_is_not_the_requests(server, client):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
    for outer, inner in [("a", "a"), ("a", "a"), ("b", "c"), (None, "d"), (None, "e")]:
        fields = {"parameters": {"id": inner}, "inputs": [tensor]} | (
            {"id": outer} if outer else {}
        )
        assert server.client.post("/v2/models/layer/infer", json=fields).json().get("id") == outer


def test_defaults_versions_aliases_and_ids(client):
    result = infer(client, {"x": X}, request_id="first")
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("first", "2")
    close(result.as_numpy("total"), Y.sum(1))
    for version in ("1", "old"):
        close(infer(client, {"x": X}, model_version=version).as_numpy("y"), -Y)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", "bool uint8 int32 int64 float16 float32 float64".split())
def test_every_datatype_comes_back(server, client, dtype, binary):
    server.put(f"models/{dtype}", program="y = x", inputs={"x": {"dtype": dtype, "shape": [-1]}})
    values = [0, 1, np.inf, np.nan] if "float" in dtype else [0, 1, 1, 77]
    for x in (np.array(values, dtype), np.array(values[::-1], dtype)) * 2:
        result = infer(client, {"x": x}, ["y"], binary, dtype)
        np.testing.assert_array_equal(result.as_numpy("y"), x, strict=True)


@pytest.mark.parametrize("binary", [True, False])
def test_derivatives_are_further_outputs(client, binary):
    slope = 1 - Y * Y
    result = infer(client, {"x": X}, ["total", "gradient/x", "gradient/w"], binary)
    close(result.as_numpy("gradient/x"), slope @ W.T)
    close(result.as_numpy("gradient/w"), X.T @ slope)
    result = infer(client, {"x": X, "cotangent/y": Y}, ["gradient/x"], binary)
    close(result.as_numpy("gradient/x"), (Y * slope) @ W.T)
    close(
        infer(client, {"x": X}, ["jacobian/y/x"], binary).as_numpy("jacobian/y/x"),
        slope[..., None] * W.T,
    )
    result = infer(client, {"x": X}, ["gradient/x"], binary, parameters={"program": "y[:, 0]"})
    close(result.as_numpy("gradient/x"), slope[:, :1] * W[:, 0])


def test_a_bare_tensor_is_a_body(server, client):
    length = "Inference-Header-Content-Length"
    reply = server.client.post("/v2/models/layer/infer", content=X.tobytes(), headers={length: "0"})
    result = triton.InferenceServerClient.parse_response_body(
        reply.content, header_length=int(reply.headers[length])
    )
    close(result.as_numpy("y"), Y)


@pytest.mark.parametrize(
    ("inputs", "options", "status", "words"),
    [
        ({"x": X}, {"model": "absent"}, "404", "no model"),
        ({"x": X}, {"model_version": "9"}, "404", "no version"),
        ({"x": X.T}, {}, "400", "has shape"),
        ({"z": X}, {}, "400", "missing"),
        ({"x": X.astype("int8")}, {}, "400", "INT8"),
        ({"x": X}, {"outputs": ["nothing"]}, "400", "no output"),
        ({"x": X}, {"outputs": ["y", "gradient/x"]}, "400", "more than one number a row"),
    ],
)
def test_errors_have_the_protocols_form(client, inputs, options, status, words):
    with pytest.raises(Refused, match=words) as caught:
        infer(client, inputs, **options)
    assert caught.value.status() == status


@pytest.mark.parametrize(
    ("size", "tail", "length"), [(12, 8, 0), (8, 8, 0), (12, 13, 0), (-1, 0, 0), (12, 12, 99)]
)
def test_wrong_lengths_are_refused(server, client, size, tail, length):
    text = (
        b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,3],"parameters":{"binary_data_size":%d}}]}'
        % size
    )
    headers = {"Inference-Header-Content-Length": str(len(text) + length)}
    reply = server.client.post(
        "/v2/models/layer/infer", content=text + bytes(tail), headers=headers
    )
    assert (reply.status_code, list(reply.json())) == (400, ["error"])


def test_a_predict_key_gets_no_weights():
    with serving(GRADWIRE_API_KEY="a" * 32, GRADWIRE_PREDICT_KEY="b" * 32) as server:
        server.client.headers["Authorization"] = "Bearer " + "a" * 32
        server.put("models/layer", **LAYER, parameters={"w": W})
        key = {"Authorization": "Bearer " + "b" * 32}
        with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
            close(infer(client, {"x": X}, headers=key).as_numpy("y"), Y)
            for outputs, headers, words in (
                (["w"], key, "only the model's"),
                ([], None, "API key"),
            ):
                with pytest.raises(Refused, match=words):
                    infer(client, {"x": X}, outputs, headers=headers)


@pytest.mark.parametrize("binary", [True, False])
def test_a_steady_caller_gets_new_answers_faults_and_versions(server, client, binary):
    inputs = {"x": {"shape": [-1, 3]}, "i": {"dtype": "int64", "shape": [-1]}}
    for w in (W, -W):
        server.put(
            "models/steady", program="x @ w + gather(w, i)", inputs=inputs, parameters={"w": w}
        )
        for _ in range(150):
            x, i = RNG.standard_normal((3, 3), np.float32), RNG.integers(0, 3, 3)
            result = infer(client, {"i": i, "x": x}, ["result"], binary, "steady")
            close(result.as_numpy("result"), x @ w + w[i])
        with pytest.raises(Refused, match="out of range"):
            infer(client, {"i": i + 3, "x": x}, ["result"], binary, "steady")
