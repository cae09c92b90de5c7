"""ONNX's elementwise operators, reductions and products."""

import functools
import math
from collections.abc import Callable

from gradwire.dtypes import FLOAT64, highest, is_inexact, lowest
from gradwire.graph import CONSTANT, Tensor
from gradwire.networks.operators import ELEMENT_TYPES, Fixed, KnownList, KnownNumber, define
from gradwire.ops import activations, arithmetic, products, reductions, transcendental
from gradwire.ops.choosing import where
from gradwire.ops.scans import cumprod, cumsum
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import flip, full, reshape, swap_last_axes
from gradwire.primitives.operands import broadcast_into, check_axes, check_axis
from gradwire.registry import OPS

# The operators that are one of our ops under another name.
SAME = {
    **{
        name.title(): name
        for name in (
            *("abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atanh", "ceil", "cos"),
            *("cosh", "equal", "erf", "exp", "floor", "greater", "less", "log", "reciprocal"),
            *("relu", "sigmoid", "sign", "sin", "sinh", "softplus", "softsign", "sqrt", "tan"),
            *("tanh", "where", "expm1"),
        )
    },
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "bitwise_not",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "GreaterOrEqual": "greater_equal",
    "IsNaN": "is_nan",
    "LessOrEqual": "less_equal",
    "Log1p": "log1p",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Round": "rint",
    "Sub": "subtract",
    "Xor": "logical_xor",
}
for _name, _ours in SAME.items():
    define(_name)(OPS[_ours])

define("Identity")(lambda x: x)
define("Max")(lambda *xs: functools.reduce(arithmetic.maximum, xs))
define("Min")(lambda *xs: functools.reduce(arithmetic.minimum, xs))
define("Sum")(lambda *xs: functools.reduce(arithmetic.add, xs))
define("Mean")(lambda *xs: functools.reduce(arithmetic.add, xs) / len(xs))
define("Div")(lambda x, y: x / y if is_inexact(x.dtype) else arithmetic.truncate_div(x, y))
define("Mod")(lambda x, y, fmod=0: arithmetic.truncate_mod(x, y) if fmod else x % y)
define("Einsum")(lambda *xs, equation: products.einsum(equation, *xs))
# The options concern only 8-bit floats.
define("Cast")(lambda x, to, saturate=1, round_mode="up": cast(x, ELEMENT_TYPES[to]))
define("CastLike")(lambda x, like, saturate=1, round_mode="up": cast(x, like.dtype))
define("IsInf")(
    lambda x, detect_negative=1, detect_positive=1: (
        (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)
    )
)

define("Elu")(lambda x, alpha=1.0: where(x > 0, x, alpha * activations.elu(x)))
define("Selu")(
    lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: (
        gamma * where(x > 0, x, alpha * activations.elu(x))
    )
)
define("Gelu")(lambda x, approximate="none": activations.gelu(x, approximate == "tanh"))
define("LeakyRelu")(lambda x, alpha=0.01: activations.leaky_relu(x, alpha))
define("PRelu")(lambda x, slope: where(x > 0, x, x * slope))
define("HardSigmoid")(lambda x, alpha=0.2, beta=0.5: arithmetic.clip(alpha * x + beta, 0, 1))


@define("Clip")
def _clip(x: Tensor, min: Fixed = None, max: Fixed = None) -> Tensor:
    return arithmetic.clip(x, min, max)


@define("Pow")
def _pow(x: Tensor, y: Fixed) -> Tensor:
    if y.primitive is CONSTANT and y.size == 1 and y.ndim <= x.ndim:
        y = y.attrs["value"].item()  # A square is then a product.
    elif is_inexact(y.dtype) and not is_inexact(x.dtype):
        y = cast(y, FLOAT64)
    return cast(transcendental.pow(x, y), x.dtype)


def _normalising(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        axis = check_axis(1 if axis is None else axis, x.ndim)  # All the axes from here on.
        flat = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
        return reshape(function(flat, -1), x.shape)

    return operator


define("Softmax")(_normalising(activations.softmax))
define("LogSoftmax")(_normalising(activations.log_softmax))

Reduction = Callable[[Tensor, tuple[int, ...], bool], Tensor]


def _reducing(function: Reduction) -> Callable[..., Tensor]:
    def operator(
        x: Tensor, axes: KnownList | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = check_axes(axes or (() if noop_with_empty_axes else None), x.ndim)
        return cast(function(x, chosen, bool(keepdims)), x.dtype)

    return operator


def _extreme(function: Reduction, of_nothing: Callable[..., float]) -> Reduction:
    def reduce(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        if all(x.shape[axis] for axis in axes):
            return function(x, axes, keepdims)
        return full(reductions.sum(x, axes, keepdims).shape, of_nothing(x.dtype), x.dtype)

    return reduce


def _mean(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return reductions.mean(x if is_inexact(x.dtype) else cast(x, FLOAT64), axes, keepdims)


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": reductions.sum,
    "Prod": reductions.prod,
    "Mean": _mean,
    "Max": _extreme(reductions.max, lowest),
    "Min": _extreme(reductions.min, highest),
    "LogSumExp": reductions.logsumexp,
    "L1": lambda x, *how: reductions.sum(abs(x), *how),
    "L2": lambda x, *how: transcendental.sqrt(reductions.sum(x * x, *how)),
    "LogSum": lambda x, *how: transcendental.log(reductions.sum(x, *how)),
    "SumSquare": lambda x, *how: reductions.sum(x * x, *how),
}
for _name, _function in _REDUCTIONS.items():
    define(f"Reduce{_name}")(_reducing(_function))


def _locating(function: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        axis = check_axis(axis, x.ndim)
        if select_last_index:
            return x.shape[axis] - 1 - function(flip(x, axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return operator


define("ArgMax")(_locating(reductions.argmax))
define("ArgMin")(_locating(reductions.argmin))


def _scanning(function: Callable[[Tensor, int, bool, bool], Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, axis: KnownNumber, exclusive: int = 0, reverse: int = 0) -> Tensor:
        return cast(function(x, int(axis), bool(exclusive), bool(reverse)), x.dtype)

    return operator


define("CumSum")(_scanning(cumsum))
define("CumProd")(_scanning(cumprod))


@define("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    y = products.matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return reshape(y, y.shape[:-2] + a.shape[-2:-1] + b.shape[1:][-1:])


@define("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = _matmul(swap_last_axes(a) if transA else a, swap_last_axes(b) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + broadcast_into(c if beta == 1 else c * beta, y.shape, "a bias")
    return cast(y, a.dtype)
