"""Loads an upload's cells into DuckDB, which may read that one file and nothing else."""

import contextlib
import errno
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb

from gradwire.dtypes import Array
from gradwire.errors import LimitError, brief
from gradwire_service.problems import InvalidFile
from gradwire_service.tables.columns import InvalidTable, cell, tidy
from gradwire_service.tables.layout import HEAD_CHARACTERS, Layout, find_layout

MOST_COLUMNS = 2048
MEMORY_BYTES = 640 << 20  # Past this, DuckDB spills to the upload's folder.
_NEVER_A_CELL, _LAST_MARK = "\x01\x02", "\x01end"
_LAST_ROW = "FROM cells WHERE rowid = (SELECT max(rowid) FROM cells)"
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?|average:?", re.IGNORECASE)
_PLAIN_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\([\d,]+\)")


class Cells(NamedTuple):
    """The table `cells` has a column c0, c1, ... for each name: text, or else numbers."""

    database: duckdb.DuckDBPyConnection
    names: list[str]  # Empty where the header has none.
    rows: Array  # Each row's number in the file.
    typed: frozenset[int] = frozenset()  # The columns that are numbers already.
    delimiter: str = ""
    notes: Sequence[str] = ()


@contextlib.contextmanager
def _database(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    config: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "threads": 1,
        "memory_limit": f"{MEMORY_BYTES}B",
        "temp_directory": str(path.with_name("spill")),
    }
    with duckdb.connect(config=config) as database:
        database.execute("SET allowed_paths = ?", [[str(path)]])
        database.execute("SET enable_progress_bar = false; SET enable_external_access = false")
        database.execute("SET lock_configuration = true")
        try:
            yield database
        except duckdb.OutOfMemoryException:
            raise LimitError("the table is too wide to read", "leave out some columns") from None
        except duckdb.Error as error:
            reason = str(error).replace(str(path), "upload").partition("\n")[0]
            if "No space left" in reason:
                raise OSError(errno.ENOSPC, reason) from None
            raise InvalidFile(
                f"the file cannot be read: {brief(reason, 200)}", "save it again"
            ) from None


def _check_width(count: int) -> None:
    if count > MOST_COLUMNS:
        raise LimitError(
            f"the table has {count:,} columns, past the limit of {MOST_COLUMNS:,}",
            "send wide numeric data as NPZ or safetensors",
        )


@contextlib.contextmanager
def load_parquet(path: Path) -> Iterator[Cells]:
    source = "read_parquet(?, hive_partitioning = false)"
    with _database(path) as database:
        found = database.execute(f"DESCRIBE FROM {source}", [str(path)]).fetchall()
        _check_width(len(found))
        for name, kind, *_ in found:
            if kind.endswith("]") or kind.startswith(("STRUCT", "MAP", "BLOB")):
                raise InvalidTable(
                    f"the column {brief(name)} is {brief(kind)}",
                    "leave it out, or give each of its parts a column",
                )
        typed = frozenset(n for n, one in enumerate(found) if _PLAIN_TYPES.fullmatch(one[1]))
        picks = ", ".join(
            f"#{n + 1}::{'DOUBLE' if n in typed else 'VARCHAR'} AS c{n}" for n in range(len(found))
        )
        database.execute(f"CREATE TABLE cells AS SELECT {picks} FROM {source}", [str(path)])
        rows = database.execute("SELECT rowid + 1 AS row FROM cells").fetchnumpy()["row"]
        yield Cells(database, [tidy(one[0]) for one in found], rows, typed)


def _copy_rows(path: Path, copy: Path, encoding: str, header: int | None) -> Layout:
    """Write what is below the header as UTF-8 with one kind of line end, and then a last mark."""
    try:
        with path.open(encoding=encoding) as source, copy.open("w", encoding="utf-8") as target:
            layout = find_layout(source.read(HEAD_CHARACTERS), header)
            source.seek(0)
            # DuckDB would skip an empty line, and the rows below would lose their numbers.
            lines = itertools.islice(source, layout.header.last_line, None)
            target.writelines(" \n" if line == "\n" else line for line in lines)
            target.write(f"\n{_LAST_MARK}\n")
    except UnicodeError:
        raise InvalidFile(
            f"the file is not {encoding.removesuffix('-sig')} text, Parquet, NPZ or safetensors",
            "save it as CSV UTF-8, or name its encoding: ?encoding=cp1252 or utf-16, say",
        ) from None
    except LookupError:
        raise InvalidFile(
            f"there is no text encoding {brief(encoding)}", "use one such as cp1252 or utf-16"
        ) from None
    return layout


