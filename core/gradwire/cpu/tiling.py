"""Chooses how a product is cut: into tiles that fill the registers, and blocks that fit the caches.

Both operands have two axes here: `a` is rows by depth, and `b` is depth by columns. A panel is as
many columns of `b` as a tile is wide.
"""

from typing import NamedTuple

from gradwire.dtypes import DType
from gradwire.lowering.kernels import Kernel
from gradwire.native.target import Target

L2_BLOCK_BYTES = 256 << 10
_L1_BYTES = 32 << 10
_STREAMED_PANEL_BYTES = 24 << 10
_BEYOND_L2_BYTES = 2 << 20
_LONG_ROW_BYTES = 2048
_ROWS_READ_AT_ONCE = 16
_FEW_ROWS = 72
_MOST_BLOCK_ROWS = 512
_TILES_FOR_A_PACKING = 16
_MOST_TILE_ROWS = 12
_MOST_BLOCK_DEPTH = 1024


def tile_width(
    columns: int, dtype: DType, target: Target, few_rows: bool = False
) -> tuple[int, int]:
    """Give the lanes of a vector and the vectors across a tile."""
    lanes = min(target.vector_bytes // max(dtype.itemsize, 4), 1 << (columns - 1).bit_length())
    most, needed = target.vector_registers // (4 if few_rows else 8), -(-columns // lanes)
    return lanes, even_share(needed, most) if needed <= 3 * most else most


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts, none above `most`."""
    return -(-total // -(-total // most))


class Band(NamedTuple):
    """Rows that are cut into tiles of one height."""

    low: int
    high: int
    height: int


class Tiling:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        assert kernel.product
        a, b, depth, dtype, given_panel, view = kernel.product
        (rows, columns), itemsize = kernel.shape[-2:], dtype.itemsize
        self.lanes, vectors = tile_width(columns, dtype, target, rows <= 2 and not given_panel)
        self.width = vectors * self.lanes
        # Totals fill the registers, so that each load feeds many multiplications.
        most_rows = min((target.vector_registers - vectors - 2) // vectors, _MOST_TILE_ROWS)
        self.height = even_share(rows, most_rows)

        line_bytes = self.width * itemsize
        most_depth = min(L2_BLOCK_BYTES // line_bytes, _MOST_BLOCK_DEPTH)
        span = even_share(depth, most_depth) * abs(b.step) * itemsize
        scattered = rows > self.height and span > _L1_BYTES and b.step > self.width
        self.packs_b = b.strides[-1] != 1 or scattered
        # Walking far down the columns of a transposed `a` would miss the cache at every step.
        is_far = (
            not view and even_share(depth, most_depth) * abs(a.step) * itemsize > L2_BLOCK_BYTES
        )
        is_deep = depth * line_bytes > _L1_BYTES
        # A streamed panel is shallow, and stays in L1 while the tiles of a block of rows pass it.
        copies_b = self.packs_b and b.strides[-1] == 1
        is_short = rows <= (_MOST_BLOCK_ROWS if is_deep else _FEW_ROWS)
        self.streams = (copies_b and is_short) or (is_far and is_deep)
        self.packs_in_tile = self.streams and copies_b
        if self.streams:
            most_depth = _STREAMED_PANEL_BYTES // line_bytes
        self.fetches_a = self.streams and is_far and rows * depth * itemsize > _BEYOND_L2_BYTES
        # One tile reads `b` once. Memory is quickest for a few long rows at a time.
        is_wide = not (given_panel or self.packs_b) and columns * itemsize >= _LONG_ROW_BYTES
        if is_wide and rows == self.height and depth * columns * itemsize > _BEYOND_L2_BYTES:
            self.streams, most_depth = True, _ROWS_READ_AT_ONCE
        self.block_depth = _block_depth(depth, kernel.product.run[0] if view else 1, most_depth)
        self.is_split = self.block_depth < depth

        # Each part of the rows packs all of `b`, so it needs many rows, and a whole first tile.
        self.row_grain = self.height * (_TILES_FOR_A_PACKING if self.packs_b else 1)
        while self.packs_in_tile and 0 < rows % self.row_grain < self.height:
            self.row_grain += self.height
        grains = even_share(-(-rows // self.row_grain), max(_MOST_BLOCK_ROWS // self.row_grain, 1))
        self.block_rows = min(grains * self.row_grain, rows) if self.streams else rows

        kept = self.block_rows if self.streams else self.block_depth
        fitting = max(L2_BLOCK_BYTES // (kept * line_bytes), 1)
        panels = -(-columns // self.width)
        self.block_panels = 1 if self.is_split and not self.streams else min(fitting, panels)
        # Roots and quotients have their own unit, which works while the next tile is multiplied.
        divides = any(one.op in ("sqrt", "divide") for one in kernel.body)
        is_plain = not (self.is_split or self.streams or view or target.has_few_registers)
        self.defers = divides and is_plain and rows > self.height and depth >= 2 * self.height
        self.has_few_rows = rows <= _FEW_ROWS
        # A narrow tile has no room for a prefetch at each step, so many share them out beforehand.
        self.fetches_between = target.has_few_registers and not self.has_few_rows
        self.bands = self._bands(rows)

    def _bands(self, rows: int) -> list[Band]:
        """A last tile of a row or two would wait on its loads, so few rows are spread evenly."""
        height, lower = self.height, -rows % self.height
        if self.has_few_rows and lower * (height - 1) <= rows - height:
            split, rest = rows - lower * (height - 1), height - 1
        else:
            split, rest = rows - rows % height, rows % height
        bands = Band(0, split, height), Band(split, rows, rest)
        return [band for band in bands if band.low < band.high]


def _block_depth(depth: int, run: int, most: int) -> int:
    """A block is whole runs, or an even part of one."""
    if run <= most:
        return run * even_share(depth // run, most // run)
    return next((size for size in range(most, most // 4, -1) if run % size == 0), run)
