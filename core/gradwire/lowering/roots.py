"""Chooses which nodes live in memory. All others are computed inside the loops that use them."""

from collections import Counter
from collections.abc import Sequence

from gradwire.graph import CONSTANT, Tensor
from gradwire.primitives.movement import BROADCAST, CONCAT

MAX_FUSED_NODES = 120  # Beyond this, registers spill and LLVM slows down.
_MAX_REPEATED_FLOPS = 4
_MAX_NESTED_CONCATS = 32


def _operands_in_memory(node: Tensor) -> Sequence[Tensor]:
    if node.primitive.family in ("view", "product"):
        return node.args
    return node.args[:1] if node.primitive.name == "take" else ()


def is_fusable(node: Tensor) -> bool:
    return node.primitive.family == "elementwise" or node.primitive.name == "take"


def _written_in_place(nodes: Sequence[Tensor], uses: Counter[Tensor]) -> set[Tensor]:
    """A concat that only another one uses, as in padding, goes straight to its place there."""
    depths: dict[Tensor, int] = {}
    found = set[Tensor]()
    for node in (node for node in nodes if node.primitive is CONCAT):
        inner = [x for x, n in Counter(node.args).items() if x in depths and n == uses[x] == 1]
        inner = [x for x in inner if depths[x] < _MAX_NESTED_CONCATS]
        depths[node] = 1 + max(map(depths.__getitem__, inner), default=0)
        found.update(inner)
    return found


def choose_roots(nodes: Sequence[Tensor], outputs: Sequence[Tensor]) -> set[Tensor]:
    """`nodes` are in order, without the inputs."""
    inside = set(nodes)
    roots = {node for node in nodes if not is_fusable(node)} | set(outputs)
    roots.update(x for node in nodes for x in _operands_in_memory(node))
    uses = Counter(x for node in nodes for x in set(node.args))

    # Computing a node twice beats storing it if that takes few steps and reads no more memory.
    cheap: set[Tensor] = set()
    weight: dict[Tensor, tuple[int, int, frozenset[Tensor]]] = {}
    for node in filter(is_fusable, nodes):
        count, flops, reads = 1, node.primitive.flops(node) // node.size, frozenset[Tensor]()
        for x in set(node.args):
            if x in inside and x not in roots:
                count += weight[x][0] // uses[x] + 1
            if x in inside and x not in roots and (uses[x] == 1 or x in cheap):
                flops, reads = flops + weight[x][1], reads | weight[x][2]
            elif x.primitive not in (BROADCAST, CONSTANT):
                reads |= {x}
        weight[node] = (count, flops, reads)
        if count > MAX_FUSED_NODES:
            roots.add(node)
        elif (
            flops <= _MAX_REPEATED_FLOPS
            and sum(x.nbytes for x in reads) <= 4 * node.nbytes
            and len(reads) <= 1
        ):
            cheap.add(node)

    loops: dict[Tensor, set[Tensor]] = {node: set() for node in nodes}
    for node in reversed(nodes):
        if len(loops[node]) > (8 if node in cheap else 1):
            roots.add(node)
        for x in node.args:
            if x in inside:
                loops[x] |= {node} if node in roots else loops[node]
    return roots - (_written_in_place(nodes, uses) - set(outputs))
