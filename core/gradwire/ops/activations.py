"""Activations."""

import math
from collections.abc import Callable

import numpy as np

from gradwire.graph import Tensor
from gradwire.ops.choosing import stop_gradient, where
from gradwire.ops.declare import FLOAT, REAL_NUMBER, unary
from gradwire.ops.reductions import max, sum
from gradwire.ops.special import erfc
from gradwire.ops.transcendental import exp, expm1, log, log1p, tanh
from gradwire.primitives.elementwise import elementwise
from gradwire.primitives.operands import as_inexact, check_axis, check_kind, in_float32
from gradwire.registry import op


def _as_float(x: Tensor) -> Tensor:
    return check_kind(as_inexact(x), FLOAT)


# Slopes read y where they can, so that a fused layer need not keep its pre-activation.
relu = unary(
    "relu",
    "Compute `max(x, 0)`. The slope at 0 is 0.",
    REAL_NUMBER,
    lambda x: np.maximum(x, 0) + 0,  # Adding zero clears the sign of -0.0.
    lambda dx, y, x: where(y <= 0, 0, dx),
    formula=lambda x: where(x <= 0, 0, x),
)
relu6 = unary(
    "relu6",
    "Compute `min(max(x, 0), 6)`.",
    REAL_NUMBER,
    None,
    lambda dx, y, x: where((y <= 0) | (y >= 6), 0, dx),
    formula=lambda x: where(x >= 6, 6, relu(x)),
)


@in_float32
def _sigmoid_formula(x: Tensor) -> Tensor:
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


sigmoid = unary(
    "sigmoid",
    "Compute `1 / (1 + exp(-x))`.",
    FLOAT,
    None,
    lambda dx, y, x: dx * (y * (1 - y)),
    formula=_sigmoid_formula,
)
softplus = unary(
    "softplus",
    "Compute `log(1 + exp(x))` without overflow.",
    FLOAT,
    None,
    lambda dx, y, x: dx * sigmoid(x),
    formula=in_float32(lambda x: relu(x) + log1p(exp(-abs(x)))),
)
softsign = unary(
    "softsign",
    "Compute `x / (1 + abs(x))`.",
    FLOAT,
    None,
    lambda dx, y, x: dx * (1 + abs(x)) ** -2,
    formula=in_float32(lambda x: x / (1 + abs(x))),
)
ELU = elementwise(
    "elu",
    None,
    # Choose before exp: an infinity in the unused branch would make higher derivatives NaN.
    lambda dx, y, x: dx * exp(where(x > 0, 0, x)),
    formula=lambda x: where(x > 0, x, expm1(x)),
)


@op
def elu(x: Tensor) -> Tensor:
    """Give `x` above 0 and `exp(x) - 1` below."""
    return ELU(_as_float(x))


@op
@in_float32
def selu(x: Tensor) -> Tensor:
    """The `elu` scaled so that it keeps a mean of 0 and a variance of 1."""
    scale, alpha = 1.0507009873554804934, 1.6732632423543772848
    y = elu(x)
    return where(x > 0, y * scale, y * (scale * alpha))


@op
@in_float32
def silu(x: Tensor) -> Tensor:
    """Compute `x * sigmoid(x)`."""
    return x * sigmoid(x)


@op
@in_float32
def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """Weigh `x` by the normal distribution function, or by its tanh approximation."""
    x = _as_float(x)
    if approximate:
        return x * sigmoid(x * (1 + 0.044715 * (x * x)) * math.sqrt(8 / math.pi))
    return x * (0.5 * erfc(x * -math.sqrt(0.5)))


@op
def leaky_relu(x: Tensor, alpha: float = 0.2) -> Tensor:
    """Give `x` above 0 and `alpha * x` elsewhere."""
    x = _as_float(x)
    return where(x > 0, x, x * alpha)


def shifted(x: Tensor, axis: int) -> Tensor:
    """Subtract the largest score. The shift cancels out; it only keeps exp from overflowing."""
    x = _as_float(x)
    if x.shape[check_axis(axis, x.ndim)] == 0:
        return x
    return x - stop_gradient(max(x, axis, keepdims=True))


@op
@in_float32
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Turn scores into probabilities that sum to one along `axis`."""
    if not x.shape:
        return softmax(x[None], axis)[0]
    weights = exp(shifted(x, axis))
    return weights * (1 / sum(weights, axis, keepdims=True))


@op
@in_float32
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Compute `log(softmax(x))` without underflow."""
    if not x.shape:
        return log_softmax(x[None], axis)[0]
    x = shifted(x, axis)
    return x - log(sum(exp(x), axis, keepdims=True))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    **{
        function.__name__: function
        for function in (relu, relu6, elu, selu, sigmoid, softplus, softsign, silu, tanh)
    },
    "gelu": gelu,
    "leaky_relu": leaky_relu,
}
