"""Writes a model as an ONNX file. An imported network keeps its own nodes, with the new weights."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from gradwire.dtypes import Array
from gradwire.errors import ModelFileError, ShapeError, brief
from gradwire.graph import Spec, Tensor, tracing, variable
from gradwire.limits import Limits
from gradwire.models.definition import Definition, Input
from gradwire.models.model import Model
from gradwire.networks import Node
from gradwire.networks.operators import ML
from gradwire.networks.tabular import HELD_WEIGHTS
from gradwire.onnx.emitter import TYPE_NUMBERS, Draft, Layer
from gradwire.onnx.sizes import TRIALS, Place, generalised, symbols_of, trial_size
from gradwire.ops.arguments import checked, checked_tensor
from gradwire.registry import OPS

OPSET = 18
_ML_OPSET = 1
_LARGEST_FILE = onnx.checker.MAXIMUM_PROTOBUF - (16 << 20)
_LAYERS = {
    "conv": "Conv",
    "max_pool": "MaxPool",
    "avg_pool": "AveragePool",
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
}


def _noting(name: str, layers: dict[Tensor, Layer]) -> Callable[..., Tensor]:
    def call(*args: Any, **kwargs: Any) -> Tensor:
        y: Tensor = checked(OPS[name])(*args, **kwargs)
        given = inspect.signature(OPS[name]).bind(*args, **kwargs).arguments
        operands = [
            checked_tensor(x)
            for key in ("x", "w", "bias")
            if (x := given.pop(key, None)) is not None
        ]
        for key in given.keys() & {"kernel_shape", "strides", "dilations", "pads"}:
            if isinstance(given[key], int):
                given[key] = [given[key]] * (y.ndim - 2) * (1 + (key == "pads"))
        # ONNX Runtime refuses wide padding in a pool, and counts a dilated one's edges otherwise.
        is_odd_pool = "pool" in name and (
            "dilations" in given or max(given.get("pads", [0])) >= min(given["kernel_shape"])
        )
        is_new = y.id > max(x.id for x in operands)
        if y.ndim and y.dtype == np.float32 and is_new and not is_odd_pool:
            layers[y] = Layer(
                _LAYERS[name], operands, {k: x for k, x in given.items() if x is not None}
            )
        return y

    return call


def _draft(
    definition: Definition, sizes: Mapping[Place, int], prefix: str, limits: Limits
) -> tuple[Draft, list[str]]:
    specs = {
        name: Spec(tuple(sizes.get((name, at)) or int(n) for at, n in enumerate(shape)), dtype)
        for name, (shape, dtype) in definition.inputs.items()
    }
    layers: dict[Tensor, Layer] = {}
    with tracing(limits):
        tensors = {name: variable(spec) for name, spec in (specs | definition.weights).items()}
        # Fresh stand-ins keep the program's nodes from merging with the network's.
        made = definition.network.trace(tensors) if definition.network else {}
        made = {name: variable(x.spec) for name, x in made.items() if name not in tensors}
        ops = {name: _noting(name, layers) for name in _LAYERS}
        program = definition.read_programs({**ops, **made, **tensors}, limits)
        draft = Draft({x: name for name, x in (made | tensors).items()}, layers, prefix)
        return draft, draft.write([program.tensor(name) for name in definition.outputs])


def _program(
    definition: Definition, prefix: str, limits: Limits, shared: bool = False
) -> tuple[Draft, list[str]]:
    symbols = symbols_of({name: x.shape for name, x in definition.inputs.items()}, shared)
    try:
        drafts = [
            _draft(
                definition, {at: trial_size(n, trial) for at, n in symbols.items()}, prefix, limits
            )
            for trial in range(TRIALS if symbols else 1)
        ]
    except ShapeError:
        if shared:
            raise
        return _program(definition, prefix, limits, shared=True)
    places = list({n: at for at, n in symbols.items()}.values())
    lead = Draft({}, {}, f"{prefix}size_")
    return generalised([draft for draft, _ in drafts], places, lead), drafts[0][1]


def _node(node: Node, opset: int, arrays: Mapping[str, Array]) -> onnx.NodeProto:
    domain, _, op = node.op.rpartition(".")
    held, inputs = HELD_WEIGHTS.get(node.op, ()), node.inputs
    attributes = dict(node.attributes)
    if held:
        attributes |= {
            k: arrays[x].ravel().tolist() for k, x in zip(held, inputs[1:], strict=True) if x
        }
    proto = helper.make_node(op, inputs[:1] if held else inputs, node.outputs, domain=domain)
    declared: Any = onnx.defs.get_schema(op, _ML_OPSET if domain else opset, domain).attributes
    for key, value in attributes.items():
        value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind: Any = int(declared[key].type)
        proto.attribute.append(helper.make_attribute(key, value, attr_type=kind))
    return proto


def _values(specs: Mapping[str, Input | Spec]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            name, TYPE_NUMBERS[dtype], [None if n == -1 else n for n in shape]
        )
        for name, (shape, dtype) in specs.items()
    ]


def _file(nodes: Sequence[onnx.NodeProto], opset: int, **graph: Any) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", opset)]
    opsets += [helper.make_opsetid(ML, _ML_OPSET)] * any(node.domain for node in nodes)
    return helper.make_model(
        helper.make_graph(nodes, "model", **graph),
        opset_imports=opsets,
        ir_version=max(helper.find_min_ir_version_for(opsets), 4),
        producer_name="gradwire",
    )


def _upgraded(model: Model, nodes: Sequence[onnx.NodeProto], opset: int) -> onnx.GraphProto:
    definition, network = model.definition, model.definition.network
    assert network
    old = _file(
        nodes,
        opset,
        inputs=_values({**definition.inputs, **definition.weights}),
        outputs=[helper.make_empty_tensor_value_info(name) for name in network.outputs],
        initializer=[numpy_helper.from_array(x, name) for name, x in network.literals.items()],
    )
    try:
        return onnx.version_converter.convert_version(old, OPSET).graph
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ModelFileError(
            f"cannot bring the imported part from opset {opset} to {OPSET}: {error}",
            f"import it again at opset {OPSET} or later",
        ) from None


def export_model(model: Model, limits: Limits | None = None) -> bytes:
    definition, network = model.definition, model.definition.network
    arrays = {**model.tensors, **(network.literals if network else {})}
    if sum(x.nbytes for x in arrays.values()) > _LARGEST_FILE:
        raise ModelFileError("an ONNX file holds at most 2 GiB", "fetch the weights from /weights")
    opset = network.opset if network else OPSET
    nodes = [_node(node, opset, arrays) for node in (network.nodes if network else ())]
    if definition.programs:
        if opset < OPSET:
            graph, opset = _upgraded(model, nodes, opset), OPSET
            nodes = list(graph.node)
            arrays |= {one.name: numpy_helper.to_array(one) for one in graph.initializer}
        taken = {*arrays, *definition.inputs, *(name for node in nodes for name in node.output)}
        prefix = "gradwire/"
        while any(name.startswith(prefix) for name in taken):
            prefix += "_"
        draft, results = _program(definition, prefix, limits or Limits())
        arrays |= draft.literals
        nodes += [_node(node, opset, arrays) for node in draft.nodes]
        made = {name: x for name, x in zip(definition.outputs, results, strict=True) if name != x}
        for name in made.keys() & definition.inputs.keys():
            raise ModelFileError(f"{brief(name)} names an input and an output", "rename the output")
        # A program may assign a name that the network or a weight already has.
        moved = {name: f"{prefix}earlier_{name}" for name in made}
        arrays = {moved.get(name, name): x for name, x in arrays.items()}
        for names in (names for node in nodes for names in (node.input, node.output)):
            names[:] = [moved.get(name, name) for name in names]
        nodes += [
            helper.make_node("Identity", [moved.get(x, x)], [name]) for name, x in made.items()
        ]
    used = {*definition.outputs, *(name for node in nodes for name in node.input)}
    file = _file(
        nodes, opset, inputs=_values(definition.inputs), outputs=_values(definition.outputs)
    )
    file.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in arrays.items() if name in used
    )
    content: bytes = file.SerializeToString()
    return content
