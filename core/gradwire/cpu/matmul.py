"""Prints a product: register tiles of rows by vectors, with the kernel's body as their epilogue."""

import functools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from gradwire.cpu.epilogue import Tile
from gradwire.cpu.frame import ENOUGH_PARTS, LINE_BYTES, TYPES, Frame, Point, Share
from gradwire.cpu.loops import emit_loops
from gradwire.cpu.multiply import Sums
from gradwire.cpu.tiling import L2_BLOCK_BYTES, Band, Tiling
from gradwire.lowering.kernels import Access, Instruction, Kernel, Store, coalesced
from gradwire.native.values import I64, U64, Index, Value

_TILES_FOR_A_PACKING = 16


class _Block(NamedTuple):
    """The panels from `start` to `stop`, of `width` columns each, over some of the depth."""

    batch: Point
    a: Access
    b: Access
    start: Index
    stop: Index
    width: int
    first: Index = 0
    depth: Index = 0


class _Product:
    def __init__(self, frame: Frame, kernel: Kernel) -> None:
        assert kernel.product
        self.frame, self.function, self.kernel = frame, frame.function, kernel
        self.a, self.b, self.depth, self.dtype, self.given_panel, self.view = kernel.product
        self.type, self.tiling = TYPES[self.dtype], Tiling(kernel, frame.target)
        self.rows, self.columns = kernel.shape[-2:]
        tiling = self.tiling

        def scratch(is_needed: bool, size: int) -> Value | None:
            return frame.scratch(size * self.dtype.itemsize) if is_needed else None

        block_width = tiling.width * tiling.block_panels
        packed_width = tiling.width if tiling.streams_b else block_width
        self.packed = scratch(tiling.packs_b, tiling.block_depth * packed_width)
        self.partial = scratch(tiling.is_split, self.rows * block_width)
        self.turned = scratch(tiling.turns_a, self.rows * self.depth)
        # Each share of the rows packs all of `b`, so it needs many rows.
        self.row_grain = tiling.height * (_TILES_FOR_A_PACKING if self.packed else 1)
        self.shares = self.share_a_loop()

    def share_a_loop(self) -> dict[int, Share | None]:
        """Cut the longest loop, and give it by its axis, counted from the end."""
        shape, tiling = self.kernel.shape, self.tiling
        rows = {} if tiling.streams_b or tiling.is_uneven else {-2: self.row_grain}
        columns = {} if self.turned else {-1: tiling.width}
        grains = dict.fromkeys(range(-len(shape), -2), 1)
        grains |= columns | rows if self.columns >= self.rows or self.packed else rows | columns
        axis = max(grains, key=lambda n: min(shape[n] / grains[n], ENOUGH_PARTS), default=0)
        share = self.frame.share(shape[axis], grains[axis]) if grains else None
        self.frame.may_share = False  # The copies in here are whole.
        return {axis: share}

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

    def left_operand(self, batch: Point) -> Access:
        a = self.matrix(self.frame.address(self.a, batch), (self.a.strides[-2], self.a.step))
        if not self.turned:
            return a
        turned, share = self.matrix(self.turned, (self.depth, 1)), self.shares.get(-2)
        size = self.row_grain if share else self.rows
        for row, count in self.frame.blocks(self.rows, size, share=share):
            self.copy(self.part(a, row, 0), self.part(turned, row, 0), (count, self.depth))
        return turned

    def emit(self) -> None:
        function, width, share = self.function, self.tiling.width, self.shares.get(-1)
        whole, wide = self.columns - self.columns % width, width * self.tiling.block_panels
        for batch in self.batches(0, Point()):
            b = self.matrix(self.frame.address(self.b, batch), (self.b.step, self.b.strides[-1]))
            block = functools.partial(_Block, batch, self.left_operand(batch), b)
            if whole:
                low, high = (share.low, share.high.at_most(whole)) if share else (0, whole)
                with function.loop(high, wide, low) as start:
                    self.emit_columns(block(start, (start + wide).at_most(high), width))
            if whole < self.columns:
                with function.when(share.holds(whole)) if share else nullcontext():
                    self.emit_columns(block(whole, self.columns, self.columns - whole))

    def panels(self, block: _Block) -> Iterator[Index]:
        if self.tiling.block_panels == 1 or isinstance(block.start, int):
            yield block.start
        else:
            with self.function.loop(block.stop, self.tiling.width, block.start) as column:
                yield column

    def source(self, block: _Block, first: Index, column: Index) -> Access:
        """Where a panel lies in `b`."""
        if not self.given_panel:
            return self.part(block.b, first, column)
        start = self.frame.address(block.b, Point()).offset(column * self.depth, self.type)
        return self.part(self.matrix(start, (self.tiling.width, 1)), first, 0)

    def panel(self, block: _Block, column: Index) -> Access:
        """Where tiles read it."""
        if not self.packed:
            return self.source(block, block.first, column)
        tiling = self.tiling
        place = 0 if tiling.streams_b else (column - block.start) * tiling.block_depth
        padded = -(-block.width // tiling.lanes) * tiling.lanes
        return self.matrix(self.packed.offset(place, self.type), (padded, 1))

    def pack(self, block: _Block) -> None:
        most = self.tiling.block_depth
        for depth in sorted({most, self.depth % most or most}):
            with self.function.when(self.function.index(block.depth).eq(depth)):
                for column in self.panels(block):
                    source = self.source(block, block.first, column)
                    self.copy(source, self.panel(block, column), (depth, block.width))

    def ahead(self, block: _Block, row: Index, column: Index) -> list[Access]:
        """The strips of the next block of `b` that this tile fetches into cache."""
        tiling, function, itemsize = self.tiling, self.function, self.dtype.itemsize
        is_large = self.depth * self.columns * itemsize >= L2_BLOCK_BYTES
        if not (is_large and (self.packed or self.given_panel) and self.b.strides[-1] == 1):
            return []
        if tiling.streams_b or tiling.is_split:
            following = function.index(column + tiling.width)
            wraps = following >= block.stop
            first = wraps.choose(function.index(block.first + tiling.block_depth), block.first)
            source = self.source(block, first, wraps.choose(block.start, following))
        else:
            source = self.source(block, block.first, column + tiling.width * tiling.block_panels)
        strips = 1 << max(tiling.width * itemsize // LINE_BYTES - 1, 0).bit_length()
        each = -(-strips // -(-self.rows // tiling.height))
        tile, line = (
            (function.index(row) + tiling.height - 1) / tiling.height,
            LINE_BYTES // itemsize,
        )
        # A strip's last element, since its first may share a line with the panel before.
        return [
            self.part(source, 0, (tile * each + n & strips - 1) * line + line - 1)
            for n in range(each)
        ]

    def depths(self, block: _Block) -> Iterator[_Block]:
        most = self.tiling.block_depth
        if not self.tiling.is_split:
            yield block._replace(depth=most)
            return
        with self.function.loop(self.depth, most) as first:
            depth = (self.depth - first).at_most(most) if self.depth % most else most
            yield block._replace(first=first, depth=depth)

    def tiles(self, block: _Block) -> Iterator[tuple[Band, Tile, Index]]:
        tiling, work = self.tiling, self.kernel.size * self.depth // 16
        for band in tiling.bands:
            shape, defers = (band.height, block.width), tiling.defers and band.low == 0
            tile = Tile(self.frame, self.kernel, block.batch, shape, tiling.lanes, defers)
            for row, _ in self.frame.blocks(
                band.high, band.height, work, band.low, self.shares.get(-2)
            ):
                yield band, tile, row
            tile.catch_up()

    def emit_columns(self, columns: _Block) -> None:
        for block in self.depths(columns):
            if self.tiling.streams_b:
                for column in self.panels(block):
                    for band, tile, row in self.tiles(block):
                        self.emit_tile(block, tile, row, column, band.packs)
                continue
            if self.packed:
                self.pack(block)
            for _, tile, row in self.tiles(block):
                for column in self.panels(block):
                    self.emit_tile(block, tile, row, column, False)

    def in_view(self, position: Index) -> Value:
        """Where an element of the copy that `a` stands for lies in the viewed buffer."""
        assert self.view
        rest, total = self.function.index(position).to(U64), self.function.index(0)
        for size, stride in reversed(self.view.axes):
            outer = rest / size
            rest, total = outer, total + (rest - outer * size).to(I64) * stride
        return total

    def runs(
        self, block: _Block, row: Index, rows: int
    ) -> Iterator[tuple[list[Access], Index, Index]]:
        """Give a tile's rows of `a`, with the start and length of each run along them."""
        if not self.view:
            yield [self.part(block.a, row + n, block.first) for n in range(rows)], 0, block.depth
            return
        frame, (_, step) = self.frame, self.view.run(self.a.step)
        origin = frame.address(Access(self.a.buffer, self.view.offset, ()), Point())
        points = (block.batch.at(len(self.kernel.shape) - 2, row + n) for n in range(rows))
        lines = [origin.offset(self.in_view(frame.position(self.a, p)), self.type) for p in points]
        length = min(self.tiling.run, self.tiling.block_depth)
        with self.function.loop(block.depth, length) as start:
            shift = self.in_view((start + block.first) * self.a.step)
            yield [self.matrix(x.offset(shift, self.type), (0, step)) for x in lines], start, length

    def emit_tile(self, block: _Block, tile: Tile, row: Index, column: Index, packs: bool) -> None:
        panel, ahead = self.panel(block, column), self.ahead(block, row, column)
        source = self.source(block, block.first, column) if packs else panel
        totals = Sums(
            self.frame, tile, self.tiling.block_depth, source, ahead, panel if packs else None
        )
        for lines, start, length in self.runs(block, row, tile.rows):
            share = self.depth // tile.rows if tile.defers else 0
            for line, _ in self.frame.blocks(tile.rows, 1) if share else ():
                tile.finish_earlier_row(line)
                totals.add(lines, start, line * share, share)
            totals.add(lines, start, share * tile.rows, length - share * tile.rows)
        place = (column - block.start) * self.rows + row * self.tiling.width
        partial = self.partial and self.partial.offset(place, self.type)
        tile.finish(totals.get(), row, column, partial, block.first, block.depth)


def emit_product(frame: Frame, kernel: Kernel) -> None:
    _Product(frame, kernel).emit()
