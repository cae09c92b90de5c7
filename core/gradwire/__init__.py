"""Tensor ops, derivatives and a compiler, on NumPy arrays.

import gradwire as gw

slope = gw.jit(gw.grad(lambda w, x: gw.sum(gw.dense(x, w, activation="relu"))))
"""

from typing import TYPE_CHECKING, Any

from gradwire.errors import GradwireError as GradwireError

if TYPE_CHECKING:
    from gradwire.cpu.team import use_cores as use_cores
    from gradwire.library import jit as jit


def __getattr__(name: str) -> Any:
    """Load the ops at first use, so that a process which only reads the limits needs no NumPy."""
    from gradwire.library import PUBLIC

    globals().update(PUBLIC, __all__=["GradwireError", *PUBLIC])
    if name not in globals():
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
