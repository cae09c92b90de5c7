"""The plans that answer a question at some input shapes, and the rows that each takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire.dtypes import Array
from gradwire.planning.weights import Weights
from gradwire.programs.runner import Entry, Runner, Traceable

_OFTEN = 100


@dataclass(eq=False)
class Itinerary:
    outputs: Sequence[str]
    gradients: Sequence[str]
    # Each plan with the rows that it takes, or None for all of them as they are.
    steps: Sequence[tuple[Entry, slice | Array | None]]
    has_rows: Sequence[bool] = ()
    rows: int = 0
    seconds: float = 0
    output_bytes: int = 0
    exact: Traceable | None = None  # One plan for just these rows, if they come often enough.
    calls: int = 0

    @property
    def is_compiled(self) -> bool:
        return all(entry.plan.is_compiled for entry, _ in self.steps)

    def run(self, arrays: Sequence[Array], weights: Weights, runner: Runner) -> Sequence[Array]:
        if exact := self.exact:
            self.calls += 1
            if self.calls > _OFTEN and (entry := runner.entry(exact)).plan.is_compiled:
                self.steps, self.exact = [(entry, None)], None
        steps = self.steps  # Another thread may replace them.
        entry, picked = steps[0]
        if picked is None:
            return runner.run(entry, arrays, weights)
        runner.expect(self.seconds, self.output_bytes)

        def block(entry: Entry, picked: Any) -> Sequence[Array]:
            taken = [
                x if not cut else x[picked] if type(picked) is slice else x.take(picked, 0)
                for x, cut in zip(arrays, self.has_rows, strict=False)
            ]
            return runner.run(entry, taken, weights)

        if len(steps) == 1:
            return [y[: self.rows] for y in block(entry, picked)]
        results = [np.empty((self.rows, *y.shape[1:]), y.dtype) for y in entry.plan.graph.outputs]
        start = 0
        for step in steps:
            parts = block(*step)
            for whole, part in zip(results, parts, strict=True):
                whole[start : start + len(part)] = part[: self.rows - start]
            start += len(parts[0]) if parts else 0
        return results
