"""What the printers of products share: the batch loops, and the operands as plain matrices."""

from collections.abc import Iterator, Mapping

from gradwire.cpu.frame import ENOUGH_PARTS, TYPES, Frame, Point, Share
from gradwire.cpu.loops import emit_loops
from gradwire.lowering.kernels import Access, Kernel, coalesced, copying
from gradwire.native.values import I64, U64, Index, Value

ROWS, COLUMNS = -2, -1


class Matrices:
    def __init__(self, frame: Frame, kernel: Kernel) -> None:
        assert kernel.product
        self.frame, self.function, self.kernel = frame, frame.function, kernel
        self.a, self.b, self.depth, self.dtype, self.given_panel, self.view = kernel.product
        self.type, self.run = TYPES[self.dtype], kernel.product.run[0]
        self.rows, self.columns = kernel.shape[ROWS:]
        self.shares: dict[int, Share | None] = {}

    def share_a_loop(self, grains: Mapping[int, int]) -> None:
        """Cut the first that is long enough, of the batch axes and those that `grains` names."""
        shape = self.kernel.shape
        grains = {**dict.fromkeys(range(-len(shape), ROWS), 1), **grains}
        axis = max(grains, key=lambda one: min(shape[one] / grains[one], ENOUGH_PARTS))
        self.shares[axis] = self.frame.share(shape[axis], grains[axis])
        self.frame.may_share = False  # The copies in here are whole.

    def matrix(self, pointer: Value, strides: tuple[int, int]) -> Access:
        return Access(self.frame.buffer_at(pointer, self.dtype), 0, strides)

    def part(self, matrix: Access, row: Index, column: Index) -> Access:
        corner = self.frame.address(matrix, Point({0: row, 1: column}))
        return self.matrix(corner, (matrix.strides[0], matrix.strides[1]))

    def copy(self, source: Access, target: Access, shape: tuple[int, int]) -> None:
        emit_loops(self.frame, coalesced(copying(shape, self.dtype, source, target)))

    def batches(self, axis: int = 0, point: Point | None = None) -> Iterator[Point]:
        shape, point = self.kernel.shape, point or Point()
        if axis == len(shape) - 2:
            yield point
            return
        work, share = self.kernel.size * self.depth, self.shares.get(axis - len(shape))
        for index, _ in self.frame.blocks(shape[axis], 1, work, share=share):
            yield from self.batches(axis + 1, point.at(axis, index))

    def right_operand(self, batch: Point) -> Access:
        return self.matrix(self.frame.address(self.b, batch), (self.b.step, self.b.strides[-1]))

    def _in_view(self, position: Index) -> Value:
        """Where an element of the copy that `a` stands for lies in the viewed buffer."""
        assert self.view
        rest, total = self.function.index(position).to(U64), self.function.index(0)
        for size, stride in reversed(self.view.axes):
            outer = rest / size
            rest, total = outer, total + (rest - outer * size).to(I64) * stride
        return total

    def runs(
        self, batch: Point, row: Index, rows: int, first: Index, depth: Index, most: int
    ) -> Iterator[tuple[list[Access], Index, Index]]:
        """Give some rows of `a` for each run of even steps, with its start and its length.

        The runs cover `depth` steps from `first`. That is `most` steps, or whole runs.
        """
        frame, axis = self.frame, len(self.kernel.shape) - 2
        if not self.view:
            corner = frame.address(self.a, batch.at(axis, row))
            a = self.matrix(corner, (self.a.strides[ROWS], self.a.step))
            yield [self.part(a, n, first) for n in range(rows)], 0, depth
            return
        origin = frame.address(Access(self.a.buffer, self.view.offset, ()), Point())
        positions = (frame.position(self.a, batch.at(axis, row + n)) for n in range(rows))
        lines = [origin.offset(self._in_view(position), self.type) for position in positions]
        length, (_, step) = min(self.run, most), self.view.run(self.a.step)
        with self.function.loop(depth, length) as start:
            shift = self._in_view((start + first) * self.a.step)
            yield [self.matrix(x.offset(shift, self.type), (0, step)) for x in lines], start, length
