"""Primitives that move elements, and the sum that undoes a broadcast."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradwire.dtypes import FLOAT64, INT64, Array, DType, Shape, widest
from gradwire.graph import Primitive, Spec, Tangents, Tensor, constant
from gradwire.primitives.rules import multilinear, next_axis, resized

LONG_SUM = 1 << 14  # Past this many terms, a running float64 sum loses digits that matter.


def _to_shape(x: Tensor, *, shape: Shape) -> Spec:
    return Spec(shape, x.dtype)


def _batch_shape(size: int, *, shape: Shape) -> dict[str, Any]:
    return {"shape": (size, *shape)}


RESHAPE = Primitive(
    "reshape",
    "view",
    infer=_to_shape,
    numpy=lambda x, *, shape: x.reshape(shape),
    jvp=multilinear,
    transpose=lambda dy, y, _: reshape(dy, y.args[0].shape),
    batch=_batch_shape,
)
BROADCAST = Primitive(  # Stretches axes of size 1, and keeps the rank.
    "broadcast",
    "view",
    infer=_to_shape,
    numpy=np.broadcast_to,
    jvp=multilinear,
    transpose=lambda dy, y, _: sum_to(dy, y.args[0].shape),
    batch=_batch_shape,
)
PERMUTE = Primitive(
    "permute",
    "view",
    infer=lambda x, *, order: Spec(tuple(x.shape[axis] for axis in order), x.dtype),
    numpy=lambda x, *, order: x.transpose(order),
    jvp=multilinear,
    transpose=lambda dy, y, _: permute(dy, np.argsort(y.attrs["order"]).tolist()),
    batch=lambda size, *, order: {"order": (0, *(axis + 1 for axis in order))},
)


def _window(axis: int, start: int, step: int, count: int) -> tuple[slice, ...]:
    stop = start + step * count
    return (*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step))


def _numpy_embed(x: Array, *, axis: int, start: int, step: int, size: int) -> Array:
    y = np.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    y[_window(axis, start, step, x.shape[axis])] = x
    return y


def _reverse_window(other: Callable[[], Primitive]) -> Callable[[Tensor, Tensor, int], Tensor]:
    return lambda dy, y, _: other()(dy, **{**y.attrs, "size": y.args[0].shape[y.attrs["axis"]]})


SLICE: Primitive = Primitive(
    "slice",
    "view",
    infer=lambda x, *, axis, start, step, size: resized(x, axis, size),
    numpy=lambda x, *, axis, start, step, size: x[_window(axis, start, step, size)],
    jvp=multilinear,
    transpose=_reverse_window(lambda: EMBED),
    batch=next_axis,
)
EMBED: Primitive = Primitive(  # Puts a slice back, among zeros.
    "embed",
    "layout",
    infer=SLICE.infer,
    numpy=_numpy_embed,
    jvp=multilinear,
    transpose=_reverse_window(lambda: SLICE),
    batch=next_axis,
)


def jointly_linear(y: Tensor, tangents: Tangents) -> Tensor:
    """The jvp of a primitive that is linear in all its operands together."""
    filled = [zeros_like(x) if dx is None else dx for x, dx in zip(y.args, tangents, strict=True)]
    return y.primitive(*filled, **y.attrs)


def _concat_transpose(dy: Tensor, y: Tensor, position: int) -> Tensor:
    axis, starts = y.attrs["axis"], y.attrs["starts"]
    return take_range(dy, axis, range(starts[position], starts[position + 1]))


CONCAT = Primitive(
    "concat",
    "layout",
    infer=lambda *xs, axis, starts: resized(xs[0], axis, starts[-1]),
    numpy=lambda *xs, axis, starts: np.concatenate(xs, axis),
    jvp=jointly_linear,
    transpose=_concat_transpose,
    batch=next_axis,
)
IOTA = Primitive(
    "iota",
    "leaf",
    infer=lambda *, size, dtype: Spec((size,), dtype),
    numpy=lambda *, size, dtype: np.arange(size, dtype=dtype),
)


def reduction(name: str, numpy: Callable[..., Any], **rules: Any) -> Primitive:
    """Declare a reduction. It keeps the reduced axes, at size 1."""
    return Primitive(
        name,
        "reduction",
        infer=lambda x, *, axes: Spec(
            tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype
        ),
        numpy=numpy,
        batch=lambda size, *, axes: {"axes": tuple(axis + 1 for axis in axes)},
        flops=lambda y: y.args[0].size,
        **rules,
    )


def _numpy_sum(x: Array, *, axes: Shape) -> Any:
    wide = widest(x.dtype)
    if x.dtype.kind in "fc" and x.real.dtype == FLOAT64:
        count = math.prod(x.shape[axis] for axis in axes)
        if count > LONG_SUM and x.size > count:  # NumPy sums in pairs only along the last axis.
            longest = max(axes, key=x.shape.__getitem__)
            first, second = np.array_split(x, 2, longest)
            return _numpy_sum(first, axes=axes) + _numpy_sum(second, axes=axes)
    return np.add.reduce(x, axes, wide, keepdims=True, initial=0)


SUM = reduction(
    "sum", _numpy_sum, jvp=multilinear, transpose=lambda dy, y, _: broadcast(dy, y.args[0].shape)
)

# For terms that have just been rounded and cannot cancel far: a few may be added before widening.
ROUGH_SUM = replace(SUM)
# For the terms of a small dot product: they may all be added in their own type, as a matmul's are.
DOT_SUM = replace(SUM)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.primitive is RESHAPE:
        x = x.args[0]
    return x if x.shape == tuple(shape) else RESHAPE(x, shape=tuple(shape))


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if x.primitive is BROADCAST:
        x = x.args[0]
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    return x if x.shape == shape else BROADCAST(x, shape=shape)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    if x.primitive is PERMUTE:
        x, order = x.args[0], [x.attrs["order"][axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, [x.shape[axis] for axis in order])
    return PERMUTE(x, order=tuple(order))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return permute(x, order)


def swap_last_axes(x: Tensor) -> Tensor:
    return move_axis(x, x.ndim - 1, x.ndim - 2)


def take_range(x: Tensor, axis: int, positions: range) -> Tensor:
    if positions == range(x.shape[axis]):
        return x
    start = positions.start if positions else 0
    step = positions.step if len(positions) > 1 else 1
    return SLICE(x, axis=axis, start=start, step=step, size=len(positions))


def flip(x: Tensor, axis: int) -> Tensor:
    return take_range(x, axis, range(x.shape[axis])[::-1])


def concat(xs: Sequence[Tensor], axis: int) -> Tensor:
    xs = [x for x in xs if x.shape[axis]] or xs[:1]
    starts = tuple(np.cumsum([0, *(x.shape[axis] for x in xs)], dtype=object))
    return xs[0] if len(xs) == 1 else CONCAT(*xs, axis=axis, starts=starts)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Sum the axes that have size 1 in `shape`, which has x's rank."""
    axes = tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis])
    return SUM(x, axes=axes) if axes else x


def full(shape: Sequence[int], value: complex, dtype: DType) -> Tensor:
    return broadcast(constant(np.array(value, dtype)), shape)


def full_like(x: Tensor, value: complex) -> Tensor:
    return full(x.shape, value, x.dtype)


def zeros_like(x: Tensor) -> Tensor:
    return full_like(x, 0)


def positions(shape: Shape, axis: int, dtype: DType = INT64) -> Tensor:
    """Each element's position along `axis`."""
    line = [size if other == axis else 1 for other, size in enumerate(shape)]
    return broadcast(reshape(IOTA(size=shape[axis], dtype=dtype), line), shape)
