"""A graph made ready to run: interpreted at once, and native as soon as it has been compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwire.cpu import backend, call
from gradwire.dtypes import Array
from gradwire.errors import StoppedError
from gradwire.graph import CONSTANT, Graph, Tensor
from gradwire.lowering.kernels import Schedule
from gradwire.lowering.schedule import lower
from gradwire.native.target import Target, host
from gradwire.planning.cost import QUICK_SECONDS, estimate
from gradwire.planning.interpreter import Interpreter, Step, StopFlag, numpy_step
from gradwire.planning.simplify import simplify
from gradwire.planning.stretches import split

# LLVM takes about a millisecond a node, which a larger graph would hardly ever earn back.
MAX_COMPILED_NODES = 20_000

Compiler = Callable[[Schedule, Target], backend.ObjectCode]


class _Fault(Exception):
    """Native code met bad data. The interpreter can say what it was."""


def _call_native(
    function: Callable[..., Any], arrays: Sequence[Array], stop: StopFlag | None
) -> Any:
    flag = () if stop is None else (stop,)
    results = function(*arrays, *flag)
    if results is NotImplemented:
        results = function(*[np.asarray(x, order="C") for x in arrays], *flag)
    if results is None:
        raise StoppedError if stop and stop[0] else _Fault
    assert results is not NotImplemented, "the arrays are not those that the plan was made for"
    return results


class Plan:
    def __init__(self, graph: Graph) -> None:
        self.graph = simplify(graph)
        self.cost = estimate(self.graph)
        self.is_compiled = False
        # The whole plan as one call, where nothing is left to NumPy. See call.load.
        self.native: Callable[..., Any] | None = None
        self._interpret = Interpreter(self.graph)
        self._mixed = self._interpret

    @property
    def seconds(self) -> float:
        """About how long a run takes."""
        return self.cost.native_seconds if self.native else self.cost.interpreted_seconds

    def run(self, arrays: Sequence[Array], stop: StopFlag | None = None) -> tuple[Array, ...]:
        try:
            if self.native:
                results: tuple[Array, ...] = _call_native(self.native, arrays, stop)
                return results
            return self._mixed(arrays, stop)
        except _Fault:
            return self._interpret(arrays, stop)

    def compile(
        self, compiler: Compiler = backend.compile_schedule, target: Target | None = None
    ) -> None:
        """Switch to native code. Other threads may run the plan meanwhile."""
        if self.cost.nodes > MAX_COMPILED_NODES:
            return
        target, slow = target or host(), self.cost.native_seconds > QUICK_SECONDS
        graph = simplify(self.graph, expand=lambda primitive: True)
        parts = split(graph, lambda node: backend.supports(node, target))

        def load(stretch: Graph, bound: Sequence[Array] = ()) -> Callable[..., Any]:
            code = compiler(lower(stretch), target)
            specs = [x.spec for x in stretch.inputs[: len(stretch.inputs) - len(bound)]]
            return call.load(code, specs, bound, [y.spec for y in stretch.outputs], slow)

        def step(part: Graph | Tensor) -> Step:
            if isinstance(part, Tensor):
                return numpy_step(part)
            function = load(part)
            return Step(
                lambda xs, stop: _call_native(function, xs, stop), part.inputs, part.outputs
            )

        last = parts[-1]
        if isinstance(last, Graph) and last.outputs is graph.outputs:
            self.native = load(
                last, [x.attrs["value"] for x in last.inputs if x.primitive is CONSTANT]
            )
        else:
            self._mixed = Interpreter(graph, [step(part) for part in parts])
        self.is_compiled = True
