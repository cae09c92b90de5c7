"""Writes a graph of our primitives as ONNX nodes.

Whatever depends on a size goes into a literal and never into an attribute, so that drafts made at
different sizes differ only in their literals.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire.dtypes import BOOL, FLOAT32, INT32, INT64, Array, DType
from gradwire.errors import ModelFileError
from gradwire.graph import Tensor
from gradwire.networks import Node
from gradwire.networks.mathematics import SAME
from gradwire.networks.operators import ELEMENT_TYPES

TYPE_NUMBERS = {dtype: number for number, dtype in ELEMENT_TYPES.items()}
_NEWER = ("Expm1", "Log1p")  # Than the opset that is written.
_DIRECT = {ours: theirs for theirs, ours in SAME.items() if theirs not in _NEWER} | {
    "divide": "Div",
    "quotient": "Div",
    "pow": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "matmul": "MatMul",
    "elu": "Elu",
}
_ON_BOOLS = {
    **dict.fromkeys(("bitwise_and", "multiply", "minimum"), "And"),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), "Or"),
    "bitwise_xor": "Xor",
    "bitwise_not": "Not",
}
_REDUCTIONS = {"sum": "ReduceSum", "prod": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


class Layer(NamedTuple):
    """A call of an op that ONNX has whole, and which a runtime does better than its parts."""

    op: str
    operands: Sequence[Tensor]
    attributes: Mapping[str, Any]


class Draft:
    def __init__(
        self, given: Mapping[Tensor, str], layers: Mapping[Tensor, Layer], prefix: str
    ) -> None:
        self.nodes: list[Node] = []
        self.literals: dict[str, Array] = {}
        self._names, self._layers, self._prefix = dict(given), layers, prefix
        self._lacking = set[str]()

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._prefix}{len(self.nodes)}"
        self.nodes.append(Node(op, inputs, [name], attributes))
        return name

    def literal(self, value: Any, dtype: DType = INT64) -> str:
        name = f"{self._prefix}literal_{len(self.literals)}"
        self.literals[name] = np.array(value, dtype)
        return name

    def cast(self, x: str, dtype: DType) -> str:
        return self.node("Cast", x, to=TYPE_NUMBERS[dtype])

    def write(self, outputs: Sequence[Tensor]) -> list[str]:
        names = self._write(outputs)
        if self._lacking:
            raise ModelFileError(
                f"ONNX has nothing for {', '.join(sorted(self._lacking))}",
                "write the model without them, or fetch its weights from /weights",
            )
        return names

    def _write(self, outputs: Sequence[Tensor]) -> list[str]:
        needed, pending = set[Tensor](), list(outputs)
        while pending:
            if (y := pending.pop()) not in needed and y not in self._names:
                needed.add(y)
                pending += self._layers[y].operands if y in self._layers else y.args
        for y in sorted(needed, key=hash):
            if y in self._names:  # A formula has made it meanwhile.
                continue
            if layer := self._layers.get(y):
                operands = (self.cast(x, y.dtype) for x in self._write(layer.operands))
                self._names[y] = self.node(layer.op, *operands, **layer.attributes)
            else:
                self._names[y] = self._primitive(y, *(self._names[x] for x in y.args))
        return [self._names[y] for y in outputs]

    def _range(self, start: int, step: int, count: int) -> str:
        counted = self.node("Range", *map(self.literal, (0, count, 1)))
        return self.node("Add", self.node("Mul", counted, self.literal(step)), self.literal(start))

    def _reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, self.literal(shape), allowzero=1)

    def _scattered(self, y: Tensor, indices: str, terms: str) -> str:
        zeros = self.node("Expand", self.literal(0, y.dtype), self.literal(y.shape))
        axis = y.attrs["axis"]
        return self.node("ScatterElements", zeros, indices, terms, axis=axis, reduction="add")

    def _movement(self, y: Tensor, x: str, *others: str) -> str | None:
        node, attrs, axis = self.node, y.attrs, y.attrs.get("axis", 0)
        match y.primitive.name:
            case "reshape":
                return self._reshape(x, y.shape)
            case "broadcast":
                return node("Expand", x, self.literal(y.shape))
            case "permute":
                return node("Transpose", x, perm=list(attrs["order"]))
            case "concat":
                return node("Concat", x, *others, axis=axis)
            case "slice":
                picks = self._range(attrs["start"], attrs["step"], attrs["size"])
                return node("Gather", x, picks, axis=axis)
            case "windows":
                starts = node(
                    "Unsqueeze", self._range(0, attrs["step"], attrs["count"]), self.literal([1])
                )
                picks = node("Add", starts, self._range(0, attrs["gap"], attrs["taps"]))
                order = [*range(axis + 1), *range(axis + 2, y.ndim), axis + 1]
                return node("Transpose", node("Gather", x, picks, axis=axis), perm=order)
            case "embed":
                shape = y.args[0].shape
                line = self._range(attrs["start"], attrs["step"], shape[axis])
                line = self._reshape(line, (shape[axis], *[1] * (y.ndim - axis - 1)))
                return self._scattered(y, node("Expand", line, self.literal(shape)), x)
            case "scatter":
                return self._scattered(y, others[0], x)
            case "take":
                return node("GatherElements", x, others[0], axis=axis)
            case "cumsum":
                return node("CumSum", x, self.literal(axis), reverse=int(attrs["reverse"]))
        return None

    def _elementwise(self, y: Tensor, x: str, *others: str) -> str | None:
        node = self.node

        def number(value: float) -> str:
            return self.literal(value, y.dtype)

        match y.primitive.name:
            case "cast":
                return self.cast(x, y.dtype)
            case "require":
                return others[0]
            case "not_equal":
                return node("Not", node("Equal", x, *others))
            case "where" if y.dtype == BOOL:
                return self.cast(node("Where", x, *(self.cast(one, INT32) for one in others)), BOOL)
            case "truncate_mod":
                return node("Mod", x, *others, fmod=1)
            case "trunc":
                return node("Mul", node("Sign", x), node("Floor", node("Abs", x)))
            case "copysign":
                size, negative = (
                    node("Abs", x),
                    node("Less", node("Reciprocal", *others), number(0)),
                )
                return node("Where", negative, node("Neg", size), size)
            case "erfc":
                return node("Sub", number(1), node("Erf", x))
            case "expm1":  # Through tanh, which keeps the digits near 0.
                ratio = node("Tanh", node("Mul", x, number(0.5)))
                return node("Mul", ratio, node("Add", node("Exp", x), number(1)))
            case "log1p":
                near = node("Less", node("Abs", x), number(1e-4 if y.dtype == FLOAT32 else 1e-8))
                series = node("Mul", x, node("Sub", number(1), node("Mul", x, number(0.5))))
                return node("Where", near, series, node("Log", node("Add", x, number(1))))
        return None

    def _primitive(self, y: Tensor, *args: str) -> str:
        name, formula = y.primitive.name, y.primitive.formula
        if any(x.dtype.kind == "c" for x in (y, *y.args)):
            self._lacking.add("complex numbers")
        elif name == "constant":
            return self.literal(y.attrs["value"], y.dtype)
        elif name == "iota":
            return self.cast(self._range(0, 1, y.size), y.dtype)
        elif y.dtype == BOOL and name in _ON_BOOLS:
            return self.node(_ON_BOOLS[name], *args)
        elif name in _REDUCTIONS:
            x = self.cast(args[0], INT32) if y.dtype == BOOL else args[0]
            return self.cast(
                self.node(_REDUCTIONS[name], x, self.literal(y.attrs["axes"])), y.dtype
            )
        elif made := self._movement(y, *args) or self._elementwise(y, *args):
            return made
        elif name in _DIRECT:
            return self.node(_DIRECT[name], *args)
        elif formula:
            expanded = formula(*y.args, **y.attrs)
            return self._write([expanded])[0]
        else:
            self._lacking.add(y.origin.op or name)
        return ""
