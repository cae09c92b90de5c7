"""Decides what each column holds, and refuses to guess where a cell leaves that in doubt."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from gradwire.dtypes import INT32, Array
from gradwire.errors import brief
from gradwire_service.tables.columns import (
    MISSING,
    Column,
    DecimalMark,
    InvalidTable,
    cell,
    positions,
    tidy,
    unknown_column,
)
from gradwire_service.tables.loading import Cells

_TRUE, _FALSE = ("true", "wahr", "vrai", "verdadero"), ("false", "falsch", "faux", "falso")
_SAMPLE_CELLS = 50_000

# `point` and `comma` read a number with that decimal mark, or give NULL. Their plain forms take
# only bare digits, and are all that a clean file meets.
_MACROS = rf"""
CREATE MACRO word(x) AS lower(regexp_replace(coalesce(x, ''), '^[\s\pZ]+|[\s\pZ]+$', '', 'g'));
CREATE MACRO is_missing(x) AS word(x) IN {MISSING};
CREATE MACRO plain_point(x) AS CASE WHEN NOT contains(x, '_') THEN try_cast(x AS DOUBLE) END;
CREATE MACRO plain_comma(x) AS
    CASE WHEN NOT contains(x, '.') THEN plain_point(replace(x, ',', '.')) END;
CREATE MACRO bare(x) AS regexp_replace(
    replace(regexp_replace(word(x), '[\s\pZ]*(\p{{Sc}}[\s\pZ]*|%$)', '', 'g'), '−', '-'),
    '^\((.*)\)$|^(.*\d)-$', '-\1\2');
CREATE MACRO ungrouped(x) AS regexp_replace(regexp_extract(x,
    '^[-+]?([1-9]\d{{0,2}}([,''’\pZ]\d{{3}})+|\d*)(\.\d*)?$'), '[,''’\pZ]', '', 'g');
CREATE MACRO dressed(x) AS CASE WHEN NOT regexp_matches(x, '[a-zA-Z]') THEN try_cast(
    ungrouped(bare(x)) || CASE WHEN contains(x, '%') THEN 'e-2' ELSE '' END AS DOUBLE) END;
CREATE MACRO point(x) AS coalesce(plain_point(x), dressed(x));
CREATE MACRO comma(x) AS coalesce(
    plain_comma(x), dressed(translate(x, ',.', '.,')));
