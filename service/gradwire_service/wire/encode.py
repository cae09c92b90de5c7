"""Writes a reply as JSON, with each array in it as a tensor."""

import functools
import json
import math
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np
import orjson
import pybase64

from gradwire.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT8, Array, DType, Shape, real_dtype
from gradwire_service.wire.native import Codec
from gradwire_service.wire.number_writer import MOST_BYTES, SPARE_BYTES

Piece = bytes | memoryview


def spelled(value: Any) -> Any:
    """JSON has no numbers that are not finite, so those become strings, at any depth."""
    if isinstance(value, dict):
        return {key: spelled(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(spelled, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


@functools.lru_cache(1024)
def _opening(dtype: DType, shape: Shape, as_b64: bool) -> bytes:
    field = '"b64":"' if as_b64 else '"data":['
    return f'{{"dtype":"{dtype.name}","shape":[{",".join(map(str, shape))}],{field}'.encode()


def _numbers(array: Array, codec: Codec) -> Piece:
    flat = array.ravel()
    if flat.dtype is not FLOAT32:
        flat = (
            flat.astype(FLOAT32)
            if flat.dtype == FLOAT16
            else flat.view(UINT8 if flat.dtype == BOOL else real_dtype(flat.dtype))
        )
    if flat.dtype == FLOAT32:
        text = np.empty(flat.size * MOST_BYTES + SPARE_BYTES, UINT8)
        return text.data[: max(codec.write_float32(flat, text) - 1, 0)]
    written = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    if flat.dtype == FLOAT64 and not (finite := np.isfinite(flat)).all():  # orjson wrote null.
        names = (
            b'"NaN"' if x != x else b'"Infinity"' if x > 0 else b'"-Infinity"'
            for x in flat[~finite].tolist()
        )
        written = written.replace(b"null", b"%b") % tuple(names)
    return memoryview(written)[1:-1]


def _write(value: Any, pieces: list[Piece], as_b64: bool, codec: Codec) -> None:
    if type(value) is np.ndarray:
        pieces.append(_opening(value.dtype, value.shape, as_b64))
        if as_b64:
            pieces += pybase64.b64encode(value.ravel().view(UINT8).data), b'"}'
        else:
            pieces += _numbers(value, codec), b"]}"
    elif type(value) is dict and value:
        separator = b"{"
        for key, item in value.items():
            pieces += separator, encode_basestring_ascii(key).encode(), b":"
            _write(item, pieces, as_b64, codec)
            separator = b","
        pieces.append(b"}")
    else:
        pieces.append(orjson.dumps(value))


def encode(reply: dict[str, Any], as_b64: bool, codec: Codec) -> bytes:
    pieces: list[Piece] = []
    _write(reply, pieces, as_b64, codec)
    return b"".join(pieces)
