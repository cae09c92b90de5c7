"""Images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

from gradwire.dtypes import INT32, Shape, lowest
from gradwire.errors import ArgumentError, ShapeError, brief
from gradwire.graph import Primitive, Spec, Tangents, Tensor
from gradwire.ops import reductions
from gradwire.ops.arithmetic import clip
from gradwire.ops.choosing import where
from gradwire.ops.declare import FLOAT, NUMBER, ORDERED
from gradwire.ops.indexing import gather
from gradwire.ops.products import MATMUL
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import (
    DOT_SUM,
    SUM,
    broadcast,
    concat,
    flip,
    full,
    move_axis,
    permute,
    positions,
    reshape,
    swap_last_axes,
    take_range,
)
from gradwire.primitives.operands import (
    Axes,
    Operand,
    as_inexact,
    check_axes,
    check_kind,
    in_float32,
    promote,
)
from gradwire.primitives.rules import multilinear, resized
from gradwire.primitives.windows import windows
from gradwire.registry import op

Sizes: TypeAlias = int | Sequence[int]
AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
PadMode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    step: int
    gap: int
    before: int
    after: int
    stops: int
    overhang: int  # How far the last window reaches past the padding, with `ceil_mode`.

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.gap


def _each(name: str, given: Sizes, count: int, least: int) -> Shape:
    sizes = (given,) * count if isinstance(given, int) else tuple(given)
    if len(sizes) != count or any(size < least for size in sizes):
        raise ArgumentError(
            f"{name} is {brief(given)}", f"give one number or {count}, each {least} or more"
        )
    return sizes


def slides(
    x: Tensor,
    kernel_shape: Sizes,
    strides: Sizes = 1,
    pads: Sizes = 0,
    dilations: Sizes = 1,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = False,
) -> list[Slide]:
    rank = x.ndim - 2
    if rank < 1:
        raise ShapeError(
            f"needs [batch, channels, ...sizes], not shape {x.shape}", "add axes with x[None]"
        )
    edges = _each("pads", pads, 2 * rank, 0)
    if auto_pad != "NOTSET" and any(edges):
        raise ArgumentError("both pads and auto_pad are given", "keep one")
    found = []
    for size, taps, step, gap, before, after in zip(
        x.shape[2:],
        _each("kernel_shape", kernel_shape, rank, 1),
        _each("strides", strides, rank, 1),
        _each("dilations", dilations, rank, 1),
        edges[:rank],
        edges[rank:],
        strict=True,
    ):
        span = (taps - 1) * gap + 1
        if auto_pad.startswith("SAME"):
            missing = max((size - 1) // step * step + span - size, 0)
            before = (missing + (auto_pad == "SAME_LOWER")) // 2
            after = missing - before
        room = before + size + after - span
        stops = room // step + 1
        if ceil_mode and room % step and stops * step < before + size:
            stops += 1
        if stops < 1:
            raise ShapeError(
                f"a window of {span} does not fit the size {size} in shape {x.shape}",
                "use a smaller kernel or more padding; the layout is [batch, channels, ...sizes]",
            )
        found.append(
            Slide(taps, step, gap, before, after, stops, max((stops - 1) * step - room, 0))
        )
    return found


def _bordered(x: Tensor, axis: int, before: int, after: int, fill: Tensor) -> Tensor:
    low, high = (broadcast(fill, resized(x, axis, size).shape) for size in (before, after))
    return concat([low, x, high], axis)


def patches(x: Tensor, first_axis: int, moves: Sequence[Slide], fill: float) -> Tensor:
    """Pad the axes from `first_axis` on, and give each window's taps as new last axes."""
    for axis, one in reversed(list(enumerate(moves, first_axis))):
        x = _bordered(x, axis, one.before, one.after + one.overhang, full((), fill, x.dtype))
    for axis, one in enumerate(moves, first_axis):
        x = windows(x, axis, one.stops, one.step, one.taps, one.gap)
    return x


def _patch_rows(x: Tensor, sizes: Shape, moves: Sequence[Slide]) -> Tensor:
    """From [..., images, pixels, channels] to a matrix with a row for each place of the window."""
    *batch, images, _, channels = x.shape
    seen = patches(reshape(x, (*batch, images, *sizes, channels)), len(batch) + 1, moves, 0)
    seen = move_axis(seen, len(batch) + 1 + len(sizes), seen.ndim - 1)
    rows = images * math.prod(one.stops for one in moves)
    return reshape(seen, (*batch, rows, channels * math.prod(one.taps for one in moves)))


def _correlated(x: Tensor, w: Tensor, *, sizes: Shape, moves: Sequence[Slide]) -> Spec:
    return Spec((*x.shape[:-2], math.prod(one.stops for one in moves), w.shape[-1]), x.dtype)


