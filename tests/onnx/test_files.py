"""Uploads, good and bad, and exports of our own programs."""

import io
import zipfile

import numpy as np
import onnx
import onnx.parser
import pytest

from gradwire.errors import GradwireError, ModelFileError
from gradwire.models import Initial, Input, create_model, predict
from gradwire.onnx import export_model, import_model
from tests.core.op_table import ROWS
from tests.onnx.runners import INTERPRETING
from tests.servers import array


def parsed(graph, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {graph}')


def layer():
    return parsed(
        '(float[N, 2] "input.1") => (float[N, 1] "191") <float[2, 1] "0.weight" = {1, 2}>'
        '{ "191" = MatMul("input.1", "0.weight") }'
    )


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name.replace("_", "."), data)
    return content.getvalue()


def external(location):
    model = layer()
    (weight,) = model.graph.initializer
    weight.ClearField("float_data")
    weight.data_location = weight.EXTERNAL
    weight.external_data.add(key="location", value=str(location))
    return model.SerializeToString()


def test_odd_names_work_in_requests_losses_and_new_heads(server):
    stored = server.send("PUT", "models/odd/onnx", 201, content=layer().SerializeToString())
    assert stored["identifiers"] == {"input.1": "input_1", "191": "_191", "0.weight": "_0_weight"}
    inputs = {"input.1": [[3, 4]]}
    reply = server.post("models/odd/predict", inputs=inputs, wrt=["0.weight"])
    assert (reply["outputs"]["191"]["data"], reply["gradients"]["0.weight"]["data"]) == (
        [11],
        [3, 4],
    )
    optimizer = {"type": "sgd", "learning_rate": 1}
    server.post("models/odd/train", data=inputs, loss="sum(_191)", optimizer=optimizer)
    assert server.weights("odd")["0.weight"].tolist() == [[-2], [-2]]
    server.put("models/head", **{"from": "odd@1"}, program="z = _191 * k", parameters={"k": [2]})
    server.put("models/top", **{"from": "head"}, program="z + 1")
    assert array(server.post("models/top/predict", inputs=inputs)["outputs"]["result"]) == 23
    clash = server.put("models/top", 422, **{"from": "head"}, program="z", parameters={"k": 1})
    assert "already has 'k'" in clash["detail"]
    server.put("models/top", 404, **{"from": "odd@9"}, program="_191")


def test_all_that_is_unsupported_is_named_at_once():
    model = parsed("(int8[2] x, string[2] s) => (int64[1, N] y) { a = NonZero(x) y = Unique(a) }")
    with pytest.raises(ModelFileError, match=r"NonZero, Unique.*int8, string"):
        import_model(model.SerializeToString())


