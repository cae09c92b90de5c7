"""A model with its numbers, and how a new one gets them."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from gradwire.dtypes import FLOAT32, Array, DType, Shape, as_dtype, is_inexact
from gradwire.errors import ArgumentError, DTypeError, ShapeError, brief, suggest
from gradwire.graph import Spec
from gradwire.limits import Limits
from gradwire.models.definition import Definition, Input, converted
from gradwire.planning.weights import Weights
from gradwire.programs.syntax import parse

Initialiser: TypeAlias = Literal[
    "zeros", "ones", "normal", "uniform",
    "glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "lecun_normal", "lecun_uniform",
]  # fmt: skip


@dataclass(frozen=True)
class Initial:
    """A parameter to be drawn. `scale` multiplies what `init` gives."""

    shape: Shape
    init: Initialiser
    dtype: DType = FLOAT32
    scale: float = 1.0

    def draw(self, rng: np.random.Generator) -> Array:
        if self.init in ("zeros", "ones"):
            return np.full(self.shape, self.scale * (self.init == "ones"), self.dtype)
        rule, _, distribution = self.init.rpartition("_")
        # A matrix is [in, out], as `dense` takes it. With more axes it is [out, in, ...], as a
        # convolution's kernel is.
        sizes = [*self.shape, 1, 1] if len(self.shape) < 2 else list(self.shape)
        fan_in, fan_out = (
            sizes[:2] if len(self.shape) <= 2 else [n * math.prod(sizes[2:]) for n in sizes[1::-1]]
        )
        fan = {"glorot": (fan_in + fan_out) / 2, "he": fan_in / 2, "lecun": fan_in}.get(rule)
        spread = (
            1.0 if fan is None else ((1 if distribution == "normal" else 3) / (fan or 1)) ** 0.5
        )
        values = (
            rng.standard_normal(self.shape)
            if distribution == "normal"
            else rng.uniform(-1, 1, self.shape)
        )
        values *= spread * self.scale
        return np.asarray(values, self.dtype)


@dataclass(frozen=True)
class OptimizerState:
    options: Mapping[str, Any]  # Those last used, with the optimiser's `type`.
    steps: Mapping[str, int]  # By parameter, since one may have been frozen for a time.
    slots: Mapping[str, Mapping[str, Array]]  # By the slot's name, then the parameter's.


@dataclass(frozen=True, eq=False)
class Model:
    definition: Definition
    tensors: Mapping[str, Array] = field(repr=False)  # The parameters and the constants.
    optimizer: OptimizerState | None = field(default=None, repr=False)

    @property
    def parameters(self) -> dict[str, Array]:
        return {name: self.tensors[name] for name in self.definition.parameters}

    @functools.cached_property
    def weights(self) -> Weights:
        return Weights([self.tensors[name] for name in self.definition.weights])

    @functools.cached_property
    def itineraries(self) -> dict[Any, Any]:
        """What `predict` has worked out for recent calls."""
        return {}

    def with_parameters(self, arrays: Mapping[str, Array]) -> "Model":
        """Replace every parameter. The optimiser's state was for the old ones, and is dropped."""
        specs, tensors = self.definition.parameters, dict(self.tensors)
        for name in arrays.keys() - specs.keys():
            raise ArgumentError(f"the model has no parameter {brief(name)}", suggest(name, specs))
        for name, (shape, dtype) in specs.items():
            if name not in arrays:
                raise ArgumentError(f"the parameter {brief(name)} is missing", "give every one")
            if arrays[name].shape != shape:
                raise ShapeError(
                    f"the parameter {brief(name)} has shape {list(arrays[name].shape)}, "
                    f"not {list(shape)}",
                    "give it the model's shape; a dense layer's weights are [in, out]",
                )
            tensors[name] = converted(name, arrays[name], dtype)
        return replace(self, tensors=tensors, optimizer=None)


def _on_top_of(base: Definition, new: Definition) -> Definition:
    taken = {*base.inputs, *base.weights, *(base.identifiers[name] for name in base.outputs)}
    taken.update(base.identifiers.values())
    # An input may be declared again, if nothing about it changes.
    added = [name for name, x in new.inputs.items() if base.inputs.get(name) != x]
    for name in taken.intersection([*added, *new.weights]):
        raise ArgumentError(f"the model to build on already has {brief(name)}", "use another name")
    return replace(
        new,
        inputs={**base.inputs, **new.inputs},
        parameters={**base.parameters, **new.parameters},
        constants={**base.constants, **new.constants},
        network=base.network,
        earlier=base.programs,
    )


def create_model(
    program: str,
    inputs: Mapping[str, Input],
    parameters: Mapping[str, Initial | Array],
    constants: Mapping[str, Array] | None = None,
    outputs: list[str] | None = None,
    loss: str | None = None,
    metrics: Mapping[str, str] | None = None,
    seed: int = 0,
    limits: Limits | None = None,
    base: Model | None = None,
) -> Model:
    """The program may read the names of `base`, whose inputs and weights the new model has too."""
    limits, constants = limits or Limits(), constants or {}

    def specs(tensors: Mapping[str, Initial | Array]) -> dict[str, Spec]:
        return {name: Spec(tuple(x.shape), as_dtype(x.dtype)) for name, x in tensors.items()}

    inputs = {name: Input(tuple(shape), as_dtype(dtype)) for name, (shape, dtype) in inputs.items()}
    definition = Definition(
        program, inputs, specs(parameters), specs(constants), {}, loss, metrics or {}
    )
    if base:
        definition = _on_top_of(base.definition, definition)
    definition.check_sizes(limits)
    for name, x in parameters.items():
        if isinstance(x, Initial) and not is_inexact(x.dtype):
            raise DTypeError(
                f"the parameter {brief(name)} is {x.dtype}", "make it a float, or a constant"
            )
    definition = definition.with_outputs(outputs, limits)
    for text in filter(None, [loss, *definition.metrics.values()]):
        parse(text, limits)
    rng = np.random.default_rng(seed)
    drawn = {name: x.draw(rng) if isinstance(x, Initial) else x for name, x in parameters.items()}
    return Model(definition, {**(base.tensors if base else {}), **drawn, **constants})
