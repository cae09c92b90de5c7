"""What a caller asks of a program: some outputs, and their gradients by some inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradwire.dtypes import Array, is_inexact
from gradwire.errors import ArgumentError, ShapeError, brief, suggest
from gradwire.graph import Graph, Spec, Tensor, current_trace, variable
from gradwire.limits import Limits
from gradwire.ops.arguments import ValueNeeded
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import full_like
from gradwire.programs.reader import Program
from gradwire.transforms.derivatives import pull_back
from gradwire.transforms.functions import check_differentiable

NamedSpecs = tuple[tuple[str, Spec], ...]


class InputValueNeeded(ArgumentError):
    """The program uses an input as a size, so it can be traced only for a known value of it."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"the shapes depend on the value of the input {brief(name)}",
            "write that number in the program",
        )
        self.name = name


@dataclass(frozen=True)
class Traced:
    """A graph whose outputs are the values of `outputs`, then the gradients by `gradients`."""

    graph: Graph
    outputs: tuple[str, ...]
    gradients: tuple[str, ...]
    fixed: int = 0  # See Plan.
    carried: int = 0
    is_reply: bool = True  # Whether the limit on a reply's size applies.


def specs_of(arrays: Mapping[str, Array]) -> NamedSpecs:
    return tuple([(name, Spec(x.shape, x.dtype)) for name, x in arrays.items()])


def named(
    outputs: Sequence[str], gradients: Sequence[str], results: Sequence[Array]
) -> dict[str, Any]:
    remaining = iter(results)
    return {
        "outputs": dict(zip(outputs, remaining, strict=False)),
        "gradients": dict(zip(gradients, remaining, strict=False)),
    }


@dataclass(frozen=True)
class Computation:
    """Everything that decides a graph, and so the key under which its plan is kept."""

    program: str
    inputs: NamedSpecs
    outputs: tuple[str, ...] | None = None
    wrt: tuple[str, ...] = ()
    cotangents: NamedSpecs | None = None
    values: tuple[tuple[str, int], ...] = field(default=())  # Of the inputs that serve as sizes.

    def read(self, inputs: Mapping[str, Tensor], limits: Limits) -> dict[str, Tensor]:
        """Trace the program on `inputs`, and give the outputs asked for."""
        for name in self.wrt:
            if name not in inputs:
                raise ArgumentError(f"wrt names {brief(name)}, not an input", suggest(name, inputs))
            check_differentiable(inputs[name], f"the input {brief(name)} in wrt")
        current_trace().values.update({inputs[name]: value for name, value in self.values})
        program = Program(inputs, limits)
        try:
            program.read(self.program)
        except ValueNeeded as error:
            for name, x in inputs.items():
                if x is error.tensor:
                    raise InputValueNeeded(name) from None
            raise
        outputs = {
            name: program.tensor(name)
            for name in (program.last_names if self.outputs is None else self.outputs)
        }
        for name, y in outputs.items():
            limits.check("max_rank", f"the rank of {brief(name)} is", y.ndim, "merge some axes")
        return outputs

    def trace(self, limits: Limits) -> Traced:
        """The graph's inputs are `inputs`, then `cotangents`."""
        inputs = {name: variable(spec) for name, spec in self.inputs}
        given = {name: variable(spec) for name, spec in self.cotangents or ()}
        outputs = self.read(inputs, limits)
        pairs = weighted(outputs, None if self.cotangents is None else given)
        wrt = tuple(dict.fromkeys(self.wrt))
        gradients = pull_back(pairs, [inputs[name] for name in wrt])
        graph = Graph([*inputs.values(), *given.values()], [*outputs.values(), *gradients])
        return Traced(graph, tuple(outputs), wrt)


def weighted(
    outputs: Mapping[str, Tensor], cotangents: Mapping[str, Tensor] | None
) -> list[tuple[Tensor, Tensor]]:
    """Pair outputs with their cotangents, which are ones where the caller gives none."""
    if cotangents is None:
        return [(y, full_like(y, 1)) for y in outputs.values() if is_inexact(y.dtype)]
    pairs = []
    for name, dy in cotangents.items():
        if name not in outputs:
            raise ArgumentError(
                f"there is a cotangent for {brief(name)}, not an output", suggest(name, outputs)
            )
        y = check_differentiable(outputs[name], f"the output {brief(name)} with a cotangent")
        if dy.shape != y.shape or (dy.dtype.kind == "c" and y.dtype.kind != "c"):
            raise ShapeError(
                f"the cotangent for {brief(name)} is {dy}, but that output is {y}",
                "give it the output's shape and dtype",
            )
        pairs.append((y, cast(dy, y.dtype)))
    return pairs
