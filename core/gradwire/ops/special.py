"""Special functions."""

import importlib
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import DerivativeError
from gradwire.graph import Primitive, Tensor
from gradwire.ops.arithmetic import sign
from gradwire.ops.choosing import where
from gradwire.ops.declare import FLOAT, Unary, apply, unary
from gradwire.ops.transcendental import exp, log
from gradwire.primitives.elementwise import Rule, elementwise
from gradwire.primitives.operands import Operand
from gradwire.registry import op


def _lazily(module: str, name: str) -> Callable[..., Any]:
    """SciPy takes longer to import than the server takes to start."""
    return lambda *arrays: getattr(importlib.import_module(module), name)(*arrays)


def _scipy(name: str) -> Callable[..., Any]:
    return _lazily("scipy.special", name)


def _no_closed_form(name: str, argument: str) -> Rule:
    def refuse(*args: Tensor) -> NoReturn:
        raise DerivativeError(
            f"the derivative of {name} by {argument} has no closed form",
            f"pass {argument} through stop_gradient(), or differentiate by something else",
        )

    return refuse


def _function(name: str, doc: str, scipy_name: str, slope: Rule, flops: int = 200) -> Unary:
    return unary(
        name, doc, FLOAT, _scipy(scipy_name), lambda dx, y, x: dx * slope(y, x), flops=flops
    )


def _numpy_lgamma(x: Array) -> Any:
    y = np.asarray(_scipy("gammaln")(x))
    tiny = abs(x) < np.finfo(x.dtype).tiny  # SciPy's overflows for these.
    y[tiny] = -np.log(abs(x[tiny]))
    return y


def _bell(x: Tensor) -> Tensor:
    return exp(-(x * x)) * (2 / math.sqrt(math.pi))


def _i1e_slope(y: Tensor, x: Tensor) -> Tensor:
    # I1(x) / x is 0/0 at zero, and its derivatives cancel near it; its series does neither.
    near = abs(x) < 0.25
    quarter_square = where(near, x, 0) ** 2 / 4
    series = quarter_square * 0
    for k in reversed(range(7)):
        series = series * quarter_square + 0.5 / (math.factorial(k) * math.factorial(k + 1))
    ratio = where(near, series * exp(-abs(x)), y / where(near, 1, x))
    return bessel_i0e(x) - y * sign(x) - ratio


erf = _function("erf", "The error function.", "erf", lambda y, x: _bell(x), 30)
erfc = _function("erfc", "Compute `1 - erf(x)`, accurately.", "erfc", lambda y, x: -_bell(x), 40)
lgamma = unary(
    "lgamma",
    "Compute `log(abs(gamma(x)))`.",
    FLOAT,
    _numpy_lgamma,
    lambda dx, y, x: dx * digamma(x),
    flops=200,
)
digamma: Unary = _function(
    "digamma", "The derivative of `lgamma`.", "psi", lambda y, x: TRIGAMMA(x)
)
bessel_i0e: Unary = _function(
    "bessel_i0e",
    "The modified Bessel function of order 0, times `exp(-abs(x))`.",
    "i0e",
    lambda y, x: bessel_i1e(x) - sign(x) * y,
)
bessel_i1e: Unary = _function(
    "bessel_i1e",
    "The modified Bessel function of order 1, times `exp(-abs(x))`.",
    "i1e",
    _i1e_slope,
)


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    # At a = 1 and x = 0 the power x ** (a - 1) is 1, where 0 * log(0) would be NaN.
    return exp((a - 1) * log(where((a == 1) & (x == 0), 1, x)) - x - lgamma(a))


def _numpy_zeta(x: Array, q: Array) -> Any:
    # SciPy adds a term for each unit from a negative q up to zero.
    return _scipy("zeta")(x, np.where(q < -MOST_NEGATIVE_TERMS, np.nan, q))


def _numpy_polygamma(n: Array, x: Array) -> Any:
    n, x = n.astype(np.float64), x.astype(np.float64)
    y = np.asarray(_numpy_zeta(n + 1, x) * _scipy("gamma")(n + 1) * np.where(n % 2, 1, -1))
    y[n == 0] = _scipy("psi")(x[n == 0])
    return np.where((n >= 0) & (n % 1 == 0), y, np.nan)


MOST_NEGATIVE_TERMS = 10_000
IGAMMA = elementwise(
    "igamma",
    _scipy("gammainc"),
    lambda da, y, a, x: da * igamma_grad_a(a, x),
    lambda dx, y, a, x: dx * _gamma_density(a, x),
    flops=1000,
)
IGAMMAC = elementwise(
    "igammac",
    _scipy("gammaincc"),
    lambda da, y, a, x: da * -igamma_grad_a(a, x),
    lambda dx, y, a, x: dx * -_gamma_density(a, x),
    flops=1000,
)
IGAMMA_GRAD_A = elementwise(
    "igamma_grad_a",
    _lazily("gradwire.ops.incomplete_gamma", "slope_by_a"),
    _no_closed_form("igamma_grad_a", "a"),
    lambda dx, y, a, x: (
        dx * where((x == 0) & (a > 1), 0, _gamma_density(a, x) * (log(x) - digamma(a)))
    ),
    flops=5000,
)
TRIGAMMA: Primitive = elementwise(  # The one order that is needed often enough to compile.
    "trigamma",
    lambda x: _numpy_polygamma(np.ones_like(x), x),
    lambda dx, y, x: dx * polygamma(2, x),
    flops=2000,
)
POLYGAMMA = elementwise(
    "polygamma",
    _numpy_polygamma,
    _no_closed_form("polygamma", "n"),
    lambda dx, y, n, x: dx * polygamma(n + 1, x),
    flops=2000,
)
ZETA = elementwise(
    "zeta",
    _numpy_zeta,
    _no_closed_form("zeta", "x"),
    lambda dq, y, x, q: dq * (-x * zeta(x + 1, q)),
    flops=2000,
)


@op
def igamma(a: Operand, x: Operand) -> Tensor:
    """The regularised lower incomplete gamma function."""
    return apply(IGAMMA, FLOAT, a, x)


@op
def igammac(a: Operand, x: Operand) -> Tensor:
    """The regularised upper incomplete gamma function."""
    return apply(IGAMMAC, FLOAT, a, x)


@op
def igamma_grad_a(a: Operand, x: Operand) -> Tensor:
    """The derivative of `igamma` by `a`. It has no derivative by `a` itself."""
    return apply(IGAMMA_GRAD_A, FLOAT, a, x)


@op
def polygamma(n: Operand, x: Operand) -> Tensor:
    """The `n`th derivative of `digamma`; NaN for `x` below -10,000. No derivative by `n`."""
    return apply(POLYGAMMA, FLOAT, n, x)


@op
def zeta(x: Operand, q: Operand) -> Tensor:
    """The Hurwitz zeta function; NaN for `q` below -10,000. No derivative by `x`."""
    return apply(ZETA, FLOAT, x, q)
