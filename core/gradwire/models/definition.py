"""All of a model but its numbers. Versions that share a definition share their plans."""

import contextlib
import functools
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gradwire.dtypes import DTYPES, Array, DType, Shape
from gradwire.errors import ArgumentError, DTypeError, LimitError, ShapeError, brief, suggest
from gradwire.graph import Spec, Tensor, tracing, variable
from gradwire.limits import Limits
from gradwire.networks import Network
from gradwire.programs.analysis import BATCH, at_trial_batches
from gradwire.programs.reader import Program

# The trial sizes are too large for a model with a table of positions, so its inner sizes shrink.
_INNER_DIVISORS = (45, 630)


class Input(NamedTuple):
    """A size that is free is -1, or a name that must stand for one size throughout."""

    shape: tuple[int | str, ...]
    dtype: DType

    @property
    def has_rows(self) -> bool:
        return bool(self.shape) and is_free(self.shape[0])


def is_free(size: int | str) -> bool:
    return isinstance(size, str) or size == BATCH


def _described(specs: Mapping[str, Input | Spec]) -> dict[str, Any]:
    return {name: {"dtype": x.dtype.name, "shape": list(x.shape)} for name, x in specs.items()}


def _specs(described: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    return {name: kind(tuple(x["shape"]), DTYPES[x["dtype"]]) for name, x in described.items()}


@dataclass(frozen=True, eq=False)
class Definition:
    program: str
    inputs: Mapping[str, Input]
    parameters: Mapping[str, Spec]
    constants: Mapping[str, Spec] = field(default_factory=dict)
    outputs: Mapping[str, Input] = field(default_factory=dict)  # See `with_outputs`.
    loss: str | None = None
    metrics: Mapping[str, str] = field(default_factory=dict)
    table: Mapping[str, Any] | None = None  # JSON that says how columns become the inputs.
    # What comes before `program`: an imported network, then the programs that this one builds on.
    network: Network | None = None
    earlier: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        tensors = ("inputs", "parameters", "constants", "outputs")
        described = {kind: _described(getattr(self, kind)) for kind in tensors}
        return {
            "program": self.program,
            **described,
            "loss": self.loss,
            "metrics": dict(self.metrics),
            **({"table": self.table} if self.table else {}),
            **({"network": self.network.to_json()} if self.network else {}),
            **({"earlier": list(self.earlier)} if self.earlier else {}),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Definition":
        kinds = {"inputs": Input, "parameters": Spec, "constants": Spec, "outputs": Input}
        specs = {name: _specs(saved[name], kind) for name, kind in kinds.items()}
        network = Network.from_json(saved["network"]) if "network" in saved else None
        return cls(**{**saved, **specs, "network": network})

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_json()).encode()).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definition) and self.digest == other.digest

    @functools.cached_property
    def weights(self) -> dict[str, Spec]:
        """In the order that plans take them."""
        return {**self.parameters, **self.constants}

    @property
    def programs(self) -> list[str]:
        return [*self.earlier, *([self.program] if self.program or not self.network else [])]

    @functools.cached_property
    def sizing_inputs(self) -> frozenset[str]:
        """The inputs whose values decide a shape, so that each value needs its own plan."""
        return self.network.sizing_inputs.intersection(self.inputs) if self.network else frozenset()

    @property
    def identifiers(self) -> dict[str, str]:
        """How a program spells each input, output and weight."""
        spelt = self.network.identifiers if self.network else {}
        return {
            name: spelt.get(name, name) for name in (*self.inputs, *self.outputs, *self.weights)
        }

    def check_sizes(self, limits: Limits) -> None:
        for name, (shape, _) in {**self.inputs, **self.weights}.items():
            limits.check("max_rank", f"the rank of {brief(name)} is", len(shape), "merge some axes")
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.weights.values())
        limits.check("max_memory_bytes", "the weights' bytes are", size, "make the model smaller")

    def read(self, tensors: Mapping[str, Tensor], limits: Limits) -> Program:
        """Trace the model on a tensor for each input and weight."""
        imported = self.network.trace(tensors) if self.network else {}
        return self.read_programs({**imported, **tensors}, limits)

    def read_programs(self, values: Mapping[str, Any], limits: Limits) -> Program:
        """`values` holds all that the network made too, under the network's own names."""
        spelt = self.network.identifiers if self.network else {}
        aliases = {text: values[name] for name, text in spelt.items()}
        program = Program({**aliases, **values}, limits)
        for text in self.programs:
            program.read(text)
        return program

    def with_outputs(self, names: list[str] | None, limits: Limits) -> "Definition":
        """Check the model by tracing it, and note its outputs: by default, its last line's."""
        for name in (self.inputs.keys() & self.weights.keys()) | (
            self.parameters.keys() & self.constants.keys()
        ):
            raise ArgumentError(f"{brief(name)} is declared twice", "rename one of them")

        leading = {x.shape[0] for x in self.inputs.values() if x.has_rows} - {BATCH}

        def outputs_at(divisor: int, size: int) -> dict[str, Spec]:
            def tried(axis: int, n: int | str) -> int:
                return (
                    (size // divisor if axis and n not in leading else size)
                    if is_free(n)
                    else int(n)
                )

            specs = {
                name: Spec(tuple(tried(*pair) for pair in enumerate(shape)), dtype)
                for name, (shape, dtype) in self.inputs.items()
            }
            with tracing(limits):
                program = self.read(
                    {name: variable(x) for name, x in (specs | self.weights).items()}, limits
                )
                return {name: program.tensor(name).spec for name in names or program.last_names}

        def traced(divisor: int) -> Definition:
            found = at_trial_batches(functools.partial(outputs_at, divisor))
            return replace(self, outputs={name: Input(*spec) for name, spec in found.items()})

        try:
            return traced(1)
        except (ShapeError, LimitError):
            for divisor in _INNER_DIVISORS if self.network else ():
                with contextlib.suppress(ShapeError, LimitError):
                    return traced(divisor)
            if self.network:  # At these sizes the fault is more likely the program's own.
                traced(_INNER_DIVISORS[0])
            raise

    def check_inputs(self, specs: Mapping[str, Shape]) -> None:
        """Check the shapes given for the inputs, all of which must be among them."""
        sizes: dict[str, tuple[int, str]] = {}
        for name, declared in self.inputs.items():
            if name not in specs:
                unknown = [other for other in specs if other not in self.inputs]
                fix = f"rename {brief(unknown[0])}, or add it" if unknown else "add it"
                raise ArgumentError(f"the model's input {brief(name)} is missing", fix)
            shape = specs[name]
            if len(shape) != len(declared.shape) or any(
                size != wanted and not is_free(wanted)
                for size, wanted in zip(shape, declared.shape, strict=True)
            ):
                lacks_rows = declared.has_rows and len(shape) + 1 == len(declared.shape)
                raise ShapeError(
                    f"the input {brief(name)} has shape {list(shape)}, "
                    f"but the model takes {list(declared.shape)}",
                    "wrap a single row in a list" if lacks_rows else "send that shape",
                )
            for size, label in zip(shape, declared.shape, strict=True):
                if isinstance(label, str) and sizes.setdefault(label, (size, name))[0] != size:
                    first, owner = sizes[label]
                    raise ShapeError(
                        f"the size {brief(label)} is {first} in {brief(owner)} "
                        f"and {size} in {brief(name)}",
                        "make them equal",
                    )

    def conformed(self, name: str, array: Array) -> Array:
        """Give an input its declared dtype, where that loses nothing but a float's last digits."""
        if name not in self.inputs:
            raise ArgumentError(f"the model has no input {brief(name)}", suggest(name, self.inputs))
        return converted(name, array, self.inputs[name].dtype)


def converted(name: str, array: Array, dtype: DType) -> Array:
    if array.dtype == dtype:
        return array
    if array.dtype.kind != "c" or dtype.kind == "c":
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
        lost = np.isinf(result) & ~np.isinf(array) if dtype.kind in "fc" else result != array
        if not lost.any():
            return result
    raise DTypeError(
        f"{brief(name)} is {array.dtype}, with values that the model's {dtype} cannot hold",
        f"send {dtype}",
    )
