"""Prints a product: register tiles of rows by vectors, with the kernel's body as their epilogue."""

import functools
import operator
from collections.abc import Iterator, Sequence

from gradwire.cpu.frame import TYPES, Frame, Point
from gradwire.cpu.instructions import evaluate, weight
from gradwire.cpu.loops import emit_loops
from gradwire.dtypes import DType
from gradwire.lowering.kernels import Access, Instruction, Kernel, Store, coalesced
from gradwire.native.builder import Variable
from gradwire.native.target import Target
from gradwire.native.values import Index, Value

_PACKED_BYTES = 256 << 10  # Of the right operand at a time; it should stay in L2.
_L1_BYTES = 32 << 10
_MOST_ROWS = 12
_INLINE_EPILOGUE = 200  # Instructions for a whole tile; a longer epilogue becomes a loop.


def tile_width(
    columns: int, dtype: DType, target: Target, few_rows: bool = False
) -> tuple[int, int]:
    """Give the lanes of a vector and the vectors across a tile."""
    lanes = min(target.vector_bytes // max(dtype.itemsize, 4), 1 << (columns - 1).bit_length())
    most, needed = target.vector_registers // (4 if few_rows else 8), -(-columns // lanes)
    return lanes, _even_share(needed, most) if needed <= 3 * most else most


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts, none above `most`."""
    return -(-total // -(-total // most))


class _Product:
    """Here both operands have two axes: `a` is rows by depth, and `b` is depth by columns."""

    def __init__(self, frame: Frame, kernel: Kernel) -> None:
        assert kernel.product
        self.frame, self.function, self.kernel = frame, frame.function, kernel
        self.a, self.b, self.depth, self.dtype, self.given_panel = kernel.product
        self.type, itemsize = TYPES[self.dtype], self.dtype.itemsize
        self.rows, self.columns = kernel.shape[-2:]
        few_rows = self.rows <= 2 and not self.given_panel
        self.lanes, vectors = tile_width(self.columns, self.dtype, frame.target, few_rows)
        self.width = vectors * self.lanes
        # Totals fill the registers, so that each load feeds many multiplications.
        most_rows = min((frame.target.vector_registers - vectors - 2) // vectors, _MOST_ROWS)
        self.tile_rows = _even_share(self.rows, most_rows)

        self.block_depth = _even_share(
            self.depth, min(_PACKED_BYTES // (self.width * itemsize), 1024)
        )
        panel_bytes = self.block_depth * self.width * itemsize
        is_split, panels = self.block_depth < self.depth, -(-self.columns // self.width)
        self.block_panels = 1 if is_split else min(max(_PACKED_BYTES // panel_bytes, 1), panels)
        span = self.block_depth * abs(self.b.step) * itemsize
        scattered = self.rows > self.tile_rows and span > _L1_BYTES and self.b.step > self.width
        packs_b = self.b.strides[-1] != 1 or scattered
        self.packed = frame.scratch(panel_bytes * self.block_panels) if packs_b else None
        self.partial = frame.scratch(self.rows * self.width * itemsize) if is_split else None

    def matrix(self, pointer: Value, strides: tuple[int, int]) -> Access:
        return Access(self.frame.buffer_at(pointer, self.dtype), 0, strides)

    def part(self, matrix: Access, row: Index, column: Index) -> Access:
        corner = self.frame.address(matrix, Point({0: row, 1: column}))
        return self.matrix(corner, (matrix.strides[0], matrix.strides[1]))

    def copy(self, source: Access, target: Access, shape: tuple[int, int]) -> None:
        body, stores = (
            (Instruction("load", self.dtype, access=source),),
            (Store("set", (0,), target),),
        )
        emit_loops(self.frame, coalesced(Kernel(shape, body, stores)))

    def batches(self, axis: int, point: Point) -> Iterator[Point]:
        shape = self.kernel.shape
        if axis == len(shape) - 2:
            yield point
            return
        for index, _ in self.frame.blocks(shape[axis], 1, self.kernel.size * self.depth):
            yield from self.batches(axis + 1, point.at(axis, index))

    def emit(self) -> None:
        frame, itemsize = self.frame, self.dtype.itemsize
        # Walking down the columns of a large transposed operand would miss the cache at every step.
        far = abs(self.a.step) * itemsize * self.block_depth > 8 * _L1_BYTES and self.a.step != 1
        turned = (
            frame.scratch(self.rows * self.depth * itemsize)
            if far and self.columns > self.width
            else None
        )
        for point in self.batches(0, Point()):
            a = self.matrix(frame.address(self.a, point), (self.a.strides[-2], self.a.step))
            b = self.matrix(frame.address(self.b, point), (self.b.step, self.b.strides[-1]))
            if turned:
                self.copy(a, a := self.matrix(turned, (self.depth, 1)), (self.rows, self.depth))
            whole = self.columns - self.columns % self.width
            if whole:
                block = self.width * self.block_panels
                with self.function.loop(whole, block) as start:
                    stop = (start + block).at_most(whole)
                    self.emit_columns(point, a, b, start, stop, self.width)
            if whole < self.columns:
                self.emit_columns(point, a, b, whole, self.columns, self.columns - whole)

    def panels(self, start: Index, stop: Index) -> Iterator[Index]:
        if self.block_panels == 1 or isinstance(start, int):
            yield start
        else:
            with self.function.loop(stop, self.width, start) as column:
                yield column

    def emit_columns(
        self, point: Point, a: Access, b: Access, start: Index, stop: Index, count: int
    ) -> None:
        """Work through the panels from `start` to `stop`, which have `count` columns each."""
        frame, work = self.frame, self.kernel.size * self.depth // 16
        padded = -(-count // self.lanes) * self.lanes

        def panel(first: Index, column: Index) -> Access:
            if self.given_panel:
                start_of_panel = frame.address(b, Point()).offset(column * self.depth, self.type)
                return self.part(self.matrix(start_of_panel, (self.width, 1)), first, 0)
            if not self.packed:
                return self.part(b, first, column)
            return self.matrix(
                self.packed.offset((column - start) * self.block_depth, self.type), (padded, 1)
            )

        for first, depth in frame.blocks(self.depth, self.block_depth):
            for column in self.panels(start, stop) if self.packed else ():
                self.copy(self.part(b, first, column), panel(first, column), (depth, count))
            for row, rows in frame.blocks(self.rows, self.tile_rows, work):
                for column in self.panels(start, stop):
                    totals = self.multiply(
                        self.part(a, row, first), panel(first, column), rows, depth, count
                    )
                    self.finish(point, totals, row, column, count, first, depth)

    def vectors(self, count: int) -> list[tuple[int, int]]:
        return [(at, min(self.lanes, count - at)) for at in range(0, count, self.lanes)]

    def multiply(
        self, a: Access, b: Access, rows: int, depth: int, count: int
    ) -> list[list[Value]]:
        frame, vectors = self.frame, self.vectors(count)
        zero = self.function.constant(self.type, 0, self.lanes)
        # A small tile keeps several sets of totals, or each addition would wait for the last.
        size = rows * len(vectors)
        sets = max(8 // size, 1) if depth >= 32 else 1
        totals = [[[Variable(zero) for _ in vectors] for _ in range(rows)] for _ in range(sets)]
        for start, steps in frame.blocks(depth, depth if depth * size <= 64 else sets):
            for step in range(steps):
                point = Point({0: start + step})
                right = [
                    frame.load(b, point.along(1, at, self.lanes, n)).spread(self.lanes)
                    for at, n in vectors
                ]
                for row, line in enumerate(totals[step % sets]):
                    left = frame.load(a, Point({0: row, 1: start + step})).spread(self.lanes)
                    for total, vector in zip(line, right, strict=True):
                        if self.type.kind == "f":
                            total.set(left.intrinsic("fmuladd", vector, total.get()))
                        else:
                            total.set(left * vector + total.get())
        return [
            [
                functools.reduce(operator.add, map(Variable.get, same))
                for same in zip(*lines, strict=True)
            ]
            for lines in zip(*totals, strict=True)
        ]

    def finish(
        self,
        point: Point,
        totals: Sequence[Sequence[Value]],
        row: Index,
        column: Index,
        count: int,
        first: Index,
        depth: int,
    ) -> None:
        function, vectors, rank = self.function, self.vectors(count), len(self.kernel.shape)

        def epilogue(n: Index, at: Index, active: int, total: Value) -> None:
            here = point.at(rank - 2, row + n).along(rank - 1, column + at, self.lanes, active)
            evaluate(self.frame, self.kernel, here, {None: total if active > 1 else total.lane(0)})

        if (
            not self.partial
            and weight(self.kernel) * len(totals) * len(vectors) <= _INLINE_EPILOGUE
        ):
            for n, line in enumerate(totals):
                for (at, active), total in zip(vectors, line, strict=True):
                    epilogue(n, at, active, total)
            return
        if self.partial:
            tile = self.partial.offset(row * self.width, self.type)
        else:
            tile = function.array(self.type, self.tile_rows * self.width)
        for n, line in enumerate(totals):
            for (at, _), total in zip(vectors, line, strict=True):
                place = tile.offset(n * self.width + at, self.type)
                if self.partial:
                    total = (
                        function.index(first).eq(0).choose(0, place.load(self.type, self.lanes))
                        + total
                    )
                place.store(total)
        with function.when(function.index(first + depth).eq(self.depth)):
            for line_number, _ in self.frame.blocks(len(totals), 1):
                for start, active in self.frame.blocks(count, self.lanes):
                    place = tile.offset(line_number * self.width + start, self.type)
                    epilogue(line_number, start, active, place.load(self.type, self.lanes))


def emit_product(frame: Frame, kernel: Kernel) -> None:
    _Product(frame, kernel).emit()
