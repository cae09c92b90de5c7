"""Scans."""

from typing import Any

import numpy as np

from gradwire.dtypes import INT64, Array, is_inexact, widest
from gradwire.graph import Primitive, Tensor
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import concat, full_like, take_range
from gradwire.primitives.operands import check_axis
from gradwire.primitives.rules import like_first, multilinear, next_axis, sum_of_terms
from gradwire.registry import op


def _scan(name: str, numpy: Any, **rules: Any) -> Primitive:
    """Declare a scan. `numpy` runs forward along axis 0, on operands of the widest dtype."""

    def run(*arrays: Array, axis: int, reverse: bool) -> Any:
        order = slice(None, None, -1 if reverse else 1)
        wide = [np.moveaxis(x, axis, 0)[order].astype(widest(x.dtype)) for x in arrays]
        return np.moveaxis(numpy(*wide)[order], 0, axis)

    return Primitive(
        name, "scan", like_first, run, batch=next_axis, flops=lambda y: 2 * y.size, **rules
    )


def _delayed(x: Tensor, fill: int, *, axis: int, reverse: bool) -> Tensor:
    """Move each element one place on, in the scan's direction."""
    size = x.shape[axis]
    if size == 0:
        return x
    first = full_like(take_range(x, axis, range(1)), fill)
    if reverse:
        return concat([take_range(x, axis, range(1, size)), first], axis)
    return concat([first, take_range(x, axis, range(size - 1))], axis)


def _backward(y: Tensor) -> dict[str, Any]:
    return {"axis": y.attrs["axis"], "reverse": not y.attrs["reverse"]}


def _numpy_recurrence(factor: Array, total: Array) -> Array:
    span = 1
    while span < len(total):  # Doubling takes log(n) array operations in place of n.
        # An untouched zero must not meet a partial product that has overflowed.
        carried = (total[:-span] != 0) | ~np.isinf(factor[span:])
        total[span:] += np.where(carried, factor[span:] * total[:-span], 0)
        factor[span:] = factor[span:] * factor[:-span]
        span *= 2
    return total


def _recurrence_share(y: Tensor, position: int, dx: Tensor) -> Tensor:
    added = dx if position else dx * _delayed(y, 0, **y.attrs)
    return RECURRENCE(y.args[0], added, **y.attrs)


CUMSUM: Primitive = _scan(
    "cumsum",
    lambda x: np.cumsum(x, 0) + 0,
    jvp=multilinear,
    transpose=lambda dy, y, _: CUMSUM(dy, **_backward(y)),
)
# y[i] = factor[i] * y[i - 1] + term[i]. It gives cumprod's derivatives without dividing by zeros.
RECURRENCE: Primitive = _scan(
    "recurrence",
    _numpy_recurrence,
    jvp=sum_of_terms(_recurrence_share),
    transpose=lambda dy, y, _: RECURRENCE(
        _delayed(y.args[0], 1, **_backward(y)), dy, **_backward(y)
    ),
)
CUMPROD = _scan(
    "cumprod",
    lambda x: np.cumprod(x, 0),
    jvp=lambda y, dxs: RECURRENCE(y.args[0], dxs[0] * _delayed(y, 1, **y.attrs), **y.attrs),
)


def _cumulative(
    primitive: Primitive, identity: int, x: Tensor, axis: int, exclusive: bool, reverse: bool
) -> Tensor:
    if not x.shape:
        return _cumulative(primitive, identity, x[None], axis, exclusive, reverse)[0]
    x = x if is_inexact(x.dtype) else cast(x, INT64)
    attrs: dict[str, Any] = {"axis": check_axis(axis, x.ndim), "reverse": reverse}
    return primitive(_delayed(x, identity, **attrs) if exclusive else x, **attrs)


@op
def cumsum(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums along `axis`; `exclusive` leaves each element out of its own sum."""
    return _cumulative(CUMSUM, 0, x, axis, exclusive, reverse)


@op
def cumprod(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running products along `axis`, with gradients that are right at zeros."""
    return _cumulative(CUMPROD, 1, x, axis, exclusive, reverse)
