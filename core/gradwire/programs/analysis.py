"""A program's shapes and costs, found without running it."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from gradwire.errors import GradwireError, ShapeError
from gradwire.graph import Spec, tracing
from gradwire.limits import Limits
from gradwire.planning.cost import Cost, estimate
from gradwire.planning.simplify import simplify
from gradwire.programs.computation import Computation

BATCH = -1
# A size follows the batch if it differs between these two, which most small numbers divide.
_TRIAL_BATCHES = (5040, 10080)


@dataclass(frozen=True)
class Analysis:
    outputs: dict[str, Spec]
    gradients: dict[str, Spec]
    cost: Cost


def _at_batch(computation: Computation, size: int, limits: Limits) -> Analysis:
    inputs = tuple(
        (name, Spec(tuple(size if n == BATCH else n for n in shape), dtype))
        for name, (shape, dtype) in computation.inputs
    )
    with tracing(limits):
        traced = dataclasses.replace(computation, inputs=inputs).trace(limits)
    specs = (y.spec for y in traced.graph.outputs)
    outputs, gradients = (
        {name: next(specs) for name in names} for names in (traced.outputs, traced.gradients)
    )
    return Analysis(outputs, gradients, estimate(simplify(traced.graph)))


def at_trial_batches(specs_at: Callable[[int], dict[str, Spec]]) -> dict[str, Spec]:
    """Give the specs, with -1 for each size that follows the batch."""
    try:
        first, second = map(specs_at, _TRIAL_BATCHES)
    except ShapeError as error:
        if str(_TRIAL_BATCHES[0]) in error.problem:
            error.problem += f" (where {_TRIAL_BATCHES[0]} stands for a free size)"
        raise
    return {
        name: Spec(
            tuple(a if a == b else BATCH for a, b in zip(shape, second[name].shape, strict=True)),
            dtype,
        )
        for name, (shape, dtype) in first.items()
    }


def analyze(computation: Computation, limits: Limits) -> Analysis:
    """Where a size is -1, the cost is for one row."""
    if all(BATCH not in spec.shape for _, spec in computation.inputs):
        return _at_batch(computation, 1, limits)
    at_batch = functools.cache(lambda size: _at_batch(computation, size, limits))
    outputs = at_trial_batches(lambda size: at_batch(size).outputs)
    gradients = at_trial_batches(lambda size: at_batch(size).gradients)
    try:
        return Analysis(outputs, gradients, at_batch(1).cost)
    except GradwireError:  # The program needs more rows than one.
        return Analysis(outputs, gradients, at_batch(_TRIAL_BATCHES[0]).cost.per(_TRIAL_BATCHES[0]))
