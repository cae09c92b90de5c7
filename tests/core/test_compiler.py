"""Compiled code against the interpreter and NumPy, for every vector width that runs here."""

import gc
import itertools
import threading
import time

import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import gradwire as gw
from gradwire.errors import DataError, StoppedError
from gradwire.lowering.schedule import lower
from gradwire.planning.cache import Cache
from gradwire.planning.simplify import simplify
from tests.agreement import TARGETS, assert_agree, check_compiled, compiled, plan_for
from tests.core.random_programs import random_program

each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64"]


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=shape) * 3).astype(dtype) for shape in shapes]


def schedule_of(function, *arrays):
    return lower(simplify(plan_for(function, *arrays).graph, expand=lambda primitive: True))


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_agree(seed):
    function, arrays = random_program(seed)
    check_compiled(function, *arrays, target=[*TARGETS.values()][seed % len(TARGETS)], ulps=2000)


@each_target
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 5, 200),
        (2, 40, 129),
        (7, 3, 1),
        (13, 70, 3),
        (25, 17, 83),
        (50, 2100, 70),
        (90, 300, 700),
        (31, 1001, 1100),
        (67, 301, 5),
        (3, 130, 50),
        (131, 1101, 130),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_products_of_any_size_and_layout(target, sizes, dtype):
    m, k, n = sizes
    a, b, bias = normal((2, m, k), (k, n), n, dtype=dtype)

    def all_layouts(a, a_turned, b, b_turned, bias):
        pairs = itertools.product([(a, False), (a_turned, True)], [(b, False), (b_turned, True)])
        return [gw.dense(x, y, bias, "relu", flip_x, flip_y) for (x, flip_x), (y, flip_y) in pairs]

    expected = np.maximum(a.astype(float) @ b + bias, 0).astype(dtype)
    for actual in compiled(all_layouts, a, a.mT.copy(), b, b.T.copy(), bias, target=target):
        assert_agree(actual, expected)


@each_target
def test_a_large_transposed_operand_may_be_a_slice_or_be_shared_by_a_batch(target):
    def products(a, b):
        return a[3:, 5:].T @ b[:, 3:], a[::-1].T @ b[0], gw.tanh(a[::2].T @ b[1, ::2]) @ a[:139]

    a, b = (x / 16 for x in normal((601, 257), (2, 601, 139)))
    found = compiled(products, a, b, target=target)
    a, b = a.astype(float), b.astype(float)
    exact = a[3:, 5:].T @ b[:, 3:], a[::-1].T @ b[0], np.tanh(a[::2].T @ b[1, ::2]) @ a[:139]
    for actual, expected in zip(found, exact, strict=True):
        assert_agree(actual, expected.astype("f"))


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_of_any_shape_read_their_patches_in_place(seed):
    rng = np.random.default_rng(seed)
    rank, group, ins, outs = map(int, map(rng.choice, ([1, 2], [1, 1, 2], [3, 17, 400], [5, 70])))
    taps, sizes = rng.integers(2, 4, rank).tolist(), rng.integers(8, 14, rank).tolist()
    options = {name: rng.integers(1, 3, rank).tolist() for name in ("strides", "dilations")}
    options |= {"pads": rng.integers(0, 3, 2 * rank).tolist(), "group": group}
    arrays = normal((seed % 3 + 1, ins * group, *sizes), (outs * group, ins, *taps))

    def function(x, w):
        y, pull = gw.conv(x, w, **options), gw.grad(lambda w: gw.sum(gw.conv(x, w, **options) ** 2))
        return y, pull(w)

    check_compiled(function, *arrays, target=[*TARGETS.values()][seed % len(TARGETS)])


@each_target
@pytest.mark.parametrize("shape", [(256, 2), (257, 3), (1001, 8), (383, 47)])
def test_short_rows_meet_their_own_columns(target, shape):
    def function(x, row, other):
        return gw.where(row > 0, x * row[::-1], other[1:]), gw.tanh(x - row) * other[0]

    x, row, other = normal(shape, shape[1], shape[1] + 1)
    check_compiled(function, x, row, other, target=target)
    check_compiled(
        lambda x, row, other: x * row + other[1:] * other[0], x, row, other, target=target
    )


