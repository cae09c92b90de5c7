"""Describes the ops from their declarations."""

import inspect
from typing import NamedTuple

from gradwire.ops import FAMILIES
from gradwire.ops.arguments import signature_text
from gradwire.registry import OPS


class Description(NamedTuple):
    name: str
    family: str
    signature: str
    description: str


def describe_ops() -> list[Description]:
    """An op's family is the first line of the docstring of the module that declares it."""
    homes = {
        module.__name__: (module.__doc__ or "").splitlines()[0].rstrip(".") for module in FAMILIES
    }
    return [
        Description(name, family, signature_text(function), inspect.getdoc(function) or "")
        for home, family in homes.items()
        for name, function in OPS.items()
        if function.__module__ == home
    ]
