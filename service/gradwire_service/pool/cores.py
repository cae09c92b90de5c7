"""Lets a process's large calls use the cores that the server's other processes leave idle."""

import time

import numpy as np

from gradwire.cores import usable_cores
from gradwire.cpu import team
from gradwire_service.board import BUSY, QUEUED, Board
from gradwire_service.pool.heartbeat import HEARTBEAT_SECONDS
from gradwire_service.settings import Settings

_BUSY_SECONDS = 0.05 * HEARTBEAT_SECONDS


class CoreShare:
    """A worker gives way to the other workers, and a job to every process."""

    def __init__(self, settings: Settings, board: Board) -> None:
        is_worker = board.my_row <= settings.workers
        self._cores = min(usable_cores(), settings.workers if is_worker else settings.max_jobs)
        self._mine, self._spent = board.mine, time.process_time()
        self._busy = np.asarray(board.column(BUSY))[: 1 + settings.workers if is_worker else None]
        self._ahead = self._busy[: 0 if is_worker else 1 + settings.workers]
        team.give_way_to(self._busy, board.my_row)
        self.update()

    def update(self) -> None:
        """Call it at each heartbeat. A worker also marks itself busy as soon as a request comes."""
        before, self._spent = self._spent, time.process_time()
        # A request that waits for its compile spends nothing, yet needs the core at any moment.
        self._mine[BUSY] = self._mine[QUEUED] > 0 or self._spent - before > _BUSY_SECONDS
        others = int(self._busy.sum() - self._mine[BUSY])
        team.yield_often(bool(self._ahead.any()))
        # The team takes one off for each of the others, which leaves this process an even share.
        team.use_cores(min(others + max(self._cores // (others + 1), 1), self._cores))
