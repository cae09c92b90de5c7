"""Writes an ordinary model for a table: a stack of dense layers, with its loss and metrics."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from gradwire.dtypes import FLOAT64, INT32, Array
from gradwire.errors import brief
from gradwire.limits import Limits
from gradwire.models import Initial, Input, Model, create_model
from gradwire_service.tables.columns import BLANK, Column, InvalidTable, Table, cell
from gradwire_service.tables.encoding import (
    CATEGORIES,
    NUMBERS,
    TARGET,
    Encoding,
    Task,
    encoding_of,
)

MOST_CATEGORIES, MOST_CLASSES = 256, 1000
_LARGEST = 1e150  # Its square is finite.
_SCORES = {
    "classification": (
        "mean(softmax_cross_entropy(logits, target))",
        {"accuracy": "mean(cast(argmax(logits, axis=1) == target, 'float32'))"},
    ),
    "regression": (
        "mean(square((value - target) / target_spread))",
        {
            "mae": "mean(abs(value - target))",
            "rmse": "sqrt(mean(square(value - target)))",
            # A batch of one row has no variance of its own.
            "r2": "variance = where(var(target) > 0, var(target), square(target_spread))\n"
            "1 - mean(square(value - target)) / variance",
        },
    ),
}


def _classes(target: Column, task: Task | None) -> list[str]:
    """Give none for a regressor."""
    is_binary = np.isin(target.values[~target.blanks], (0, 1)).all()
    if task == "regression" or (task is None and target.type == "number" and not is_binary):
        return []
    classes = target.categories()[0]
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise InvalidTable(
            f"the target {brief(target.name)} has {len(classes):,} distinct values",
            f"choose a column with from 2 to {MOST_CLASSES:,} classes, or a regression",
        )
    return classes


def choose_encoding(
    dataset: str,
    table: Table,
    target: str,
    task: Task | None,
    ignore: Collection[str],
    categorical: Collection[str],
    ids: Collection[str],
) -> tuple[Encoding, list[str]]:
    """Also give notes on what was left out. `ids` are the columns that look like ids."""
    goal = table.column(target)
    unused, categorical = (
        {table.column(name).name for name in names} for names in (ignore, categorical)
    )
    numbers, categories, notes = list[str](), dict[str, list[str]](), list[str]()
    for name, column in table.columns.items():
        if name in unused or column is goal:
            continue
        if column.blanks.all():
            notes.append(f"The column {brief(name)} is left out, since it is blank.")
        elif column.type == "number" and name not in categorical:
            numbers.append(name)
            if name in ids:
                notes.append(f"The column {brief(name)} is used, though it looks like an id.")
        elif name in ids and name not in categorical:
            notes.append(f"The column {brief(name)} is left out, since its values seldom repeat.")
        else:
            labels, codes = column.categories()
            uses = np.bincount(codes[codes != BLANK])
            kept = np.sort(np.argsort(-uses, kind="stable")[:MOST_CATEGORIES])
            categories[name] = [labels[code] for code in kept]
            if len(kept) < len(labels):
                notes.append(
                    f"The column {brief(name)} has {len(labels):,} categories; "
                    f"all but the commonest {len(kept)} count as blank."
                )
    if not numbers and not categories:
        raise InvalidTable(
            f"no column is left to predict {brief(goal.name)} from",
            'ignore fewer, or name one in "categorical"',
        )
    classes, used = _classes(goal, task), {*numbers, *categories, goal.name}
    for name in [*numbers, *([] if classes or goal.type == "text" else [goal.name])]:
        if (huge := abs(table.columns[name].values) > _LARGEST).any():
            raise InvalidTable(
                f"{cell(table.rows[huge.argmax()], name)} is past {_LARGEST:g} in size",
                "leave it blank, or scale the column down",
            )
    rest = [name for name in table.columns if name not in used]
    task = "classification" if classes else "regression"
    return Encoding(dataset, task, goal.name, goal.type, classes, numbers, categories, rest), notes


def _program(encoding: Encoding, has_blanks: bool, layers: int) -> str:
    lines, parts = [], []
    if encoding.numbers:
        # Scaled in float64, so that a large number with a small spread keeps its digits.
        lines += ["blank = is_nan(numbers)"]
        lines += ["scaled = (where(blank, center, numbers) - center) / spread"]
        parts += ["cast(scaled, 'float32')"]
    if has_blanks:
        parts += ["cast(gather(blank, may_be_blank, axis=1), 'float32')"]
    if encoding.categories:
        parts += ["cast(gather(categories, hot_column, axis=1) == hot_code, 'float32')"]
    lines += [f"h0 = concat([{', '.join(parts)}], axis=1)" if parts[1:] else f"h0 = {parts[0]}"]
    # A smooth activation, so that sensitivities do not jump between neighbouring records.
    lines += [f"h{n} = silu(dense(h{n - 1}, w{n}, b{n}))" for n in range(1, layers)]
    last = f"dense(h{layers - 1}, w{layers}, b{layers})"
    if encoding.classes:
        lines += [f"logits = {last}", "probabilities = softmax(logits)"]
    else:
        lines += [f"value = cast({last}[:, 0], 'float64') * target_spread + target_center"]
    return "\n".join(lines)


def create_network(
    encoding: Encoding, table: Table, hidden: Sequence[int], seed: int, limits: Limits
) -> Model:
    data, count = encoding.encode(table), len(encoding.numbers)
    constants: dict[str, Array] = {}
    if count:
        constants |= {"center": np.zeros(count), "spread": np.ones(count)}
    blanks = [n for n, name in enumerate(encoding.numbers) if table.columns[name].blanks.any()]
    if blanks:
        constants["may_be_blank"] = np.array(blanks, INT32)
    hot = [
        (column, code)
        for column, labels in enumerate(encoding.categories.values())
        for code in range(len(labels))
    ]
    if hot:  # One expression for any number of columns, which keeps compiling quick.
        constants["hot_column"], constants["hot_code"] = np.array(hot, INT32).T.copy()
    if not encoding.classes:
        constants |= {"target_center": np.zeros((), FLOAT64), "target_spread": np.ones((), FLOAT64)}
    features = count + len(blanks) + len(hot)
    sizes, parameters = [features, *hidden, len(encoding.classes) or 1], dict[str, Initial]()
    for n, shape in enumerate(itertools.pairwise(sizes), 1):
        parameters[f"w{n}"] = Initial(shape, "lecun_normal" if n <= len(hidden) else "zeros")
        parameters[f"b{n}"] = Initial(shape[1:], "zeros")
    loss, metrics = _SCORES[encoding.task]
    model = create_model(
        _program(encoding, bool(blanks), len(hidden) + 1),
        {name: Input((-1, x.shape[1]), x.dtype) for name, x in data.items() if name != TARGET},
        parameters,
        constants,
        loss=loss,
        metrics=metrics,
        seed=seed,
        limits=limits,
    )
    model = replace(model, definition=replace(model.definition, table=asdict(encoding)))
    return fitted(model, data, slice(None))


def is_untrained(model: Model) -> bool:
    """The last layer starts at zero, so until it moves the model ignores how inputs are scaled."""
    return not model.tensors[f"w{len(model.definition.parameters) // 2}"].any()


def _scale(values: Array) -> tuple[float, float]:
    """Give the center and the spread, which is 0 where there is nothing to learn."""
    values = values[~np.isnan(values)]
    if not len(values) or values.min() == values.max():
        return values[0] if len(values) else 0.0, 0.0
    return values.mean(), values.std()


def fitted(model: Model, data: Mapping[str, Array], rows: Array | slice) -> Model:
    """Take the scaling from these rows alone, and silence the features that they never show."""
    encoding, tensors, shown = encoding_of(model.definition), dict(model.tensors), list[Array]()
    if encoding.numbers:
        center, spread = np.array([_scale(x[rows]) for x in data[NUMBERS].T]).T
        tensors |= {"center": center.copy(), "spread": np.where(spread > 0, spread, 1.0)}
        blanks = [np.isnan(data[NUMBERS][rows, n]).any() for n in tensors.get("may_be_blank", ())]
        shown += [spread > 0, np.array(blanks, bool)]
    for position, labels in enumerate(encoding.categories.values()):
        shown.append(np.isin(np.arange(len(labels)), data[CATEGORIES][rows, position]))
    tensors["w1"] = tensors["w1"] * np.concatenate(shown)[:, None]
    if not encoding.classes:
        middle, width = _scale(data[TARGET][rows])
        tensors |= {"target_center": np.array(middle), "target_spread": np.array(width or 1.0)}
    return replace(model, tensors=tensors)
