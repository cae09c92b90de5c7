"""Runs a graph step by step: each step is a call on arrays, or a stretch of compiled code."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import GradwireError, StoppedError
from gradwire.graph import CONSTANT, VARIABLE, Graph, Tensor, topological

# One byte that another thread sets to stop a run. Native code polls it too.
StopFlag: TypeAlias = bytearray


class Step(NamedTuple):
    run: Callable[[list[Array], StopFlag | None], Sequence[Array]]
    args: Sequence[Tensor]
    results: Sequence[Tensor]


def _evaluate(node: Tensor, arrays: list[Array], stop: StopFlag | None) -> tuple[Array]:
    assert node.primitive.numpy
    try:
        return (np.asarray(node.primitive.numpy(*arrays, **node.attrs), node.dtype),)
    except GradwireError as error:
        error.locate(node.origin)
        raise


def numpy_step(node: Tensor) -> Step:
    if node.primitive is CONSTANT:
        return Step(lambda arrays, stop: (node.attrs["value"],), (), (node,))
    return Step(functools.partial(_evaluate, node), node.args, (node,))


def steps_of(graph: Graph, step: Callable[[Tensor], Step]) -> list[Step]:
    return [step(node) for node in topological(graph.outputs) if node.primitive is not VARIABLE]


class Interpreter:
    def __init__(self, graph: Graph, steps: Sequence[Step] | None = None) -> None:
        if steps is None:
            steps = steps_of(graph, numpy_step)
        self._inputs = [x.id for x in graph.inputs]
        self._outputs = [y.id for y in graph.outputs]
        self._steps = []
        needed = set(self._outputs)
        for run, args, results in reversed(steps):
            ids = [x.id for x in args]
            self._steps.append((run, ids, [y.id for y in results], set(ids) - needed))
            needed.update(ids)
        self._steps.reverse()

    def __call__(self, arrays: Sequence[Array], stop: StopFlag | None = None) -> tuple[Array, ...]:
        values = dict(zip(self._inputs, arrays, strict=True))
        with np.errstate(all="ignore"):
            for run, args, results, finished in self._steps:
                if stop and stop[0]:
                    raise StoppedError
                values.update(zip(results, run([values[key] for key in args], stop), strict=True))
                for key in finished:
                    del values[key]
        taken = set(map(_memory_of, arrays))
        outputs = []
        for key in self._outputs:  # Each result is the caller's own, to change at will.
            y = values[key]
            is_writeable = getattr(y.flags, "writeable", True)  # CuPy has no such flag.
            own = y.flags.c_contiguous and is_writeable and _memory_of(y) not in taken
            taken.add(_memory_of(y))
            outputs.append(y if own else y.copy())
        return tuple(outputs)


def _memory_of(array: Array) -> int:
    return id(array.base if isinstance(array.base, (np.ndarray, type(array))) else array)
