"""The operators of ai.onnx.ml that scikit-learn's linear models and scalers are made of."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gradwire.dtypes import FLOAT32, INT64
from gradwire.graph import Tensor, constant
from gradwire.networks.operators import ML, Fixed, define
from gradwire.ops import activations, reductions, shapes
from gradwire.ops.choosing import where
from gradwire.ops.indexing import gather
from gradwire.ops.products import dense
from gradwire.ops.transcendental import sqrt
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import reshape

# The attributes that the importer turns into operands, in this order after the first.
HELD_WEIGHTS = {
    f"{ML}.LinearClassifier": ("coefficients", "intercepts"),
    f"{ML}.LinearRegressor": ("coefficients", "intercepts"),
    f"{ML}.Scaler": ("offset", "scale"),
}
POST_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": activations.sigmoid,
    "SOFTMAX": activations.softmax,
    "SOFTMAX_ZERO": lambda scores: activations.softmax(where(scores == 0, -math.inf, scores)),
}


@define(f"{ML}.Scaler")
def _scaler(x: Tensor, offset: Fixed = None, scale: Fixed = None) -> Tensor:
    return cast(
        (x - (0.0 if offset is None else offset)) * (1 if scale is None else scale), FLOAT32
    )


def _scores(x: Tensor, coefficients: Tensor, intercepts: Tensor | None) -> Tensor:
    rows = cast(x[None] if x.ndim == 1 else x, FLOAT32)
    matrix = shapes.reshape(coefficients, (-1, x.shape[-1]))
    return dense(rows, matrix, intercepts, transpose_b=True)


@define(f"{ML}.LinearRegressor")
def _linear_regressor(
    x: Tensor,
    coefficients: Tensor,
    intercepts: Tensor | None = None,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    return POST_TRANSFORMS[post_transform](_scores(x, coefficients, intercepts))


@define(f"{ML}.LinearClassifier")
def _linear_classifier(
    x: Tensor,
    coefficients: Tensor,
    intercepts: Tensor | None = None,
    classlabels_ints: Sequence[int] = (0, 1),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Sequence[Tensor]:
    scores = _scores(x, coefficients, intercepts)
    if scores.shape[1] == 1 and len(classlabels_ints) == 2:  # One score, for the second class.
        scores = shapes.concat([-scores, scores], 1)
    labels = gather(constant(np.array(classlabels_ints, INT64)), reductions.argmax(scores, 1))
    return labels, POST_TRANSFORMS[post_transform](scores)


@define(f"{ML}.Normalizer")
def _normalizer(x: Tensor, norm: str = "MAX") -> Tensor:
    x = cast(x, FLOAT32)
    sizes = {
        "MAX": lambda: reductions.max(x, -1, keepdims=True),
        "L1": lambda: reductions.sum(abs(x), -1, keepdims=True),
        "L2": lambda: reductions.sum(x * x, -1, keepdims=True),
    }[norm]()
    sizes = where(sizes == 0, 1, sizes)
    return x / (sqrt(sizes) if norm == "L2" else sizes)


@define(f"{ML}.ArrayFeatureExtractor")
def _array_feature_extractor(x: Fixed, indices: Tensor) -> Tensor:
    picked = gather(x, reshape(indices, (indices.size,)), -1)
    return picked[None] if x.ndim == 1 else picked


@define(f"{ML}.Imputer")
def _imputer(
    x: Tensor,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    blank = replaced_value_float if x.dtype.kind == "f" else replaced_value_int64
    fill = constant(np.array(imputed_value_floats or imputed_value_int64s, x.dtype))
    return where(x != x if math.isnan(blank) else x == blank, fill, x)


define(f"{ML}.Binarizer")(lambda x, threshold=0.0: cast(x > threshold, x.dtype))
