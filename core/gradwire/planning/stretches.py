"""Splits a graph into stretches that compile, and the NumPy steps between them."""

from collections import defaultdict
from collections.abc import Callable

from gradwire.graph import CONSTANT, VARIABLE, Graph, Tensor, topological


def _is_free(node: Tensor) -> bool:
    """Views, ranges and numbers cost nothing, so each side makes its own."""
    if node.primitive is CONSTANT:
        return node.size <= 1
    return node.primitive.family in ("view", "leaf") and node.primitive is not VARIABLE


def _source(node: Tensor) -> Tensor | None:
    while _is_free(node):
        if not node.args:
            return None
        node = node.args[0]
    return node


def split(graph: Graph, compiles: Callable[[Tensor], bool]) -> list[Graph | Tensor]:
    """List the stretches, and the nodes left to NumPy, in the order that they must run.

    A stretch's inputs may be nodes of any kind. Phases alternate: even ones compile.
    """
    nodes = topological(graph.outputs)
    work = [node for node in nodes if node.args and not _is_free(node)]
    if all(map(compiles, work)):
        tables = [x for x in nodes if x.primitive is CONSTANT and not _is_free(x)]
        return [*tables, Graph([*graph.inputs, *tables], graph.outputs)]

    hosted = {node for node in work if not compiles(node)}
    phase: dict[Tensor, int] = {}
    for node in nodes:  # NumPy's steps run as early as they can.
        earliest = max((phase[x] for x in node.args), default=0)
        odd = earliest | 1
        phase[node] = (
            earliest
            if _is_free(node) or not node.args
            else odd
            if node in hosted
            else earliest + earliest % 2
        )
    end = max(phase.values()) + 1 & ~1

    latest = dict.fromkeys(filter(lambda x: x is not None, map(_source, graph.outputs)), end)
    exported = set(latest)
    for node in reversed(work):  # Compiled ones run as late as they can, which fuses the most.
        if node not in hosted:
            phase[node] = latest[node] & ~1
        for source in map(_source, node.args):
            latest[source] = min(latest.get(source, end), phase[node])
    by_phase = defaultdict(list)
    for node in work:
        by_phase[phase[node]].append(node)
        exported.update(
            x for x in map(_source, node.args) if x is not None and phase[x] != phase[node]
        )

    parts: list[Graph | Tensor] = [x for x in nodes if x.primitive is CONSTANT and not _is_free(x)]
    made = set[Tensor]()

    def leave_to_numpy(node: Tensor) -> None:
        views = topological([node], lambda x: x not in made and (x is node or _is_free(x)))
        parts.extend(views)
        made.update(views)

    for number in sorted(by_phase):
        members = by_phase[number]
        if number % 2:
            for node in members:
                leave_to_numpy(node)
            continue
        inside = set(members)
        sources = {_source(x) for node in members for x in node.args}
        inputs = sorted((x for x in sources if x is not None and x not in inside), key=hash)
        parts.append(Graph(inputs, [node for node in members if node in exported]))
    for y in filter(_is_free, graph.outputs):
        leave_to_numpy(y)
    return parts
