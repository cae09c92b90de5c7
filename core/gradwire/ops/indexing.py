"""Indexing."""

import math
import operator
from typing import Any

import numpy as np

from gradwire.dtypes import BOOL, FLOAT32, INT64, Array, widest
from gradwire.errors import ArgumentError, DTypeError, ShapeError, brief
from gradwire.graph import Primitive, Spec, Tensor
from gradwire.ops.choosing import where
from gradwire.ops.shapes import check_sizes
from gradwire.primitives.elementwise import cast, require
from gradwire.primitives.movement import LONG_SUM, broadcast, full, positions, reshape, take_range
from gradwire.primitives.operands import as_tensor, check_axis
from gradwire.primitives.rules import multilinear, next_axis, resized
from gradwire.registry import op


def _shared_line(indices: Array, axis: int) -> Array | None:
    """The indices along `axis`, if they are broadcast along all the others."""
    strides = zip(indices.shape, indices.strides, strict=True)
    if any(size > 1 and stride for other, (size, stride) in enumerate(strides) if other != axis):
        return None
    line: Array = np.moveaxis(indices, axis, -1)[(0,) * (indices.ndim - 1)]
    return line


def _numpy_take(x: Array, indices: Array, *, axis: int) -> Any:
    line = _shared_line(indices, axis)
    return (
        np.take_along_axis(x, indices, axis) if line is None else x[(slice(None),) * axis + (line,)]
    )


def _numpy_scatter(terms: Array, indices: Array, *, axis: int, size: int) -> Array:
    y = np.zeros((*terms.shape[:axis], size, *terms.shape[axis + 1 :]), terms.dtype)
    places: list[Array] = list(np.indices(terms.shape, sparse=True))
    places[axis] = indices
    np.add.at(y.reshape(-1), np.ravel_multi_index(places, y.shape).ravel(), terms.ravel())
    return y


def _scatter(terms: Tensor, indices: Tensor, axis: int, size: int) -> Tensor:
    # Many terms for each total call for a wider one.
    long = terms.shape[axis] > max(LONG_SUM // 4, 8 * size) or terms.dtype.itemsize == 2
    wide = cast(terms, widest(terms.dtype)) if long else terms
    return cast(SCATTER(wide, indices, axis=axis, size=size), terms.dtype)


# Both pair each element with an int64 index along `axis`, which has been checked.
TAKE: Primitive = Primitive(
    "take",
    "index",
    infer=lambda x, indices, *, axis: Spec(indices.shape, x.dtype),
    numpy=_numpy_take,
    jvp=multilinear,
    transpose=lambda dy, y, _: _scatter(
        dy, y.args[1], y.attrs["axis"], y.args[0].shape[y.attrs["axis"]]
    ),
    batch=next_axis,
    flops=lambda y: y.size,
)
SCATTER: Primitive = Primitive(
    "scatter",
    "index",
    infer=lambda terms, indices, *, axis, size: resized(terms, axis, size),
    numpy=_numpy_scatter,
    jvp=multilinear,
    transpose=lambda dy, y, _: TAKE(dy, y.args[1], axis=y.attrs["axis"]),
    batch=next_axis,
    flops=lambda y: y.args[0].size,
)


def _as_indices(indices: Tensor) -> Tensor:
    if indices.dtype.kind not in "iu" and indices.size:
        raise DTypeError(
            f"indices must have an integer dtype, not {indices.dtype}",
            'send the tensor with "dtype": "int64", or use cast(indices, "int64")',
        )
    return cast(indices, INT64)


def checked_indices(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Give indices that TAKE can use."""
    size, indices = x.shape[axis], _as_indices(indices)
    if size == 0 and indices.size:
        raise ShapeError(f"axis {axis} of shape {x.shape} has no entries", "pick none from it")
    checked = require(
        (indices >= -size) & (indices < size),
        indices,
        f"index {{}} is out of range for axis {axis} of size {size}",
        f"give indices from {-size} to {size - 1}",
    )
    return where(checked < 0, checked + size, checked)


@op
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Pick entries along `axis`. Negative indices count from the end; out of range is an error."""
    axis = check_axis(axis, x.ndim)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    line = reshape(checked_indices(x, indices, axis), [indices.size] + [1] * len(after))
    y = TAKE(x, broadcast(line, (*before, indices.size, *after)), axis=axis)
    return reshape(y, before + indices.shape + after)


@op
def one_hot(indices: Tensor, depth: int) -> Tensor:
    """Rows of `depth` float32 zeros with a 1 at each index; all zeros if it is out of range."""
    shape = indices.shape + check_sizes(depth)
    return cast(_as_indices(indices)[..., None] == positions(shape, indices.ndim), FLOAT32)


@op
def unsorted_segment_sum(data: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    """Add up the rows of `data` that share an id. Rows with a negative id are dropped."""
    ids, (size,) = _as_indices(segment_ids), check_sizes(num_segments)
    if ids.shape != data.shape[: ids.ndim]:
        raise ShapeError(
            f"the ids' shape {ids.shape} is not a leading part of the data's {data.shape}",
            "give one id a row",
        )
    ids = require(
        ids < size,
        ids,
        f"segment id {{}} is out of range for {size} segments",
        "give ids below num_segments",
    )
    row = data.shape[ids.ndim :]
    terms = reshape(cast(data, INT64) if data.dtype == BOOL else data, [ids.size, math.prod(row)])
    if size == 0:
        return full((0, *row), 0, terms.dtype)
    ids = reshape(ids, [ids.size, 1])
    places = broadcast(where(ids < 0, 0, ids), terms.shape)
    return reshape(_scatter(where(ids < 0, 0, terms), places, 0, size), (size, *row))


def _whole(value: Any) -> int:
    if isinstance(value, bool | Tensor) or not hasattr(value, "__index__"):
        raise ArgumentError(
            f"{brief(value)} is not an index",
            "use whole numbers, slices, None and ...; gather() takes a tensor of indices",
        )
    return operator.index(value)


def _slice_positions(item: slice, size: int) -> range:
    start, stop, step = (
        None if n is None else _whole(n) for n in (item.start, item.stop, item.step)
    )
    if step == 0:
        raise ArgumentError("a slice's step is 0", "give a step above or below 0")
    return range(size)[start:stop:step]


@op
def getitem(x: Tensor, index: object) -> Tensor:
    """Compute `x[index]`, with whole numbers, slices, `None` and `...`."""
    x = as_tensor(x)
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [at for at, item in enumerate(items) if item is ...]
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if len(gaps) > 1:
        raise ArgumentError("an index has ... more than once", "keep one")
    if spare < 0:
        raise ShapeError(f"too many indices for shape {x.shape}", f"give {x.ndim} at most")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * spare
    shape, axes = [], iter(range(x.ndim))
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis = next(axes)
        size = x.shape[axis]
        if isinstance(item, slice):
            x = take_range(x, axis, _slice_positions(item, size))
            shape.append(x.shape[axis])
        elif -size <= (at := _whole(item)) < size:
            x = take_range(x, axis, range(at % size, at % size + 1))
        else:
            raise ShapeError(
                f"index {at} is out of range for axis {axis} of size {size}",
                f"give an index from {-size} to {size - 1}",
            )
    return reshape(x, shape)
