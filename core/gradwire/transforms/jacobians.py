"""Whole Jacobians, as a batch of derivatives along every unit direction."""

import math

from gradwire.errors import DerivativeError
from gradwire.graph import Tensor, variable
from gradwire.ops.making import eye
from gradwire.primitives.movement import broadcast, move_axis, reshape
from gradwire.transforms.batching import batch
from gradwire.transforms.derivatives import pull_back, push_forward


def unit_directions(x: Tensor) -> Tensor:
    return reshape(eye(x.size, x.dtype), (x.size, *x.shape))


def by_columns(y: Tensor, x: Tensor) -> Tensor:
    dx = variable(x.spec)
    (columns,) = batch(push_forward([y], {x: dx}), {dx: unit_directions(x)})
    return reshape(move_axis(columns, 0, y.ndim), y.shape + x.shape)


def by_rows(y: Tensor, x: Tensor) -> Tensor:
    dy = variable(y.spec)
    (rows,) = batch(pull_back([(y, dy)], [x]), {dy: unit_directions(y)})
    return reshape(rows, y.shape + x.shape)


def _goes_forward(y: Tensor, x: Tensor) -> bool:
    """Use forward mode where `x` is the smaller, and reverse mode where `y` is."""
    if x.dtype.kind == y.dtype.kind == "c":
        raise DerivativeError(
            "a complex result by a complex argument has no single Jacobian",
            "take the Jacobians of its real() and imag() parts",
        )
    return y.dtype.kind == "c" or (x.size < y.size and x.dtype == y.dtype)


def jacobian_of(y: Tensor, x: Tensor) -> Tensor:
    return by_columns(y, x) if _goes_forward(y, x) else by_rows(y, x)


def row_jacobians(y: Tensor, x: Tensor) -> Tensor:
    """Give [rows, *out, *in], for a `y` whose rows each come from the same row of `x`."""
    rows, forward = x.shape[0], _goes_forward(y, x)
    seed = variable(x.spec if forward else y.spec)
    (slope,) = push_forward([y], {x: seed}) if forward else pull_back([(y, seed)], [x])
    count = math.prod(seed.shape[1:])
    units = reshape(eye(count, seed.dtype), (count, 1, *seed.shape[1:]))
    # One direction serves every row at once, since the rows do not meet.
    (slopes,) = batch([slope], {seed: broadcast(units, (count, *seed.shape))})
    return reshape(
        move_axis(slopes, 0, slope.ndim if forward else 1), (rows, *y.shape[1:], *x.shape[1:])
    )
