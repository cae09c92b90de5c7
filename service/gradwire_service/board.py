"""A table of numbers in shared memory. Each process writes its own row, and all read the sums."""

import mmap
import os
import tempfile

ROW_CELLS = 4096
# A row begins with gauges, which are cleared when its process dies. Counters follow, and live on.
BODY_BYTES, WORK_BYTES, QUEUED, CONNECTIONS, BUSY, GAUGES = range(6)


def create_file(rows: int) -> int:
    """It has no name, and needs no writable folder where the system can make it in memory."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("gradwire")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, rows * ROW_CELLS * 8)
    return descriptor


class Board:
    def __init__(self, descriptor: int, row: int = 0) -> None:
        self.descriptor = descriptor
        self._cells = memoryview(mmap.mmap(descriptor, 0)).cast("d")
        self.my_row, self.mine = row, self.row(row)

    def row(self, number: int) -> "memoryview[float]":
        return self._cells[number * ROW_CELLS : (number + 1) * ROW_CELLS]

    def column(self, cell: int) -> "memoryview[float]":
        return self._cells[cell::ROW_CELLS]

    def total(self, cell: int) -> float:
        return sum(self.column(cell))

    def clear_gauges(self, number: int) -> None:
        for cell in range(GAUGES):
            self.row(number)[cell] = 0
