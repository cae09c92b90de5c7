"""What a caller may choose about a training run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import ArgumentError, brief, suggest

OptimizerType: TypeAlias = Literal["sgd", "adam", "adamw", "rmsprop"]
ScheduleType: TypeAlias = Literal["constant", "linear", "cosine", "step", "exponential"]

_ADAM = {"learning_rate": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
# PyTorch's.
DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"learning_rate": 1e-3, "momentum": 0.0, "nesterov": False, "weight_decay": 0.0},
    "adam": _ADAM,
    "adamw": _ADAM | {"weight_decay": 1e-2},
    "rmsprop": {
        "learning_rate": 1e-2,
        "alpha": 0.99,
        "eps": 1e-8,
        "momentum": 0.0,
        "weight_decay": 0.0,
    },
}


class Optimizer:
    def __init__(self, type: OptimizerType = "adam", **options: Any) -> None:
        if type not in DEFAULTS:
            raise ArgumentError(f"there is no optimizer {brief(type)}", suggest(type, DEFAULTS))
        for name in options.keys() - DEFAULTS[type].keys():
            raise ArgumentError(
                f"{type} has no option {brief(name)}", suggest(name, DEFAULTS[type])
            )
        self.type = type
        self.options = DEFAULTS[type] | options
        if self.options.get("nesterov") and not self.options["momentum"]:
            raise ArgumentError("nesterov needs momentum", "give a momentum above 0")


@dataclass(frozen=True)
class Schedule:
    """Scales the learning rate over one run's steps, after a linear warm-up."""

    type: ScheduleType = "constant"
    warmup_steps: int = 0
    final_factor: float = 0.0  # Where linear and cosine end.
    gamma: float = 0.1  # What step multiplies by every `step_size` steps, and exponential each.
    step_size: int = 1

    def factors(self, steps: Array, total: int) -> Array:
        since = np.maximum(steps - self.warmup_steps, 0)
        done = since / max(total - self.warmup_steps, 1)
        factor: Array = np.minimum((steps + 1) / max(self.warmup_steps, 1), 1.0)
        if self.type in ("linear", "cosine"):
            left = 1 - done if self.type == "linear" else (1 + np.cos(np.pi * done)) / 2
            factor *= self.final_factor + (1 - self.final_factor) * left
        elif self.type != "constant":
            factor *= self.gamma ** (
                since // self.step_size if self.type == "step" else since / self.step_size
            )
        return factor


@dataclass(frozen=True)
class EarlyStopping:
    """Watches the validation data if there is some, and else the training data."""

    patience: int = 3
    min_delta: float = 0.0
    monitor: str = "loss"  # Or a metric's name.
    mode: Literal["min", "max"] = "min"
    restore_best: bool = True


@dataclass(frozen=True)
class Options:
    loss: str | None = None  # By default, the model's.
    optimizer: Optimizer | None = None  # By default, the one that the model was last trained with.
    epochs: int = 1
    batch_size: int | None = None  # By default, all the rows.
    shuffle: bool = True
    seed: int = 0
    schedule: Schedule = field(default_factory=Schedule)
    clip_norm: float | None = None
    trainable: Sequence[str] | None = None  # Globs of parameter names.
    metrics: Mapping[str, str] | None = None  # By default, the model's.
    early_stopping: EarlyStopping | None = None
