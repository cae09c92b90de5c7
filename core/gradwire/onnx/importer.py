"""Turns an ONNX file into a model of ours, whose weights can be trained."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from gradwire.dtypes import FLOAT32, INT64, Array
from gradwire.errors import ModelFileError, ShapeError, brief
from gradwire.graph import Spec
from gradwire.limits import Limits
from gradwire.models.definition import Definition, Input, is_free
from gradwire.models.model import Model
from gradwire.networks import Network, Node
from gradwire.networks.network import sizing_names
from gradwire.networks.operators import ELEMENT_TYPES, MOST_KNOWN_BYTES, OPERATORS
from gradwire.networks.tabular import HELD_WEIGHTS
from gradwire.onnx.files import Upload
from gradwire.onnx.support import OLDEST_OPSET, ZIP_MAP, check_support, inlined, op_name, opsets
from gradwire.programs.analysis import BATCH

_LONGEST_LITERAL = 16
_TORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_LAYERS = ("Conv", "Gemm", "MatMul")


def _declared(value: onnx.ValueInfoProto) -> Input | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None

    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        # Labels such as "?" and "None" do not promise equal sizes.
        return dim.dim_param if dim.dim_param.isidentifier() and dim.dim_param != "None" else BATCH

    return Input(tuple(map(size, tensor.shape.dim)), ELEMENT_TYPES[tensor.elem_type])


class _Reader:
    def __init__(self, graph: onnx.GraphProto, upload: Upload) -> None:
        self.upload, self.nodes = upload, list[Node]()
        self.arrays = {tensor.name: upload.array(tensor) for tensor in graph.initializer}
        self.inputs = [value for value in graph.input if value.name not in self.arrays]
        self.outputs = list(dict.fromkeys(value.name for value in graph.output))
        self.from_constants = set[str]()
        self.names = {*self.arrays, *(value.name for value in self.inputs)}
        self.taken = self.names | {name for node in graph.node for name in node.output}
        # PyTorch's exporter says which tensors were parameters.
        self.was_parameter = {
            value.name: entry.value == "PARAMETER"
            for value in graph.value_info
            for entry in value.metadata_props
            if entry.key == _TORCH_KIND
        }
        for node in graph.node:
            self.add(node)
        for name in set(self.outputs) - self.names:
            raise ModelFileError(f"no node makes the output {brief(name)}")

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.upload.array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def store(self, name: str, array: Array) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        self.arrays[name] = array
        return name

    def add(self, node: onnx.NodeProto) -> None:
        op, inputs, outputs = op_name(node), list(node.input), list(node.output)
        for name in set(inputs) - self.names - {""}:
            raise ModelFileError(f"a {op} reads {brief(name)}, which no earlier node makes")
        for name in self.names.intersection(outputs) - {""}:
            raise ModelFileError(f"{brief(name)} is made twice")
        self.names.update(outputs)
        attributes = {one.name: self.attribute(one) for one in node.attribute}
        if op == "Constant":
            if len(attributes) != 1 or len(outputs) != 1:
                raise ModelFileError("a Constant node does not hold just one value")
            ((kind, value),) = attributes.items()
            dtype = FLOAT32 if "float" in kind else INT64 if "int" in kind else None
            self.arrays[outputs[0]] = np.asarray(value, dtype)
            self.from_constants.add(outputs[0])
        elif op == "Identity" and inputs[0] in self.arrays and inputs[0] not in self.from_constants:
            # Exporters store equal weights once, but each must be trained on its own.
            self.upload.charge(self.arrays[inputs[0]].nbytes)
            self.arrays[outputs[0]] = self.arrays[inputs[0]].copy()
        elif op == ZIP_MAP:
            self.nodes.append(Node("Identity", inputs, outputs, {}))
        else:
            for key in HELD_WEIGHTS.get(op, ()):
                values = np.array(attributes.pop(key, ()), FLOAT32)
                if key == "coefficients" and (rows := len(attributes.get("intercepts", ()))):
                    values = values.reshape(rows, -1) if values.size % rows == 0 else values
                name = f"{node.name or node.op_type}.{key}"
                inputs.append(self.store(name, values) if values.size else "")
            self.nodes.append(Node(op, inputs, outputs, attributes))

    def prune(self) -> None:
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(filter(None, node.outputs)):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        self.arrays = {name: x for name, x in self.arrays.items() if name in needed}

    def is_weight(self, name: str, ops: list[str]) -> bool:
        x = self.arrays[name]
        if x.dtype.kind not in "fc" or not np.isfinite(x).all():
            return False
        if name in self.from_constants:
            return x.ndim > 1 and any(op in _LAYERS for op in ops)
        # A lone number is as a rule part of a formula, such as an epsilon.
        return self.was_parameter.get(name, x.ndim > 0)

    def parameters(self, sizing: set[str]) -> set[str]:
        """Choose what is trained. A use that must stay fixed gets a copy of its own."""
        users, fixed_uses = defaultdict(list), []
        for node in self.nodes:
            for position, name in enumerate(node.inputs):
                if name in self.arrays and OPERATORS[node.op].trains(position):
                    users[name].append(node.op)
                elif name in self.arrays:
                    fixed_uses.append((node.inputs, position, name))
        chosen = {name for name, ops in users.items() if self.is_weight(name, ops)} - sizing
        for inputs, position, name in fixed_uses:
            if name in chosen:
                assert isinstance(inputs, list)
                self.upload.charge(self.arrays[name].nbytes)
                inputs[position] = self.store(f"{name}.fixed", self.arrays[name].copy())
        return chosen


def _with_outputs(
    definition: Definition, declared: Mapping[str, Input | None], limits: Limits
) -> Definition:
    """Trace the model, and keep the file's names for the sizes that turn out to be free."""
    assert definition.network
    complete = {name: spec for name, spec in declared.items() if spec}
    if definition.network.sizing_inputs:
        for name in declared.keys() - complete.keys():
            raise ModelFileError(
                f"the output {brief(name)} has no declared shape, and an input's values decide it",
                "run onnx.shape_inference.infer_shapes on the model",
            )
        return replace(definition, outputs=complete)
    try:
        traced = definition.with_outputs(list(declared), limits).outputs
    except ShapeError:
        # It may take only some sizes, and not those tried. Exporters often leave it just one row.
        if len(complete) < len(declared):
            raise
        if not any(is_free(size) for x in definition.inputs.values() for size in x.shape[1:]):
            one_row = {
                name: x._replace(shape=(1, *x.shape[1:])) if x.has_rows else x
                for name, x in definition.inputs.items()
            }
            replace(definition, inputs=one_row).with_outputs(list(declared), limits)
        return replace(definition, outputs=complete)
    labels = {size for x in definition.inputs.values() for size in x.shape if isinstance(size, str)}

    def labelled(found: Input, given: Input | None) -> Input:
        if not given or len(given.shape) != len(found.shape):
            return found
        pairs = zip(found.shape, given.shape, strict=True)
        return found._replace(shape=tuple(b if is_free(a) and b in labels else a for a, b in pairs))

    return replace(definition, outputs={n: labelled(x, declared[n]) for n, x in traced.items()})


