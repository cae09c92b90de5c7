"""How plans run on the card: graphs, transfers, faults, memory and threads."""

import ctypes
import gc
import importlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gradwire as gw
from gradwire.errors import DataError, LimitError, StoppedError
from gradwire.limits import Limits
from gradwire.models import Initial, Input, create_model
from gradwire.models.prediction import predict
from gradwire.programs.runner import Runner
from gradwire.training import Options, Training
from tests.agreement import assert_agree, compiled, plan_for
from tests.core.test_compiler import normal
from tests.gpu.cards import gpu, has_card

pytestmark = pytest.mark.gpu
INPUTS = {"x": Input((-1, 20), np.dtype("float32"))}
DATA = {"x": normal((100, 20))[0], "y": np.arange(100) % 3}


@pytest.fixture
def card():
    """The stand-in, which counts what it is asked to do."""
    gpu()
    if has_card():
        pytest.skip("only the stand-in keeps counts")
    card = importlib.import_module("tests.gpu.stand_in.card").CARD
    card.counts.clear()
    return card


def network(activation="relu", seed=0):
    sizes = {"w1": (20, 300), "b1": (300,), "w2": (300, 3)}
    return create_model(
        f"h = {activation}(dense(x, w1, b1))\nlogits = h @ w2",
        INPUTS,
        {name: Initial(shape, "normal", scale=0.05) for name, shape in sizes.items()},
        loss="mean(softmax_cross_entropy(logits, y))",
        seed=seed,
    )


def test_the_cpu_never_imports_cupy():
    script = "import sys, numpy, gradwire as gw, gradwire_service.worker;"
    script += "gw.jit(gw.exp)(numpy.ones(2)); assert 'cupy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_stand_in_refuses_what_cupy_does(card):
    x = gpu().placed(np.ones(3))
    with gpu().working() as lane:
        for misuse in (lambda: x + np.ones(3), lambda: np.asarray(x)):
            with pytest.raises(TypeError):
                misuse()
        lane.stream.begin_capture()
        with pytest.raises(RuntimeError, match="StreamCapture"):
            x.get()
        lane.stream.end_capture()


def test_jit_takes_and_gives_numpy_arrays():
    gpu()
    slope = gw.jit(gw.grad(lambda w, x, scale: gw.sum(gw.tanh(x @ w)) * scale), backend="gpu")
    for w, x in [
        normal((5, 3), (4, 5)),
        normal((5, 3), (9, 5)),
        [x.T for x in normal((3, 5), (5, 4))],
    ]:
        for scale in (0.5, np.array(2, "float32"), np.array(3, "float32")):
            assert_agree(slope(w, x, scale), x.T @ (1 - np.tanh(x @ w) ** 2) * scale)


def test_a_layer_is_a_product_and_one_kernel_and_then_a_replay(card):
    layer = gw.jit(lambda *xs: gw.dense(*xs, "gelu"), backend="gpu")
    arrays = normal((9, 8), (8, 7), 7)
    results = [layer(*arrays) for _ in range(4)]
    # Each is asked for twice: once to run, and once to be captured.
    assert [card.counts[key] for key in ("gemms", "launches", "replays")] == [2, 2, 3]
    assert card.counts["unpinned"] == card.counts["tf32"] == 0
    assert_agree(results[-1], gw.dense(*arrays, "gelu"))


def test_tf32_is_used_only_when_asked_for(card):
    compiled(gw.matmul, *normal((9, 8), (8, 7)), target=gpu(tf32=True))
    assert card.counts["tf32"] and not card.counts["gemms"]


def test_float32_products_keep_all_their_bits():
    a = np.full((256, 256), 1 + 2.0**-20, "float32")
    (found,) = compiled(gw.matmul, a, np.eye(256, dtype="float32"), target=gpu())
    np.testing.assert_array_equal(found, a)


def test_plans_still_run_after_a_larger_one_has_moved_the_workspace():
    gpu()
    function = gw.jit(lambda x, y, z: (x + y, gw.sum(z), z * x[0]), backend="gpu")
    for size in (5, 5, 1_500_000, 1_500_000, 5, 5):
        x, y, z = normal(size, 1, (2, size))
        for pair in zip(
            function(x, y, z[1, ::-1]), (x + y, z[1].sum(), z[1, ::-1] * x[0]), strict=True
        ):
            assert_agree(*pair, ulps=200)


@pytest.mark.parametrize("outer", [gw.exp, gw.lgamma], ids=["whole", "in stretches"])
def test_a_fault_is_explained_and_the_next_call_is_unharmed(outer):
    gpu()
    pick = gw.jit(lambda x, indices: outer(gw.gather(x, indices)), backend="gpu")
    x, indices = np.arange(1.0, 6.0), np.arange(300) % 5
    for _ in range(2):
        with pytest.raises(DataError, match=f"gather: index {2**40} is out of range"):
            pick(x, np.where(np.arange(300) == 277, 2**40, indices))
        assert_agree(pick(x, indices), outer(x[indices]))


