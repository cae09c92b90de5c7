"""A table in memory, and its form as a stored dataset."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import orjson

from gradwire.dtypes import FLOAT64, INT32, UINT8, Array
from gradwire.errors import brief, suggest
from gradwire_service.problems import Problem

ColumnType: TypeAlias = Literal["number", "bool", "text"]
DecimalMark: TypeAlias = Literal["point", "comma"]
BLANK = -1  # As an index it picks the last item, which is where look-up tables keep the blank.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", ".")  # Among numbers.
_ROWS = "rows"


class InvalidTable(Problem):
    code = "invalid_table"


def tidy(text: str) -> str:
    """Give one spelling to texts that differ only in their spaces or how accents are stored."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split()))


def label_of(value: str | bool | float) -> str:
    """Name a category or a class. 3 and 3.0 are one."""
    if isinstance(value, str):
        return tidy(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    number = value if isinstance(value, int) else float(value)  # JSON may give a Decimal.
    return str(int(number)) if number % 1 == 0 else repr(number)


def positions(labels: Sequence[str], codes: Array, known: Mapping[str, int]) -> Array:
    """Turn codes for `labels` into codes for `known`, where what it lacks is BLANK."""
    return np.array([*(known.get(label, BLANK) for label in labels), BLANK], INT32)[codes]


@dataclass(frozen=True)
class Column:
    """Numbers and bools are float64, with NaN for a blank. Text is positions in `words`."""

    name: str
    type: ColumnType
    values: Array
    words: Array | None = None  # A JSON list's bytes, parsed only for a column that is used.

    @classmethod
    def of_text(cls, name: str, words: Sequence[str], codes: Array) -> "Column":
        return cls(name, "text", codes, np.frombuffer(orjson.dumps(words), UINT8))

    @property
    def blanks(self) -> Array:
        found: Array = self.values == BLANK if self.type == "text" else np.isnan(self.values)
        return found

    def categories(self) -> tuple[list[str], Array]:
        """Give the distinct labels in order, and each row's position among them."""
        if self.words is not None:
            return orjson.loads(self.words.data), self.values
        distinct = np.unique(self.values[~self.blanks])
        codes = np.where(self.blanks, BLANK, np.searchsorted(distinct, self.values))
        return list(map(label_of, self.plain(distinct))), codes

    def plain(self, values: Array) -> list[Any]:
        """Give some of a number or bool column's values as Python's."""
        found: list[Any] = values.astype(bool if self.type == "bool" else FLOAT64).tolist()
        return found


@dataclass(frozen=True)
class Table:
    columns: Mapping[str, Column]
    rows: Array  # Each row's number as a spreadsheet shows it, for messages.

    def column(self, name: str) -> Column:
        if (found := self.columns.get(tidy(name))) is None:
            raise unknown_column("the dataset", name, list(self.columns))
        return found

    def to_tensors(self) -> dict[str, Array]:
        tensors = {_ROWS: self.rows}
        for number, column in enumerate(self.columns.values()):
            tensors[str(number)] = column.values
            if column.words is not None:
                tensors[f"{number}.words"] = column.words
        return tensors

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Array], described: Sequence[Mapping[str, Any]]
    ) -> "Table":
        columns = (
            Column(one["name"], one["type"], tensors[str(n)], tensors.get(f"{n}.words"))
            for n, one in enumerate(described)
        )
        return cls({column.name: column for column in columns}, tensors[_ROWS])


def unknown_column(owner: str, name: str, known: Sequence[str]) -> InvalidTable:
    by_folded = {one.lower(): one for one in known}
    fix = suggest(name, by_folded)
    for folded, one in by_folded.items():  # `suggest` compares in lower case.
        fix = fix.replace(brief(folded), brief(one))
    return InvalidTable(f"{owner} has no column {brief(name)}", fix)


def cell(row: int, column: str) -> str:
    return f"row {row}, column {brief(column)}"
