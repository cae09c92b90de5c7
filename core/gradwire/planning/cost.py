"""What a graph costs, known before anything is allocated."""

from dataclasses import dataclass

from gradwire.dtypes import widest
from gradwire.graph import Graph, Tensor, topological
from gradwire.limits import Limits
from gradwire.primitives.movement import RESHAPE

# Shorter work keeps the GIL: with a busy thread beside it, getting the GIL back takes longer.
QUICK_SECONDS = 100e-6

# Rough single-core rates. They choose where work runs, and never change a result.
_PRODUCT_FLOPS_PER_SECOND = 1e11
_OTHER_FLOPS_PER_SECOND = 1e10
_INTERPRETER_SLOWDOWN = 4
_INTERPRETER_SECONDS_PER_NODE = 3e-6


@dataclass(frozen=True)
class Cost:
    flops: int
    peak_bytes: int
    output_bytes: int
    nodes: int
    native_seconds: float

    @property
    def interpreted_seconds(self) -> float:
        return (
            self.native_seconds * _INTERPRETER_SLOWDOWN + self.nodes * _INTERPRETER_SECONDS_PER_NODE
        )

    def per(self, rows: int) -> "Cost":
        totals = (self.flops, self.peak_bytes, self.output_bytes)
        flops, peak_bytes, output_bytes = (total // rows for total in totals)
        return Cost(flops, peak_bytes, output_bytes, self.nodes, self.native_seconds / rows)

    def check(self, limits: Limits, replies: bool = True) -> None:
        smaller = "use smaller tensors or split the batch"
        if replies:
            limits.check("max_reply_bytes", "the results' bytes are", self.output_bytes, smaller)
        limits.check("max_memory_bytes", "the working memory's bytes are", self.peak_bytes, smaller)
        limits.check("max_flops", "the program's flops are", self.flops, smaller)


def _takes_memory(node: Tensor) -> bool:
    if node.primitive is RESHAPE:  # A copy, unless its operand's layout is known to allow a view.
        (x,) = node.args
        regrouped = [n for n in x.shape if n != 1] != [n for n in node.shape if n != 1]
        return regrouped and x.primitive.family == "view"
    return node.primitive.family != "view"


def _passing_bytes(node: Tensor) -> int:
    """Copies that NumPy makes while it works on `node`."""
    if node.primitive.family == "scan":
        return 3 * node.size * widest(node.dtype).itemsize
    if node.primitive.family in ("routine", "index"):
        return 2 * node.args[-1].nbytes
    if node.primitive.family == "product":
        return sum(
            x.nbytes // x.size * x.shape[-1] * x.shape[-2]
            for x in node.args
            if x.primitive.family == "view"
        )
    return 0


def estimate(graph: Graph) -> Cost:
    """The peak is the interpreter's, inputs included. Compiled code fuses, and needs less."""
    nodes = topological([*graph.inputs, *graph.outputs])
    owner: dict[Tensor, Tensor] = {}
    last_use: dict[Tensor, int] = {}
    for step, node in enumerate(nodes):
        owner[node] = node if _takes_memory(node) else owner[node.args[0]]
        last_use.update({owner[x]: step for x in (node, *node.args)})
    last_use.update({owner[x]: len(nodes) for x in (*graph.inputs, *graph.outputs)})
    freed = [0] * (len(nodes) + 1)
    live = peak = flops = 0
    seconds = 0.0
    for step, node in enumerate(nodes):
        if owner[node] is node:
            live += node.nbytes
            freed[last_use[node]] += node.nbytes
        peak = max(peak, live + _passing_bytes(node))
        live -= freed[step]
        flops += (work := node.primitive.flops(node))
        if node.primitive.family == "product" and node.dtype.kind in "fc":
            seconds += (work + 8 * sum(x.size for x in node.args)) / _PRODUCT_FLOPS_PER_SECOND
        elif node.primitive.family != "view" and node.args:
            seconds += max(work, node.size) / _OTHER_FLOPS_PER_SECOND
    output_bytes = sum(y.nbytes for y in graph.outputs)
    copied = sum(y.nbytes for y in graph.outputs if y.primitive.family in ("view", "leaf"))
    seconds += copied / 4 / _OTHER_FLOPS_PER_SECOND
    return Cost(flops, max(peak, live + copied), output_bytes, len(nodes), seconds)
