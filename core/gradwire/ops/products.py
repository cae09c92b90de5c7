"""Products."""

import math
from typing import Any, Literal

from gradwire.dtypes import BOOL, INT64, Array
from gradwire.errors import ArgumentError, ShapeError, brief, suggest
from gradwire.graph import Primitive, Spec, Tensor
from gradwire.ops import contraction
from gradwire.ops.activations import ACTIVATIONS
from gradwire.ops.shapes import check_matrices, stack
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import broadcast, reshape, swap_last_axes
from gradwire.primitives.operands import (
    Operand,
    broadcast_into,
    broadcast_shapes,
    in_float32,
    promote,
)
from gradwire.primitives.rules import multilinear
from gradwire.registry import op


def _numpy_matmul(a: Array, b: Array) -> Any:
    if a.ndim > 2 and not any(b.strides[:-2]) and a.flags.c_contiguous:  # One product, not many.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return (rows @ b[(0,) * (b.ndim - 2)]).reshape(*a.shape[:-1], b.shape[-1])
    return a @ b


def _matmul_transpose(dy: Tensor, y: Tensor, position: int) -> Tensor:
    a, b = y.args
    return MATMUL(swap_last_axes(a), dy) if position else MATMUL(dy, swap_last_axes(b))


MATMUL: Primitive = Primitive(
    "matmul",
    "product",
    infer=lambda a, b: Spec((*a.shape[:-1], b.shape[-1]), a.dtype),
    numpy=_numpy_matmul,
    jvp=multilinear,
    transpose=_matmul_transpose,
    flops=lambda y: 2 * y.size * y.args[0].shape[-1],
)


def broadcast_batches(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2], what="batch shapes")
    return broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:])


@op
def matmul(a: Operand, b: Operand, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Multiply matrices, broadcasting the leading axes of both. Transposes do not conjugate."""
    a, b = promote(a, b)
    check_matrices(a, b)
    a = swap_last_axes(a) if transpose_a else a
    b = swap_last_axes(b) if transpose_b else b
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(
            f"cannot multiply {a.shape} by {b.shape}"
            f"{' (as transposed)' if transpose_a or transpose_b else ''}: "
            f"{a.shape[-1]} columns, {b.shape[-2]} rows",
            f"give the second input {a.shape[-1]} rows, or transpose it if its axes are swapped",
        )
    if a.dtype == BOOL:
        return matmul(cast(a, INT64), b) > 0
    return MATMUL(*broadcast_batches(a, b))


@op
@in_float32
def dense(
    a: Operand,
    b: Operand,
    bias: Operand | None = None,
    activation: str = "linear",
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    """Compute `activation(matmul(a, b) + bias)`; `bias` broadcasts to the product's shape."""
    if activation not in ACTIVATIONS:
        raise ArgumentError(
            f"there is no activation {brief(activation)}", suggest(activation, ACTIVATIONS)
        )
    y = matmul(a, b, transpose_a, transpose_b)
    if bias is not None:
        y, bias = promote(y, bias)
        y = y + broadcast_into(bias, y.shape, "a bias")
    return ACTIVATIONS[activation](y)


@op
def bias_add(x: Operand, bias: Operand, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Tensor:
    """Add a vector along the channel axis: the last for NHWC, the second for NCHW."""
    x, bias = promote(x, bias)
    axis = x.ndim - 1 if data_format == "NHWC" else 1
    if not 0 <= axis < x.ndim or bias.shape != (x.shape[axis],):
        raise ShapeError(
            f"a bias of shape {bias.shape} does not fit the {data_format} shape {x.shape}",
            "give a vector with one entry a channel",
        )
    return x + reshape(bias, bias.shape + (1,) * (x.ndim - 1 - axis))


@op
@in_float32
def cross(a: Operand, b: Operand) -> Tensor:
    """The cross product of 3-vectors along the last axis."""
    a, b = promote(a, b)
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise ShapeError(
            f"the shapes {a.shape} and {b.shape} are not of 3-vectors", "make each last size 3"
        )
    pairs = ((1, 2), (2, 0), (0, 1))
    return stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)


@op
@in_float32
def einsum(spec: str, *operands: Operand) -> Tensor:
    """Sum products in Einstein's notation, as NumPy reads it."""
    if not 1 <= len(operands) <= 32:
        raise ArgumentError(f"got {len(operands)} operands", "give from 1 to 32")
    xs = promote(*operands)
    if xs[0].dtype == BOOL:
        return einsum(spec, *[cast(x, INT64) for x in xs]) > 0
    return contraction.contract(spec, xs, MATMUL)
