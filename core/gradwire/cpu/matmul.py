"""Prints a product: register tiles of rows by vectors, with the kernel's body as their epilogue."""

import functools
import operator
from collections.abc import Iterator
from contextlib import nullcontext

from gradwire.cpu.epilogue import Tile
from gradwire.cpu.frame import ENOUGH_PARTS, TYPES, Frame, Point, Share
from gradwire.cpu.loops import emit_loops
from gradwire.dtypes import DType
from gradwire.lowering.kernels import Access, Instruction, Kernel, Store, coalesced
from gradwire.native.builder import Variable
from gradwire.native.target import Target
from gradwire.native.values import Index, Value

_PACKED_BYTES = 256 << 10  # Of the right operand at a time; it should stay in L2.
_L1_BYTES = 32 << 10
_MOST_ROWS = 12
_TILES_FOR_A_PACKING = 16
_LINE_BYTES = 64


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
        self.b_bytes = self.depth * self.columns * itemsize
        # Roots and quotients have their own unit, which works while the next tile is multiplied.
        divides = any(one.op in ("sqrt", "divide") for one in kernel.body)
        self.defers = (
            divides
            and not is_split
            and self.rows > self.tile_rows
            and self.depth >= 2 * self.tile_rows
        )
        self.partial = frame.scratch(self.rows * self.width * itemsize) if is_split else None

        # Walking down the columns of a large transposed operand would miss the cache at every step.
        far = abs(self.a.step) * itemsize * self.block_depth > 8 * _L1_BYTES and self.a.step != 1
        turns_a = far and self.columns > self.width
        self.turned = frame.scratch(self.rows * self.depth * itemsize) if turns_a else None
        self.shares = self.share_a_loop()

    def share_a_loop(self) -> dict[int, Share | None]:
        """Cut the longest loop. Each share of the rows packs all of `b`, so it needs many rows."""
        shape = self.kernel.shape
        rows, columns = len(shape) - 2, len(shape) - 1
        grains = dict.fromkeys(range(rows), 1)
        row_grain = self.tile_rows * (_TILES_FOR_A_PACKING if self.packed else 1)
        both = [(rows, row_grain), (columns, self.width)]
        grains.update(both[::-1] if self.columns >= self.rows or self.packed else both)
        if self.turned:
            del grains[columns]
        axis = max(grains, key=lambda one: min(shape[one] / grains[one], ENOUGH_PARTS))
        share = self.frame.share(shape[axis], grains[axis])
        self.frame.may_share = False  # The copies in here are whole.
        return {axis - len(shape): share}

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
        work, share = self.kernel.size * self.depth, self.shares.get(axis - len(shape))
        for index, _ in self.frame.blocks(shape[axis], 1, work, share=share):
            yield from self.batches(axis + 1, point.at(axis, index))

    def emit(self) -> None:
        frame, turned, share = self.frame, self.turned, self.shares.get(-1)
        for point in self.batches(0, Point()):
            a = self.matrix(frame.address(self.a, point), (self.a.strides[-2], self.a.step))
            b = self.matrix(frame.address(self.b, point), (self.b.step, self.b.strides[-1]))
            if turned:
                source, a = a, self.matrix(turned, (self.depth, 1))
                group = self.tile_rows * _TILES_FOR_A_PACKING if self.packed else self.tile_rows
                rows = self.shares.get(-2)
                for row, count in frame.blocks(self.rows, group if rows else self.rows, share=rows):
                    self.copy(self.part(source, row, 0), self.part(a, row, 0), (count, self.depth))
            whole = self.columns - self.columns % self.width
            if whole:
                block = self.width * self.block_panels
                low, high = (share.low, share.high.at_most(whole)) if share else (0, whole)
                with self.function.loop(high, block, low) as start:
                    stop = (start + block).at_most(high)
                    self.emit_columns(point, a, b, start, stop, self.width)
            if whole < self.columns:
                with self.function.when(share.holds(whole)) if share else nullcontext():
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

        def ahead(first: Index, row: Index, column: Index) -> Access | None:
            """The next block of `b`, of which each tile of rows fetches one strip into cache."""
            if (
                not (self.packed or self.given_panel)
                or self.b.strides[-1] != 1
                or self.b_bytes < _PACKED_BYTES
            ):
                return None
            following = column + self.width * self.block_panels
            source = panel(first, following) if self.given_panel else self.part(b, first, following)
            strips = 1 << max(self.width * self.dtype.itemsize // _LINE_BYTES - 1, 0).bit_length()
            strip = self.function.index(row) / self.tile_rows & strips - 1
            return self.part(source, 0, strip * (_LINE_BYTES // self.dtype.itemsize))

        for first, depth in frame.blocks(self.depth, self.block_depth):
            for column in self.panels(start, stop) if self.packed else ():
                self.copy(self.part(b, first, column), panel(first, column), (depth, count))
            whole = self.rows - self.rows % self.tile_rows
            for low, high, rows in (
                (0, whole, self.tile_rows),
                (whole, self.rows, self.rows - whole),
            ):
                if not rows:
                    continue
                tile = Tile(
                    frame,
                    self.kernel,
                    point,
                    (rows, count),
                    self.lanes,
                    self.partial,
                    self.defers and low == 0,
                )
                for row, _ in frame.blocks(high, rows, work, low, self.shares.get(-2)):
                    for column in self.panels(start, stop):
                        operands = self.part(a, row, first), panel(first, column)
                        totals = self.multiply(*operands, depth, tile, ahead(first, row, column))
                        tile.finish(totals, row, column, first, depth)
                tile.catch_up()

    def multiply(
        self, a: Access, b: Access, depth: int, tile: Tile, ahead: Access | None
    ) -> list[list[Value]]:
        frame, function, vectors = self.frame, self.function, tile.vectors
        zero, size = function.constant(self.type, 0, self.lanes), tile.rows * len(vectors)
        # A small tile keeps several sets of totals, or each addition would wait for the last.
        sets = max(8 // size, 1) if depth >= 32 else 1
        totals = [
            [[Variable(zero) for _ in vectors] for _ in range(tile.rows)] for _ in range(sets)
        ]

        def steps(first: Index, count: int) -> None:
            for start, length in frame.blocks(count, count if count * size <= 64 else sets):
                for step in range(length):
                    k = first + start + step
                    right = [
                        frame.load(b, Point({0: k}).along(1, at, self.lanes, n)).spread(self.lanes)
                        for at, n in vectors
                    ]
                    if ahead:
                        frame.prefetch(frame.address(ahead, Point({0: k})))
                    for row, line in enumerate(totals[step % sets]):
                        left = frame.load(a, Point({0: row, 1: k})).spread(self.lanes)
                        for total, vector in zip(line, right, strict=True):
                            total.set(_multiply_add(left, vector, total.get()))

        share = depth // tile.rows if tile.defers else 0
        for row, _ in frame.blocks(tile.rows, 1) if share else ():
            tile.finish_earlier_row(row)
            steps(row * share, share)
        if depth > share * tile.rows:
            steps(share * tile.rows, depth - share * tile.rows)
        return [
            [
                functools.reduce(operator.add, map(Variable.get, same))
                for same in zip(*lines, strict=True)
            ]
            for lines in zip(*totals, strict=True)
        ]


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    return x.intrinsic("fmuladd", y, total) if x.type.kind == "f" else x * y + total


def emit_product(frame: Frame, kernel: Kernel) -> None:
    _Product(frame, kernel).emit()
