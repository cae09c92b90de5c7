"""An imported model's nodes, as they are stored and traced."""

import base64
import functools
import keyword
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradwire.dtypes import DTYPES, Array
from gradwire.errors import GradwireError, Origin, ShapeError, brief
from gradwire.graph import CONSTANT, Tensor, constant, located
from gradwire.networks.operators import OPERATORS, value_of

_MOST_FOLDED = 64  # Elements. Shape arithmetic is shorter, and anything longer may grow by rows.
_READ_ONLY_SHAPES = {"Shape": 0, "Size": 0, "CastLike": 1}


class Node(NamedTuple):
    op: str
    inputs: Sequence[str]  # An empty name is an operand left out.
    outputs: Sequence[str]
    attributes: Mapping[str, Any]


def _encoded(value: Any) -> Any:
    """JSON has no NaN, and no dtypes."""
    if isinstance(value, np.ndarray):
        return [value.dtype.name, list(value.shape), base64.b64encode(value.tobytes()).decode()]
    if isinstance(value, list):
        return list(map(_encoded, value))
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _array(dtype: str, shape: Sequence[int], data: str) -> Array:
    return np.frombuffer(base64.b64decode(data), DTYPES[dtype]).reshape(shape)


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if isinstance(value, dict):
        return float(value["float"]) if "float" in value else _array(*value["tensor"])
    return value


def identifiers_for(names: Iterable[str]) -> dict[str, str]:
    """Give each name a spelling that a program can use. Earlier names get the plainer ones."""

    def spelt(name: str) -> str:
        text = re.sub(r"\W+", "_", name, flags=re.ASCII)
        return text if text.isidentifier() and not keyword.iskeyword(text) else f"_{text}"

    found = {name: spelt(name) for name in names}
    taken, clashes = {name for name, text in found.items() if name == text}, 1
    for name, text in found.items():
        while name != text and found[name] in taken:
            clashes += 1
            found[name] = f"{text}_{clashes}"
        taken.add(found[name])
    return found


def sizing_names(nodes: Sequence[Node]) -> set[str]:
    """Find the tensors whose values, and not only whose shapes, decide some shape."""
    needed = set[str]()
    for op, inputs, outputs, _ in reversed(nodes):
        passes_on = not needed.isdisjoint(outputs)
        needed.update(
            name
            for position, name in enumerate(inputs)
            if OPERATORS[op].needs_value(position)
            or (passes_on and _READ_ONLY_SHAPES.get(op) != position)
        )
        needed.discard("")
    return needed


@dataclass(frozen=True, eq=False)
class Network:
    opset: int
    nodes: Sequence[Node]
    literals: Mapping[str, Array]  # Small constants, and those that decide shapes.
    given: Sequence[str]  # The inputs, then the weights.
    outputs: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        def attribute(value: Any) -> Any:
            return {"tensor": _encoded(value)} if isinstance(value, np.ndarray) else _encoded(value)

        return {
            "opset": self.opset,
            "nodes": [
                [op, inputs, outputs, {key: attribute(x) for key, x in attributes.items()}]
                for op, inputs, outputs, attributes in self.nodes
            ],
            "literals": {name: _encoded(x) for name, x in self.literals.items()},
            "given": self.given,
            "outputs": self.outputs,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Network":
        nodes = [
            Node(op, inputs, outputs, {key: _decoded(x) for key, x in attributes.items()})
            for op, inputs, outputs, attributes in saved["nodes"]
        ]
        literals = {name: _array(*x) for name, x in saved["literals"].items()}
        return cls(saved["opset"], nodes, literals, saved["given"], saved["outputs"])

    @functools.cached_property
    def identifiers(self) -> dict[str, str]:
        inner = (name for node in self.nodes for name in node.outputs if name)
        return identifiers_for([*self.outputs, *self.given, *inner])

    @functools.cached_property
    def sizing_inputs(self) -> frozenset[str]:
        """The inputs that must be traced as constants."""
        return frozenset(sizing_names(self.nodes).intersection(self.given))

    def trace(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give every value but the literals."""
        values = {name: constant(x) for name, x in self.literals.items()}
        values.update((name, tensors[name]) for name in self.given)
        for node in self.nodes:
            with located(Origin(op=f"the {node.op} that makes {brief(node.outputs[0])}")):
                values.update(self._apply(node, values))
        return {name: values[name] for name in self.identifiers}

    def _apply(self, node: Node, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        operands = [values[name] if name else None for name in node.inputs]
        try:
            results = OPERATORS[node.op](
                operands, node.attributes, opset=self.opset, outputs=len(node.outputs)
            )
            made = {name: results[at] for at, name in enumerate(node.outputs) if name}
        except GradwireError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # A file can hold any numbers, and the operators check only what valid files get wrong.
            shapes = ", ".join(str(x.shape) for x in operands[:8] if x is not None)
            raise ShapeError(
                f"its attributes and its operands of shapes {shapes} do not fit together",
                "check the file with onnx.checker.check_model(model, full_check=True)",
            ) from error
        if all(x is None or x.primitive is CONSTANT for x in operands):
            return {
                name: constant(value_of(y)) if y.size <= _MOST_FOLDED else y
                for name, y in made.items()
            }
        return made
