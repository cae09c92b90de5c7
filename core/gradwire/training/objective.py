"""A loss and metrics over a model's names and the data."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradwire.dtypes import FLOAT64, Array
from gradwire.errors import ArgumentError, GradwireError, RowsCrossed, ShapeError, brief
from gradwire.graph import Spec, Tensor, current_trace, topological, tracing, variable
from gradwire.limits import Limits
from gradwire.models.definition import Definition, converted
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import reshape
from gradwire.programs.computation import NamedSpecs
from gradwire.programs.reader import Program
from gradwire.programs.runner import Runner
from gradwire.transforms.rows import TRIAL_ROWS

Data = Mapping[str, Array]


class Reading(NamedTuple):
    tensors: dict[str, Tensor]  # The data and the weights.
    model: Program
    scores: list[Tensor]  # The loss, then the metrics.
    mentioned: set[str]


@contextlib.contextmanager
def _within(what: str) -> Iterator[None]:
    try:
        yield
    except GradwireError as error:
        error.problem = f"in {what}, {error.problem}"
        raise


@dataclass(frozen=True)
class Objective:
    definition: Definition
    loss: str | None
    metrics: tuple[tuple[str, str], ...]
    data: NamedSpecs  # Of one row.

    @classmethod
    def of(
        cls, definition: Definition, data: Data, loss: str | None, metrics: Mapping[str, str] | None
    ) -> "Objective":
        """Inputs take the model's dtypes; `batch` converts them."""
        count_rows(data)
        specs = tuple(
            (name, Spec(x.shape[1:], definition.inputs.get(name, x).dtype))
            for name, x in sorted(data.items())
        )
        chosen = definition.metrics if metrics is None else metrics
        return cls(
            definition, definition.loss if loss is None else loss, tuple(chosen.items()), specs
        )

    def read(self, rows: int, limits: Limits) -> Reading:
        definition = self.definition
        data = {name: variable(Spec((rows, *x.shape), x.dtype)) for name, x in self.data}
        definition.check_inputs({name: x.shape for name, x in data.items()})
        weights = {name: variable(spec) for name, spec in definition.weights.items()}
        model = definition.read({name: data[name] for name in definition.inputs} | weights, limits)
        targets = {name: x for name, x in data.items() if name not in definition.inputs}
        texts = [
            ("the loss", self.loss),
            *((f"the metric {brief(name)}", text) for name, text in self.metrics),
        ]
        scores, mentioned = [], set[str]()
        current_trace().rows = rows if rows > 1 else None
        for what, text in texts[self.loss is None :]:
            with _within(what):
                program = model.extended(targets)
                program.read(text or "")
                y = program.tensor(program.last_names[-1])
                if (
                    y.size != 1
                    or y.dtype.kind == "c"
                    or (what == "the loss" and y.dtype.kind != "f")
                ):
                    raise ShapeError(
                        f"the result is {y}", "reduce it to one real number with mean()"
                    )
                for name in (
                    name for name in targets if name in model and name in program.mentioned
                ):
                    raise ArgumentError(
                        f"{brief(name)} names both data and a part of the model", "rename the data"
                    )
            scores.append(reshape(y, ()))
            mentioned |= program.mentioned
        return Reading(data | weights, model, scores, mentioned)

    def survey(self, rows: int, runner: Runner) -> "Survey":
        """Check the programs, and find what they use."""
        declared = self.definition.inputs.values()
        trial_rows = TRIAL_ROWS if all(x.has_rows for x in declared) else rows

        def look(count: int) -> Survey:
            with tracing(runner.limits):
                tensors, model, scores, mentioned = self.read(count, runner.limits)
                used = set(topological(scores))
                moving = set(
                    topological(scores[:1], lambda x: x.primitive.jvp is not None or not x.args)
                )
                per_row = [
                    name
                    for name in sorted(mentioned - tensors.keys())
                    if isinstance(y := model.value(name), Tensor) and y.shape[:1] == (TRIAL_ROWS,)
                ]
            needed = {
                name for name, x in tensors.items() if x in used
            } | self.definition.inputs.keys()
            reached = tuple(name for name in self.definition.parameters if tensors[name] in moving)
            return Survey(self.only(needed), reached, tuple(per_row))

        def find() -> Survey:
            try:  # At a trial size, no other axis can be taken for the rows.
                return look(trial_rows)
            except RowsCrossed:
                raise
            except GradwireError:
                return look(rows)

        return runner.remembered((self, trial_rows), find)

    def only(self, names: Collection[str]) -> "Objective":
        return replace(self, data=tuple((name, x) for name, x in self.data if name in names))

    def labelled(self, scores: Sequence[float]) -> dict[str, Any]:
        loss = {} if self.loss is None else {"loss": scores[0]}
        metrics = dict(zip(dict(self.metrics), scores[len(loss) :], strict=True))
        return {**loss, "metrics": metrics} if metrics else loss

    def batch(self, data: Data, picks: slice | Array) -> list[Array]:
        """Take some rows of each tensor. Only they are read from a mapped file."""
        taken = [
            data[name][picks] if isinstance(picks, slice) else data[name].take(picks, 0)
            for name, _ in self.data
        ]
        return [
            converted(name, np.asarray(x, order="C"), spec.dtype)
            for x, (name, spec) in zip(taken, self.data, strict=True)
        ]


class Survey(NamedTuple):
    objective: Objective  # Without the data that nothing reads.
    reached: tuple[str, ...]  # The parameters that the loss has a gradient by.
    per_row: tuple[str, ...]  # The model's names, with a value a row, that the programs read.


def as_scores(scores: list[Tensor]) -> list[Tensor]:
    return [cast(y, FLOAT64) for y in scores]


def count_rows(data: Data) -> int:
    counts = {name: x.shape[0] if x.shape else None for name, x in data.items()}
    rows = next(iter(counts.values()), None)
    if not rows or any(count != rows for count in counts.values()):
        shapes = ", ".join(f"{brief(name)} {list(x.shape)}" for name, x in list(data.items())[:20])
        raise ShapeError(
            f"the data has the shapes {shapes}" if data else "there is no data",
            "give every tensor the same number of rows, one or more, along its first axis",
        )
    return int(rows)
