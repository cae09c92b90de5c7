"""Tensor ops, derivatives and a compiler, on NumPy arrays.

import gradwire as gw

slope = gw.jit(gw.grad(lambda w, x: gw.sum(gw.dense(x, w, activation="relu"))))
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradwire import ops as _ops  # noqa: F401  (fills the registry)
from gradwire.errors import GradwireError
from gradwire.library import jit, public_op, public_transform
from gradwire.registry import OPS
from gradwire.transforms.functions import TRANSFORMS

_FUNCTIONS = {
    **{name: public_op(function) for name, function in OPS.items()},
    **{name: public_transform(function) for name, function in TRANSFORMS.items()},
}
globals().update(_FUNCTIONS)
__all__ = ["GradwireError", "jit"]
__all__ += list(_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
