"""The plain decoder. It defines what a request means and words every error.

The native one only does the usual cases sooner, and hands the rest to this one.
"""

import decimal
import itertools
import json
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np

from gradwire.dtypes import BOOL, Array, DType, Shape
from gradwire.errors import brief
from gradwire_service.problems import InvalidTensor, NotJson

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_EXACT_INTEGERS = 2**53
_FAR_DIGITS = 400  # A number this many digits from 1 is past the range of every dtype.


def _float(text: str) -> float | Decimal:
    """Keep the exact number wherever going through float64 could change the answer."""
    number = float(text)
    if abs(number) < _EXACT_INTEGERS and not (math.frexp(number)[0] * 2**25).is_integer():
        return number  # Not whole, and not halfway between two float32 or float16 numbers.
    try:
        exact = Decimal(text)
    except decimal.InvalidOperation:  # The exponent alone is enormous.
        return Decimal(f"1e{_FAR_DIGITS}") if number else number
    return number if exact == number else exact


def _integer(text: str) -> int | float | Decimal:
    return -0.0 if text == "-0" else int(text) if len(text) < _FAR_DIGITS else Decimal(text)


def memory_for(text: bytes) -> int:
    """About the most that parsing and converting take: Python's objects dwarf their text."""
    return 6 * len(text) + 80 * (text.count(b",") + text.count(b"[")) + 200 * text.count(b"{")


def parse_json(text: bytes, constant: Callable[[str], Any] = str, start: int = 0) -> Any:
    """A bare NaN or Infinity becomes its string. `start` is where `text` lies in the body."""
    try:
        return json.loads(
            text.decode("utf-8-sig"),
            parse_float=_float,
            parse_int=_integer,
            parse_constant=constant,
        )
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {start + error.pos}"
    except UnicodeDecodeError as error:
        problem = f"byte {start + error.start} is not UTF-8"
    raise NotJson(f"the body is not JSON: {problem}", "send one JSON object, in UTF-8")


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    if isinstance(value, str):
        return brief(value)
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)[:60]


def _place(position: int, shape: Shape) -> str:
    index = [int(n) for n in np.unravel_index(position, shape)] if len(shape) > 1 else position
    return f"position {index}"


def flatten(data: Any) -> tuple[list[Any], Shape]:
    """Give the items of nested lists in row-major order, and their shape."""
    items, shape = [data], tuple[int, ...]()
    while items and isinstance(items[0], list):
        size = len(items[0])
        for position, row in enumerate(items):
            if not isinstance(row, list) or len(row) != size:
                found = f"a list of {len(row)}" if isinstance(row, list) else _shown(row)
                raise InvalidTensor(
                    f"the lists are ragged: {_place(position, shape)} is {found}, "
                    f"but the first is a list of {size}",
                    "give every row the same length",
                )
        items, shape = list(itertools.chain.from_iterable(items)), (*shape, size)
    return items, shape


def convert(items: list[Any], shape: Shape, dtype: DType, takes_bools: bool) -> Array:
    """Give the items as a flat array of a dtype that is not complex."""

    def refuse(position: int, reason: str, fix: str) -> NoReturn:
        found = _shown(items[position])
        raise InvalidTensor(f"{_place(position, shape)} is {found}, which {reason}", fix)

    def exact(position: int) -> Any:
        item = items[position]
        if isinstance(item, str) and item in NON_FINITE:
            return NON_FINITE[item]
        if isinstance(item, list):
            refuse(position, "makes the lists ragged", "nest every number equally deep")
        if not isinstance(item, int | float | Decimal) or (
            isinstance(item, bool) and not takes_bools
        ):
            refuse(position, "is not a number", 'give a number, "NaN", "Infinity" or "-Infinity"')
        return item

    # Most items are floats that float64 holds exactly enough. NaN marks the others.
    wide = np.array(
        [
            x if type(x) in (float, int) and -_EXACT_INTEGERS < x < _EXACT_INTEGERS else math.nan
            for x in items
        ],
        np.float64,
    )
    unusual = np.flatnonzero(np.isnan(wide)).tolist()
    if dtype.kind == "f":
        for position in unusual:
            wide[position] = _nearest(exact(position), dtype)
        with np.errstate(over="ignore"):
            array = wide.astype(dtype)
        for position in np.flatnonzero(np.isinf(array)).tolist():
            if not isinstance(items[position], str):
                refuse(
                    position,
                    f"is outside the range of {dtype}",
                    'use a wider dtype, or write "Infinity"',
                )
        return array

    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    usual = (wide >= low) & (wide <= high) & (wide == np.floor(wide))
    array = np.where(usual, wide, 0).astype(dtype)
    for position in np.flatnonzero(~usual).tolist():
        number = exact(position)
        if not low <= number <= high:
            refuse(
                position,
                f"is outside the range of {dtype}",
                f"give numbers from {low} to {high}, or change the dtype",
            )
        if number != int(number):
            refuse(
                position,
                f"is not a whole number, as {dtype} needs",
                "round it, or use a float dtype",
            )
        array[position] = int(number)
    return array


def _nearest(number: float | Decimal, dtype: DType) -> float:
    """Give a float64 that rounds to the same narrower float as the exact number does."""
    rounded = float(Decimal(number))
    if dtype.itemsize < 8 and math.isfinite(rounded) and rounded != number and rounded:
        halfway = (math.frexp(rounded)[0] * 2**25).is_integer()
        return (
            math.nextafter(rounded, math.inf if number > rounded else -math.inf)
            if halfway
            else rounded
        )
    return rounded
