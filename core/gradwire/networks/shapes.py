"""ONNX's operators that make, reshape and index tensors."""

import itertools
import math

import numpy as np

from gradwire.dtypes import FLOAT32, INT64, Array, widest
from gradwire.errors import ShapeError
from gradwire.graph import Tensor, constant
from gradwire.networks.operators import Fixed, KnownList, KnownNumber, define
from gradwire.ops import images, indexing, shapes
from gradwire.ops.arguments import checked
from gradwire.ops.choosing import where
from gradwire.ops.making import diagonal_offsets
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import (
    broadcast,
    move_axis,
    positions,
    reshape,
    take_range,
    zeros_like,
)
from gradwire.primitives.operands import broadcast_shapes, check_axes, check_axis

define("Shape")(lambda x, start=0, end=None: constant(np.array(x.shape[start:end], INT64)))
define("Size")(lambda x: constant(np.array(x.size, INT64)))
define("Transpose")(lambda x, perm=None: shapes.transpose(x, perm))
define("Concat")(lambda *xs, axis: shapes.concat(xs, axis))
define("Gather")(indexing.gather)
define("Flatten")(
    lambda x, axis=1: reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
)


@define("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis = check_axis(axis, x.ndim)
    for other, (size, wanted) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != axis:
            x = take_range(x, other, range(range(size + 1)[wanted]))
    return indexing.TAKE(x, indexing.checked_indices(x, indices, axis), axis=axis)


@define("ConstantOfShape")
def _constant_of_shape(shape: KnownList, value: Array | None = None) -> Tensor:
    fill = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return broadcast(constant(fill), shapes.check_sizes(shape))


@define("Range")
def _range(
    start: KnownNumber, limit: KnownNumber, delta: KnownNumber, stash_type: int = 1
) -> Tensor:
    dtype, (first, last, step) = start.dtype, (x.item() for x in (start, limit, delta))
    count = math.ceil((last - first) / step) if dtype.kind == "f" else len(range(first, last, step))
    return cast(cast(positions((max(count, 0),), 0), widest(dtype)) * step + first, dtype)


@define("Reshape")
def _reshape(x: Tensor, shape: KnownList, allowzero: int = 0) -> Tensor:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)]
    if -1 in sizes and 0 in sizes and x.size == 0:  # No rows: work the size out from one row.
        sizes[sizes.index(-1)] = math.prod(filter(None, x.shape)) // -math.prod(filter(None, sizes))
    return shapes.reshape(x, sizes)


@define("Expand")
def _expand(x: Tensor, shape: KnownList) -> Tensor:
    return broadcast(x, broadcast_shapes(x.shape, shapes.check_sizes(shape)))


@define("Tile")
def _tile(x: Tensor, repeats: KnownList) -> Tensor:
    pairs = list(zip(shapes.check_sizes(repeats), x.shape, strict=True))
    spread = reshape(x, [n for size in x.shape for n in (1, size)])
    return reshape(broadcast(spread, list(itertools.chain(*pairs))), [a * b for a, b in pairs])


@define("Squeeze")
def _squeeze(x: Tensor, axes: KnownList | None = None) -> Tensor:
    return shapes.squeeze(x, axes or None)


@define("Unsqueeze")
def _unsqueeze(x: Tensor, axes: KnownList) -> Tensor:
    return shapes.expand_dims(x, axes)


@define("Slice")
def _slice(
    x: Tensor,
    starts: KnownList,
    ends: KnownList,
    axes: KnownList | None = None,
    steps: KnownList | None = None,
) -> Tensor:
    chosen = check_axes(range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(chosen, starts, ends, steps or [1] * len(ends), strict=True):
        size = x.shape[axis]
        x = take_range(x, axis, range(size)[max(start, -size) : end : step])
    return x


@define("Split")
def _split(
    x: Tensor, split: KnownList | None = None, axis: int = 0, num_outputs: int = 0, *, outputs: int
) -> list[Tensor]:
    axis = check_axis(axis, x.ndim)
    size, share = x.shape[axis], -(-x.shape[axis] // outputs)
    if split and sum(shapes.check_sizes(split)) != size:
        raise ShapeError(f"parts of {split} do not make up axis {axis} of shape {x.shape}")
    edges = itertools.accumulate(split or [share] * outputs, initial=0)
    return [take_range(x, axis, range(size)[a:b]) for a, b in itertools.pairwise(edges)]


@define("Pad")
def _pad(
    x: Tensor,
    pads: KnownList,
    value: Fixed = None,
    axes: KnownList | None = None,
    mode: images.PadMode = "constant",
) -> Tensor:
    y: Tensor = checked(images.pad)(x, pads, 0 if value is None else value, axes, mode)
    return y


@define("Trilu")
def _trilu(x: Tensor, k: KnownNumber = None, upper: int = 1) -> Tensor:
    shapes.check_matrices(x)
    above, k = diagonal_offsets(x.shape[-2:]), int(k or 0)
    return where(above >= k if upper else above <= k, x, zeros_like(x))


@define("OneHot")
def _one_hot(indices: Tensor, depth: KnownNumber, values: Fixed, axis: int = -1) -> Tensor:
    indices = cast(indices, INT64)
    hot = indexing.one_hot(where(indices < 0, indices + int(depth), indices), int(depth))
    return move_axis(where(hot, values[1], values[0]), indices.ndim, check_axis(axis, hot.ndim))