def _correlate(x: Tensor, w: Tensor, **attrs: Any) -> Tensor:
    return reshape(MATMUL(_patch_rows(x, **attrs), w), _correlated(x, w, **attrs).shape)


def _correlate_transpose(dy: Tensor, y: Tensor, position: int) -> Tensor:
    (x, w), sizes, moves = y.args, y.attrs["sizes"], y.attrs["moves"]
    *batch, _, outs = w.shape
    if position:
        rows = _patch_rows(x, sizes, moves)
        return MATMUL(swap_last_axes(rows), reshape(dy, (*rows.shape[:-1], outs)))
    # Reversing the list of all taps mirrors the kernel along every axis.
    taps = math.prod(one.taps for one in moves)
    mirrored = swap_last_axes(flip(reshape(w, (*batch, taps, x.shape[-1], outs)), len(batch)))
    back = tuple(
        one._replace(before=one.reach - one.before, after=one.reach - one.after, stops=size)
        for one, size in zip(moves, sizes, strict=True)
    )
    kernel = reshape(mirrored, (*batch, taps * outs, x.shape[-1]))
    return CORRELATE(dy, kernel, sizes=tuple(one.stops for one in moves), moves=back)


# A convolution in steps of 1. Its gradient is another, where that of its formula would spread
# every patch out in memory.
CORRELATE: Primitive = Primitive(
    "correlate",
    "routine",
    infer=_correlated,
    formula=_correlate,
    jvp=multilinear,
    transpose=_correlate_transpose,
)
_FEWEST_CORRELATED_CHANNELS = 8  # With fewer, the gradient's product would be too narrow.


