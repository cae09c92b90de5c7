"""Brings a model's graph down to the operators that we have, or says all that stands in the way."""

from collections.abc import Iterator

import onnx
import onnx.inliner
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from gradwire.errors import ModelFileError, brief
from gradwire.limits import Limits
from gradwire.networks.operators import ELEMENT_TYPES, ML, OPERATORS
from gradwire.networks.tabular import POST_TRANSFORMS

OLDEST_OPSET = 9
ZIP_MAP = f"{ML}.ZipMap"
_REWRITTEN = ("Constant", ZIP_MAP)  # The importer leaves no node for these.
_INVALID = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)


def op_name(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def opsets(model: ModelProto) -> dict[str, int]:
    found = {
        "" if one.domain == "ai.onnx" else one.domain: one.version for one in model.opset_import
    }
    return {"": OLDEST_OPSET} | found


def _is_supported(node: NodeProto) -> bool:
    return op_name(node) in OPERATORS or op_name(node) in _REWRITTEN


def _check_size(model: ModelProto, limits: Limits) -> None:
    """Functions that call functions can double in size with each level."""
    sizes = {(one.domain, one.name): 0 for one in model.functions}
    for _ in range(min(len(sizes), 64)):
        for one in model.functions:
            sizes[one.domain, one.name] = sum(sizes.get((n.domain, n.op_type), 1) for n in one.node)
    total = sum(sizes.get((node.domain, node.op_type), 1) for node in model.graph.node)
    limits.check("max_graph_nodes", "the model's nodes are", total, "make it smaller")


def inlined(model: ModelProto, limits: Limits) -> ModelProto:
    """Expand the model's own functions, and the operators that the standard defines by others."""
    _check_size(model, limits)
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        except _INVALID as error:
            raise ModelFileError(f"cannot expand the model's functions: {error}") from None
    for lacking in sorted(
        {(n.domain, n.op_type) for n in model.graph.node if not _is_supported(n)}
    ):
        try:
            typed = onnx.shape_inference.infer_shapes(model)
            expanded = onnx.inliner.inline_selected_functions(typed, [lacking], False, True)
        except _INVALID:
            continue
        # Otherwise the message should name the operator that the model has.
        if _lacking(expanded.graph) < _lacking(model.graph):
            model = expanded
    return model


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _all_nodes(attribute.g)


def _lacking(graph: GraphProto) -> set[str]:
    return {op_name(node) for node in _all_nodes(graph) if not _is_supported(node)}


def _types(graph: GraphProto) -> Iterator[int | str]:
    """Give element types by number, and other kinds of value by name."""
    mapped = {name for node in graph.node if op_name(node) == ZIP_MAP for name in node.output}
    yield from (tensor.data_type for tensor in graph.initializer)
    yield from ("sparse tensor" for _ in graph.sparse_initializer)
    for value in (*graph.input, *graph.output):
        kind = value.type.WhichOneof("value")
        if kind == "tensor_type":
            yield value.type.tensor_type.elem_type
        elif kind and value.name not in mapped:
            yield kind.removesuffix("_type").replace("_", " ")
    for node in filter(_is_supported, _all_nodes(graph)):
        for attribute in node.attribute:
            if attribute.type == AttributeProto.TENSOR:
                yield attribute.t.data_type
            elif attribute.type == AttributeProto.SPARSE_TENSOR:
                yield "sparse tensor"
            elif attribute.strings or attribute.name == "value_string":
                yield TensorProto.STRING
            elif attribute.name == "to":
                yield attribute.i


def _type_name(kind: int | str) -> str:
    names = {number: name.lower() for name, number in TensorProto.DataType.items()}
    return kind if isinstance(kind, str) else names.get(kind, f"number {kind}")


def _has_changed(node: NodeProto, opset: int) -> bool:
    """An older opset will do where it means the same, as scikit-learn's converter relies on."""
    if opset >= OLDEST_OPSET or op_name(node) != node.op_type or node.op_type == "Constant":
        return False
    has = onnx.defs.has(node.op_type, OLDEST_OPSET)
    return has and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset


def check_support(model: ModelProto) -> None:
    graph, versions, newest = model.graph, opsets(model), onnx.defs.onnx_opset_version()
    ops = _lacking(graph) | {
        f"{node.op_type} with post_transform {brief(text)}"
        for node in filter(_is_supported, graph.node)
        for one in node.attribute
        if one.name == "post_transform"
        and (text := one.s.decode(errors="replace")) not in POST_TRANSFORMS
    }
    dtypes = {_type_name(kind) for kind in _types(graph) if kind not in ELEMENT_TYPES}
    problems, fixes = [], []
    if versions[""] > newest or any(_has_changed(node, versions[""]) for node in graph.node):
        problems.append(f"opset {versions['']}")
        fixes.append(f"export it with an opset from {OLDEST_OPSET} to {newest}")
    if ops:
        problems.append(f"the ops {', '.join(sorted(ops))}")
        fixes.append("export it without those ops")
    if dtypes:
        problems.append(f"the dtypes {', '.join(sorted(dtypes))}")
        fixes.append(
            "encode text and class labels as integers"
            if dtypes == {"string"}
            else f"use only {', '.join(dtype.name for dtype in ELEMENT_TYPES.values())}"
        )
    if problems:
        raise ModelFileError(
            f"the model uses what is not supported: {'; '.join(problems)}", "; ".join(fixes)
        )
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, versions
    for node in graph.node:
        if node.op_type != "Constant":  # Its data may be external, which the checker would open.
            node.domain = ML if node.domain == ML else ""
            try:
                onnx.checker.check_node(node, context)
            except _INVALID as error:
                problem = str(error).splitlines()[0][:300].rstrip(".")
                raise ModelFileError(f"a {node.op_type} node is not valid: {problem}") from None
