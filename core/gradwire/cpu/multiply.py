"""Prints the innermost loop of a product, which adds to one tile's sums."""

import functools
import operator
from collections.abc import Sequence

from gradwire.cpu.epilogue import Tile
from gradwire.cpu.frame import TYPES, Frame, Point
from gradwire.lowering.kernels import Access
from gradwire.native.builder import Variable
from gradwire.native.values import Index, Value

_MOST_UNROLLED = 64  # Multiplications.


class Sums:
    """A tile's sums, in registers. What it reads of `b` is also written to `packed`."""

    def __init__(
        self,
        frame: Frame,
        tile: Tile,
        depth: int,
        b: Access,
        ahead: Sequence[Access],
        packed: Access | None,
    ) -> None:
        self.frame, self.tile, self.b, self.ahead, self.packed = frame, tile, b, ahead, packed
        zero = frame.function.constant(TYPES[frame.dtype(b)], 0, tile.lanes)
        # Without mask registers, a short last vector is read whole, overlapping the one before.
        at, active = tile.vectors[-1]
        self.overlap = tile.lanes - active if at and frame.target.vector_bytes < 64 else 0
        self.reads = [*tile.vectors[:-1], (at - self.overlap, active + self.overlap)]
        self.size = tile.rows * len(tile.vectors)
        # A small tile keeps several sets of totals, or each addition would wait for the last.
        sets = max(8 // self.size, 1) if depth >= 32 else 1
        self.sets = [
            [[Variable(zero) for _ in tile.vectors] for _ in range(tile.rows)] for _ in range(sets)
        ]

    def step(self, lines: Sequence[Access], start: Index, k: Index, number: int) -> None:
        frame, lanes, here = self.frame, self.tile.lanes, Point({0: start + k})
        places = [here.along(1, at, lanes, active) for at, active in self.reads]
        right = [frame.load(self.b, place).spread(lanes) for place in places]
        for (at, _), vector in zip(self.reads, right, strict=True) if self.packed else ():
            assert self.packed
            frame.store(self.packed, here.along(1, at, lanes, lanes), vector)
        for strip in self.ahead:
            frame.prefetch(frame.address(strip, here))
        for line, totals in zip(lines, self.sets[number % len(self.sets)], strict=True):
            left = frame.load(line, Point({1: k})).spread(lanes)
            for total, vector in zip(totals, right, strict=True):
                total.set(multiply_add(left, vector, total.get()))

    def add(self, lines: Sequence[Access], start: Index, first: Index, count: Index) -> None:
        """Take `count` steps from `first`, along `lines` that begin at `start` in `b`."""
        function, sets = self.frame.function, len(self.sets)
        if isinstance(count, int) and count * self.size <= _MOST_UNROLLED:
            whole: Index = 0
        else:
            whole = count // sets * sets if isinstance(count, int) else count / sets * sets
            with function.loop(whole, sets, hot=True) as at:
                for number in range(sets):
                    self.step(lines, start, first + at + number, number)
        if isinstance(count, int) and isinstance(whole, int):
            for k in range(whole, count):
                self.step(lines, start, first + k, k)
        elif sets > 1:
            with function.loop(count, 1, whole) as at:
                self.step(lines, start, first + at, 0)

    def get(self) -> list[list[Value]]:
        totals = [
            [
                functools.reduce(operator.add, map(Variable.get, same))
                for same in zip(*lines, strict=True)
            ]
            for lines in zip(*self.sets, strict=True)
        ]
        lanes = self.tile.lanes
        for line in totals if self.overlap else ():
            line[-1] = line[-1].shuffle([min(n + self.overlap, lanes - 1) for n in range(lanes)])
        return totals


def multiply_add(x: Value, y: Value, total: Value) -> Value:
    return x.intrinsic("fmuladd", y, total) if x.type.kind == "f" else x * y + total