@pytest.mark.parametrize("a", [[[1, 2], [2, 1]], [[np.nan, 0], [0, 1]], [np.eye(2), -np.eye(2)]])
def test_a_matrix_that_is_not_positive_definite(a):
    gpu()
    with pytest.raises(DataError, match="cholesky: a matrix is not positive definite"):
        gw.jit(gw.cholesky, backend="gpu")(np.array(a, float))


def test_what_cannot_fit_on_the_card_is_refused_before_it_runs():
    with pytest.raises(LimitError, match="the GPU has"):
        plan_for(lambda x: gw.arange(10**12) + x, np.array(1), backend=gpu())


def test_running_out_of_memory_fails_that_call_alone(card, monkeypatch):
    (x,) = normal(3)
    large = gw.jit(lambda x: gw.arange(10**8, "float32") * x[0], backend="gpu")
    monkeypatch.setattr(card, "capacity", card.memory.used + (100 << 20))
    with pytest.raises(MemoryError):
        large(x)
    assert_agree(compiled(gw.exp, x, target=gpu())[0], np.exp(x))


def test_a_long_plan_stops_between_kernels(card, monkeypatch):
    def chain(x):
        for _ in range(10):
            x = gw.tanh(x @ x)
        return x

    (x,), stop = normal((2000, 2000)), bytearray(1)
    plan = plan_for(chain, x, backend=gpu())
    plan.compile()
    monkeypatch.setattr(card, "check", lambda: stop.__setitem__(0, card.counts["gemms"]))
    with pytest.raises(StoppedError):
        plan.run([x], stop)
    assert card.counts["gemms"] == 1


def test_threads_do_not_share_a_workspace():
    gpu()
    function = gw.jit(lambda x: gw.tanh(x @ x) @ x, backend="gpu")
    inputs = [x / 9 for x in normal(*[(20, 20)] * 4)] * 30
    function(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        for x, y in zip(inputs, threads.map(function, inputs), strict=True):
            assert_agree(y, np.tanh(x @ x) @ x)


def test_weights_are_sent_once_and_go_with_their_model(card):
    runner, models, rows = Runner(Limits(), gpu()), [network(), network(seed=1)], DATA["x"][:4]
    for is_first in (True, False):
        card.counts.clear()
        for model in models:
            found, expected = (
                predict(model, {"x": rows}, runner=runner),
                predict(model, {"x": rows}),
            )
            assert_agree(found["outputs"]["logits"], expected["outputs"]["logits"])
        assert (card.counts["sent"] > 2 * 24_000) if is_first else (card.counts["sent"] < 1000)
    gc.collect()
    used = card.memory.used
    del models, model
    gc.collect()
    assert used - card.memory.used > 2 * 24_000


@pytest.mark.parametrize("activation", ["relu", "bessel_i0e"], ids=["whole", "in stretches"])
def test_training_keeps_its_state_on_the_card(card, activation):
    options = Options(epochs=2, batch_size=16, trainable=["w*"])
    run = Training(network(activation), DATA, options, runner=Runner(Limits(), gpu()))
    card.counts.clear()
    for _ in run.chunks():
        pass
    assert card.counts["fetched"] < 4000  # The first layer alone has 24,000 bytes.
    assert card.counts["sent"] < 2 * DATA["x"].nbytes + 10_000
    assert card.counts["replays"] == (12 if activation == "relu" else 0)
    expected = Training(network(activation), DATA, options).finish()
    for name, x in run.result().model.parameters.items():
        np.testing.assert_allclose(x, expected.model.parameters[name], atol=1e-4)


def test_a_bad_label_in_a_later_step_is_named():
    data = DATA | {"y": np.where(np.arange(100) == 70, 9, DATA["y"])}
    options, runner = Options(batch_size=10, shuffle=False), Runner(Limits(), gpu())
    with pytest.raises(DataError, match="the label 9 is not one of"):
        Training(network(), data, options, runner=runner).finish()


def test_cublas_is_called_as_its_header_declares():
    gpu()
    folder = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cublas")
    if not folder:
        pytest.skip("needs cuBLAS's header")
    blas, header = (
        importlib.import_module("gradwire.cuda.blas"),
        Path(folder, "cublas_api.h").read_text(),
    )
    sizes = {r"\*|Handle_t|Stream_t|size_t|long long": 8, "": 4}
    for name, parameters in blas.PROTOTYPES.items():
        declared = re.search(rf"{name}\((.*?)\);", header, re.S)[1].split(",")
        expected = [next(n for key, n in sizes.items() if re.search(key, x)) for x in declared]
        assert list(map(ctypes.sizeof, parameters)) == expected
    for name in ("COMPUTE_32F", "COMPUTE_64F", "COMPUTE_32F_FAST_TF32"):
        assert f"CUBLAS_{name} = {getattr(blas, '_' + name)}," in header
