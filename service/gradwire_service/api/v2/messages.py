"""The protocol's inference messages: JSON, which raw tensors may follow."""

import functools
import gzip
import math
import re
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, WithJsonSchema, model_validator

from gradwire.dtypes import BOOL, DTYPES, UINT8, Array, DType
from gradwire.errors import brief
from gradwire_service.api.routes import Outliner, Route
from gradwire_service.api.v2.transcript import (
    LENGTH_HEADER,
    RawTranscript,
    TextTranscript,
    raw_headers,
    without_id,
)
from gradwire_service.problems import JSON_HEADERS, BadRequest, Headers, InvalidTensor, Reply
from gradwire_service.replay.transcript import Transcript
from gradwire_service.runtime import Call, Run, Runtime
from gradwire_service.wire.decode import Numbers
from gradwire_service.wire.encode import LAID_OUT, encode
from gradwire_service.wire.fields import Integer, NumberOrName, Request
from gradwire_service.wire.scanner import PADDING
from gradwire_service.wire.tensors import WireTensor

DATATYPES = {
    "BOOL": DTYPES["bool"],
    "UINT8": DTYPES["uint8"],
    "INT32": DTYPES["int32"],
    "INT64": DTYPES["int64"],
    "FP16": DTYPES["float16"],
    "FP32": DTYPES["float32"],
    "FP64": DTYPES["float64"],
}
_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_COMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"gzip": functools.partial(gzip.compress, compresslevel=1, mtime=0),
    b"deflate": functools.partial(zlib.compress, level=1),
}
_COMPRESSED_BYTES_PER_SECOND = 3e7
_CODING = re.compile(rb"(gzip|deflate)\s*(?:;\s*q=(\d(?:\.\d*)?))?")
_UNSUPPORTED = ("classification", "shared_memory_region")

Datatype: TypeAlias = Literal["BOOL", "UINT8", "INT32", "INT64", "FP16", "FP32", "FP64"]
Parameters: TypeAlias = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "additionalProperties": True})
]
_NUMBERS = WithJsonSchema({"type": "array", "items": {"type": "number", "format": "double"}})


def datatype(dtype: DType) -> str:
    if dtype not in _NAMES:
        raise InvalidTensor(f"the protocol has no datatype for {dtype}", "use the routes under /v1")
    return _NAMES[dtype]


class _Part(Request):
    model_config = ConfigDict(
        extra="ignore"
    )  # Other servers take stray keys, so clients send them.

    parameters: Parameters = Field({})

    @model_validator(mode="after")
    def _check_parameters(self) -> Any:
        for key in _UNSUPPORTED:
            if self.parameters.get(key):
                raise ValueError(f"the parameter {key!r} is not supported. Fix: leave it out")
        return self


class InferInput(_Part):
    name: str
    shape: list[Annotated[Integer, Field(ge=0)]]
    datatype: Datatype
    data: Annotated[Any, _NUMBERS] = None

    @functools.cached_property
    def tensor(self) -> WireTensor:
        return WireTensor(DATATYPES[self.datatype], tuple(self.shape), self.data)

    @model_validator(mode="after")
    def _check_data(self, info: ValidationInfo) -> Any:
        if (self.data is None) == (self.parameters.get("binary_data_size") is None):
            raise ValueError('give one of "data" and the parameter "binary_data_size"')
        if info.context is not None:
            info.context.append(self.tensor)
        return self


class InferOutput(_Part):
    name: str


class InferRequest(_Part):
    id: str | None = None
    inputs: list[InferInput]
    outputs: list[InferOutput] = Field([], description="By default, the model's outputs.")


class InferResult(BaseModel):
    name: str
    datatype: Datatype
    shape: list[Integer]
    data: list[NumberOrName] = Field([])


class InferReply(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferResult]


# Stands for a body that is one bare tensor.
BARE = InferRequest(inputs=[], outputs=[], parameters={"binary_data_output": True})


def from_bytes(
    name: str, content: memoryview, shape: Sequence[int], dtype: DType, call: Call
) -> Array:
    call.limits.check("max_rank", f"the rank of {brief(name)} is", len(shape), "merge some axes")
    if len(content) != math.prod(shape) * dtype.itemsize or math.prod(filter(None, shape)) >> 58:
        raise InvalidTensor(
            f"the input {brief(name)} has {len(content)} bytes, "
            f"which is not {datatype(dtype)} of shape {list(shape)}",
            "correct the shape, the datatype or the data",
        )
    call.reserve(len(content))
    raw = np.frombuffer(content, UINT8)
    # Copied, since the bytes lie at any offset and kernels want them aligned.
    return (raw != 0 if dtype == BOOL else raw.copy().view(dtype)).reshape(shape)


