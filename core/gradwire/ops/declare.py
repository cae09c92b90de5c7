"""Turns an elementwise primitive into an op that promotes and broadcasts its operands."""

from collections.abc import Callable, Hashable
from typing import Any, TypeGuard

from gradwire.dtypes import FLOAT64
from gradwire.graph import Primitive, Tensor
from gradwire.primitives.elementwise import Rule, elementwise
from gradwire.primitives.movement import full
from gradwire.primitives.operands import WEAK, Operand, broadcast_together, check_kind, promote
from gradwire.registry import named_op

# Which kinds of dtype an op takes. Where integers are left out, they become float32.
ANY, NUMBER, ORDERED, REAL_NUMBER, INEXACT, FLOAT = "buifc", "uifc", "buif", "uif", "fc", "f"
BITS = "bui"

Unary = Callable[[Operand], Tensor]
Binary = Callable[[Operand, Operand], Tensor]


def agree(kinds: str, *operands: Operand) -> list[Tensor]:
    """Give the operands one dtype, of one of `kinds`, and one shape."""
    xs = promote(*operands, inexact="i" not in kinds)
    check_kind(xs[0], kinds)
    return broadcast_together(*xs)


def _are_like_floats(operands: tuple[Operand, ...]) -> TypeGuard[tuple[Tensor, ...]]:
    first = operands[0]
    if not (isinstance(first, Tensor) and first.dtype.kind == "f"):
        return False
    return all(
        isinstance(x, Tensor)
        and x.primitive is not WEAK
        and (x.shape, x.dtype) == (first.shape, first.dtype)
        for x in operands
    )


def apply(primitive: Primitive, kinds: str, *operands: Operand, **attrs: Hashable) -> Tensor:
    if "f" in kinds and _are_like_floats(operands):  # As for most of a derivative's nodes.
        return primitive(*operands, **attrs)
    floats = [x for x in operands if isinstance(x, Tensor) and x.primitive is WEAK]
    if floats and len(floats) + sum(isinstance(x, int | float) for x in operands) == len(operands):
        # Arithmetic on Python floats alone keeps their digits, as it does outside a trace.
        wide = [x.args[0] if isinstance(x, Tensor) else x for x in operands]
        y = primitive(*agree(kinds, full((), 0, FLOAT64), *wide)[1:], **attrs)
        return WEAK(y) if y.dtype == FLOAT64 else y
    return primitive(*agree(kinds, *operands), **attrs)


def unary(
    name: str, doc: str, kinds: str, numpy: Callable[..., Any] | None, *slope: Rule, **rules: Any
) -> Unary:
    primitive = elementwise(name, numpy, *slope, **rules)

    def function(x: Operand) -> Tensor:
        return apply(primitive, kinds, x)

    return named_op(name, doc, function)


def binary(
    name: str, doc: str, kinds: str, numpy: Callable[..., Any] | None, *slopes: Rule, **rules: Any
) -> Binary:
    primitive = elementwise(name, numpy, *slopes, **rules)

    def function(x: Operand, y: Operand) -> Tensor:
        return apply(primitive, kinds, x, y)

    return named_op(name, doc, function)