@each_target
@pytest.mark.parametrize("shape", [(8, 2), (17, 13), (33, 17), (41, 65), (3, 19, 129), (9, 700)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_neighbouring_rows_are_reduced_apart(target, shape, dtype):
    (x,) = normal(shape)
    check_compiled(
        lambda x: (gw.sum(x, -1), gw.var(x, -1), gw.argmin(x, -1), gw.any(x > 6, -1)),
        abs(x).astype(dtype),
        target=target,
    )


@each_target
@pytest.mark.parametrize(("taps", "copies"), [(1, 1), (3, 1), (3, 2), (8, 1)])
def test_depthwise_convolutions_in_either_layout(target, taps, copies):
    def function(x, turned, w, bias):
        images = (x, gw.transpose(turned, [0, 3, 1, 2]))
        return [gw.conv(one, w, bias, pads=1, group=19) for one in images]

    x, w, bias = normal((2, 19, 13, 21), (19 * copies, 1, taps, taps), 19 * copies)
    seen = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (taps, taps), (2, 3))
    expected = np.einsum("nchwij,cij->nchw", seen.repeat(copies, 1), w[:, 0]) + bias[:, None, None]
    for actual in compiled(function, x, np.moveaxis(x, 1, 3).copy(), w, bias, target=target):
        assert_agree(actual, expected)


@each_target
@pytest.mark.parametrize("dtype", ["bool", "float32", "int64"])
def test_whole_rows_are_chosen(target, dtype):
    (picks, *both) = normal(90, (90, 403), (90, 406))
    a, b = (x.round().astype(dtype) for x in both)
    (actual,) = compiled(lambda p, a, b: gw.select(p, a, b[:, 3:]), picks > 0, a, b, target=target)
    np.testing.assert_array_equal(actual, np.where(picks[:, None] > 0, a, b[:, 3:]))


def test_a_convolution_keeps_one_padded_copy_of_its_images():
    x, w = normal((2, 16, 30, 30), (4, 16, 5, 5))
    assert schedule_of(lambda x, w: gw.conv(x, w, pads=2), x, w).arena_bytes < 2 * x.nbytes


@each_target
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_moved_cast_and_reduced(target, dtype):
    x = (normal((37, 70))[0] * 9).astype("int64").astype(dtype)

    def function(x):
        ordered = () if dtype == "complex64" else [gw.max(x, 0), gw.min(x, 1), gw.argmax(x, 1)]
        casts = [gw.cast(x, other) for other in DTYPES]
        return (
            x.T,
            x[::-1, ::3],
            gw.stack([x, x, x], -1),
            gw.sum(x, 0),
            gw.any(x, 1),
            ordered,
            casts,
        )

    check_compiled(function, x, target=target, ulps=1)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_casts_of_floats_out_of_range_agree(dtype):
    x = np.array([np.nan, np.inf, -np.inf, 3e9, -3e9, 1e19, -1e19, -1.5, 255.9, 2.0**31, 2.0**63])
    check_compiled(lambda x, y: (gw.cast(x, dtype), gw.cast(y, dtype)), x, x.astype("float32"))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_one_quotient_that_overflows_wraps(dtype):
    lowest = np.iinfo(dtype).min
    x, y = np.full(9, lowest, dtype), np.full(9, -1, dtype)
    for run in (compiled, lambda f, *xs: f(*xs)):
        found = run(lambda x, y: (gw.floor_div(x, y), gw.truncate_div(x, y), gw.mod(x, y)), x, y)
        assert [set(one.tolist()) for one in found] == [{lowest}, {lowest}, {0}]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "run", [compiled, lambda f, *xs: [f(*xs)]], ids=["compiled", "interpreted"]
)
def test_long_sums_stay_accurate(dtype, run):
    x = np.array([0.1, 0.3], dtype)
    (total,) = run(lambda x: gw.sum(gw.broadcast_to(x, [5_000_000, 2]), 0), x)
    np.testing.assert_allclose(total, x * 5_000_000, rtol=1e-7 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("position", [0, 17, 36])
def test_a_fault_is_explained_and_the_next_call_is_unharmed(position):
    pick = gw.jit(lambda x, indices: gw.gather(x, indices) * 2)
    x, indices = np.arange(5.0), np.zeros(37, "int64")
    pick(x, indices)
    bad = indices.copy()
    bad[position] = 2**40
    with pytest.raises(DataError, match=f"gather: index {2**40} is out of range"):
        pick(x, bad)
    assert pick(x, indices + 1).tolist() == [2.0] * 37


@pytest.mark.parametrize("sizes", [(1, 1001, 1003), (5, 700, 900), (1100, 600, 70)])
def test_products_with_an_operand_beyond_the_cache(sizes):
    m, k, n = sizes
    a, b = normal((k, m), (k, n))
    assert_agree(*compiled(lambda a, b: a.T @ b, a, b), (a.T.astype(float) @ b).astype("float32"))


def test_a_dense_layer_is_one_kernel_and_needs_no_temporaries():
    schedule = schedule_of(lambda *xs: gw.dense(*xs, "gelu"), *normal((9, 8), (8, 7), 7))
    assert ([len(stage.kernels) for stage in schedule.stages], schedule.arena_bytes) == ([1], 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gw.softmax(x),
        lambda x: gw.layer_norm(x, 2.0, 1.0),
        lambda x: gw.softmax_cross_entropy(x, gw.arange(1024) % 7),
        gw.grad(lambda x: gw.sum(gw.softmax_cross_entropy(x, gw.arange(1024) % 7))),
        lambda x: gw.sigmoid_cross_entropy(x, 0.5),
    ],
)
def test_softmax_layer_norm_and_losses_fuse(function):
    (x,) = normal((1024, 512))
    schedule = schedule_of(function, x)
    assert len(schedule.stages) <= 2
    assert schedule.arena_bytes < x.nbytes / 20


