"""The generated kernels and the interpreter on CuPy, against the interpreter on NumPy."""

import numpy as np
import pytest

import gradwire as gw
from tests.agreement import check_compiled, compiled
from tests.core import test_compiler as on_cpu
from tests.core.random_programs import random_program
from tests.core.test_compiler import DTYPES, normal
from tests.gpu.cards import gpu, sample

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", sample(range(400), 10))
def test_random_programs_agree(seed):
    function, arrays = random_program(seed)
    check_compiled(function, *arrays, target=gpu(), ulps=2000)


@pytest.mark.parametrize("sizes", [(1, 5, 200), (7, 3, 1), (13, 70, 3), (25, 17, 83)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_products_of_any_size_and_layout(sizes, dtype):
    on_cpu.test_products_of_any_size_and_layout(gpu(), sizes, dtype)


def test_products_of_operands_that_cublas_cannot_read():
    def function(a, b):
        heads, stretched = gw.transpose(a, [0, 2, 1, 3]), gw.broadcast_to(b[:1], [6, 7])
        return a[::-1] @ b, a[..., ::2] @ b[::-2], a @ stretched, gw.matmul(heads, heads, True)

    check_compiled(function, *normal((2, 5, 4, 6), (6, 7)), target=gpu())


@pytest.mark.parametrize("dtype", sample(DTYPES, 3))
def test_every_dtype_is_moved_cast_and_reduced(dtype):
    on_cpu.test_every_dtype_is_moved_cast_and_reduced(gpu(), dtype)


def test_casts_round_and_saturate_as_on_the_cpu():
    halfway = 1 + 2.0**-11 + 2.0**-40  # Rounded to float32 first, it would round down after.
    x = np.array([np.nan, np.inf, -np.inf, 3e9, -3e9, 1e19, -1e19, -1.5, 255.9, 2.0**63, halfway])

    def function(*xs):
        return [gw.cast(x, to) for x in xs for to in ("uint8", "int32", "int64", "float16")]

    check_compiled(function, x, x.astype("float32"), target=gpu(), ulps=0)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_integers_wrap_and_keep_every_digit(dtype):
    bounds = np.iinfo(dtype)
    x = np.array([bounds.min, bounds.max, bounds.max - 2, -1, 7, 0]).astype(dtype)[:, None]
    y = np.array([-1, 1, 3, -5, bounds.max]).astype(dtype)

    def function(x, y):
        divisions = gw.floor_div(x, y), gw.truncate_div(x, y), gw.mod(x, y), gw.truncate_mod(x, y)
        return divisions, x + y, x - y, x * y, abs(x), x ** (y & 63), gw.minimum(x, y), ~x

    check_compiled(function, x, y, target=gpu())


@pytest.mark.parametrize("shape", [(70_001,), (3, 20_000), (20_000, 3), (300, 70), (9, 40, 33)])
def test_reductions_and_scans_of_any_proportions(shape):
    def function(x):
        return [
            (gw.sum(x, axis), gw.max(x, axis), gw.cumsum(x, axis, reverse=True))
            for axis in range(x.ndim)
        ]

    check_compiled(function, *normal(shape, dtype="float64"), target=gpu(), ulps=200)


def test_a_long_recurrence_is_cut_into_parts():
    slope = gw.grad(lambda x: gw.sum(gw.cumprod(gw.cos(x * 0.02))))
    check_compiled(slope, *normal(3000, dtype="float64"), target=gpu(), ulps=200)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_sums_stay_accurate(dtype):
    on_cpu.test_long_sums_stay_accurate(dtype, lambda f, x: compiled(f, x, target=gpu()))


def test_repeated_indices_add_up_in_order():
    table, terms = normal((11, 5), (700, 5))
    picks = np.random.default_rng(0).integers(0, 11, 700)
    slope = gw.grad(lambda table, picks, terms: gw.sum(gw.gather(table, picks) * terms))
    expected = np.zeros_like(table)
    np.add.at(expected, picks, terms)
    (found,) = compiled(slope, table, picks, terms, target=gpu())
    np.testing.assert_array_equal(found, expected)


def test_positions_past_32_bits(monkeypatch):
    monkeypatch.setattr(gpu(), "admit", lambda cost: None)  # Compiled, a range takes no memory.
    (found,) = compiled(lambda x: gw.arange(10**12)[:: -(10**11)] + x, np.array(1), target=gpu())
    assert found.tolist() == list(range(10**12, 0, -(10**11)))


def test_subnormal_numbers_are_kept():
    x = np.array([1e-40, -1e-45], "float32")
    doubled, is_positive = compiled(lambda x: (x * 2, x > 0), x, target=gpu())
    assert (doubled.tolist(), is_positive.tolist()) == ((x * 2).tolist(), [True, False])


def test_special_functions_and_routines_run_between_stretches():
    def function(a, table=np.arange(1.0, 5.0)):  # noqa: B008
        h = gw.exp(a * 0.1) + table
        factor = gw.cholesky(gw.matmul(h, h, False, True) + gw.eye(4, dtype="float64"))
        singular = gw.grad(lambda m: gw.sum(gw.slogdet(m)[1]))(gw.stack([h[0], h[0] * 0]))
        return gw.triangular_solve(factor, gw.lgamma(h)), gw.igamma_grad_a(h, 2.0), singular

    check_compiled(function, *normal((3, 4, 4), dtype="float64"), target=gpu(), ulps=2000)
