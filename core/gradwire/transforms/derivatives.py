"""Forward mode, and reverse mode as its transpose."""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

from gradwire.dtypes import is_inexact
from gradwire.graph import Tensor, downstream, located, topological, variable
from gradwire.primitives.elementwise import conjugate
from gradwire.primitives.movement import EMBED, concat, take_range, zeros_like


def _tangents(outputs: Sequence[Tensor], seeds: Mapping[Tensor, Tensor]) -> list[Tensor | None]:
    """Zero tangents stay None, since zero times an infinite slope would be NaN."""
    tangents: dict[Tensor, Tensor | None] = dict(seeds)
    oldest = min(seed.id for seed in seeds)

    def passes_tangents(node: Tensor) -> bool:
        return node.id > oldest and node.primitive.jvp is not None and is_inexact(node.dtype)

    for node in topological(outputs, passes_tangents):
        incoming = [tangents.get(arg) for arg in node.args]
        if node not in seeds and any(dx is not None for dx in incoming):
            assert node.primitive.jvp
            with located(node.origin):
                tangents[node] = node.primitive.jvp(node, incoming)
    return [tangents.get(output) for output in outputs]


def push_forward(outputs: Sequence[Tensor], seeds: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The tangent of each output, given the tangents of some of the nodes that it is made from."""
    pairs = zip(outputs, _tangents(outputs, seeds), strict=True)
    return [zeros_like(y) if dy is None else dy for y, dy in pairs]


def pull_back(cotangents: Sequence[tuple[Tensor, Tensor]], wrt: Sequence[Tensor]) -> list[Tensor]:
    """The gradient by each of `wrt` of the sum of output times cotangent, over the pairs given."""
    if not wrt:
        return []
    seeds = {x: variable(x.spec) for x in wrt}
    tangents = _tangents([y for y, _ in cotangents], seeds)
    nodes = downstream([dy for dy in tangents if dy is not None], seeds.values())
    linear = {*nodes, *seeds.values()}
    shares = defaultdict[Tensor, list[Tensor]](list)
    for dy, (_, cotangent) in zip(tangents, cotangents, strict=True):
        if dy is not None:
            shares[dy].append(conjugate(cotangent))
    for node in reversed(nodes):
        assert node.primitive.transpose, f"{node.primitive} is not linear"
        with located(node.origin):
            total = _add_up(shares.pop(node))
            for position, arg in enumerate(node.args):
                if arg in linear:
                    shares[arg].append(node.primitive.transpose(total, node, position))
    return [conjugate(_add_up(shares[seeds[x]] or [zeros_like(x)])) for x in wrt]


def _add_up(shares: list[Tensor]) -> Tensor:
    """Slices that do not overlap are joined, so that n of them take one pass and not n."""
    windows = [x for x in shares if x.primitive is EMBED and x.attrs["step"] == 1]
    if len(windows) < 2:
        return functools.reduce(operator.add, shares)
    axis, zeros = windows[0].attrs["axis"], zeros_like(windows[0])
    pieces, end = list[Tensor](), 0
    rest = [x for x in shares if x.primitive is not EMBED or x.attrs["step"] != 1]
    for x in sorted(windows, key=lambda x: x.attrs["start"]):
        if x.attrs["axis"] != axis or x.attrs["start"] < end:
            rest.append(x)
            continue
        pieces += take_range(zeros, axis, range(end, x.attrs["start"])), x.args[0]
        end = x.attrs["start"] + x.args[0].shape[axis]
    pieces.append(take_range(zeros, axis, range(end, zeros.shape[axis])))
    return functools.reduce(operator.add, rest, concat(pieces, axis))
