"""Rewrites a graph to work on a whole batch at once."""

from collections.abc import Mapping, Sequence

from gradwire.graph import Tensor, downstream, located
from gradwire.primitives.movement import broadcast


def batch(outputs: Sequence[Tensor], batches: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """Give `outputs` a leading axis, where each key of `batches` stands for a row of its value."""
    new = dict(batches)
    size = next(iter(new.values())).shape[0]

    def batched(node: Tensor) -> Tensor:
        # A broadcast costs nothing, and spares each rule from knowing which operands are mapped.
        return new[node] if node in new else broadcast(node, (size, *node.shape))

    for node in downstream(outputs, batches):
        with located(node.origin):
            attrs = node.primitive.batch(size, **node.attrs)
            new[node] = node.primitive(*map(batched, node.args), **attrs)
    return [batched(output) for output in outputs]
