"""The compiled functions against mpmath, in ulps, over each dtype's whole range."""

import mpmath
import numpy as np
import pytest
from scipy import special

import gradwire as gw
from tests.agreement import TARGETS, compiled

mp = mpmath.mp.clone()
mp.prec = 120
MOST_ULPS = 5
NAMES = [
    "exp",
    "expm1",
    "log",
    "log1p",
    "tanh",
    "erf",
    "erfc",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
    "sigmoid",
    "softplus",
]
IN_FLOAT64 = {
    "erf": special.erf,
    "erfc": special.erfc,
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mod": np.mod,
}
EXACT = {
    "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "softplus": lambda x: mp.log1p(mp.exp(x)),
    "pow": mp.power,
}


def samples(dtype, count, seed=0):
    """Random bit patterns cover every exponent; the rest is where the functions change most."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    edges = [
        0,
        np.inf,
        np.nan,
        1,
        0.5,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        np.log(info.max),
    ]
    parts = [
        np.frombuffer(rng.bytes(count * info.dtype.itemsize), dtype),
        *(
            rng.uniform(-limit, limit, count)
            for limit in (1, 6, 30, 1.2 * float(np.log(info.max)), 7e4)
        ),
        1 + rng.normal(size=count) * 1e-3,
        rng.integers(1, 1000, count) * (np.pi / 2),
        edges,
        np.negative(edges),
    ]
    with np.errstate(invalid="ignore"):
        return np.concatenate([np.asarray(part, dtype) for part in parts])


def worst_ulps(name, actual, *xs):
    """float32 is judged by float64, and float64 by mpmath wherever the result is ordinary."""
    with np.errstate(all="ignore"):
        wide = (IN_FLOAT64.get(name) or getattr(np, name))(*(x.astype("float64") for x in xs))
        rounded = wide.astype(actual.dtype)
        ordinary = np.isfinite(rounded) & (rounded != 0) & np.isfinite(xs).all(0)
        tiny = (rounded == 0) & np.isfinite(xs).all(0) & (actual != 0)  # SciPy flushes subnormals.
        assert (abs(actual[tiny]) < np.finfo(actual.dtype).tiny).all()
        np.testing.assert_array_equal(actual[~ordinary & ~tiny], rounded[~ordinary & ~tiny])
        np.testing.assert_array_equal(
            np.signbit(actual[rounded == 0]), np.signbit(rounded[rounded == 0])
        )
        errors = abs(actual - wide)
        if actual.dtype == "float64" and name != "mod":
            exact = EXACT.get(name) or getattr(mp, name)
            for at in np.flatnonzero(ordinary & (errors > 0) & (abs(xs[0]) < 1e30)):
                errors[at] = abs(exact(*(mp.mpf(x[at]) for x in xs)) - mp.mpf(actual[at]))
        return (errors / abs(np.spacing(abs(rounded))))[ordinary].max()


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize(("dtype", "count"), [("float32", 50_000), ("float64", 1000)])
@pytest.mark.parametrize("name", NAMES)
def test_functions_of_one_number(name, dtype, count, target):
    x = samples(dtype, count)
    (actual,) = compiled(getattr(gw, name), x, target=target)
    assert worst_ulps(name, actual, x) <= MOST_ULPS


@pytest.mark.parametrize(("dtype", "count"), [("float32", 50_000), ("float64", 1000)])
@pytest.mark.parametrize("name", ["pow", "atan2", "hypot", "mod"])
def test_functions_of_two_numbers(name, dtype, count):
    x, y = samples(dtype, count), np.random.default_rng(2).permutation(samples(dtype, count, 1))
    edges = np.meshgrid(x[-18:], [*x[-18:], 2, 3, -2, -3])
    x, y = (
        np.concatenate([a, edge.ravel()], dtype=dtype)
        for a, edge in zip((x, y), edges, strict=True)
    )
    function = (lambda x, y: abs(gw.complex(x, y))) if name == "hypot" else getattr(gw, name)
    (actual,) = compiled(function, x, y)
    assert worst_ulps(name, actual, x, y) <= MOST_ULPS


SPECIAL = {
    "bessel_i0e": (gw.bessel_i0e, lambda x: mp.besseli(0, x) * mp.exp(-x)),
    "bessel_i1e": (gw.bessel_i1e, lambda x: mp.besseli(1, x) * mp.exp(-x)),
    "lgamma": (gw.lgamma, mp.loggamma),
    "digamma": (gw.digamma, mp.digamma),
    "trigamma": (gw.grad(lambda x: gw.sum(gw.digamma(x))), lambda x: mp.psi(1, x)),
}


@pytest.mark.parametrize(("dtype", "most"), [("float32", 0.55), ("float64", 6)])
@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions(name, dtype, most):
    """Positive numbers are judged by mpmath. The rest, where digits cancel, by SciPy."""
    (function, exact), x = SPECIAL[name], samples(dtype, 100)
    x = np.concatenate([x, np.arange(-4, 10, dtype=dtype)])
    expected = function(x)
    ordinary = np.isfinite(expected) & (expected != 0) & (x > 0)
    wanted = [exact(mp.mpf(float(one))) for one in x[ordinary]]
    for target in TARGETS.values():
        (actual,) = compiled(function, x, target=target)
        rtol, atol = 2e-7 if dtype == "float32" else 1e-9, np.finfo(dtype).smallest_subnormal
        np.testing.assert_allclose(actual, expected, rtol, atol)
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
        errors = [float(abs(float(y) - z)) for y, z in zip(actual[ordinary], wanted, strict=True)]
        assert (errors / np.spacing(abs(expected[ordinary]))).max() <= most


@pytest.mark.parametrize("a", [1e-3, 0.3, 1, 2.5, 17, 150, 900, 20_000])
def test_igamma_grad_a(a):
    xs = np.array([a * 0.5, a * 0.97, a, a + 3.9, a + 4.1, a + 3 * a**0.5 + 9])

    def slope(x):  # Of whichever side is small, so that no digits cancel.
        ends, sign = ((0, x), 1) if x < a else ((x, mp.inf), -1)
        return sign * mp.diff(lambda b: mp.gammainc(b, *ends, regularized=True), a)

    expected = [float(slope(x)) for x in xs]
    np.testing.assert_allclose(gw.igamma_grad_a(a, xs), expected, rtol=1e-9, atol=1e-300)
