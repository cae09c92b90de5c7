"""Prints reductions and scans."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gradwire.cpu.accumulators import Accumulator, State, accumulator_for
from gradwire.cpu.frame import Frame, Point
from gradwire.cpu.instructions import evaluate
from gradwire.cpu.nest import UNROLL, Nest
from gradwire.dtypes import FLOAT32
from gradwire.lowering.kernels import Kernel
from gradwire.native.builder import Variable
from gradwire.native.values import BIT, U8, Index, Type, Value

_MOST_COLUMNS_IN_MEMORY = 1 << 16
_MOST_UNROLLED_TERMS = 49
_LONG_ROW = 2048


class Folds(Nest):
    def __init__(self, frame: Frame, kernel: Kernel) -> None:
        super().__init__(frame, kernel)
        self.accumulators = [
            accumulator_for(self.function, kernel, store, self.count) for store in self.folds
        ]
        self.is_rough = all(
            store.is_rough and kernel.body[store.args[0]].dtype == FLOAT32 for store in self.folds
        )
        is_dot = all(store.combine == "dot" for store in self.folds)
        self.is_window = is_dot and self.is_light and self.count <= _MOST_UNROLLED_TERMS

    def identities(self, lanes: int) -> list[State]:
        return [accumulator.identity(self.function, lanes) for accumulator in self.accumulators]

    def terms(self, point: Point, lanes: int = 0) -> list[State]:
        """Evaluate the body. Missing lanes hold the identity, where they would be combined."""
        values, states = evaluate(self.frame, self.kernel, point), list[State]()
        for access in self.kernel.reads() if self.is_light and not self.is_window else ():
            self.frame.stream(access, point)
        while lanes and point.lanes > lanes:
            half = point.lanes // 2
            for number in {store.args[0] for store in self.folds}:
                x = values[number].spread(point.lanes)
                values[number] = x.shuffle(range(half)) + x.shuffle(range(half, 2 * half))
            point = replace(point, lanes=half)
        point = replace(point, lanes=lanes or point.lanes)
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

    def extended(self, totals: Sequence[State], point: Point, lanes: int = 0) -> list[State]:
        terms = self.terms(point, lanes)
        return list(map(lambda one, a, b: one.extend(a, b), self.accumulators, totals, terms))

    def write(self, point: Point, states: Sequence[State]) -> None:
        for store, accumulator, state in zip(self.folds, self.accumulators, states, strict=True):
            self.frame.store(store.access, point, accumulator.result(state))

    def emit(self) -> None:
        size = 1 if self.axis is None else self.kernel.shape[self.axis]
        unroll = UNROLL if self.is_light and size >= self.lanes * UNROLL else 1
        inner_work = self.work // (self.kernel.size // self.count)
        if self.axis in self.kernel.axes and not self.is_scan:
            self.reduce_along_lanes(
                inner_work, unroll if size >= 8 * self.lanes or self.is_rough else 1
            )
            return
        self.share_a_loop(None)
        if self.axis in self.kernel.axes:
            for point in self.points(self.kept, Point(), self.work):
                self.scan_along_lanes(point, inner_work)
        elif (
            self.axis is not None
            and self.count > 16
            and not self.is_window
            and self.lanes * unroll < size <= _MOST_COLUMNS_IN_MEMORY
        ):
            self.fold_row_by_row(self.axis, inner_work * size)
        else:
            for point in self.points(self.kept, Point(), self.work, unroll):
                totals = _Totals(self.identities(point.lanes))
                for inner in self.terms_of(point, inner_work * point.lanes):
                    totals.set(self.combined(totals.get(), self.terms(inner)))
                    if self.is_scan:
                        self.write(inner, totals.get())
                if not self.is_scan:
                    self.write(point, totals.get())

    def terms_of(self, point: Point, work: int) -> Iterator[Point]:
        """A small window is unrolled, so that its weights can stay in registers."""
        if not self.is_window:
            yield from self.points(self.reduced, point, work)
            return
        for indices in itertools.product(*(range(self.kernel.shape[n]) for n in self.reduced)):
            yield replace(
                point, indices={**point.indices, **dict(zip(self.reduced, indices, strict=True))}
            )

    def reduced_to(self, width: int, point: Point, work: int, unroll: int) -> list[State]:
        """Reduce until only `width` lanes are left to combine."""
        widths = {self.lanes, self.lanes * unroll}
        totals, used = {lanes: _Totals(self.identities(lanes)) for lanes in widths}, set()
        for inner in self.points(self.reduced, point, work, unroll):
            lanes = self.lanes if self.is_rough else max(inner.lanes, self.lanes)
            used.add(lanes)
            totals[lanes].set(self.extended(totals[lanes].get(), inner, lanes))
        lanes = max(used)
        states = totals[lanes].get()
        while lanes > width:
            lanes //= 2
            low, high = (_shuffled(states, range(start, start + lanes)) for start in (0, lanes))
            states = self.combined(low, high)
            if lanes in used:
                states = self.combined(states, totals[lanes].get())
        return states

    def across_lanes(self, rows: list[list[State]]) -> list[State]:
        """Combine the lanes of each of these into one lane of the result."""
        lanes = len(rows)
        while half := len(rows) // 2:
            low = [lane + lanes - half if lane & half else lane for lane in range(lanes)]
            high = [pick + half for pick in low]
            rows = [
                self.combined(_shuffled(a, low, b), _shuffled(a, high, b))
                for a, b in zip(rows[:half], rows[half:], strict=True)
            ]
        return rows[0]

    def reduce_along_lanes(self, work: int, unroll: int) -> None:
        """Neighbouring results share the steps that combine a vector's lanes."""
        frame, function, shape = self.frame, self.function, self.kernel.shape
        widest = max(one.state_type.bits for one in self.accumulators)
        group = min(self.lanes, frame.target.vector_bytes * 8 // max(widest, 32))
        if not self.kept or shape[axis := self.kept[-1]] < group or self.count > _LONG_ROW:
            self.share_a_loop(None)
            for point in self.points(self.kept, Point(), self.work):
                self.write(point, self.reduced_to(1, point, work, unroll))
            return
        self.share_a_loop(axis)
        size, rows = shape[axis], _InMemory(self.accumulators, group * group, function.array)
        low, high = self.shares.get(axis) or (0, size)
        for outer in self.points(self.kept[:-1], Point(), self.work):
            with function.loop(high, group, low) as first:
                frame.poll(work * size)
                count = (size - first).at_most(group)
                with function.loop(count) as line:
                    states = self.reduced_to(group, outer.at(axis, first + line), work, unroll)
                    rows.put(line * group, states)
                level = [rows.get(line * group, group) for line in range(group)]
                totals = self.across_lanes(level)
                for active in sorted({group, size % group or group}):
                    with function.when(count.eq(active)):
                        states = totals if active > 1 else _shuffled(totals, [0])
                        self.write(outer.along(axis, first, group, active), states)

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

    def taken_in(self, totals: list[State], points: Sequence[Point]) -> list[State]:
        if self.is_scan:
            for point in points:
                self.write(point, totals := self.combined(totals, self.terms(point)))
            return totals
        # The totals join last, or each row would wait for the one before.
        return self.combined(
            totals, functools.reduce(self.extended, points[1:], self.terms(points[0]))
        )

    def fold_row_by_row(self, axis: int, work: int) -> None:
        """Keep a whole row of totals in memory, so that a wide matrix is read in order."""
        frame, shape = self.frame, self.kernel.shape
        row = _InMemory(
            self.accumulators,
            shape[axis] + self.lanes,
            lambda type, count: frame.scratch(count * type.bits // 8),
        )
        *slower, down = self.reduced
        for outer in self.points([one for one in self.kept if one != axis], Point(), self.work):
            for point in self.points([axis], outer, 0):
                row.put(point.indices[axis], self.identities(point.lanes))
            for middle in self.points(slower, outer, work):
                for first, count in frame.blocks(shape[down], UNROLL if self.is_light else 1, work):
                    for point in self.points([axis], middle, 0):
                        states = row.get(point.indices[axis], point.lanes)
                        states = self.taken_in(
                            states, [point.at(down, first + n) for n in range(count)]
                        )
                        row.put(point.indices[axis], states)
            for point in () if self.is_scan else self.points([axis], outer, 0):
                self.write(point, row.get(point.indices[axis], point.lanes))


class _InMemory:
    """Room for `count` lanes of the states of all a kernel's accumulators."""

    def __init__(
        self, accumulators: Sequence[Accumulator], count: int, reserve: Callable[[Type, int], Value]
    ) -> None:
        self._types = [one.state_type for one in accumulators]
        self._stored = [U8 if type == BIT else type for type in self._types]
        self._rows = [
            [reserve(type, count) for _ in one.neutral]
            for one, type in zip(accumulators, self._stored, strict=True)
        ]

    def get(self, at: Index, lanes: int) -> list[State]:
        return [
            [row.offset(at, stored).load(stored, lanes).to(type) for row in rows]
            for type, stored, rows in zip(self._types, self._stored, self._rows, strict=True)
        ]

    def put(self, at: Index, states: Sequence[State]) -> None:
        for stored, rows, state in zip(self._stored, self._rows, states, strict=True):
            for row, part in zip(rows, state, strict=True):
                row.offset(at, stored).store(part.to(stored))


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
