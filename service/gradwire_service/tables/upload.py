"""Reads an uploaded CSV or Parquet file, and says what was found in it."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gradwire.dtypes import FLOAT64, INT32
from gradwire.errors import brief
from gradwire.programs.runner import Runner
from gradwire_service.tables.columns import Column, DecimalMark, InvalidTable, Table
from gradwire_service.tables.inference import read_columns
from gradwire_service.tables.loading import MEMORY_BYTES, load_csv, load_parquet

_EXAMPLES, _EXAMPLE_CHARACTERS = 5, 80
_FEWEST_IDS, _ID_SHARE = 5, 0.9
_MOST_COMPARED = 1000
_DATE = re.compile(r"\d{1,4}[-/. ](\d\d?|[^\W\d]{3,9})[-/. ]\d{2,4}\b|\w{3,9} \d\d?, \d{4}")
_QUANTITY = re.compile(r"[-+<>~]?\d[\d.,]*\s?[^\d\s]{0,5}")


def _described(column: Column) -> dict[str, Any]:
    blanks = column.blanks
    filled = column.values[~blanks]
    if column.type == "text":
        words = column.categories()[0]
        count, examples = len(words), [word[:_EXAMPLE_CHARACTERS] for word in words[:_EXAMPLES]]
        is_id = count >= _ID_SHARE * len(filled)
    else:
        distinct = np.unique(filled)
        count, examples = len(distinct), column.plain(distinct[:_EXAMPLES])
        is_id = bool((np.diff(filled) == 1).all())
    return {
        "name": column.name,
        "type": column.type,
        "blanks": int(blanks.sum()),
        "distinct": count,
        "examples": examples,
        "id_like": is_id and count >= _FEWEST_IDS,
    }


def _notes(column: Column, is_id: bool) -> Iterator[str]:
    name = brief(column.name)
    if column.type != "text":
        if is_id:
            yield f"The column {name} counts up by one, like an id. If it is one, ignore it."
        return
    words, spellings = column.categories()[0][:_MOST_COMPARED], dict[str, str]()
    if words and all(map(_DATE.match, words)):
        yield f"The column {name} has dates, which are read as text. To use them, send numbers."
        return
    if is_id:
        yield f"The column {name} looks like an id: nearly every row has its own value."
        return
    if quantities := list(filter(_QUANTITY.fullmatch, words)):
        yield f"The column {name} is read as text, though {brief(quantities[0])} may be a quantity."
    for word in words:
        first = spellings.setdefault(unicodedata.normalize("NFKC", word).lower().strip("."), word)
        if first != word:
            yield f"The column {name} has both {brief(first)} and {brief(word)}, as two categories."
            break


def read_table(
    path: Path,
    is_parquet: bool,
    runner: Runner,
    *,
    encoding: str,
    header: int | None,
    decimal: DecimalMark | None,
    text: Collection[str],
) -> tuple[Table, dict[str, Any]]:
    path = path.resolve()
    runner.expect(math.inf, working_bytes := min(8 * path.stat().st_size, MEMORY_BYTES))
    with load_parquet(path) if is_parquet else load_csv(path, encoding, header) as cells:
        if not len(cells.rows):
            raise InvalidTable(
                "the file has a header and no rows",
                "add some; with curl use --data-binary, since -d removes line ends",
            )
        size = len(cells.rows) * len(cells.names) * FLOAT64.itemsize
        runner.limits.check("max_memory_bytes", "the table's bytes are", size, "send fewer rows")
        runner.expect(math.inf, working_bytes + size)
        columns = list(read_columns(cells, decimal, text, runner.check_stop))
    described, notes = list(map(_described, columns)), list(cells.notes)
    for column, found in zip(columns, described, strict=True):
        notes += _notes(column, found["id_like"])
    table = Table({column.name: column for column in columns}, cells.rows.astype(INT32))
    return table, {"rows": len(table.rows), "columns": described, "notes": notes}
