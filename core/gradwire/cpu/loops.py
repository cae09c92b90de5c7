"""Prints every kernel but the products. Maps and scatters are here, and the rest are folds."""

from collections.abc import Iterator, Sequence

from gradwire.cpu.folds import Folds
from gradwire.cpu.frame import Frame, Point, stored_type
from gradwire.cpu.instructions import evaluate, weight
from gradwire.cpu.nest import UNROLL, Nest, transposable
from gradwire.lowering.kernels import Access, Kernel
from gradwire.native.values import Index, Value

_WORTH_UNROLLING = 1024
_BEYOND_L1 = 1 << 15


class _Map(Nest):
    def repeats_a_row(self) -> bool:
        kernel, axis = self.kernel, self.axis
        if axis is None or len(kernel.body) != 1 or not (source := kernel.body[0].access):
            return False
        steps = [access.strides[axis] for access in kernel.accesses()]
        return kernel.size >= _WORTH_UNROLLING and 0 in source.strides and set(steps) == {1}

    def unrolling(self) -> int:
        size, steps = self.kernel.size, weight(self.kernel)
        moves = [abs(a.strides[self.axis]) for a in self.kernel.accesses() if self.axis is not None]
        is_plain = max(moves, default=0) == 1 and sum(moves) <= 2
        # Loads in a batch wait less on the stores before them.
        if self.repeats_a_row() or (is_plain and self.is_light and size >= _BEYOND_L1):
            return UNROLL
        if not (25 <= steps <= 80 and size >= _WORTH_UNROLLING):
            return 1
        # A long formula is one chain of steps. Several side by side keep the processor busy.
        return self.frame.target.vector_registers // 8 if is_plain else 2

    def emit(self) -> None:
        kernel = self.kernel
        found = None if self.axis is None else transposable(kernel, self.axis)
        self.share_a_loop(found[0] if found else None)
        if self.axis is not None and found:
            self.emit_transposing(self.axis, *found)
        else:
            for point in self.points(self.kept, Point(), self.work, self.unrolling()):
                values = evaluate(self.frame, kernel, point)
                for store in kernel.stores:
                    if store.combine == "scatter":
                        self.add_into(store.access, point, *(values[n] for n in store.args))

    def add_into(self, access: Access, point: Point, term: Value, index: Value) -> None:
        frame = self.frame
        there = frame.buffer_at(frame.address(access, point, index), frame.dtype(access))
        place, here = (
            Access(there, 0, access.strides),
            Point({}, point.axis, point.lanes, point.active),
        )
        frame.store(place, here, frame.load(place, here) + term)

    def emit_transposing(self, axis: int, other: int, accesses: Sequence[Access]) -> None:
        """Work in square tiles, which are turned in registers."""
        frame, shape, lanes = self.frame, self.kernel.shape, self.lanes
        outer = [one for one in self.kept if one not in (axis, other)]
        down, across, work = (
            self.shares.get(other),
            self.shares.get(axis),
            shape[axis] * shape[other],
        )
        for point in self.points(outer, Point(), self.work):
            for row, rows in frame.blocks(shape[other], lanes, work, share=down):
                for column, columns in frame.blocks(shape[axis], lanes, share=across):
                    sources = [
                        point.at(axis, column + min(n, columns - 1)).along(other, row, lanes, rows)
                        for n in range(lanes)
                    ]
                    tiles = {
                        access: _transposed(
                            [frame.load(access, at).spread(lanes) for at in sources]
                        )[:rows]
                        for access in accesses
                    }
                    for line, given in self.lines(tiles, rows):
                        here = point.at(other, row + line).along(axis, column, lanes, columns)
                        loaded: dict[Access | None, Value] = {
                            access: x if columns > 1 else x.lane(0) for access, x in given.items()
                        }
                        evaluate(frame, self.kernel, here, loaded)

    def lines(
        self, tiles: dict[Access, list[Value]], rows: int
    ) -> Iterator[tuple[Index, dict[Access, Value]]]:
        """A short body is printed for each line of the tiles. A long one loops over them."""
        if weight(self.kernel) <= 2:
            for line in range(rows):
                yield line, {access: tile[line] for access, tile in tiles.items()}
            return
        spilled = {}
        for access, tile in tiles.items():
            type = stored_type(self.frame.dtype(access))
            spilled[access] = self.function.array(type, rows * self.lanes), type, tile[0].type
            for line, vector in enumerate(tile):
                spilled[access][0].offset(line * self.lanes, type).store(vector.to(type))
        for at, _ in self.frame.blocks(rows, 1):
            yield (
                at,
                {
                    access: memory.offset(at * self.lanes, stored).load(stored, self.lanes).to(own)
                    for access, (memory, stored, own) in spilled.items()
                },
            )


def _transposed(rows: list[Value]) -> list[Value]:
    """Turn a square by interleaving its halves, once for each bit of its size."""
    size, half = len(rows), len(rows) // 2
    zips = [[start + lane // 2 + lane % 2 * size for lane in range(size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[n].shuffle(picks, rows[n + half]) for n in range(half) for picks in zips]
    return rows


def emit_loops(frame: Frame, kernel: Kernel) -> None:
    is_map = all(store.combine in ("set", "scatter") for store in kernel.stores)
    (_Map if is_map else Folds)(frame, kernel).emit()
