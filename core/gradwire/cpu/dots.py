"""Prints a product as tiles of dot products, whose vectors lie along the depth.

That suits few columns, which would leave vectors half empty, and few rows beside a transposed
right operand, which would not repay turning it.
"""

from collections.abc import Iterator

from gradwire.cpu.frame import Frame, Point
from gradwire.cpu.instructions import evaluate
from gradwire.cpu.matrices import COLUMNS, ROWS, Matrices
from gradwire.cpu.multiply import multiply_add
from gradwire.cpu.tiling import L2_BLOCK_BYTES, even_share
from gradwire.lowering.kernels import Access, Kernel
from gradwire.native.builder import Variable
from gradwire.native.target import Target
from gradwire.native.values import Index, Value

_MOST_COLUMNS, _MOST_ROWS = 4, 6
_TILES_FOR_A_TURNING = 32
# Costs, in multiplications of one vector.
_TO_TURN_AN_ELEMENT, _TO_ADD_UP_LANES, _FOR_EACH_STEP = 0.5, 10, 1.35


def _lanes(kernel: Kernel, target: Target) -> int:
    assert kernel.product
    return target.vector_bytes // max(kernel.product.dtype.itemsize, 4)


def suits_dots(kernel: Kernel, target: Target) -> bool:
    assert kernel.product
    (_, b, depth, dtype, panel, _), (run, step) = kernel.product, kernel.product.run
    (rows, columns), lanes = kernel.shape[ROWS:], _lanes(kernel, target)
    kept = min(rows, columns) if b.step == 1 else columns
    if step != 1 or 0 < panel < columns or kept * depth * dtype.itemsize > 2 * L2_BLOCK_BYTES:
        return False
    turning = depth * max(columns, lanes) * _TO_TURN_AN_ELEMENT
    in_tiles = rows * depth * -(-columns // lanes) + turning * (b.strides[-1] != 1)
    each = depth // run * -(-run // lanes) * _FOR_EACH_STEP + _TO_ADD_UP_LANES
    return rows * columns * each + turning * (b.step != 1) < in_tiles


def _lane_sums(vectors: list[Value]) -> Value:
    """Give a vector whose first lanes are the sums of the lanes of each of these."""
    count = 1 << (len(vectors) - 1).bit_length()
    vectors = vectors + vectors[-1:] * (count - len(vectors))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        evens, odds = (range(n, 2 * vectors[0].lanes, 2) for n in (0, 1))
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    (sums,) = vectors
    while sums.lanes > count:
        sums = sums.shuffle(range(0, sums.lanes, 2)) + sums.shuffle(range(1, sums.lanes, 2))
    return sums


class Dots(Matrices):
    def __init__(self, frame: Frame, kernel: Kernel) -> None:
        super().__init__(frame, kernel)
        self.lanes = _lanes(kernel, frame.target)
        self.width = even_share(self.columns, min(_MOST_COLUMNS, self.lanes))
        most_rows = min(frame.target.vector_registers * 5 // 8 // self.width, _MOST_ROWS)
        self.height = even_share(self.rows, most_rows)
        self.line = -(-self.depth // self.lanes) * self.lanes
        size = self.columns * self.line * self.dtype.itemsize
        self.turned = frame.scratch(size) if self.b.step != 1 else None
        # The larger operand is read once, while the other stays in cache.
        self.by_rows = bool(self.turned) or self.rows >= self.columns
        row_grain = self.height * (_TILES_FOR_A_TURNING if self.turned else 1)
        self.share_a_loop({ROWS: row_grain} if self.by_rows else {COLUMNS: self.width})

    def tiles(self) -> Iterator[tuple[tuple[Index, int], tuple[Index, int]]]:
        def along(axis: int, size: int) -> Iterator[tuple[Index, int]]:
            work = self.kernel.size * self.depth // self.lanes
            return self.frame.blocks(self.kernel.shape[axis], size, work, 0, self.shares.get(axis))

        if self.by_rows:
            return ((a, b) for a in along(ROWS, self.height) for b in along(COLUMNS, self.width))
        return ((a, b) for b in along(COLUMNS, self.width) for a in along(ROWS, self.height))

    def emit(self) -> None:
        rank = len(self.kernel.shape)
        for batch in self.batches():
            b = self.right_operand(batch)
            if self.turned:
                turned = self.matrix(self.turned, (1, self.line))
                self.copy(b, b := turned, (self.depth, self.columns))
            for (row, rows), (column, columns) in self.tiles():
                lines = self.multiply(batch, row, rows, self.part(b, 0, column), columns)
                for number, sums in enumerate(map(_lane_sums, lines)):
                    here = batch.at(rank - 2, row + number)
                    here = here.along(rank - 1, column, sums.lanes, columns)
                    evaluate(self.frame, self.kernel, here, {None: sums})

    def multiply(
        self, batch: Point, row: Index, rows: int, b: Access, columns: int
    ) -> list[list[Value]]:
        frame, lanes = self.frame, self.lanes
        zero = self.function.constant(self.type, 0, lanes)
        totals = [[Variable(zero) for _ in range(columns)] for _ in range(rows)]

        def step(lines: list[Access], start: Index, at: Index, active: int) -> None:
            def load(access: Access, point: Point) -> Value:
                vector, mask = frame.load(access, point), frame.mask(point)
                return mask.choose(vector, 0) if mask else vector

            right = [
                load(b, Point({0: start + at, 1: n}, 0, lanes, active)) for n in range(columns)
            ]
            for line, some in zip(lines, totals, strict=True):
                left = load(line, Point({1: at}, 1, lanes, active))
                for total, vector in zip(some, right, strict=True):
                    total.set(multiply_add(left, vector, total.get()))

        whole = self.run - self.run % lanes
        for lines, start, _ in self.runs(batch, row, rows, 0, self.depth, self.depth):
            with self.function.loop(whole, lanes, hot=True) as at:
                step(lines, start, at, lanes)
            if whole < self.run:
                step(lines, start, whole, self.run - whole)
        return [[total.get() for total in some] for some in totals]
