"""The table of ops. Programs, the library, operators and the op reference all read it."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}


def op(function: Function) -> Function:
    """Publish a function under its name. Its signature and docstring are its schema."""
    OPS[function.__name__] = function
    return function


def named_op(name: str, doc: str, function: Function) -> Function:
    """Publish a function that a helper has made, for the module that is being imported."""
    function.__module__ = next(
        frame.f_globals["__name__"]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_code.co_name == "<module>"
    )
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return op(function)
