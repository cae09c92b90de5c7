"""safetensors files, written in pieces and read by mapping, so that none need fit in memory."""

import json
import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from gradwire.dtypes import COMPLEX128, DTYPES, FLOAT64, UINT8, Array, DType
from gradwire.errors import brief
from gradwire_service.problems import InvalidFile
from gradwire_service.store.blobs import Chunk

_CODES = {
    "bool": "BOOL",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
_DTYPES = {code: np.dtype(name) for name, code in _CODES.items()}
_WIDENED = {"int8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64"}
_PIECE_BYTES = 8 << 20
# The format lacks complex128, so it is float64 with a last axis of 2, listed in the metadata.
_PAIRS = "complex128"


def usable_dtype(name: str, dtype: DType) -> DType:
    if (found := DTYPES.get(_WIDENED.get(dtype.name, dtype.name))) is None:
        raise InvalidFile(
            f"the tensor {brief(name)} is {dtype}", f"save it as one of {', '.join(DTYPES)}"
        )
    return found


def _pieces(array: Array, dtype: DType) -> Iterator[Chunk]:
    if array.nbytes <= _PIECE_BYTES:
        yield np.ascontiguousarray(array, dtype).reshape(-1).view(UINT8).data
        return
    rows = _PIECE_BYTES // array[0].nbytes
    for start in range(0, len(array), rows or 1):
        yield from _pieces(array[start : start + rows] if rows else array[start], dtype)


def serialized(tensors: Mapping[str, Array]) -> Iterator[Chunk]:
    dtypes = {name: usable_dtype(name, x.dtype) for name, x in tensors.items()}
    pairs = [name for name in tensors if dtypes[name] == COMPLEX128]
    header: dict[str, object] = {"__metadata__": {_PAIRS: json.dumps(pairs)}} if pairs else {}
    order, end = sorted(tensors, key=lambda name: -dtypes[name].itemsize), 0  # Keeps each aligned.
    for name in order:
        shape, dtype = tensors[name].shape, dtypes[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        shape, dtype = ((*shape, 2), FLOAT64) if dtype == COMPLEX128 else (shape, dtype)
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    yield len(text).to_bytes(8, "little") + text
    for name in order:
        yield from _pieces(tensors[name], dtypes[name])


def tensors_in(file: IO[bytes], mapped: bool = True) -> dict[str, Array]:
    """The file must be ours, or have passed `read_upload`'s check."""
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else file.read()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    pairs = (header.pop("__metadata__", None) or {}).get(_PAIRS, "[]")
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise InvalidFile(f"the tensor {brief(name)} is {entry['dtype']}", "save it as float32")
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        if dtype == FLOAT64 and shape[-1:] == [2] and json.dumps(name) in pairs:
            dtype, shape = COMPLEX128, shape[:-1]
        tensors[name] = np.ndarray(shape, dtype, content, start + entry["data_offsets"][0])
    return tensors


def read_upload(path: Path) -> dict[str, Array]:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            return tensors_in(file)
    except (safetensors.SafetensorError, ValueError) as error:
        raise InvalidFile(
            f"the body is not a safetensors file: {brief(str(error), 200)}",
            "send the file's bytes, as curl's --data-binary does",
        ) from None
