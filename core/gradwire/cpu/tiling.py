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
_MOST_STREAMED_ROWS = 128
_MOST_TILE_ROWS = 12
_MOST_EVENED_TILES = 12
_MOST_BLOCK_DEPTH = 1024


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


class Band(NamedTuple):
    """Rows that are cut into tiles of one height."""

    low: int
    high: int
    height: int
    packs: bool = False  # Whether its one tile packs the panel that it reads, for the others.


class Tiling:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        assert kernel.product
        a, b, depth, dtype, given_panel, view = kernel.product
        (rows, columns), itemsize = kernel.shape[-2:], dtype.itemsize
        self.lanes, vectors = tile_width(columns, dtype, target, rows <= 2 and not given_panel)
        self.width = vectors * self.lanes
        # Totals fill the registers, so that each load feeds many multiplications.
        most_rows = min((target.vector_registers - vectors - 2) // vectors, _MOST_TILE_ROWS)
        self.height = _even_share(rows, most_rows)

        line_bytes = self.width * itemsize
        most_depth = min(L2_BLOCK_BYTES // line_bytes, _MOST_BLOCK_DEPTH)
        span = _even_share(depth, most_depth) * abs(b.step) * itemsize
        scattered = rows > self.height and span > _L1_BYTES and b.step > self.width
        self.packs_b = b.strides[-1] != 1 or scattered
        # Few rows would not repay a pass that only packs. Their panels stay in L1 instead.
        self.streams_b = self.packs_b and b.strides[-1] == 1 and rows <= _MOST_STREAMED_ROWS
        if self.streams_b:
            most_depth = _STREAMED_PANEL_BYTES // line_bytes
        self.run = view.run(a.step)[0] if view else depth  # So far, `a` moves in even steps.
        self.block_depth = _block_depth(depth, self.run if view else 1, most_depth)
        self.is_split = self.block_depth < depth

        panels = -(-columns // self.width)
        kept = 2 * rows if self.streams_b else self.block_depth
        fitting = max(L2_BLOCK_BYTES // (kept * line_bytes), 1)
        self.block_panels = 1 if self.is_split and not self.streams_b else min(fitting, panels)
        # Walking down the columns of a large transposed operand would miss the cache at every step.
        far = abs(a.step) * itemsize * self.block_depth > 8 * _L1_BYTES and a.step != 1
        self.turns_a = far and columns > self.width and not view
        # Roots and quotients have their own unit, which works while the next tile is multiplied.
        divides = any(one.op in ("sqrt", "divide") for one in kernel.body)
        is_plain = not (self.is_split or self.streams_b or view)
        self.defers = divides and is_plain and rows > self.height and depth >= 2 * self.height
        self.bands = self._bands(rows)
        self.is_uneven = any(
            band.high - band.low > band.height < self.height for band in self.bands
        )

    def _bands(self, rows: int) -> list[Band]:
        """A last tile of a row or two would wait on its loads, so few rows are spread evenly."""
        height, first = self.height, self.height * self.streams_b
        lower = -rows % height
        if rows <= _MOST_EVENED_TILES * height and lower * (height - 1) <= rows - first:
            split, rest = rows - lower * (height - 1), height - 1
        else:
            split, rest = rows - rows % height, rows % height
        bands = Band(0, first, height, True), Band(first, split, height), Band(split, rows, rest)
        return [band for band in bands if band.low < band.high]


def _block_depth(depth: int, run: int, most: int) -> int:
    """A block is whole runs, or an even part of one."""
    if run <= most:
        return run * _even_share(depth // run, most // run)
    return next((size for size in range(most, most // 4, -1) if run % size == 0), run)
