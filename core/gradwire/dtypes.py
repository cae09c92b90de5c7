"""The dtypes, and how they promote."""

from typing import Any, TypeAlias

import numpy as np

from gradwire.errors import DTypeError, brief, suggest

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype("bool")
UINT8: DType = np.dtype("uint8")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")

_ASCENDING = (BOOL, UINT8, INT32, INT64, FLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)
DTYPES = {dtype.name: dtype for dtype in _ASCENDING}
_ORDER = {dtype: position for position, dtype in enumerate(_ASCENDING)}

# Kinds are NumPy's letters. A literal of a higher kind than its partner gets that kind's default.
_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
LITERAL_DTYPES = {"b": BOOL, "u": INT64, "i": INT64, "f": FLOAT32, "c": COMPLEX64}


def as_dtype(dtype: str | DType) -> DType:
    name = dtype if isinstance(dtype, str) else dtype.name
    if name not in DTYPES:
        raise DTypeError(f"there is no dtype {brief(name)}", suggest(name, DTYPES))
    return DTYPES[name]


def promote_types(a: DType, b: DType) -> DType:
    """Promote as PyTorch does: a float of any width outranks every integer."""
    low, high = (a, b) if _ORDER[a] < _ORDER[b] else (b, a)
    return COMPLEX128 if low == FLOAT64 and high == COMPLEX64 else high


def promote_literal(dtype: DType, literal_kind: str) -> DType:
    if _KIND_ORDER[literal_kind] <= _KIND_ORDER[dtype.kind]:
        return dtype
    return promote_types(dtype, LITERAL_DTYPES[literal_kind])


def is_inexact(dtype: DType) -> bool:
    return dtype.kind in "fc"


def real_dtype(dtype: DType) -> DType:
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def widest(dtype: DType) -> DType:
    """The dtype that long sums and products accumulate in."""
    return {"f": FLOAT64, "c": COMPLEX128}.get(dtype.kind, dtype)


def lowest(dtype: DType) -> float:
    return -np.inf if dtype.kind == "f" else 0 if dtype == BOOL else np.iinfo(dtype).min


def highest(dtype: DType) -> float:
    return np.inf if dtype.kind == "f" else 1 if dtype == BOOL else np.iinfo(dtype).max
