"""The elementwise family, and its members that every other op leans on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire.dtypes import BOOL, COMPLEX64, FLOAT32, INT32, Array, DType, promote_types, real_dtype
from gradwire.errors import DataError
from gradwire.graph import Primitive, Spec, Tangents, Tensor
from gradwire.primitives.movement import jointly_linear, zeros_like
from gradwire.primitives.rules import multilinear, sum_of_terms

Rule = Callable[..., Tensor]


def elementwise(
    name: str,
    numpy: Callable[..., Any] | None,
    *slopes: Rule | None,
    dtype: Callable[..., DType] = lambda *args, **attrs: args[-1].dtype,
    flops: int = 1,
    **rules: Any,
) -> Primitive:
    """Declare a function of single elements.

    There is one slope an operand, `(dx, y, *operands)` to that operand's share of y's tangent.
    With no slopes the derivative is zero.
    """

    def share(y: Tensor, position: int, dx: Tensor) -> Tensor | None:
        slope = slopes[position]
        return None if slope is None else slope(dx, y, *y.args)

    if slopes:
        rules["jvp"] = sum_of_terms(share)
    return Primitive(
        name,
        "elementwise",
        infer=lambda *args, **attrs: Spec(args[0].shape, dtype(*args, **attrs)),
        numpy=numpy,
        flops=lambda y: flops * y.size,
        **rules,
    )


def boolean(*args: Tensor) -> DType:
    return BOOL


def _numpy_cast(x: Array, *, to: DType) -> Array:
    if x.dtype.kind != "f" or to.kind not in "iu":
        return x.astype(to)
    # What C leaves to the processor is pinned down: NaN gives 0, and the range saturates.
    whole = INT32 if to.kind == "u" else to
    bounds = np.iinfo(whole)
    x = x.astype(promote_types(x.dtype, FLOAT32))
    above, below = x >= -float(bounds.min), x < float(bounds.min)
    inside = np.where(above | below | np.isnan(x), 0, x).astype(whole)
    return np.where(above, bounds.max, np.where(below, bounds.min, inside)).astype(to)


CAST = elementwise(  # Never between real and complex.
    "cast",
    _numpy_cast,
    dtype=lambda x, *, to: to,
    jvp=multilinear,
    transpose=lambda dy, y, _: cast(dy, y.args[0].dtype),
)


def _numpy_complex(real: Array, imag: Array) -> Array:
    z = np.empty(real.shape, promote_types(real.dtype, COMPLEX64))
    z.real, z.imag = real, imag
    return z


# Transposes do not conjugate: reverse mode does that once on the way in and once on the way out.
COMPLEX: Primitive = elementwise(
    "complex",
    _numpy_complex,
    dtype=lambda real, imag: promote_types(real.dtype, COMPLEX64),
    jvp=jointly_linear,
    transpose=lambda dy, y, position: -IMAG(dy) if position else REAL(dy),
)
REAL: Primitive = elementwise(
    "real",
    lambda z: z.real.copy(),
    dtype=lambda z: real_dtype(z.dtype),
    jvp=multilinear,
    transpose=lambda dy, y, _: COMPLEX(dy, zeros_like(dy)),
)
IMAG: Primitive = elementwise(
    "imag",
    lambda z: z.imag.copy(),
    dtype=lambda z: real_dtype(z.dtype),
    jvp=multilinear,
    transpose=lambda dy, y, _: COMPLEX(zeros_like(dy), -dy),
)


def conjugate(z: Tensor) -> Tensor:
    return COMPLEX(REAL(z), -IMAG(z)) if z.dtype.kind == "c" else z


def cast(x: Tensor, to: DType) -> Tensor:
    if x.dtype == to:
        return x
    if to == BOOL:
        return x != 0
    if (x.dtype.kind == "c") == (to.kind == "c"):
        return CAST(x, to=to)
    if x.dtype.kind == "c":
        return cast(REAL(x), to)
    real = cast(x, real_dtype(to))
    return COMPLEX(real, zeros_like(real))


def _where_jvp(y: Tensor, tangents: Tangents) -> Tensor:
    return WHERE(y.args[0], *[zeros_like(y) if dx is None else dx for dx in tangents[1:]])


def _where_transpose(dy: Tensor, y: Tensor, position: int) -> Tensor:
    branches = (dy, zeros_like(dy)) if position == 1 else (zeros_like(dy), dy)
    return WHERE(y.args[0], *branches)


WHERE: Primitive = elementwise("where", np.where, jvp=_where_jvp, transpose=_where_transpose)
STOP_GRADIENT = elementwise("stop_gradient", None, formula=lambda x: x)
# Sets a function's argument apart from equal values outside it, for a derivative by it alone.
MARK = elementwise(
    "mark", None, jvp=lambda y, tangents: tangents[0], formula=lambda x, *, serial: x
)


def _numpy_require(ok: Array, x: Array, *, problem: str, fix: str, fallback: int) -> Array:
    if not ok.all():
        raise DataError(problem.format(x[~ok].flat[0]), fix)
    return x


REQUIRE = elementwise("require", _numpy_require)


def require(ok: Tensor, x: Tensor, problem: str, fix: str, fallback: int = 0) -> Tensor:
    """Give `x`, and fail the run if `ok` is false anywhere; `{}` in `problem` is the bad value.

    Native code notes the fault and goes on with `fallback`, which must be safe to use.
    """
    return REQUIRE(ok, x, problem=problem, fix=fix, fallback=fallback)