def _by_products(x: Tensor, w: Tensor, moves: Sequence[Slide], group: int) -> Tensor:
    """With the channels last, a patch is a few long runs of memory, and the output is a matrix."""
    rank, (outs, ins, *kernel) = len(moves), w.shape
    places, depth = (x.shape[0], *(one.stops for one in moves)), ins * math.prod(kernel)
    w = permute(reshape(w, (group, outs // group, ins, *kernel)), (0, *range(3, rank + 3), 2, 1))
    is_plain = all(one.step == 1 and max(one.before, one.after) <= one.reach for one in moves)
    if is_plain and group == 1 and ins >= _FEWEST_CORRELATED_CHANNELS:
        sizes = x.shape[1:-1]
        pixels = reshape(x, (x.shape[0], math.prod(sizes), ins))
        y = CORRELATE(pixels, reshape(w, (depth, outs)), sizes=sizes, moves=tuple(moves))
    else:
        seen = patches(x, 1, moves, 0)
        seen = reshape(move_axis(seen, rank + 1, seen.ndim - 1), (*places, *kernel, group, ins))
        rows = reshape(move_axis(seen, seen.ndim - 2, 0), (group, math.prod(places), depth))
        y = move_axis(MATMUL(rows, reshape(w, (group, depth, outs // group))), 0, 1)
    return reshape(y, (*places, outs))


def _depthwise(x: Tensor, w: Tensor, moves: Sequence[Slide]) -> Tensor:
    """With one channel in each group, the products are too thin for a matrix kernel."""
    (images, channels, *sizes), (outs, _, *kernel) = x.shape, w.shape
    repeated = broadcast(x[:, :, None], (images, channels, outs // channels, *sizes))
    seen = patches(
        x if outs == channels else reshape(repeated, (images, outs, *sizes)), 2, moves, 0
    )
    terms = seen * reshape(w, (outs, *[1] * len(sizes), *kernel))
    axes = tuple(axis for axis in _tap_axes(seen, moves) if seen.shape[axis] != 1)
    return reshape(DOT_SUM(terms, axes=axes) if axes else terms + 0, seen.shape[: x.ndim])


@op
@in_float32
def conv(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    strides: Sizes = 1,
    pads: Sizes = 0,
    dilations: Sizes = 1,
    group: int = 1,
    auto_pad: AutoPad = "NOTSET",
    kernel_shape: Sequence[int] | None = None,
) -> Tensor:
    """Slide `w` [out, in / group, ...] over `x` [batch, in, ...]. `pads` is starts, then ends."""
    x, w, *biases = promote(x, w, *([] if bias is None else [bias]))
    if not (
        check_kind(x, NUMBER).ndim == w.ndim > 2
        and group > 0
        and x.shape[1] == w.shape[1] * group
        and w.shape[0] % group == 0
        and tuple(kernel_shape or w.shape[2:]) == w.shape[2:]
    ):
        raise ShapeError(
            f"a kernel of shape {w.shape} does not fit the shape {x.shape} with group={group}",
            "give x as [batch, in, ...sizes] and w as [out, in / group, ...kernel_shape]",
        )
    moves = slides(x, w.shape[2:], strides, pads, dilations, auto_pad)
    rank, (outs, ins, *_) = len(moves), w.shape
    for one in biases:
        if one.shape != (outs,):
            raise ShapeError(f"a bias of shape {one.shape} does not fit", f"give {outs} numbers")
    if ins == 1 and group > 1:
        return sum((reshape(one, (outs, *[1] * rank)) for one in biases), _depthwise(x, w, moves))
    y = _by_products(move_axis(x, 1, rank + 1), w, moves, group)
    return move_axis(sum(biases, y), rank + 1, 1)


def _first_max_jvp(y: Tensor, tangents: Tangents) -> Tensor:
    (x,), (dx,), axes = y.args, tangents, y.attrs["axes"]
    assert dx is not None
    window = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    order = reshape(positions((math.prod(window),), 0, INT32), window)
    first = reductions.min(where((x == y) | (x != x), order, order.size), axes, keepdims=True)
    return SUM(where(order == first, dx, 0), axes=axes)


FIRST_MAX = replace(reductions.MAX, jvp=_first_max_jvp)


def _tap_axes(seen: Tensor, moves: Sequence[Slide]) -> Shape:
    return tuple(range(seen.ndim - len(moves), seen.ndim))


@op
def max_pool(
    x: Tensor,
    kernel_shape: Sizes,
    strides: Sizes = 1,
    pads: Sizes = 0,
    dilations: Sizes = 1,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool | int = False,
) -> Tensor:
    """The largest in each window of `x` [batch, channels, ...]. The first gets the gradient."""
    moves = slides(x, kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    seen = patches(check_kind(x, ORDERED), 2, moves, lowest(x.dtype))
    return reshape(FIRST_MAX(seen, axes=_tap_axes(seen, moves)), seen.shape[: x.ndim])


@op
@in_float32
def avg_pool(
    x: Tensor,
    kernel_shape: Sizes,
    strides: Sizes = 1,
    pads: Sizes = 0,
    dilations: Sizes = 1,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool | int = False,
    count_include_pad: bool | int = False,
) -> Tensor:
    """The mean of each window of `x` [batch, channels, ...]. By default padding does not count."""
    x = check_kind(as_inexact(x), FLOAT)
    moves = slides(x, kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    seen, count = patches(x, 2, moves, 0), full((), 1, x.dtype)
    for size, one in zip(x.shape[2:], moves, strict=True):
        if (
            count_include_pad and one.gap > 1
        ):  # As ONNX's own tests have it; PyTorch has no such pool.
            one = one._replace(before=0, after=0, overhang=0)
        elif count_include_pad:
            size, one = one.before + size + one.after, one._replace(before=0, after=0)
        count = count[..., None] * (
            reductions.sum(patches(full((size,), 1, x.dtype), 0, [one], 0), 1)
            if one.before or one.after or one.overhang
            else one.taps
        )
    return reductions.sum(seen, _tap_axes(seen, moves)) / count


def _continued(x: Tensor, axis: int, start: int, count: int, mode: PadMode) -> Tensor:
    """The entries from `start` on, of an axis that goes on for ever both ways."""
    size, at = x.shape[axis], positions((count,), 0) + start
    if mode == "edge" or size <= 1:
        return gather(x, clip(at, 0, size - 1), axis)
    last = size - 1
    return gather(x, at % size if mode == "wrap" else last - abs(at % (2 * last) - last), axis)


@op
def pad(
    x: Tensor,
    pads: Sizes,
    constant_value: Operand = 0,
    axes: Axes = None,
    mode: PadMode = "constant",
) -> Tensor:
    """Widen `axes`, or all axes. `pads` is their starts, then their ends; a negative one crops."""
    chosen, fill = check_axes(axes, x.ndim), cast(promote(constant_value, x)[0], x.dtype)
    if fill.size != 1:
        raise ShapeError(f"constant_value has shape {fill.shape}", "give one number")
    edges = _each("pads", pads, 2 * len(chosen), -(2**63))
    for axis, before, after in reversed(
        list(zip(chosen, edges, edges[len(chosen) :], strict=False))
    ):
        start, stop = max(-before, 0), x.shape[axis] + min(after, 0)
        size = before + x.shape[axis] + after
        if size < 0:
            raise ShapeError(f"pads crops more than axis {axis} of {x.shape} holds", "crop less")
        x, before = take_range(x, axis, range(start, stop)), min(max(before, 0), size)
        after = size - before - x.shape[axis]
        if mode == "constant":
            x = _bordered(x, axis, before, after, reshape(fill, ()))
        else:
            low = _continued(x, axis, -before, before, mode)
            x = concat([low, x, _continued(x, axis, x.shape[axis], after, mode)], axis)
    return x