def import_model(source: bytes | Path, limits: Limits | None = None) -> Model:
    """Read an .onnx file, or a zip of one with its external data."""
    limits = limits or Limits()
    with contextlib.closing(Upload(source, limits)) as upload:
        model = inlined(upload.model(), limits)
        check_support(model)
        reader = _Reader(model.graph, upload)
    reader.prune()
    sizing = sizing_names(reader.nodes)
    trained, inputs = reader.parameters(sizing), {}
    for value in reader.inputs:
        if not (spec := _declared(value)):
            raise ModelFileError(
                f"the input {brief(value.name)} has no declared shape", "export it with one"
            )
        inputs[value.name] = spec
    literals = {
        name: x
        for name, x in reader.arrays.items()
        if name not in trained
        and name not in reader.outputs
        and (x.size == 1 or (x.dtype.kind != "f" and x.size <= _LONGEST_LITERAL))
    } | {n: x for n, x in reader.arrays.items() if n in sizing and x.nbytes <= MOST_KNOWN_BYTES}
    tensors = {name: x for name, x in reader.arrays.items() if name not in literals}
    specs = {name: Spec(x.shape, x.dtype) for name, x in tensors.items()}
    definition = Definition(
        "",
        inputs,
        {name: spec for name, spec in specs.items() if name in trained},
        {name: spec for name, spec in specs.items() if name not in trained},
        network=Network(
            max(opsets(model)[""], OLDEST_OPSET),
            reader.nodes,
            literals,
            [*inputs, *tensors],
            reader.outputs,
        ),
    )
    definition.check_sizes(limits)
    declared = {value.name: _declared(value) for value in model.graph.output}
    return Model(_with_outputs(definition, declared, limits), tensors)
