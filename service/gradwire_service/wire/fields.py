"""The parts that many requests and replies share."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from gradwire.errors import brief
from gradwire_service.wire.tensors import WireTensor, wire_tensor

DTypeName: TypeAlias = Literal[
    "bool", "int32", "int64", "uint8", "float16", "float32", "float64", "complex64", "complex128"
]
Encoding: TypeAlias = Annotated[
    Literal["json", "b64"], Field(description="How the reply's tensors hold their numbers.")
]
_DOUBLE = {"type": "number", "format": "double"}
NUMBER_OR_NAME = {"anyOf": [_DOUBLE, {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]}]}


def _whole(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


Integer: TypeAlias = Annotated[
    int,
    BeforeValidator(_whole),
    Field(ge=-(2**63), lt=2**63),
    WithJsonSchema({"type": "integer", "format": "int64"}),
]
Number: TypeAlias = Annotated[
    float,
    BeforeValidator(lambda value: float(value) if isinstance(value, Decimal) else value),
    Field(allow_inf_nan=False, json_schema_extra={"format": "double"}),
]
NumberOrName: TypeAlias = Annotated[float | str, WithJsonSchema(NUMBER_OR_NAME)]


def is_text(name: str) -> bool:
    return 0 < len(name) <= 256 and name.isprintable() and name != "__metadata__"


def _text(name: str) -> str:
    if not is_text(name):
        raise ValueError("this cannot be a name. Fix: use from 1 to 256 printable characters")
    return name


_NAME = re.compile(r"\w[\w.-]{0,127}")


def _name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{brief(name)} cannot be a name. "
            "Fix: use up to 128 letters, digits, _, . and -, and start with neither of the last two"
        )
    return name


Text: TypeAlias = Annotated[str, AfterValidator(_text)]  # A stored tensor's or metric's name.
Name: TypeAlias = Annotated[str, AfterValidator(_name)]  # What a path may hold.
_VERSION = Field(description="A version's number, or an alias; by default, `default`.")
VersionField: TypeAlias = Annotated[Integer | Name | None, _VERSION]
VersionQuery: TypeAlias = Annotated[Name | None, _VERSION]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_left_out(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        optional = {name for name, field in cls.model_fields.items() if not field.is_required()}
        return {
            name: value
            for name, value in fields.items()
            if value is not None or name not in optional
        }


class Tensor(BaseModel):
    """Row-major numbers, in `data` or as little-endian bytes in `b64`.

    Requests may also nest `data` and leave out `shape`, or give a bare list or number.
    """

    dtype: DTypeName = "float32"
    shape: list[Integer]
    data: list[NumberOrName] = Field(
        default_factory=list, description="Complex parts are interleaved."
    )
    b64: str = Field(default_factory=str)


def tensor_field(value: Any, info: ValidationInfo) -> WireTensor:
    tensor = wire_tensor(value)
    if info.context is not None:
        info.context.append(tensor)  # The decoder checks that every span has found its tensor.
    return tensor


TensorField: TypeAlias = Annotated[
    WireTensor, PlainValidator(tensor_field, json_schema_input_type=Tensor)
]


def _records_field(value: Any, info: ValidationInfo) -> WireTensor:
    return tensor_field({"data": value}, info)


# Records are cut out of the body as a tensor's numbers are, so the envelope stays the same.
RecordsField: TypeAlias = Annotated[
    WireTensor, PlainValidator(_records_field, json_schema_input_type=list[dict[str, Any]])
]


class Prediction(BaseModel):
    value: Any = Field(description="The likeliest class, or the number.")
    probabilities: dict[str, Number] = Field({}, description="By class.")
    sensitivities: dict[str, Number] = Field(
        {}, description="By numeric column: the slope of `value`, or of its probability."
    )


class ProblemDetails(BaseModel):
    """An error, as RFC 9457 lays it out."""

    type: str
    title: str
    status: int
    detail: str = Field(description="What was found, what was expected, and the fix.")
    code: str
    line: int | None = Field(None, description="The program's line at fault, from 1.")