def test_temporaries_share_memory():
    def chain(x):
        for _ in range(20):
            x = gw.tanh(x @ x)
        return x

    (x,) = normal((64, 64))
    assert schedule_of(chain, x).arena_bytes == 2 * x.nbytes


def test_ops_left_to_numpy_run_between_compiled_stretches():
    def function(x, table=np.arange(6.0)):  # noqa: B008
        h = gw.exp(x) + table
        return gw.sum(gw.igamma(2, h[:, ::-1]) * h, 0), gw.zeta(gw.igamma(h, 2) + 3, 1).T, h

    check_compiled(function, *normal((5, 6), dtype="float64"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gw.sum(gw.sin(gw.arange(10**12, "float32") * x)),
        lambda x: gw.max(gw.broadcast_to(x, [3000, 10**6]) @ gw.broadcast_to(x, [10**6, 3000])),
    ],
)
def test_native_code_stops_when_asked(function):
    x = np.ones(1, "float32")
    plan, stop = plan_for(function, x), bytearray(1)
    plan.compile()
    threading.Timer(0.05, stop.__setitem__, (0, 1)).start()
    start = time.monotonic()
    with pytest.raises(StoppedError):
        plan.run([x], stop)
    assert time.monotonic() - start < 10  # Unstopped, each takes minutes.


def test_code_is_freed_with_its_plan():
    def executable_bytes():
        gc.collect()
        maps = psutil.Process().memory_maps(grouped=False)
        return sum(one.size for one in maps if "x" in one.perms and "/" not in one.path)

    x, cache = np.ones(3), Cache(4)
    gw.jit(gw.exp)(x)
    before = executable_bytes()
    for n in range(40):
        cache.put(n, plan_for(lambda x, n=n: x * n, x)).compile()
    held = executable_bytes() - before
    assert len(cache) == 4
    assert 0 < held <= 4 * 2 * 4096
    del cache
    assert executable_bytes() <= before
