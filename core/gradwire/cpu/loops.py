"""Prints every kernel but the products: picks the axis to vectorise, and builds the loops."""

import math
from collections.abc import Iterator, Sequence

from gradwire.cpu.accumulators import State, accumulator_for
from gradwire.cpu.frame import (
    ENOUGH_PARTS,
    LARGEST_SHUFFLED_STRIDE,
    Frame,
    Point,
    Share,
    stored_type,
)
from gradwire.cpu.instructions import evaluate, interleaved, weight
from gradwire.dtypes import BOOL
from gradwire.lowering.kernels import NO_BUFFER, SCANS, Access, Kernel, Store
from gradwire.native.builder import Variable
from gradwire.native.values import BIT, U8, Index, Value

_UNROLL = 4  # Independent accumulators, to hide the latency of combining.
_WORTH_UNROLLING = 1024
_SHARED_RUN = 256  # Elements: a whole number of unrolled vectors of any type.
_MOST_COLUMNS_IN_MEMORY = 1 << 16


def _index_varies(kernel: Kernel, store: Store, axis: int) -> bool:
    varies: list[bool] = []
    for one in kernel.body:
        moves = one.access is not None and one.access.strides[axis] != 0
        varies.append(moves or any(varies[n] for n in one.args))
    return varies[store.args[1]]


def _transposable(kernel: Kernel, axis: int) -> tuple[int, list[Access]] | None:
    """Find the loads that jump along `axis` but are contiguous along one other axis."""
    loads = [one.access for one in kernel.body if one.op == "load" and one.access]
    jumping = [
        a for a in loads if abs(a.strides[axis]) > LARGEST_SHUFFLED_STRIDE and 1 in a.strides
    ]
    if not (jumping and kernel.is_map) or kernel.shape[other := jumping[0].strides.index(1)] < 4:
        return None
    return other, [access for access in jumping if access.strides[other] == 1]


