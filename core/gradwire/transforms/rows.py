"""Proves that a graph treats each row on its own, and gives it another number of rows.

The graph is traced with a huge prime number of rows, so the axis that holds them shows in every
shape. Tracing allocates nothing.
"""

import math
from collections.abc import Sequence

from gradwire.dtypes import Shape
from gradwire.graph import Graph, Spec, Tensor, located, topological, variable
from gradwire.primitives.movement import BROADCAST, RESHAPE

TRIAL_ROWS, OTHER_TRIAL_ROWS = 1_000_000_007, 998_244_353


def row_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size and size % TRIAL_ROWS == 0]


def _worked_axes(node: Tensor) -> Sequence[tuple[Tensor, int]]:
    """The axes along which a node mixes, picks or numbers elements."""
    name, family, attrs = node.primitive.name, node.primitive.family, node.attrs
    if family == "reduction":
        return [(node.args[0], axis) for axis in attrs["axes"]]
    if family == "product":
        return [(node.args[0], node.ndim - 1)]
    if family == "routine":
        return [(node.args[0], node.args[0].ndim - back) for back in (1, 2)]
    if name == "take":
        return [(node.args[0], attrs["axis"])]
    if "axis" in attrs:
        return [(x, attrs["axis"]) for x in (node, *node.args)]
    return [(node, 0)] if name == "iota" else []


def _keeps_rows_apart(node: Tensor) -> bool:
    axes = row_axes(node.shape)
    if len(axes) > 1 or any(axis in row_axes(x.shape) for x, axis in _worked_axes(node)):
        return False
    if node.primitive is RESHAPE and axes:  # The rows must stay the slowest part of their axis.
        (x,) = node.args
        return math.prod(node.shape[: axes[0]]) == math.prod(x.shape[: row_axes(x.shape)[0]])
    known = node.primitive.family in (
        "view",
        "elementwise",
        "reduction",
        "product",
        "routine",
        "leaf",
    )
    return known or "axis" in node.attrs or not any(row_axes(x.shape) for x in (node, *node.args))


def is_row_wise(outputs: Sequence[Tensor]) -> bool:
    """Tell whether row i of each output is made from row i of the inputs alone."""
    leads_with_rows = all(y.shape[:1] == (TRIAL_ROWS,) for y in outputs)
    return leads_with_rows and all(map(_keeps_rows_apart, topological(outputs)))


def with_rows(graph: Graph, rows: int) -> Graph:
    """Rebuild a row-wise trial graph for a real number of rows."""

    def resized(shape: Shape) -> Shape:
        return tuple(size if size % TRIAL_ROWS else size // TRIAL_ROWS * rows for size in shape)

    new = {x: variable(Spec(resized(x.shape), x.dtype)) for x in graph.inputs}
    for node in topological(graph.outputs, lambda node: node not in new):
        attrs = (
            {"shape": resized(node.shape)} if node.primitive in (RESHAPE, BROADCAST) else node.attrs
        )
        with located(node.origin):
            new[node] = node.primitive(*[new[x] for x in node.args], **attrs) if node.args else node
    return Graph([new[x] for x in graph.inputs], [new[y] for y in graph.outputs])
