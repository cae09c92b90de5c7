"""Arithmetic and rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire.dtypes import Array, highest, lowest
from gradwire.graph import Primitive, Tensor
from gradwire.ops.choosing import where
from gradwire.ops.declare import (
    ANY,
    INEXACT,
    NUMBER,
    ORDERED,
    REAL_NUMBER,
    Unary,
    agree,
    apply,
    binary,
    unary,
)
from gradwire.primitives.elementwise import IMAG, REAL, elementwise, require
from gradwire.primitives.movement import full_like
from gradwire.primitives.operands import Operand, as_tensor, check_kind
from gradwire.primitives.rules import with_operand
from gradwire.registry import named_op, op


def _scale_transpose(dy: Tensor, y: Tensor, position: int) -> Tensor:
    return with_operand(y, position, dy)


add = binary(
    "add",
    "Compute `x + y`.",
    ANY,
    np.add,
    lambda dx, *_: dx,
    lambda dy, *_: dy,
    transpose=lambda dy, *_: dy,
)
subtract = binary(
    "subtract",
    "Compute `x - y`.",
    NUMBER,
    np.subtract,
    lambda dx, *_: dx,
    lambda dy, *_: -dy,
    transpose=lambda dy, y, position: -dy if position else dy,
)
multiply = binary(
    "multiply",
    "Compute `x * y`.",
    ANY,
    np.multiply,
    lambda dx, z, x, y: dx * y,
    lambda dy, z, x, y: x * dy,
    transpose=_scale_transpose,
)
divide = binary(
    "divide",
    "Compute `x / y`; integers give float32.",
    INEXACT,
    np.divide,
    lambda dx, z, x, y: dx / y,
    lambda dy, z, x, y: dy * (-z / y),
    transpose=_scale_transpose,
    flops=4,
)
negative = unary(
    "negative", "Compute `-x`.", NUMBER, np.negative, lambda dx, *_: -dx, transpose=lambda d, *_: -d
)


@op
def reciprocal(x: Operand) -> Tensor:
    """Compute `1 / x`."""
    return divide(1, x)


@op
def square(x: Operand) -> Tensor:
    """Compute `x * x`."""
    return multiply(x, x)


@op
def squared_difference(x: Operand, y: Operand) -> Tensor:
    """Compute `(x - y) ** 2`."""
    return square(subtract(x, y))


@op
def div_no_nan(x: Operand, y: Operand) -> Tensor:
    """Compute `x / y`, with 0 where `y` is 0."""
    x, y = agree(INEXACT, x, y)
    return where(y == 0, 0, x / where(y == 0, 1, y))


ABS = elementwise("abs", np.abs, lambda dx, y, x: dx * sign(x))
HYPOT = elementwise(
    "hypot",
    np.hypot,
    lambda dx, z, x, y: dx * div_no_nan(x, z),
    lambda dy, z, x, y: dy * div_no_nan(y, z),
    flops=10,
)
SIGN = elementwise("sign", np.sign, formula=lambda x: where(x > 0, 1, where(x < 0, -1, x + 0)))
COPYSIGN = elementwise("copysign", np.copysign)


@op
def abs(x: Operand) -> Tensor:
    """The absolute value, or a complex number's modulus. The slope at 0 is 0."""
    if isinstance(x, Tensor) and x.dtype.kind == "f":
        return apply(ABS, "f", x)
    x = as_tensor(x)
    if x.dtype.kind == "c":
        return HYPOT(REAL(x), IMAG(x))
    return x if x.dtype.kind in "bu" else ABS(x)


