"""Finds a CSV file's separator and header from its first rows."""

import csv
import io
import re
from collections import Counter
from typing import NamedTuple

from gradwire.errors import brief
from gradwire_service.tables.columns import InvalidTable, tidy

HEAD_CHARACTERS = 1 << 18
_DELIMITERS = "\t;|,"  # A tie goes to the one least likely to stand inside a cell.
_HEAD_ROWS = 200
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")


class Row(NamedTuple):
    number: int  # From 1, as a spreadsheet counts.
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class Layout(NamedTuple):
    delimiter: str
    header: Row
    titles: list[Row]  # What stands above the header.


def _rows(head: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows = list[Row]()
    try:
        for number, cells in enumerate(reader, 1):
            row = Row(number, reader.line_num, list(map(tidy, cells)))
            rows += [row] if row.filled else []
            if len(rows) == _HEAD_ROWS:
                break
    except csv.Error:  # An endless cell. The full reading names its row.
        pass
    return rows


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """Give how many rows have the commonest number of cells above one, and that number."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _find_header(rows: list[Row]) -> Row:
    """A title fills few of the columns that the rows below it use; a header names them."""
    width = _usual_width(rows)[1]
    whole = [row for row in rows if len(row.cells) == width]
    used = [n for n in range(width) if any(row.cells[n] for row in whole)]
    for row in rows:
        named = sum(n < len(row.cells) and bool(row.cells[n]) for n in used)
        # pandas and R leave the first column, their index, without a name.
        if named >= len(used) - (not row.cells[0]) or named > max(2, len(used) * 2 // 3):
            return row
    return max(rows, key=lambda row: row.filled)


def _check_is_header(row: Row) -> None:
    """Or a file without one would lose its first row. Years and 0, 1, 2 do name columns."""
    numbers = [text for text in row.cells if _NUMBER.fullmatch(text)]
    counts_up = numbers == list(map(str, range(len(numbers)))) or (
        len(numbers) > 2 and numbers == list(map(str, range(1, len(numbers) + 1)))
    )
    if not counts_up and not all(map(_YEAR.fullmatch, numbers)):
        raise InvalidTable(
            f"row {row.number} should name the columns, but it has numbers such as "
            f"{brief(numbers[0])}",
            f"add a row of names, or if these are the names, upload with ?header={row.number}",
        )


def find_layout(head: str, header: int | None) -> Layout:
    """`header` is the number of the header's row, if the caller has said."""
    readings = {delimiter: _rows(head, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(readings, key=lambda one: _usual_width(readings[one])[0])
    rows = readings[delimiter]
    if not rows:
        raise InvalidTable("the file is empty", "send its bytes, as curl's --data-binary does")
    if header is None:
        _check_is_header(found := _find_header(rows))
    elif (found := next((row for row in rows if row.number == header), rows[0])).number != header:
        raise InvalidTable(
            f"row {header} is empty, or too far down to be the header",
            "give the number of the row that names the columns, from 1",
        )
    return Layout(delimiter, found, [row for row in rows if row.number < found.number])
