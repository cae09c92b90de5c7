"""Comparisons and logic."""

import math

import numpy as np

from gradwire.dtypes import BOOL, INT64
from gradwire.graph import Primitive, Tensor
from gradwire.ops.declare import ANY, BITS, ORDERED, agree, apply, binary, unary
from gradwire.primitives.elementwise import IMAG, REAL, boolean, cast, elementwise
from gradwire.primitives.operands import Operand
from gradwire.registry import op

EQUAL = elementwise("equal", np.equal, dtype=boolean)
NOT_EQUAL = elementwise("not_equal", np.not_equal, dtype=boolean)
LESS = elementwise("less", np.less, dtype=boolean)
LESS_EQUAL = elementwise("less_equal", np.less_equal, dtype=boolean)


def _compare(primitive: Primitive, kinds: str, x: Operand, y: Operand) -> Tensor:
    def widened(a: Operand, b: Operand) -> Operand:
        """A comparison has an answer even for a literal that the dtype cannot hold."""
        if isinstance(a, Tensor) and a.dtype.kind in "iu" and isinstance(b, int):
            return a if np.iinfo(a.dtype).min <= b <= np.iinfo(a.dtype).max else cast(a, INT64)
        return a

    return apply(primitive, kinds, widened(x, y), widened(y, x))


@op
def equal(x: Operand, y: Operand) -> Tensor:
    """Test `x == y`."""
    return _compare(EQUAL, ANY, x, y)


@op
def not_equal(x: Operand, y: Operand) -> Tensor:
    """Test `x != y`."""
    return _compare(NOT_EQUAL, ANY, x, y)


@op
def less(x: Operand, y: Operand) -> Tensor:
    """Test `x < y`."""
    return _compare(LESS, ORDERED, x, y)


@op
def less_equal(x: Operand, y: Operand) -> Tensor:
    """Test `x <= y`."""
    return _compare(LESS_EQUAL, ORDERED, x, y)


@op
def greater(x: Operand, y: Operand) -> Tensor:
    """Test `x > y`."""
    return less(y, x)


@op
def greater_equal(x: Operand, y: Operand) -> Tensor:
    """Test `x >= y`."""
    return less_equal(y, x)


@op
def approximate_equal(x: Operand, y: Operand, tolerance: float = 1e-5) -> Tensor:
    """Test `abs(x - y) < tolerance`."""
    x, y = agree(ANY, x, y)
    if x.dtype.kind in BITS:  # Unsigned differences wrap.
        x, y = cast(x, INT64), cast(y, INT64)
    return abs(x - y) < tolerance


bitwise_and = binary("bitwise_and", "Compute `x & y`.", BITS, np.bitwise_and)
bitwise_or = binary("bitwise_or", "Compute `x | y`.", BITS, np.bitwise_or)
bitwise_xor = binary("bitwise_xor", "Compute `x ^ y`.", BITS, np.bitwise_xor)
bitwise_not = unary("bitwise_not", "Compute `~x`.", BITS, np.invert)


@op
def logical_and(x: Tensor, y: Tensor) -> Tensor:
    """Test that both are non-zero."""
    return cast(x, BOOL) & cast(y, BOOL)


@op
def logical_or(x: Tensor, y: Tensor) -> Tensor:
    """Test that either is non-zero."""
    return cast(x, BOOL) | cast(y, BOOL)


@op
def logical_xor(x: Tensor, y: Tensor) -> Tensor:
    """Test that just one is non-zero."""
    return cast(x, BOOL) ^ cast(y, BOOL)


@op
def logical_not(x: Tensor) -> Tensor:
    """Test for zero."""
    return ~cast(x, BOOL)


@op
def is_nan(x: Tensor) -> Tensor:
    """Test for NaN."""
    return x != x


@op
def is_inf(x: Tensor) -> Tensor:
    """Test for an infinity."""
    if x.dtype.kind == "c":
        return is_inf(REAL(x)) | is_inf(IMAG(x))
    return abs(x) == math.inf


@op
def is_finite(x: Tensor) -> Tensor:
    """Test for a number that is neither NaN nor infinite."""
    if x.dtype.kind == "c":
        return is_finite(REAL(x)) & is_finite(IMAG(x))
    return abs(x) < math.inf