def test_external_data_comes_only_from_the_zip(tmp_path):
    data = np.float32([5, 6]).tobytes()
    (secret := tmp_path / "secret").write_bytes(data)
    model = import_model(zipped(m_onnx=external("m.data"), m_data=data))
    assert model.parameters["0.weight"].tolist() == [[5], [6]]
    for location in (secret, "../secret", "secret"):
        for content in (external(location), zipped(m_onnx=external(location))):
            (upload := tmp_path / "upload").write_bytes(content)
            with pytest.raises(ModelFileError, match="upload a zip"):
                import_model(upload)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not an ONNX model"),
        (layer().SerializeToString()[:40], "cut short"),
        (zipped(a_pkl=b""), "0 .onnx files"),
        (zipped(m_onnx=b"abc")[:20], "damaged"),
        (zipped(m_onnx=external("m.data"), m_data=b"abc"), "does not fill"),
        (parsed("(float[2] x) => (float[2] y) { y = Relu(z) }"), "no earlier node"),
        (parsed("(float[2] x) => (float[2] y) { y = Relu<a = 1>(x) }"), "not valid"),
        (
            parsed("(float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }"),
            "Add that makes 'y'",
        ),
        (parsed("(float[2] x) => (float[2] y) { y = Add(x, x) }", 6), "opset 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(server, content, words):
    content = content if isinstance(content, bytes) else content.SerializeToString()
    assert words in server.send("PUT", "models/bad/onnx", 422, content=content)["detail"]
    server.get("models/bad", 404)


def test_damaged_files_raise_only_our_errors():
    rng, refused = np.random.default_rng(0), 0
    whole = export_model(
        model_of("max_pool(conv(x, w, pads=1), 2)[:, 1:]", (-1, 3, 4, 4), (2, 3, 1, 1))
    )
    for _ in range(1500):
        content = bytearray(whole)
        content[rng.integers(len(whole))] = rng.choice([rng.integers(12), rng.integers(256)])
        try:
            import_model(bytes(content)).definition.digest  # noqa: B018
        except GradwireError:
            refused += 1
    assert refused > 500


def model_of(program, shape, weight=(3, 3)):
    return create_model(
        program, {"x": Input(shape, np.dtype("float32"))}, {"w": Initial(weight, "normal")}
    )


def check_export(model, inputs):
    runtime = pytest.importorskip("onnxruntime")
    content = export_model(model)
    onnx.checker.check_model(content, full_check=True)
    theirs = runtime.InferenceSession(content).run(None, inputs)
    ours = predict(model, inputs, runner=INTERPRETING)["outputs"].values()
    for actual, expected in zip(theirs, ours, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("program", "shape", "weight"),
    [
        ("softmax(dense(x, w, w[0], activation='gelu'))", (-1, 3), (3, 3)),
        ("a, b = argmax(x @ w, 1), layer_norm(x, w[0], w[1])", (-1, 3), (3, 3)),
        ("mean(x[:, 1:] @ w, 1) + var(x, [0, 1])", ("rows", "steps", 3), (3, 3)),
        ("reshape(x @ w, [-1])[::-1] * sum(x * x)", (-1, -1, 3), (3, 3)),
        ("grad(lambda x: sum(selu(x[:, ::2] @ w)))(x)", (-1, 5), (3, 3)),
        ("avg_pool(max_pool(relu(conv(x, w, pads=1)), 2, 2), [2, 1])", (-1, 3, 6, 6), (4, 3, 3, 3)),
        ("vmap(lambda row: conv(row[None], w, strides=2)[0])(x)", (-1, 3, 7), (2, 3, 3)),
    ],
)
def test_programs_export_for_any_free_size(program, shape, weight):
    model = model_of(program, shape, weight)
    for size in (2, 5):
        sizes = [n if isinstance(n, int) and n > 0 else size + at for at, n in enumerate(shape)]
        check_export(model, {"x": np.random.default_rng(size).standard_normal(sizes, np.float32)})


@pytest.mark.parametrize(
    ("program", "words"),
    [("lgamma(x) + digamma(x)", "digamma, lgamma"), ("x[:, ::2]", "free size")],
)
def test_what_cannot_be_exported_is_named(program, words):
    with pytest.raises(ModelFileError, match=words):
        export_model(model_of(program, (-1, -1)))


@pytest.mark.parametrize("row", [row for row in ROWS if not row.call], ids=lambda row: row.name)
def test_every_op_exports_rightly_or_is_refused(row):
    xs = [make(np.random.default_rng(at)) for at, make in enumerate(row.inputs)]
    inputs = {
        f"x{at}": x.astype("float32") if x.dtype.kind == "f" else x for at, x in enumerate(xs)
    }
    arguments = ", ".join([*inputs, *(f"{key}={value!r}" for key, value in row.options.items())])
    program = f"{'a, b' if row.name == 'slogdet' else 'y'} = {row.name}({arguments})"
    model = create_model(program, {name: Input(x.shape, x.dtype) for name, x in inputs.items()}, {})
    try:
        check_export(model, inputs)
    except ModelFileError as error:
        assert "ONNX has nothing for" in str(error)


def test_an_input_may_decide_a_shape(server):
    model = parsed("(float[6] x, int64[2] shape) => (float[A, B] y) { y = Reshape(x, shape) }")
    server.send("PUT", "models/shaped/onnx", 201, content=model.SerializeToString())
    for shape in [[2, 3]] * 150 + [[3, 2], [6, 1]]:
        reply = server.post("models/shaped/predict", inputs={"x": [0] * 6, "shape": shape})
        assert reply["outputs"]["y"]["shape"] == shape


def test_a_head_may_reuse_the_networks_names():
    graph = "(float[N, 3] x) => (float[N, 3] y) { h = Tanh(x) y = Softmax(h) }"
    base = import_model(parsed(graph, 11).SerializeToString())
    head = create_model("y, h = y * 2, h", {}, {}, base=base)
    check_export(head, {"x": np.float32([[1, 2, 3], [0, -1, 4]])})


def test_a_model_that_takes_one_row_is_stored():
    graph = "(float[N, 2] x) => (float[2] y) <int64[1] s = {2}> { y = Reshape(x, s) }"
    model = import_model(parsed(graph).SerializeToString())
    assert predict(model, {"x": np.float32([[1, 2]])})["outputs"]["y"].tolist() == [1, 2]
