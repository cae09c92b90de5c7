"""Every row of the op table goes through every check."""

import itertools

import numpy as np
import pytest

import gradwire as gw
from gradwire.registry import OPS
from gradwire.transforms.trees import leaves
from tests.agreement import check_compiled
from tests.core.op_table import ROWS
from tests.gpu.cards import gpu, sample

STEP = 1e-5
NARROW = {"float64": "float32", "complex128": "complex64", "int64": "int32"}
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.0, -2.5]


def noise_like(x, rng):
    noise = rng.normal(size=x.shape) + 1j * rng.normal(size=x.shape)
    return np.asarray(noise if x.dtype.kind == "c" else noise.real)


def differentiable(row, xs, rng):
    """Give a scalar function of the inputs that have derivatives, and their values."""
    wrt = [n for n, x in enumerate(xs) if x.dtype.kind in "fc"] if row.wrt is None else row.wrt
    weights = [noise_like(y, rng) for y in leaves(row(*xs))]

    def scalar(values):
        given = dict(zip(wrt, values, strict=True))
        ys = leaves(row(*[given.get(n, x) for n, x in enumerate(xs)]))
        # The sine gives a linear op a second derivative to get wrong.
        terms = (gw.sum(gw.sin(gw.real(y * w) * 0.3)) for y, w in zip(ys, weights, strict=True))
        return gw.add_n(list(terms))

    return scalar, tuple(xs[n] for n in wrt)


def check_slope(scalar, xs, rng):
    """Forward and reverse mode must both match a central difference, along a random direction."""
    dxs = tuple(noise_like(x, rng) for x in xs)
    above, below = (
        scalar(tuple(np.asarray(x + step * dx) for x, dx in zip(xs, dxs, strict=True)))
        for step in (STEP, -STEP)
    )
    reverse = sum(np.vdot(g, dx).real for g, dx in zip(gw.grad(scalar)(xs), dxs, strict=True))
    for slope in (reverse, gw.jvp(scalar, [xs], [dxs])[1]):
        np.testing.assert_allclose(slope, (above - below) / (2 * STEP), rtol=2e-5, atol=1e-8)


def matches_reference(row, xs, rng):
    for actual, expected in zip(leaves(row(*xs)), leaves(row.expected(*xs)), strict=True):
        assert actual.shape == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)


def matches_reference_in_half_precision(row, xs, rng):
    halves = [x.astype("float16") if x.dtype.kind == "f" else x for x in xs]
    exact = [half.astype(x.dtype) for half, x in zip(halves, xs, strict=True)]
    for actual, expected in zip(leaves(row(*halves)), leaves(row.expected(*exact)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=5e-3, atol=5e-3)


def first_derivatives_match_differences(row, xs, rng):
    check_slope(*differentiable(row, xs, rng), rng)


def second_derivatives_match_differences(row, xs, rng):
    scalar, xs = differentiable(row, xs, rng)
    dxs = tuple(noise_like(x, rng) for x in xs)

    def by_reverse(values):
        pairs = zip(gw.grad(scalar)(values), dxs, strict=True)
        return gw.add_n([gw.sum(gw.real(g * dx)) for g, dx in pairs])

    check_slope(by_reverse, xs, rng)
    check_slope(lambda values: gw.jvp(scalar, [values], [dxs])[1], xs, rng)


def vmap_matches_loop(row, xs, rng):
    examples = [[make(rng) for make in row.inputs] for _ in range(3)]
    for axes in itertools.product([None, 0, -1], repeat=len(xs)):
        if set(axes) == {None}:
            continue
        calls = [
            [x if a is None else e for x, e, a in zip(xs, one, axes, strict=True)]
            for one in examples
        ]
        columns = zip(zip(*calls, strict=True), axes, strict=True)
        stacked = [column[0] if a is None else np.stack(column, a) for column, a in columns]
        looped = zip(*[leaves(row(*call)) for call in calls], strict=True)
        for actual, expected in zip(leaves(gw.vmap(row, axes)(*stacked)), looped, strict=True):
            np.testing.assert_allclose(actual, np.stack(expected), rtol=1e-12, atol=1e-13)


def vmap_over_nothing_is_empty(row, xs, rng):
    empty = [np.zeros((0, *x.shape), x.dtype) for x in xs]
    for actual, one in zip(leaves(gw.jit(gw.vmap(row))(*empty)), leaves(row(*xs)), strict=True):
        assert (actual.shape, actual.dtype) == ((0, *one.shape), one.dtype)


def compiled_matches_interpreted(row, xs, rng, target=None):
    """In both widths, on enough examples to fill vectors and leave a tail."""
    wrt = [n for n, x in enumerate(xs) if x.dtype.kind in "fc"] if row.wrt is None else row.wrt

    def total(*values):
        return gw.add_n([gw.sum(gw.real(y * y) * 1.5) for y in leaves(row(*values))])

    def with_gradients(*values):
        return row(*values), gw.grad(total, list(wrt))(*values)

    wide = [np.stack([make(rng) for _ in range(19)]) for make in row.inputs]
    for batch in (wide, [x.astype(NARROW.get(x.dtype.name, x.dtype)) for x in wide]):
        check_compiled(gw.vmap(with_gradients), *batch, target=target, ulps=200)


def compiled_matches_on_special_values(row, xs, rng, target=None):
    def sprinkled(make):
        x = np.stack([make(rng) for _ in range(70)])
        if x.dtype.kind != "f" or row.name == "cholesky":
            return x
        return np.where(rng.random(x.shape) < 0.6, rng.choice(SPECIAL, x.shape), x).astype(
            "float32"
        )

    check_compiled(gw.vmap(row), *map(sprinkled, row.inputs), target=target, ulps=200)


def has_derivatives(row):
    rng = np.random.default_rng(0)
    return row.wrt != () and any(make(rng).dtype.kind in "fc" for make in row.inputs)


CHECKS = [
    matches_reference,
    matches_reference_in_half_precision,
    vmap_matches_loop,
    vmap_over_nothing_is_empty,
    compiled_matches_interpreted,
    compiled_matches_on_special_values,
]
DERIVATIVE_CHECKS = [first_derivatives_match_differences, second_derivatives_match_differences]


@pytest.mark.parametrize(
    ("row", "check"),
    [
        pytest.param(row, check, id=f"{row.name}-{check.__name__}-")
        for row in ROWS
        for check in CHECKS + DERIVATIVE_CHECKS * has_derivatives(row)
    ],
)
def test_op(row, check):
    rng = np.random.default_rng(7)
    check(row, [make(rng) for make in row.inputs], rng)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "check", [compiled_matches_interpreted, compiled_matches_on_special_values]
)
@pytest.mark.parametrize("row", sample(ROWS, 8), ids=lambda row: row.name)
def test_op_on_gpu(row, check):
    rng = np.random.default_rng(7)
    check(row, [make(rng) for make in row.inputs], rng, gpu())


def test_every_op_has_a_row():
    assert {row.name for row in ROWS} == set(OPS)
