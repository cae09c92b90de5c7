"""Makes an exported program take any sizes, by comparing drafts of it at a few.

A number that differs between the drafts must be a multiple of a product of free sizes, plus a
constant. It is then computed from the inputs' shapes.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from gradwire.errors import ModelFileError
from gradwire.onnx.emitter import Draft

Place = tuple[str, int]  # An input and an axis.
TRIALS = 5
# Small enough for a table of positions. Both odd and even, so that rounding a size shows.
_SIZES = (37, 48, 59, 41, 70, 53, 46, 67, 43, 64, 61, 50, 47)
_MOST_FACTORS = 4


def trial_size(symbol: int, trial: int) -> int:
    return _SIZES[(3 * symbol + trial) % len(_SIZES)] + symbol // len(_SIZES)


def _refusal() -> ModelFileError:
    return ModelFileError(
        "the program depends on a free size in a way that cannot be exported",
        "store it with fixed sizes for all but the rows, and export that",
    )


def _fit(values: Sequence[int], symbols: int) -> tuple[tuple[int, ...], int, int]:
    """Give the free sizes that are multiplied, their factor, and what is added."""
    for count in range(1, _MOST_FACTORS + 1):
        for chosen in itertools.combinations_with_replacement(range(symbols), count):
            sizes = [math.prod(trial_size(n, trial) for n in chosen) for trial in range(TRIALS)]
            slope = Fraction(values[1] - values[0], (sizes[1] - sizes[0]) or 1)
            rest = {value - slope * size for value, size in zip(values, sizes, strict=True)}
            if len(rest) == 1 and slope.denominator == 1:
                return chosen, int(slope), int(rest.pop())
    raise _refusal()


def generalised(drafts: Sequence[Draft], places: Sequence[Place], lead: Draft) -> Draft:
    """`places` says where to read each free size. `lead` is empty, and becomes the result."""
    first = drafts[0]
    if any(draft.nodes != first.nodes for draft in drafts):
        raise _refusal()
    sizes = [lead.node("Shape", name, start=axis, end=axis + 1) for name, axis in places]
    known: dict[tuple[float, ...], str] = {}

    def computed(values: tuple[float, ...]) -> str:
        if not all(math.isfinite(value) and value == int(value) for value in values):
            raise _refusal()
        if len(set(values)) == 1:
            return lead.literal([values[0]])
        chosen, slope, rest = _fit(list(map(int, values)), len(places))
        product = lead.literal([slope])
        for symbol in chosen:
            product = lead.node("Mul", product, sizes[symbol])
        return lead.node("Add", product, lead.literal([rest]))

    for name, value in first.literals.items():
        versions = [draft.literals[name] for draft in drafts]
        if all(other.tobytes() == value.tobytes() for other in versions):
            lead.literals[name] = value
            continue
        if any(other.shape != value.shape for other in versions):
            raise _refusal()
        columns = [tuple(one) for one in np.stack(versions, -1).reshape(value.size, -1).tolist()]
        known.update({one: computed(one) for one in columns if one not in known})
        joined = lead.node("Concat", *map(known.__getitem__, columns), axis=0)
        lead.cast(lead.node("Reshape", joined, lead.literal(value.shape)), value.dtype)
        lead.nodes[-1] = lead.nodes[-1]._replace(outputs=[name])
    lead.nodes += first.nodes
    return lead


def symbols_of(shapes: Mapping[str, Sequence[int | str]], shared: bool) -> dict[Place, int]:
    """Number the free sizes. Those with no name are taken as equal along an axis, if `shared`."""
    numbers: dict[object, int] = {}
    return {
        (name, axis): numbers.setdefault(
            size if isinstance(size, str) else axis if shared else (name, axis), len(numbers)
        )
        for name, shape in shapes.items()
        for axis, size in enumerate(shape)
        if isinstance(size, str) or size < 0
    }
