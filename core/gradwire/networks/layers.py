"""ONNX's convolution, pooling and normalisation."""

from collections.abc import Sequence
from typing import Any

from gradwire.dtypes import BOOL, FLOAT32, promote_types
from gradwire.errors import ArgumentError
from gradwire.graph import Tensor
from gradwire.networks.operators import Fixed, KnownNumber, define
from gradwire.ops import images, reductions
from gradwire.ops.arguments import checked
from gradwire.ops.choosing import where
from gradwire.ops.indexing import gather
from gradwire.ops.layers import standardised
from gradwire.ops.transcendental import rsqrt
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import full, permute, positions, reshape
from gradwire.primitives.operands import check_axis

define("Conv")(images.conv)
define("AveragePool")(images.avg_pool)
define("GlobalAveragePool")(lambda x: reductions.mean(x, range(2, x.ndim), keepdims=True))
define("GlobalMaxPool")(lambda x: reductions.max(x, range(2, x.ndim), keepdims=True))


@define("MaxPool")
def _max_pool(x: Tensor, storage_order: int = 0, *, outputs: int, **window: Any) -> list[Tensor]:
    y = checked(images.max_pool)(x, **window)
    if outputs == 1:
        return [y]
    moves, flat = images.slides(x, **window), positions((x.size,), 0)
    seen = images.patches(x, 2, moves, 0)
    places = images.patches(reshape(flat, x.shape), 2, moves, x.size)
    is_largest = seen == reshape(y, y.shape + (1,) * len(moves))
    first = reductions.min(
        where(is_largest | (seen != seen), places, x.size), range(x.ndim, seen.ndim)
    )
    if storage_order:
        by_column = reshape(flat, x.shape[:2] + x.shape[:1:-1])
        first = gather(reshape(permute(by_column, (0, 1, *range(x.ndim)[:1:-1])), (x.size,)), first)
    return [y, first]


def _widened(x: Tensor) -> Tensor:
    return cast(x, promote_types(x.dtype, FLOAT32))


def _by_channel(x: Tensor, vector: Tensor) -> Tensor:
    return reshape(vector, (vector.size, *[1] * (x.ndim - 2)))


@define("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Fixed,
    variance: Fixed,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    running, wide = [], _widened(x)
    if training_mode:
        axes = (0, *range(2, x.ndim))
        now = reductions.mean(wide, axes), reductions.var(wide, axes)
        running = [
            cast(old * momentum + new * (1 - momentum), old.dtype)
            for old, new in zip((mean, variance), now, strict=True)
        ]
        mean, variance = now
    factor = scale * rsqrt(_widened(variance) + epsilon)
    y = (wide - _by_channel(x, mean)) * _by_channel(x, factor) + _by_channel(x, bias)
    return [cast(y, x.dtype), *running]


@define("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    normal, _ = standardised(_widened(x), tuple(range(2, x.ndim)), epsilon)
    return cast(normal * _by_channel(x, scale) + _by_channel(x, bias), x.dtype)


@define("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[Tensor]:
    axes, wide = tuple(range(check_axis(axis, x.ndim), x.ndim)), _widened(x)
    normal, factor = standardised(wide, axes, epsilon)
    y = normal * scale if bias is None else normal * scale + bias
    mean = reductions.mean(wide, axes, keepdims=True)
    return cast(y, x.dtype), cast(mean, FLOAT32), cast(factor, FLOAT32)


@define("Dropout")
def _dropout(
    x: Tensor, ratio: KnownNumber = None, training_mode: KnownNumber = None, seed: int = 0
) -> Sequence[Tensor]:
    if training_mode and ratio != 0:
        raise ArgumentError("it drops values at random", "call model.eval() before exporting")
    return x, full(x.shape, True, BOOL)