CREATE MACRO is_number(x) AS isfinite(coalesce(point(x), comma(x), 'nan'::DOUBLE));
"""  # noqa: RUF001  (a typographic minus and apostrophe are meant)


class _Reader:
    def __init__(self, cells: Cells, decimal: DecimalMark | None, text: Collection[str]) -> None:
        self._cells, self._sql, self._text = cells, cells.database.execute, text
        self._untyped = [
            n for n, name in enumerate(cells.names) if n not in cells.typed and name not in text
        ]
        cells.database.execute(_MACROS)
        known = decimal or self._shown_mark()
        # Spreadsheets use semicolons where the comma is the decimal mark.
        self._mark = known or ("comma" if cells.delimiter == ";" else "point")
        self._is_guess = known is None

    def _array(self, expression: str) -> Array:
        return np.asarray(self._sql(f"SELECT {expression} AS x FROM cells").fetchnumpy()["x"])

    def _shown_mark(self) -> DecimalMark | None:
        """Let the numbers that can be read only one way vote, from the top of the file."""
        columns = ", ".join(f"c{n}" for n in self._untyped) or "''"
        ((points, commas),) = self._sql(
            f"""SELECT count(point(x)), count(comma(x)) FROM (
                    SELECT x FROM (SELECT unnest([{columns}]) AS x FROM cells)
                    WHERE contains(x, '.') OR contains(x, ',') LIMIT {_SAMPLE_CELLS})"""
        ).fetchall()
        return None if points == commas else "point" if points > commas else "comma"

    def _at(self, position: int, n: int) -> str:
        query = f"SELECT c{n} FROM cells LIMIT 1 OFFSET {position}"
        ((value,),) = self._sql(query).fetchall()
        return f"{cell(self._cells.rows[position], self._cells.names[n])} is {brief(value)}"

    def _numbers(self, n: int, any_spelling: bool) -> Array:
        """A blank is NaN, and whatever else is not a finite number is infinite."""
        read = f"{self._mark}(c{n})" if any_spelling else f"plain_{self._mark}(c{n})"
        is_blank = f"is_missing(c{n})" if any_spelling else f"trim(c{n}) = ''"
        return self._array(
            f"""CASE WHEN c{n} IS NULL OR c{n} IN ('', 'NA') THEN 'nan' ELSE coalesce(
                    {read}, (CASE WHEN {is_blank} THEN 'nan' ELSE 'inf' END)::DOUBLE) END"""
        )

    def _has(self, n: int, pattern: str) -> bool:
        query = f"SELECT 1 FROM cells WHERE regexp_matches(c{n}, '{pattern}') LIMIT 1"
        return bool(self._sql(query).fetchall())

    def _check_has_one_reading(self, n: int) -> None:
        other = "." if self._mark == "comma" else ","
        if self._is_guess and self._has(n, f"[{other}]"):
            doubts = self._array(f"coalesce(point(c{n}) <> comma(c{n}), false)")
            if doubts.any():
                raise InvalidTable(
                    f"{self._at(int(doubts.argmax()), n)}, and no other number shows whether "
                    f"{brief(other)} marks decimals or thousands",
                    "upload with ?decimal=point or ?decimal=comma",
                )

    def _is_mostly_numbers(self, n: int) -> bool:
        """Of the cells that are not blank, in any spelling."""
        query = f"""SELECT sum(is_number(x)::INT * uses) >= sum(uses) / 2
                    FROM (SELECT c{n} AS x, count(*) AS uses FROM cells GROUP BY x)
                    WHERE NOT is_missing(x)"""
        return self._has(n, r"^[^a-df-zA-DF-Z]*\d[^a-df-zA-DF-Z]*$") and self._sql(
            query
        ).fetchall() == [(True,)]

    def _words(self, n: int) -> Column:
        text = f"coalesce(c{n}::VARCHAR, '')"
        self._sql(f"CREATE OR REPLACE TABLE words AS SELECT DISTINCT {text} AS word FROM cells")
        spelt = list(map(tidy, self._sql("FROM words").fetchnumpy()["word"]))
        found = self._sql(
            f"""SELECT cells.rowid AS row, words.rowid::INT AS code
                FROM cells JOIN words ON {text} = word"""
        ).fetchnumpy()
        words = sorted(set(spelt) - {""})
        codes = np.asarray(found["code"], INT32)[np.argsort(found["row"], kind="stable")]
        known = {word: code for code, word in enumerate(words)}
        return Column.of_text(self._cells.names[n], words, positions(spelt, codes, known))

    def column(self, n: int) -> Column:
        name = self._cells.names[n]
        if name in self._text:
            return self._words(n)
        if n in self._cells.typed:
            values = self._array(f"coalesce(c{n}, 'nan')")
        elif (unread := np.isinf(values := self._numbers(n, any_spelling=False))).any():
            if unread.sum() > np.isfinite(values).sum() and not self._is_mostly_numbers(n):
                return _as_bool(self._words(n))
            values = self._numbers(n, any_spelling=True)
            if not np.isinf(values).any():
                self._check_has_one_reading(n)
        if (unread := np.isinf(values)).any():
            raise InvalidTable(
                f"{self._at(int(unread.argmax()), n)}, but most of the column is numbers",
                f"write a finite number there, with a decimal {self._mark}, or leave it blank; "
                "to read the column as categories, name it in ?text=",
            )
        return Column(name, "number", values)


def _as_bool(column: Column) -> Column:
    """Leave text that is not all true, false and missing as it is."""
    meanings: dict[str, Any] = {
        **dict.fromkeys(MISSING, np.nan),
        **dict.fromkeys(_TRUE, 1.0),
        **dict.fromkeys(_FALSE, 0.0),
    }
    words, codes = column.categories()
    if not all(word.lower() in meanings for word in words):
        return column
    values = np.array([*(meanings[word.lower()] for word in words), np.nan])
    return Column(column.name, "bool", values[codes])


def read_columns(
    cells: Cells, decimal: DecimalMark | None, text: Collection[str], check_stop: Callable[[], None]
) -> Iterator[Column]:
    """`text` names columns to take as text, whatever they hold."""
    unnamed = {n for n, name in enumerate(cells.names) if not name}
    names = [name or f"column {n + 1}" for n, name in enumerate(cells.names)]
    firsts: dict[str, int] = {}
    for n, name in enumerate(names):
        if firsts.setdefault(name, n) != n:
            raise InvalidTable(
                f"columns {firsts[name] + 1} and {n + 1} are both named {brief(name)}",
                "rename one of them",
            )
    text = set(map(tidy, text))
    for name in text - firsts.keys():
        raise unknown_column("the file", name, names)
    reader = _Reader(cells._replace(names=names), decimal, text)
    for n in range(len(names)):
        check_stop()
        column = reader.column(n)
        if n not in unnamed or not column.blanks.all():  # Else it is only a trailing separator.
            yield column
