"""How each reduction and scan combines values. All are associative, so lanes may regroup them."""

from collections.abc import Sequence

import numpy as np

from gradwire.cpu.frame import TYPES
from gradwire.dtypes import FLOAT32, FLOAT64, highest, lowest
from gradwire.lowering.kernels import Kernel, Store
from gradwire.native.builder import Function
from gradwire.native.values import BIT, F64, Type, Value, signed
from gradwire.primitives.movement import LONG_SUM

State = Sequence[Value]


class Accumulator:
    """A sum. Floats add up in float64, as they do in the interpreter."""

    neutral: tuple[float, ...] = (0,)

    def __init__(self, type: Type, wide: bool = True) -> None:
        self.type = type
        self.state_type = F64 if wide and type.kind == "f" else type

    def identity(self, function: Function, lanes: int) -> State:
        return [function.constant(self.state_type, number, lanes) for number in self.neutral]

    def lift(self, *values: Value) -> State:
        return [value.to(self.state_type) for value in values]

    def combine(self, earlier: State, later: State) -> State:
        return [earlier[0] + later[0]]

    def extend(self, total: State, term: State) -> State:
        """Combine with one more term, in a loop."""
        return self.combine(total, term)

    def result(self, state: State) -> Value:
        return state[-1].to(self.type)


class WidenedSum(Accumulator):
    """Adds on the multipliers, with the same result, since widening keeps the adders busy."""

    def __init__(self, type: Type, function: Function) -> None:
        super().__init__(type)
        one = function.table(np.ones(1))
        self._one = function.value(f"load volatile double, {one}", F64)  # Or LLVM would drop it.

    def extend(self, total: State, term: State) -> State:
        return [term[0].fma(self._one, total[0])]


class CompensatedSum(Accumulator):
    """Carries each addition's rounding error along."""

    neutral = (0, 0)

    def lift(self, *values: Value) -> State:
        return [values[0], values[0].like(-0.0)]

    def combine(self, earlier: State, later: State) -> State:
        a, b = earlier[0], later[0]
        total = a + b
        share = total - a
        return [total, earlier[1] + later[1] + ((a - (total - share)) + (b - share))]

    def result(self, state: State) -> Value:
        return state[1].is_nan().choose(state[0], state[0] + state[1])


class RunningProduct(Accumulator):
    neutral = (1,)

    def combine(self, earlier: State, later: State) -> State:
        return [earlier[0] * later[0]]


class Recurrence(Accumulator):
    """Composes the maps y -> factor * y + term."""

    neutral = (1, 0)

    def combine(self, earlier: State, later: State) -> State:
        factor, total = later[0], earlier[1]
        # An untouched zero must not meet a partial product that has overflowed.
        untouched = total.eq(0) & abs(factor).eq(float("inf"))
        return [earlier[0] * factor, untouched.choose(0, factor * total) + later[1]]


class Extreme(Accumulator):
    """Floats are compared as integers of the same order, with NaN made the winner."""

    def __init__(self, type: Type, is_max: bool, neutral: float) -> None:
        super().__init__(type, wide=False)
        self.is_max, self.neutral = is_max, (neutral,)
        if type.kind == "f":
            self.state_type, self.top = signed(type.bits), 2 ** (type.bits - 1) - 1
            self.neutral = (-self.top - 1 if is_max else self.top,)
            # NaNs lie at both ends of the order. This wraps those at the losing end round.
            nans = 2 ** np.finfo(f"float{type.bits}").nmant - 1
            self.shift = -nans if is_max else nans

    def _reordered(self, bits: Value) -> Value:
        return bits ^ (bits >> self.type.bits - 1 & int(self.top))

    def lift(self, *values: Value) -> State:
        (x,) = values
        if self.type.kind != "f":
            return values
        return [self._reordered(x.bits()) + self.shift]

    def combine(self, earlier: State, later: State) -> State:
        a, b = earlier[0], later[0]
        if self.type == BIT:
            return [a | b if self.is_max else a & b]
        return [a.at_least(b) if self.is_max else a.at_most(b)]

    def result(self, state: State) -> Value:
        if self.type.kind != "f":
            return state[0]
        return self._reordered(state[0] - self.shift).view(self.type)


def accumulator_for(function: Function, kernel: Kernel, store: Store, count: int) -> Accumulator:
    operand = kernel.body[store.args[0]]
    dtype, type = operand.dtype, TYPES[operand.dtype]
    match store.combine:
        case "max":
            return Extreme(type, True, lowest(dtype))
        case "min":
            return Extreme(type, False, highest(dtype))
        case "prod" | "cumprod":
            return RunningProduct(type)
        case "recurrence":
            return Recurrence(type)
    widened = operand.op == "cast" and kernel.body[operand.args[0]].dtype == FLOAT32
    if store.combine == "sum" and dtype == FLOAT64 and count > LONG_SUM and not widened:
        return CompensatedSum(type)
    if (
        store.combine == "sum"
        and (widened or dtype == FLOAT32)
        and function.module.target.has("fma")
    ):
        return WidenedSum(type, function)
    return Accumulator(type, wide=store.combine != "dot")
