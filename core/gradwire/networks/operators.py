"""The table of ONNX operators. A function's signature says what the operator takes.

Operands come by position and attributes by name, so one parameter serves for a value that was an
attribute in an early opset and became an operand later. A parameter named `opset` or `outputs`
is given the model's opset, or the node's number of outputs.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from gradwire import dtypes
from gradwire.dtypes import Array
from gradwire.errors import ArgumentError, LimitError
from gradwire.graph import CONSTANT, VARIABLE, Graph, Tensor, topological
from gradwire.planning.cost import estimate
from gradwire.planning.plan import Plan

ML = "ai.onnx.ml"
# By TensorProto's numbers.
ELEMENT_TYPES = {
    1: dtypes.FLOAT32,
    2: dtypes.UINT8,
    6: dtypes.INT32,
    7: dtypes.INT64,
    9: dtypes.BOOL,
    10: dtypes.FLOAT16,
    11: dtypes.FLOAT64,
    14: dtypes.COMPLEX64,
    15: dtypes.COMPLEX128,
}
MOST_KNOWN_BYTES = 1 << 20

# Operands that decide a shape, so their values must be known while tracing.
KnownList: TypeAlias = Annotated[Sequence[int], list]
KnownNumber: TypeAlias = Annotated[Any, float]  # A NumPy scalar.
# An operand that is no weight, whatever it holds.
Fixed: TypeAlias = Annotated[Any, "fixed"]
Function = TypeVar("Function", bound=Callable[..., Any])


def value_of(x: Tensor) -> Array:
    """Work out a tensor that is made from constants and shapes alone."""
    if x.primitive is CONSTANT:
        value: Array = x.attrs["value"]
        return value
    if any(node.primitive is VARIABLE for node in topological([x])):
        raise ArgumentError(
            "a size or an axis is computed from the data", "export the model with a constant there"
        )
    if estimate(Graph([], [x])).peak_bytes > MOST_KNOWN_BYTES:
        raise LimitError(f"working out a size takes more than {MOST_KNOWN_BYTES:,} bytes")
    return Plan(Graph([], [x])).run([])[0]


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @functools.cached_property
    def _marks(self) -> dict[int, object]:
        annotations = (one.annotation for one in self.parameters.values())
        return {
            position: mark
            for position, annotation in enumerate(annotations)
            for choice in (annotation, *get_args(annotation))
            for mark in getattr(choice, "__metadata__", ())
        }

    def needs_value(self, position: int) -> bool:
        return self._marks.get(position) in (list, float)

    def trains(self, position: int) -> bool:
        return position not in self._marks

    def __call__(
        self, operands: Sequence[Tensor | None], attributes: Mapping[str, Any], **context: int
    ) -> Sequence[Tensor]:
        args: list[Any] = list(operands)
        for position, x in enumerate(operands):
            if x is not None and self.needs_value(position):
                value = value_of(x).ravel()
                args[position] = value.tolist() if self._marks[position] is list else value[0]
        wanted = {name: value for name, value in context.items() if name in self.parameters}
        result = self.function(*args, **attributes, **wanted)
        return [result] if isinstance(result, Tensor) else list(result)


OPERATORS: dict[str, Operator] = {}


def define(name: str) -> Callable[[Function], Function]:
    """Register an operator, under `domain.Name` if it is not in the default domain."""

    def register(function: Function) -> Function:
        OPERATORS[name] = Operator(function)
        return function

    return register
