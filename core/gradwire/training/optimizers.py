"""PyTorch's update formulas. Their numbers are inputs, so a new rate compiles nothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradwire.dtypes import Array
from gradwire.graph import Tensor
from gradwire.ops.transcendental import sqrt
from gradwire.training.options import Optimizer

# A step's numbers are these, then Adam's two corrections for each group of parameters.
_SHARED = (
    *("rate", "weight_decay", "shrink", "momentum", "eps", "clip_norm"),
    *("first_gain", "second_keep", "second_gain"),
)
Number = Callable[[str], Tensor]


class Rule(NamedTuple):
    """All of an optimiser that shapes the graph."""

    type: str
    decays: bool
    has_momentum: bool
    nesterov: bool

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Rule":
        names = ("weight_decay", "momentum", "nesterov")
        return cls(optimizer.type, *(bool(optimizer.options.get(name)) for name in names))

    @property
    def slots(self) -> tuple[str, ...]:
        if self.type.startswith("adam"):
            return "exp_avg", "exp_avg_sq"
        return ("square_avg",) * (self.type == "rmsprop") + ("momentum_buffer",) * self.has_momentum

    def update(self, p: Tensor, g: Tensor, slots: Sequence[Tensor], number: Number) -> list[Tensor]:
        """Give the new parameter, then its new slots."""
        if self.decays and self.type == "adamw":
            p = p * number("shrink")
        elif self.decays:
            g = g + number("weight_decay") * p

        def averaged_square(old: Tensor) -> Tensor:
            return old * number("second_keep") + number("second_gain") * g * g

        if self.type.startswith("adam"):
            mean, square = (
                slots[0] + number("first_gain") * (g - slots[0]),
                averaged_square(slots[1]),
            )
            spread = sqrt(square) * number("second_correction") + number("eps")
            return [p - number("step_size") * mean / spread, mean, square]
        new = [averaged_square(slots[0])] if self.type == "rmsprop" else []
        direction = g / (sqrt(new[0]) + number("eps")) if new else g
        if self.has_momentum:
            new.append(number("momentum") * slots[-1] + direction)
            direction = g + number("momentum") * new[-1] if self.nesterov else new[-1]
        return [p - number("rate") * direction, *new]


def position_of(name: str, group: int) -> int:
    if name in _SHARED:
        return _SHARED.index(name)
    return len(_SHARED) + 2 * group + (name == "second_correction")


def count_numbers(groups: int) -> int:
    return len(_SHARED) + 2 * groups


def step_numbers(
    optimizer: Optimizer, factors: Array, taken: Array, clip_norm: float | None
) -> Array:
    """Give a row a step. `taken` is [steps, groups]: each group's count, that step included."""
    options, table = optimizer.options, np.empty((len(taken), count_numbers(taken.shape[1])))
    first, second = options.get("betas", (0.0, options.get("alpha", 0.0)))
    rate = options["learning_rate"] * factors
    shared = {
        **{name: options.get(name, 0.0) for name in ("weight_decay", "momentum", "eps")},
        "rate": rate,
        "shrink": 1 - rate * options["weight_decay"],
        "clip_norm": clip_norm or 0.0,
        "first_gain": 1 - first,
        "second_keep": second,
        "second_gain": 1 - second,
    }
    for position, name in enumerate(_SHARED):
        table[:, position] = shared[name]
    table[:, len(_SHARED) :: 2] = rate[:, None] / (1 - first**taken)
    table[:, len(_SHARED) + 1 :: 2] = 1 / np.sqrt(1 - second**taken)
    return table
