"""Literals, promotion and broadcasting, done once so that rules see operands that agree."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from gradwire.dtypes import (
    FLOAT16,
    FLOAT32,
    LITERAL_DTYPES,
    Array,
    DType,
    Shape,
    as_dtype,
    is_inexact,
    promote_literal,
    promote_types,
)
from gradwire.errors import ArgumentError, DTypeError, RowsCrossed, ShapeError, brief
from gradwire.graph import Tensor, constant, current_trace
from gradwire.primitives.elementwise import cast, elementwise
from gradwire.primitives.movement import broadcast
from gradwire.primitives.rules import multilinear

# A tensor, or a literal (a number or nested lists of numbers) that has no dtype yet.
Operand: TypeAlias = Tensor | complex | Sequence[Any] | Array
Axes: TypeAlias = int | Sequence[int] | None
Parameters = ParamSpec("Parameters")

# A Python float given to a compiled function: a float64 input that promotes as a literal does.
WEAK = elementwise("weak", None, formula=lambda x: x, jvp=multilinear, transpose=lambda dy, *_: dy)

_KIND_NAMES = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex"}


def _literal(value: object) -> Array:
    try:
        array = np.array(value)
    except ValueError:
        raise ShapeError("the rows of a list differ in length", "make them equal") from None
    if array.dtype.kind not in LITERAL_DTYPES and not all(
        isinstance(number, int | float) and abs(number) <= sys.float_info.max
        for number in array.flat  # NumPy holds whole numbers past 64 bits as objects.
    ):
        raise ArgumentError(
            f"{brief(value)} is not a tensor", "give a tensor, a number or a list of numbers"
        )
    return array


def _typed(literal: Array, dtype: DType) -> Tensor:
    if dtype.kind in "iu" and literal.size:
        for extreme in (int(literal.min()), int(literal.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise DTypeError(
                    f"the literal {extreme} does not fit {dtype}",
                    "cast the other operand to a wider dtype",
                )
    with np.errstate(over="ignore"):
        return constant(literal.astype(dtype))


def _kind(item: Tensor | Array) -> str:
    if isinstance(item, np.ndarray) and item.dtype.kind == "O":
        return "f" if any(isinstance(number, float) for number in item.flat) else "i"
    return item.dtype.kind


def promote(*operands: Operand, inexact: bool = False) -> list[Tensor]:
    """Bring operands to one dtype; to a float or complex one if `inexact`."""
    items: list[Tensor | Array] = []
    dtypes, literal_kinds = [], []
    for operand in operands:
        if isinstance(operand, np.ndarray | np.generic):
            operand = constant(np.asarray(operand, as_dtype(operand.dtype)))
        item = operand if isinstance(operand, Tensor) else _literal(operand)
        if isinstance(item, Tensor) and item.primitive is not WEAK:
            dtypes.append(item.dtype)
        else:
            literal_kinds.append(_kind(item))
        items.append(item)
    dtype = functools.reduce(promote_types, dtypes or [LITERAL_DTYPES[literal_kinds[0]]])
    dtype = functools.reduce(promote_literal, literal_kinds, dtype)
    if inexact and not is_inexact(dtype):
        dtype = FLOAT32
    return [
        cast(item.args[0] if item.primitive is WEAK else item, dtype)
        if isinstance(item, Tensor)
        else _typed(item, dtype)
        for item in items
    ]


def as_tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) and x.primitive is not WEAK else promote(x)[0]


def as_inexact(x: Operand) -> Tensor:
    return promote(x, inexact=True)[0]


def check_kind(x: Tensor, kinds: str) -> Tensor:
    if x.dtype.kind not in kinds:
        allowed = " or ".join(dict.fromkeys(_KIND_NAMES[kind] for kind in kinds))
        raise DTypeError(
            f"needs {allowed} operands, not {x.dtype}",
            "take real(), imag() or abs() first"
            if x.dtype.kind == "c"
            else "convert with cast(x, dtype)",
        )
    return x


def broadcast_shapes(*shapes: Shape, what: str = "shapes") -> Shape:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ShapeError(
                    f"the {what} {' and '.join(map(str, dict.fromkeys(shapes)))} do not "
                    f"broadcast: {result[axis]} meets {size}",
                    "counting from the last axis, make the sizes equal or one of them 1",
                )
    return tuple(result)


def broadcast_into(x: Tensor, shape: Shape, what: str) -> Tensor:
    """Broadcast `x` to `shape`, which must not grow."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(
            f"{what} of shape {x.shape} does not broadcast to {shape}",
            "give it no more axes than that, each of the same size or 1, counting from the last",
        )
    return broadcast(x, shape)


def check_rows_do_not_cross(xs: Sequence[Tensor], shape: Shape) -> None:
    """Broadcasting [rows, 1] against [rows] is the commonest silent mistake in a loss."""
    rows = current_trace().rows
    having = [x for x in xs if rows in x.shape]
    crossed = having and shape.count(rows) > max(x.shape.count(rows) for x in having)
    if crossed and len({x.ndim for x in having}) > 1:
        shapes = (
            "[" + ", ".join("rows" if n == rows else str(n) for n in x.shape) + "]" for x in having
        )
        raise RowsCrossed(
            f"the shapes {' and '.join(shapes)} would broadcast every row against every other",
            "give both the same rank, with x[:, 0] or y[:, None]",
        )


def broadcast_together(*xs: Tensor) -> list[Tensor]:
    shape = broadcast_shapes(*[x.shape for x in xs])
    check_rows_do_not_cross(xs, shape)
    return [broadcast(x, shape) for x in xs]


def check_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(
            f"axis {axis} is out of range for rank {rank}",
            f"give an axis from {-rank} to {rank - 1}" if rank else "a scalar has no axes to name",
        )
    return axis % rank


def check_axes(axis: Axes, rank: int) -> Shape:
    if axis is None:
        return tuple(range(rank))
    axes = tuple(check_axis(one, rank) for one in ([axis] if isinstance(axis, int) else axis))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{brief(axis)} names an axis twice", "name each axis once")
    return axes


def in_float32(function: Callable[Parameters, Tensor]) -> Callable[Parameters, Tensor]:
    """Compute a formula of float16 operands in float32, and round once at the end."""

    def is_half(x: object) -> bool:
        return isinstance(x, Tensor) and x.dtype == FLOAT16

    @functools.wraps(function)
    def widened(*args: Any, **kwargs: Any) -> Tensor:
        floats = [
            x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and is_inexact(x.dtype)
        ]
        if not floats or not all(map(is_half, floats)):
            return function(*args, **kwargs)
        wide_args: Any = [cast(x, FLOAT32) if is_half(x) else x for x in args]
        wide_kwargs: Any = {key: cast(x, FLOAT32) if is_half(x) else x for key, x in kwargs.items()}
        return cast(function(*wide_args, **wide_kwargs), FLOAT16)

    return widened
