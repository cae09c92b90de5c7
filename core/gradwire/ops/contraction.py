"""Reads an einsum specification and evaluates it as matrix products."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gradwire.errors import ArgumentError, ShapeError, brief
from gradwire.graph import Tensor
from gradwire.ops.indexing import gather
from gradwire.primitives.movement import broadcast, permute, positions, reshape, sum_to

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Term(NamedTuple):
    """A tensor with a label for each axis: a letter, or a number for an axis under `...`."""

    tensor: Tensor
    labels: list[str]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """Order the axes by `groups`, and merge the axes of each."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        sizes = [math.prod(self.tensor.shape[axis] for axis in group) for group in axes]
        return reshape(permute(self.tensor, list(itertools.chain(*axes))), sizes)

    def keeping(self, wanted: Collection[str]) -> "Term":
        sizes = list(zip(self.labels, self.tensor.shape, strict=True))
        total = sum_to(self.tensor, tuple(size if label in wanted else 1 for label, size in sizes))
        kept = {label: size for label, size in sizes if label in wanted}
        return Term(reshape(total, list(kept.values())), list(kept))


def _labels(text: str, count_hidden: Callable[[int], int]) -> list[str]:
    match = _TERM.fullmatch(text)
    if not match:
        raise ArgumentError(
            f"cannot read the term {brief(text)}", "use letters and one ... at most"
        )
    before, dots, after = match.groups()
    hidden = count_hidden(len(before + after)) if dots else 0
    return [*before, *map(str, range(hidden, 0, -1)), *after]


def _without_repeats(x: Tensor, labels: list[str]) -> Term:
    """Take the diagonal of the axes that share a label."""
    for label, count in Counter(labels).items():
        if count > 1:
            axes = [axis for axis, other in enumerate(labels) if other == label]
            rest = [axis for axis in range(x.ndim) if axis not in axes]
            size = x.shape[axes[0]]
            if any(x.shape[axis] != size for axis in axes):
                raise ShapeError(f"'{label}' names unequal axes of {x.shape}", "make them equal")
            flat = reshape(permute(x, rest + axes), [*[x.shape[a] for a in rest], size**count])
            x = gather(flat, positions((size,), 0) * sum(size**n for n in range(count)), -1)
            labels = [*[labels[axis] for axis in rest], label]
    return Term(x, labels)


def _read(spec: str, xs: Sequence[Tensor]) -> tuple[list[Term], list[str], dict[str, int]]:
    left, arrow, right = spec.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(xs):
        raise ArgumentError(f"{len(texts)} terms for {len(xs)} operands", "give one term for each")
    terms, sizes, uses = [], dict[str, int](), Counter[str]()
    for text, x in zip(texts, xs, strict=True):
        labels = _labels(text, lambda named, rank=x.ndim: rank - named)  # type: ignore[misc]
        if len(labels) != x.ndim:
            raise ShapeError(
                f"{brief(text)} does not fit shape {x.shape}", "give one letter an axis"
            )
        uses.update(labels)
        terms.append(_without_repeats(x, labels))
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                name = "..." if label.isdigit() else label
                raise ShapeError(f"'{name}' has sizes {sizes[label]} and {size}", "make them equal")
    if not arrow:
        right = "..." + "".join(sorted(a for a in uses if uses[a] == 1 and a.isalpha()))
    result = _labels(right, lambda named: sum(label.isdigit() for label in sizes))
    if len(set(result)) < len(result) or not set(result) <= set(sizes):
        raise ArgumentError(f"cannot make {brief(right)}", "use the operands' letters, each once")
    stretched = [Term(broadcast(x, [sizes[a] for a in labels]), labels) for x, labels in terms]
    return stretched, result, sizes


def contract(spec: str, xs: Sequence[Tensor], matmul: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    terms, result, sizes = _read(spec, xs)

    def needed_after(pair: tuple[int, int]) -> set[str]:
        others = (term.labels for at, term in enumerate(terms) if at not in pair)
        return {*result, *itertools.chain(*others)}

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(sizes[label] for label in {*terms[pair[0]].labels, *terms[pair[1]].labels})

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        needed, a, b = needed_after(pair), terms[pair[0]], terms[pair[1]]
        a, b = a.keeping(needed | set(b.labels)), b.keeping(needed | set(a.labels))
        shared = [label for label in a.labels if label in b.labels]
        batch = [label for label in shared if label in needed]
        inner = [label for label in shared if label not in needed]
        rows = [label for label in a.labels if label not in shared]
        columns = [label for label in b.labels if label not in shared]
        each = [[label] for label in batch]
        product = matmul(a.arranged(*each, rows, inner), b.arranged(*each, inner, columns))
        labels = batch + rows + columns
        terms[pair[0]] = Term(reshape(product, [sizes[label] for label in labels]), labels)
        del terms[pair[1]]
    return terms[0].keeping(result).arranged(*[[label] for label in result])
