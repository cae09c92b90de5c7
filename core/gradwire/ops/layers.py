"""Layers and losses."""

import math

from gradwire.dtypes import INT32, Shape, promote_types
from gradwire.errors import ArgumentError, ShapeError
from gradwire.graph import Tensor
from gradwire.ops.activations import log_softmax, relu, shifted, sigmoid
from gradwire.ops.arithmetic import floor
from gradwire.ops.choosing import where
from gradwire.ops.declare import FLOAT, ORDERED, agree, apply
from gradwire.ops.reductions import centered, rough_sum, sum
from gradwire.ops.transcendental import exp, log, log1p, rsqrt
from gradwire.primitives.elementwise import cast, elementwise, require
from gradwire.primitives.movement import positions
from gradwire.primitives.operands import (
    Operand,
    as_tensor,
    broadcast_into,
    check_kind,
    in_float32,
    promote,
)
from gradwire.registry import op


def standardised(x: Tensor, axes: Shape, epsilon: float) -> tuple[Tensor, Tensor]:
    """Give `x` with a mean of 0 and a variance of 1, and the factor that scaled it."""
    deviation = centered(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    factor = rsqrt(rough_sum(deviation * deviation, axes) / count + epsilon)
    return deviation * factor, factor


@op
@in_float32
def layer_norm(x: Operand, scale: Operand, bias: Operand, epsilon: float = 1e-5) -> Tensor:
    """Normalise the last axis by its mean and biased variance, then scale and shift."""
    x, scale, bias = promote(x, scale, bias, inexact=True)
    normal, _ = standardised(check_kind(x, FLOAT), (-1,), epsilon)
    return normal * broadcast_into(scale, x.shape, "a scale") + broadcast_into(
        bias, x.shape, "a bias"
    )


def _checked_classes(labels: Tensor, count: int) -> Tensor:
    labels = cast(check_kind(labels, ORDERED), promote_types(labels.dtype, INT32))
    checked = require(
        (labels >= 0) & (labels < count) & (floor(labels) == labels),
        labels,
        f"the label {{}} is not one of the {count} classes",
        f"give whole numbers from 0 to {count - 1}",
    )
    return cast(checked, INT32)


@op
def softmax_cross_entropy(logits: Tensor, labels: Operand) -> Tensor:
    """Each row's loss, for class labels or for probabilities of the logits' shape."""
    if as_tensor(labels).shape == logits.shape and logits.shape:
        return _against_probabilities(*promote(logits, labels, inexact=True))
    labels = as_tensor(labels)
    if not logits.shape or labels.shape != logits.shape[:-1] or (labels.size and not logits.size):
        raise ShapeError(
            f"labels of shape {labels.shape} do not fit logits of shape {logits.shape}",
            f"give class labels of shape {logits.shape[:-1]}, or probabilities like the logits",
        )
    return _against_classes(logits, _checked_classes(labels, logits.shape[-1]))


@in_float32
def _against_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    logs = log_softmax(logits)
    # A masked class with no probability adds nothing, where 0 * -inf would be NaN.
    return -sum(labels * where((labels == 0) & (logs == -math.inf), 0, logs), -1)


@in_float32
def _against_classes(logits: Tensor, classes: Tensor) -> Tensor:
    scores = shifted(logits, -1)
    is_label = classes[..., None] == positions(scores.shape, scores.ndim - 1, INT32)
    return log(sum(exp(scores), -1)) - sum(where(is_label, scores, 0), -1)


SIGMOID_CROSS_ENTROPY = elementwise(
    "sigmoid_cross_entropy",
    None,
    lambda dz, y, z, label: dz * (sigmoid(z) - label),
    lambda dlabel, y, z, label: dlabel * -z,
    formula=in_float32(lambda z, label: relu(z) - z * label + log1p(exp(-abs(z)))),
)


@op
def sigmoid_cross_entropy(logits: Operand, labels: Operand) -> Tensor:
    """Each element's binary cross-entropy, for labels from 0 to 1."""
    return apply(SIGMOID_CROSS_ENTROPY, FLOAT, logits, labels)


@op
@in_float32
def huber(prediction: Operand, target: Operand, delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond."""
    if not delta > 0:
        raise ArgumentError(f"delta is {delta}", "give a delta above 0")
    prediction, target = agree(FLOAT, prediction, target)
    error = prediction - target
    is_small = abs(error) <= delta
    small = where(is_small, error, 0)  # A square that overflows would make the gradient NaN.
    return where(is_small, 0.5 * small * small, delta * (abs(error) - 0.5 * delta))
