"""Linear algebra."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import DataError, ShapeError
from gradwire.graph import Primitive, Spec, Tangents, Tensor
from gradwire.ops.choosing import where
from gradwire.ops.complex_numbers import complex, imag, real
from gradwire.ops.making import diagonal_offsets
from gradwire.ops.products import broadcast_batches
from gradwire.ops.reductions import sum
from gradwire.ops.shapes import check_matrices, stack
from gradwire.primitives.elementwise import conjugate
from gradwire.primitives.movement import concat, full, swap_last_axes, zeros_like
from gradwire.primitives.operands import Operand, as_inexact, promote
from gradwire.primitives.rules import like_first, sum_of_terms
from gradwire.registry import op


def _routine(name: str, numpy: Callable[..., Any], **rules: Any) -> Primitive:
    return Primitive(
        name,
        "routine",
        numpy=numpy,
        flops=lambda y: 2 * y.args[-1].size * y.args[0].shape[-1],
        **{"infer": like_first, **rules},
    )


def _adjoint(a: Tensor) -> Tensor:
    return conjugate(swap_last_axes(a))


def _check_square(a: Tensor) -> Tensor:
    check_matrices(a)
    if a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"shape {a.shape} is not square", "make the last two sizes equal")
    return a


@op
def band_part(x: Tensor, num_lower: int, num_upper: int) -> Tensor:
    """Keep that many diagonals below and above the main one, or all for -1; zero the rest."""
    check_matrices(x)
    rows, columns = x.shape[-2:]
    offsets = diagonal_offsets((rows, columns))
    lowest = -num_lower if 0 <= num_lower < rows else -rows
    highest = num_upper if 0 <= num_upper < columns else columns
    return where((offsets >= lowest) & (offsets <= highest), x, zeros_like(x))


def _numpy_solve(a: Array, b: Array, *, lower: bool) -> Array:
    x, size = np.empty(b.shape, b.dtype), a.shape[-1]
    if a.size > size**3:  # More matrices than rows: go row by row through all at once.
        for row in range(size) if lower else reversed(range(size)):
            known, here = slice(0, row) if lower else slice(row + 1, size), slice(row, row + 1)
            rest = b[..., here, :] - np.einsum("...ij,...jk", a[..., here, known], x[..., known, :])
            x[..., here, :] = rest / a[..., here, here]
        return x
    from scipy.linalg.blas import get_blas_funcs  # SciPy is slow to import.

    trsm: Any = get_blas_funcs("trsm", (a, b))
    for at in np.ndindex(a.shape[:-2]):  # The transposes are in the order that Fortran wants.
        x[at] = trsm(1, a[at].T, b[at].T, side=1, lower=not lower).T
    return x


def _solve_share(x: Tensor, position: int, tangent: Tensor) -> Tensor:
    if position == 0:
        tangent = -(band_part(tangent, *((-1, 0) if x.attrs["lower"] else (0, -1))) @ x)
    return SOLVE(x.args[0], tangent, **x.attrs)


SOLVE: Primitive = _routine(
    "triangular_solve",
    _numpy_solve,
    infer=lambda a, b, *, lower: b.spec,
    jvp=sum_of_terms(_solve_share),
    transpose=lambda dx, x, _: SOLVE(swap_last_axes(x.args[0]), dx, lower=not x.attrs["lower"]),
)


@op
def triangular_solve(a: Operand, b: Operand, lower: bool = True, adjoint: bool = False) -> Tensor:
    """Solve `a @ x = b`, reading one triangle of `a`; or with `a`'s conjugate transpose."""
    a, b = promote(a, b, inexact=True)
    check_matrices(_check_square(a), b)
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(
            f"cannot solve {a.shape} for {b.shape}", f"give the second input {a.shape[-1]} rows"
        )
    return SOLVE(*broadcast_batches(_adjoint(a) if adjoint else a, b), lower=lower != adjoint)


def _numpy_cholesky(a: Array) -> Array:
    try:
        factor = np.linalg.cholesky(a)
        if (factor.diagonal(0, -2, -1).real > 0).all():  # LAPACK may let a NaN through.
            return factor
    except np.linalg.LinAlgError:
        pass
    raise DataError(
        "a matrix is not positive definite", "check it, or add a small multiple of eye(n) to it"
    )


def _cholesky_jvp(factor: Tensor, tangents: Tangents) -> Tensor:
    (da,) = tangents
    assert da is not None
    half = SOLVE(factor, (da + _adjoint(da)) * 0.5, lower=True)
    inner = SOLVE(factor, _adjoint(half), lower=True)
    offsets = diagonal_offsets(factor.shape[-2:])
    return factor @ where(offsets < 0, inner, where(offsets == 0, inner * 0.5, 0))


CHOLESKY = _routine("cholesky", _numpy_cholesky, jvp=_cholesky_jvp)


@op
def cholesky(a: Tensor) -> Tensor:
    """The lower factor of a positive definite matrix, read from its lower triangle."""
    return CHOLESKY(_check_square(as_inexact(a)))


def _numpy_inverse(a: Array) -> Array:
    try:
        return np.linalg.inv(a)
    except np.linalg.LinAlgError:  # One singular matrix must not spoil the rest of its batch.
        singular = (np.linalg.slogdet(a).sign == 0)[..., None, None]
        inverse = np.linalg.inv(np.where(singular, np.eye(a.shape[-1], dtype=a.dtype), a))
        return np.where(singular, np.nan, inverse)


def _slogdet_jvp(y: Tensor, tangents: Tangents) -> Tensor:
    trace = sum(swap_last_axes(INVERSE(y.args[0])) * tangents[0], (-2, -1))
    turn = y[..., 0] * complex(0, imag(trace)) if y.dtype.kind == "c" else zeros_like(trace)
    return stack([turn, real(trace)], -1)


INVERSE = _routine("inverse", _numpy_inverse, jvp=lambda y, tangents: -(y @ tangents[0] @ y))
SLOGDET = _routine(  # The sign and the logarithm, side by side along the last axis.
    "slogdet",
    lambda a: np.stack(np.linalg.slogdet(a), -1),
    infer=lambda a: Spec((*a.shape[:-2], 2), a.dtype),
    jvp=_slogdet_jvp,
)


@op
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    """The determinant's sign and the logarithm of its absolute value."""
    a = _check_square(as_inexact(a))
    if a.shape[-1]:
        both = SLOGDET(a)
    else:
        both = concat([full((*a.shape[:-2], 1), value, a.dtype) for value in (1, 0)], a.ndim - 2)
    return both[..., 0], real(both[..., 1])