def _read_rows(database: duckdb.DuckDBPyConnection, copy: Path, layout: Layout) -> None:
    """A cell that a row lacks is NULL, and there is one spare column."""
    width, first = len(layout.header.cells), layout.header.number + 1
    database.execute(
        """CREATE TABLE cells AS FROM read_csv(?, delim = ?, columns = ?, nullstr = ?, quote = '"',
           escape = '"', auto_detect = false, header = false, null_padding = true, parallel = false,
           store_rejects = true, rejects_limit = 1, hive_partitioning = false,
           compression = 'none')""",
        [
            str(copy),
            layout.delimiter,
            {f"c{n}": "VARCHAR" for n in range(width + 1)},
            _NEVER_A_CELL,
        ],
    )
    quotes = 'close its quotes, and write a quote inside them as ""'
    fault = database.execute("SELECT line, error_type FROM reject_errors ORDER BY line").fetchone()
    if fault and fault[1] == "TOO MANY COLUMNS":
        raise _uneven(first + fault[0] - 1, "more", layout)
    if fault:
        raise InvalidTable(f"row {first + fault[0] - 1} has a cell that does not end", quotes)
    # DuckDB drops what follows a quote that is never closed, and so the last mark.
    last = database.execute(f"SELECT rowid, c0, c{width - 1} {_LAST_ROW}").fetchone()
    position, start, end = last or (-1, "", "")
    if start != _LAST_MARK:
        is_cut = end is None and start.strip() != ""  # Else the quote starts the next row.
        row = first + position + (not is_cut)
        raise InvalidTable(f"row {row} opens a quote that is never closed", quotes)
    database.execute(f"DELETE {_LAST_ROW}")


def _uneven(row: int, how: str, layout: Layout) -> InvalidTable:
    return InvalidTable(
        f"row {row} has {how} cells than the {len(layout.header.cells)} of the header, "
        f"row {layout.header.number}",
        f"give it a cell for each column, quote any that holds {brief(layout.delimiter)}, "
        "or remove it; ?header= names another header row",
    )


def _check_rows(database: duckdb.DuckDBPyConnection, layout: Layout) -> None:
    names, first = layout.header.cells, layout.header.number + 1
    last_named = max(n for n, name in enumerate(names) if name)
    uneven = database.execute(
        f"""SELECT rowid, c{last_named} IS NULL FROM cells
            WHERE c{last_named} IS NULL OR trim(c{len(names)}) <> '' ORDER BY rowid LIMIT 1"""
    ).fetchone()
    if uneven:
        raise _uneven(first + uneven[0], "fewer" if uneven[1] else "more", layout)
    last = database.execute(f"SELECT rowid, c0 {_LAST_ROW}").fetchone()
    if last and _TOTAL.fullmatch(label := last[1].strip()):
        ((uses,),) = database.execute("SELECT count_if(c0 = ?) FROM cells", [last[1]]).fetchall()
        if uses == 1:
            raise InvalidTable(
                f"{cell(first + last[0], names[0])} is {brief(label)}, so the last row looks like "
                "a summary of the others",
                "remove it, or move it up if it is data",
            )


@contextlib.contextmanager
def load_csv(path: Path, encoding: str, header: int | None) -> Iterator[Cells]:
    copy = path.with_name("rows")
    layout = _copy_rows(path, copy, encoding, header)
    names = layout.header.cells
    _check_width(len(names))
    with _database(copy) as database:
        _read_rows(database, copy, layout)
        copy.unlink()
        joined = ", ".join(f"c{n}" for n in range(len(names) + 1))
        database.execute(
            rf"""DELETE FROM cells WHERE CASE WHEN regexp_matches(c0, '[^\s\pZ]') THEN false
                 ELSE NOT regexp_matches(concat({joined}), '[^\s\pZ]') END"""
        )
        _check_rows(database, layout)
        rows = database.execute("SELECT rowid AS row FROM cells").fetchnumpy()["row"]
        notes = [
            f"Row {row.number} is above the header and is not data: "
            + brief(" ".join(filter(None, row.cells)))
            for row in layout.titles
        ]
        first = layout.header.number + 1
        yield Cells(database, names, rows + first, frozenset(), layout.delimiter, notes)
