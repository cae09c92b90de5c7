"""Shapes."""

import math
from collections.abc import Sequence

from gradwire.errors import ShapeError, brief
from gradwire.graph import Tensor
from gradwire.primitives import movement
from gradwire.primitives.operands import (
    Axes,
    Operand,
    broadcast_into,
    check_axes,
    check_axis,
    promote,
)
from gradwire.registry import op


def check_sizes(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    if any(size < 0 for size in sizes):
        raise ShapeError(f"the shape {brief(sizes)} has a negative size", "give sizes of 0 or more")
    return sizes


def check_matrices(*xs: Tensor) -> None:
    for x in xs:
        if x.ndim < 2:
            raise ShapeError(
                f"needs matrices (rank 2 or more), not shape {x.shape}",
                "make a vector a row with x[None], or a column with x[:, None]",
            )


@op
def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """Give the same elements another shape, in row-major order. One size may be -1."""
    sizes = [shape] if isinstance(shape, int) else list(shape)
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0 and x.size % rest == 0:
        sizes[sizes.index(-1)] = x.size // rest
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise ShapeError(
            f"cannot give the {x.size} elements of shape {x.shape} the shape {brief(shape)}",
            f"give sizes that multiply to {x.size}, with -1 for one of them at most",
        )
    return movement.reshape(x, sizes)


@op
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Put the axes in the order given, or reverse them."""
    order = range(x.ndim)[::-1] if axes is None else check_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"{axes} is no order for shape {x.shape}", "name every axis once")
    return movement.permute(x, order)


@op
def matrix_transpose(x: Tensor) -> Tensor:
    """Swap the last two axes."""
    check_matrices(x)
    return movement.swap_last_axes(x)


@op
def broadcast_to(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """Repeat `x` along new leading axes and along its axes of size 1."""
    return broadcast_into(x, check_sizes(shape), "a tensor")


@op
def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """Insert an axis of size 1."""
    rank = x.ndim + (1 if isinstance(axis, int) else len(axis))
    new, old = set(check_axes(axis, rank)), iter(x.shape)
    return movement.reshape(x, [1 if one in new else next(old) for one in range(rank)])


@op
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Remove the axes named, or every axis of size 1."""
    axes = check_axes(axis, x.ndim)
    if axis is not None and any(x.shape[one] != 1 for one in axes):
        raise ShapeError(f"axis {axis} of shape {x.shape} is not of size 1", "name one that is")
    return movement.reshape(x, [n for one, n in enumerate(x.shape) if n != 1 or one not in axes])


@op
def concat(xs: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they already have."""
    first, *rest = promote(*xs)
    axis = check_axis(axis, first.ndim)
    for x in rest:
        if x.ndim != first.ndim or any(
            x.shape[one] != size for one, size in enumerate(first.shape) if one != axis
        ):
            raise ShapeError(
                f"cannot join the shapes {first.shape} and {x.shape} along axis {axis}",
                "make every other size equal",
            )
    return movement.concat([first, *rest], axis)


@op
def stack(xs: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    tensors = promote(*xs)
    for x in tensors:
        if x.shape != tensors[0].shape:
            raise ShapeError(
                f"cannot stack the shapes {tensors[0].shape} and {x.shape}", "make them equal"
            )
    return concat([expand_dims(x, axis) for x in tensors], axis)
