"""One memory budget for the requests of all the server's processes."""

import threading
import time

from gradwire.errors import LimitError, StoppedError
from gradwire_service.board import BODY_BYTES, WORK_BYTES, Board
from gradwire_service.problems import QueueFull
from gradwire_service.settings import Settings

_UNCOUNTED_BYTES = 64 << 10
_lock = threading.Lock()


class Reservation:
    """Bodies and work have separate pools, so that waiting bodies cannot starve what frees them."""

    def __init__(self, board: Board, cell: int, capacity: int) -> None:
        self._board, self._cell, self._capacity = board, cell, capacity
        self.size = 0

    @classmethod
    def for_bodies(cls, board: Board, settings: Settings) -> "Reservation":
        return cls(board, BODY_BYTES, settings.max_total_bytes - settings.work_bytes)

    @classmethod
    def for_work(cls, board: Board, settings: Settings) -> "Reservation":
        return cls(board, WORK_BYTES, settings.work_bytes)

    def _add(self, size: int) -> None:
        with _lock:
            self._board.mine[self._cell] += size
            self.size += size

    def _try(self, size: int) -> bool:
        """Write first and then look, so that two processes cannot both take the last of it."""
        more = size - self.size
        self._add(more)
        if self._board.total(self._cell) <= self._capacity:
            return True
        self._add(-more)
        return False

    def grow(self, size: int, wait_seconds: float = 0, stop: bytearray | None = None) -> None:
        """Hold at least `size` bytes."""
        if size <= max(self.size, _UNCOUNTED_BYTES):
            return
        if size > self._capacity:
            raise LimitError(
                f"the request needs {size:,} bytes of memory, and can have {self._capacity:,}",
                "use smaller tensors, or add memory and raise the setting max_total_bytes",
            )
        deadline = time.monotonic() + wait_seconds
        while not self._try(size):
            if stop and stop[0]:
                raise StoppedError
            if time.monotonic() >= deadline:
                raise QueueFull(
                    "other requests hold the server's memory",
                    "try again shortly, or raise the setting max_total_bytes",
                )
            time.sleep(0.005)

    def hold(self, size: int) -> None:
        """Count memory that is in use already, whether or not there is room."""
        if size > max(self.size, _UNCOUNTED_BYTES):
            self._add(size - self.size)

    def release(self) -> None:
        if self.size:
            self._add(-self.size)
