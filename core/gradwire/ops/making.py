"""Making tensors."""

from collections.abc import Sequence

from gradwire.dtypes import FLOAT32, INT32, INT64, DType
from gradwire.graph import Tensor
from gradwire.ops.shapes import check_sizes
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import full, full_like, positions
from gradwire.registry import op


@op
def eye(n: int, dtype: DType = FLOAT32) -> Tensor:
    """The identity matrix."""
    shape = check_sizes([n, n])
    return cast(diagonal_offsets(shape) == 0, dtype)


def diagonal_offsets(shape: tuple[int, ...]) -> Tensor:
    """How far above the diagonal each place of a matrix lies."""
    dtype = INT32 if max(shape) < 2**31 else INT64
    return positions(shape, 1, dtype) - positions(shape, 0, dtype)


@op
def zeros(shape: int | Sequence[int], dtype: DType = FLOAT32) -> Tensor:
    """A tensor of zeros."""
    return full(check_sizes(shape), 0, dtype)


@op
def ones(shape: int | Sequence[int], dtype: DType = FLOAT32) -> Tensor:
    """A tensor of ones."""
    return full(check_sizes(shape), 1, dtype)


@op
def arange(n: int, dtype: DType = INT64) -> Tensor:
    """The numbers from 0 up to `n`, which is left out."""
    return cast(positions((max(n, 0),), 0), dtype)


@op
def zeros_like(x: Tensor) -> Tensor:
    """Zeros of `x`'s shape and dtype."""
    return full_like(x, 0)


@op
def ones_like(x: Tensor) -> Tensor:
    """Ones of `x`'s shape and dtype."""
    return full_like(x, 1)
