"""From a body to a checked request, and from its tensors to arrays."""

import binascii
import itertools
import math
import re
import struct
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import orjson
import pybase64
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gradwire.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT8,
    Array,
    DType,
    Shape,
    real_dtype,
)
from gradwire.errors import GradwireError, LimitError, brief, suggest
from gradwire.planning.cache import Cache
from gradwire_service.problems import InvalidField, InvalidTensor, NotJson
from gradwire_service.settings import Settings
from gradwire_service.wire import plain
from gradwire_service.wire.encode import Reserve
from gradwire_service.wire.native import Codec
from gradwire_service.wire.scanner import PADDING, SHAPE_WORDS, TEXT
from gradwire_service.wire.tensors import Span, WireTensor

Request = TypeVar("Request", bound=BaseModel)
# `read(body, spans, number, buffer)` tells whether that span filled the buffer.
Reader: TypeAlias = Callable[[bytes, bytes, int, Array], int]
_SPAN, _SHAPE = struct.Struct("2q"), struct.Struct(f"{SHAPE_WORDS}q")
_UNION_TAG = re.compile(
    r"(function-|constrained-|list\[)"
)  # pydantic's names for a union's members.
_CACHED_ENVELOPE_BYTES = 2 << 20


def field_problem(error: ErrorDetails, known: Iterable[str] = ()) -> InvalidField:
    place = ".".join(str(part)[:60] for part in error["loc"] if not _UNION_TAG.match(str(part)))
    if not place:
        problem = error["msg"].removeprefix("Value error, ")
        return InvalidField(
            "the body is not a JSON object" if error["type"] == "model_type" else problem
        )
    if error["type"] == "extra_forbidden":
        fix = suggest(place, known) if len(error["loc"]) == 1 else "leave it out"
        return InvalidField(f"there is no field {brief(place)}", fix)
    if error["type"] == "missing":
        return InvalidField(f"the field {brief(place)} is missing", "add it")
    if error["type"] == "value_error":
        return InvalidField(f"{place}: {error['msg'].removeprefix('Value error, ')}")
    found = (
        "a long list or object"
        if isinstance(error["input"], list | dict)
        else brief(error["input"])
    )
    return InvalidField(
        f"the field {brief(place)} is {found}", error["msg"].replace("Input", "it", 1)
    )