def read_inputs(request: InferRequest, call: Call) -> dict[str, Array]:
    arrays, rest = {}, call.attached
    for one in request.inputs:
        if one.name in arrays:
            raise InvalidTensor(f"the input {brief(one.name)} is given twice", "give it once")
        if one.data is not None:
            arrays[one.name] = call.read(one.name, one.tensor)
            continue
        size = one.parameters["binary_data_size"]
        if type(size) is not int or not 0 <= size <= len(rest):
            raise InvalidTensor(
                f"the input {brief(one.name)} has a binary_data_size of {brief(size)}, "
                f"and {len(rest)} bytes are left",
                "send its bytes after the JSON, and set Inference-Header-Content-Length",
            )
        arrays[one.name] = from_bytes(
            one.name, rest[:size], one.shape, DATATYPES[one.datatype], call
        )
        rest = rest[size:]
    if rest:
        raise InvalidTensor(f"{len(rest)} bytes follow the last input", "correct binary_data_size")
    return arrays


def lay_out(
    request: InferRequest, fields: dict[str, Any], outputs: Mapping[str, Array], call: Call
) -> dict[str, Any]:
    """Give the reply's text with arrays in it, as `encode` takes it, and the raw tensors."""
    default = request.parameters.get("binary_data_output")
    wishes = {one.name: one.parameters.get("binary_data", default) for one in request.outputs}
    parts: list[Any] = [bytearray(orjson.dumps(fields)[:-1] + b',"outputs":[')]
    raw = []
    for position, (name, y) in enumerate(outputs.items()):
        described = orjson.dumps({"name": name, "datatype": datatype(y.dtype), "shape": y.shape})
        parts[-1] += b"," * bool(position) + described[:-1]
        if wishes.get(name, default):
            parts[-1] += b',"parameters":{"binary_data_size":%d}}' % y.nbytes
            raw.append(y)
        elif y.dtype == BOOL:  # Here they are true and false, which the usual writer does not do.
            parts[-1] += b',"data":%b}' % orjson.dumps(y.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
            call.is_repeatable = False
        else:
            parts[-1] += b',"data":['
            parts += y, bytearray(b"]}")
    parts[-1] += b"]}"
    return {LAID_OUT: parts, "raw": raw, "id": request.id}


@functools.lru_cache(64)
def _coding(accepted: bytes) -> bytes | None:
    weights = {name: float(weight or 1) for name, weight in _CODING.findall(accepted.lower())}
    return max(filter(weights.get, weights), key=weights.__getitem__, default=None)


def _json_length(headers: Mapping[bytes, bytes]) -> int | None:
    """Where raw tensors follow the JSON, give the place at which they start."""
    text = headers.get(LENGTH_HEADER, b"")
    return int(text) if text.isdigit() else None


class InferRoute(Route):
    def outliner(self, runtime: Runtime, headers: Mapping[bytes, bytes]) -> Outliner:
        length = _json_length(headers) or 0

        def of_raw(body: bytes) -> tuple[Hashable, Any]:
            text, request_id = without_id(body[:length])
            return (text, len(body)), (request_id,)

        def of_json(body: bytes) -> tuple[Hashable, Any]:
            outline, scanned = runtime.decoder.outline(body)
            if outline is None:
                return None, scanned
            envelope, request_id = without_id(scanned[0])
            return (envelope, scanned[2]), (*scanned, request_id)

        return of_raw if LENGTH_HEADER in headers else of_json

    def decode(
        self, call: Call, body: bytes, scanned: Any, headers: Mapping[bytes, bytes]
    ) -> tuple[Any, Numbers]:
        if (text := headers.get(LENGTH_HEADER)) is not None:
            size, length = len(body) - len(PADDING), _json_length(headers)
            if length is None or length > size:
                raise BadRequest(
                    f"Inference-Header-Content-Length is {brief(text.decode('latin-1'))}, "
                    f"and the body has {size} bytes",
                    "give the length of the JSON part, before any compression",
                )
            call.attached = memoryview(body)[length:size]
            if length == 0:
                return BARE, call.numbers
            body, scanned = body[:length] + PADDING, None
        return super().decode(call, body, scanned, headers)

    def encode(
        self, content: dict[str, Any], request: Any, call: Call, headers: Mapping[bytes, bytes]
    ) -> Reply:
        body = encode(content, False, call.runtime.codec, call.reserve)
        extra: Headers = JSON_HEADERS
        if raw := content["raw"]:
            extra = raw_headers(len(body))
            call.reserve(3 * sum(y.nbytes for y in raw))
            body = b"".join([body, *(y.ravel().view(UINT8).data for y in raw)])
        if coding := _coding(headers.get(b"accept-encoding", b"")):
            call.is_repeatable = False
            call.expect(len(body) / _COMPRESSED_BYTES_PER_SECOND)
            body, extra = _COMPRESSORS[coding](body), (*extra, (b"content-encoding", coding))
        return Reply(200, body, extra)

    def transcript(
        self, content: dict[str, Any], request: Any, call: Call, scanned: Any, run: Run
    ) -> Transcript:
        kind = RawTranscript if len(scanned) == 1 else TextTranscript
        return kind(run, call, content, scanned)