@op
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1; for a complex number, `x / abs(x)`."""
    if x.dtype.kind == "c":
        return div_no_nan(x, abs(x))
    return where(x > 0, 1, x) if x.dtype.kind == "u" else x if x.dtype.kind == "b" else SIGN(x)


def _rounding(name: str, doc: str, primitive: Primitive) -> Unary:
    def function(x: Operand) -> Tensor:
        x = check_kind(as_tensor(x), ORDERED)
        return primitive(x) if x.dtype.kind == "f" else x

    return named_op(name, doc, function)


RINT = elementwise("rint", np.rint)
TRUNC = elementwise("trunc", np.trunc)
floor = _rounding("floor", "Round down.", elementwise("floor", np.floor))
ceil = _rounding("ceil", "Round up.", elementwise("ceil", np.ceil))
rint = _rounding("rint", "Round to the nearest whole number, half to even.", RINT)
round = _rounding("round", "The same as `rint`.", RINT)


def _ordering_zeros(pick: np.ufunc, combine_signs: np.ufunc) -> Callable[[Array, Array], Any]:
    """NumPy leaves the choice between 0.0 and -0.0 to the processor; here -0.0 is the smaller."""

    def numpy(x: Array, y: Array) -> Any:
        z = pick(x, y)
        if x.dtype.kind != "f" or z.all():
            return z
        return np.where(z == 0, np.where(combine_signs(np.signbit(x), np.signbit(y)), -0.0, 0.0), z)

    return numpy


def _share(dx: Tensor, tied: Tensor, loses: Tensor) -> Tensor:
    return where(loses, 0, where(tied, dx * 0.5, dx))


maximum = binary(
    "maximum",
    "The larger of the two. NaN passes through, and a tie shares the gradient.",
    ORDERED,
    _ordering_zeros(np.maximum, np.logical_and),
    lambda dx, z, x, y: _share(dx, x == y, x < y),
    lambda dy, z, x, y: _share(dy, x == y, y < x),
)
minimum = binary(
    "minimum",
    "The smaller of the two. NaN passes through, and a tie shares the gradient.",
    ORDERED,
    _ordering_zeros(np.minimum, np.logical_or),
    lambda dx, z, x, y: _share(dx, x == y, y < x),
    lambda dy, z, x, y: _share(dy, x == y, x < y),
)
CLIP = elementwise(
    "clip",
    None,
    lambda dx, y, x, low, high: where((low <= x) & (x <= high), dx, 0),
    lambda dlow, y, x, low, high: where((x < low) & (low <= high), dlow, 0),
    lambda dhigh, y, x, low, high: where((high < x) | (high < low), dhigh, 0),
    formula=lambda x, low, high: minimum(maximum(x, low), high),
)


@op
def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """Keep `x` between two bounds, either of which may be None. The slope at a bound is 1."""
    x = agree(ORDERED, x, *[bound for bound in (low, high) if bound is not None])[0]
    return apply(
        CLIP,
        ORDERED,
        x,
        full_like(x, lowest(x.dtype)) if low is None else low,
        full_like(x, highest(x.dtype)) if high is None else high,
    )


def _needs_step_down(remainder: Tensor, y: Tensor) -> Tensor:
    return (remainder != 0) & ((remainder < 0) != (y < 0))


def _floor_mod_formula(x: Tensor, y: Tensor) -> Tensor:
    remainder = TRUNCATE_MOD(x, y)
    moved = where(_needs_step_down(remainder, y), remainder + y, remainder)
    return where(remainder == 0, COPYSIGN(remainder, y), moved) if x.dtype.kind == "f" else moved


def _floor_div_formula(x: Tensor, y: Tensor) -> Tensor:
    remainder = TRUNCATE_MOD(x, y)
    # Flooring x / y would be wrong where the division rounds up to a whole number.
    quotient = RINT((x - remainder) / y) if x.dtype.kind == "f" else QUOTIENT(x, y)
    quotient = where(_needs_step_down(remainder, y), quotient - 1, quotient)
    return where(y == 0, x / y, COPYSIGN(quotient, x / y)) if x.dtype.kind == "f" else quotient


QUOTIENT = elementwise("quotient", lambda x, y: (x - np.fmod(x, y)) // y, flops=10)
FLOOR_DIV = elementwise("floor_div", np.floor_divide, formula=_floor_div_formula, flops=30)
FLOOR_MOD = elementwise(
    "floor_mod",
    np.mod,
    lambda dx, *_: dx,
    lambda dy, z, x, y: dy * -FLOOR_DIV(x, y),
    formula=_floor_mod_formula,
    flops=30,
)
TRUNCATE_MOD = elementwise(
    "truncate_mod",
    np.fmod,
    lambda dx, *_: dx,
    lambda dy, z, x, y: dy * -RINT((x - z) / y),
    flops=20,
)


def _division(x: Operand, y: Operand) -> tuple[Tensor, Tensor]:
    x, y = agree(REAL_NUMBER, x, y)
    if x.dtype.kind != "f":
        y = require(y != 0, y, "integer division by zero", "divide by a non-zero value", 1)
    return x, y


@op
def floor_div(x: Operand, y: Operand) -> Tensor:
    """Compute `x // y`, rounding down."""
    return FLOOR_DIV(*_division(x, y))


@op
def floor_mod(x: Operand, y: Operand) -> Tensor:
    """Compute `x % y`, which has the sign of `y`."""
    return FLOOR_MOD(*_division(x, y))


@op
def mod(x: Operand, y: Operand) -> Tensor:
    """The same as `floor_mod`."""
    return floor_mod(x, y)


@op
def truncate_div(x: Operand, y: Operand) -> Tensor:
    """Divide, rounding toward zero."""
    x, y = _division(x, y)
    return TRUNC(x / y) if x.dtype.kind == "f" else QUOTIENT(x, y)


@op
def truncate_mod(x: Operand, y: Operand) -> Tensor:
    """The remainder of `truncate_div`, which has the sign of `x`."""
    return TRUNCATE_MOD(*_division(x, y))
