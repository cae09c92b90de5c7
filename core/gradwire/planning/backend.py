"""What a plan needs of the processor that it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import StoppedError
from gradwire.graph import Graph, Primitive, Spec, Tensor
from gradwire.planning.cost import Cost
from gradwire.planning.interpreter import Step, StopFlag
from gradwire.planning.weights import Weights

# An array in the backend's own memory. It has NumPy's methods, but need not be NumPy's.
Resident: TypeAlias = Any
# `compiler(function, *args)` gives what the function does, perhaps from another process.
Compiler: TypeAlias = Callable[..., Any]
# `f(*arrays[, stop_flag])` gives a tuple of new arrays, None after a fault or a stop, or
# NotImplemented if the arrays are not as it needs them.
Native: TypeAlias = Callable[..., Any]
# `loop(state, stacks, fixed, outputs, stop_flag)` gives the number of steps that went well.
Loop: TypeAlias = Callable[
    [Sequence[Resident], Sequence[Array], Sequence[Resident], Sequence[Array], StopFlag | None], int
]


class Fault(Exception):
    """Native code met bad data. The interpreter can say what it was."""


class Unit(NamedTuple):
    """What is compiled together. The graph's inputs are the state, the rest, weights and tables."""

    graph: Graph
    compiler: Compiler
    cost: Cost  # The whole plan's.
    carried: int = 0
    weights: int = 0
    tables: Sequence[Array] = ()

    @property
    def inputs(self) -> list[Spec]:
        """What a caller passes: all but the tables."""
        return [x.spec for x in self.graph.inputs[: len(self.graph.inputs) - len(self.tables)]]

    @property
    def outputs(self) -> list[Spec]:
        return [y.spec for y in self.graph.outputs[self.carried :]]


def call_native(function: Native, arrays: Sequence[Resident], stop: StopFlag | None) -> Any:
    flag = () if stop is None else (stop,)
    results = function(*arrays, *flag)
    if results is NotImplemented:
        results = function(*[np.asarray(x, order="C") for x in arrays], *flag)
    if results is None:
        raise StoppedError if stop and stop[0] else Fault
    assert results is not NotImplemented, "the arrays are not those that the plan was made for"
    return results


class Backend(ABC):
    compiles_first = False  # Whether even a program that comes once is better compiled.

    @property
    @abstractmethod
    def device(self) -> str:
        """Its name, for people."""

    @property
    def is_lost(self) -> bool:
        """If so, only a new process can use the device again."""
        return False

    @abstractmethod
    def expands(self, primitive: Primitive) -> bool:
        """Whether the interpreter runs this primitive's formula in its place."""

    @abstractmethod
    def admit(self, cost: Cost) -> None:
        """Refuse what could never fit."""

    @abstractmethod
    def seconds(self, cost: Cost, is_native: bool) -> float: ...

    @abstractmethod
    def working(self) -> AbstractContextManager[object]:
        """Steps run, and resident arrays are changed, only inside this."""

    @abstractmethod
    def placed(self, array: Array) -> Resident:
        """A copy, unless the array is in the backend's memory already."""

    @abstractmethod
    def kept(self, weights: Weights, arrays: Sequence[Array]) -> Sequence[Resident]:
        """Place arrays that belong to `weights`, once for as long as those live."""

    @abstractmethod
    def fetched(self, array: Resident) -> Array: ...

    @abstractmethod
    def step(self, node: Tensor) -> Step: ...

    @abstractmethod
    def supports(self, node: Tensor) -> bool:
        """Whether the node compiles."""

    @abstractmethod
    def panel_width(self, product: Tensor) -> int:
        """How wide to pack a product's fixed right operand, or 0 to leave it as it is."""

    @abstractmethod
    def load_stretch(self, unit: Unit) -> Native:
        """Compile a function from resident arrays to resident arrays."""

    @abstractmethod
    def load(self, unit: Unit) -> Native:
        """Compile a function from NumPy arrays and resident weights to NumPy arrays."""

    @abstractmethod
    def load_loop(self, unit: Unit) -> Loop:
        """Compile a step that changes resident state."""