class _Loops:
    def __init__(self, frame: Frame, kernel: Kernel) -> None:
        self.frame, self.function, self.kernel = frame, frame.function, kernel
        sizes = [one.dtype.itemsize for one in kernel.body if one.dtype != BOOL]
        self.full_lanes = frame.target.vector_bytes // min(
            max(sizes, default=1), max(min(sizes, default=1), 4)
        )
        self.folds = [store for store in kernel.stores if store.combine not in ("set", "scatter")]
        self.count = math.prod(kernel.shape[axis] for axis in kernel.axes)
        self.accumulators = [accumulator_for(kernel, store, self.count) for store in self.folds]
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
        staged = (_transposable(kernel, axis) or (0, []))[1]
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
            cost += 3 * math.log2(lanes) * len(self.folds) / (1 if self.is_scan else vectors)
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
            for index, active in self.frame.blocks(stop, lanes, work, start, share):
                inner = point.along(axis, index, lanes, active)
                yield from self.points(axes[1:], inner, work // size * active, unroll)

    def repeats_a_row(self) -> bool:
        kernel, axis = self.kernel, self.axis
        if axis is None or len(kernel.body) != 1 or not (source := kernel.body[0].access):
            return False
        steps = [access.strides[axis] for access in kernel.accesses()]
        return kernel.size >= _WORTH_UNROLLING and 0 in source.strides and set(steps) == {1}

    def emit(self) -> None:
        kernel = self.kernel
        self.work = kernel.size * max(weight(kernel) // 4, 1)
        found = None if self.axis is None else _transposable(kernel, self.axis)
        self.share_a_loop(found[0] if found else None)
        if self.folds:
            self.emit_folds()
        elif self.axis is not None and found:
            self.emit_transposing(self.axis, *found)
        else:
            # A long formula is one chain of steps. Two side by side keep the processor busy.
            unroll = 2 if 25 <= weight(kernel) <= 80 and kernel.size >= _WORTH_UNROLLING else 1
            if self.repeats_a_row():  # Loads in a batch wait less on the stores before them.
                unroll = _UNROLL
            for point in self.points(self.kept, Point(), self.work, unroll):
                values = evaluate(self.frame, kernel, point)
                for store in kernel.stores:
                    if store.combine == "scatter":
                        self.add_into(store.access, point, *(values[n] for n in store.args))

    def add_into(self, access: Access, point: Point, term: Value, index: Value) -> None:
        frame = self.frame
        there = frame.buffer_at(frame.address(access, point, index), frame.dtype(access))
        place, here = (
            Access(there, 0, access.strides),
            Point({}, point.axis, point.lanes, point.active),
        )
        frame.store(place, here, frame.load(place, here) + term)

    def emit_transposing(self, axis: int, other: int, accesses: Sequence[Access]) -> None:
        """Work in square tiles, which are turned in registers."""
        frame, shape, lanes = self.frame, self.kernel.shape, self.lanes
        outer = [one for one in self.kept if one not in (axis, other)]
        down, across, work = (
            self.shares.get(other),
            self.shares.get(axis),
            shape[axis] * shape[other],
        )
        for point in self.points(outer, Point(), self.work):
            for row, rows in frame.blocks(shape[other], lanes, work, share=down):
                for column, columns in frame.blocks(shape[axis], lanes, share=across):
                    sources = [
                        point.at(axis, column + min(n, columns - 1)).along(other, row, lanes, rows)
                        for n in range(lanes)
                    ]
                    tiles = {
                        access: _transposed(
                            [frame.load(access, at).spread(lanes) for at in sources]
                        )[:rows]
                        for access in accesses
                    }
                    for line, given in self.lines(tiles, rows):
                        here = point.at(other, row + line).along(axis, column, lanes, columns)
                        loaded: dict[Access | None, Value] = {
                            access: x if columns > 1 else x.lane(0) for access, x in given.items()
                        }
                        evaluate(frame, self.kernel, here, loaded)

    def lines(
        self, tiles: dict[Access, list[Value]], rows: int
    ) -> Iterator[tuple[Index, dict[Access, Value]]]:
        """A short body is printed for each line of the tiles. A long one loops over them."""
        if weight(self.kernel) <= 2:
            for line in range(rows):
                yield line, {access: tile[line] for access, tile in tiles.items()}
            return
        spilled = {}
        for access, tile in tiles.items():
            type = stored_type(self.frame.dtype(access))
            spilled[access] = self.function.array(type, rows * self.lanes), type, tile[0].type
            for line, vector in enumerate(tile):
                spilled[access][0].offset(line * self.lanes, type).store(vector.to(type))
        for at, _ in self.frame.blocks(rows, 1):
            yield (
                at,
                {
                    access: memory.offset(at * self.lanes, stored).load(stored, self.lanes).to(own)
                    for access, (memory, stored, own) in spilled.items()
                },
            )

    def identities(self, lanes: int) -> list[State]:
        return [accumulator.identity(self.function, lanes) for accumulator in self.accumulators]

    def terms(self, point: Point) -> list[State]:
        """Evaluate the body. Missing lanes hold the identity, where they would be combined."""
        values, states = evaluate(self.frame, self.kernel, point), list[State]()
        mask = self.frame.mask(point) if point.axis in self.kernel.axes else None
        for store, accumulator in zip(self.folds, self.accumulators, strict=True):
            state = [
                part.spread(point.lanes)
                for part in accumulator.lift(*(values[n] for n in store.args))
            ]
            states.append(
                [mask.choose(part, n) for part, n in zip(state, accumulator.neutral, strict=True)]
                if mask
                else state
            )
        return states

    def combined(self, earlier: Sequence[State], later: Sequence[State]) -> list[State]:
        return list(map(lambda one, a, b: one.combine(a, b), self.accumulators, earlier, later))

    def write(self, point: Point, states: Sequence[State]) -> None:
        for store, accumulator, state in zip(self.folds, self.accumulators, states, strict=True):
            self.frame.store(store.access, point, accumulator.result(state))

    def emit_folds(self) -> None:
        size = 1 if self.axis is None else self.kernel.shape[self.axis]
        unroll = _UNROLL if weight(self.kernel) <= 12 and size >= self.lanes * _UNROLL else 1
        inner_work = self.work // (self.kernel.size // self.count)
        if self.axis in self.kernel.axes:
            for point in self.points(self.kept, Point(), self.work):
                if self.is_scan:
                    self.scan_along_lanes(point, inner_work)
                else:
                    self.reduce_along_lanes(
                        point, inner_work, unroll if size >= 8 * self.lanes else 1
                    )
        elif (
            self.axis is not None
            and self.count > 16
            and self.lanes * unroll < size <= _MOST_COLUMNS_IN_MEMORY
        ):
            self.fold_row_by_row(self.axis, inner_work * size)
        else:
            if self.repeats_a_row():  # Loads in a batch wait less on the stores before them.
                unroll = _UNROLL
            for point in self.points(self.kept, Point(), self.work, unroll):
                totals = _Totals(self.identities(point.lanes))
                for inner in self.points(self.reduced, point, inner_work * point.lanes):
                    totals.set(self.combined(totals.get(), self.terms(inner)))
                    if self.is_scan:
                        self.write(inner, totals.get())
                if not self.is_scan:
                    self.write(point, totals.get())

    def reduce_along_lanes(self, point: Point, work: int, unroll: int) -> None:
        widths = {1, self.lanes, self.lanes * unroll}
        totals, used = {lanes: _Totals(self.identities(lanes)) for lanes in widths}, set()
        for inner in self.points(self.reduced, point, work, unroll):
            used.add(inner.lanes)
            totals[inner.lanes].set(self.combined(totals[inner.lanes].get(), self.terms(inner)))
        lanes = max(used)
        states = totals[lanes].get()
        while lanes > 1:
            lanes //= 2
            low, high = (_shuffled(states, range(start, start + lanes)) for start in (0, lanes))
            states = self.combined(low, high)
            if lanes in used:
                states = self.combined(states, totals[lanes].get())
        self.write(point, states)

    def scan_along_lanes(self, point: Point, work: int) -> None:
        carry = _Totals(self.identities(1))
        for inner in self.points(self.reduced, point, work):
            lanes, states, span = inner.lanes, self.terms(inner), 1
            while span < inner.active:
                picks = [lane - span if lane >= span else lanes for lane in range(lanes)]
                states = self.combined(_shuffled(states, picks, self.identities(lanes)), states)
                span *= 2
            self.write(inner, self.combined(carry.get(), states))
            carry.set(self.combined(carry.get(), _shuffled(states, [inner.active - 1])))

    def fold_row_by_row(self, axis: int, work: int) -> None:
        """Keep a whole row of totals in memory, so that a wide matrix is read in order."""
        size = self.kernel.shape[axis] + self.lanes
        types = [U8 if one.state_type == BIT else one.state_type for one in self.accumulators]
        rows = [
            [self.frame.scratch(size * type.bits // 8) for _ in one.neutral]
            for one, type in zip(self.accumulators, types, strict=True)
        ]

        def get(point: Point) -> list[State]:
            return [
                [
                    row.offset(point.indices[axis], type).load(type, point.lanes).to(one.state_type)
                    for row in parts
                ]
                for one, type, parts in zip(self.accumulators, types, rows, strict=True)
            ]

        def put(point: Point, states: Sequence[State]) -> None:
            for type, parts, state in zip(types, rows, states, strict=True):
                for row, part in zip(parts, state, strict=True):
                    row.offset(point.indices[axis], type).store(part.to(type))

        for outer in self.points([one for one in self.kept if one != axis], Point(), self.work):
            for point in self.points([axis], outer, 0):
                put(point, self.identities(point.lanes))
            for point in self.points([*self.reduced, axis], outer, work):
                put(point, states := self.combined(get(point), self.terms(point)))
                if self.is_scan:
                    self.write(point, states)
            for point in () if self.is_scan else self.points([axis], outer, 0):
                self.write(point, get(point))


class _Totals:
    """The running states of all a kernel's accumulators."""

    def __init__(self, initial: Sequence[State]) -> None:
        self._variables = [[Variable(part) for part in state] for state in initial]

    def get(self) -> list[State]:
        return [[variable.get() for variable in state] for state in self._variables]

    def set(self, states: Sequence[State]) -> None:
        for variables, state in zip(self._variables, states, strict=True):
            for variable, part in zip(variables, state, strict=True):
                variable.set(part)


def _shuffled(
    states: Sequence[State], picks: Sequence[int], others: Sequence[State] = ()
) -> list[State]:
    return [
        [part.shuffle(picks, others[at][n] if others else None) for n, part in enumerate(state)]
        for at, state in enumerate(states)
    ]


def _transposed(rows: list[Value]) -> list[Value]:
    """Turn a square by interleaving its halves, once for each bit of its size."""
    size, half = len(rows), len(rows) // 2
    zips = [[start + lane // 2 + lane % 2 * size for lane in range(size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[n].shuffle(picks, rows[n + half]) for n in range(half) for picks in zips]
    return rows


def emit_loops(frame: Frame, kernel: Kernel) -> None:
    _Loops(frame, kernel).emit()
