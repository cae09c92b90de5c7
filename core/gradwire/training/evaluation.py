"""A loss and metrics over all the rows at once, so that any formula gives its exact value."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import ArgumentError
from gradwire.graph import Graph, substitute, topological, variable
from gradwire.limits import Limits
from gradwire.models.model import Model
from gradwire.models.prediction import LIBRARY_RUNNER, Question, predict, treats_rows_apart
from gradwire.programs.computation import Traced
from gradwire.programs.runner import Runner
from gradwire.training.objective import Data, Objective, as_scores, count_rows

_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class _Scores:
    """Inputs: the values of `known`, the data that the rest needs, and the weights."""

    objective: Objective
    rows: int
    known: tuple[str, ...]

    def trace(self, limits: Limits) -> Traced:
        tensors, model, scores, _ = self.objective.read(self.rows, limits)
        given = [variable(model.tensor(name).spec) for name in self.known]
        scores = substitute(scores, dict(zip(map(model.tensor, self.known), given, strict=True)))
        used = set(topological(scores))
        names = tuple(name for name, _ in self.objective.data if tensors[name] in used)
        weights = [tensors[name] for name in self.objective.definition.weights]
        graph = Graph([*given, *(tensors[name] for name in names), *weights], as_scores(scores))
        return Traced(graph, names, (), fixed=len(weights))


class _Compiling(Runner):
    """Scores decide when a run stops, so they must round the same way every time."""

    def __init__(self, inner: Runner) -> None:
        self._inner, self.limits, self.stop = inner, inner.limits, inner.stop

    def remembered(self, key: Any, find: Any) -> Any:
        return self._inner.remembered(key, find)

    def entry(self, key: Any, compiled: bool = False) -> Any:
        return self._inner.entry(key, True)


def score(
    model: Model, objective: Objective, data: Data, rows: Array | None, runner: Runner
) -> dict[str, Any]:
    """Score `rows`, or all. The model runs in blocks, and the programs on all its results."""
    count, runner = count_rows(data) if rows is None else len(rows), _Compiling(runner)
    objective, _, known = objective.survey(count, runner)
    inputs = objective.only(model.definition.inputs)

    def picks(start: int, stop: int) -> slice | Array:
        return slice(start, stop) if rows is None else rows[start:stop]

    def inputs_at(start: int, stop: int) -> dict[str, Array]:
        return dict(zip(dict(inputs.data), inputs.batch(data, picks(start, stop)), strict=True))

    question = Question(outputs=known)
    if known and not treats_rows_apart(model, inputs_at(0, 1), question, runner):
        known = ()
    entry = runner.entry(_Scores(objective, count, known))
    values = [np.empty(x.shape, x.dtype) for x in entry.plan.graph.inputs[: len(known)]]
    row_bytes = sum(x.nbytes for x in (*inputs_at(0, 1).values(), *(y[:1] for y in values)))
    chunk = 1 << max(_CHUNK_BYTES // max(row_bytes, 1), 1).bit_length() - 1
    for start in range(0, count if known else 0, chunk):
        found = predict(
            model, inputs_at(start, start + chunk), question, None, runner, is_reply=False
        )
        for whole, part in zip(values, found["outputs"].values(), strict=True):
            whole[start : start + chunk] = part
    rest = objective.only(entry.outputs).batch(data, picks(0, count))
    return objective.labelled(
        [float(y) for y in runner.run(entry, [*values, *rest], model.weights)]
    )


def evaluate(
    model: Model,
    data: Data,
    loss: str | None = None,
    metrics: dict[str, str] | None = None,
    runner: Runner = LIBRARY_RUNNER,
) -> dict[str, Any]:
    """Give `loss` and `metrics`, by the model's own programs where none are given."""
    objective = Objective.of(model.definition, data, loss, metrics)
    if objective.loss is None and not objective.metrics:
        raise ArgumentError("there is nothing to evaluate", 'give a "loss" or "metrics"')
    return score(model, objective, data, None, runner)
