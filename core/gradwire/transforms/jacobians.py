"""Whole Jacobians, as a batch of derivatives along every unit direction."""

from gradwire.errors import DerivativeError
from gradwire.graph import Tensor, variable
from gradwire.ops.making import eye
from gradwire.primitives.movement import move_axis, reshape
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


def jacobian_of(y: Tensor, x: Tensor) -> Tensor:
    """Use forward mode where `x` is the smaller, and reverse mode where `y` is."""
    if x.dtype.kind == y.dtype.kind == "c":
        raise DerivativeError(
            "a complex result by a complex argument has no single Jacobian",
            "take the Jacobians of its real() and imag() parts",
        )
    if y.dtype.kind == "c" or (x.dtype.kind != "c" and x.size < y.size and x.dtype == y.dtype):
        return by_columns(y, x)
    return by_rows(y, x)
