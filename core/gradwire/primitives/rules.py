"""Rules that many primitives share."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from gradwire.graph import Spec, Tangents, Tensor


def like_first(x: Tensor, *others: Tensor, **attrs: Any) -> Spec:
    return x.spec


def resized(x: Tensor, axis: int, size: int) -> Spec:
    return Spec((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)


def next_axis(batch: int, /, *, axis: int, **attrs: Any) -> dict[str, Any]:
    """The batching rule of a primitive that works along one axis."""
    return {"axis": axis + 1, **attrs}


def with_operand(y: Tensor, position: int, operand: Tensor) -> Tensor:
    """Apply the primitive that made `y` again, with one operand changed."""
    return y.primitive(*y.args[:position], operand, *y.args[position + 1 :], **y.attrs)


def sum_of_terms(
    term: Callable[[Tensor, int, Tensor], Tensor | None],
) -> Callable[[Tensor, Tangents], Tensor | None]:
    """Make a jvp from `term(y, position, tangent)`, each operand's share of it."""

    def jvp(y: Tensor, tangents: Tangents) -> Tensor | None:
        shares = [term(y, at, dx) for at, dx in enumerate(tangents) if dx is not None]
        terms = [share for share in shares if share is not None]
        return functools.reduce(operator.add, terms) if terms else None

    return jvp


# The jvp of a primitive that is linear in each of its floating operands.
multilinear = sum_of_terms(with_operand)
