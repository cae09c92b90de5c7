"""A graph made ready to run: interpreted at once, and native as soon as it has been compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire.cpu import backend, call
from gradwire.dtypes import Array
from gradwire.errors import DataError, StoppedError
from gradwire.graph import CONSTANT, Graph, Tensor
from gradwire.lowering.kernels import Schedule
from gradwire.lowering.schedule import lower
from gradwire.native.target import Target, host
from gradwire.planning.cost import QUICK_SECONDS, estimate
from gradwire.planning.interpreter import Interpreter, Step, StopFlag, numpy_step
from gradwire.planning.simplify import simplify
from gradwire.planning.stretches import split
from gradwire.planning.weights import Preparation, Weights, hoist

# LLVM takes about a millisecond a node, which a larger graph would hardly ever earn back.
MAX_COMPILED_NODES = 20_000
NO_WEIGHTS = Weights()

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


class _Compiled(NamedTuple):
    preparation: Preparation
    whole: Callable[..., Any] | None = None  # One native call. See call.load.
    mixed: Interpreter | None = None  # Native stretches, with NumPy steps between them.
    loop: call.Loop | None = None


class Plan:
    """The graph's last `fixed` inputs come as Weights.

    Its first `carried` outputs are the next values of its first inputs. Such a plan is run with
    `repeat`, and any other with `run`.
    """

    def __init__(self, graph: Graph, fixed: int = 0, carried: int = 0) -> None:
        self.graph = simplify(graph)
        self.cost = estimate(self.graph)
        self._fixed, self._carried = fixed, carried
        self._interpret = Interpreter(self.graph)
        self._compiled: _Compiled | None = None

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    @property
    def native(self) -> Callable[..., Any] | None:
        return self._compiled.whole if self._compiled else None

    @property
    def seconds(self) -> float:
        """About how long a run takes."""
        is_native = self._compiled and not self._compiled.mixed
        return self.cost.native_seconds if is_native else self.cost.interpreted_seconds

    def prepare(self, weights: Weights) -> tuple[Array, ...]:
        """Do now what the first run with these weights would, and give `native`'s last inputs."""
        return weights.prepared(self._compiled.preparation) if self._compiled else ()

    def run(
        self, arrays: Sequence[Array], stop: StopFlag | None = None, weights: Weights = NO_WEIGHTS
    ) -> tuple[Array, ...]:
        if compiled := self._compiled:
            given = (*arrays, *weights.prepared(compiled.preparation)) if self._fixed else arrays
            try:
                if compiled.mixed:
                    return compiled.mixed(given, stop)
                assert compiled.whole
                results: tuple[Array, ...] = _call_native(compiled.whole, given, stop)
                return results
            except _Fault:
                pass
        return self._interpret([*arrays, *weights.arrays], stop)

    def repeat(
        self,
        state: Sequence[Array],
        stacks: Sequence[Array],
        stop: StopFlag | None = None,
        weights: Weights = NO_WEIGHTS,
    ) -> list[Array]:
        """Take a step for each row of `stacks`, changing `state`, and stack the other outputs.

        After an error, `state` is of no use.
        """
        count = len(stacks[0])
        outputs = [
            np.empty((count, *y.shape), y.dtype) for y in self.graph.outputs[self._carried :]
        ]
        if self._compiled and self._compiled.loop:
            given = [x.spec for x in self.graph.inputs[: len(state) + len(stacks)]]
            assert given == [
                *((x.shape, x.dtype) for x in state),
                *((x.shape[1:], x.dtype) for x in stacks),
            ]
            fixed = weights.prepared(self._compiled.preparation)
            done = self._compiled.loop(state, stacks, fixed, outputs, stop)
            if done < count:
                self._interpret([*state, *(x[done, ...] for x in stacks), *weights.arrays], stop)
                raise DataError("a step met an index or a divisor that is out of range")
            return outputs
        for step in range(count):
            results = self.run([*state, *(x[step, ...] for x in stacks)], stop, weights)
            for target, y in zip([*state, *(x[step, ...] for x in outputs)], results, strict=True):
                target[...] = y
        return outputs

    def compile(
        self, compiler: Compiler = backend.compile_schedule, target: Target | None = None
    ) -> None:
        """Switch to native code. Other threads may run the plan meanwhile."""
        if self.cost.nodes > MAX_COMPILED_NODES:
            return
        target, slow = target or host(), self.cost.native_seconds > QUICK_SECONDS
        expanded = simplify(self.graph, expand=lambda primitive: True)
        graph, preparation = hoist(expanded, self._fixed, lambda y: backend.panel_width(y, target))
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
        if not (isinstance(last, Graph) and last.outputs is graph.outputs):
            self._compiled = _Compiled(
                preparation, mixed=Interpreter(graph, list(map(step, parts)))
            )
            return
        tables = [x.attrs["value"] for x in last.inputs if x.primitive is CONSTANT]
        if self._carried:
            code = compiler(lower(last, self._carried), target)
            self._compiled = _Compiled(preparation, loop=call.Loop(code, tables))
        else:
            self._compiled = _Compiled(preparation, whole=load(last, tables))
