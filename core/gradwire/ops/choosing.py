"""Choosing."""

import functools
import operator
from collections.abc import Sequence

from gradwire.dtypes import BOOL, DType
from gradwire.errors import ShapeError
from gradwire.graph import Tensor
from gradwire.primitives import elementwise, movement
from gradwire.primitives.operands import WEAK, Operand, as_tensor, broadcast_together, promote
from gradwire.registry import op


@op
def where(cond: Tensor, a: Operand, b: Operand) -> Tensor:
    """Take `a` where `cond` holds and `b` elsewhere, broadcasting all three."""
    return elementwise.WHERE(*broadcast_together(elementwise.cast(cond, BOOL), *promote(a, b)))


@op
def select(cond: Tensor, a: Operand, b: Operand) -> Tensor:
    """Like `where`, with a `cond` whose shape is a leading part of `a`'s."""
    a, b = broadcast_together(*promote(a, b))
    if cond.shape != a.shape[: cond.ndim]:
        raise ShapeError(
            f"the condition's shape {cond.shape} is not a leading part of {a.shape}",
            "use where(), which broadcasts from the last axis",
        )
    return where(movement.reshape(cond, cond.shape + (1,) * (a.ndim - cond.ndim)), a, b)


@op
def add_n(xs: Sequence[Operand]) -> Tensor:
    """Add up a list of tensors."""
    return functools.reduce(operator.add, promote(*xs))


@op
def cast(x: Operand, dtype: DType) -> Tensor:
    """Convert to `dtype`. A float becomes an integer by truncation, and NaN becomes 0."""
    if not isinstance(x, Tensor) or x.primitive is WEAK:  # A literal keeps all its digits.
        x = promote(x, movement.full((), 0, dtype))[0] if dtype.kind in "fc" else as_tensor(x)
    return elementwise.cast(x, dtype)


@op
def stop_gradient(x: Tensor) -> Tensor:
    """Give `x`, with a derivative of zero."""
    return elementwise.STOP_GRADIENT(x)
