"""Reductions."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire.dtypes import BOOL, INT32, INT64, Array, Shape, is_inexact, widest
from gradwire.errors import ShapeError
from gradwire.graph import Primitive, Tangents, Tensor
from gradwire.ops.choosing import stop_gradient, where
from gradwire.ops.comparisons import is_finite
from gradwire.ops.declare import FLOAT, ORDERED
from gradwire.ops.scans import cumprod
from gradwire.ops.transcendental import exp, log, sqrt
from gradwire.primitives.elementwise import IMAG, REAL, cast
from gradwire.primitives.movement import (
    ROUGH_SUM,
    SUM,
    full_like,
    permute,
    positions,
    reduction,
    reshape,
    take_range,
)
from gradwire.primitives.operands import Axes, as_inexact, check_axes, check_kind, in_float32
from gradwire.registry import op


def _prod_jvp(y: Tensor, tangents: Tangents) -> Tensor:
    (x,), (dx,), axes = y.args, tangents, y.attrs["axes"]
    assert dx is not None
    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    lined = reshape(
        permute(x, order), [*[x.shape[a] for a in order[: -len(axes)]], _count(x, axes)]
    )
    if len(axes) == 1:
        lined, order = x, list(range(x.ndim))
    along = axes[0] if len(axes) == 1 else -1
    # The product of all the others, which y / x is not where x holds zeros.
    others = cumprod(lined, along, True, False) * cumprod(lined, along, True, True)
    others = permute(reshape(others, [x.shape[a] for a in order]), np.argsort(order).tolist())
    return SUM(dx * others, axes=axes)


def _extreme_jvp(y: Tensor, tangents: Tangents) -> Tensor:
    (x,), (dx,), axes = y.args, tangents, y.attrs["axes"]
    assert dx is not None
    chosen = (x == y) | (x != x)
    return SUM(where(chosen, dx, 0), axes=axes) / sum(cast(chosen, x.dtype), axes, keepdims=True)


def _numpy_extreme(pick: np.ufunc, winning_zero: float) -> Callable[..., Any]:
    def numpy(x: Array, *, axes: Shape) -> Any:
        y = pick.reduce(x, axes, keepdims=True)
        if x.dtype.kind != "f" or y.all():
            return y
        # NumPy leaves the choice between 0.0 and -0.0 to the processor.
        wins = ((x == 0) & (np.signbit(x) == np.signbit(winning_zero))).any(axes, keepdims=True)
        return np.where(y == 0, np.where(wins, winning_zero, -winning_zero), y)

    return numpy


PROD = reduction(
    "prod", lambda x, *, axes: np.prod(x, axes, widest(x.dtype), keepdims=True), jvp=_prod_jvp
)
MAX = reduction("max", _numpy_extreme(np.maximum, 0.0), jvp=_extreme_jvp)
MIN = reduction("min", _numpy_extreme(np.minimum, -0.0), jvp=_extreme_jvp)


def _count(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[one] for one in check_axes(axis, x.ndim))


def _drop(y: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = () if keepdims else check_axes(axis, y.ndim)
    return reshape(y, [size for one, size in enumerate(y.shape) if one not in axes])


def _reduce(
    primitive: Primitive, x: Tensor, axis: Axes, keepdims: bool, identity: int | None
) -> Tensor:
    axes = tuple(sorted(one for one in check_axes(axis, x.ndim) if x.shape[one] != 1))
    if _count(x, axes) > 0:
        return _drop(primitive(x, axes=axes) if axes else x, axis, keepdims)
    if identity is None:
        raise ShapeError(
            f"the reduced axes of shape {x.shape} hold no elements to choose from",
            "reduce only axes that are not empty",
        )
    return _drop(full_like(primitive(x, axes=axes), identity), axis, keepdims)


@op
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Add up along `axis`, or along all axes. Integers and bools give int64."""
    return _reduce(SUM, x if is_inexact(x.dtype) else cast(x, INT64), axis, keepdims, 0)


@op
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Multiply along `axis`, with a gradient that is right at zeros."""
    return _reduce(PROD, x if is_inexact(x.dtype) else cast(x, INT64), axis, keepdims, 1)


@op
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element. NaN passes through, and ties share the gradient."""
    return _reduce(MAX, check_kind(x, ORDERED), axis, keepdims, None)


@op
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element. NaN passes through, and ties share the gradient."""
    return _reduce(MIN, check_kind(x, ORDERED), axis, keepdims, None)


@op
@in_float32
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The average; NaN over no elements."""
    x = as_inexact(x)
    # The sum is divided before it is rounded, or it could overflow where the mean does not.
    total, count = sum(cast(x, widest(x.dtype)), axis, keepdims), _count(x, axis)
    return cast(total / count, x.dtype)


@op
def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Test whether some element is non-zero."""
    return _reduce(MAX, cast(x, BOOL), axis, keepdims, 0)


@op
def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Test whether every element is non-zero."""
    return _reduce(MIN, cast(x, BOOL), axis, keepdims, 1)


@op
@in_float32
def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Compute `log(sum(exp(x)))` without overflow."""
    x = check_kind(as_inexact(x), FLOAT)
    if _count(x, axis) == 0:
        return log(sum(x, axis, keepdims))
    top = stop_gradient(max(x, axis, keepdims=True))
    top = where(is_finite(top), top, 0)
    return _drop(log(sum(exp(x - top), axis, keepdims=True)) + top, axis, keepdims)


def rough_sum(x: Tensor, axis: Axes, keepdims: bool = True) -> Tensor:
    return _reduce(ROUGH_SUM, x, axis, keepdims, 0)


def centered(x: Tensor, axis: Axes) -> Tensor:
    """Subtract the mean, without the error that rounding a large mean would bring."""
    first = x
    for one in check_axes(axis, x.ndim):
        first = take_range(first, one, range(x.shape[one])[:1])
    near = x - stop_gradient(first)
    return near - rough_sum(near, axis) / _count(x, axis)


@op
@in_float32
def var(x: Tensor, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
    """The variance: the sum of squared deviations over `count - ddof`."""
    deviation = centered(as_inexact(x), axis)
    parts = [REAL(deviation), IMAG(deviation)] if x.dtype.kind == "c" else [deviation]
    squares = builtins.sum((part * part for part in parts[1:]), parts[0] * parts[0])
    return rough_sum(squares, axis, keepdims) / builtins.max(_count(x, axis) - ddof, 0)


@op
@in_float32
def std(x: Tensor, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
    """The square root of `var`. Its gradient is 0 where all the elements are equal."""
    variance = var(x, axis, keepdims, ddof)
    return where(variance == 0, 0, sqrt(where(variance == 0, 1, variance)))


def _position_of(extreme: Primitive, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return reshape(
            _position_of(extreme, reshape(x, [x.size]), 0, False), [1] * x.ndim * keepdims
        )
    chosen = (x == _reduce(extreme, check_kind(x, ORDERED), axis, True, None)) | (x != x)
    size = x.shape[axis]
    places = positions(x.shape, axis % x.ndim, INT32 if size < 2**31 else INT64)
    return cast(min(where(chosen, places, size), axis, keepdims), INT64)


@op
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN."""
    return _position_of(MAX, x, axis, keepdims)


@op
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN."""
    return _position_of(MIN, x, axis, keepdims)
