"""Vectorised gamma and Bessel functions. float32 is worked in float64, on shorter polynomials."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradwire.cpu.transcendental import FUNCTIONS as ELEMENTARY
from gradwire.cpu.transcendental import log, or_libm, polynomial
from gradwire.native.builder import Variable
from gradwire.native.values import F64, Value
from gradwire.ops.special import MOST_NEGATIVE_TERMS

_ASYMPTOTIC = 8  # From here on, the functions follow their series in 1 / x.
_DIGAMMA_ROOT = (1.4616321449683622, 9.549995429965697e-17)


def _bessel(order: int) -> Callable[[Value, int], Value]:
    def function(x: Value, bits: int) -> Value:
        a = abs(x)
        is_near = a < _ASYMPTOTIC
        inverse = 1 / is_near.choose(a + 8, a)
        near = polynomial(f"i{order}e_near", a.fma(3, -8) * inverse, bits) * inverse
        far = polynomial(f"i{order}e_far", inverse.fma(16, -1), bits) / a.intrinsic("sqrt")
        if not order:
            return is_near.choose(near, far)
        size = is_near.choose(near * inverse * a, far)
        return (x < 0).choose(-size, size)

    return function


def _near(name: str, x: Value, bits: int) -> Value:
    """A fit from 1 to 8, which is taken at `x + 1` for `x` below 1."""
    y = (x < 1).choose(x + 1, x).at_most(_ASYMPTOTIC)
    return polynomial(name, (y - 3) / (y + 3), bits)


def _lgamma(x: Value, bits: int) -> Value:
    is_small, logarithm, inverse = x < 1, log(x), 1 / x
    zeros = (x - 1) * is_small.choose(x, x - 2)
    near = zeros.fma(_near("lgamma_near", x, bits), is_small.choose(-logarithm, 0))
    series = polynomial("lgamma_far", inverse * inverse, bits).fma(
        inverse, math.log(2 * math.pi) / 2 - 0.5
    )
    y = (x < _ASYMPTOTIC).choose(near, (x - 0.5).fma(logarithm - 1, series))
    return x.eq(-math.inf).choose(x, or_libm(y, x < 0, "lgamma", x))


@contextmanager
def _reflecting(x: Value) -> Iterator[Value]:
    """Where some of `x` is negative, give pi times its distance from the nearest integer."""
    with x.function.when((x < 0).any(), rare=True):
        yield (x - x.intrinsic("rint")) * math.pi


def _digamma(x: Value, bits: int) -> Value:
    a = (x < 0).choose(1 - x, x)
    is_small, inverse, (root, low) = a < 1, 1 / a, _DIGAMMA_ROOT
    from_root = a - is_small.choose(a.like(root - 1), root) - low
    near = from_root.fma(_near("digamma_near", a, bits), is_small.choose(-inverse, 0))
    square = inverse * inverse
    far = log(a) - square.fma(polynomial("digamma_far", square, bits), inverse * 0.5)
    y = Variable((a < _ASYMPTOTIC).choose(near, far))
    with _reflecting(x) as angle:
        reflected = angle.eq(0).choose(math.nan, y.get() - math.pi / ELEMENTARY["tan"](angle))
        y.set((x < 0).choose(reflected, y.get()))
    return y.get()


def _trigamma(x: Value, bits: int) -> Value:
    a = (x < 0).choose(1 - x, x)
    is_small, inverse = a < 1, 1 / a
    square, quotient = (
        inverse * inverse,
        _near("trigamma_near", a, bits) / is_small.choose(a + 1, a),
    )
    far = inverse.fma(polynomial("trigamma_far", square, bits), square * 0.5)
    y = Variable((a < _ASYMPTOTIC).choose(quotient + is_small.choose(square, 0), far))
    with _reflecting(x) as angle:
        pole = math.pi / ELEMENTARY["sin"](angle)
        reflected = (x < -MOST_NEGATIVE_TERMS).choose(math.nan, pole * pole - y.get())
        y.set((x < 0).choose(reflected, y.get()))
    return y.get()


def _in_float64(function: Callable[[Value, int], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x.to(F64), x.type.bits).to(x.type)


FUNCTIONS = {
    "bessel_i0e": _in_float64(_bessel(0)),
    "bessel_i1e": _in_float64(_bessel(1)),
    "lgamma": _in_float64(_lgamma),
    "digamma": _in_float64(_digamma),
    "trigamma": _in_float64(_trigamma),
}
