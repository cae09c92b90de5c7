"""Prints the innermost loop of a product, which adds to one tile's sums."""

import functools
import operator
from collections.abc import Sequence

from gradwire.cpu.epilogue import Tile
from gradwire.cpu.frame import TYPES, Frame, Point
from gradwire.lowering.kernels import Access
from gradwire.native.builder import Variable
from gradwire.native.values import Index, Value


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
        self.size = tile.rows * len(tile.vectors)
        # A small tile keeps several sets of totals, or each addition would wait for the last.
        sets = max(8 // self.size, 1) if depth >= 32 else 1
        self.sets = [
            [[Variable(zero) for _ in tile.vectors] for _ in range(tile.rows)] for _ in range(sets)
        ]

    def step(self, lines: Sequence[Access], start: Index, k: Index, number: int) -> None:
        frame, lanes, here = self.frame, self.tile.lanes, Point({0: start + k})
        places = [here.along(1, at, lanes, active) for at, active in self.tile.vectors]
        right = [frame.load(self.b, place).spread(lanes) for place in places]
        for (at, _), vector in zip(self.tile.vectors, right, strict=True) if self.packed else ():
            assert self.packed
            frame.store(self.packed, here.along(1, at, lanes, lanes), vector)
        for strip in self.ahead:
            frame.prefetch(frame.address(strip, here))
        for line, totals in zip(lines, self.sets[number % len(self.sets)], strict=True):
            left = frame.load(line, Point({1: k})).spread(lanes)
            for total, vector in zip(totals, right, strict=True):
                total.set(_multiply_add(left, vector, total.get()))

    def add(self, lines: Sequence[Access], start: Index, first: Index, count: Index) -> None:
        """Take `count` steps from `first`, along `lines` that begin at `start` in `b`."""
        function, sets = self.frame.function, len(self.sets)
        if isinstance(count, int):
            unroll = count if count * self.size <= 64 else sets
            for at, length in self.frame.blocks(count, unroll) if count else ():
                for number in range(length):
                    self.step(lines, start, first + at + number, number)
            return
        whole = count / sets * sets
        for low, high, length in [(function.index(0), whole, sets), (whole, count, 1)][:sets]:
            with function.loop(high, length, low) as at:
                for number in range(length):
                    self.step(lines, start, first + at + number, number)

    def get(self) -> list[list[Value]]:
        return [
            [
                functools.reduce(operator.add, map(Variable.get, same))
                for same in zip(*lines, strict=True)
            ]
            for lines in zip(*self.sets, strict=True)
        ]


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    return x.intrinsic("fmuladd", y, total) if x.type.kind == "f" else x * y + total
