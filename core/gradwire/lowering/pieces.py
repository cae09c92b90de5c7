"""Rewrites the large kernels whose loops, as they stand, could not be shared between threads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradwire.dtypes import FLOAT32, FLOAT64
from gradwire.lowering.kernels import (
    Access,
    Body,
    Buffer,
    Instruction,
    Kernel,
    Store,
    coalesced,
    row_major,
)

_WORTH_CUTTING = 1 << 19
_PIECES = 16
_VECTOR = 64  # Elements. Pieces are whole vectors, where they are long enough.


def _axis_to_cut(kernel: Kernel) -> int | None:
    """The reduced axis that is outermost in memory, unless there are results enough to share."""
    folds = {store.combine for store in kernel.stores} - {"set"}
    if kernel.size < _WORTH_CUTTING or not folds or folds - {"sum", "dot", "max", "min"}:
        return None

    def distance(axis: int) -> int:
        return sum(abs(access.strides[axis]) for access in kernel.reads())

    kept = [axis for axis in range(len(kernel.shape)) if axis not in kernel.axes]
    long = [axis for axis in kernel.axes if kernel.shape[axis] >= 16 * _PIECES]
    if not long:
        return None
    axis = max(long, key=distance)
    outer = math.prod(kernel.shape[one] for one in kept if distance(one) > distance(axis))
    results = math.prod(kernel.shape[one] for one in kept)
    return axis if outer < _PIECES // 2 and results <= 4 * kernel.shape[axis] else None


def _in_pieces(kernel: Kernel, axis: int, buffers: list[Buffer]) -> Iterator[Kernel]:
    """The number of pieces is fixed, so that a sum is the same on any number of threads."""
    size = kernel.shape[axis]
    length = size // _PIECES
    length -= length % _VECTOR if length >= 16 * _VECTOR else 0
    count, rest = divmod(size, length)
    kept = [1 if one in kernel.axes else n for one, n in enumerate(kernel.shape)]
    totals_shape = (count + bool(rest), *kept)
    body, stores, last_body, last_stores = Body(kernel.body), [], Body(), []
    totals: dict[int, Access] = {}
    for store in kernel.stores:
        if store.combine == "set":
            stores.append(store)
            continue
        (term,), dtype = store.args, kernel.body[store.args[0]].dtype
        if store.combine == "sum" and dtype == FLOAT32:
            term = body.add(Instruction("cast", dtype := FLOAT64, (term,)))
        totals[len(buffers)] = place = Access(len(buffers), 0, row_major(totals_shape))
        buffers.append(Buffer(dtype, math.prod(totals_shape)))
        stores.append(Store(store.combine, (term,), place._replace(strides=place.strides[1:])))
        total = last_body.add(Instruction("load", dtype, access=place))
        result = store.access._replace(strides=(0, *store.access.strides))
        last_stores.append(Store(store.combine, (total,), result))
    partial = replace(kernel, body=body.finish(), stores=tuple(stores))

    def pieces(first: int, number: int, each: int) -> Kernel:
        def moved(access: Access) -> Access:
            place = totals.get(access.buffer)
            step = place.strides[0] if place else access.strides[axis] * length
            offset = access.offset + first * step
            return access._replace(offset=offset, strides=(step, *access.strides))

        shape = (number, *kernel.shape[:axis], each, *kernel.shape[axis + 1 :])
        return coalesced(partial.remapped(moved, shape=shape, axes=[n + 1 for n in kernel.axes]))

    yield pieces(0, count, length)
    if rest:
        yield _reducing(pieces(count, 1, rest))
    yield coalesced(Kernel(totals_shape, last_body.finish(), tuple(last_stores), (0,)))


def _reducing(kernel: Kernel) -> Kernel:
    """A reduction of one term has lost its axis, and is a copy."""
    stores = tuple(store._replace(combine="set") for store in kernel.stores)
    return kernel if kernel.axes else replace(kernel, stores=stores)


def cut_reductions(kernels: Sequence[Kernel], buffers: list[Buffer]) -> list[Kernel]:
    found: list[Kernel] = []
    for kernel in kernels:
        axis = _axis_to_cut(kernel)
        found += [kernel] if axis is None else _in_pieces(kernel, axis, buffers)
    return found
