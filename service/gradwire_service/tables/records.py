"""Records, which are rows as JSON objects: into a model's tensors, and its answers back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradwire import models
from gradwire.dtypes import FLOAT64, INT32, Array
from gradwire.errors import brief
from gradwire.programs.runner import Runner
from gradwire_service.tables.columns import (
    BLANK,
    MISSING,
    InvalidTable,
    label_of,
    tidy,
    unknown_column,
)
from gradwire_service.tables.encoding import NUMBERS, TARGET, Encoding, encoding_of

Record = Mapping[str, Any]
_SECONDS_A_CELL = 1e-7
_PLAIN = models.Question()
_SLOPES = {
    "classification": models.Question(
        "chance = max(probabilities, axis=1)", ("chance",), (NUMBERS,)
    ),
    "regression": models.Question(wrt=(NUMBERS,)),
}


def _place(position: int, name: str) -> str:
    return f"record {position}, column {brief(name)}"


def _checked(records: Any, encoding: Encoding) -> list[Record]:
    """Give the records with their columns spelt as the model spells them."""
    if not isinstance(records, list) or not records:
        raise InvalidTable('"records" is not a list of records', "give one or more objects")
    known, checked = encoding.columns, list(records)
    for position, record in enumerate(records):
        if not isinstance(record, dict):
            raise InvalidTable(
                f"record {position} is {brief(record)}", "give an object with a value by column"
            )
        if not known.issuperset(record):
            checked[position] = {tidy(name): value for name, value in record.items()}
            for name in checked[position].keys() - known:
                raise unknown_column(f"in record {position}, the model", name, sorted(known))
    return checked


def _cells(records: Sequence[Record], names: Sequence[str]) -> list[Any]:
    try:
        return [record[name] for record in records for name in names]
    except KeyError as error:
        position = next(n for n, record in enumerate(records) if error.args[0] not in record)
        raise InvalidTable(
            f"record {position} lacks the column {brief(error.args[0])}",
            "add it, as null if it is blank",
        ) from None


def _number(value: Any, position: int, name: str) -> float:
    if value is None or (isinstance(value, str) and tidy(value).lower() in MISSING):
        return math.nan
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidTable(
        f"{_place(position, name)} is {brief(value)}", "give a finite number, or null for a blank"
    )


def _numbers(records: Sequence[Record], names: Sequence[str]) -> Array:
    cells, width = _cells(records, names), len(names)
    try:
        numbers = np.fromiter(cells, FLOAT64, len(cells))
        if not np.isinf(numbers).any():
            return numbers.reshape(len(records), width)
    except (TypeError, ValueError, OverflowError):
        pass
    read = [_number(value, n // width, names[n % width]) for n, value in enumerate(cells)]
    return np.array(read).reshape(len(records), width)


def _code(value: Any, codes: Mapping[str, int], position: int, name: str) -> int:
    if isinstance(value, list | dict):
        raise InvalidTable(
            f"{_place(position, name)} is {brief(value)}", "give text, a number, a bool or null"
        )
    label = "" if value is None else label_of(value)
    if label not in codes and isinstance(value, str):  # A bool or a number, as a CSV spells it.
        try:
            label = label.lower() if label.lower() in ("true", "false") else label_of(float(label))
        except ValueError:
            return BLANK
    return codes.get(label, BLANK)


def _codes(records: Sequence[Record], names: Sequence[str], encoding: Encoding) -> Array:
    cells, width = _cells(records, names), len(names)
    tables = [encoding.codes[name] for name in names] * len(records)
    codes = [
        known[value]
        if type(value) is str and value in known
        else _code(value, known, n // width, names[n % width])
        for n, (value, known) in enumerate(zip(cells, tables, strict=True))
    ]
    return np.array(codes, INT32).reshape(len(records), width)


def _targets(records: Sequence[Record], encoding: Encoding) -> Array:
    name = encoding.target
    if encoding.classes:
        targets = _codes(records, [name], encoding)[:, 0]
        if targets[position := int(targets.argmin())] == BLANK:
            raise encoding.unknown_class(_place(position, name), records[position][name])
        return targets
    targets = _numbers(records, [name])[:, 0]
    if (blanks := np.isnan(targets)).any():
        raise InvalidTable(
            f"{_place(int(blanks.argmax()), name)} is blank, and it is the target",
            "fill it in, or remove the record",
        )
    return targets


def encode_records(
    records: Any, definition: models.Definition, runner: Runner, with_target: bool
) -> dict[str, Array]:
    encoding = encoding_of(definition)
    records = _checked(records, encoding)
    runner.expect(len(records) * (len(encoding.columns) + len(encoding.classes)) * _SECONDS_A_CELL)
    inputs = encoding.inputs(
        _numbers(records, encoding.numbers), _codes(records, list(encoding.categories), encoding)
    )
    return {**inputs, TARGET: _targets(records, encoding)} if with_target else inputs


def _class_value(label: str, encoding: Encoding) -> str | bool | float:
    if encoding.target_type == "number":
        return int(label) if label.lstrip("-").isdecimal() and len(label) < 19 else float(label)
    return label == "true" if encoding.target_type == "bool" else label


def predictions(
    model: models.Model, records: Any, with_slopes: bool, runner: Runner
) -> list[dict[str, Any]]:
    inputs = encode_records(records, model.definition, runner, with_target=False)
    encoding = encoding_of(model.definition)
    (answers,) = models.predict(model, inputs, _PLAIN, None, runner)["outputs"].values()
    if not (finite := np.isfinite(answers)).all():
        raise InvalidTable(
            f"record {np.argwhere(~finite)[0, 0]} has no finite prediction",
            "look in it for a number far outside its column's range",
        )
    if classes := encoding.classes:
        values = [_class_value(label, encoding) for label in classes]
        found = [
            {"value": values[best], "probabilities": dict(zip(classes, chances, strict=True))}
            for best, chances in zip(answers.argmax(1).tolist(), answers.tolist(), strict=True)
        ]
    else:
        found = [{"value": value} for value in answers.tolist()]
    if with_slopes:
        slopes: list[list[float]] = [[]] * len(found)
        if encoding.numbers:
            reply = models.predict(model, inputs, _SLOPES[encoding.task], None, runner)
            slopes = reply["gradients"][NUMBERS].tolist()
        for one, row in zip(found, slopes, strict=True):
            one["sensitivities"] = dict(zip(encoding.numbers, row, strict=True))
    return found