class Numbers:
    """Reads the tensors of one body."""

    def __init__(
        self,
        decoder: "Decoder",
        body: bytes = b"",
        spans: bytes = b"",
        shapes: bytes = b"",
        reserve: Reserve = lambda size: None,
    ) -> None:
        self._decoder, self._codec, self._limits = decoder, decoder.codec, decoder.settings.limits
        self._body, self._spans, self._shapes, self._reserve = body, spans, shapes, reserve
        self.arrays: dict[WireTensor, Array] = {}
        self._defaults: dict[WireTensor, DType | None] = {}
        self._direct: dict[int, tuple[Reader, Array]] = {}  # What native code alone filled.
        self._held_bytes = 0

    def reader(self, tensor: WireTensor, array: Array) -> tuple[Reader, Array]:
        """Give what reads this tensor from other bodies, and the view of `array` for it to fill."""
        if found := self._direct.get(tensor.content.number):
            read, like = found
            return read, array.reshape(-1).view(like.dtype).reshape(like.shape)
        if tensor.is_b64 and array.dtype != BOOL:
            return _read_base64, array.reshape(-1).view(UINT8)
        decoder, shapes, default = self._decoder, self._shapes, self._defaults[tensor]
        spec = array.shape, array.dtype

        def read_any(body: bytes, spans: bytes, number: int, buffer: Array) -> bool:
            try:
                found = Numbers(decoder, body, spans, shapes).read("", tensor, default)
            except GradwireError:
                return False
            if is_alike := (found.shape, found.dtype) == spec:
                buffer[...] = found.reshape(-1)
            return is_alike

        return read_any, array.reshape(-1)

    def read(self, name: str, tensor: WireTensor, default: DType | None = None) -> Array:
        """`default` is for a tensor that names no dtype."""
        array = self.arrays.get(tensor)
        if array is None:
            try:
                array = self.arrays[tensor] = self._read(tensor, tensor.dtype or default)
                self._defaults[tensor], self._held_bytes = default, self._held_bytes + array.nbytes
            except (InvalidTensor, LimitError) as error:
                error.problem = f"tensor {brief(name)}: {error.problem}"
                raise
        return array

    def read_json(self, piece: WireTensor) -> Any:
        """Give a piece that is not a tensor, such as records."""
        if type(piece.content) is not Span:
            return piece.content
        start, end, *_ = _SPAN.unpack_from(self._spans, piece.content.number * _SPAN.size)
        self._reserve(16 * (end - start))
        try:
            return orjson.loads(memoryview(self._body)[start:end])
        except orjson.JSONDecodeError:
            return plain.parse_json(self._body[start:end], start=start)

    def _read(self, tensor: WireTensor, dtype: DType | None) -> Array:
        content, numbers = tensor.content, None
        if type(content) is Span:
            number = content.number
            start, end = _SPAN.unpack_from(self._spans, number * _SPAN.size)
            rank, *sizes = _SHAPE.unpack_from(self._shapes, number * _SHAPE.size)
            self._reserve(
                self._held_bytes
                + (end - start if rank == TEXT else 12 * min(math.prod(sizes[:rank]), end - start))
            )
            if tensor.is_b64 and rank == TEXT:
                numbers = _from_base64(
                    memoryview(self._body)[start + 1 : end - 1], dtype or FLOAT32
                )
            elif not tensor.is_b64 and rank > 0 and math.prod(sizes[:rank]) < end - start:
                numbers = self._read_natively(number, sizes[:rank], real_dtype(dtype or FLOAT32))
            if numbers is None:
                self._reserve(self._held_bytes + plain.memory_for(text := self._body[start:end]))
                content = plain.parse_json(text, start=start)
        if numbers is None and tensor.is_b64:
            numbers = _from_base64(content, dtype or FLOAT32) if isinstance(content, str) else None
            if numbers is None:
                raise InvalidTensor(
                    '"b64" is not base64 text', "encode the little-endian bytes, with padding"
                )
        if numbers is None:
            items, shape = plain.flatten(content)
            self._check_rank(shape)
            if dtype is None and items and all(type(item) is bool for item in items):
                dtype = BOOL
            numbers = plain.convert(
                items, shape, real_dtype(dtype or FLOAT32), dtype is not None
            ).reshape(shape)
        if tensor.shape is None and (dtype is None or dtype.kind != "c"):
            self._check_rank(numbers.shape)
            return numbers
        return self._shaped(numbers, tensor.shape, dtype or FLOAT32)

    def _check_rank(self, shape: Shape) -> None:
        self._limits.check("max_rank", "its rank is", len(shape), "merge some axes")

    def _read_natively(self, number: int, shape: list[int], dtype: DType) -> Array | None:
        if dtype is FLOAT32:
            read, kind = self._codec.read_float32, FLOAT32
        elif dtype.kind == "f":
            read, kind = self._codec.read_float64, FLOAT64
        else:
            read, kind = self._codec.read_int64, INT64
        wide = np.empty(shape, kind)
        if not read(self._body, self._spans, number, wide):
            return None
        if dtype is kind:
            self._direct[number] = read, wide
            return wide
        with np.errstate(over="ignore"):
            array = wide.astype(dtype)
        changed = array != wide
        if (
            dtype == FLOAT16
        ):  # Only an overflow, or a number halfway between two, needs a second look.
            changed &= np.isinf(array) | (wide.view(INT64) << 23 == 0)
        return None if changed.any() else array

    def _shaped(self, numbers: Array, shape: Shape | None, dtype: DType) -> Array:
        parts = 2 if dtype.kind == "c" else 1
        if shape is None:  # Complex parts are interleaved along the last axis.
            shape = (*numbers.shape[:-1], numbers.shape[-1] // 2) if numbers.shape else ()
        self._check_rank(shape)
        if numbers.size != math.prod(shape) * parts:
            note = ", a real and an imaginary part for each element" if parts == 2 else ""
            raise InvalidTensor(
                f"it has {numbers.size} numbers, "
                f"but the shape {list(shape)} needs {math.prod(shape) * parts}{note}",
                "correct the shape or the data",
            )
        if numbers.ndim > 1 and parts == 1 and numbers.shape != shape and numbers.size:
            raise InvalidTensor(
                f"its data is nested as {list(numbers.shape)}, but its shape is {list(shape)}",
                "make them agree, or send the data flat",
            )
        if math.prod(filter(None, shape)) >= 1 << 58:
            raise LimitError(
                f"the shape {list(shape)} has sizes too large to index", "use smaller ones"
            )
        return (numbers.reshape(-1).view(dtype) if parts == 2 else numbers).reshape(shape)


def _read_base64(body: bytes, spans: bytes, number: int, buffer: Array) -> bool:
    start, end = _SPAN.unpack_from(spans, number * _SPAN.size)
    try:
        buffer.data[:] = pybase64.b64decode(memoryview(body)[start + 1 : end - 1], validate=True)
    except ValueError:  # Not base64, or padded to another length.
        return False
    return True


def _from_base64(text: str | memoryview, dtype: DType) -> Array | None:
    try:
        content = pybase64.b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        return None
    if len(content) % dtype.itemsize:
        raise InvalidTensor(
            f"its {len(content)} bytes are not a whole number of {dtype} elements",
            f"send {dtype.itemsize} bytes for each, or name the right dtype",
        )
    if dtype == BOOL and (wrong := np.flatnonzero(np.frombuffer(content, np.uint8) > 1)).size:
        raise InvalidTensor(
            f"position {wrong[0]} is the byte {content[wrong[0]]}", "send 0 or 1 for a bool"
        )
    return np.frombuffer(content, real_dtype(dtype))


class Decoder:
    def __init__(self, settings: Settings, codec: Codec) -> None:
        self.settings, self.codec = settings, codec
        # Callers repeat a request with new numbers, so its envelope is checked only once.
        self._requests = Cache[Any](_CACHED_ENVELOPE_BYTES)

    def outline(self, body: bytes) -> tuple[Hashable, Any]:
        """Give all of a body but its numbers, or None, and what `decode` would scan it for."""
        scanned = self.codec.scan(body, self.settings.max_json_depth)
        return scanned[::2] if type(scanned) is tuple else None, scanned

    def decode(
        self,
        model: type[Request],
        body: bytes,
        reserve: Reserve = lambda size: None,
        scanned: Any = None,
    ) -> tuple[Request, Numbers]:
        """`body` ends in PADDING."""
        scanned = scanned or self.outline(body)[1]
        if type(scanned) is int:
            raise LimitError(
                f"the JSON is nested past the limit of {self.settings.max_json_depth} levels",
                "flatten it, or raise the setting max_json_depth",
            )
        if scanned is not None:
            envelope, spans, shapes, *_ = scanned
            request = self._requests.get((model, envelope)) or self._check_envelope(model, envelope)
            if request is not None:
                return request, Numbers(self, body, spans, shapes, reserve)
        reserve(plain.memory_for(body))
        return self.decode_plainly(model, body)

    def _check_envelope(self, model: type[Request], envelope: bytes) -> Request | None:
        """Give None if anything is amiss, for the plain decoder to say what."""
        numbers, tensors = itertools.count(), list[WireTensor]()
        try:
            fields = plain.parse_json(envelope, lambda _: Span(next(numbers)))
            request = model.model_validate(fields, context=tensors)
        except (NotJson, ValidationError):
            return None
        if sum(type(tensor.content) is Span for tensor in tensors) != next(numbers):
            return None
        self._requests.put((model, envelope), request, len(envelope) + 1024)
        return request

    def decode_plainly(self, model: type[Request], body: bytes) -> tuple[Request, Numbers]:
        try:
            request = model.model_validate(plain.parse_json(body[: -len(PADDING)]), context=[])
        except ValidationError as error:
            raise field_problem(error.errors()[0], model.model_fields) from None
        return request, Numbers(self)
