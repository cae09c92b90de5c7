"""Prints a product: register tiles of rows by vectors, with the kernel's body as their epilogue."""

import functools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from gradwire.cpu.dots import Dots, suits_dots
from gradwire.cpu.epilogue import Tile
from gradwire.cpu.frame import LINE_BYTES, Frame, Point, Share
from gradwire.cpu.matrices import COLUMNS, ROWS, Matrices
from gradwire.cpu.multiply import Sums
from gradwire.cpu.tiling import L2_BLOCK_BYTES, Tiling
from gradwire.lowering.kernels import Access, Kernel
from gradwire.native.values import Index, Value


class _Block(NamedTuple):
    """The panels from `start` to `stop`, of `width` columns each, over some of the depth."""

    batch: Point
    b: Access
    rows: Share | None
    start: Index
    stop: Index
    width: int
    first: Index = 0
    depth: Index = 0


class _Tiles(Matrices):
    def __init__(self, frame: Frame, kernel: Kernel) -> None:
        super().__init__(frame, kernel)
        self.tiling = tiling = Tiling(kernel, frame.target)

        def scratch(is_needed: bool, size: int) -> Value | None:
            return frame.scratch(size * self.dtype.itemsize) if is_needed else None

        block_width = tiling.width * tiling.block_panels
        packed_width = tiling.width if tiling.streams else block_width
        self.packed = scratch(tiling.packs_b, tiling.block_depth * packed_width)
        self.partial = scratch(tiling.is_split, tiling.block_rows * block_width)
        rows = {} if tiling.has_few_rows else {ROWS: tiling.row_grain}
        columns, by_columns = {COLUMNS: tiling.width}, self.columns >= self.rows or self.packed
        self.share_a_loop(columns | rows if by_columns else rows | columns)

    def row_blocks(self) -> Iterator[Share | None]:
        share, size = self.shares.get(ROWS), self.tiling.block_rows
        if size == self.rows:
            yield share
            return
        low, high = share or (0, self.rows)
        with self.function.loop(high, size, low) as first:
            yield Share(first, (first + size).at_most(high))

    def emit(self) -> None:
        function, width, share = self.function, self.tiling.width, self.shares.get(COLUMNS)
        whole, wide = self.columns - self.columns % width, width * self.tiling.block_panels
        for batch in self.batches():
            b = self.right_operand(batch)
            for rows in self.row_blocks():
                block = functools.partial(_Block, batch, b, rows)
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
        place = 0 if tiling.streams else (column - block.start) * tiling.block_depth
        padded = -(-block.width // tiling.lanes) * tiling.lanes
        return self.matrix(self.packed.offset(place, self.type), (padded, 1))

    def pack(self, block: _Block, column: Index) -> None:
        most = self.tiling.block_depth
        source, panel = self.source(block, block.first, column), self.panel(block, column)
        for depth in sorted({most, self.depth % most or most}):
            with self.function.when(self.function.index(block.depth).eq(depth)):
                self.copy(source, panel, (depth, block.width))

    def ahead(self, block: _Block, row: Index, column: Index) -> list[Access]:
        """The strips of the next block of `b` that this tile fetches into cache."""
        tiling, function, itemsize = self.tiling, self.function, self.dtype.itemsize
        is_large = self.depth * self.columns * itemsize >= L2_BLOCK_BYTES
        if not (is_large and (self.packed or self.given_panel) and self.b.strides[-1] == 1):
            return []
        if tiling.streams or tiling.is_split:
            following = function.index(column + tiling.width)
            wraps = following >= block.stop
            first = wraps.choose(function.index(block.first + tiling.block_depth), block.first)
            source = self.source(block, first, wraps.choose(block.start, following))
        else:
            source = self.source(block, block.first, column + tiling.width * tiling.block_panels)
        if tiling.fetches_between:
            self.fetch_a_share(source, row - block.rows.low if block.rows else row)
            return []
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

    def fetch_a_share(self, source: Access, line: Index) -> None:
        """The tiles of a block of rows each fetch a few steps of the panel at `source`."""
        tiling, frame = self.tiling, self.frame
        tiles = -(-tiling.block_rows // tiling.height)
        each = -(-tiling.block_depth // tiles)
        first = self.function.index(line) / tiling.height * each
        with self.function.loop((first + each).at_most(tiling.block_depth), start=first) as step:
            frame.prefetch(frame.address(source, Point({0: step, 1: tiling.width - 1})))

    def depths(self, block: _Block) -> Iterator[_Block]:
        most = self.tiling.block_depth
        if not self.tiling.is_split:
            yield block._replace(depth=most)
            return
        with self.function.loop(self.depth, most) as first:
            depth = (self.depth - first).at_most(most) if self.depth % most else most
            yield block._replace(first=first, depth=depth)

    def tiles(self, block: _Block) -> Iterator[tuple[Tile, Index, bool]]:
        """Give each tile with its first row, and whether it packs the panel for the others."""
        tiling, work, rows = self.tiling, self.kernel.size * self.depth // 16, block.rows
        for band in tiling.bands:
            shape, defers = (band.height, block.width), tiling.defers and band.low == 0
            tile = Tile(self.frame, self.kernel, block.batch, shape, tiling.lanes, defers)
            low, share = band.low, rows
            if tiling.packs_in_tile and low == 0:
                yield tile, rows.low if rows else 0, True
                low, share = band.height, rows and Share(rows.low + band.height, rows.high)
            for row, _ in self.frame.blocks(band.high, band.height, work, low, share):
                yield tile, row, False
            tile.catch_up()

    def emit_columns(self, columns: _Block) -> None:
        tiling = self.tiling
        for block in self.depths(columns):
            if tiling.streams:
                for column in self.panels(block):
                    if self.packed and not tiling.packs_in_tile:
                        self.pack(block, column)
                    for tile, row, packs in self.tiles(block):
                        self.emit_tile(block, tile, row, column, packs)
                continue
            for column in self.panels(block) if self.packed else ():
                self.pack(block, column)
            for tile, row, _ in self.tiles(block):
                for column in self.panels(block):
                    self.emit_tile(block, tile, row, column, False)

    def emit_tile(self, block: _Block, tile: Tile, row: Index, column: Index, packs: bool) -> None:
        panel, ahead = self.panel(block, column), self.ahead(block, row, column)
        if self.tiling.fetches_a:
            corner = block.batch.at(len(self.kernel.shape) - 2, row + tile.rows - 1)
            strip = self.matrix(self.frame.address(self.a, corner), (self.a.step, 0))
            ahead.append(self.part(strip, block.first + self.tiling.block_depth, 0))
        source = self.source(block, block.first, column) if packs else panel
        totals = Sums(
            self.frame, tile, self.tiling.block_depth, source, ahead, panel if packs else None
        )
        depths = block.first, block.depth, self.tiling.block_depth
        for lines, start, length in self.runs(block.batch, row, tile.rows, *depths):
            share = self.depth // tile.rows if tile.defers else 0
            for line, _ in self.frame.blocks(tile.rows, 1) if share else ():
                tile.finish_earlier_row(line)
                totals.add(lines, start, line * share, share)
            totals.add(lines, start, share * tile.rows, length - share * tile.rows)
        line = row - block.rows.low if block.rows else row
        place = (column - block.start) * self.tiling.block_rows + line * self.tiling.width
        partial = self.partial and self.partial.offset(place, self.type)
        tile.finish(totals.get(), row, column, partial, block.first, block.depth)


def emit_product(frame: Frame, kernel: Kernel) -> None:
    (Dots if suits_dots(kernel, frame.target) else _Tiles)(frame, kernel).emit()
