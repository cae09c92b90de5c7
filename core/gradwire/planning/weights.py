"""Inputs that stay the same from call to call, and the work on them that is done only once."""

import hashlib
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from gradwire.dtypes import Array
from gradwire.graph import (
    CONSTANT,
    Graph,
    Primitive,
    Spec,
    Tensor,
    located,
    topological,
    tracing,
    variable,
)
from gradwire.lowering.schedule import aligned_copy
from gradwire.ops.products import MATMUL
from gradwire.planning.interpreter import Interpreter
from gradwire.primitives.movement import BROADCAST, EMBED, permute, reshape

# A product whose right operand lies in panels of columns: [panels, depth, width].
PACKED_MATMUL = Primitive(
    "packed_matmul",
    "product",
    infer=lambda a, panels, *, columns: Spec((*a.shape[:-1], columns), a.dtype),
)


def fingerprints(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[bytes]:
    """Give digests that are equal where two graphs do the same to the inputs in the same places."""
    found = {x: b"%d" % position for position, x in enumerate(inputs)}
    for node in topological(outputs, lambda node: node not in found):
        content = node.attrs["value"].tobytes() if node.primitive is CONSTANT else node.attrs
        described = (node.primitive, node.spec, content, [found[x] for x in node.args])
        found[node] = hashlib.blake2b(repr(described).encode(), digest_size=16).digest()
    return [found[y] for y in outputs]


class Preparation:
    """What one plan needs made from the weights."""

    def __init__(self, fixed: Sequence[Tensor], needed: Sequence[Tensor]) -> None:
        self.fixed = fixed
        self.needed = dict(zip(needed, fingerprints(needed, fixed), strict=True))


class Weights:
    """Plans that need the same thing made from these arrays share one copy of it."""

    def __init__(self, arrays: Sequence[Array] = ()) -> None:
        self.arrays = tuple(np.asarray(x, order="C") for x in arrays)
        self._made = {b"%d" % position: x for position, x in enumerate(self.arrays)}
        self._prepared = weakref.WeakKeyDictionary[Preparation, tuple[Array, ...]]()

    def prepared(self, preparation: Preparation) -> tuple[Array, ...]:
        arrays = self._prepared.get(preparation)
        if arrays is None:
            missing = {y: key for y, key in preparation.needed.items() if key not in self._made}
            for y, key in missing.items():
                (made,) = Interpreter(Graph(preparation.fixed, [y]))(self.arrays)
                self._made[key] = aligned_copy(made)
            arrays = tuple(self._made[key] for key in preparation.needed.values())
            self._prepared[preparation] = arrays
        return arrays


def _matrix(b: Tensor) -> Tensor | None:
    """The one matrix that every product of a batch shares, if there is one."""
    base = b.args[0] if b.primitive is BROADCAST else b
    return (
        reshape(base, b.shape[-2:])
        if base.shape[-2:] == b.shape[-2:] and base.size == b.shape[-2] * b.shape[-1]
        else None
    )


def _in_panels(matrix: Tensor, width: int) -> Tensor:
    depth, columns = matrix.shape
    count = -(-columns // width)
    if columns % width:
        matrix = EMBED(matrix, axis=1, start=0, step=1, size=count * width)
    return permute(reshape(matrix, (depth, count, width)), (1, 0, 2))


def hoist(
    graph: Graph, count: int, panel_width: Callable[[Tensor], int]
) -> tuple[Graph, Preparation]:
    """Take out the work that needs only the last `count` inputs, and pack the matrices among them.

    The new graph's inputs end in what the preparation makes. `panel_width` is 0 for a product that
    is better left as it is.
    """
    fixed, free = (
        graph.inputs[len(graph.inputs) - count :],
        graph.inputs[: len(graph.inputs) - count],
    )
    if not fixed:
        return graph, Preparation((), ())
    moving, weighty = set(free), set(fixed)
    new: dict[Tensor, Tensor] = {}
    stand_ins: dict[Tensor, Tensor] = {}

    def made_once(x: Tensor) -> Tensor:
        if x not in stand_ins:
            stand_ins[x] = variable(x.spec)
        return stand_ins[x]

    def operand(x: Tensor) -> Tensor:
        if x in moving or x not in weighty:
            return new.get(x, x)
        if x.primitive.family == "view":  # Free where it is used, and a copy if made beforehand.
            return x.primitive(operand(x.args[0]), **x.attrs)
        return made_once(x)

    with tracing():
        for node in topological(graph.outputs):
            if moving.isdisjoint(node.args):
                weighty.update(() if weighty.isdisjoint(node.args) else [node])
                continue
            moving.add(node)
            with located(node.origin):
                is_fixed = (
                    node.primitive is MATMUL
                    and node.args[1] not in moving
                    and node.args[1] in weighty
                )
                matrix = _matrix(node.args[1]) if is_fixed else None
                if matrix is not None and (width := panel_width(node)):
                    panels = made_once(_in_panels(matrix, width))
                    new[node] = PACKED_MATMUL(operand(node.args[0]), panels, columns=node.shape[-1])
                else:
                    new[node] = node.primitive(*map(operand, node.args), **node.attrs)
        outputs = [operand(y) for y in graph.outputs]
    return Graph([*free, *stand_ins.values()], outputs), Preparation(fixed, list(stand_ins))
