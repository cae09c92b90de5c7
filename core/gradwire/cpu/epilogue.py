"""Takes a finished tile of a product through the kernel's body."""

from collections.abc import Sequence

from gradwire.cpu.frame import TYPES, Frame, Point
from gradwire.cpu.instructions import evaluate, weight
from gradwire.lowering.kernels import Kernel
from gradwire.native.builder import Variable
from gradwire.native.values import Index, Value

_MOST_INLINED = 200  # Instructions for a whole tile; a longer epilogue becomes a loop.


class Tile:
    """A tile that `defers` is finished a row at a time, while the next one is multiplied."""

    def __init__(
        self,
        frame: Frame,
        kernel: Kernel,
        batch: Point,
        shape: tuple[int, int],
        lanes: int,
        defers: bool,
    ) -> None:
        assert kernel.product
        self._frame, self._function, self._kernel, self._batch = (
            frame,
            frame.function,
            kernel,
            batch,
        )
        self.rows, self._columns = shape
        self.vectors = [
            (at, min(lanes, self._columns - at)) for at in range(0, self._columns, lanes)
        ]
        self.defers, self.lanes = defers, lanes
        self._type, self._depth = TYPES[kernel.product.dtype], kernel.product.depth
        self._width = len(self.vectors) * lanes
        self._spilled = self._function.array(self._type, self.rows * self._width)
        self._waiting_row, self._waiting_column = (
            Variable(self._function.index(-1)) for _ in range(2)
        )

    def _evaluate(self, row: Index, column: Index, active: int, total: Value) -> None:
        rank = len(self._kernel.shape)
        here = self._batch.at(rank - 2, row).along(rank - 1, column, self.lanes, active)
        evaluate(self._frame, self._kernel, here, {None: total if active > 1 else total.lane(0)})

    def _finish_row(self, totals: Value, line: Index, row: Index, column: Index) -> None:
        for at, active in (
            self.vectors if self.defers else self._frame.blocks(self._columns, self.lanes)
        ):
            total = totals.offset(line * self._width + at, self._type).load(self._type, self.lanes)
            self._evaluate(row + line, column + at, active, total)

    def finish_earlier_row(self, line: Index) -> None:
        with self._function.when(self._waiting_row.get() >= 0):
            self._finish_row(
                self._spilled, line, self._waiting_row.get(), self._waiting_column.get()
            )

    def catch_up(self) -> None:
        for line, _ in self._frame.blocks(self.rows, 1) if self.defers else ():
            self.finish_earlier_row(line)

    def finish(
        self,
        totals: Sequence[Sequence[Value]],
        row: Index,
        column: Index,
        partial: Value | None,
        first: Index,
        depth: Index,
    ) -> None:
        """`totals` are the sums over `depth` steps from `first`.

        `partial` holds the sums so far, where the depth is taken in several blocks.
        """
        function = self._function
        each = [
            (line, at, active, total)
            for line, some in enumerate(totals)
            for (at, active), total in zip(self.vectors, some, strict=True)
        ]
        if not (partial or self.defers) and weight(self._kernel) * len(each) <= _MOST_INLINED:
            for line, at, active, total in each:
                self._evaluate(row + line, column + at, active, total)
            return
        memory = partial or self._spilled
        for line, at, _, total in each:
            place = memory.offset(line * self._width + at, self._type)
            if partial:
                total = (
                    function.index(first).eq(0).choose(0, place.load(self._type, self.lanes))
                    + total
                )
            place.store(total)
        if self.defers:
            self._waiting_row.set(row)
            self._waiting_column.set(column)
            return
        with function.when(function.index(first + depth).eq(self._depth)):
            for number, _ in self._frame.blocks(self.rows, 1):
                self._finish_row(memory, number, row, column)
