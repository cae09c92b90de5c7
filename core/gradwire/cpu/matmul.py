"""Prints a product: register tiles of rows by vectors, with the kernel's body as their epilogue."""

from collections.abc import Iterator, Sequence

from gradwire.cpu.frame import TYPES, Frame, Point
from gradwire.cpu.instructions import evaluate, weight
from gradwire.cpu.loops import emit_loops
from gradwire.lowering.kernels import Access, Instruction, Kernel, Store, coalesced
from gradwire.native.builder import Variable
from gradwire.native.values import Index, Value

_PACKED_BYTES = 256 << 10  # Of the right operand at a time; it should stay in L2.
_L1_BYTES = 32 << 10
_MOST_ROWS = 12
_INLINE_EPILOGUE = 200  # Instructions for a whole tile; a longer epilogue becomes a loop.


class _Product:
    """Here both operands have two axes: `a` is rows by depth, and `b` is depth by columns."""

    def __init__(self, frame: Frame, kernel: Kernel) -> None:
        assert kernel.product
        self.frame, self.function, self.kernel = frame, frame.function, kernel
        self.a, self.b, self.depth, self.dtype = kernel.product
        self.type, itemsize = TYPES[self.dtype], self.dtype.itemsize
        self.rows, self.columns = kernel.shape[-2:]
        self.lanes = min(
            frame.target.vector_bytes // max(itemsize, 4), 1 << (self.columns - 1).bit_length()
        )
        self.tile_rows, vectors = self.choose_tile()
        self.width = vectors * self.lanes

        most_depth = _PACKED_BYTES // (self.width * itemsize)
        self.block_depth = -(-self.depth // -(-self.depth // min(most_depth, 1024)))
        panel_bytes = self.block_depth * self.width * itemsize
        is_split = self.block_depth < self.depth
        self.block_panels = (
            1
            if is_split
            else min(max(_PACKED_BYTES // panel_bytes, 1), -(-self.columns // self.width))
        )
        reused = self.rows > self.tile_rows
        span = self.block_depth * abs(self.b.step) * itemsize
        packs_b = self.b.strides[-1] != 1 or (
            reused and span > _L1_BYTES and self.b.step > self.width
        )
        self.packed = frame.scratch(panel_bytes * self.block_panels) if packs_b else None
        self.partial = frame.scratch(self.rows * self.width * itemsize) if is_split else None

    def choose_tile(self) -> tuple[int, int]:
        """Fill the registers with totals, so that each load feeds many multiplications."""
        registers, needed = self.frame.target.vector_registers, -(-self.columns // self.lanes)
        most = registers // (4 if self.rows <= 2 else 8)
        vectors = -(-needed // -(-needed // most)) if needed <= 3 * most else most
        most_rows = min((registers - vectors - 2) // vectors, _MOST_ROWS)
        return -(-self.rows // -(-self.rows // most_rows)), vectors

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
        totals = [[Variable(zero) for _ in vectors] for _ in range(rows)]
        unroll = depth if depth * rows * len(vectors) <= 64 else 1
        for start, steps in frame.blocks(depth, unroll):
            for k in (start + step for step in range(steps)):
                right = [
                    frame.load(b, Point({0: k}).along(1, at, self.lanes, n)).spread(self.lanes)
                    for at, n in vectors
                ]
                for row, line in enumerate(totals):
                    left = frame.load(a, Point({0: row, 1: k})).spread(self.lanes)
                    for total, vector in zip(line, right, strict=True):
                        if self.type.kind == "f":
                            total.set(left.intrinsic("fmuladd", vector, total.get()))
                        else:
                            total.set(left * vector + total.get())
        return [[total.get() for total in line] for line in totals]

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
