"""Errors that a caller can cause. Each states the problem and, where there is one, the fix."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple


class Origin(NamedTuple):
    """The program line and the op that a node or an error comes from."""

    line: int | None = None
    op: str | None = None


class GradwireError(Exception):
    code = "error"

    def __init__(self, problem: str, fix: str | None = None) -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix
        self.origin = Origin()

    def locate(self, origin: Origin) -> None:
        """Fill in whatever an inner frame has not already said about the place."""
        self.origin = Origin(self.origin.line or origin.line, self.origin.op or origin.op)

    def __str__(self) -> str:
        line, op = self.origin
        place = ", ".join(filter(None, [f"line {line}" if line else None, op]))
        text = f"{place}: {self.problem}." if place else f"{self.problem}."
        return f"{text} Fix: {self.fix}." if self.fix else text


class ProgramError(GradwireError, ValueError):
    code = "invalid_program"


class ArgumentError(GradwireError, TypeError):
    code = "invalid_argument"


class ShapeError(GradwireError, ValueError):
    code = "invalid_shape"


class RowsCrossed(ShapeError):
    """A column of rows has met a row of rows, which pairs every row with every other."""


class DTypeError(GradwireError, TypeError):
    code = "invalid_dtype"


class DerivativeError(GradwireError, ValueError):
    code = "not_differentiable"


class DataError(GradwireError, ValueError):
    """A fault that only the numbers show, such as an index out of range."""

    code = "invalid_data"


class ModelFileError(GradwireError, ValueError):
    """A model that cannot be imported or exported."""

    code = "unsupported_model"


class DivergedError(GradwireError, ArithmeticError):
    code = "diverged"

    def __init__(self, step: int, sign: str) -> None:
        super().__init__(
            f"training diverged at step {step}: {sign}",
            "lower the learning rate, set clip_norm, or look for NaN and huge values in the data",
        )


class LimitError(GradwireError):
    code = "limit_exceeded"


class DeviceError(GradwireError):
    """There is no GPU to be had, or it has failed."""

    code = "device_unavailable"


class StoppedError(GradwireError):
    code = "stopped"

    def __init__(self) -> None:
        super().__init__("the computation was stopped")


def brief(value: object, width: int = 60) -> str:
    """Quote a caller's value without repeating megabytes of it."""
    text = repr(value[: width + 1] if isinstance(value, str) else value)
    return text if len(text) <= width else text[:width] + "..."


def suggest(name: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Word the fix for an unknown name."""
    names = list(known)
    if close := difflib.get_close_matches(name[:60].lower(), names, n=1):
        return f"use {brief(close[0])}, if that is what you meant"
    listed = ", ".join(map(brief, names[:20]))
    return otherwise or (f"use one of {listed}" if names else "leave it out")
