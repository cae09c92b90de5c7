"""Checks the arguments that callers give an op or a transform, by its annotations."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import numpy as np

from gradwire.dtypes import DTYPES, DType, as_dtype
from gradwire.errors import ArgumentError, brief, suggest
from gradwire.graph import Tensor, current_trace
from gradwire.limits import HIGHEST_RANK
from gradwire.primitives.operands import Axes, Operand, as_tensor


class ValueNeeded(ArgumentError):
    """A size was given as an integer scalar tensor, whose value tracing does not know."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(
            "a size or an axis cannot be computed from tensors",
            "give a whole number, or in a program the name of an integer scalar input",
        )
        self.tensor = tensor


class _Unexpected(ArgumentError):
    """A value of the wrong kind. `checked` adds which argument it was given for."""


def _refuse(value: object, wanted: str) -> NoReturn:
    raise _Unexpected(f"got {'a function' if callable(value) else brief(value)}", f"give {wanted}")


def _integer(value: Any) -> int:
    if isinstance(value, Tensor) and not value.shape and value.dtype.kind in "iu":
        known = current_trace().values
        if value not in known:
            raise ValueNeeded(value)
        return known[value]
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        _refuse(value, "a whole number")
    return int(value) if abs(int(value)) < 2**63 else _refuse(value, "a smaller number")


def _integers(value: Any) -> int | tuple[int, ...]:
    if not isinstance(value, list | tuple):
        return _integer(value)
    if len(value) > HIGHEST_RANK:
        _refuse(value, f"{HIGHEST_RANK} numbers at most")
    return tuple(map(_integer, value))


def _number(value: Any) -> float:
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    return float(value) if isinstance(value, float | np.number) else _refuse(value, "a number")


def _operand(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return as_tensor(value)  # type: ignore[arg-type]
    if isinstance(value, list | tuple):
        current_trace().charge_step(as_tensor(value).size)
    elif not isinstance(value, Tensor | int | float | complex):
        _refuse(value, "a tensor, a number or a list of numbers")
    return value


def checked_tensor(value: Any) -> Tensor:
    return as_tensor(_operand(value))


def _instance(kinds: Any, wanted: str) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, kinds) else _refuse(value, wanted)


def _list_of(check: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def check_each(value: Any) -> list[Any]:
        if not isinstance(value, list | tuple) or not value:
            _refuse(value, "a list that is not empty")
        current_trace().charge_step(len(value))
        return [check(item) for item in value]

    return check_each


def _or_none(check: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else check(value)


def _dtype(value: Any) -> DType:
    if isinstance(value, np.dtype | type):
        return as_dtype(np.dtype(value))
    return as_dtype(_instance(str, f"one of {', '.join(DTYPES)}, in quotes")(value))


_CHECKS: dict[Any, Callable[[Any], Any]] = {
    Tensor: checked_tensor,
    Operand: _operand,
    Operand | None: _or_none(_operand),
    Sequence[Operand]: _list_of(_operand),
    int: _integer,
    int | None: _or_none(_integer),
    int | Sequence[int]: _integers,
    Axes: _or_none(_integers),
    Sequence[int] | None: _or_none(
        lambda value: _integers(_instance(list | tuple, "a list")(value))
    ),
    float: _number,
    bool: lambda value: bool(_instance(bool | np.bool_, "True or False")(value)),
    bool | int: lambda value: bool(_instance(int | np.bool_, "True or False")(value)),
    str: _instance(str, "text in quotes"),
    DType: _dtype,
}


def _check_for(annotation: Any) -> Callable[[Any], Any]:
    if typing.get_origin(annotation) is Literal:
        choices = typing.get_args(annotation)
        wanted = " or ".join(map(repr, choices))
        return lambda x: x if isinstance(x, str) and x in choices else _refuse(x, wanted)
    return _CHECKS.get(annotation, lambda value: value)


def signature_text(function: Callable[..., Any]) -> str:
    def shown(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        return parameter.replace(
            annotation=parameter.empty,
            default=default.name if isinstance(default, np.dtype) else default,
        )

    parameters = inspect.signature(function).parameters.values()
    return f"{function.__name__}({', '.join(str(shown(one)) for one in parameters)})"


@functools.cache
def checked(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that it gets only arguments of the kinds that it declares."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    checks = {name: _check_for(parameter.annotation) for name, parameter in parameters.items()}

    def call(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() - parameters.keys():
            raise ArgumentError(f"has no argument {brief(name)}", suggest(name, parameters))
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(str(error), f"call it as {signature_text(function)}") from None
        for name, value in bound.arguments.items():
            many = parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            try:
                bound.arguments[name] = (
                    tuple(map(checks[name], value)) if many else checks[name](value)
                )
            except _Unexpected as error:
                error.problem += f" for {name}"
                raise
        return function(*bound.args, **bound.kwargs)

    return call
