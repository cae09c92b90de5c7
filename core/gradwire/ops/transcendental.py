"""Powers, logarithms and trigonometry."""

import numpy as np

from gradwire.graph import Tensor
from gradwire.ops.arithmetic import HYPOT, div_no_nan
from gradwire.ops.choosing import where
from gradwire.ops.declare import FLOAT, INEXACT, NUMBER, Unary, agree, apply, unary
from gradwire.primitives.elementwise import Rule, elementwise, require
from gradwire.primitives.movement import full_like
from gradwire.primitives.operands import WEAK, Operand
from gradwire.registry import op


def _function(name: str, doc: str, numpy: np.ufunc, slope: Rule) -> Unary:
    """Declare a function by its `slope(y, x)`."""
    return unary(name, doc, INEXACT, numpy, lambda dx, y, x: dx * slope(y, x), flops=20)


sqrt = unary("sqrt", "The square root.", INEXACT, np.sqrt, lambda dx, y, x: dx / (2 * y), flops=4)
rsqrt = unary(
    "rsqrt",
    "Compute `1 / sqrt(x)`.",
    INEXACT,
    None,
    lambda dx, y, x: dx * (-0.5 * y * y * y),
    formula=lambda x: 1 / sqrt(x),
)
exp = _function("exp", "The exponential.", np.exp, lambda y, x: y)
expm1 = _function(
    "expm1", "Compute `exp(x) - 1`, accurately near 0.", np.expm1, lambda y, x: exp(x)
)
log = unary("log", "The natural logarithm.", INEXACT, np.log, lambda dx, y, x: dx / x, flops=20)
log1p = _function(
    "log1p", "Compute `log(1 + x)`, accurately near 0.", np.log1p, lambda y, x: 1 / (1 + x)
)
sin: Unary = _function("sin", "The sine.", np.sin, lambda y, x: cos(x))
cos: Unary = _function("cos", "The cosine.", np.cos, lambda y, x: -sin(x))
tan = _function("tan", "The tangent.", np.tan, lambda y, x: 1 + y * y)
asin = _function("asin", "The inverse sine.", np.arcsin, lambda y, x: rsqrt((1 - x) * (1 + x)))
acos = _function("acos", "The inverse cosine.", np.arccos, lambda y, x: -rsqrt((1 - x) * (1 + x)))
atan = _function("atan", "The inverse tangent.", np.arctan, lambda y, x: 1 / (1 + x * x))
sinh: Unary = _function("sinh", "The hyperbolic sine.", np.sinh, lambda y, x: cosh(x))
cosh: Unary = _function("cosh", "The hyperbolic cosine.", np.cosh, lambda y, x: sinh(x))
tanh = _function("tanh", "The hyperbolic tangent.", np.tanh, lambda y, x: 1 - y * y)
asinh = _function(
    "asinh", "The inverse hyperbolic sine.", np.arcsinh, lambda y, x: rsqrt(x * x + 1)
)
acosh = _function(
    "acosh",
    "The inverse hyperbolic cosine.",
    np.arccosh,
    # One root of the product would land on the wrong branch for some complex numbers.
    lambda y, x: rsqrt(x - 1) * rsqrt(x + 1) if x.dtype.kind == "c" else rsqrt((x - 1) * (x + 1)),
)
atanh = _function(
    "atanh", "The inverse hyperbolic tangent.", np.arctanh, lambda y, x: 1 / ((1 - x) * (1 + x))
)


def _over_squared_length(value: Tensor, y: Tensor, x: Tensor) -> Tensor:
    inverse = div_no_nan(1, HYPOT(x, y))
    return value * inverse * inverse


ATAN2 = elementwise(
    "atan2",
    np.arctan2,
    lambda dy, z, y, x: dy * _over_squared_length(x, y, x),
    lambda dx, z, y, x: dx * _over_squared_length(-y, y, x),
    flops=30,
)


@op
def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y)."""
    return apply(ATAN2, FLOAT, y, x)


def _pow_base_slope(dx: Tensor, z: Tensor, x: Tensor, y: Tensor) -> Tensor:
    # 0 ** -1 would turn the slope of the constant x ** 0 into NaN.
    return dx * (y * POW(x, where((y == 0) & (x == 0), 1, y - 1)))


def _pow_exponent_slope(dy: Tensor, z: Tensor, x: Tensor, y: Tensor) -> Tensor:
    flat = (x == 0) if x.dtype.kind == "c" else (x == 0) & (y >= 0)
    return dy * (z * log(where(flat, 1, x)))


POW = elementwise("pow", np.power, _pow_base_slope, _pow_exponent_slope, flops=60)
_MULTIPLIED_UP_TO = 4  # Beyond this, repeated products of floats lose more digits than pow does.


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent <= 1:
        return x if exponent else full_like(x, 1)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@op
def pow(x: Operand, y: Operand) -> Tensor:
    """Compute `x ** y`. An integer takes no negative power."""
    if isinstance(x, Tensor) and x.primitive is WEAK:
        return apply(POW, NUMBER, x, y)
    base, exponent = agree(NUMBER, x, y)
    is_integer = base.dtype.kind in "iu"
    if isinstance(y, int | float):
        if y >= 0 and (is_integer or y in range(_MULTIPLIED_UP_TO + 1)):
            return _whole_power(base, int(y))
        if y in (-1, -2) and not is_integer:
            return _whole_power(1 / base, -int(y))
        if abs(y) == 0.5:
            return sqrt(base) if y > 0 else rsqrt(base)
    if is_integer:
        problem = "an integer cannot be raised to the negative power {}"
        exponent = require(exponent >= 0, exponent, problem, "cast the base to a float dtype")
    return POW(base, exponent)
