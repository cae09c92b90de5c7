"""Sliding windows, the view from which convolution and pooling are built."""

import functools
import operator

import numpy as np

from gradwire.dtypes import Array
from gradwire.graph import Primitive, Spec, Tensor
from gradwire.primitives.movement import EMBED, move_axis, reshape, take_range
from gradwire.primitives.rules import multilinear, next_axis, resized


def _numpy_windows(x: Array, *, axis: int, count: int, step: int, taps: int, gap: int) -> Array:
    every = np.lib.stride_tricks.sliding_window_view(x, (taps - 1) * gap + 1, axis)
    picked: Array = every[(*[slice(None)] * axis, slice(0, count * step, step))]
    return picked[..., ::gap]


def _overlap_add(dy: Tensor, y: Tensor, _: int) -> Tensor:
    """Put each window back where it came from, in as few pieces as do not overlap."""
    axis, count, step, taps, gap = (
        y.attrs[key] for key in ("axis", "count", "step", "taps", "gap")
    )
    size, dy = y.args[0].shape[axis], move_axis(dy, dy.ndim - 1, axis + 1)
    before, after = dy.shape[:axis], dy.shape[axis + 2 :]

    def placed(piece: Tensor, start: int, step: int) -> Tensor:
        line = reshape(piece, (*before, piece.shape[axis] * piece.shape[axis + 1], *after))
        fills = line.shape[axis] == size
        return line if fills else EMBED(line, axis=axis, start=start, step=step, size=size)

    if count < taps / step:
        pieces = [
            placed(take_range(dy, axis, range(n, n + 1)), n * step, gap) for n in range(count)
        ]
    else:
        # A run of `step` neighbouring taps tiles the axis without a hole.
        tiled = taps - taps % step if gap == 1 else 0
        pieces = [
            placed(take_range(dy, axis + 1, range(n, n + step)), n, 1)
            for n in range(0, tiled, step)
        ]
        pieces += [
            placed(take_range(dy, axis + 1, range(n, n + 1)), n * gap, step)
            for n in range(tiled, taps)
        ]
    return functools.reduce(operator.add, pieces)


# y[..., n, ..., t] is x[..., n * step + t * gap, ...]: the taps are a new last axis.
WINDOWS = Primitive(
    "windows",
    "view",
    infer=lambda x, *, axis, count, step, taps, gap: Spec(
        (*resized(x, axis, count).shape, taps), x.dtype
    ),
    numpy=_numpy_windows,
    jvp=multilinear,
    transpose=_overlap_add,
    batch=next_axis,
)


def windows(x: Tensor, axis: int, count: int, step: int, taps: int, gap: int) -> Tensor:
    if taps == 1:
        x = take_range(x, axis, range(0, count * step, step))
        return reshape(x, (*x.shape, 1))
    return WINDOWS(x, axis=axis, count=count, step=step if count > 1 else 1, taps=taps, gap=gap)
