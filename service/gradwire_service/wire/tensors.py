"""A tensor as a request gives it, checked but with its numbers not yet read."""

from dataclasses import dataclass
from typing import Any

from gradwire.dtypes import DTYPES, DType, Shape
from gradwire.errors import brief, suggest

_FIELDS = ("dtype", "shape", "data", "b64")


@dataclass(frozen=True)
class Span:
    """Stands in an envelope for the nth piece that was cut out of the body."""

    number: int


@dataclass(frozen=True, eq=False)
class WireTensor:
    dtype: DType | None
    shape: Shape | None
    content: Any  # A Span, or parsed JSON.
    is_b64: bool = False


def wire_tensor(value: Any) -> WireTensor:
    """Raises ValueError, to which pydantic adds the tensor's name."""
    if not isinstance(value, dict):
        return WireTensor(None, None, value)
    for name in value.keys() - _FIELDS:
        raise ValueError(f"a tensor has no field {brief(name)}. Fix: {suggest(name, _FIELDS)}")
    # Generated clients send null for what was left out.
    dtype, shape, data, b64 = map(value.get, _FIELDS)
    if (data is None) == (b64 is None):
        raise ValueError(
            f'has {"neither" if data is None else "both"} of "data" and "b64". Fix: give one'
        )
    if dtype is not None and (not isinstance(dtype, str) or dtype not in DTYPES):
        raise ValueError(f"there is no dtype {brief(dtype)}. Fix: {suggest(str(dtype), DTYPES)}")
    if shape is not None:
        if not isinstance(shape, list) or not all(
            type(size) in (int, float) and 0 <= size < 2**63 and size == int(size) for size in shape
        ):
            raise ValueError(
                f"the shape is {brief(shape)}. Fix: give a list of whole numbers from 0 up"
            )
        shape = tuple(map(int, shape))
    return WireTensor(DTYPES.get(dtype or ""), shape, data if b64 is None else b64, b64 is not None)
