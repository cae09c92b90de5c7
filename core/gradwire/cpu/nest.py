"""The loops of a kernel: their order, the one that is vectorised, and the one that is shared."""

import math
from collections.abc import Iterator, Sequence

from gradwire.cpu.frame import (
    ENOUGH_PARTS,
    LARGEST_SHUFFLED_STRIDE,
    Frame,
    Point,
    Share,
)
from gradwire.cpu.instructions import interleaved, weight
from gradwire.dtypes import BOOL
from gradwire.lowering.kernels import NO_BUFFER, SCANS, Access, Kernel, Store

UNROLL = 4  # Independent accumulators, to hide the latency of combining.
_LIGHT_BODY = 12  # Instructions.
_SHARED_RUN = 256  # Elements: a whole number of unrolled vectors of any type.


def _index_varies(kernel: Kernel, store: Store, axis: int) -> bool:
    varies: list[bool] = []
    for one in kernel.body:
        moves = one.access is not None and one.access.strides[axis] != 0
        varies.append(moves or any(varies[n] for n in one.args))
    return varies[store.args[1]]


def transposable(kernel: Kernel, axis: int) -> tuple[int, list[Access]] | None:
    """Find the loads that jump along `axis` but are contiguous along one other axis."""
    loads = [one.access for one in kernel.body if one.op == "load" and one.access]
    jumping = [
        a for a in loads if abs(a.strides[axis]) > LARGEST_SHUFFLED_STRIDE and 1 in a.strides
    ]
    if not (jumping and kernel.is_map) or kernel.shape[other := jumping[0].strides.index(1)] < 4:
        return None
    return other, [access for access in jumping if access.strides[other] == 1]


class Nest:
    def __init__(self, frame: Frame, kernel: Kernel) -> None:
        self.frame, self.function, self.kernel = frame, frame.function, kernel
        sizes = [one.dtype.itemsize for one in kernel.body if one.dtype != BOOL]
        self.full_lanes = frame.target.vector_bytes // min(
            max(sizes, default=1), max(min(sizes, default=1), 4)
        )
        self.folds = [store for store in kernel.stores if store.combine not in ("set", "scatter")]
        self.count = math.prod(kernel.shape[axis] for axis in kernel.axes)
        self.is_light = weight(kernel) <= _LIGHT_BODY
        self.work = kernel.size * max(weight(kernel) // 4, 1)
        self.is_scan = any(store.combine in SCANS for store in self.folds)
        self.axis = min([None, *reversed(range(len(kernel.shape)))], key=self.cost_along)
        self.lanes = self.lanes_along(self.axis)

        def distance(axis: int) -> int:
            reference = kernel.stores[:1] if kernel.is_map else ()
            accesses = [store.access for store in reference] or kernel.accesses()
            return -sum(abs(access.strides[axis]) for access in accesses)

        order = sorted(range(len(kernel.shape)), key=distance)
        self.kept = [axis for axis in order if axis not in kernel.axes]
        self.reduced = [axis for axis in order if axis in kernel.axes]
        self.shares: dict[int, Share | None] = {}

    def share_a_loop(self, tiled: int | None) -> None:
        """Cut the outermost loop that is long enough, of those that never write a place twice."""
        shape = self.kernel.shape
        grains = {
            axis: _SHARED_RUN if axis == self.axis else self.lanes if axis == tiled else 1
            for axis in self.kept
            if all(store.access.strides[axis] for store in self.kernel.stores)
        }
        if grains:
            axis = max(grains, key=lambda one: min(shape[one] // grains[one], ENOUGH_PARTS))
            self.shares[axis] = self.frame.share(shape[axis], grains[axis])

    def lanes_along(self, axis: int | None) -> int:
        size = 1 if axis is None else self.kernel.shape[axis]
        return min(self.full_lanes, 1 << (size - 1).bit_length())

    def cost_along(self, axis: int | None) -> float:
        """Estimate the instructions for each point, were the vectors to lie along `axis`."""
        kernel, lanes = self.kernel, self.lanes_along(axis)
        cost = float(weight(kernel) + len(kernel.stores))
        if axis is None:
            return cost
        if lanes == 1 or any(
            store.combine == "scatter"
            and (_index_varies(kernel, store, axis) or not store.access.strides[axis])
            for store in kernel.stores
        ):
            return math.inf
        staged = (transposable(kernel, axis) or (0, []))[1]
        for access in kernel.reads():
            stride = abs(access.strides[axis]) * (access.buffer != NO_BUFFER)
            cost += (
                4
                if access in staged
                else 2 * lanes
                if stride > LARGEST_SHUFFLED_STRIDE
                else max(2 * stride - 2, 0)
            )
        for group in (
            *interleaved(kernel.stores, axis),
            *([s] for s in kernel.stores if self.is_scan or s.combine == "scatter"),
        ):
            stride = abs(group[0].access.strides[axis])
            cost += stride - 1 if stride == len(group) else 3 * lanes
        size = kernel.shape[axis]
        vectors = -(-size // lanes)
        if axis in kernel.axes:
            across = 3 * math.log2(lanes)
            cost += len(self.folds) * (across if self.is_scan else min(across, 6) / vectors)
        return cost * vectors / size

    def points(
        self, axes: Sequence[int], point: Point, work: int, unroll: int = 1
    ) -> Iterator[Point]:
        """Loop over `axes`, in order; `work` is the number of points under them."""
        if not axes:
            yield point
            return
        axis, size = axes[0], self.kernel.shape[axes[0]]
        share = self.shares.get(axis)
        if axis != self.axis:
            for index, _ in self.frame.blocks(size, 1, work, share=share):
                yield from self.points(axes[1:], point.at(axis, index), work // size, unroll)
            return
        wide = self.lanes * unroll
        unrolled = size - size % wide if unroll > 1 else 0
        for start, stop, lanes in ((0, unrolled, wide), (unrolled, size, self.lanes)):
            blocks = self.frame.blocks(stop, lanes, work, start, share)
            if axis in self.kernel.axes and self.is_light and stop - start < UNROLL * lanes:
                blocks = ((at, min(lanes, stop - at)) for at in range(start, stop, lanes))
            for index, active in blocks:
                inner = point.along(axis, index, lanes, active)
                yield from self.points(axes[1:], inner, work // size * active, unroll)
