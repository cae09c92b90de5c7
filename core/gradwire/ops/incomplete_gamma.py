"""The derivative of the regularised incomplete gamma function P(a, x) by a, which SciPy lacks."""

import numpy as np
from scipy import special

from gradwire.dtypes import Array

_LARGE_A = 200  # The series and the fraction need about 10 * sqrt(a) terms.
_MOST_TERMS = 400


def slope_by_a(a: Array, x: Array) -> Array:
    tolerance = float(np.finfo(a.dtype).eps) / 4
    a, x = a.astype(np.float64), x.astype(np.float64)
    slope = np.where((a > 0) & (x >= 0), 0.0, np.nan)
    inside = (a > 0) & (x > 0) & np.isfinite(a) & np.isfinite(x)
    large, below = a > _LARGE_A, x < a + 4
    for method, chosen in ((_series, ~large & below), (_fraction, ~large & ~below)):
        chosen = chosen & inside
        slope[chosen] = method(a[chosen], x[chosen], tolerance)
    slope[large & inside] = _differences(a[large & inside], x[large & inside])
    return slope


def _series(a: Array, x: Array, tolerance: float) -> Array:
    """P is x^a e^-x / gamma(a + 1) times the sum over n of x^n / ((a + 1) ... (a + n))."""
    term, weight = np.ones_like(x), np.log(x) - special.psi(a + 1)
    total = weight.copy()
    for n in range(1, _MOST_TERMS):
        inverse = 1 / (a + n)
        term *= x * inverse
        weight -= inverse
        total += term * weight
        if n % 4 == 0 and (term <= tolerance * abs(total)).all():
            break
    result: Array = total * np.exp(a * np.log(x) - x - special.gammaln(a + 1))
    return result


def _fraction(a: Array, x: Array, tolerance: float) -> Array:
    """1 - P is x^a e^-x / gamma(a) over Legendre's continued fraction, taken from its tail."""
    depth = int(-np.log(tolerance) + 5 * np.sqrt(a.max(initial=0)))
    value, slope = x + 2 * depth + 1 - a, -np.ones_like(x)
    for n in range(depth, 0, -1):
        quotient = n * (a - n) / value
        slope = (n - quotient * slope) / value - 1
        value = x + (2 * n - 1) - a + quotient
    front = np.exp(a * np.log(x) - x - special.gammaln(a))
    result: Array = front / value * (slope / value + special.psi(a) - np.log(x))
    return result


def _differences(a: Array, x: Array) -> Array:
    """Sixth-order differences of whichever of P and 1 - P is small, so that no digits cancel."""
    step = 0.02 / np.maximum(a**-0.5, abs(np.log(x / a)))
    slope = np.zeros_like(x)
    for distance, weight in ((1, 45), (2, -9), (3, 1)):
        for side in (1, -1):
            at = a + side * distance * step
            slope += (
                side * weight * np.where(x < a, special.gammainc(at, x), -special.gammaincc(at, x))
            )
    result: Array = slope / (60 * step)
    return result
