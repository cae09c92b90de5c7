"""Runs several calls of the same shapes as one stack of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradwire.dtypes import Array
from gradwire.models.itinerary import Itinerary
from gradwire.planning.weights import Weights
from gradwire.programs.runner import Runner


@dataclass(eq=False)
class Stacker:
    """Only for a plan that is proven to treat each row on its own."""

    itinerary_for: Callable[[int, Runner], Itinerary]  # By the number of rows.
    weights: Weights
    rows: int  # Of each call.
    most_calls: int
    _compiled: dict[int, Itinerary] = field(default_factory=dict)

    def run(self, stacks: Sequence[Array], runner: Runner) -> list[Sequence[Array]]:
        """Give each call's results, which are contiguous."""
        total, rows = len(stacks[0]), self.rows
        itinerary = self._compiled.get(total)
        if itinerary is None:
            itinerary = self.itinerary_for(total, runner)
            itinerary.exact = None  # Totals vary too much to be worth a plan each.
            if itinerary.is_compiled:
                self._compiled[total] = itinerary
        results = [*map(np.ascontiguousarray, itinerary.run(stacks, self.weights, runner))]
        return [[y[first : first + rows] for y in results] for first in range(0, total, rows)]
