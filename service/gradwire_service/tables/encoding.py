"""How a table's columns become a model's tensors. It is stored with each version."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gradwire.dtypes import INT32, Array
from gradwire.errors import brief
from gradwire.models import Definition
from gradwire_service.tables.columns import (
    BLANK,
    Column,
    ColumnType,
    InvalidTable,
    Table,
    cell,
    positions,
)

Task: TypeAlias = Literal["classification", "regression"]
NUMBERS, CATEGORIES, TARGET = "numbers", "categories", "target"  # The tensors' names.


@dataclass(frozen=True)
class Encoding:
    """Scaling is not here but in the model's constants, so that gradients are in raw units."""

    dataset: str
    task: Task
    target: str
    target_type: ColumnType
    classes: Sequence[str]
    numbers: Sequence[str]
    categories: Mapping[str, Sequence[str]]
    unused: Sequence[str]

    @functools.cached_property
    def codes(self) -> dict[str, dict[str, int]]:
        """By column, then by label. The target is among the columns."""
        labelled = {**self.categories, self.target: self.classes}
        return {
            name: {label: code for code, label in enumerate(labels)}
            for name, labels in labelled.items()
        }

    @functools.cached_property
    def columns(self) -> frozenset[str]:
        return frozenset([*self.numbers, *self.categories, *self.unused, self.target])

    def inputs(self, numbers: Array, categories: Array) -> dict[str, Array]:
        """A model takes only the kinds of column that it has."""
        return {name: x for name, x in [(NUMBERS, numbers), (CATEGORIES, categories)] if x.shape[1]}

    def encode(self, table: Table) -> dict[str, Array]:
        count = len(table.rows)
        numbers = np.empty((count, len(self.numbers)))
        for position, name in enumerate(self.numbers):
            numbers[:, position] = _numeric(table, table.column(name))
        categories = np.empty((count, len(self.categories)), INT32)
        for position, name in enumerate(self.categories):
            categories[:, position] = positions(*table.column(name).categories(), self.codes[name])
        return {**self.inputs(numbers, categories), TARGET: self._targets(table)}

    def _targets(self, table: Table) -> Array:
        column = table.column(self.target)
        if (blanks := column.blanks).any():
            raise InvalidTable(
                f"{cell(table.rows[blanks.argmax()], self.target)} is blank, and it is the target; "
                f"{blanks.sum():,} of the rows have none",
                "fill them in, or remove those rows",
            )
        if self.task == "regression":
            return _numeric(table, column)
        labels, codes = column.categories()
        targets = positions(labels, codes, self.codes[self.target])
        if targets[position := targets.argmin()] == BLANK:
            raise self.unknown_class(
                cell(table.rows[position], self.target), labels[codes[position]]
            )
        return targets

    def unknown_class(self, place: str, value: object) -> InvalidTable:
        return InvalidTable(
            f"{place} is {brief(value)}, which is not one of the model's classes",
            f"use one of {', '.join(map(brief, self.classes[:20]))}, or make the model again",
        )


def _numeric(table: Table, column: Column) -> Array:
    if column.type == "text":
        labels, codes = column.categories()
        position = int(codes.argmax())
        raise InvalidTable(
            f"the column {brief(column.name)} must hold numbers, but it is text: "
            f"row {table.rows[position]} has {brief(labels[codes[position]] if labels else '')}",
            "use a column of numbers",
        )
    return column.values


@functools.lru_cache(256)
def encoding_of(definition: Definition) -> Encoding:
    if definition.table is None:
        raise InvalidTable(
            "this model takes tensors, not records",
            "send tensors, or make a model with PUT /v1/models/{name}/table",
        )
    return Encoding(**definition.table)
