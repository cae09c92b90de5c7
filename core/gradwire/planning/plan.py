"""A graph made ready to run: interpreted at once, and native as soon as it has been compiled."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import DataError
from gradwire.graph import CONSTANT, Graph, Tensor
from gradwire.planning.backend import (
    Backend,
    Compiler,
    Fault,
    Loop,
    Native,
    Resident,
    Unit,
    call_native,
)
from gradwire.planning.cost import estimate
from gradwire.planning.interpreter import Interpreter, Step, StopFlag, steps_of
from gradwire.planning.on_cpu import CPU
from gradwire.planning.simplify import simplify
from gradwire.planning.stretches import split
from gradwire.planning.weights import Preparation, Weights, hoist

# LLVM takes about a millisecond a node, which a larger graph would hardly ever earn back.
MAX_COMPILED_NODES = 20_000
NO_WEIGHTS = Weights()


class _Compiled(NamedTuple):
    preparation: Preparation
    whole: Native | None = None
    mixed: Interpreter | None = None  # Native stretches, with the interpreter's steps between them.
    loop: Loop | None = None


class Plan:
    """The graph's last `fixed` inputs come as Weights.

    Its first `carried` outputs are the next values of its first inputs. Such a plan is run with
    `repeat`, and any other with `run`.
    """

    def __init__(
        self, graph: Graph, fixed: int = 0, carried: int = 0, backend: Backend = CPU
    ) -> None:
        self.graph = simplify(graph, backend.expands)
        self.cost = estimate(self.graph)
        backend.admit(self.cost)
        self._fixed, self._carried, self._backend = fixed, carried, backend
        self._interpret = Interpreter(self.graph, steps_of(self.graph, backend.step))
        self._compiled: _Compiled | None = None

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    @property
    def native(self) -> Native | None:
        return self._compiled.whole if self._compiled else None

    @property
    def seconds(self) -> float:
        """About how long a run takes."""
        return self._backend.seconds(self.cost, bool(self._compiled and not self._compiled.mixed))

    def prepare(self, weights: Weights) -> Sequence[Resident]:
        """Do now what the first run with these weights would, and give `native`'s last inputs."""
        compiled = self._compiled
        return (
            self._backend.kept(weights, weights.prepared(compiled.preparation)) if compiled else ()
        )

    def run(
        self, arrays: Sequence[Array], stop: StopFlag | None = None, weights: Weights = NO_WEIGHTS
    ) -> tuple[Array, ...]:
        compiled, backend = self._compiled, self._backend
        if compiled and compiled.whole:
            given = (*arrays, *self.prepare(weights)) if self._fixed else arrays
            try:
                results: tuple[Array, ...] = call_native(compiled.whole, given, stop)
                return results
            except Fault:
                pass
        with backend.working():
            results = self._in_steps([*map(backend.placed, arrays)], stop, weights)
            return tuple(map(backend.fetched, results))

    def _in_steps(
        self, arrays: Sequence[Resident], stop: StopFlag | None, weights: Weights
    ) -> tuple[Resident, ...]:
        if (compiled := self._compiled) and compiled.mixed:
            try:
                return compiled.mixed([*arrays, *self.prepare(weights)], stop)
            except Fault:
                pass
        return self._interpret([*arrays, *self._backend.kept(weights, weights.arrays)], stop)

    def repeat(
        self,
        state: Sequence[Resident],
        stacks: Sequence[Array],
        stop: StopFlag | None = None,
        weights: Weights = NO_WEIGHTS,
    ) -> list[Array]:
        """Take a step for each row of `stacks`, changing `state`, and stack the other outputs.

        After an error, `state` is of no use.
        """
        count, compiled, backend = len(stacks[0]), self._compiled, self._backend
        outputs = [
            np.empty((count, *y.shape), y.dtype) for y in self.graph.outputs[self._carried :]
        ]

        def interpret(step: int) -> None:
            with backend.working():
                rows = (backend.placed(x[step, ...]) for x in stacks)
                results = self._in_steps([*state, *rows], stop, weights)
                for x, y in zip(state, results, strict=False):
                    x[...] = y
                for stack, y in zip(outputs, results[len(state) :], strict=True):
                    stack[step] = backend.fetched(y)

        if compiled and compiled.loop:
            given = [x.spec for x in self.graph.inputs[: len(state) + len(stacks)]]
            assert given == [
                *((x.shape, x.dtype) for x in state),
                *((x.shape[1:], x.dtype) for x in stacks),
            ]
            done = compiled.loop(state, stacks, self.prepare(weights), outputs, stop)
            if done < count:
                interpret(done)
                raise DataError("a step met an index or a divisor that is out of range")
        else:
            for step in range(count):
                interpret(step)
        return outputs

    def compile(self, compiler: Compiler = operator.call) -> None:
        """Switch to native code. Other threads may run the plan meanwhile."""
        if self.cost.nodes > MAX_COMPILED_NODES:
            return
        backend, expanded = self._backend, simplify(self.graph, expand=lambda primitive: True)
        graph, preparation = hoist(expanded, self._fixed, backend.panel_width)
        parts = split(graph, backend.supports)

        def step(part: Graph | Tensor) -> Step:
            if isinstance(part, Tensor):
                return backend.step(part)
            function = backend.load_stretch(Unit(part, compiler, self.cost))
            return Step(lambda xs, stop: call_native(function, xs, stop), part.inputs, part.outputs)

        last = parts[-1]
        if not (isinstance(last, Graph) and last.outputs is graph.outputs):
            self._compiled = _Compiled(
                preparation, mixed=Interpreter(graph, list(map(step, parts)))
            )
            return
        tables = [x.attrs["value"] for x in last.inputs if x.primitive is CONSTANT]
        unit = Unit(last, compiler, self.cost, self._carried, len(preparation.needed), tables)
        if self._carried:
            self._compiled = _Compiled(preparation, loop=backend.load_loop(unit))
        else:
            self._compiled = _Compiled(preparation, whole=backend.load(unit))
