"""Writes a reply as JSON, with each array in it as a tensor."""

import functools
import json
import math
from collections.abc import Callable
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np
import orjson
import pybase64

from gradwire.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT8, Array, DType, Shape, real_dtype
from gradwire_service.wire.native import Codec
from gradwire_service.wire.number_writer import MOST_BYTES, SPARE_BYTES

Piece = bytes | memoryview
Reserve = Callable[[int], None]  # Told of memory before it is taken.
LAID_OUT = "laid_out"  # The key under which a reply of another protocol brings its own layout.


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


def _as_base64(array: Array) -> Piece:
    return pybase64.b64encode(array.ravel().view(UINT8).data)


def _by_orjson(array: Array) -> Piece:
    flat = array.ravel().view(UINT8 if array.dtype == BOOL else real_dtype(array.dtype))
    written = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    if flat.dtype == FLOAT64 and not (finite := np.isfinite(flat)).all():  # orjson wrote null.
        names = (b'"%b"' % json.dumps(x).encode() for x in flat[~finite].tolist())
        written = written.replace(b"null", b"%b") % tuple(names)
    return memoryview(written)[1:-1]


def writer_for(like: Array, as_b64: bool, codec: Codec) -> Callable[[Array], Piece]:
    """Give what writes the numbers of contiguous arrays like this one. It reuses its buffer."""
    if as_b64:
        return _as_base64
    if not like.size:
        return lambda x: b""
    if real_dtype(like.dtype) not in (FLOAT16, FLOAT32):
        return _by_orjson
    count, write = like.size * (2 if like.dtype.kind == "c" else 1), codec.write_float32
    text = np.empty(count * MOST_BYTES + SPARE_BYTES, UINT8)
    view = text.data
    if like.dtype == FLOAT16:
        return lambda x: view[: write(x.astype(FLOAT32), text, count) - 1]
    return lambda x: view[: write(x, text, count) - 1]


def _lay_out(value: Any, parts: list[Any], as_b64: bool) -> None:
    if type(value) is np.ndarray:
        parts[-1] += _opening(value.dtype, value.shape, as_b64)
        parts += value, bytearray(b'"}' if as_b64 else b"]}")
    elif type(value) is dict and value:
        separator = b"{"
        for key, item in value.items():
            parts[-1] += b"%b%b:" % (separator, encode_basestring_ascii(key).encode())
            _lay_out(item, parts, as_b64)
            separator = b","
        parts[-1] += b"}"
    else:
        parts[-1] += orjson.dumps(value)


def layout(reply: dict[str, Any], as_b64: bool) -> list[Any]:
    """Give the reply's text, with each array in the place of its numbers: at the odd positions."""
    if LAID_OUT in reply:
        return list(reply[LAID_OUT])
    parts = [bytearray()]
    _lay_out(reply, parts, as_b64)
    return parts


def encode(
    reply: dict[str, Any], as_b64: bool, codec: Codec, reserve: Reserve = lambda size: None
) -> bytes:
    parts = layout(reply, as_b64)
    arrays = parts[1::2]
    reserve(sum(x.nbytes for x in arrays) * (4 if as_b64 else 9))  # Arrays, pieces and the whole.
    parts[1::2] = [writer_for(x, as_b64, codec)(np.asarray(x, order="C")) for x in arrays]
    return b"".join(parts)
