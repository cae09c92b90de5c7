"""`import gradwire as gw`, as its users call it."""

import subprocess
import sys

import numpy as np
import pytest

import gradwire as gw
from gradwire.errors import ArgumentError, ShapeError

A, B = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4) - 5


def test_the_core_imports_nothing_of_the_service():
    code = "import sys, gradwire as gw; gw.jit(gw.exp)(1.0); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"gradwire_service", "fastapi", "pydantic", "scipy"} & set(loaded)


@pytest.mark.parametrize("wrap", [lambda f: f, gw.jit], ids=["eager", "jit"])
def test_any_array_layout_is_taken(wrap):
    product = wrap(gw.matmul)
    for a in (A, np.asfortranarray(A), np.repeat(A, 2, 1)[:, ::2], A.astype(">f8"), A[::-1], A):
        np.testing.assert_array_equal(product(a, B), a @ B)


@pytest.mark.parametrize("wrap", [lambda f: f, gw.jit], ids=["eager", "jit"])
def test_results_are_the_callers_own(wrap):
    x = np.ones(4)
    for function in (lambda x: gw.reshape(x, 4), gw.ones_like):
        function = wrap(function)
        function(x)[:] = 7
        assert x.tolist() == function(x).tolist() == [1] * 4


def test_jit_traces_once_for_each_signature():
    traces = []

    def double(x):
        traces.append(x.spec)
        return x + x

    compiled = gw.jit(double)
    for x in (A, A + 1, B, A, A.astype("float32"), B.T, B):
        np.testing.assert_array_equal(compiled(x), 2 * x)
    assert len(traces) == 4


def test_python_floats_are_inputs_that_promote_like_literals():
    traces = []

    def step(x, rate):
        traces.append(None)
        return x * (1 - rate) ** 2

    compiled = gw.jit(step)
    for rate in (0.1, 0.3):
        np.testing.assert_allclose(compiled(A, rate), A * (1 - rate) ** 2, rtol=1e-15)
    assert len(traces) == 1
    assert compiled(A.astype("float32"), 0.1).dtype == "float32"
    assert compiled(A.astype("float32"), np.array(0.1)).dtype == "float64"


def test_literals_that_compare_equal_are_kept_apart():
    assert [str(gw.multiply(np.ones(1), zero)[0]) for zero in (0.0, -0.0)] == ["0.0", "-0.0"]
    assert [gw.add(np.array(True), one).dtype for one in (True, 1, 1.0)] == [
        "bool",
        "int64",
        "float32",
    ]


def test_parameters_may_be_dicts_and_lists():
    def loss(parameters, x):
        return gw.sum(x @ parameters["layers"][0] * parameters["scale"])

    parameters = {"scale": np.array(2.0), "layers": [B]}
    value, gradient = gw.jit(gw.value_and_grad(loss))(parameters, x=A)
    assert value == 2 * (A @ B).sum()
    assert gradient["scale"] == (A @ B).sum()
    np.testing.assert_array_equal(gradient["layers"][0], 2 * A.T @ np.ones((2, 4)))


def test_transforms_nest_with_jit_and_read_outer_arrays():
    def cubic(x):
        return gw.sum((A @ x[:, None]) ** 3)

    x = np.array([1.0, -2.0, 0.5])
    expected = A.T @ np.diag(6 * A @ x) @ A
    np.testing.assert_allclose(gw.hessian(gw.jit(cubic))(x), expected)
    np.testing.assert_allclose(gw.jit(gw.vmap(gw.jacobian(gw.grad(cubic))))(x[None])[0], expected)


def test_a_function_that_is_not_compiled_sees_outer_values_change():
    scale = np.array(2.0)
    slope = gw.grad(lambda x: x * scale)
    assert slope(np.array(1.0)) == 2
    scale += 1
    assert slope(np.array(1.0)) == 3


def test_vmap_is_one_batched_graph_whatever_the_size():
    from tests.agreement import plan_for

    per_row = gw.vmap(gw.grad(lambda x: gw.logsumexp(gw.cumprod(x)) * gw.gather(x, gw.argmax(x))))
    assert len({plan_for(per_row, np.ones((rows, 5))).cost.nodes for rows in (7, 900)}) == 1


@pytest.mark.parametrize("shapes", [(3, 20_000), (20_000, 3)])
def test_jacobian_takes_the_cheaper_mode(shapes):
    from tests.agreement import plan_for

    w = np.ones(shapes)
    plan = plan_for(lambda w, x: gw.jacobian(lambda x: gw.tanh(x[None] @ w))(x), w, w[:, 0])
    assert plan.cost.peak_bytes < 10 * w.nbytes  # The other mode needs a 20,000 by 20,000 basis.


def test_numpy_integers_serve_as_sizes():
    ids = np.array([0, 2])
    assert gw.unsorted_segment_sum(A, ids, ids.max() + 1).shape == (3, 3)


def test_errors_name_the_op_and_the_fix():
    with pytest.raises(ShapeError, match=r"matmul: cannot multiply \(2, 3\) by \(2, 3\).*Fix"):
        gw.matmul(A, A)
    with pytest.raises(ArgumentError, match="where"):
        gw.jit(lambda x: x if gw.sum(x) > 0 else -x)(A)
    with pytest.raises(gw.GradwireError, match="int16"):
        gw.exp(A.astype("int16"))
